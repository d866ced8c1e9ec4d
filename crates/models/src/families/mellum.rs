//! Mellum 2: Qwen3-MoE with sliding and full layers, each kind with a RoPE table of its own.

use quantmill_graph::Value;

use super::{Family, GgufConvention, qwen3, qwen3_moe};
use crate::keys::{FileKind, Keys, all_but_every};
use crate::layers::{Attention, Decoder, Layer, Mlp};
use crate::trace::Trace;
use crate::{Error, Result};

pub const FAMILY: Family = Family {
    model_types: &["mellum"],
    defaults: r#"{
        "vocab_size": 98304, "hidden_size": 2304, "intermediate_size": 7168,
        "num_hidden_layers": 28, "num_attention_heads": 32, "num_key_value_heads": 4,
        "head_dim": 128, "max_position_embeddings": 131072, "rms_norm_eps": 1e-6,
        "num_local_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 896,
        "sliding_window": 1024,
        "rope_parameters": {
            "full_attention": { "rope_theta": 5e5 }, "sliding_attention": { "rope_theta": 1e4 }
        }
    }"#,
    names: qwen3_moe::FAMILY.names,
    unused: &["mtp."],
    gguf: GgufConvention::named("mellum"),
    build,
};

fn build(keys: &mut Keys, model: &mut Trace) -> Result<Value> {
    let decoder = Decoder::read(keys)?;
    let [full_rope, sliding_rope] = keys.ropes([decoder.heads.dim; 2])?;
    // Without a pattern, transformers has no sliding layer, and llama.cpp three in four.
    let period = if keys.kind() == FileKind::Checkpoint { 1 } else { 4 };
    let windows = keys.windows(all_but_every(period, decoder.layers))?;
    let full = qwen3::attention(keys, &decoder, &full_rope)?;
    let (mlp, moe) = (Mlp::read(keys)?, qwen3_moe::experts(keys)?);

    let mut x = decoder.embed(model)?;
    for (index, window) in windows.into_iter().enumerate() {
        let layer = &mut model.layer(index);
        let sliding = window.map(|_| Attention { window, rope: Some(&sliding_rope), ..full });
        let mlp: &dyn Layer = if is_dense(keys, layer, index)? { &mlp } else { &moe };
        x = decoder.block(layer, x, &sliding.unwrap_or(full), mlp)?;
    }
    decoder.head(model, x)
}

fn is_dense(keys: &mut Keys, layer: &Trace, index: usize) -> Result<bool> {
    let Some(types) = keys.config_or::<Option<Vec<String>>>("mlp_layer_types", None)? else {
        return Ok(keys.kind() != FileKind::Checkpoint && layer.shape("ffn_up.weight").is_some());
    };
    match types.get(index).map(String::as_str) {
        Some(word @ ("dense" | "sparse")) => Ok(word == "dense"),
        Some(word) => Err(Error::unsupported("mlp_layer_types", word)),
        None => Err(Error::Config(format!("`mlp_layer_types` lists only {} layers", types.len()))),
    }
}
