//! LFM3: LFM2 with a norm after each branch, a gate for each head, and sliding layers.

use quantmill_graph::Value;
use serde_json::json;

use super::{Family, GgufConvention, gemma3, lfm2, llama, qwen3};
use crate::Result;
use crate::keys::{Keys, LAYERS};
use crate::layers::{Attention, Layer, MAX_LAYERS, Mlp, SeparateGate, ShortConvolution};
use crate::names::NameTable;
use crate::trace::Trace;

pub const FAMILY: Family = Family {
    model_types: &["lfm3"],
    defaults: r#"{
        "vocab_size": 128000, "hidden_size": 2048, "intermediate_size": 7680,
        "num_hidden_layers": 24, "num_attention_heads": 16, "num_key_value_heads": 4,
        "head_dim": 128, "max_position_embeddings": 128000, "norm_eps": 1e-5, "rope_theta": 1e6,
        "tie_word_embeddings": true, "conv_L_cache": 7, "sliding_window": 256
    }"#,
    names: &[NAMES, lfm2::NAMES, llama::NAMES, qwen3::NAMES],
    unused: &[],
    gguf: GgufConvention::named("lfm3"),
    build,
};

const NAMES: NameTable = &[
    ("model.embedding_norm", "output_norm"),
    ("model.layers.#.post_operator_norm", "blk.#.post_attention_norm"),
    ("model.layers.#.post_ffn_norm", "blk.#.post_ffw_norm"),
    ("model.layers.#.self_attn.gate_proj", "blk.#.attn_gate"),
    ("model.layers.#.self_attn.g_proj", "blk.#.attn_gate"),
];

fn build(keys: &mut Keys, model: &mut Trace) -> Result<Value> {
    assume_defaults(keys)?;
    let (decoder, attending) = lfm2::decoder(keys)?;
    let [full_rope, sliding_rope] = keys.ropes([decoder.heads.dim; 2])?;
    let windows = keys.windows(vec![false; decoder.layers])?;
    let full = qwen3::attention(keys, &decoder, &full_rope)?;
    let (convolution, mlp) = (ShortConvolution::read(keys)?, Mlp::read(keys)?);
    let is_gated = keys.config_or("use_attention_gate", true)?;
    let has_post_norms = keys.config_or("use_sandwich_norm", true)?;

    let mut x = decoder.embed(model)?;
    for (index, (attends, window)) in attending.into_iter().zip(windows).enumerate() {
        let layer = &mut model.layer(index);
        let attention = Attention {
            window,
            rope: Some(if window.is_some() { &sliding_rope } else { &full_rope }),
            separate_gate: layer.has("attn_gate.weight", is_gated).then_some(SeparateGate::Head),
            ..full
        };
        let mixer: &dyn Layer = if attends { &attention } else { &convolution };
        if layer.has("post_ffw_norm.weight", has_post_norms) {
            x = decoder.sandwich(layer, x, mixer, gemma3::ATTENTION_NORMS)?;
            x = decoder.sandwich(layer, x, &mlp, gemma3::MLP_NORMS)?;
        } else {
            x = decoder.block(layer, x, mixer, &mlp)?;
        }
    }
    decoder.head(model, x)
}

fn assume_defaults(keys: &mut Keys) -> Result<()> {
    let kind = |index: usize| match index % 4 {
        2 => "full_attention",
        0 if index > 0 => "sliding_attention",
        _ => "conv",
    };
    let layers = MAX_LAYERS.min(keys.require(LAYERS)?);
    keys.assume("layer_types", Vec::from_iter((0..layers).map(kind)));
    let tables = json!({
        "sliding_attention": { "rope_type": "default", "rope_theta": 1e4 },
        "full_attention": { "rope_type": "proportional", "partial_rotary_factor": 0.5 },
    });
    keys.assume("rope_parameters", tables);
    Ok(())
}
