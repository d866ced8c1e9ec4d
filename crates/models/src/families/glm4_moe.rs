//! GLM-4.5, 4.6 and 4.7: DeepSeek-V3's experts and MTP block, with ordinary attention that rotates
//! half of each head.

use quantmill_graph::{Scoring, Value};

use super::{Family, GgufConvention, deepseek_v2, llama, mixtral, qwen2_moe, qwen3};
use crate::Result;
use crate::keys::Keys;
use crate::layers::{Attention, Decoder, Moe};
use crate::names::NameTable;
use crate::trace::Trace;

pub const FAMILY: Family = Family {
    model_types: &["glm4_moe"],
    defaults: r#"{
        "vocab_size": 151552, "hidden_size": 4096, "intermediate_size": 10944,
        "num_hidden_layers": 46, "num_attention_heads": 96, "num_key_value_heads": 8,
        "max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "partial_rotary_factor": 0.5,
        "n_routed_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1408,
        "norm_topk_prob": true, "first_k_dense_replace": 1, "num_nextn_predict_layers": 1
    }"#,
    names: &[
        NAMES,
        deepseek_v2::NAMES,
        llama::NAMES,
        qwen3::NAMES,
        mixtral::NAMES,
        qwen2_moe::EXPERT_NAMES,
    ],
    unused: &[],
    gguf: GgufConvention::named("glm4moe"),
    build,
};

const NAMES: NameTable =
    &[("model.layers.#.post_attention_layernorm", "blk.#.post_attention_norm")];

fn build(keys: &mut Keys, model: &mut Trace) -> Result<Value> {
    let decoder = Decoder { mlp_norm_name: "post_attention_norm", ..Decoder::read(keys)? };
    let rope = keys.partial_rope(decoder.heads.dim)?;
    let first = if model.target().is_ok() { decoder.layers } else { 0 };
    let is_normed =
        model.layer(first).has("attn_q_norm.weight", keys.config_or("use_qk_norm", false)?);
    let attention = Attention {
        qk_norm: is_normed.then_some(decoder.norm),
        qkv_bias: keys.config_or("attention_bias", false)?,
        ..Attention::gqa(&decoder, &rope)
    };
    let moe = Moe::read_routed(keys, Scoring::Sigmoid, false)?;
    deepseek_v2::build_with(keys, model, &decoder, &attention, moe)
}
