#!/usr/bin/env python3
"""Times `quantmill serve` over HTTP, beside `quantmill bench` on the same device.

    python3 tools/server/server_speed.py --binary target/release/quantmill MODEL [-- FLAGS]

Each client streams one chat answer after another, to a fresh prompt each time. The rate counts
every generated token from the first request to the last chunk, so it includes reading the prompts.
FLAGS, such as --device cuda, go to both commands. It needs only the standard library.
"""

import argparse
import asyncio
import itertools
import json
import random
import statistics
import string
import subprocess
import time
from concurrent.futures import ProcessPoolExecutor

from serving import CHAT, Answer, ask, parse_with_flags, serving


async def client(port: int, args: argparse.Namespace, tokens: int, rounds: int) -> list[Answer]:
    answers = []
    for _ in range(rounds):
        text = "".join(random.SystemRandom().choices(string.ascii_lowercase, k=args.prompt_bytes))
        request = {
            "messages": [{"role": "user", "content": text}],
            "temperature": 0.8,
            "top_p": 0.95,
            "max_tokens": tokens,
            "ignore_eos": True,
            "stream": True,
        }
        answers.append(await ask(port, CHAT, request | args.extra))
    return answers


def clients(
    port: int, args: argparse.Namespace, count: int, tokens: int, rounds: int, start: float
) -> list[Answer]:
    async def together() -> list[list[Answer]]:
        await asyncio.sleep(start - time.monotonic())
        return await asyncio.gather(*(client(port, args, tokens, rounds) for _ in range(count)))

    return list(itertools.chain.from_iterable(asyncio.run(together())))


def load(port: int, args: argparse.Namespace, tokens: int, rounds: int) -> list[Answer]:
    shares = [len(range(first, args.clients, args.processes)) for first in range(args.processes)]
    start = time.monotonic() + 0.5
    with ProcessPoolExecutor(args.processes) as pool:
        runs = [pool.submit(clients, port, args, n, tokens, rounds, start) for n in shares]
        return [answer for run in runs for answer in run.result()]


def bench(args: argparse.Namespace, tests: list[str]) -> dict[str, float]:
    command = [args.binary, "bench", args.model, *tests, "--json", *args.flags]
    lines = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return {row["test"]: row["tokens_per_s"] for row in map(json.loads, lines.splitlines())}


def milliseconds(times: list[float]) -> str:
    cuts = statistics.quantiles(times, n=100, method="inclusive")
    return f"median {1e3 * cuts[49]:.2f} ms, 99th percentile {1e3 * cuts[98]:.2f} ms"


def report(answers: list[Answer], tokens: int, rates: dict[str, float]) -> None:
    if any(answer.usage["completion_tokens"] != tokens for answer in answers):
        raise SystemExit("an answer was cut short")
    seconds = max(a.arrivals[-1] for a in answers) - min(a.sent for a in answers)
    rate = len(answers) * tokens / seconds
    prompt = statistics.mean(answer.usage["prompt_tokens"] for answer in answers)
    print(f"{len(answers)} answers of {tokens} tokens to prompts of {prompt:.0f}: {rate:.0f} tok/s")
    for test, other in rates.items():
        print(f"  {rate / other:.1%} of bench {test} at {other:.0f} tok/s")
    gaps = [after - before for a in answers for before, after in itertools.pairwise(a.arrivals)]
    print("  to the first token:", milliseconds([a.arrivals[0] - a.sent for a in answers]))
    print("  between tokens:", milliseconds(gaps), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--binary", default="target/release/quantmill")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--processes", type=int, default=8, help="that the clients are spread over")
    parser.add_argument("--prompt-bytes", type=int, default=16, help="of the user's message")
    parser.add_argument("--tokens", type=int, nargs="+", default=[128], help="in each answer")
    parser.add_argument("--rounds", type=int, default=16, help="of requests by each client")
    parser.add_argument("--extra", type=json.loads, default={}, help="JSON for every request")
    args = parse_with_flags(parser)

    lengths = dict.fromkeys([32, *args.tokens])
    rates = bench(args, [f"tg{tokens}x{args.clients}" for tokens in lengths])
    with serving(args.binary, args.model, "--parallel", str(args.clients), *args.flags) as server:
        load(server.port, args, tokens=16, rounds=args.rounds)
        for tokens in args.tokens:
            report(load(server.port, args, tokens, args.rounds), tokens, rates)


if __name__ == "__main__":
    main()
