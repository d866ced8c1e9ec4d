#!/usr/bin/env python3
"""Compares greedy answers alone, from a warm cache, and under a load that causes preemption.

    python3 tools/server/server_agreement.py --binary target/debug/quantmill MODEL [-- FLAGS]

An answer may leave the one given alone only at a near-tie: where the token that it took was within
--tie of the likeliest, in log-probability. With --exact, for a server on the CPU or with
--deterministic, every token and log-probability must have the same bits.
"""

import argparse
import asyncio

from serving import CHAT, Answer, Json, Server, ask, parse_with_flags, serving

TOPICS = """tides bread chess volcanoes compilers bees jazz glaciers maps sleep bridges tea comets
    wool ferns clocks"""
# Room for a prompt, even at a token for each byte.
PROMPT_TOKENS = 96
REQUESTS: list[Json] = [
    {
        "messages": [{"role": "user", "content": f"Explain three surprising facts about {topic}."}],
        "temperature": 0,
        "ignore_eos": True,
        "logprobs": True,
        "top_logprobs": 20,
    }
    for topic in TOPICS.split()
]


async def answer_thrice(server: Server, tokens: int) -> list[list[Answer]]:
    """Alone, then from a warm cache, then all at once. A salt keeps a request from any cache."""

    async def answer(request: Json, salt: str) -> Answer:
        return await ask(server.port, CHAT, request | {"max_tokens": tokens, "cache_salt": salt})

    cold, warm = [], []
    for index, request in enumerate(REQUESTS):
        cold.append(await answer(request, str(index)))
        warm.append(await answer(request, str(index)))
    return [cold, warm, await asyncio.gather(*(answer(request, "load") for request in REQUESTS))]


def compare(name: str, alone: list[Answer], others: list[Answer]) -> tuple[float, bool]:
    """The widest gap across which an answer left its counterpart, and whether all bits agree."""
    gaps, drift = [], 0.0
    for ours, theirs in zip(alone, others, strict=True):
        for expected, found in zip(ours.logprobs, theirs.logprobs, strict=True):
            if expected["bytes"] != found["bytes"]:
                ranked = (it for it in expected["top_logprobs"] if it["bytes"] == found["bytes"])
                gaps.append(expected["logprob"] - next(ranked, {"logprob": -1e9})["logprob"])
                break
            drift = max(drift, abs(expected["logprob"] - found["logprob"]))
    cached = sum(it.usage["prompt_tokens_details"]["cached_tokens"] for it in others)
    exact = sum(a.logprobs == b.logprobs for a, b in zip(alone, others, strict=True))
    print(
        f"{name} ({cached} tokens cached): {len(alone) - len(gaps)} of {len(alone)} the same,",
        f"{exact} bit for bit;",
        f"log-probabilities within {drift:.1e}; gaps at a change: {[round(g, 4) for g in gaps]}",
    )
    return max(gaps, default=0.0), exact == len(alone)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--binary", default="target/release/quantmill")
    parser.add_argument("--tie", type=float, default=0.1)
    parser.add_argument("--exact", action="store_true")
    parser.add_argument("--tokens", type=int, default=64, help="the length of each answer")
    args = parse_with_flags(parser)
    context = PROMPT_TOKENS + args.tokens
    sizes = ["--ctx", str(context), "--cache-tokens", str(7 * context)]
    with serving(args.binary, args.model, *args.flags, *sizes) as server:
        alone, warm, loaded = asyncio.run(answer_thrice(server, args.tokens))
        name = f"under load, with {server.metrics()['vllm:num_preemptions_total']:.0f} preemptions"
    assert not any(it.usage["prompt_tokens_details"]["cached_tokens"] for it in alone)
    assert all(len(it.logprobs) == args.tokens for it in alone)
    found = [compare("from a warm cache", alone, warm), compare(name, alone, loaded)]
    assert all(gap <= args.tie for gap, _ in found), "an answer changed where there was no near-tie"
    assert not args.exact or all(is_exact for _, is_exact in found), "some bits differ"


if __name__ == "__main__":
    main()
