//! Qwen3-MoE: Qwen3 with experts, in all layers or in some.

use quantmill_graph::Value;

use super::{Family, GgufConvention, llama, mixtral, qwen2, qwen2_moe, qwen3};
use crate::Result;
use crate::keys::{EXPERT_WIDTH, Keys};
use crate::layers::{Attention, Decoder, Layer, Mlp, Moe};
use crate::trace::Trace;

pub const FAMILY: Family = Family {
    model_types: &["qwen3_moe"],
    defaults: r#"{
        "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144,
        "num_hidden_layers": 24, "num_attention_heads": 32, "num_key_value_heads": 4,
        "max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "sliding_window": 4096,
        "num_local_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
        "norm_topk_prob": false
    }"#,
    names: &[llama::NAMES, qwen3::NAMES, mixtral::NAMES, qwen2_moe::EXPERT_NAMES],
    unused: &[],
    gguf: GgufConvention::named("qwen3moe"),
    build,
};

fn build(keys: &mut Keys, model: &mut Trace) -> Result<Value> {
    let decoder = Decoder::read(keys)?;
    let rope = keys.rope(decoder.heads.dim)?;
    keys.ignore_in_config("layer_types");
    let windows = qwen2::windows_if_enabled(keys, vec![true; decoder.layers])?;
    let attention = qwen3::attention(keys, &decoder, &rope)?;
    let (mlp, moe) = (Mlp::read(keys)?, experts(keys)?);

    let mut x = decoder.embed(model)?;
    for (index, window) in windows.into_iter().enumerate() {
        let layer = &mut model.layer(index);
        let mlp: &dyn Layer = if qwen2_moe::is_dense(keys, layer, index)? { &mlp } else { &moe };
        x = decoder.block(layer, x, &Attention { window, ..attention }, mlp)?;
    }
    decoder.head(model, x)
}

/// llama.cpp renormalises the routing weights unless a file says otherwise.
pub fn experts(keys: &mut Keys) -> Result<Moe> {
    let (width, renormalise) =
        (keys.require(EXPERT_WIDTH)?, keys.config_or("norm_topk_prob", true)?);
    Moe::read(keys, width, renormalise)
}
