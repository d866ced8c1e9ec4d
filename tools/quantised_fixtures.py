#!/usr/bin/env python3
"""Write tiny quantised checkpoints, and the logits of transformers on their dequantised weights.

It needs compressed-tensors, nvidia-modelopt, autoawq, auto-gptq, mlx and mlx-lm, none with a GPU.

    export PYTHONPATH=LLAMA_CPP:LLAMA_CPP/gguf-py
    tools/quantised_fixtures.py crates/quantmill/tests/fixtures/quantised
"""

import argparse
import json
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx_lm.utils
import numpy as np
import packers
import torch
import transformers
from model_fixtures import COLUMNS, convert, prompt
from packers import Packed, Tensors
from published_fixtures import seed_weights
from safetensors.torch import load_file, save_file

Config = dict[str, Any]
Packers = dict[str, Callable[[torch.Tensor], Packed]]

LLAMA = {
    "model_type": "llama",
    "vocab_size": 48,
    "hidden_size": 256,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "max_position_embeddings": 256,
    "tie_word_embeddings": True,
}
# Its projections are joined, so their rows are selected.
PHI = LLAMA | {"model_type": "phi3", "pad_token_id": None, "eos_token_id": None}
# Every token gets both experts, so rounding cannot change the selection.
MOE = LLAMA | {"model_type": "qwen3_moe", "moe_intermediate_size": 64}
MOE |= {"num_experts": 2, "num_experts_per_tok": 2}

floats = partial(packers.compressed, packing="float-quantized", type="float", num_bits=8)
integers = partial(packers.compressed, packing="pack-quantized", num_bits=4)
nvfp4 = partial(floats, packing="nvfp4-pack-quantized", num_bits=4, group_size=16)
FP8_INPUTS = {"group_0": {"input_activations": {"type": "float", "num_bits": 8, "dynamic": True}}}

# A model, its `quantization_config`, and the packer of the modules whose names have each word.
MODELS: dict[str, tuple[Config, Config, Packers]] = {
    "fp8-block": (
        MOE | {"num_attention_heads": 5},
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
        {
            "o_proj": partial(packers.fp8, block=(256, 160), scale_name="weight_scale_inv"),
            "_proj": partial(packers.fp8, block=(128, 128), scale_name="weight_scale_inv"),
        },
    ),
    "compressed-floats": (
        PHI,
        {"quant_method": "compressed-tensors", "config_groups": FP8_INPUTS},
        {
            "qkv_proj": partial(floats, strategy="channel"),
            "o_proj": partial(floats, strategy="tensor"),
            "gate_up_proj": partial(floats, strategy="block", block_structure=[128, 128]),
            "down_proj": partial(nvfp4, strategy="tensor_group", scale_dtype=torch.float8_e4m3fn),
        },
    ),
    "compressed-integers": (
        MOE,
        {"quant_method": "compressed-tensors", "format": "pack-quantized"},
        {
            "q_proj": partial(integers, group_size=32),
            "k_proj": partial(integers, group_size=32, symmetric=False),
            "v_proj": partial(integers, num_bits=8, strategy="channel"),
            "down_proj": partial(integers, group_size=64, symmetric=False),
            "o_proj": partial(integers, strategy="channel"),
            "_proj": partial(integers, group_size=128),
        },
    ),
    "modelopt": (
        MOE,
        {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"},
        {"self_attn": packers.modelopt_fp8, "experts": packers.modelopt_nvfp4},
    ),
    "awq": (
        LLAMA,
        {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm"},
        {"_proj": partial(packers.awq, group=128)},
    ),
    "gptq": (
        PHI,
        {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": True},
        {
            "qkv_proj": partial(packers.gptq, bits=4, group=128, is_symmetric=True, shuffled=True),
            "o_proj": partial(packers.gptq, bits=8, group=64, is_symmetric=True, shuffled=False),
            "up_proj": partial(packers.gptq, bits=4, group=64, is_symmetric=False, shuffled=True),
            "down_proj": partial(packers.gptq, bits=4, group=32, is_symmetric=False, shuffled=True),
        },
    ),
}

# The bits and the group of the modules whose names have each word. Others have 4 and 32.
MLX_LLAMA = {
    "q_proj": (2, 32),
    "k_proj": (3, 128),
    "v_proj": (8, 64),
    "o_proj": (5, 32),
    "gate_proj": (4, 128),
    "up_proj": (6, 64),
}


def seeded(folder: Path, settings: Config) -> Tensors:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    seed_weights(model)
    model.bfloat16().save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    return dict(load_file(folder / "model.safetensors"))


def save(tensors: Tensors, path: Path) -> None:
    save_file({name: it.contiguous() for name, it in tensors.items()}, path, {"format": "pt"})
    path.chmod(0o644)


def write_logits(config: Path, weights: Tensors, folder: Path) -> None:
    with tempfile.TemporaryDirectory() as plain:
        shutil.copy(config, plain)
        save({name: it.float() for name, it in weights.items()}, Path(plain, "model.safetensors"))
        kind = getattr(transformers, json.loads(config.read_text())["architectures"][0])
        logits = kind.from_pretrained(plain, dtype=torch.float32)(torch.tensor([prompt()])).logits
    logits[0, :, :COLUMNS].numpy().astype("<f4").tofile(folder / "logits.f32")


def write(folder: Path, settings: Config, quantisation: Config, by_word: Packers) -> None:
    weights = seeded(folder, settings)
    stored = dict(weights)
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        pack = next(pack for word, pack in by_word.items() if word in name)
        tensors, weights[name] = pack(stored.pop(name).float())
        stored |= {name.removesuffix("weight") + field: it for field, it in tensors.items()}
    config = folder / "config.json"
    write_logits(config, weights, folder)
    save(stored, folder / "model.safetensors")
    if quantisation["quant_method"] == "modelopt":
        modules = [name.removesuffix(".input_scale") for name in stored if "input_scale" in name]
        layers = {it: {"quant_algo": "NVFP4" if "experts" in it else "FP8"} for it in modules}
        quantisation = quantisation | {"quantized_layers": layers}
    stated = json.loads(config.read_text()) | {"quantization_config": quantisation}
    config.write_text(json.dumps(stated, indent=2) + "\n")


def write_adapter(folder: Path) -> None:
    folder.mkdir()
    module = "base_model.model.model.layers.0.self_attn.qkv_proj"
    factors = {"A": torch.randn(2, 256) / 16, "B": torch.randn(128, 2)}
    named = {f"{module}.lora_{side}.weight": it for side, it in factors.items()}
    save(named, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": ["qkv_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config) + "\n")


def to_torch(array: Any) -> torch.Tensor:
    return torch.from_numpy(np.array(array.astype(mx.float32)))


def config_for_mlx(source: Path) -> Config:
    """mlx-lm has other defaults, and passes over Qwen3.5's `layer_types`."""
    config: Config = transformers.AutoConfig.from_pretrained(source).to_dict()
    text = config.get("text_config", config)
    if "linear_num_key_heads" in text:
        text["full_attention_interval"] = text["layer_types"].index("full_attention") + 1
    return config


def load_in_mlx(source: Path) -> Any:
    """mlx-lm takes Qwen3.5's experts only in stacks, as they are published."""
    weights = load_file(source / "model.safetensors")
    ending = "0.up_proj.weight"
    firsts = [name for name in weights if "language_model" in name and name.endswith(ending)]
    for stem in [name.removesuffix(ending) for name in firsts]:
        names = sorted(name for name in weights if name.startswith(stem))
        down, gate, up = (torch.stack([weights.pop(it) for it in names[at::3]]) for at in range(3))
        weights |= {f"{stem}gate_up_proj": torch.cat([gate, up], 1), f"{stem}down_proj": down}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config_for_mlx(source)))
        save(weights, Path(folder, "model.safetensors"))
        return mlx_lm.utils.load_model(Path(folder))


def write_mlx(folder: Path, source: Path, by_word: dict[str, tuple[int, int]]) -> None:
    """mlx-lm renames and stacks tensors, so each row is found again by its values."""
    model, config = load_in_mlx(source)
    values_of: dict[bytes, torch.Tensor] = {}

    def choose(path: str, module: Any) -> Config:
        bits, group = next((it for word, it in by_word.items() if word in path), (4, 32))
        codes, scales, biases = mx.quantize(module.weight, group, bits)
        wide = [it.astype(mx.float32) for it in (scales, biases)]
        values = to_torch(mx.dequantize(codes, *wide, group, bits)).flatten(0, -2)
        for row, own in zip(to_torch(module.weight).flatten(0, -2), values, strict=True):
            values_of[row.numpy().tobytes()] = own
        return {"bits": bits, "group_size": group}

    model, config = mlx_lm.utils.quantize_model(model, config, 32, 4, quant_predicate=choose)
    mlx_lm.utils.save_model(folder, model)
    mlx_lm.utils.save_config(config, folder / "config.json")
    (folder / "model.safetensors.index.json").unlink()

    weights = {name: it.float() for name, it in load_file(source / "model.safetensors").items()}
    has_delta_net = any("linear_attn" in name for name in weights)
    for name, weight in weights.items():
        if has_delta_net and name.endswith("norm.weight") and "linear_attn" not in name:
            weight.copy_((weight + 1).bfloat16().float() - 1)  # as mlx-lm has rounded it
        for row in weight.view(-1, weight.shape[-1]):
            row.copy_(values_of.get(row.numpy().tobytes(), row))
    write_logits(source / "config.json", weights, folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="beside the fixtures of published_fixtures.py")
    folder = parser.parse_args().folder
    torch.set_grad_enabled(False)
    shutil.rmtree(folder, ignore_errors=True)
    for name, model in MODELS.items():
        write(folder / name, *model)
    write_adapter(folder / "gptq" / "adapter")
    with tempfile.TemporaryDirectory() as source:
        seeded(Path(source), LLAMA)
        write_mlx(folder / "mlx", Path(source), MLX_LLAMA)
    write_mlx(folder / "mlx-qwen3.5-moe", folder.parent / "qwen3.5-moe", {"out_proj": (8, 64)})
    convert(folder / "modelopt", folder / "modelopt" / "model.gguf")


if __name__ == "__main__":
    main()
