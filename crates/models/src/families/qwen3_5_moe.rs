//! Qwen3.5-MoE: Qwen3.5 with Qwen2-MoE's experts in every layer.

use quantmill_graph::Value;

use super::{Family, GgufConvention, llama, mixtral, qwen2_moe, qwen3, qwen3_5};
use crate::Result;
use crate::keys::Keys;
use crate::trace::Trace;

pub const FAMILY: Family = Family {
    model_types: &["qwen3_5_moe", "qwen3_5_moe_text"],
    defaults: r#"{
        "vocab_size": 248320, "hidden_size": 2048,
        "num_hidden_layers": 40, "num_attention_heads": 16, "num_key_value_heads": 2,
        "head_dim": 256, "max_position_embeddings": 32768, "rms_norm_eps": 1e-6,
        "partial_rotary_factor": 0.25, "linear_num_key_heads": 16, "linear_num_value_heads": 32,
        "num_local_experts": 256, "num_experts_per_tok": 8,
        "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512
    }"#,
    names: &[
        qwen3_5::NAMES,
        llama::NAMES,
        qwen3::NAMES,
        mixtral::NAMES,
        qwen2_moe::EXPERT_NAMES,
        qwen2_moe::SHARED_NAMES,
    ],
    unused: qwen3_5::FAMILY.unused,
    gguf: GgufConvention::named("qwen35moe").in_ollama("qwen35moe", qwen3_5::OLLAMA_NAMES),
    build,
};

fn build(keys: &mut Keys, model: &mut Trace) -> Result<Value> {
    qwen3_5::record_rope_sections(keys, qwen3_5::DEFAULT_SECTIONS)?;
    keys.ignore("feed_forward_length");
    let moe = qwen2_moe::experts(keys, true)?;
    qwen3_5::build_with(keys, model, true, |_, _, _| Ok(&moe))
}
