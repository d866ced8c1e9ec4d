#!/usr/bin/env python3
"""Compare a vision model's prompt ids and greedy answers with those of transformers.

Each picture goes through `quantmill serve` in exact precision, and through transformers in f32 on
the CPU. With --reference, transformers' results are kept in a file, and a later run reads them from
there and needs no PyTorch.

    tools/server/compare_pictures.py --binary target/release/quantmill --device cuda a.png b.jpg
"""

import argparse
import base64
import json
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path

from serving import CHAT, Json, Server, parse_with_flags, serving

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "Describe this picture."


def references(model_name: str, pictures: list[Path], tokens: int) -> Iterator[Json]:
    import torch
    import transformers
    from PIL import Image, ImageOps

    processor = transformers.AutoProcessor.from_pretrained(model_name)
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        model_name, dtype=torch.float32
    )
    for path in pictures:
        image = ImageOps.exif_transpose(Image.open(path))
        parts = [{"type": "image", "image": image}, {"type": "text", "text": QUESTION}]
        inputs = processor.apply_chat_template(
            [{"role": "user", "content": parts}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        ids = inputs["input_ids"][0].tolist()
        answer = model.generate(**inputs, max_new_tokens=tokens, do_sample=False)[0, len(ids) :]
        yield {"ids": ids, "answer": processor.decode(answer, skip_special_tokens=True)}


def post(server: Server, route: str, body: Json) -> Json:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(server.url + route, json.dumps(body).encode()) as response:
        result: Json = json.load(response)
        return result


def agrees(server: Server, path: Path, expected: Json, tokens: int) -> bool:
    url = "data:image/*;base64," + base64.b64encode(path.read_bytes()).decode()
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": QUESTION}]
    chat = {"messages": [{"role": "user", "content": parts}]}
    ids = post(server, "/tokenize", chat)["tokens"]
    start = time.monotonic()
    response = post(server, CHAT, chat | {"max_tokens": tokens, "temperature": 0})
    seconds, answer = time.monotonic() - start, response["choices"][0]["message"]["content"]
    same_ids, same_answer = ids == expected["ids"], answer.strip() == expected["answer"].strip()
    print(f"{path.name}: {len(ids)} ids, same: {same_ids}; answer in {seconds:.2f} s, ", end="")
    print(f"same: {same_answer}\n  {answer!r}", flush=True)
    if not same_answer:
        print(f"  transformers: {expected['answer']!r}")
    return bool(same_ids and same_answer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pictures", type=Path, nargs="+")
    parser.add_argument("--binary", default="target/release/quantmill")
    parser.add_argument("--model", default=MODEL, help="a checkpoint's folder or hub id")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", default="exact")
    parser.add_argument("--tokens", type=int, default=32, help="the length of each answer")
    parser.add_argument("--reference", type=Path, help="a JSON file for transformers' results")
    args = parse_with_flags(parser)

    has_file = args.reference and args.reference.exists()
    known: Json = json.loads(args.reference.read_text()) if has_file else {}
    if missing := [path for path in args.pictures if path.name not in known]:
        results = references(args.model, missing, args.tokens)
        known |= {path.name: result for path, result in zip(missing, results, strict=True)}
        if args.reference:
            args.reference.write_text(json.dumps(known))

    flags = ["--device", args.device, "--precision", args.precision, "--ctx", "4k", *args.flags]
    with serving(args.binary, args.model, "--parallel", "1", *flags) as server:
        outcomes = [agrees(server, path, known[path.name], args.tokens) for path in args.pictures]
    raise SystemExit(0 if all(outcomes) else 1)


if __name__ == "__main__":
    main()
