#!/usr/bin/env python3
"""Record what transformers makes of the models of model_fixtures.py when config.json is edited.

Each case removes some keys, so that its class's defaults apply, and sets others. `settings.json`
gets the cases, each with the first logits of the prompt's last position.

    tools/setting_fixtures.py crates/quantmill/tests/fixtures
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from model_fixtures import COLUMNS, PLAIN, YARN, load, prompt

SLIDING, FULL = "sliding_attention", "full_attention"
WINDOW: dict[str, Any] = {"use_sliding_window": True, "sliding_window": 9}
COMMON_DEFAULTS = ["rope_parameters", "rms_norm_eps", "max_position_embeddings", "hidden_act"]
MULTIPLIERS = ["embedding_multiplier", "attention_multiplier", "residual_multiplier"]
OLD_ROPE = ["rope_theta", "rope_scaling"]
GEMMA4_DEFAULTS = ["head_dim", "global_head_dim", "sliding_window", "final_logit_softcapping"]
UNTRUNCATED = YARN | {"truncate": False}


def case(model: str, absent: list[str] | None = None, **changes: Any) -> dict[str, Any]:
    return {"model": model, "absent": absent or [], "changes": changes}


def yarn(in_gguf: dict[str, Any], **members: Any) -> dict[str, Any]:
    """`in_gguf` has the keys that llama.cpp's converter adds for these members."""
    keys = {f"qwen3.rope.scaling.{name}": value for name, value in in_gguf.items()}
    return case("qwen3", rope_parameters=YARN | members) | {"gguf": keys}


CASES = [
    case("llama", COMMON_DEFAULTS),
    case("mistral-sharded", COMMON_DEFAULTS),
    case("mixtral", COMMON_DEFAULTS + ["num_experts_per_tok"]),
    case("qwen2", COMMON_DEFAULTS + ["layer_types", "max_window_layers"]),
    case("qwen2-moe", COMMON_DEFAULTS + ["norm_topk_prob", "qkv_bias"]),
    case("qwen3", COMMON_DEFAULTS),
    case("qwen3-moe", COMMON_DEFAULTS + ["norm_topk_prob"]),
    case("mellum", COMMON_DEFAULTS + ["norm_topk_prob"]),
    case("mellum", ["layer_types"]),
    case("granite", COMMON_DEFAULTS + MULTIPLIERS + ["logits_scaling"]),
    case("granite-moe", COMMON_DEFAULTS + MULTIPLIERS),
    case("smollm3", COMMON_DEFAULTS + ["no_rope_layers", "tie_word_embeddings"]),
    case("llama", hidden_act="swish", use_sliding_window=True),
    case("qwen3", tie_word_embeddings=True),
    case("mistral-sharded", layer_types=[FULL, SLIDING]),
    case("mistral-sharded", model_type="ministral", layer_types=[SLIDING, FULL]),
    case("mistral-sharded", sliding_window=None),
    case("mixtral", sliding_window=9, layer_types=[FULL, SLIDING], norm_topk_prob=False),
    case("qwen2-moe", ["layer_types"], **WINDOW),
    case("qwen3-moe", layer_types=[FULL, SLIDING], mlp_layer_types=["dense"] * 2, **WINDOW),
    case("smollm3", no_rope_layers=[1, 0, 0, 1]),
    case("smollm3", ["no_rope_layers", "layer_types"], no_rope_layer_interval=2, **WINDOW),
    case("qwen3", rope_parameters=YARN | {"factor": None, "beta_fast": 0}),
    case("qwen3", rope_parameters=YARN | {"mscale": 1.0, "mscale_all_dim": 0.5}),
    case("qwen3", original_max_position_embeddings=32),
    case("qwen3", rope_scaling={}, rope_parameters=PLAIN),
    case("mellum", rope_parameters={FULL: UNTRUNCATED, SLIDING: PLAIN}),
    yarn({"yarn_truncate": False}, truncate=False),
    yarn({"yarn_attn_factor": 0.878}, attn_factor=0.878),
    yarn({"yarn_attn_factor": 1.0, "yarn_ext_factor": 1.0}, attn_factor=1, extrapolation_factor=1),
    yarn({"yarn_attn_factor": 1.5}, attention_factor=1.5),
    case("gemma3", COMMON_DEFAULTS + OLD_ROPE + ["rope_local_base_freq", "sliding_window"]),
    case("gemma3", sliding_window_pattern=2, attn_logit_softcapping=1.0, hidden_act="relu"),
    case("gemma3", OLD_ROPE, rope_parameters={FULL: YARN}, layer_types=[FULL, SLIDING] * 3),
    case("gemma3", final_logit_softcapping=1.0),
    case("gemma3", ["query_pre_attn_scalar"]) | {"lost_in_gguf": "query_pre_attn_scalar"},
    case("gemma4-small", COMMON_DEFAULTS + GEMMA4_DEFAULTS, num_global_key_value_heads=2),
    case("gemma4-moe", layer_types=[SLIDING, SLIDING], sliding_window=9),
    case("gemma4-unified", COMMON_DEFAULTS + ["layer_types", "hidden_size_per_layer_input"]),
    case("gpt-oss-floats", COMMON_DEFAULTS + OLD_ROPE + ["sliding_window"]),
    case("gpt-oss-floats", layer_types=[FULL, SLIDING], rope_scaling=YARN),
    case("qwen3.5", COMMON_DEFAULTS + ["head_dim", "layer_types"], full_attention_interval=2),
    case("qwen3.5", rope_parameters=YARN | {"partial_rotary_factor": 0.5}),
    case("qwen3.5-moe", COMMON_DEFAULTS, norm_topk_prob=False, mlp_only_layers=[0]),
    case("qwen3-next", COMMON_DEFAULTS, partial_rotary_factor=0.5, rope_theta=500.0),
    case("qwen3-next", norm_topk_prob=False),
]


def last_logits(original: Path, edit: dict[str, Any]) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(original, folder, dirs_exist_ok=True)
        path = Path(folder) / "config.json"
        config = json.loads(path.read_text())
        settings = config.get("text_config", config)
        for key in edit["absent"]:
            settings.pop(key, None)
        settings |= edit["changes"]
        path.write_text(json.dumps(config))
        model = load(Path(folder))
        logits = model(torch.tensor([prompt()]), use_cache=False).logits[0, -1, :COLUMNS]
    return [float(f"{logit:.7g}") for logit in logits.tolist()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    folder: Path = parser.parse_args().folder
    torch.set_grad_enabled(False)
    rows = [edit | {"logits": last_logits(folder / edit["model"], edit)} for edit in CASES]
    lines = ",\n".join(json.dumps(row) for row in rows)
    (folder / "settings.json").write_text(f"[\n{lines}\n]\n")


if __name__ == "__main__":
    main()
