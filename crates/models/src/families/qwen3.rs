//! Qwen3: Llama with a norm on each query head and key head.

use quantmill_graph::Value;

use super::{Family, GgufConvention, llama, qwen2};
use crate::Result;
use crate::keys::Keys;
use crate::layers::{Attention, Decoder, Mlp, Rope};
use crate::names::NameTable;
use crate::trace::Trace;

pub const FAMILY: Family = Family {
    model_types: &["qwen3"],
    defaults: r#"{
        "vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 22016,
        "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 32,
        "head_dim": 128, "max_position_embeddings": 32768, "rms_norm_eps": 1e-6,
        "sliding_window": 4096, "max_window_layers": 28
    }"#,
    names: &[llama::NAMES, NAMES],
    unused: &[],
    gguf: GgufConvention::named("qwen3"),
    build,
};

pub const NAMES: NameTable = &[
    ("model.layers.#.self_attn.q_norm", "blk.#.attn_q_norm"),
    ("model.layers.#.self_attn.k_norm", "blk.#.attn_k_norm"),
];

fn build(keys: &mut Keys, model: &mut Trace) -> Result<Value> {
    let (decoder, x) = hidden_states(keys, model)?;
    decoder.head(model, x)
}

/// The hidden state of every token, before the last norm.
pub fn hidden_states(keys: &mut Keys, model: &mut Trace) -> Result<(Decoder, Value)> {
    let decoder = Decoder::read(keys)?;
    let rope = keys.rope(decoder.heads.dim)?;
    let windows = qwen2::upper_windows(keys, decoder.layers)?;
    let (attention, mlp) = (attention(keys, &decoder, &rope)?, Mlp::read(keys)?);

    let mut x = decoder.embed(model)?;
    for (index, window) in windows.into_iter().enumerate() {
        x = decoder.block(&mut model.layer(index), x, &Attention { window, ..attention }, &mlp)?;
    }
    Ok((decoder, x))
}

pub fn attention<'a>(keys: &mut Keys, decoder: &Decoder, rope: &'a Rope) -> Result<Attention<'a>> {
    let normed = Attention { qk_norm: Some(decoder.norm), ..Attention::gqa(decoder, rope) };
    Ok(normed.biased(keys.config_or("attention_bias", false)?))
}
