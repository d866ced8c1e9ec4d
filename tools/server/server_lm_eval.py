#!/usr/bin/env python3
"""Scores a small multiple-choice task with `lm-eval`, through `quantmill serve`.

    python tools/server/server_lm_eval.py --binary target/debug/quantmill [--model MODEL] [-- FLAGS]

lm-eval gets nothing but the URL, so it tokenises through the server too. With `torch` and
`transformers` installed, `--compare` also scores the task with those, and the two must agree.
"""

import argparse
import os
from typing import Any

from serving import REAL_MODEL, Json, parse_with_flags, serving

# Each has its right answer first.
QUESTIONS = {
    "The capital of France is": ["Paris", "London", "a small fish"],
    "Water freezes and turns into": ["ice", "wood", "a piano"],
    "The opposite of hot is": ["cold", "green", "Tuesday"],
    "A week has seven": ["days", "wheels", "oceans of milk"],
    "Bees make": ["honey", "bread", "bicycles"],
    "The sun rises in the": ["east", "fridge", "café"],
    "Two plus two equals": ["four", "nineteen", "blue"],
    "People hear with their": ["ears", "elbows", "shoes"],
}
# In nats, for a choice's log-probability in exact precision.
TOLERANCE = 1e-3


def evaluate(model: str, arguments: Json) -> tuple[float, list[float]]:
    """The accuracy, and the log-probability of every choice."""
    import datasets
    import lm_eval

    rows = [{"question": question, "choices": choices} for question, choices in QUESTIONS.items()]
    task: Any = {
        "task": "facts",
        "custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(rows)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }
    results = lm_eval.simple_evaluate(model, arguments, tasks=[task], bootstrap_iters=0)
    samples = sorted(results["samples"]["facts"], key=lambda sample: sample["doc_id"])
    scores = [score for sample in samples for score, _ in sample["filtered_resps"]]
    return results["results"]["facts"]["acc,none"], scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--binary", default="target/release/quantmill")
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("--compare", action="store_true")
    args = parse_with_flags(parser)
    flags = ["--device", "cpu", "--precision", "exact", "--ctx", "1k", *args.flags]
    with serving(args.binary, args.model, *flags) as server:
        # The server has downloaded the model, and nothing else is needed from the hub.
        os.environ |= {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
        url = f"{server.url}/v1/completions"
        accuracy, scores = evaluate("local-completions", {"base_url": url, "batch_size": 4})
    print(f"accuracy {accuracy:.3f} on {len(QUESTIONS)} questions")
    assert accuracy > 0.8
    if args.compare:
        _, expected = evaluate(
            "hf", {"pretrained": args.model, "dtype": "float32", "device": "cpu"}
        )
        worst = max(abs(ours - theirs) for ours, theirs in zip(scores, expected, strict=True))
        print(f"{len(scores)} log-probabilities are within {worst:.1e} of transformers'")
        assert worst < TOLERANCE


if __name__ == "__main__":
    main()
