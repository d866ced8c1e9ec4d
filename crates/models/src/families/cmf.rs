//! The decoder of a CMF file. CMF has one for all the architectures that it names: its header has
//! a key for each option, and each layer's sizes follow from its tensors, since pruned files differ
//! from layer to layer.

use quantmill_graph::{Activation, Routing, Scoring, Value};

use super::{Family, granite_moe, llama, mixtral, qwen2_moe, qwen3};
use crate::keys::{self, Key, Keys, MAX_SIZE, all_but_every, within};
use crate::layers::{Attention, Decoder, Layer, Mlp, Moe, RmsNorm, SharedExpert};
use crate::names::NameTable;
use crate::trace::Trace;
use crate::{Error, Result};

/// The values of `arch_name` that mean this decoder.
#[rustfmt::skip]
const ARCHITECTURES: &[&str] = &[
    "llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "mellum", "granitemoe",
];

/// CMF keeps the names of checkpoints. Those that come first are the ones that are written.
pub const NAMES: &[NameTable] = &[
    llama::NAMES,
    qwen3::NAMES,
    qwen2_moe::EXPERT_NAMES,
    qwen2_moe::SHARED_NAMES,
    mixtral::NAMES,
    mixtral::PUBLISHED_NAMES,
    granite_moe::NAMES,
    &[("model.layers.#.mlp.expert_bias", "blk.#.exp_probs_b.bias")],
];

pub const UNUSED: &[&str] = &["model.mtp."];

/// The only biases that CMF has.
pub const BIASES: &[&str] = &["attn_q.bias", "attn_k.bias", "attn_v.bias", "exp_probs_b.bias"];

/// Members of the header that change the computation unless they are null or false.
#[rustfmt::skip]
const REFUSED: &[&str] = &[
    "mla", "g3n", "qwen4_exp", "deepseek_v41", "linear_core", "anchor_core", "head_clusters",
    "block_diffusion", "prism_hadamard", "attention_heads_per_layer", "kv_heads_per_layer",
    "v_head_dim", "global_head_dim", "num_global_kv_heads", "global_partial_rotary_factor",
    "no_rope_layers", "attention_sink", "attn_v_norm", "moe.router_resonance",
];

const ACTIVATION: Key = Key::new("", "", "hidden_act");
const QK_NORM_AFTER_ROPE: Key = Key::new("", "", "qk_norm_after_rope");
const SCORE_SOFTCAP: Key = Key::new("", "", "attn_logit_softcapping");
const LOGIT_SOFTCAP: Key = Key::new("", "", "final_logit_softcapping");
const SIGMOID_ROUTER: Key = Key::new("", "", "moe.router_sigmoid");
const ROUTING_SCALE: Key = Key::new("", "", "moe.routed_scaling_factor");

/// The family that `arch_name` names. It says how the model is stored in other kinds of file.
pub fn family(name: &str) -> Result<&'static Family> {
    if !ARCHITECTURES.contains(&name) {
        return Err(super::unknown(name, ARCHITECTURES.iter().copied()));
    }
    Family::of_model_type(name)
}

pub fn build(keys: &mut Keys, model: &mut Trace) -> Result<Value> {
    REFUSED.iter().try_for_each(|name| keys.insist(name, false))?;
    keys.insist("num_loops", 1)?;
    let plain = Decoder::read(keys)?;
    let zero_centred = match keys.named::<String>("norm_style")?.as_deref() {
        None | Some("qwen") => false,
        Some("gemma") => true,
        Some(other) => return Err(Error::unsupported("norm_style", other)),
    };
    let decoder = Decoder {
        norm: RmsNorm { zero_centred, ..plain.norm },
        embedding_scale: keys.or(keys::EMBEDDING_SCALE, 1.0)?,
        logit_divisor: keys.or(keys::LOGIT_DIVISOR, 1.0)?,
        logit_softcap: keys.or(LOGIT_SOFTCAP, None)?,
        ..plain
    };
    let [full_rope, sliding_rope] = keys.ropes([decoder.heads.dim; 2])?;
    let llama = Attention::gqa(&decoder, &full_rope);
    let full = Attention {
        qk_norm: model.layer(0).shape("attn_q_norm.weight").map(|_| decoder.norm),
        qk_norm_after_rope: keys.or(QK_NORM_AFTER_ROPE, false)?,
        scale: keys.or(keys::ATTENTION_SCALE, llama.scale)?,
        softcap: keys.or(SCORE_SOFTCAP, None)?,
        ..llama
    };
    let activation = match keys.or(ACTIVATION, String::from("silu"))?.as_str() {
        "silu" => Activation::Silu,
        "gelu_tanh" => Activation::Gelu,
        other => return Err(Error::unsupported("hidden_act", other)),
    };

    let mut x = decoder.embed(model)?;
    for (index, window) in windows(keys, decoder.layers)?.into_iter().enumerate() {
        let layer = &mut model.layer(index);
        let sliding = window.map(|_| Attention { window, rope: Some(&sliding_rope), ..full });
        let mlp = mlp(keys, layer, index, activation)?;
        x = decoder.block(layer, x, &sliding.unwrap_or(full), mlp.as_ref())?;
    }
    decoder.head(model, x)
}

/// `layer_types` marks the sliding layers. If it marks none, a period may.
fn windows(keys: &mut Keys, layers: usize) -> Result<Vec<Option<usize>>> {
    let marked = keys.per_layer(keys::SLIDING_LAYERS, layers)?.filter(|it| it.contains(&true));
    let period = keys.named("sliding_window_pattern")?.unwrap_or(1);
    let sliding =
        keys.record(keys::SLIDING_LAYERS, marked.unwrap_or(all_but_every(period, layers)));
    if sliding.contains(&true) {
        keys.count(keys::WINDOW, "window", MAX_SIZE)?;
    }
    keys.windows_of(sliding)
}

/// A layer's MLP or experts. Their sizes are recorded for the kinds of file that need keys for
/// them.
fn mlp(
    keys: &mut Keys,
    layer: &Trace,
    index: usize,
    activation: Activation,
) -> Result<Box<dyn Layer>> {
    if let Some(up) = layer.shape("ffn_up.weight") {
        return Ok(Box::new(Mlp {
            width: keys.record(keys::MLP_WIDTH, up.rows),
            activation,
            bias: false,
        }));
    }
    let missing = || Error::MissingTensor(format!("model.layers.{index}.mlp.up_proj.weight"));
    let up = layer.shape("ffn_up_exps.weight").ok_or_else(missing)?;
    if !keys.has_recorded(keys::MLP_WIDTH) {
        keys.record(keys::MLP_WIDTH, up.rows);
    }
    let experts =
        keys.record(keys::EXPERTS, within("expert count", up.stack, Routing::MAX_EXPERTS)?);
    let shared = layer.shape("ffn_up_shexp.weight").map(|up| SharedExpert {
        width: keys.record(keys::SHARED_WIDTH, up.rows),
        gated: layer.shape("ffn_gate_inp_shexp.weight").is_some(),
    });
    Ok(Box::new(Moe {
        groups: None,
        latent: None,
        experts,
        top_k: keys.count(
            keys::TOP_K,
            "count of experts for a token",
            experts.min(Routing::MAX_TOP_K),
        )?,
        width: keys.record(keys::EXPERT_WIDTH, up.rows),
        activation,
        scoring: if keys.or(SIGMOID_ROUTER, false)? { Scoring::Sigmoid } else { Scoring::Softmax },
        selection_bias: layer.shape("exp_probs_b.bias").is_some(),
        renormalise: keys.stated_or(keys::RENORMALISE, false)?,
        scale: keys.or(ROUTING_SCALE, 1.0)?,
        expert_scales: false,
        bias: false,
        shared,
    }))
}
