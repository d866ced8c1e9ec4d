#!/usr/bin/env python3
"""Hold embedders and rerankers to sentence-transformers, or time an embedder beside it.

quantmill is asked through its server, so its times include HTTP and JSON.

    tools/server/compare_encoders.py --binary quantmill agreement
    tools/server/compare_encoders.py --binary quantmill speed -- --device cpu
    tools/server/compare_encoders.py --binary quantmill speed --model large --peer cuda
"""

import argparse
import base64
import json
import random
import string
import tempfile
import time
import urllib.request
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from serving import Json, Server, parse_with_flags, serving

EMBEDDERS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "intfloat/e5-small-v2",
]
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "How many people live in Berlin?"
TEXTS = [
    "Berlin has about 3.7 million inhabitants within its city limits.",
    "Berlin is known for its museums.",
    "  Où est la BIBLIOTHÈQUE ?\tJe l'ai cherchée\npartout. ",
    "В Берлине живёт почти четыре миллиона человек.",
    "柏林有多少人口？東京の人口はもっと多い。",
    "كم عدد سكان برلين؟",
    "बर्लिन में कितने लोग रहते हैं?",
    "서울은 한국의 수도입니다 🙂 ｆｕｌｌ width",
    'fn main() { println!("{}", 1 + 2); } // [SEP] </s>',
    "",
    "This text is longer than any of the models takes. " * 80,
]
PROSE = "the of and to in is that it was for on are as with they at be this from have"
WORDS = PROSE.split()


def post(server: Server, route: str, request: Json) -> bytes:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"{server.url}/v1/{route}", json.dumps(request).encode()) as response:
        return bytes(response.read())


def embed(server: Server, texts: list[str], model: str | None = None) -> Any:
    request = {"model": model, "input": texts, "truncate": True, "encoding_format": "base64"}
    data = json.loads(post(server, "embeddings", request))["data"]
    return np.stack([np.frombuffer(base64.b64decode(it["embedding"]), "<f4") for it in data])


def least_cosine(ours: Any, theirs: Any) -> float:
    ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
    lengths = np.linalg.norm(ours, axis=1) * np.linalg.norm(theirs, axis=1)
    return float(((ours * theirs).sum(axis=1) / lengths).min())


def agreement(args: argparse.Namespace) -> None:
    with serving(args.binary, RERANKER, *EMBEDDERS, *args.flags) as server:
        for model in EMBEDDERS:
            theirs = SentenceTransformer(model, device="cpu").encode(TEXTS)
            together = least_cosine(embed(server, TEXTS, model), theirs)
            alone = least_cosine(np.vstack([embed(server, [it], model) for it in TEXTS]), theirs)
            print(f"{model}: least cosine {alone:.7f} alone, {together:.7f} in a batch", flush=True)
            assert min(alone, together) >= 0.999
        # transformers takes an empty document for none at all.
        documents = [text for text in TEXTS if text]
        scores = CrossEncoder(RERANKER, device="cpu").predict([(QUERY, it) for it in documents])
        request = {"query": QUERY, "documents": documents, "truncate": True}
        results = json.loads(post(server, "rerank", request))["results"]
        error = max(abs(it["relevance_score"] - scores[it["index"]]) for it in results)
        print(f"{RERANKER}: scores from {min(scores):.2f} to {max(scores):.2f}, off by {error:.4f}")
        assert [it["index"] for it in results] == list(np.argsort(-scores)) and error < 0.02


def write_large(folder: str, device: str) -> None:
    """A BERT with the sizes of bge-large, and random weights."""
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, *string.digits]
    vocab = {piece: at for at, piece in enumerate(pieces)}
    transformers.BertTokenizer(vocab=vocab, model_max_length=512).save_pretrained(folder)
    config = transformers.BertConfig(
        hidden_size=1024, num_hidden_layers=24, num_attention_heads=16, intermediate_size=4096
    )
    torch.manual_seed(0)
    with torch.device(device):
        transformers.BertModel(config).half().save_pretrained(folder)


def speed(args: argparse.Namespace) -> None:
    """Lengths run from 8 to 250 words, evenly on a logarithmic scale."""
    seeded, is_gpu = random.Random(0), args.peer != "cpu"
    lengths = [int(8 * (250 / 8) ** seeded.random()) for _ in range(2048 if is_gpu else 128)]
    texts = [" ".join(seeded.choices(WORDS, k=length)) for length in lengths]
    with tempfile.TemporaryDirectory() as folder:
        model = folder if args.model == "large" else args.model
        if args.model == "large":
            write_large(folder, args.peer)
        peer = SentenceTransformer(model, device=args.peer)
        peer = peer.half() if is_gpu else peer.float()
        with serving(args.binary, model, *args.flags) as server:
            print(f"least cosine {least_cosine(embed(server, texts), peer.encode(texts)):.6f}")
            runs: dict[str, Callable[[], Any]] = {
                "quantmill": lambda: embed(server, texts),
                "sentence-transformers": lambda: peer.encode(texts),
            }
            if is_gpu:
                runs["the same, 128 in a batch"] = lambda: peer.encode(texts, batch_size=128)
            best = dict.fromkeys(runs, float("inf"))
            for _ in range(3):
                for name, run in runs.items():
                    start = time.perf_counter()
                    run()
                    best[name] = min(best[name], time.perf_counter() - start)
    for name, seconds in best.items():
        ratio = seconds / best["quantmill"]
        print(f"{name}: {len(texts) / seconds:.0f} texts/s, {ratio:.2f} times quantmill's time")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--binary", default="target/release/quantmill")
    parser.add_argument("task", choices=["agreement", "speed"])
    parser.add_argument("--model", default=EMBEDDERS[0], help="what to time; `large` is made here")
    parser.add_argument("--peer", default="cpu", help="PyTorch's device; on a GPU it runs in f16")
    args = parse_with_flags(parser)
    (agreement if args.task == "agreement" else speed)(args)


if __name__ == "__main__":
    main()
