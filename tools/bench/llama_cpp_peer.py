#!/usr/bin/env python3
"""Time llama.cpp on a GGUF file the way its own llama-bench does.

Runs whichever build of the `llama-cpp-python` package is installed, through
its C API: random tokens, no sampling, one warm-up, the median of several runs.
Prints one JSON line a test.

    llama_cpp_peer.py model.gguf pp512 tg128 tg128@8192 tg64x32

ppN reads an N-token prompt. tgN generates N tokens, @D after D tokens of
context, xB for B sequences at once (the rate is their sum).
"""

import argparse
import json
import os
import random
import re
import statistics
import time
from typing import Any

import llama_cpp as lc

CHUNK = 2048


def decode(ctx: Any, batch: Any, rows: list[tuple[int, int, bool]], vocab: int) -> None:
    """Run one batch of (sequence, position, wants logits) rows."""
    batch.n_tokens = len(rows)
    for i, (sequence, position, logits) in enumerate(rows):
        batch.token[i], batch.pos[i] = random.randrange(vocab), position
        batch.n_seq_id[i], batch.seq_id[i][0], batch.logits[i] = 1, sequence, logits
    if status := lc.llama_decode(ctx, batch):
        raise SystemExit(f"llama_decode failed with status {status}")


def measure(model: Any, test: str, args: argparse.Namespace) -> float:
    match = re.fullmatch(r"(pp|tg)(\d+)(?:@(\d+))?(?:x(\d+))?", test)
    if not match:
        raise SystemExit(f"not a test name: {test}")
    count, depth, width = int(match[2]), int(match[3] or 0), int(match[4] or 1)
    vocab = lc.llama_vocab_n_tokens(lc.llama_model_get_vocab(model))
    params = lc.llama_context_default_params()
    params.n_ctx, params.n_seq_max = -(-(depth + count) // 256) * 256 * width, width
    params.n_batch, params.n_ubatch = CHUNK, args.ubatch
    params.n_threads = params.n_threads_batch = args.threads
    ctx = lc.llama_init_from_model(model, params)
    if not ctx:
        raise SystemExit("llama.cpp could not make a context")
    batch = lc.llama_batch_init(CHUNK, 0, 1)

    def read_prompt(start: int, end: int) -> None:
        for sequence in range(width):
            for first in range(start, end, CHUNK):
                positions = range(first, min(first + CHUNK, end))
                decode(ctx, batch, [(sequence, p, p == end - 1) for p in positions], vocab)
        lc.llama_synchronize(ctx)

    read_prompt(0, depth)
    rates = []
    for _ in range(args.runs + 1):
        memory = lc.llama_get_memory(ctx)
        if not all(lc.llama_memory_seq_rm(memory, s, depth, -1) for s in range(width)):
            # A recurrent state cannot be rewound, so the context is computed again.
            lc.llama_memory_clear(memory, True)
            read_prompt(0, depth)
        started = time.perf_counter()
        if match[1] == "pp":
            read_prompt(depth, depth + count)
        else:
            for position in range(depth, depth + count):
                decode(ctx, batch, [(s, position, True) for s in range(width)], vocab)
                lc.llama_synchronize(ctx)
        rates.append(count * width / (time.perf_counter() - started))
    lc.llama_batch_free(batch)
    lc.llama_free(ctx)
    return statistics.median(rates[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("tests", nargs="+")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--ubatch", type=int, default=512)
    parser.add_argument("--cpu", action="store_true", help="keep every layer off the GPU")
    args = parser.parse_args()
    quiet = lc.llama_log_callback(lambda level, message, user_data: None)
    lc.llama_log_set(quiet, None)
    lc.llama_backend_init()
    model_params = lc.llama_model_default_params()
    model_params.n_gpu_layers = 0 if args.cpu else 999
    model = lc.llama_model_load_from_file(args.model.encode(), model_params)
    if not model:
        raise SystemExit(f"llama.cpp could not load {args.model}")
    for test in args.tests:
        rate = round(measure(model, test, args), 1)
        line = {"model": os.path.basename(args.model), "test": test, "tokens_per_s": rate}
        print(json.dumps(line), flush=True)


if __name__ == "__main__":
    main()
