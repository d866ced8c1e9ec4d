#!/usr/bin/env python3
"""Time quantmill and llama.cpp on one GGUF file, in turns, and print a Markdown table.

Taking turns exposes both to the same noise. Each figure is the median over the rounds, and the
ratio is the median of each round's ratio. llama.cpp is the installed `llama-cpp-python`, which
must have been compiled for this machine.

    tools/synth/synth_gguf.py llama-1b Q4_K_M llama-1b.gguf
    tools/bench/compare_llama_cpp.py llama-1b.gguf pp256 tg32 --threads 2
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import median

TOOLS = Path(__file__).parent


def rates(command: list[str]) -> dict[str, float]:
    """Tokens per second by test, from a timer that prints one JSON line for each."""
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise SystemExit(f"{' '.join(command)} failed:\n{result.stderr}")
    lines = map(json.loads, result.stdout.splitlines())
    return {line["test"]: float(line["tokens_per_s"]) for line in lines}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("tests", nargs="+", help="such as pp256, tg32, tg32@4096 or tg16x8")
    parser.add_argument("--quantmill", default=str(TOOLS.parents[1] / "target/release/quantmill"))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--runs", type=int, default=1, help="in each round, after a warm-up")
    args = parser.parse_args()

    shared = [args.model, *args.tests, f"--threads={args.threads}", f"--runs={args.runs}"]
    ours = [args.quantmill, "bench", *shared, f"--device={args.device}", "--json"]
    theirs = [sys.executable, str(TOOLS / "llama_cpp_peer.py"), *shared]
    if args.device == "cpu":
        theirs.append("--cpu")
    rounds = [(rates(ours), rates(theirs)) for _ in range(args.rounds)]

    print("| Model | Test | quantmill | llama.cpp | Ratio | Ratio in each round |")
    print("|---|---|---|---|---|---|")
    for test in args.tests:
        pairs = [(our[test], their[test]) for our, their in rounds]
        ratios = [our / their for our, their in pairs]
        cells = [Path(args.model).stem, test]
        cells += [f"{median(side):.1f}" for side in zip(*pairs, strict=True)]
        cells += [f"{median(ratios):.2f}", ", ".join(f"{ratio:.2f}" for ratio in ratios)]
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
