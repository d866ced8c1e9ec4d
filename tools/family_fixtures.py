#!/usr/bin/env python3
"""Write the fixtures of the families near Llama, the hybrids and those with latent attention.

They are made as those of published_fixtures.py are, each with its GGUF file from llama.cpp's own
converter.

    export PYTHONPATH=LLAMA_CPP:LLAMA_CPP/gguf-py
    tools/family_fixtures.py crates/quantmill/tests/fixtures
"""

from typing import Any

from published_fixtures import FULL, GEMMA_TOWER, SLIDING, TEXT, Config, layers, main


def causal(model_class: str, model_type: str, **settings: Any) -> Config:
    own = {"architectures": [f"{model_class}ForCausalLM"], "model_type": model_type}
    return own | TEXT | {"num_hidden_layers": 2, "pad_token_id": 0} | settings


def mistral3(model_type: str, **settings: Any) -> Config:
    text = TEXT | {"model_type": model_type, "num_hidden_layers": 2, "head_dim": 32} | settings
    return {
        "architectures": ["Mistral3ForConditionalGeneration"],
        "model_type": "mistral3",
        "text_config": text,
        "vision_config": GEMMA_TOWER | {"model_type": "pixtral", "head_dim": 8, "image_size": 4},
        "tie_word_embeddings": text.get("tie_word_embeddings", False),
    }


def phi3(original_context: int, pairs: int, **settings: Any) -> Config:
    factors = {
        "short_factor": [1 + pair / 8 for pair in range(pairs)],
        "long_factor": [1.0 + pair for pair in range(pairs)],
    }
    return causal(
        "Phi3",
        "phi3",
        rope_theta=1000.0,
        rope_scaling={"type": "longrope"} | factors,
        original_max_position_embeddings=original_context,
        **settings,
    )


def granite4(*kinds: str, **settings: Any) -> Config:
    config = causal("GraniteMoeHybrid", "granitemoehybrid", **layers(*kinds))
    mamba = {"n_heads": 2, "d_head": 32, "n_groups": 1, "d_state": 128, "d_conv": 4, "expand": 2}
    multipliers = {"embedding": 3.0, "attention": 0.2, "residual": 0.5}
    config |= {f"mamba_{name}": value for name, value in mamba.items()}
    config |= {f"{name}_multiplier": value for name, value in multipliers.items()}
    return config | {
        "logits_scaling": 2.0,
        "position_embedding_type": "nope" if "mamba" in kinds else "rope",
        "rope_theta": 1000.0,
        "shared_intermediate_size": 32,
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "tie_word_embeddings": True,
        **settings,
    }


def nemotron(pattern: str, **settings: Any) -> Config:
    config = causal("NemotronH", "nemotron_h", num_hidden_layers=len(pattern), head_dim=32)
    return config | {
        "hybrid_override_pattern": pattern,
        "layer_norm_epsilon": 1e-5,
        "mamba_num_heads": 4,
        "mamba_head_dim": 16,
        "n_groups": 2,
        "ssm_state_size": 128,
        "conv_kernel": 4,
        "expand": 2,
        "rope_theta": 10000,
        **settings,
    }


YARN = {"type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32}
EXPERTS: Config = {
    "n_routed_experts": 3,
    "num_experts_per_tok": 2,
    "n_shared_experts": 1,
    "moe_intermediate_size": 16,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.8,
}
GROUPS: Config = {"n_routed_experts": 6, "n_group": 2, "topk_group": 1}
DEEPSEEK = EXPERTS | {"first_k_dense_replace": 1, "rope_theta": 1000.0}
LATENT = DEEPSEEK | {
    "num_key_value_heads": 2,
    "q_lora_rank": 24,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 64,
    "v_head_dim": 24,
}
NEMOTRON_EXPERTS = EXPERTS | {"moe_shared_expert_intermediate_size": 48}
LFM: Config = {"norm_eps": 1e-5, "conv_L_cache": 3, "rope_theta": 1000.0}
GLM_LITE = causal("Glm4MoeLite", "glm4_moe_lite", **LATENT)
GLM = causal("Glm4Moe", "glm4_moe", head_dim=32, attention_bias=True, use_qk_norm=True, **DEEPSEEK)
MODELS: dict[str, Config] = {
    "mistral-small": mistral3("mistral", rope_theta=1000.0, sliding_window=None),
    "ministral3": mistral3(
        "ministral3",
        tie_word_embeddings=True,
        rope_parameters=YARN
        | {"rope_type": "yarn", "rope_theta": 1000.0, "beta_fast": 32.0, "beta_slow": 1.0}
        | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3},
    ),
    # The prompt is within the first one's original context, and beyond the second's.
    "phi3": phi3(128, 48, hidden_size=96, num_attention_heads=1, num_hidden_layers=1),
    "phi4-mini": phi3(
        32, 4, partial_rotary_factor=0.5, sliding_window=20, tie_word_embeddings=True
    ),
    "muse-glimmer": {
        "architectures": ["MuseGlimmerForConditionalGeneration"],
        "model_type": "muse_glimmer",
        "text_config": TEXT
        | layers(SLIDING, FULL)
        | {"model_type": "muse_glimmer_text", "head_dim": 32, "sliding_window": 20}
        | {"final_logit_softcapping": 3.0, "output_multiplier": 0.7, "qk_scale_factor": 1.5}
        | {"rope_parameters": {"rope_type": "default", "rope_theta": 1000.0}},
        "vision_config": GEMMA_TOWER | {"pos_emb_height": 2, "pos_emb_width": 2},
        "out_hidden_size": 32,
        "projector_hidden_size": 8,
    },
    "glm4-moe": GLM | {"partial_rotary_factor": 0.5},
    "glm4-moe-lite": GLM_LITE,
    "deepseek-v2": causal("DeepseekV2", "deepseek_v2", **LATENT)
    | GROUPS
    | {"q_lora_rank": None, "n_shared_experts": 2, "norm_topk_prob": False}
    | {"topk_method": "group_limited_greedy", "scoring_func": "softmax"}
    | {"rope_scaling": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}},
    "deepseek-v3": causal("DeepseekV3", "deepseek_v3", **LATENT)
    | GROUPS
    | {"scoring_func": "sigmoid", "rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "lfm2": causal("Lfm2", "lfm2", **layers("conv", FULL, "conv"), **LFM)
    | {"block_ff_dim": 60, "block_multiple_of": 16, "block_ffn_dim_multiplier": 1.0}
    | {"block_auto_adjust_ff_dim": True},
    "lfm2-moe": causal("Lfm2Moe", "lfm2_moe", **layers(FULL, "conv"), **LFM)
    | {"num_dense_layers": 1, "num_experts": 3, "num_experts_per_tok": 2}
    | {"moe_intermediate_size": 16},
    "lfm3": causal("Lfm3", "lfm3", **layers("conv", FULL, SLIDING), head_dim=32)
    | {"norm_eps": 1e-5, "conv_L_cache": 7, "sliding_window": 20}
    | {
        "rope_parameters": {
            FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.5, "rope_theta": 1e3},
            SLIDING: {"rope_type": "default", "rope_theta": 200.0},
        }
    },
    "nemotron-h": nemotron("M-*", time_step_limit=[0.0, float("inf")]),
    "nemotron-moe": nemotron("M*E", **NEMOTRON_EXPERTS),
    "nemotron-latent": nemotron("EM*", moe_latent_size=16, **NEMOTRON_EXPERTS),
    "granite4-h": granite4("mamba", "attention"),
    "granite4-h-moe": granite4(
        "attention", "mamba", num_local_experts=3, num_experts_per_tok=2, intermediate_size=16
    ),
    "granite4-micro": granite4("attention", "attention"),
}

if __name__ == "__main__":
    main(MODELS)
