"""Writes what transformers and llama.cpp do with tokenizers, for the tests of crates/text.

    python tools/tokenizer_goldens.py LLAMA_CPP_SOURCE

folders.json has small checkpoints' tokenizer files, with the ids that AutoTokenizer gives.
pre_tokenizers.json has each name in llama.cpp's table, with its settings and where its patterns cut
a text.
"""

import json
import re
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import regex
import transformers

DATA = Path(__file__).parent.parent / "crates/text/tests/data"
Json = dict[str, Any]

WORDS = (
    "Hello world, IT'S 12345 o'clock! We'll see; don't\r\n\n  fooBar(x)/\n/\t_init 3.14 1234567 "
    "caf\xe9 cafe\u0301 \u0915\u093f\u0924\u093e\u092c \u4f60\u597dab \u304b\u306a\uff0c"
    "\ud55c\uae00 \U0001f999  \n a\u200cb `x`+$y ... .Net!!\n\n      7 x\xb2 \u043c\u0438\u0440"
    "\u2026 IMGIMGABZ <sentinel:1> \u0e44\u0e17\u0e22\u20acz  \n"
)
TEXTS = ["a b", " a", "<s>a <x> b<y>a<z> <w>", "e\u0301 12<|endoftext|>", "</s> a<pad>"]


def added(content: str, **flags: bool) -> Json:
    unset = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
    return {"content": content, **unset, **flags}


def pipeline(pieces: list[str], merges: list[str], model: Json, **parts: Any) -> Json:
    vocab = {piece: index for index, piece in enumerate(["<s>", "</s>", *pieces])}
    model = {"type": "BPE", "vocab": vocab, "merges": merges, **model}
    tokens = [{"id": vocab[name], **added(name, special=True)} for name in ["<s>", "</s>"]]
    return {"version": "1.0", "added_tokens": tokens, "model": model, **parts}


def folders() -> Json:
    level = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": True,
        "use_regex": True,
    }
    letters = list("abdefnopstwxyz12<>|/")
    byte_pieces = [*letters, *"\u0120\xcc\u0123\xc3\xa9", "12", "\u0120b"]
    byte_level = pipeline(byte_pieces, ["1 2", "\u0120 b"], {}, pre_tokenizer=level, decoder=level)

    space = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    unspace = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
    strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    first = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    bos = {"<s>": {"id": "<s>", "ids": [0], "tokens": ["<s>"]}}
    begin = {"type": "TemplateProcessing", "single": first, "pair": first, "special_tokens": bos}
    pieces = pipeline(
        [*(f"<0x{byte:02X}>" for byte in range(256)), *letters, "▁", "▁a", "▁b"],
        ["▁ a", "▁ b"],
        {"byte_fallback": True},
        normalizer={
            "type": "Sequence",
            "normalizers": [{"type": "Prepend", "prepend": "▁"}, space],
        },
        decoder={
            "type": "Sequence",
            "decoders": [unspace, {"type": "ByteFallback"}, {"type": "Fuse"}, strip],
        },
        post_processor=begin,
    )
    padding: Json = {"strategy": {"Fixed": 16}, "direction": "Left", "pad_to_multiple_of": None}
    padding |= {"pad_id": 1, "pad_type_id": 0, "pad_token": "</s>"}
    truncation = {"max_length": 2, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
    trained = {"padding": padding, "truncation": truncation}
    bases = {
        "bytes": byte_level,
        "pieces": pieces,
        "padded": byte_level | trained,
        "padded after a beginning": byte_level | trained | {"post_processor": begin},
    }

    def case(base: str, family: str = "llama", files: Json | None = None, **config: Any) -> Json:
        own = {"config.json": {"model_type": family}, "tokenizer_config.json": config}
        return {"base": base, "files": own | (files or {})}

    numbered = {"100": added("<y>", special=True), "30": added("<x>", lstrip=True, rstrip=True)}
    legacy = {
        "added_tokens.json": {"<y>": 30, "<x>": 29},
        "special_tokens_map.json": {"pad_token": "<pad>", "additional_special_tokens": ["<z>"]},
    }
    llama: Json = {"tokenizer_class": "LlamaTokenizerFast"}
    cases = {
        "added_tokens_decoder": case("bytes", added_tokens_decoder=numbered),
        "legacy files": case("bytes", files=legacy, pad_token="<w>"),
        "legacy files beside added_tokens_decoder": case(
            "bytes", files=legacy, added_tokens_decoder=numbered
        ),
        "named tokens": case(
            "bytes", image_token="<w>", pad_token="<pad>", eos_token="<x>", bos_token="<y>"
        ),
        "extra tokens": case("bytes", additional_special_tokens=["<z>", "<x>"], sep_token="<y>"),
        "extra names": case("bytes", extra_special_tokens={"boi_token": "<z>"}),
        "add_bos_token": case("bytes", add_bos_token=True, bos_token="<s>"),
        "padding and truncation": case("padded"),
        "padding, truncation and a beginning": case("padded after a beginning"),
        "Qwen2 by its model": case("bytes", "qwen2", **llama),
        "Qwen3 by default": case("bytes", "qwen3", eos_token="</s>", unk_token=None),
        "Qwen3 with the generic class": case("bytes", "qwen3", tokenizer_class="TokenizersBackend"),
        "GPT-2's default tokens": case("bytes", tokenizer_class="GPT2Tokenizer"),
        "Llama's class on bytes": case("bytes", **llama),
        "Llama's class": case("pieces", **llama),
        "Llama's class, legacy": case("pieces", legacy=True, **llama),
        "Llama's class, no space": case("pieces", add_prefix_space=False, **llama),
        "Llama's class for Mistral": case("pieces", "mistral", **llama),
    }
    for entry in cases.values():
        with tempfile.TemporaryDirectory() as folder:
            for name, value in (entry["files"] | {"tokenizer.json": bases[entry["base"]]}).items():
                Path(folder, name).write_text(json.dumps(value))
            tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder)
        entry["ids"] = [tokenizer.encode(text) for text in TEXTS]
    return {"texts": TEXTS, "bases": bases, "cases": cases}


def word_ends(patterns: list[str]) -> str:
    words = [WORDS]
    for pattern in patterns:
        cuts = [sorted({0, len(word), *spans(pattern, word)}) for word in words]
        words = [
            word[start:end]
            for word, own in zip(words, cuts, strict=True)
            for start, end in zip(own, own[1:], strict=False)
        ]
    return " ".join(str(len("".join(words[: at + 1]).encode())) for at in range(len(words)))


def spans(pattern: str, text: str) -> list[int]:
    # In C++, `$` does not match before a last newline.
    pattern = re.sub(r"\$$", r"\\Z", pattern).replace(r"\p{AFMoE_digits}", r"\d+")
    return [at for match in regex.finditer(pattern, text) for at in match.span()]


def pre_tokenizers(source: str) -> list[Any]:
    source = re.sub(r"(?m)^\s*//.*$", "", source)
    patterns: dict[str, list[str]] = {}
    cases = r"((?:case LLAMA_VOCAB_PRE_TYPE_\w+:\s*)+)regex_exprs = \{(.*?)\};"
    for labels, body in re.findall(cases, source, re.DOTALL):
        texts = [json.loads(text) for text in re.findall(r'"(?:[^"\\]|\\.)*"', body)]
        patterns |= dict.fromkeys(re.findall(r"TYPE_(\w+)", labels), texts)
    groups: dict[tuple[bool, bool, str], list[str]] = defaultdict(list)
    table = source[source.index("tokenizer_pre.empty()") : source.index("unknown pre-tokenizer")]
    for condition, body in re.findall(r"else if \((.*?)\) \{(.*?)\}", table, re.DOTALL):
        if (kind := re.findall(r"PRE_TYPE_(\w+)", body)[0]) != "DEFAULT":
            flags = ("ignore_merges = true" in body, "add_bos = true" in body)
            groups[*flags, word_ends(patterns[kind])] += re.findall(r'"(.*?)"', condition)
    return [WORDS, [[names, *golden] for golden, names in groups.items()]]


def main(llama_cpp: Path) -> None:
    source = (llama_cpp / "src/llama-vocab.cpp").read_text()
    for name, goldens in [("folders", folders()), ("pre_tokenizers", pre_tokenizers(source))]:
        (DATA / f"{name}.json").write_text(json.dumps(goldens, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
