#!/usr/bin/env python3
"""Write tiny seeded embedders and rerankers, with what sentence-transformers makes of some texts.

Each GGUF file comes from llama.cpp's own converter.

    export PYTHONPATH=LLAMA_CPP:LLAMA_CPP/gguf-py
    tools/encoder_fixtures.py crates/quantmill/tests/fixtures/encoders
"""

import argparse
import importlib
import json
import shutil
import string
import tempfile
from pathlib import Path
from typing import Any

import gguf
import sentencepiece
import tokenizers
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from sentencepiece import sentencepiece_model_pb2

QUERY = "Where is the café?"
TEXTS = [
    "The CAFÉ is on the corner,  next to the station. ",
    "a",
    "Ｗide letters, 東京 and an unknown ☃",
    "the station " * 9,
    # This one has to be truncated.
    "there is no end to this text " * 30,
]
SIZES = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
MAX_TOKENS = 80
JUDGE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: Given a web search query, retrieve relevant passages that "
    "answer the query\n<Query>: {query}\n<Document>: {document}"
)
VERDICT = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"


def word_piece() -> Any:
    letters = list(string.ascii_lowercase)
    words = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        *",.?:東",
        "the",
        "cafe",
        "stat",
        "##ion",
    ]
    pieces = words + letters + [f"##{letter}" for letter in letters]
    return transformers.BertTokenizer(vocab={piece: at for at, piece in enumerate(pieces)})


def unigram(folder: Path) -> Any:
    """Trains SentencePiece, and numbers its pieces as XLM-RoBERTa does."""
    with tempfile.NamedTemporaryFile("w") as rules:
        rules.write("FF37\t57\n")
        rules.flush()
        with (folder / "sentencepiece.bpe.model").open("wb") as file:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter([QUERY, *TEXTS[:2], *TEXTS[3:], "Wide 東"]),
                model_writer=file,
                vocab_size=48,
                hard_vocab_limit=False,
                normalization_rule_tsv=rules.name,
                minloglevel=2,
            )
    trained = sentencepiece_model_pb2.ModelProto()
    trained.ParseFromString((folder / "sentencepiece.bpe.model").read_bytes())
    vocab = [(token, 0.0) for token in ["<s>", "<pad>", "</s>", "<unk>"]]
    vocab += [(it.piece, it.score) for it in trained.pieces[3:]] + [("<mask>", 0.0)]
    charsmap = trained.normalizer_spec.precompiled_charsmap
    return transformers.XLMRobertaTokenizer(vocab=vocab, _spm_precompiled_charsmap=charsmap)


def byte_pairs(appends_end: bool) -> Any:
    merges = [("y", "e"), ("ye", "s"), ("n", "o"), ("Ġ", "W"), ("Ġ", "T"), ("t", "h")]
    pieces = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()) + [a + b for a, b in merges]
    vocab = {piece: at for at, piece in enumerate(pieces)}
    tokenizer = transformers.Qwen2Tokenizer(vocab=vocab, merges=merges)
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    if appends_end:
        end = (tokenizer.eos_token, tokenizer.eos_token_id)
        tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            single=f"$A {end[0]}", pair=f"$A $B {end[0]}", special_tokens=[end]
        )
    return tokenizer


def seed(model: Any) -> Any:
    """Gives every parameter a value that matters, and that bf16 holds exactly."""
    for name, parameter in model.named_parameters():
        values = torch.randn_like(parameter) * 0.2 + ("norm.weight" in name.lower())
        parameter.copy_(values.bfloat16())
    return model.eval()


def write_checkpoint(folder: Path) -> tuple[Any, Any]:
    ranks = folder.name.endswith("reranker")
    auto: Any = transformers.AutoModelForSequenceClassification if ranks else transformers.AutoModel
    settings: dict[str, Any] = SIZES | {"num_labels": 1} if ranks else SIZES
    if folder.name.startswith("bert"):
        kind, tokenizer = "bert", word_piece()
        settings = settings | {"max_position_embeddings": MAX_TOKENS}
    elif folder.name.startswith("xlm"):
        kind, tokenizer = "xlm-roberta", unigram(folder)
        settings = settings | {"max_position_embeddings": MAX_TOKENS + 2, "type_vocab_size": 1}
    else:
        kind, tokenizer = "qwen3", byte_pairs(appends_end=not ranks)
        auto = transformers.AutoModelForCausalLM if ranks else auto
        settings = SIZES | {"num_key_value_heads": 1, "head_dim": 32, "tie_word_embeddings": True}
        settings["max_position_embeddings"] = 512 if ranks else MAX_TOKENS
    config = transformers.AutoConfig.for_model(kind, vocab_size=len(tokenizer), **settings)
    model = seed(auto.from_config(config))
    tokenizer.model_max_length = 512 if folder.name == "qwen3-reranker" else MAX_TOKENS
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


def embeddings(folder: Path) -> dict[str, Any]:
    mode = {"xlm-roberta": "cls", "qwen3": "lasttoken"}.get(folder.name, "mean")
    is_dense = folder.name == "bert-dense"
    pooling = modules.Pooling(32, pooling_mode=mode, include_prompt=not is_dense)
    last = seed(modules.Dense(32, 24)) if is_dense else modules.Normalize()
    stages = [modules.Transformer(str(folder)), pooling, last]
    model = SentenceTransformer(modules=stages, prompts={"query": "the query: "}, device="cpu")
    with tempfile.TemporaryDirectory() as saved:
        model.save(saved, create_model_card=False)
        shutil.copytree(saved, folder, dirs_exist_ok=True)
    model = SentenceTransformer(str(folder), device="cpu")
    return {
        "embeddings": model.encode(TEXTS).tolist(),
        "as_queries": model.encode(TEXTS, prompt_name="query").tolist(),
    }


def verdicts(folder: Path, model: Any, tokenizer: Any) -> list[float]:
    """Scores as Qwen3-Reranker's model card does."""
    yes, no = tokenizer.convert_tokens_to_ids(["yes", "no"])
    stages = [("Transformer", ""), ("LogitScore", "1_LogitScore")]
    listed = [{"type": f"sentence_transformers.{kind}", "path": path} for kind, path in stages]
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "1_LogitScore").mkdir()
    ids = {"true_token_id": yes, "false_token_id": no}
    (folder / "1_LogitScore/config.json").write_text(json.dumps(ids))
    scores, end = [], tokenizer.encode(VERDICT)
    for text in TEXTS:
        start = tokenizer.encode(JUDGE.format(query=QUERY, document=text))[: 512 - len(end)]
        logits = model(torch.tensor([start + end])).logits[0, -1]
        scores.append(torch.sigmoid(logits[yes] - logits[no]).item())
    return scores


def convert(folder: Path) -> None:
    is_qwen = folder.name.startswith("qwen3")
    architecture = json.loads((folder / "config.json").read_text())["architectures"][0]
    converter = importlib.import_module("conversion").get_model_class(architecture)
    model = converter(folder, gguf.LlamaFileType.MOSTLY_BF16, folder / "model.gguf", eager=True)
    # The converter knows pre-tokenizers only by what real vocabularies make of a text.
    model.get_vocab_base_pre = lambda _: "qwen2" if is_qwen else "bert-bge"
    model.write()


def write(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    torch.manual_seed(0)
    model, tokenizer = write_checkpoint(folder)
    if folder.name == "qwen3-reranker":
        expected = {"scores": verdicts(folder, model, tokenizer)}
    elif folder.name.endswith("reranker"):
        scores = CrossEncoder(str(folder), device="cpu").predict([(QUERY, it) for it in TEXTS])
        expected = {"scores": scores.tolist()}
    else:
        expected = embeddings(folder)
    if folder.name != "bert-dense":
        convert(folder)
    (folder / "sentencepiece.bpe.model").unlink(missing_ok=True)
    (folder / "expected.json").write_text(json.dumps({"query": QUERY, "texts": TEXTS} | expected))


def main() -> None:
    families = ["bert", "xlm-roberta", "qwen3"]
    names = [*families, "bert-dense", *(f"{family}-reranker" for family in families)]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=names, help="the models [default: all]")
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    for name in args.names:
        write(args.folder / name)


if __name__ == "__main__":
    main()
