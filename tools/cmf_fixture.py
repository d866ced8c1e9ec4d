#!/usr/bin/env python3
"""Write a tiny seeded CMF file with every variant of the decoder that only CMF can ask for.

The logits come from transformers' dots1, which has a sigmoid router with a selection bias and a
scale, and a shared expert without a gate. The file stores its gains less 1, as Gemma does, and the
experts of one layer in three encodings.

    tools/cmf_fixture.py crates/quantmill/tests/fixtures/cmf-variants
"""

import argparse
import itertools
import json
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from model_fixtures import COLUMNS, COMMON, MARGIN, PLAIN, logits_and_margin, seeded

SETTINGS = COMMON | {
    "rope_parameters": PLAIN,
    "first_k_dense_replace": 1,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "n_shared_experts": 3,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "sliding_window": None,
}
ENCODINGS = [torch.float32, torch.float16, torch.bfloat16]  # by their ids
WORD = 2**64


def hash64(data: bytes) -> int:
    def mix(x: int) -> int:
        x = (x ^ x >> 33) * 0xFF51AFD7ED558CCD % WORD
        x = (x ^ x >> 33) * 0xC4CEB9FE1A85EC53 % WORD
        return x ^ x >> 33

    total = len(data)
    for at, (word,) in enumerate(struct.iter_unpack("<Q", data + bytes(-len(data) % 8))):
        total ^= mix(word) ^ at * 0x9E3779B97F4A7C15 % WORD
    return mix(total)


def tensors(model: Any) -> Iterator[tuple[str, torch.Tensor]]:
    for name, weight in model.state_dict().items():
        module, field = name.rsplit(".", 1)
        if module.endswith(".experts"):
            parts = ["gate", "up"] if field == "gate_up_proj" else ["down"]
            for expert, both in enumerate(weight):
                for at, (part, rows) in enumerate(zip(parts, both.chunk(len(parts)), strict=True)):
                    encoding = ENCODINGS[expert % 3 if at == 0 else 1]
                    yield f"{module}.{expert}.{part}_proj.weight", rows.to(encoding)
        elif field == "e_score_correction_bias":
            yield module.replace(".gate", ".expert_bias"), weight
        elif module.endswith("norm"):
            yield name, weight - 1
        else:
            yield name.replace("shared_experts", "shared_expert"), weight.half()


def arch(config: Any) -> dict[str, Any]:
    same = "hidden_size intermediate_size num_attention_heads head_dim vocab_size rms_norm_eps"
    return {key: getattr(config, key) for key in same.split()} | {
        "arch_name": "qwen3_moe",
        "num_layers": config.num_hidden_layers,
        "num_kv_heads": config.num_key_value_heads,
        "max_position_embeddings": config.max_position_embeddings,
        "layer_types": ["FullAttention"] * config.num_hidden_layers,
        "rope_theta": PLAIN["rope_theta"],
        "norm_style": "gemma",
        "moe": {
            "num_experts": config.n_routed_experts,
            "top_k": config.num_experts_per_tok,
            "moe_intermediate_size": config.moe_intermediate_size,
            "norm_topk_prob": config.norm_topk_prob,
            "router_sigmoid": True,
            "routed_scaling_factor": config.routed_scaling_factor,
        },
    }


def container(model: Any) -> bytes:
    records, names, data = b"", b"", b""
    for name, weight in tensors(model):
        payload = weight.contiguous().view(torch.uint8).numpy().tobytes()
        data += bytes(-len(data) % 64)
        dims = [*weight.shape] + [0] * (6 - weight.ndim)
        kind = (len(names), len(name), ENCODINGS.index(weight.dtype), weight.ndim)
        records += struct.pack("<IHBB6I3Q", *kind, *dims, len(data), len(payload), hash64(payload))
        names, data = names + name.encode(), data + payload
    directory = struct.pack("<2Q", len(records) // 56, 16 + len(records)) + records + names
    header = json.dumps({"version": 2, "quant_type": "F16", "arch": arch(model.config)}).encode()
    end = 128 + len(header) + len(directory)
    padding = bytes(-end % 4096)
    sections = [128, len(header), 128 + len(header), len(directory), end + len(padding), len(data)]
    envelope = struct.pack("<4s3I14Q", b"CMF\1", 2, 0, 1, *sections, *[0] * 8)
    return envelope + header + directory + padding + data


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    folder: Path = parser.parse_args().folder
    torch.set_grad_enabled(False)
    for seed in itertools.count():
        model = seeded(transformers.AutoConfig.for_model("dots1", **SETTINGS), seed)
        model.model.layers[1].mlp.gate.e_score_correction_bias.normal_(0.0, 0.3)
        logits, margin = logits_and_margin(model)
        if margin > MARGIN / 4:  # a sigmoid's slope is at most a quarter
            break
    folder.mkdir(exist_ok=True)
    logits[:, :COLUMNS].numpy().astype("<f4").tofile(folder / "logits.f32")
    (folder / "model.cmf").write_bytes(container(model))


if __name__ == "__main__":
    main()
