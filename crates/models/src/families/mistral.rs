//! Mistral: Llama with a sliding window, in every layer or, as in Ministral 8B, in those listed.

use quantmill_graph::Value;

use super::{Family, GgufConvention, gemma3, llama};
use crate::Result;
use crate::keys::{Keys, WINDOW};
use crate::layers::{Attention, Decoder, Mlp};
use crate::trace::Trace;

pub const FAMILY: Family = Family {
    model_types: &["mistral", "ministral"],
    defaults: r#"{
        "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 14336,
        "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8,
        "max_position_embeddings": 131072, "rms_norm_eps": 1e-6, "sliding_window": 4096
    }"#,
    names: &[llama::NAMES],
    unused: gemma3::FAMILY.unused,
    gguf: GgufConvention { marker: Some(WINDOW), ..llama::FAMILY.gguf },
    build,
};

fn build(keys: &mut Keys, model: &mut Trace) -> Result<Value> {
    let decoder = Decoder::read(keys)?;
    let rope = keys.rope(decoder.heads.dim)?;
    let windows = keys.windows(vec![true; decoder.layers])?;
    let mlp = Mlp::read(keys)?;

    let mut x = decoder.embed(model)?;
    for (index, window) in windows.into_iter().enumerate() {
        let attention = Attention { window, ..Attention::gqa(&decoder, &rope) };
        x = decoder.block(&mut model.layer(index), x, &attention, &mlp)?;
    }
    decoder.head(model, x)
}
