#!/usr/bin/env python3
"""Write tiny seeded CMF files with every variant of the decoder that only CMF can ask for.

The logits come from the models of transformers that have them:

- glm4_moe: a sigmoid router with a selection bias and a scale, a shared expert without a gate,
  GELU, and a partial rotation. Its file has gains less 1, and a layer's experts in three encodings.
- vaultgemma: Gemma's gains, GELU and multipliers, and soft caps on scores and logits.
- hunyuan_v1_dense: head norms after the rotation.

    tools/cmf_fixture.py crates/quantmill/tests/fixtures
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

CAPS = {"attn_logit_softcapping": 5.0, "final_logit_softcapping": 3.0, "query_pre_attn_scalar": 20}
# Each folder's model, its settings, and what its header adds.
VARIANTS: dict[str, tuple[str, dict[str, Any], dict[str, Any]]] = {
    "cmf-variants": (
        "glm4_moe",
        {
            "rope_parameters": PLAIN | {"partial_rotary_factor": 0.5},
            "hidden_act": "gelu_pytorch_tanh",
            "use_qk_norm": True,
            "first_k_dense_replace": 1,
            "n_routed_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 16,
            "n_shared_experts": 3,
            "routed_scaling_factor": 2.5,
        },
        {
            "arch_name": "qwen3_moe",
            "norm_style": "gemma",
            "hidden_act": "gelu_tanh",
            "partial_rotary_factor": 0.5,
            "moe": {
                "num_experts": 4,
                "top_k": 2,
                "moe_intermediate_size": 16,
                "norm_topk_prob": True,
                "router_sigmoid": True,
                "routed_scaling_factor": 2.5,
            },
        },
    ),
    "cmf-capped": (
        "vaultgemma",
        CAPS | {"layer_types": ["full_attention"] * 2},
        CAPS | {"norm_style": "gemma", "hidden_act": "gelu_tanh"} | {"embed_multiplier": 32**0.5},
    ),
    "cmf-norms-last": ("hunyuan_v1_dense", {}, {"arch_name": "qwen3", "qk_norm_after_rope": True}),
}
RENAMED = {
    "shared_experts": "shared_expert",
    "pre_feedforward_layernorm": "post_attention_layernorm",
    "query_layernorm": "q_norm",
    "key_layernorm": "k_norm",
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
        for theirs, ours in RENAMED.items():
            name = name.replace(theirs, ours)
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
            yield name, weight - (model.config.model_type == "glm4_moe") * 1.0
        else:
            yield name, weight.half()


def arch(config: Any) -> dict[str, Any]:
    same = "hidden_size intermediate_size num_attention_heads head_dim vocab_size rms_norm_eps"
    return {key: getattr(config, key) for key in same.split()} | {
        "arch_name": "llama",
        "num_layers": config.num_hidden_layers,
        "num_kv_heads": config.num_key_value_heads,
        "max_position_embeddings": config.max_position_embeddings,
        "layer_types": ["FullAttention"] * config.num_hidden_layers,
        "rope_theta": PLAIN["rope_theta"],
    }


def container(model: Any, added: dict[str, Any]) -> bytes:
    records, names, data = b"", b"", b""
    for name, weight in tensors(model):
        payload = weight.contiguous().view(torch.uint8).numpy().tobytes()
        data += bytes(-len(data) % 64)
        dims = [*weight.shape] + [0] * (6 - weight.ndim)
        kind = (len(names), len(name), ENCODINGS.index(weight.dtype), weight.ndim)
        records += struct.pack("<IHBB6I3Q", *kind, *dims, len(data), len(payload), hash64(payload))
        names, data = names + name.encode(), data + payload
    directory = struct.pack("<2Q", len(records) // 56, 16 + len(records)) + records + names
    members = {"version": 2, "quant_type": "F16", "arch": arch(model.config) | added}
    header = json.dumps(members).encode()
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
    for name, (model_type, settings, added) in VARIANTS.items():
        settings = COMMON | {"rope_parameters": PLAIN, "tie_word_embeddings": False} | settings
        for seed in itertools.count():
            model = seeded(transformers.AutoConfig.for_model(model_type, **settings), seed)
            if model_type == "glm4_moe":
                model.model.layers[1].mlp.gate.e_score_correction_bias.normal_(0.0, 0.3)
            logits, margin = logits_and_margin(model)
            if margin > MARGIN / 4:  # a sigmoid's slope is at most a quarter
                break
        (folder / name).mkdir(exist_ok=True)
        logits[:, :COLUMNS].numpy().astype("<f4").tofile(folder / name / "logits.f32")
        (folder / name / "model.cmf").write_bytes(container(model, added))


if __name__ == "__main__":
    main()
