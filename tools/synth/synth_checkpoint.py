#!/usr/bin/env python3
"""Write a quantised checkpoint of Llama 3 8B's size with random weights, for timing.

It has no tokenizer, which `quantmill bench` does not need.

    tools/synth/synth_checkpoint.py w4a16 llama-8b-w4a16
"""

import argparse
import json
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

HIDDEN, MLP, KEYS, VOCABULARY, GROUP = 4096, 14336, 1024, 128256, 128
PROJECTIONS = {
    "self_attn.q_proj": (HIDDEN, HIDDEN),
    "self_attn.k_proj": (KEYS, HIDDEN),
    "self_attn.v_proj": (KEYS, HIDDEN),
    "self_attn.o_proj": (HIDDEN, HIDDEN),
    "mlp.gate_proj": (MLP, HIDDEN),
    "mlp.up_proj": (MLP, HIDDEN),
    "mlp.down_proj": (HIDDEN, MLP),
}
FP8_INPUTS = {"group_0": {"input_activations": {"type": "float", "num_bits": 8, "dynamic": True}}}
SETTINGS = {
    "fp8": {"quant_method": "compressed-tensors", "config_groups": FP8_INPUTS},
    "fp8-block": {"quant_method": "fp8", "weight_block_size": [GROUP, GROUP]},
    "w4a16": {"quant_method": "compressed-tensors", "format": "pack-quantized"},
    "w4a16-asymmetric": {"quant_method": "compressed-tensors", "format": "pack-quantized"},
}
ELEMENT_BYTES = {"F8_E4M3": 1, "BF16": 2, "I32": 4}

# A type, dimensions, and the bytes that are repeated to fill them.
Tensor = tuple[str, tuple[int, ...], bytes]


def bf16(values: NDArray[np.float64] | float) -> bytes:
    return bytes((np.array(values, "<f4", ndmin=1).view("<u4") >> 16).astype("<u2").tobytes())


def projection(kind: str, rows: int, columns: int, noise: NDArray[np.uint8]) -> dict[str, Tensor]:
    size = columns**-0.5
    if kind.startswith("w4a16"):
        zeros: Tensor = ("I32", (rows // 8, columns // GROUP), b"\x78")
        return ({"weight_zero_point": zeros} if kind.endswith("asymmetric") else {}) | {
            "weight_packed": ("I32", (rows, columns // 8), noise.tobytes()),
            "weight_scale": ("BF16", (rows, columns // GROUP), bf16(size / 5)),
            "weight_shape": ("I32", (2,), np.array([rows, columns], "<i4").tobytes()),
        }
    by_block = kind == "fp8-block"
    grid = (rows // GROUP, columns // GROUP) if by_block else (rows, 1)
    return {
        "weight": ("F8_E4M3", (rows, columns), (noise & 0xFE).tobytes()),  # NaN is odd
        "weight_scale_inv" if by_block else "weight_scale": ("BF16", grid, bf16(size / 100)),
    }


def write(path: Path, tensors: dict[str, Tensor]) -> None:
    header, lengths = {}, [0]
    for name, (dtype, dims, _) in tensors.items():
        start = sum(lengths)
        lengths.append(ELEMENT_BYTES[dtype] * int(np.prod(dims)))
        header[name] = {"dtype": dtype, "shape": dims, "data_offsets": [start, sum(lengths)]}
    text = json.dumps(header).encode()
    with path.open("wb") as out:
        out.write(len(text).to_bytes(8, "little") + text)
        for (_, _, pattern), length in zip(tensors.values(), lengths[1:], strict=True):
            out.write(pattern * (length // len(pattern)))
            out.write(pattern[: length % len(pattern)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kind", choices=SETTINGS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--vocabulary", type=int, default=VOCABULARY)
    args = parser.parse_args()
    rng = np.random.default_rng(0)
    table: Tensor = ("BF16", (args.vocabulary, HIDDEN), bf16(rng.normal(0, 1 / 64, 1_000_003)))
    norm: Tensor = ("BF16", (HIDDEN,), bf16(1.0))
    tensors = {"model.embed_tokens": table, "lm_head": table, "model.norm": norm}
    for layer in range(args.layers):
        for name in ("input_layernorm", "post_attention_layernorm"):
            tensors[f"model.layers.{layer}.{name}"] = norm
    tensors = {f"{name}.weight": tensor for name, tensor in tensors.items()}
    for layer in range(args.layers):
        for name, shape in PROJECTIONS.items():
            fields = projection(args.kind, *shape, rng.integers(0, 256, 100_003, np.uint8))
            tensors |= {f"model.layers.{layer}.{name}.{field}": it for field, it in fields.items()}
    config = {
        "model_type": "llama",
        "hidden_size": HIDDEN,
        "intermediate_size": MLP,
        "vocab_size": args.vocabulary,
        "num_hidden_layers": args.layers,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rope_theta": 500000.0,
        "quantization_config": SETTINGS[args.kind],
    }
    args.folder.mkdir(parents=True, exist_ok=True)
    (args.folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    write(args.folder / "model.safetensors", tensors)


if __name__ == "__main__":
    main()
