#!/usr/bin/env python3
"""Soaks `quantmill serve` in clients, a third of which leave at random, with too small a cache.

    python3 tools/server/server_soak.py --binary target/debug/quantmill

Every answer that is read to its end must be the one that its request gets alone. Afterwards no
page may be held, and the server may not have grown. It reads /proc, so it needs Linux.
"""

import argparse
import asyncio
import random
import string
import time
from collections import Counter

from serving import CHAT, TINY_MODEL, Answer, Json, Server, ask, serving

FLAGS = ["--device", "cpu", "-t", "1", "--precision", "exact", "--cache-tokens", "1024"]
SCHEMA = {"type": "array", "items": {"enum": [1, 22, "three"]}, "minItems": 4, "maxItems": 12}


def requests(count: int) -> list[Json]:
    rng = random.Random(1)

    def text(length: int) -> str:
        return "".join(rng.choices(string.ascii_letters + " é", k=length))

    starts = [text(rng.randrange(80)) for _ in range(8)]
    options: list[Json] = [
        {"ignore_eos": True},
        {"temperature": 0, "frequency_penalty": 0.5},
        {"repeat_penalty": 1.3, "dry_multiplier": 0.8, "min_tokens": 10},
        {"stop": ["a", "bc"], "logprobs": True},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
    ]
    return [
        {
            "messages": [{"role": "user", "content": rng.choice(starts) + text(rng.randrange(30))}],
            "seed": seed,
            "max_tokens": rng.randrange(20, 200),
            **rng.choice(options),
        }
        for seed in range(count)
    ]


def outcome(answer: Answer) -> tuple[object, ...]:
    counts = answer.usage["completion_tokens"], len(answer.logprobs)
    return answer.text, answer.finish_reason, counts


async def soak(server: Server, clients: int, seconds: float) -> None:
    cases = [(it, outcome(await ask(server.port, CHAT, it))) for it in requests(400)]
    tally: Counter[str] = Counter()
    end = time.monotonic() + seconds

    async def client(leaves: bool) -> None:
        usual_wait = 0.1
        while time.monotonic() < end:
            request, expected = random.choice(cases)
            asking = ask(server.port, CHAT, request | {"stream": random.random() < 0.7})
            try:
                patience = random.uniform(0, usual_wait) if leaves else None
                answer = await asyncio.wait_for(asking, patience)
            except TimeoutError:
                tally["abandoned"] += 1
                usual_wait *= 1.02
            else:
                tally["whole" if outcome(answer) == expected else "wrong"] += 1
                usual_wait *= 0.8

    async def watch() -> list[float]:
        sizes = []
        for _ in range(10):
            await asyncio.sleep(seconds / 10)
            sizes.append(server.mib())
        return sizes

    watching = asyncio.create_task(watch())
    await asyncio.gather(*(client(leaves=index % 3 == 0) for index in range(clients)))
    sizes = await watching
    await asyncio.sleep(1)
    metrics = server.metrics()
    gauges = ["num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"]
    left = {name: metrics[f"vllm:{name}"] for name in gauges}
    preemptions = metrics["vllm:num_preemptions_total"]
    print(dict(tally), f"with {preemptions:.0f} preemptions; afterwards {left}")
    print("resident MiB:", *(f"{size:.1f}" for size in sizes))
    assert tally["whole"] and tally["abandoned"] and preemptions, "the load was too light"
    assert not tally["wrong"] and not any(left.values())
    assert sizes[-1] < 1.1 * sizes[1], "the server has grown"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--binary", default="target/release/quantmill")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=300)
    args = parser.parse_args()
    with serving(args.binary, TINY_MODEL, *FLAGS) as server:
        asyncio.run(soak(server, args.clients, args.seconds))


if __name__ == "__main__":
    main()
