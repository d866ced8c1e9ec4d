#!/usr/bin/env python3
"""Write seeded LoRA adapters for the models of model_fixtures.py, with the logits that PEFT gives.

Each folder is a PEFT adapter with `logits.f32`. Some also have `adapter.gguf`: the same change in
the conventions of llama.cpp. For the models of published_fixtures.py, its converter writes it.

    PYTHONPATH=LLAMA_CPP:LLAMA_CPP/gguf-py tools/lora_fixtures.py crates/quantmill/tests/fixtures
"""

import argparse
import itertools
import runpy
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import peft
import safetensors.torch
import torch
from model_fixtures import COLUMNS, MARGIN, MODELS, load, logits_and_margin

DENSE = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
DELTA_NET = ["in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "out_proj"]
PER_LAYER = ["per_layer_model_projection", "per_layer_input_gate", "per_layer_projection"]
QUERIES = {"target_modules": ["q_proj"]}
# name: (model, PEFT's options)
ADAPTERS: dict[str, tuple[str, dict[str, Any]]] = {
    "llama-patterns": (
        "llama",
        {
            "target_modules": [*DENSE, "lm_head"],
            "rank_pattern": {"q_proj": 12, r"^model\.layers\.1\.mlp\.(up|down)_proj": 1},
            "alpha_pattern": {"layers.0.self_attn.k_proj": 3, "k_proj": 9, "proj": 100},
        },
    ),
    "llama-stabilised": (
        "llama",
        {"target_modules": ["k_proj", "v_proj"], "r": 16, "use_rslora": True},
    ),
    "granite-stacks": (
        "granite-moe",
        {
            "target_modules": ["q_proj", "k_proj"],
            "target_parameters": [*STACKS, "router.weight"],
            "rank_pattern": {"experts.down_proj": 2},
            "alpha_pattern": {"router.weight": 3},
        },
    ),
    "qwen2-moe-shared": (
        "qwen2-moe",
        {
            "target_modules": ["shared_expert_gate", "lm_head"]
            + [f"shared_expert.{name}" for name in DENSE[4:]],
            "target_parameters": STACKS[1:],
        },
    ),
    "mixtral-modules": ("mixtral", {"target_modules": ["gate", "w1", "w2", "w3"]}),
    # The head of this model is tied, and stays as it was while its embedding is replaced.
    "llama-own-embedding": ("llama", QUERIES | {"modules_to_save": ["embed_tokens", "norm"]}),
    "llama-own-head": ("llama", QUERIES | {"modules_to_save": ["lm_head", "up_proj"]}),
    "llama-tied-copies": (
        "llama",
        QUERIES | {"modules_to_save": ["lm_head"], "ensure_weight_tying": True},
    ),
    "llama-changed-base": ("llama", QUERIES),
    "llama-biases": ("llama-biased", QUERIES | {"bias": "all"}),
    # This one also changes the vision tower.
    "gemma4-linear": (
        "gemma4-small",
        {"target_modules": rf".*language_model.*\.({'|'.join(DENSE + PER_LAYER)})|.*input_proj"},
    ),
    "gpt-oss-stacks": ("gpt-oss-floats", QUERIES | {"target_parameters": STACKS}),
    "qwen3.5-delta-net": ("qwen3.5", {"target_modules": [*DELTA_NET, "q_proj"], "r": 2}),
    "qwen3-next-joined": (
        "qwen3-next",
        {"target_modules": ["in_proj_qkvz", "in_proj_ba"], "modules_to_save": ["input_layernorm"]},
    ),
}
BY_LLAMA_CPP = ["qwen3.5-delta-net"]
AS_GGUF = ["llama-patterns", "granite-stacks"]
ALPHA = 6


def noise(*shape: int) -> torch.Tensor:
    """Large enough to change the logits by far more than any tolerance; exact in bf16."""
    return (torch.randn(shape) * 0.12).bfloat16()


def save_seeded(base: Path, config: Any, folder: Path) -> None:
    model = peft.get_peft_model(load(base), config)
    changes_base = folder.name.endswith("-changed-base")
    for name, weight in model.named_parameters():
        if "lora_" in name:
            weight.copy_(noise(*weight.shape))
        elif weight.requires_grad or (changes_base and "embed_tokens" in name):
            weight.add_(noise(*weight.shape))
    model.bfloat16().peft_config["default"].base_model_name_or_path = None
    model.save_pretrained(folder, save_embedding_layers=changes_base or "auto")
    (folder / "README.md").unlink()


def save_by_module(base: Path, config: Any, folder: Path) -> None:
    """As under transformers 4, where each expert was a module. PEFT converts that as it loads."""
    factors = {}
    for name, weight in safetensors.torch.load_file(base / "model.safetensors").items():
        module = name.removesuffix(".weight")
        if module.rsplit(".", 1)[-1] in config.target_modules:
            factors[f"base_model.model.{module}.lora_A.weight"] = noise(config.r, weight.shape[1])
            factors[f"base_model.model.{module}.lora_B.weight"] = noise(weight.shape[0], config.r)
    config.save_pretrained(folder)
    safetensors.torch.save_file(factors, folder / "adapter_model.safetensors")


def gguf_factors(model: Any) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
    """Each weight's name and factors. GGUF has one alpha, so the second factor makes up for it."""
    config = model.config
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers).mapping
    for path, layer in model.base_model.model.named_modules():
        if not isinstance(layer, peft.tuners.lora.LoraLayer):
            continue
        a, b = layer.lora_A["default"].weight, layer.lora_B["default"].weight
        factor = layer.scaling["default"] * layer.r["default"] / ALPHA
        if ".experts" in path:
            b, a, _ = layer.get_delta_factors("default")
            parts = ["gate", "up"] if layer.parameter_name == "gate_up_proj" else ["down"]
            for part, rows in zip(parts, b.chunk(len(parts), dim=1), strict=True):
                yield f"blk.{path.split('.')[2]}.ffn_{part}_exps", a, rows * factor
            continue
        if path.endswith(("q_proj", "k_proj")):
            b = b.reshape(-1, 2, config.head_dim // 2, b.shape[1]).swapaxes(1, 2).reshape(b.shape)
        yield names[path.replace("block_sparse_moe.router", "mlp.gate")][1], a, b * factor


def save_gguf(model: Any, architecture: str, path: Path) -> None:
    out = gguf.GGUFWriter(path, architecture)
    out.add_type(gguf.GGUFType.ADAPTER)
    out.add_string(gguf.Keys.Adapter.TYPE, "lora")
    out.add_float32(gguf.Keys.Adapter.LORA_ALPHA, ALPHA)
    for name, a, b in gguf_factors(model):
        out.add_tensor(f"{name}.weight.lora_a", a.contiguous().numpy())
        out.add_tensor(f"{name}.weight.lora_b", b.contiguous().numpy())
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


def write(folder: Path, base: Path, options: dict[str, Any]) -> None:
    """Takes the first seed with which the routers meet no near-tie."""
    save = save_by_module if folder.name.endswith("-modules") else save_seeded
    for seed in itertools.count():
        shutil.rmtree(folder, ignore_errors=True)
        torch.manual_seed(seed)
        save(base, peft.LoraConfig(**{"r": 4, "lora_alpha": ALPHA} | options), folder)
        model = peft.PeftModel.from_pretrained(load(base), folder)
        logits, margin = logits_and_margin(model)
        if margin > MARGIN:
            break
    logits[:, :COLUMNS].numpy().astype("<f4").tofile(folder / "logits.f32")
    if folder.name in AS_GGUF:
        save_gguf(model, MODELS[base.name][1], folder / "adapter.gguf")
    if folder.name in BY_LLAMA_CPP:
        out = str(folder / "adapter.gguf")
        sys.argv[1:] = [str(folder), "--base", str(base), "--outfile", out, "--outtype", "bf16"]
        runpy.run_module("convert_lora_to_gguf", run_name="__main__")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=ADAPTERS, help="the adapters [default: all]")
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    for name in args.names:
        model, options = ADAPTERS[name]
        write(args.folder / "adapters" / name, args.folder / model, options)


if __name__ == "__main__":
    main()
