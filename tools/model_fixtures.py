#!/usr/bin/env python3
"""Write a tiny seeded model of each architecture, with the logits that transformers gives.

Each folder has a checkpoint, the same weights as GGUF, and `logits.f32`: the first COLUMNS logits
at each of TOKENS positions. llama.cpp's converter writes the GGUF files of CONVERTED. The others
are written in its conventions, with `gguf`.

    PYTHONPATH=LLAMA_CPP:LLAMA_CPP/gguf-py tools/model_fixtures.py crates/quantmill/tests/fixtures
"""

import argparse
import importlib
import itertools
import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import tokenizers
import torch
import transformers

TOKENS, COLUMNS = 70, 32
# Routers must prefer their picks by this much, so that rounding cannot change them.
MARGIN = 0.02
MTP_COUNTS = {"mtp_num_hidden_layers", "num_nextn_predict_layers"}
COMMON = {
    "vocab_size": 48,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
    "bos_token_id": None,
    "eos_token_id": None,
}
PLAIN = {"rope_type": "default", "rope_theta": 1000.0}
YARN = PLAIN | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
MIXTURE = {"num_local_experts": 3, "num_experts_per_tok": 2}
QWEN_MIXTURE = MIXTURE | {"moe_intermediate_size": 16, "norm_topk_prob": True}
GRANITE = {
    "hidden_size": 64,
    "intermediate_size": 16,
    "tie_word_embeddings": True,
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.125,
    "residual_multiplier": 0.5,
    "logits_scaling": 6.0,
}
# name: (model_type, GGUF architecture, configuration)
MODELS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "llama": (
        "llama",
        "llama",
        {"rope_parameters": LLAMA3, "tie_word_embeddings": True, "vocab_size": 259},
    ),
    "llama-biased": (
        "llama",
        "llama",
        {
            "rope_parameters": PLAIN | {"rope_type": "linear", "factor": 2.0},
            "attention_bias": True,
            "mlp_bias": True,
        },
    ),
    "mistral-sharded": ("mistral", "llama", {"sliding_window": 20}),
    "qwen2": (
        "qwen2",
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 33, "max_window_layers": 1},
    ),
    "qwen2-moe": (
        "qwen2_moe",
        "qwen2moe",
        {
            "num_experts": 3,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 16,
            "shared_expert_intermediate_size": 48,
        },
    ),
    "qwen3": ("qwen3", "qwen3", {"rope_parameters": YARN}),
    "qwen3-moe": ("qwen3_moe", "qwen3moe", QWEN_MIXTURE),
    "qwen3-moe-fused": (
        "qwen3_moe",
        "qwen3moe",
        QWEN_MIXTURE | {"norm_topk_prob": False, "mlp_only_layers": [0]},
    ),
    "mixtral": ("mixtral", "llama", MIXTURE),
    "granite": ("granite", "granite", GRANITE),
    "granite-moe": ("granitemoe", "granitemoe", GRANITE | MIXTURE),
    "smollm3": ("smollm3", "smollm3", {"num_hidden_layers": 4, "pad_token_id": None}),
    "mellum": (
        "mellum",
        "mellum",
        QWEN_MIXTURE
        | {
            "sliding_window": 32,
            "layer_types": ["sliding_attention", "full_attention"],
            "rope_parameters": {
                "full_attention": YARN | {"attention_factor": 1.1386294361119891},
                "sliding_attention": PLAIN | {"rope_theta": 200.0},
            },
        },
    ),
}
CONVERTED = ("granite", "granite-moe", "smollm3")
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CONTROL = ["<|im_start|>", "<|im_end|>"]


def prompt() -> list[int]:
    """The tests work this out in the same way."""
    return [(7 * at * at + 3 * at + at // 5) % 47 for at in range(TOKENS)]


def seeded(config: Any, seed: int) -> Any:
    """Weights large enough for every part to matter, which bf16 and f16 both hold exactly."""
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            weight.normal_(0.0, weight.shape[-1] ** -0.5)
        else:
            weight.normal_(1.0 if "norm" in name else 0.0, 0.2)
        weight.copy_(((weight * 4096).round() / 4096).bfloat16())
    return model.eval()


def logits_and_margin(model: Any) -> tuple[torch.Tensor, float]:
    """The prompt's logits, and the least by which any router preferred its picks."""
    config = model.config.get_text_config()
    top_k = getattr(config, "num_experts_per_tok", 0) or getattr(config, "top_k_experts", 0) or 0
    margins: list[float] = []

    def watch(router: Any, inputs: tuple[torch.Tensor, ...]) -> None:
        scores = torch.nn.functional.linear(inputs[0], router.weight, getattr(router, "bias", None))
        bias = getattr(router, "e_score_correction_bias", inputs[1] if inputs[1:] else None)
        if bias is not None:
            # The sigmoid's slope is at most 1/4.
            scores = 4 * (scores.sigmoid() + bias)
        if (groups := getattr(router, "num_group", None) or 1) > 1:
            by_group = scores.view(-1, groups, scores.shape[-1] // groups)
            merits = by_group.topk(1 if bias is None else 2).values.sum(-1)
            least, next_best = merits.topk(router.topk_group + 1).values[:, -2:].T
            margins.append((least - next_best).min().item())
            scores = by_group.masked_fill((merits < least[:, None])[..., None], -1e3).flatten(1)
        ranked = scores.sort(descending=True).values
        margins.append((ranked[..., top_k - 1] - ranked[..., top_k]).min().item())

    for module in model.modules():
        if type(module).__name__.endswith("Router"):
            # Gemma 4's router has a norm before its projection.
            getattr(module, "proj", module).register_forward_pre_hook(watch)
    logits = model(torch.tensor([prompt()]), use_cache=False).logits[0]
    assert margins or not top_k or "moe" not in getattr(config, "layers_block_type", ["moe"])
    return logits, min(margins, default=1.0)


def load(folder: Path) -> Any:
    """A checkpoint in f32. A multimodal one keeps its wrapper."""
    config = json.loads((folder / "config.json").read_text())
    name = config["architectures"][0] if "text_config" in config else "AutoModelForCausalLM"
    model_class = getattr(transformers, name)
    return model_class.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def settled(config: Any) -> tuple[Any, torch.Tensor]:
    """The first seeded model whose routers meet no near-tie, and its logits."""
    for seed in itertools.count():
        model = seeded(config, seed)
        logits, margin = logits_and_margin(model)
        if margin > MARGIN:
            break
    return model, logits


def add_settings(out: gguf.GGUFWriter, config: Any) -> None:
    out.add_block_count(config.num_hidden_layers)
    out.add_context_length(config.max_position_embeddings)
    out.add_vocab_size(config.vocab_size)
    out.add_embedding_length(config.hidden_size)
    out.add_feed_forward_length(config.intermediate_size)
    out.add_head_count(config.num_attention_heads)
    out.add_head_count_kv(config.num_key_value_heads)
    out.add_key_length(config.head_dim)
    out.add_value_length(config.head_dim)
    out.add_layer_norm_rms_eps(config.rms_norm_eps)
    if getattr(config, "sliding_window", None):
        out.add_sliding_window(config.sliding_window)
        if kinds := getattr(config, "layer_types", None):
            out.add_sliding_window_pattern([kind == "sliding_attention" for kind in kinds])
    if hasattr(config, "num_experts_per_tok"):
        out.add_expert_count(getattr(config, "num_local_experts", 0) or config.num_experts)
        out.add_expert_used_count(config.num_experts_per_tok)
    if hasattr(config, "moe_intermediate_size"):
        out.add_expert_feed_forward_length(config.moe_intermediate_size)
        if config.model_type == "qwen2_moe":
            out.add_expert_shared_feed_forward_length(config.shared_expert_intermediate_size)
        elif not config.norm_topk_prob:
            out.add_expert_weights_norm(False)


def add_rope(out: gguf.GGUFWriter, model: Any) -> None:
    tables = model.config.rope_parameters
    rope = tables.get("full_attention", tables)
    out.add_rope_freq_base(rope["rope_theta"])
    if "sliding_attention" in tables:
        out.add_rope_freq_base_swa(tables["sliding_attention"]["rope_theta"])
    if rope["rope_type"] == "llama3":
        dim = model.config.head_dim
        plain = rope["rope_theta"] ** -(torch.arange(0, dim, 2) / dim)
        out.add_tensor("rope_freqs.weight", (plain / model.model.rotary_emb.inv_freq).numpy())
    elif rope["rope_type"] != "default":
        out.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        out.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn":
        out.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
        if "attention_factor" in rope:
            out.add_rope_scaling_yarn_attn_factor(rope["attention_factor"])


def gguf_tensors(model: Any, architecture: str) -> Iterator[tuple[str, torch.Tensor]]:
    config = model.config
    names: dict[str, Any] = {}
    for known in (gguf.MODEL_ARCH.LLAMA, gguf.MODEL_ARCH.QWEN2MOE, gguf.MODEL_ARCH.QWEN3MOE):
        names |= gguf.TensorNameMap(known, config.num_hidden_layers).mapping
    heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    for name, weight in model.named_parameters():
        module, field = name.rsplit(".", 1)
        if module.endswith(".experts"):
            block = f"blk.{module.split('.')[2]}"
            parts = ["gate", "up"] if field == "gate_up_proj" else ["down"]
            for part, stack in zip(parts, weight.chunk(len(parts), dim=1), strict=True):
                yield f"{block}.ffn_{part}_exps.weight", stack
            continue
        count = heads.get(module.rsplit(".", 1)[-1])
        if count and architecture == "llama":
            halves = weight.reshape(count, 2, config.head_dim // 2, -1)
            yield f"{names[module][1]}.{field}", halves.swapaxes(1, 2).reshape(weight.shape)
        else:
            yield f"{names[module][1]}.{field}", weight


def add_tokenizer(out: gguf.GGUFWriter, folder: Path) -> None:
    """One token for each byte, two for chat, and one merge, which GGUF cannot do without."""
    tokens = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *CONTROL, "~~"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("~", "~")]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(CONTROL)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    settings = {"eos_token": CONTROL[1], "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))

    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("gpt-2")
    out.add_token_list(tokens)
    kinds = gguf.TokenType
    out.add_token_types([kinds.CONTROL if token in CONTROL else kinds.NORMAL for token in tokens])
    out.add_token_merges(["~ ~"])
    out.add_eos_token_id(257)
    out.add_chat_template(TEMPLATE)


def convert(checkpoint: Path, path: Path, with_mtp: bool = True, **options: Any) -> None:
    """Runs llama.cpp's converter. A checkpoint without a tokenizer gives a file without one."""
    config = json.loads((checkpoint / "config.json").read_text())
    converter = importlib.import_module("conversion").get_model_class(config["architectures"][0])
    with tempfile.TemporaryDirectory() as name:
        folder = Path(shutil.copytree(checkpoint, Path(name) / "tiny"))
        text = config.get("text_config", config)
        converter.no_mtp = not (with_mtp and text.keys() & MTP_COUNTS)
        has_tokenizer = (folder / "tokenizer.json").exists()
        if not has_tokenizer:
            # Gemma's converter cuts the embedding to the length of this list.
            stub = {"model": {"vocab": [""] * text["vocab_size"]}, "added_tokens": []}
            (folder / "tokenizer.json").write_text(json.dumps(stub))
        if config["model_type"] == "nemotron_h":
            # Through transformers, a dense model would get the default settings of experts.
            options["hparams"] = config
        # Only when it picks the type itself does it keep FP8.
        is_mixed = config.get("quantization_config", {}).get("quant_method") == "modelopt"
        kind = gguf.LlamaFileType.GUESSED if is_mixed else gguf.LlamaFileType.MOSTLY_BF16
        model = converter(folder, kind, path, eager=True, **options)
        if not has_tokenizer:
            # Mistral 3's converter hands its work to another.
            writer = getattr(model, "impl", model)
            writer.set_vocab = writer._set_vocab_none
        model.write()


def write_gguf(folder: Path, model: Any, architecture: str) -> None:
    sharded = folder.name.endswith("-sharded")
    out = gguf.GGUFWriter(folder / "model.gguf", architecture, split_max_tensors=8 * sharded)
    add_settings(out, model.config)
    add_rope(out, model)
    if folder.name == "llama":
        add_tokenizer(out, folder)
    else:
        out.add_tokenizer_model("none")
    for name, weight in gguf_tensors(model, architecture):
        exact = weight.ndim == 1 or "ffn_gate_inp" in name
        out.add_tensor(name, weight.numpy().astype(np.float32 if exact else np.float16))
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


def write(folder: Path, model_type: str, architecture: str, settings: dict[str, Any]) -> None:
    settings = COMMON | {"rope_parameters": PLAIN} | settings
    model, logits = settled(transformers.AutoConfig.for_model(model_type, **settings))
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    logits[:, :COLUMNS].numpy().astype("<f4").tofile(folder / "logits.f32")

    if folder.name not in CONVERTED:
        write_gguf(folder, model, architecture)
    model.bfloat16().save_pretrained(
        folder,
        max_shard_size="20KB" if folder.name.endswith("-sharded") else "1GB",
        save_original_format=not folder.name.endswith("-fused"),
    )
    (folder / "generation_config.json").unlink()
    if folder.name in CONVERTED:
        convert(folder, folder / "model.gguf")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=MODELS, help="the models [default: all]")
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    for name in args.names:
        write(args.folder / name, *MODELS[name])


if __name__ == "__main__":
    main()
