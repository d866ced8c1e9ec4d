#!/usr/bin/env python3
"""Write tiny seeded checkpoints in the layouts of published ones, and convert them with llama.cpp.

These are like the models of model_fixtures.py, but have their multimodal wrappers, their towers and
their real head sizes. Each GGUF file comes from llama.cpp's own converter, so it shares none of our
readings of the format.

    export PYTHONPATH=LLAMA_CPP:LLAMA_CPP/gguf-py
    tools/published_fixtures.py crates/quantmill/tests/fixtures
"""

import argparse
import json
import shutil
from pathlib import Path
from typing import Any

import safetensors.torch
import tokenizers
import torch
import transformers
from model_fixtures import COLUMNS, MARGIN, convert, logits_and_margin
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

Config = dict[str, Any]
Tensors = dict[str, torch.Tensor]

SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
TEXT = {
    "vocab_size": 48,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
}
MAX_SEEDS = 1000
TOWER = {"hidden_size": 8, "intermediate_size": 8, "patch_size": 2}
GEMMA_TOWER = TOWER | {"num_hidden_layers": 1, "num_attention_heads": 1}


def layers(*kinds: str) -> Config:
    return {"num_hidden_layers": len(kinds), "layer_types": list(kinds)}


def wrapped(model_class: str, model_type: str, text: Config, **outer: Any) -> Config:
    return {
        "architectures": [f"{model_class}ForConditionalGeneration"],
        "model_type": model_type,
        "text_config": text | {"model_type": f"{model_type}_text"},
        **outer,
    }


GEMMA3 = TEXT | {
    "num_hidden_layers": 6,
    "head_dim": 128,
    "query_pre_attn_scalar": 128,
    "sliding_window": 20,
    "rope_theta": 1000.0,
    "rope_local_base_freq": 200.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
GEMMA4 = TEXT | {
    "head_dim": 256,
    "global_head_dim": 512,
    "sliding_window": 20,
    "final_logit_softcapping": 3.0,
    "hidden_size_per_layer_input": 0,
    "num_kv_shared_layers": 0,
    "rope_parameters": {
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1000.0},
        SLIDING: {"rope_type": "default", "rope_theta": 200.0},
    },
}
GEMMA4_SMALL = layers(SLIDING, SLIDING, FULL, SLIDING, FULL) | {
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 16,
    "vocab_size_per_layer_input": 48,
}
GEMMA4_LARGE = layers(SLIDING, FULL) | {
    "attention_k_eq_v": True,
    "num_key_value_heads": 2,
    "num_global_key_value_heads": 1,
    "use_bidirectional_attention": "vision",
}
GEMMA4_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 3,
    "top_k_experts": 2,
    "moe_intermediate_size": 16,
}
GEMMA4_TOWER = GEMMA_TOWER | {"num_key_value_heads": 1, "head_dim": 8, "position_embedding_size": 4}
GPT_OSS = TEXT | {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "head_dim": 64,
    "num_local_experts": 3,
    "num_experts_per_tok": 2,
    "sliding_window": 20,
    "rope_theta": 1000.0,
    "rope_scaling": {
        "rope_type": "yarn",
        "factor": 4.0,
        "original_max_position_embeddings": 64,
        "truncate": False,
    },
}
# With three value heads to each of two key heads, tiling them differs from its own inverse.
HYBRID: Config = TEXT | {
    "head_dim": 256,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e3, "partial_rotary_factor": 0.25},
}
MROPE = {"mrope_interleaved": True, "mrope_section": [11, 11, 10]}
QWEN35 = HYBRID | {"rope_parameters": HYBRID["rope_parameters"] | MROPE}
QWEN_EXPERTS = layers(LINEAR, FULL) | {
    "num_experts": 3,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 48,
}
QWEN_TOWER = TOWER | {
    "depth": 1,
    "num_heads": 1,
    "out_hidden_size": 32,
    "num_position_embeddings": 4,
}
MODELS: dict[str, Config] = {
    "gemma3": wrapped(
        "Gemma3",
        "gemma3",
        GEMMA3,
        vision_config=GEMMA_TOWER | {"image_size": 4, "vision_use_head": False},
        mm_tokens_per_image=4,
    ),
    "gemma4-small": wrapped("Gemma4", "gemma4", GEMMA4 | GEMMA4_SMALL, vision_config=GEMMA4_TOWER),
    "gemma4-moe": wrapped("Gemma4", "gemma4", GEMMA4 | GEMMA4_LARGE | GEMMA4_EXPERTS),
    "gemma4-unified": wrapped(
        "Gemma4Unified",
        "gemma4_unified",
        GEMMA4 | GEMMA4_LARGE | {"head_dim": 32, "global_head_dim": 64, "vocab_size": 288},
    ),
    "gpt-oss": GPT_OSS | {"quantization_config": {"quant_method": "mxfp4"}},
    "gpt-oss-floats": GPT_OSS,
    "qwen3.5": wrapped(
        "Qwen3_5",
        "qwen3_5",
        QWEN35 | layers(LINEAR, FULL, LINEAR) | {"mtp_num_hidden_layers": 1},
        vision_config=QWEN_TOWER,
        tie_word_embeddings=True,
    ),
    "qwen3.5-moe": wrapped(
        "Qwen3_5Moe", "qwen3_5_moe", QWEN35 | QWEN_EXPERTS, vision_config=QWEN_TOWER
    ),
    "qwen3-next": HYBRID
    | QWEN_EXPERTS
    | {"architectures": ["Qwen3NextForCausalLM"], "model_type": "qwen3_next"},
}
# This one keeps config.json as transformers writes it, with `per_layer_config`.
RESAVED = "gemma4-moe"
WITH_TOKENIZER = "gemma4-unified"
# These norms take the residual stream far beyond f16's range.
HOT_NORMS = ("layers.4.post_feedforward", "layers.5.post_attention", "layers.5.post_feedforward")
GEMMA4_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn>{{ m.role }}\n{{ m.content }}<turn|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|turn>model\n{% endif %}"
)


def mean_and_spread(name: str, weight: torch.Tensor, model_type: str) -> tuple[float, float]:
    if model_type == "gpt_oss" and name.endswith("gate_up_proj"):
        return 0.0, 0.5  # large enough to reach the clamps
    if model_type == "gpt_oss" and name.endswith("down_proj"):
        return 0.0, 0.02
    if weight.ndim > 1:
        return 0.0, weight.shape[-1] ** -0.5
    if name.endswith(("A_log", "dt_bias")):
        return -1.0, 1.0  # states then fade over anything from one token to a hundred
    if model_type.startswith("gemma4") and "k_norm" in name:
        return len(weight) ** -0.5, 0.2 * len(weight) ** -0.5  # scores have no other scale
    if name.endswith("router.scale"):
        return len(weight) ** 0.5, 1.0
    if model_type == "gemma3" and any(norm in name for norm in HOT_NORMS):
        return 1e5, 2e4
    if model_type.startswith(("gemma3", "qwen", "muse")) and "linear_attn" not in name:
        return 0.0, 0.2  # these norms are zero-centred
    return float(any(word in name for word in ("norm", "scal", "sinks"))), 0.2


def seed_weights(model: Any) -> None:
    """Weights large enough for every part to matter, which bf16 holds exactly."""
    for name, weight in model.state_dict().items():
        weight.normal_(*mean_and_spread(name, weight, model.config.model_type))
        weight.copy_(weight.bfloat16())


def seed_mxfp4(model: Any) -> Tensors:
    """Random blocks for each stack of experts, which gets what transformers decodes them to."""
    packed: Tensors = {}
    for name, weight in model.named_parameters():
        if name.endswith(("gate_up_proj", "down_proj")):
            experts, columns, rows = weight.shape
            lowest = 123 if name.endswith("gate_up_proj") else 119
            shape = (experts, rows, columns // 32)
            blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            scales = torch.randint(lowest, lowest + 3, shape, dtype=torch.uint8)
            weight.copy_(convert_moe_packed_tensors(blocks, scales))
            packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    return packed


def unused_tensors(name: str, tensors: Tensors) -> Tensors:
    """Tensors that published checkpoints have, and that transformers passes over."""
    first = "model.language_model.layers.0."
    if name == "gemma4-small":
        own = [f"{first}self_attn.{part}.weight" for part in ("k_proj", "v_proj", "k_norm")]
        return {key.replace(".0.", ".3."): tensors[key].clone() for key in own}
    if name == "qwen3.5":
        own = [key for key in tensors if key.startswith((f"{first}mlp.", f"{first}input_"))]
        mtp = {key.replace(first, "mtp.layers.0."): tensors[key].clone() for key in own}
        return mtp | {"mtp.fc.weight": torch.zeros(32, 64).bfloat16()}
    return {}


def write_gemma4_tokenizer(folder: Path) -> None:
    """BPE with byte fallback. Its merges do not follow the order of its ids, as scores would."""
    special = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "<|turn>", "<turn|>"]
    special += ["<|tool_response>", "<image|>"]
    merges = [("b", "c"), ("a", "b"), ("▁", "a"), ("\n", "\n"), ("▁", "▁"), ("ab", "▁a")]
    pieces = ["</s>", "▁", "\n", *"abc", *reversed(["".join(pair) for pair in merges])]
    tokens = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    tokens += [f"<unused{index}>" for index in range(288 - len(tokens))]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = transformers.GemmaTokenizer(vocab=vocabulary, merges=merges, add_bos_token=True)
    tokenizer.add_tokens([tokenizers.AddedToken(token, special=True) for token in special])
    tokenizer.chat_template = GEMMA4_TEMPLATE
    tokenizer.save_pretrained(folder)
    settings = {"eos_token_id": [1, 6, 7], "suppress_tokens": [8, 280]}
    (folder / "generation_config.json").write_text(json.dumps(settings))


def write(folder: Path, config: Config) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    path, is_mxfp4 = folder / "config.json", "quantization_config" in config
    path.write_text(json.dumps({k: v for k, v in config.items() if k != "quantization_config"}))
    loaded = transformers.AutoConfig.from_pretrained(folder, attn_implementation="eager")
    for seed in range(MAX_SEEDS):
        torch.manual_seed(seed)
        model = getattr(transformers, config["architectures"][0])(loaded).eval()
        seed_weights(model)
        packed = seed_mxfp4(model) if is_mxfp4 else {}
        logits, margin = logits_and_margin(model)
        # MXFP4 is multiplied with activations that are rounded to int8.
        if margin > MARGIN * (2 if is_mxfp4 else 1):
            break
    else:
        raise RuntimeError(f"the routers of {folder.name} meet a near-tie with every seed")
    logits[:, :COLUMNS].numpy().astype("<f4").tofile(folder / "logits.f32")

    model.bfloat16().save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    if folder.name != RESAVED:
        path.write_text(json.dumps(config, indent=2) + "\n")
    saved = safetensors.torch.load_file(folder / "model.safetensors")
    tensors = {name: it.clone() for name, it in saved.items() if f"{name}_blocks" not in packed}
    tensors |= packed | unused_tensors(folder.name, tensors)
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "model.safetensors").chmod(0o644)
    if folder.name == WITH_TOKENIZER:
        write_gemma4_tokenizer(folder)
    joins = folder.name in ("gemma3", "qwen3.5-moe")
    convert(folder, folder / "model.gguf", fuse_qkv=joins, fuse_gate_up_exps=joins)


def main(models: dict[str, Config]) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=models, help="the models [default: all]")
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    for name in args.names:
        write(args.folder / name, models[name])


if __name__ == "__main__":
    main(MODELS)
