"""Compares greedy answers alone, from a warm cache, and under a load that causes preemption.

    python3 tools/server_agreement.py --binary target/debug/quantmill MODEL [-- FLAGS]

An answer may leave the one given alone only at a near-tie: where the token that it took was within
--tie of the likeliest, in log-probability.
"""

import argparse
import asyncio

from serving import CHAT, Answer, Json, Server, ask, parse_with_flags, serving

TOPICS = "tides bread chess volcanoes compilers bees jazz glaciers maps sleep bridges tea"
REQUESTS: list[Json] = [
    {
        "messages": [{"role": "user", "content": f"Explain three surprising facts about {topic}."}],
        "temperature": 0,
        "max_tokens": 64,
        "ignore_eos": True,
        "logprobs": True,
        "top_logprobs": 20,
    }
    for topic in TOPICS.split()
]


async def together(server: Server) -> list[Answer]:
    return await asyncio.gather(*(ask(server.port, CHAT, request) for request in REQUESTS))


async def each_twice(server: Server) -> tuple[list[Answer], list[Answer]]:
    """Before each first answer, another prompt takes over the whole cache."""
    cold, warm = [], []
    for request in REQUESTS:
        await ask(server.port, "/v1/completions", {"prompt": [1] * 128, "max_tokens": 1})
        cold.append(await ask(server.port, CHAT, request))
        warm.append(await ask(server.port, CHAT, request))
    return cold, warm


def compare(name: str, alone: list[Answer], others: list[Answer]) -> float:
    """The widest gap across which an answer left its counterpart."""
    gaps, drift = [], 0.0
    for ours, theirs in zip(alone, others, strict=True):
        for expected, found in zip(ours.logprobs, theirs.logprobs, strict=True):
            if expected["bytes"] != found["bytes"]:
                ranked = (it for it in expected["top_logprobs"] if it["bytes"] == found["bytes"])
                gaps.append(expected["logprob"] - next(ranked, {"logprob": -1e9})["logprob"])
                break
            drift = max(drift, abs(expected["logprob"] - found["logprob"]))
    cached = sum(it.usage["prompt_tokens_details"]["cached_tokens"] for it in others)
    print(
        f"{name} ({cached} tokens cached): {len(alone) - len(gaps)} of {len(alone)} the same;",
        f"log-probabilities within {drift:.1e}; gaps at a change: {[round(g, 4) for g in gaps]}",
    )
    return max(gaps, default=0.0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--binary", required=True)
    parser.add_argument("--tie", type=float, default=0.1)
    args = parse_with_flags(parser)
    command = [args.binary, args.model, *args.flags, "--ctx", "128", "--cache-tokens"]
    with serving(*command, "128") as server:
        alone, warm = asyncio.run(each_twice(server))
    assert not any(it.usage["prompt_tokens_details"]["cached_tokens"] for it in alone)
    with serving(*command, "768") as server:
        loaded = asyncio.run(together(server))
        name = f"under load, with {server.metrics()['vllm:num_preemptions_total']:.0f} preemptions"
    gap = max(compare("from a warm cache", alone, warm), compare(name, alone, loaded))
    assert gap <= args.tie, "an answer changed where there was no near-tie"


if __name__ == "__main__":
    main()
