#!/usr/bin/env python3
"""Checks that `run` gives the same ids with drafts and without, both greedy and seeded.

    python3 tools/server/draft_agreement.py --binary BINARY -- --device cuda --deterministic
    python3 tools/server/draft_agreement.py --binary BINARY --case MODEL mtp -- --deterministic

Without --case, it takes a tiny model for each kind of drafter. It needs only the standard library.
"""

import argparse
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

from serving import ROOT, Json, parse_with_flags

FIXTURES = ROOT / "crates/quantmill/tests/fixtures"
QWEN = str(FIXTURES / "drafters/qwen3.5")
# Each is a model and a value of --draft.
CASES = [
    (QWEN, "ngram"),
    (QWEN, "mtp"),
    (QWEN, QWEN),
    (str(FIXTURES / "gemma4-unified"), str(FIXTURES / "drafters/gemma4-unified")),
    (str(FIXTURES / "llama"), str(FIXTURES / "llama/model.gguf")),
]
PROMPT = "my little fox greets the farmer. my little fox greets an old miller. my"
SAMPLING = {"greedy": ["--temp", "0"], "seeded": ["--temp", "0.8", "--seed", "7"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--binary", default="target/release/quantmill")
    parser.add_argument("--case", nargs=2, action="append", metavar=("MODEL", "DRAFT"))
    parser.add_argument("--tokens", default="100")
    parser.add_argument("--jobs", type=int, default=1, help="how many runs share the device")
    args = parse_with_flags(parser)
    cases = [(model, draft, how) for model, draft in args.case or CASES for how in SAMPLING]

    def run(case: tuple[str, str, str]) -> Json:
        model, draft, how = case
        command = [args.binary, "run", model, "--json", "--raw", "-p", PROMPT, *SAMPLING[how]]
        command += ["-n", args.tokens, "--min-tokens", args.tokens]
        command += ["--draft", draft, "--draft-tokens", "3", *args.flags]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(done.stderr)
        return dict(json.loads(done.stdout))

    runs = sorted({*cases, *((model, "off", how) for model, _, how in cases)})
    with ThreadPoolExecutor(args.jobs) as pool:
        results = dict(zip(runs, pool.map(run, runs), strict=True))
    failures = 0
    for model, draft, how in cases:
        found, expected = results[model, draft, how], results[model, "off", how]
        is_same = found["ids"] == expected["ids"]
        failures += not (is_same and found["drafted"])
        print(
            f"{model} with {draft}, {how}:".replace(f"{FIXTURES}/", ""),
            f"{len(found['ids'])} ids, {'the same' if is_same else 'DIFFERENT'};",
            f"{found['accepted']} of {found['drafted']} drafts accepted",
        )
    if failures:
        raise SystemExit(f"{failures} runs differ, or have no drafts")


if __name__ == "__main__":
    main()
