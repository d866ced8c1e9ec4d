//! DeepSeek-V3 and R1: V2 with a sigmoid router that has a selection bias, and an MTP block.

use quantmill_graph::Value;

use super::{Family, deepseek_v2};
use crate::Result;
use crate::keys::Keys;
use crate::trace::Trace;

pub const FAMILY: Family = Family {
    model_types: &["deepseek_v3"],
    defaults: r#"{
        "vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432,
        "num_hidden_layers": 61, "num_attention_heads": 128,
        "max_position_embeddings": 4096, "rms_norm_eps": 1e-6, "num_nextn_predict_layers": 1,
        "kv_lora_rank": 512, "q_lora_rank": 1536, "qk_nope_head_dim": 128, "v_head_dim": 128,
        "n_routed_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 2048,
        "n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5, "norm_topk_prob": true,
        "first_k_dense_replace": 3
    }"#,
    names: deepseek_v2::FAMILY.names,
    unused: &[],
    gguf: deepseek_v2::FAMILY.gguf,
    build,
};

fn build(keys: &mut Keys, model: &mut Trace) -> Result<Value> {
    deepseek_v2::build_latent(keys, model, true)
}
