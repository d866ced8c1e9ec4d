//! GLM-4.7-Flash: DeepSeek-V3 in other sizes.

use quantmill_graph::Value;

use super::{Family, deepseek_v2};
use crate::Result;
use crate::keys::Keys;
use crate::trace::Trace;

pub const FAMILY: Family = Family {
    model_types: &["glm4_moe_lite"],
    defaults: r#"{
        "vocab_size": 154880, "hidden_size": 2048, "intermediate_size": 10240,
        "num_hidden_layers": 47, "num_attention_heads": 20,
        "max_position_embeddings": 202752, "rms_norm_eps": 1e-5,
        "kv_lora_rank": 512, "q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256,
        "n_routed_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 1536,
        "routed_scaling_factor": 1.8, "norm_topk_prob": true
    }"#,
    names: deepseek_v2::FAMILY.names,
    unused: &[],
    gguf: deepseek_v2::FAMILY.gguf.in_ollama("glm4moelite", &[]),
    build,
};

fn build(keys: &mut Keys, model: &mut Trace) -> Result<Value> {
    // Its class in transformers reads this list, and not the count.
    let kinds = keys.config_or("mlp_layer_types", vec![String::from("dense")])?;
    keys.replace("first_k_dense_replace", kinds.iter().take_while(|&kind| kind == "dense").count());
    deepseek_v2::build_latent(keys, model, true)
}
