//! Gemma 4: Gemma 3 with wider heads in its full layers, normed values, and a learned scale on the
//! residual stream after each layer.
//!
//! The small sizes give each layer an input of its own, and their last layers share earlier layers'
//! KV caches. The large sizes use keys as values in full layers. 26B-A4B has experts beside each MLP.

use std::collections::BTreeMap;
use std::f32::consts::FRAC_1_SQRT_2;

use quantmill_graph::{Activation, Heads, Mask, Value};
use quantmill_quant::Shape;
use serde::Deserialize;
use serde_json::json;

use super::gemma3::{self, ATTENTION_NORMS, FULL_BASE, SLIDING_BASE, SLIDING_PERIOD};
use super::{Family, GgufConvention, llama, qwen3};
use crate::keys::{self, FileKind, Key, Keys, MAX_SIZE, Unit, all_but_every, within};
use crate::layers::{Attention, Decoder, KeysValues, Layer, Mlp, Moe, RmsNorm, checked_heads};
use crate::names::NameTable;
use crate::trace::Trace;
use crate::{Error, ParameterKind, Result, vision};

pub const FAMILY: Family = Family {
    model_types: &["gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"],
    defaults: r#"{
        "vocab_size": 262144, "hidden_size": 2304, "intermediate_size": 9216,
        "num_hidden_layers": 30, "num_attention_heads": 8, "num_key_value_heads": 4,
        "head_dim": 256, "global_head_dim": 512, "rms_norm_eps": 1e-6, "tie_word_embeddings": true,
        "hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 262144
    }"#,
    names: &[gemma3::NAMES, llama::NAMES, qwen3::NAMES, NAMES],
    unused: &[
        "model.vision_tower.",
        "model.vision_embedder.",
        "model.embed_vision.",
        "model.audio_tower.",
        "model.embed_audio.",
    ],
    gguf: GgufConvention::named("gemma4").in_ollama("gemma4", OLLAMA_NAMES),
    build,
};

pub const NAMES: NameTable = &[
    ("model.layers.#.layer_scalar", "blk.#.layer_output_scale"),
    ("model.embed_tokens_per_layer", "per_layer_token_embd"),
    ("model.per_layer_model_projection", "per_layer_model_proj"),
    ("model.per_layer_projection_norm", "per_layer_proj_norm"),
    ("model.layers.#.per_layer_input_gate", "blk.#.inp_gate"),
    ("model.layers.#.per_layer_projection", "blk.#.proj"),
    ("model.layers.#.post_per_layer_input_norm", "blk.#.post_norm"),
    ("model.layers.#.post_feedforward_layernorm_1", "blk.#.post_ffw_norm_1"),
    ("model.layers.#.pre_feedforward_layernorm_2", "blk.#.pre_ffw_norm_2"),
    ("model.layers.#.post_feedforward_layernorm_2", "blk.#.post_ffw_norm_2"),
    ("model.layers.#.router.proj", "blk.#.ffn_gate_inp"),
    ("model.layers.#.router.scale", "blk.#.ffn_gate_inp.scale"),
    ("model.layers.#.router.per_expert_scale", "blk.#.ffn_down_exps.scale"),
    ("model.layers.#.experts.gate_up_proj", "blk.#.ffn_gate_up_exps"),
    ("model.layers.#.experts.down_proj", "blk.#.ffn_down_exps"),
    // Quantised checkpoints keep each expert apart.
    ("model.layers.#.experts.#.gate_proj", "blk.#.ffn_gate.#"),
    ("model.layers.#.experts.#.up_proj", "blk.#.ffn_up.#"),
    ("model.layers.#.experts.#.down_proj", "blk.#.ffn_down.#"),
];

const OLLAMA_NAMES: NameTable =
    &[("blk.#.ffn_gate_inp.per_expert_scale", "blk.#.ffn_down_exps.scale")];

const FULL_DIM: Key = Key::new("global_head_dim", "attention.key_length", "");
const SLIDING_DIM: Key = Key::new("head_dim", "attention.key_length_swa", "");
const SLIDING_VALUE_DIM: Key =
    Key::new("", "attention.value_length_swa", "").with(Unit::Descriptive);
const SHARING_LAYERS: Key = Key::new("num_kv_shared_layers", "attention.shared_kv_layers", "");
const INPUT_WIDTH: Key =
    Key::new("hidden_size_per_layer_input", "embedding_length_per_layer_input", "");

fn build(keys: &mut Keys, model: &mut Trace) -> Result<Value> {
    complete_config(keys)?;
    let decoder = gemma3::decoder(keys, |keys| Decoder::read_with(keys, sliding_heads))?;
    let windows = windows(keys, decoder.layers)?;
    let (heads, full_dim) = heads_of_layers(keys, &decoder, &windows)?;
    let [full_rope, sliding_rope] = keys.ropes([full_dim, decoder.heads.dim])?;
    let first_sharing = decoder.layers.saturating_sub(keys.stated_or(SHARING_LAYERS, 0)?);
    let mlp_widths = mlp_widths(keys, decoder.layers, first_sharing)?;
    let moe = experts(keys, model)?;
    let attention = Attention {
        value_norm: Some(decoder.norm.epsilon),
        scale: 1.0,
        ..qwen3::attention(keys, &decoder, &full_rope)?
    };

    let mut x = decoder.embed(model)?;
    let mut inputs = LayerInputs::of(keys, model, &decoder, x)?;
    // In the sliding layers of the large sizes, the rows of a picture see each other both ways. GGUF
    // has no key for that, but those sizes are the ones without per-layer inputs.
    let implied = keys.kind() == FileKind::Gguf && inputs.is_none();
    let stated = keys.has("use_bidirectional_attention");
    let sees_both_ways = decoder.reads_pictures && (stated || implied);
    // transformers lets them do so in the 12B's full layers too.
    let in_all_layers = keys.tower == Some(vision::GEMMA4_UNIFIED);
    for (index, &window) in windows.iter().enumerate() {
        if index == first_sharing {
            // No later position reads anything from the remaining layers.
            x = model.output_rows(x)?;
            if let Some(inputs) = &mut inputs {
                inputs.all = model.output_rows(inputs.all)?;
            }
        }
        let layer = &mut model.layer(index);
        let is_by_row =
            sees_both_ways && (window.is_some() || in_all_layers) && index < first_sharing;
        let attention = Attention {
            heads: heads[index],
            mask: if is_by_row { Mask::ByRow } else { Mask::Causal },
            window,
            rope: Some(if window.is_some() { &sliding_rope } else { &full_rope }),
            keys_values: keys_values(keys, layer, &windows[..=index], first_sharing)?,
            ..attention
        };
        x = decoder.sandwich(layer, x, &attention, ATTENTION_NORMS)?;

        let mlp = Mlp { width: mlp_widths[index], activation: Activation::Gelu, bias: false };
        let (mut branch, mut norm) =
            (feed_forward(layer, x, &decoder, &mlp, moe)?, "post_ffw_norm");
        if let Some(inputs) = &inputs {
            x = decoder.norm.add(layer, [x, branch], norm, None)?;
            (branch, norm) = (inputs.branch(layer, x, index)?, "post_norm");
        }
        let scale = layer.vector("layer_output_scale.weight", 1);
        x = decoder.norm.add(layer, [x, branch], norm, Some(&scale))?;
    }
    decoder.head(model, x)
}

/// `mlp(norm(x))`, or with experts, the sum of its normed result and theirs.
fn feed_forward(
    layer: &mut Trace,
    x: Value,
    &Decoder { norm, hidden, .. }: &Decoder,
    mlp: &Mlp,
    moe: Option<Moe>,
) -> Result<Value> {
    let dense = |layer: &mut Trace| {
        let normed = norm.apply(layer, x, "ffn_norm")?;
        mlp.apply(layer, normed)
    };
    let Some(moe) = moe else { return dense(layer) };

    let router_norm = RmsNorm { scale: (hidden as f32).sqrt().recip(), ..norm };
    let router_norm = router_norm.declare_tensor(layer, "ffn_gate_inp.scale", hidden);
    let router_input = layer.ops().norm(x, &router_norm)?;
    let selection = moe.route(layer, router_input, "ffn_gate_inp")?;
    // Coming after the router, the MLP can run on a GPU while the host runs the experts.
    let dense = dense(layer)?;
    let dense = norm.apply(layer, dense, "post_ffw_norm_1")?;
    let normed = norm.apply(layer, x, "pre_ffw_norm_2")?;
    let routed = moe.run_routed(layer, normed, selection)?;
    norm.add(layer, [dense, routed], "post_ffw_norm_2", None)
}

/// Per-layer embeddings: for each token, a short vector for every layer.
struct LayerInputs {
    /// Those of all layers, side by side.
    all: Value,
    width: usize,
}

impl LayerInputs {
    /// `(sqrt(width) * table[token] + norm(project(embedded) / sqrt(hidden))) / sqrt(2)`
    fn of(
        keys: &mut Keys,
        model: &mut Trace,
        decoder: &Decoder,
        embedded: Value,
    ) -> Result<Option<Self>> {
        let width: usize = keys.stated_or(INPUT_WIDTH, 0)?;
        if width == 0 {
            return Ok(None);
        }
        keys.insist("vocab_size_per_layer_input", decoder.vocabulary)?;
        let total =
            within("width of per-layer inputs", width.saturating_mul(decoder.layers), MAX_SIZE)?;
        let shape = Shape::matrix(decoder.vocabulary, total);
        let table = model.weight("per_layer_token_embd", ParameterKind::Embedding, shape);
        let looked_up = model.ops().embed(&table, (width as f32).sqrt() * FRAC_1_SQRT_2)?;
        let projected = model.linear(embedded, "per_layer_model_proj", total, false)?;
        // Dividing a norm's input by `s` is the same as multiplying its epsilon by `s²`.
        let epsilon = decoder.norm.epsilon * decoder.hidden as f32;
        let norm = RmsNorm { epsilon, scale: FRAC_1_SQRT_2, ..decoder.norm };
        let norm = norm.declare(model, "per_layer_proj_norm", width);
        Ok(Some(Self { all: model.ops().post_norm(looked_up, projected, &norm, None)?, width }))
    }

    /// `project(gelu(gate(x)) * input)`, with the input of layer `index`.
    fn branch(&self, layer: &mut Trace, x: Value, index: usize) -> Result<Value> {
        let gate = layer.linear(x, "inp_gate", self.width, false)?;
        let gated =
            layer.ops().gate_columns(gate, self.all, index * self.width, Activation::Gelu)?;
        layer.linear(gated, "proj", layer.width(x), false)
    }
}

/// The defaults that depend on the class: `gemma4_unified` has no per-layer inputs and no experts.
pub fn complete_config(keys: &mut Keys) -> Result<()> {
    let is_unified = keys.config_or("model_type", String::new())?.starts_with("gemma4_unified");
    if is_unified {
        keys.ignore_in_config("hidden_size_per_layer_input");
        keys.ignore_in_config("enable_moe_block");
    }
    keys.assume("sliding_window", if is_unified { 1024 } else { 512 });
    keys.assume("max_position_embeddings", if is_unified { 262_144 } else { 131_072 });
    let full = json!({ "rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": FULL_BASE });
    let sliding = json!({ "rope_theta": SLIDING_BASE });
    keys.assume("rope_parameters", json!({ "full_attention": full, "sliding_attention": sliding }));
    // With `vision`, only the rows of an image see each other both ways.
    keys.insist("use_bidirectional_attention", "vision")?;
    keys.rename("per_layer_config", OVERRIDES);
    Ok(())
}

/// Where [`complete_config`] moves `per_layer_config`, which is refused in every other family.
const OVERRIDES: &str = "per_layer_config of Gemma 4";

/// What `per_layer_config` may say of a layer.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Override {
    head_dim: Option<usize>,
    num_key_value_heads: Option<usize>,
}

/// The heads of sliding layers, apart from their count of key heads, which may differ by layer.
pub fn sliding_heads(keys: &mut Keys) -> Result<Heads> {
    let query = keys.count(keys::HEADS, "head count", MAX_SIZE)?;
    let dim = keys.require(SLIDING_DIM)?;
    checked_heads(Heads { query, key_value: 1, dim }, keys.stated_or(SLIDING_VALUE_DIM, dim)?)
}

/// Each layer's heads, and the width of those in full layers.
pub fn heads_of_layers(
    keys: &mut Keys,
    decoder: &Decoder,
    windows: &[Option<usize>],
) -> Result<(Vec<Heads>, usize)> {
    let counts = keys.per_layer_sizes(keys::KV_HEADS, decoder.layers)?;
    let overrides: Option<BTreeMap<String, Override>> = keys.config_or(OVERRIDES, None)?;
    let of_full_layers = Override {
        head_dim: Some(keys.require(FULL_DIM)?),
        num_key_value_heads: match keys.config_or("attention_k_eq_v", false)? {
            true => keys.config_or("num_global_key_value_heads", None)?,
            false => None,
        },
    };
    let of_layer = |(index, window): (usize, &Option<usize>)| {
        let own = match &overrides {
            Some(all) => all.iter().find(|(name, _)| name.parse() == Ok(index)).map(|it| *it.1),
            None => window.is_none().then_some(of_full_layers),
        };
        let own = own.unwrap_or_default();
        let dim = own.head_dim.unwrap_or(decoder.heads.dim);
        let key_value = own.num_key_value_heads.unwrap_or(counts[index]);
        checked_heads(Heads { key_value, dim, ..decoder.heads }, dim)
    };
    let heads: Vec<_> = windows.iter().enumerate().map(of_layer).collect::<Result<_>>()?;

    let first_full = windows.iter().position(Option::is_none);
    let full_dim = keys.record(FULL_DIM, heads[first_full.unwrap_or_default()].dim);
    keys.stated_or(keys::VALUE_DIM, full_dim)?;
    keys.insist("attention.value_length", full_dim)?;
    let dim_of = |window: &Option<usize>| window.map_or(full_dim, |_| decoder.heads.dim);
    if !heads.iter().map(|it| it.dim).eq(windows.iter().map(dim_of)) {
        return Err(Error::unsupported("per_layer_config", "several widths for one kind of layer"));
    }
    keys.record_per_layer(keys::KV_HEADS, &Vec::from_iter(heads.iter().map(|it| it.key_value)));
    Ok((heads, full_dim))
}

pub fn windows(keys: &mut Keys, layers: usize) -> Result<Vec<Option<usize>>> {
    let listed = keys.per_layer(keys::SLIDING_LAYERS, layers)?;
    let mut sliding = listed.unwrap_or(all_but_every(SLIDING_PERIOD, layers));
    // transformers makes the last layer a full one, whatever the configuration says.
    sliding[layers - 1] &= keys.kind() != FileKind::Checkpoint;
    keys.count(keys::WINDOW, "window", MAX_SIZE)?;
    keys.record(keys::SLIDING_LAYERS, &sliding);
    keys.windows_of(sliding)
}

/// For the last layer of `windows`. One that shares a KV cache takes the last of its own kind.
fn keys_values(
    keys: &mut Keys,
    layer: &Trace,
    windows: &[Option<usize>],
    first_sharing: usize,
) -> Result<KeysValues> {
    let index = windows.len() - 1;
    if index >= first_sharing {
        let owner = windows[..first_sharing].iter().rposition(|&window| window == windows[index]);
        let lacking = || Error::Config(format!("layer {index} has no earlier KV cache to share"));
        return owner.map(KeysValues::SharedWith).ok_or_else(lacking);
    }
    // GGUF has no key for keys that serve as values: such a layer just lacks a value projection.
    let lacks_values = keys.kind() == FileKind::Gguf
        && layer.shape("attn_v.weight").or(layer.shape("attn_qkv.weight")).is_none();
    let is_same = windows[index].is_none() && keys.config_or("attention_k_eq_v", lacks_values)?;
    Ok(if is_same { KeysValues::Same } else { KeysValues::Separate })
}

fn mlp_widths(keys: &mut Keys, layers: usize, first_sharing: usize) -> Result<Vec<usize>> {
    let mut widths = keys.per_layer_sizes(keys::MLP_WIDTH, layers)?;
    widths.iter().try_for_each(|&width| within("MLP width", width, MAX_SIZE).map(drop))?;
    if keys.config_or("use_double_wide_mlp", false)? {
        widths[first_sharing..].iter_mut().for_each(|width| *width *= 2);
    }
    keys.record_per_layer(keys::MLP_WIDTH, &widths);
    Ok(widths)
}

fn experts(keys: &mut Keys, model: &mut Trace) -> Result<Option<Moe>> {
    let has_router = model.layer(0).shape("ffn_gate_inp.weight").is_some();
    if !keys.config_or("enable_moe_block", has_router && keys.kind() == FileKind::Gguf)? {
        return Ok(None);
    }
    keys.rename("top_k_experts", "num_experts_per_tok");
    let width = keys.require(keys::EXPERT_WIDTH)?;
    let moe = Moe::read(keys, width, true)?;
    Ok(Some(Moe { activation: Activation::Gelu, expert_scales: true, ..moe }))
}
