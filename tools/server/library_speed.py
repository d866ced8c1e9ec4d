#!/usr/bin/env python3
"""Times eight threads on one library model, beside eight clients of `quantmill serve`.

    cargo build --release -p quantmill-cli -p quantmill --bins --example threads
    python3 tools/server/library_speed.py --build target/release MODEL --device cuda

Both sides ask for the same answers to fresh prompts, and take turns. It fails if the library's
median is more than 10% below the server's. It needs only the standard library.
"""

import argparse
import statistics
import subprocess
from pathlib import Path

from server_speed import load
from serving import serving

CLIENTS = 8


def library(args: argparse.Namespace) -> float:
    example = args.build / "examples/threads"
    command = [example, args.model, args.device, str(args.tokens), str(args.rounds)]
    return float(subprocess.check_output(command))


def server(args: argparse.Namespace) -> float:
    extra = {"top_k": 40, "min_p": 0.05, "ignore_eos": False}
    clients = argparse.Namespace(clients=CLIENTS, processes=1, prompt_bytes=16)
    flags = ["--device", args.device, "--parallel", str(CLIENTS), "--ctx", "4096"]
    with serving(str(args.build / "quantmill"), args.model, *flags) as running:
        for tokens in [16, args.tokens]:
            clients.extra = extra | {"min_tokens": tokens}
            answers = load(running.port, clients, tokens, args.rounds)
    seconds = max(each.arrivals[-1] for each in answers) - min(each.sent for each in answers)
    return float(sum(each.usage["completion_tokens"] for each in answers) / seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--build", type=Path, required=True, help="such as target/release")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--tokens", type=int, default=128, help="in each answer")
    parser.add_argument("--rounds", type=int, default=4, help="of requests by each thread")
    parser.add_argument("--turns", type=int, default=3, help="that each side takes")
    args = parser.parse_args()

    rates = []
    for _ in range(args.turns):
        rates.append((library(args), server(args)))
        print("library {:.0f} tok/s, server {:.0f} tok/s".format(*rates[-1]), flush=True)
    ours, theirs = map(statistics.median, zip(*rates, strict=True))
    print(f"the library has {ours / theirs:.1%} of the server's throughput")
    raise SystemExit(ours < 0.9 * theirs)


if __name__ == "__main__":
    main()
