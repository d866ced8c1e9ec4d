//! Qwen2 and Qwen2.5: Llama with biases on queries, keys and values.

use quantmill_graph::Value;

use super::{Family, GgufConvention, llama};
use crate::Result;
use crate::keys::Keys;
use crate::layers::{Attention, Decoder, Mlp};
use crate::trace::Trace;

pub const FAMILY: Family = Family {
    model_types: &["qwen2"],
    defaults: r#"{
        "vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 22016,
        "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 32,
        "max_position_embeddings": 32768, "rms_norm_eps": 1e-6,
        "sliding_window": 4096, "max_window_layers": 28
    }"#,
    names: &[llama::NAMES],
    unused: &[],
    gguf: GgufConvention::named("qwen2"),
    build,
};

fn build(keys: &mut Keys, model: &mut Trace) -> Result<Value> {
    let decoder = Decoder::read(keys)?;
    let rope = keys.rope(decoder.heads.dim)?;
    let windows = upper_windows(keys, decoder.layers)?;
    let mlp = Mlp::read(keys)?;

    let mut x = decoder.embed(model)?;
    for (index, window) in windows.into_iter().enumerate() {
        let attention = Attention { window, qkv_bias: true, ..Attention::gqa(&decoder, &rope) };
        x = decoder.block(&mut model.layer(index), x, &attention, &mlp)?;
    }
    decoder.head(model, x)
}

/// The layers from `max_window_layers` on slide, if the window is enabled.
pub fn upper_windows(keys: &mut Keys, layers: usize) -> Result<Vec<Option<usize>>> {
    let first = keys.config_or("max_window_layers", 0)?;
    windows_if_enabled(keys, (0..layers).map(|layer| layer >= first).collect())
}

/// Qwen's checkpoints state a window even where they do not use it.
pub fn windows_if_enabled(keys: &mut Keys, default: Vec<bool>) -> Result<Vec<Option<usize>>> {
    if !keys.config_or("use_sliding_window", false)? {
        keys.ignore_in_config("sliding_window");
    }
    keys.windows(default)
}
