//! LFM2 and 2.5: short convolutions in most layers, and attention with QK norm in the others.

use quantmill_graph::{Activation, Value};

use super::{Family, GgufConvention, llama};
use crate::Result;
use crate::keys::{self, FileKind, Keys, MAX_SIZE, MLP_WIDTH};
use crate::layers::{Attention, Decoder, Layer, MAX_LAYERS, Mlp, ShortConvolution};
use crate::names::NameTable;
use crate::trace::Trace;

pub const FAMILY: Family = Family {
    model_types: &["lfm2"],
    defaults: r#"{
        "vocab_size": 65536, "hidden_size": 2560, "intermediate_size": 12288,
        "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8,
        "max_position_embeddings": 128000, "norm_eps": 1e-5, "rope_theta": 1e6,
        "tie_word_embeddings": true, "conv_L_cache": 3,
        "block_multiple_of": 256, "block_ffn_dim_multiplier": 1.0
    }"#,
    names: &[NAMES, llama::NAMES],
    unused: &[],
    gguf: GgufConvention::named("lfm2").in_ollama("lfm2", &[("output_norm", "token_embd_norm")]),
    build,
};

pub const NAMES: NameTable = &[
    ("model.embedding_norm", "token_embd_norm"),
    ("model.layers.#.operator_norm", "blk.#.attn_norm"),
    ("model.layers.#.ffn_norm", "blk.#.ffn_norm"),
    ("model.layers.#.self_attn.q_layernorm", "blk.#.attn_q_norm"),
    ("model.layers.#.self_attn.k_layernorm", "blk.#.attn_k_norm"),
    ("model.layers.#.self_attn.out_proj", "blk.#.attn_output"),
    ("model.layers.#.conv.in_proj", "blk.#.shortconv.in_proj"),
    ("model.layers.#.conv.conv", "blk.#.shortconv.conv"),
    ("model.layers.#.conv.out_proj", "blk.#.shortconv.out_proj"),
    ("model.layers.#.feed_forward.w1", "blk.#.ffn_gate"),
    ("model.layers.#.feed_forward.w3", "blk.#.ffn_up"),
    ("model.layers.#.feed_forward.w2", "blk.#.ffn_down"),
];

fn build(keys: &mut Keys, model: &mut Trace) -> Result<Value> {
    let (listed, layers) = (
        keys.config_or::<Option<Vec<usize>>>("full_attn_idxs", None)?,
        keys.require(keys::LAYERS)?,
    );
    if let Some(listed) = listed {
        let kind = |index| if listed.contains(&index) { "full_attention" } else { "conv" };
        keys.assume("layer_types", Vec::from_iter((0..MAX_LAYERS.min(layers)).map(kind)));
    }
    // Some of ollama's files state the width that a checkpoint does, and not the real one.
    if let Some(gate) = model.shape("blk.0.ffn_gate.weight") {
        keys.replace("feed_forward_length", gate.rows);
    }
    let width = mlp_width(keys)?;
    let mlp =
        Mlp { width: keys.record(MLP_WIDTH, width), activation: Activation::Silu, bias: false };
    build_with(keys, model, |_| &mlp)
}

/// LFM2 with any MLP in each layer.
pub fn build_with<'a>(
    keys: &mut Keys,
    model: &mut Trace,
    mlp_of: impl Fn(usize) -> &'a dyn Layer,
) -> Result<Value> {
    let (plain, attending) = decoder(keys)?;
    let decoder = Decoder { last_norm_name: "token_embd_norm", ..plain };
    let (rope, convolution) = (keys.rope(decoder.heads.dim)?, ShortConvolution::read(keys)?);
    let attention = Attention { qk_norm: Some(decoder.norm), ..Attention::gqa(&decoder, &rope) };

    let mut x = decoder.embed(model)?;
    for (index, attends) in attending.into_iter().enumerate() {
        let mixer: &dyn Layer = if attends { &attention } else { &convolution };
        x = decoder.block(&mut model.layer(index), x, mixer, mlp_of(index))?;
    }
    decoder.head(model, x)
}

/// The sizes of any LFM, and which of its layers attend.
pub fn decoder(keys: &mut Keys) -> Result<(Decoder, Vec<bool>)> {
    keys.rename("norm_eps", "rms_norm_eps");
    keys.rename("tie_embedding", "tie_word_embeddings");
    let attending = keys.attending(&["conv"])?;
    let decoder = Decoder::read(keys)?;
    Ok((decoder, keys.record_attending(&decoder, attending)?))
}

/// A checkpoint may state the width of an MLP without a gate that has as many weights.
fn mlp_width(keys: &mut Keys) -> Result<usize> {
    keys.rename("block_ff_dim", "intermediate_size");
    let mut width = keys.count(MLP_WIDTH, "MLP width", MAX_SIZE)?;
    if keys.kind() == FileKind::Checkpoint && keys.config_or("block_auto_adjust_ff_dim", true)? {
        width = 2 * width / 3;
        if let Some(factor) = keys.config_or::<Option<f64>>("block_ffn_dim_multiplier", None)? {
            let multiple = keys.config_or("block_multiple_of", 0)?;
            width =
                ((factor * width as f64) as usize).checked_next_multiple_of(multiple).unwrap_or(0);
        }
    }
    keys::within("MLP width", width, MAX_SIZE)
}
