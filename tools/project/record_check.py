#!/usr/bin/env python3
"""Keep the results of `quantmill check --json` in docs/results/, the source of docs/support.md.

    quantmill check --device cuda --json | tools/project/record_check.py cuda
    cargo test -p quantmill --test all support

Passes are counted by the first two parts of a case's name. Failures are kept by name.
"""

import argparse
import json
import sys
from collections import Counter
from pathlib import Path

RESULTS = Path(__file__).resolve().parents[2] / "docs" / "results"
COLUMNS = ["x86", "cuda", "vulkan", "neon", "metal", "dx12"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("column", choices=COLUMNS)
    parser.add_argument("--emulated", action="store_true", help="under qemu, or a software GPU")
    args = parser.parse_args()

    lines = (json.loads(line) for line in sys.stdin if line.strip())
    outcomes = [line for line in lines if "passed" in line]
    devices = {outcome["device"] for outcome in outcomes}
    if not outcomes:
        parser.error("the input has no results")

    passed: dict[str, Counter[str]] = {}
    failed = []
    for outcome in sorted(outcomes, key=lambda outcome: str(outcome["case"])):
        op, subject = outcome["case"].split("/")[:2]
        if outcome["passed"]:
            passed.setdefault(op, Counter())[subject] += 1
        else:
            failed.append({"case": outcome["case"], "kernels": outcome["kernels"]})
    header = {
        "device": " and ".join(sorted(devices)),
        "emulated": args.emulated,
        "kernels": sorted({outcome["kernels"] for outcome in outcomes}),
        "failed": failed,
    }
    # A line for each op keeps the file short, and its changes readable.
    fields = "".join(f'  "{name}": {json.dumps(value)},\n' for name, value in header.items())
    ops = ",\n".join(f'    "{op}": {json.dumps(counts)}' for op, counts in passed.items())
    RESULTS.mkdir(exist_ok=True)
    path = RESULTS / f"{args.column}.json"
    path.write_bytes(f'{{\n{fields}  "passed": {{\n{ops}\n  }}\n}}\n'.encode())
    print(f"{path}: {len(outcomes) - len(failed)} passed, {len(failed)} failed")


if __name__ == "__main__":
    main()
