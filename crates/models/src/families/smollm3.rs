//! SmolLM3: Llama in which every fourth layer has no position embedding (NoPE).

use quantmill_graph::Value;

use super::{Family, GgufConvention, llama};
use crate::Result;
use crate::keys::{Key, Keys, Unit, all_but_every};
use crate::layers::{Attention, Decoder, Mlp};
use crate::trace::Trace;

pub const FAMILY: Family = Family {
    model_types: &["smollm3"],
    defaults: r#"{
        "vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 11008,
        "num_hidden_layers": 36, "num_attention_heads": 16, "num_key_value_heads": 4,
        "max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "rope_theta": 2e6,
        "tie_word_embeddings": true
    }"#,
    names: &[llama::NAMES],
    unused: &[],
    gguf: GgufConvention::interleaved("smollm3"),
    build,
};

/// Despite its name in config.json, 1 means that the layer has RoPE.
const ROPE_LAYERS: Key = Key::new("no_rope_layers", "attention.rope_pattern", "").with(Unit::Bits);

fn build(keys: &mut Keys, model: &mut Trace) -> Result<Value> {
    let decoder = Decoder::read(keys)?;
    let rope = keys.rope(decoder.heads.dim)?;
    let default = all_but_every(keys.config_or("no_rope_layer_interval", 4)?, decoder.layers);
    let has_rope = keys.per_layer(ROPE_LAYERS, decoder.layers)?.unwrap_or(default);
    keys.record(ROPE_LAYERS, &has_rope);
    let nope_slides = keys.config_or("use_sliding_window", false)?;
    let windows = keys.windows(has_rope.iter().map(|&rope| nope_slides && !rope).collect())?;
    let llama = Attention::gqa(&decoder, &rope).biased(keys.config_or("attention_bias", false)?);
    let mlp = Mlp { bias: keys.config_or("mlp_bias", false)?, ..Mlp::read(keys)? };

    let mut x = decoder.embed(model)?;
    for (index, window) in windows.into_iter().enumerate() {
        let attention = Attention { window, rope: has_rope[index].then_some(&rope), ..llama };
        x = decoder.block(&mut model.layer(index), x, &attention, &mlp)?;
    }
    decoder.head(model, x)
}
