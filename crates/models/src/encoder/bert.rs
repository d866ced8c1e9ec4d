//! BERT and XLM-RoBERTa: learned positions, attention both ways, and a LayerNorm after each residual.

use quantmill_graph::{Activation, AttentionLayer, Heads, LayerNorm, Mask, Rope, Value};
use quantmill_quant::Shape;

use super::{POSITION_AXIS, TYPE_AXIS};
use crate::families::{Family, GgufConvention};
use crate::keys::{self, Key, Keys, MAX_SIZE};
use crate::layers::checked_heads;
use crate::names::NameTable;
use crate::trace::Trace;
use crate::{Error, ParameterKind, Result};

pub const FAMILY: Family = Family {
    model_types: &["bert", "xlm-roberta"],
    defaults: r#"{
        "vocab_size": 30522, "hidden_size": 768, "intermediate_size": 3072,
        "num_hidden_layers": 12, "num_attention_heads": 12, "max_position_embeddings": 512,
        "layer_norm_eps": 1e-12
    }"#,
    names: &[NAMES],
    // Buffers, and the heads of pretraining.
    unused: &[
        "embeddings.position_ids",
        "embeddings.token_type_ids",
        "cls.predictions.",
        "cls.seq_relationship.",
        "lm_head.",
    ],
    gguf: GgufConvention::named("bert"),
    build: hidden_states,
};

const NAMES: NameTable = &[
    ("embeddings.word_embeddings", "token_embd"),
    ("embeddings.position_embeddings", "position_embd"),
    ("embeddings.token_type_embeddings", "token_types"),
    ("embeddings.LayerNorm", "token_embd_norm"),
    ("encoder.layer.#.attention.self.query", "blk.#.attn_q"),
    ("encoder.layer.#.attention.self.key", "blk.#.attn_k"),
    ("encoder.layer.#.attention.self.value", "blk.#.attn_v"),
    ("encoder.layer.#.attention.output.dense", "blk.#.attn_output"),
    ("encoder.layer.#.attention.output.LayerNorm", "blk.#.attn_output_norm"),
    ("encoder.layer.#.intermediate.dense", "blk.#.ffn_up"),
    ("encoder.layer.#.output.dense", "blk.#.ffn_down"),
    ("encoder.layer.#.output.LayerNorm", "blk.#.layer_output_norm"),
    // A reranker's two layers, in BERT and then in XLM-RoBERTa.
    ("pooler.dense", "cls"),
    ("classifier", "cls.output"),
    ("classifier.dense", "cls"),
    ("classifier.out_proj", "cls.output"),
];

pub const POSITIONS: &str = "position_embd.weight";

const EPSILON: Key = Key::new("layer_norm_eps", "attention.layer_norm_epsilon", "");
const MAX_LAYERS: usize = 1 << 12;

/// The last hidden state of every token.
fn hidden_states(keys: &mut Keys, model: &mut Trace) -> Result<Value> {
    keys.insist("hidden_act", "gelu")?;
    keys.insist("position_embedding_type", "absolute")?;
    keys.insist("is_decoder", false)?;
    keys.insist("attention.causal", false)?;
    let hidden = keys.count(keys::HIDDEN, "hidden size", MAX_SIZE)?;
    let mlp_width = keys.count(keys::MLP_WIDTH, "MLP width", MAX_SIZE)?;
    let count = keys.count(keys::HEADS, "head count", MAX_SIZE)?;
    let heads = Heads {
        query: count,
        key_value: keys.or(keys::KV_HEADS, count)?,
        dim: keys.or(keys::HEAD_DIM, hidden / count)?,
    };
    let heads = checked_heads(heads, keys.or(keys::VALUE_DIM, heads.dim)?)?;
    let epsilon = keys.require(EPSILON)?;
    if !(0.0..f32::INFINITY).contains(&epsilon) {
        return Err(Error::Config("its epsilon is out of range".into()));
    }

    let embedded = embed(keys, model, hidden)?;
    let mut x = layer_norm(model, embedded, "token_embd_norm", epsilon)?;
    for index in 0..keys.count(keys::LAYERS, "layer count", MAX_LAYERS)? {
        let layer = &mut model.layer(index);
        let attended = attention(layer, x, heads)?;
        x = layer.ops().add(x, attended, 1.0)?;
        x = layer_norm(layer, x, "attn_output_norm", epsilon)?;

        let up = layer.linear(x, "ffn_up", mlp_width, true)?;
        let activated = layer.ops().activation(up, Activation::ErfGelu)?;
        let down = layer.linear(activated, "ffn_down", hidden, true)?;
        x = layer.ops().add(x, down, 1.0)?;
        x = layer_norm(layer, x, "layer_output_norm", epsilon)?;
    }
    Ok(x)
}

/// `word + type + position`
fn embed(keys: &mut Keys, model: &mut Trace, hidden: usize) -> Result<Value> {
    let types = model.shape("token_types.weight").map_or(2, |shape| shape.rows);
    let mut table =
        |module, rows| model.weight(module, ParameterKind::Embedding, Shape::matrix(rows, hidden));
    let words = table("token_embd", keys.count(keys::VOCABULARY, "vocabulary", MAX_SIZE)?);
    let positions = table("position_embd", keys.count(keys::CONTEXT, "context", MAX_SIZE)?);
    let types = table("token_types", types);
    let mut x = model.ops().embed(&words, 1.0)?;
    for (table, axis) in [(types, TYPE_AXIS), (positions, POSITION_AXIS)] {
        let rows = model.ops().embed_coordinate(&table, axis)?;
        x = model.ops().add(x, rows, 1.0)?;
    }
    Ok(x)
}

fn attention(layer: &mut Trace, x: Value, heads: Heads) -> Result<Value> {
    let (query_width, width) = (heads.query * heads.dim, heads.key_value * heads.dim);
    layer.join("attn_qkv", 1, &[("attn_q", query_width), ("attn_k", width), ("attn_v", width)]);
    let operands = [
        layer.linear(x, "attn_q", query_width, true)?,
        layer.linear(x, "attn_k", width, true)?,
        layer.linear(x, "attn_v", width, true)?,
    ];
    // There is no RoPE, which the op takes as the fewest pairs, rotated by the angle 0.
    let rope =
        Rope { frequencies: layer.constant("rope", vec![0.0; 4]), magnitude: 1.0, axes: None };
    let causal = AttentionLayer::new(heads, rope, layer.kv_cache(heads));
    let attended =
        layer.ops().attention(operands, &AttentionLayer { mask: Mask::ByRow, ..causal })?;
    layer.linear(attended, "attn_output", layer.width(x), true)
}

fn layer_norm(layer: &mut Trace, x: Value, module: &str, epsilon: f32) -> Result<Value> {
    let width = layer.width(x);
    let [weight, bias] =
        ["weight", "bias"].map(|field| Some(layer.vector(&format!("{module}.{field}"), width)));
    Ok(layer.ops().layer_norm(x, &LayerNorm { weight, bias, epsilon })?)
}
