//! Qwen3-Next, from which Qwen3.5-MoE descends. Its checkpoints join DeltaNet's projections, and
//! some of its layers may have an MLP in place of experts.

use quantmill_graph::Value;

use super::{Family, GgufConvention, llama, mixtral, qwen2_moe, qwen3, qwen3_5};
use crate::Result;
use crate::keys::Keys;
use crate::layers::Mlp;
use crate::names::NameTable;
use crate::trace::Trace;

pub const FAMILY: Family = Family {
    model_types: &["qwen3_next"],
    defaults: r#"{
        "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 5632,
        "num_hidden_layers": 48, "num_attention_heads": 16, "num_key_value_heads": 2,
        "head_dim": 256, "max_position_embeddings": 32768, "rms_norm_eps": 1e-6,
        "partial_rotary_factor": 0.25, "linear_num_key_heads": 16, "linear_num_value_heads": 32,
        "num_local_experts": 512, "num_experts_per_tok": 10,
        "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512
    }"#,
    names: &[
        NAMES,
        qwen3_5::NAMES,
        llama::NAMES,
        qwen3::NAMES,
        mixtral::NAMES,
        qwen2_moe::EXPERT_NAMES,
        qwen2_moe::SHARED_NAMES,
    ],
    unused: &["mtp."],
    gguf: GgufConvention::named("qwen3next").in_ollama("qwen3next", qwen3_5::OLLAMA_NAMES),
    build,
};

const NAMES: NameTable = &[
    ("model.layers.#.linear_attn.in_proj_qkvz", "blk.#.ssm_in"),
    ("model.layers.#.linear_attn.in_proj_ba", "blk.#.ssm_ba"),
];

fn build(keys: &mut Keys, model: &mut Trace) -> Result<Value> {
    let renormalise = keys.config_or("norm_topk_prob", true)?;
    let (mlp, moe) = (Mlp::read(keys)?, qwen2_moe::experts(keys, renormalise)?);
    qwen3_5::build_with(keys, model, false, |keys, layer, index| {
        Ok(if qwen2_moe::is_dense(keys, layer, index)? { &mlp } else { &moe })
    })
}
