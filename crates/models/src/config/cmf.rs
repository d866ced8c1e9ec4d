//! Reads and writes the `arch` of a CMF header. Each layer's structure follows from its tensors,
//! since pruned files differ from layer to layer.

use quantmill_files::Weights;
use quantmill_graph::{Gating, Heads, Scoring};
use serde_json::{Value, json};

use super::{
    Config, FeedForward, Layer, MAX_LAYERS, Mixture, Multipliers, Rare, SharedExpert,
    architectures, within,
};
use crate::json::Keys;
use crate::{Error, Result, Rotary, Scaling, Yarn};

const LAYER_TYPES: [&str; 2] = ["FullAttention", "SlidingAttention"];

/// Members that change the computation unless they are null or false.
#[rustfmt::skip]
const REFUSED: &[&str] = &[
    "mla", "g3n", "qwen4_exp", "deepseek_v41", "linear_core", "anchor_core", "head_clusters",
    "block_diffusion", "prism_hadamard", "attention_heads_per_layer", "kv_heads_per_layer",
    "v_head_dim", "global_head_dim", "num_global_kv_heads", "global_partial_rotary_factor",
    "no_rope_layers", "attention_sink", "attn_v_norm",
];

pub fn read(arch: &Value, weights: &Weights) -> Result<Config> {
    let (keys, moe) = (Keys(arch), Keys(&arch["moe"]));
    let architecture =
        architectures::find(&keys.require::<String>("arch_name")?, |a| a.model_type)?;
    REFUSED.iter().try_for_each(|key| keys.insist(key, json!(false)))?;
    keys.insist("num_loops", json!(1))?;
    moe.insist("router_resonance", json!(false))?;

    let heads = Heads {
        query: keys.require("num_attention_heads")?,
        key_value: keys.require("num_kv_heads")?,
        dim: keys.require("head_dim")?,
    };
    let tags = |index| keys.choice("layer_types", index, LAYER_TYPES).map(|it| it == Some(true));
    let count = within("layer count", keys.require("num_layers")?, MAX_LAYERS)?;
    let tagged = (0..count).map(tags).collect::<Result<Vec<_>>>()?;
    let cycle = keys.get::<usize>("sliding_window_pattern")?.filter(|_| !tagged.contains(&true));
    let layer = |index: usize| {
        let sliding = cycle.map_or(tagged[index], |cycle| !(index + 1).is_multiple_of(cycle));
        Ok(Layer { sliding, feed_forward: feed_forward(moe, weights, index)? })
    };
    let layers: Vec<_> = (0..count).map(layer).collect::<Result<_>>()?;
    let slides = layers.iter().any(|layer| layer.sliding);
    let rotary = rotary(keys, heads.dim)?;
    let has = |name| weights.get(name).is_some();
    let multipliers = [
        keys.get("embed_multiplier")?,
        keys.get::<f32>("query_pre_attn_scalar")?.map(|scalar| scalar.sqrt().recip()),
        None,
        keys.get::<f32>("logit_multiplier")?.map(f32::recip),
    ];
    Ok(Config {
        architecture: architecture.model_type,
        vocabulary: keys.require("vocab_size")?,
        hidden: keys.require("hidden_size")?,
        context: keys.require("max_position_embeddings")?,
        heads,
        epsilon: keys.require("rms_norm_eps")?,
        window: slides.then(|| keys.require("sliding_window")).transpose()?,
        sliding_rotary: sliding_rotary(keys, &rotary)?,
        rotary,
        layers,
        head_norms: has("blk.0.attn_q_norm.weight"),
        qkv_bias: has("blk.0.attn_q.bias"),
        output_bias: false,
        feed_forward_bias: false,
        rare: rare(keys)?,
        tied: keys.flag("tie_word_embeddings")? && !has("output.weight"),
        multipliers: Multipliers::new(heads.dim, multipliers),
    })
}

fn rare(keys: Keys) -> Result<Rare> {
    let is_other = |key: &str, usual: &str, other: &str| match keys.0[key] == other {
        true => Ok(true),
        false => keys.insist(key, json!(usual)).map(|()| false),
    };
    Ok(Rare {
        gains_lack_one: is_other("norm_style", "qwen", "gemma")?,
        gating: if is_other("hidden_act", "silu", "gelu_tanh")? {
            Gating::Gelu
        } else {
            Gating::Silu
        },
        norms_last: keys.flag("qk_norm_after_rope")?,
        score_cap: keys.get("attn_logit_softcapping")?,
        logit_cap: keys.get("final_logit_softcapping")?,
    })
}

fn feed_forward(moe: Keys, weights: &Weights, layer: usize) -> Result<FeedForward> {
    let shape =
        |part| weights.get(&format!("blk.{layer}.{part}.weight")).map(|stored| stored.shape);
    match (shape("ffn_up"), shape("ffn_up_exps")) {
        (Some(up), _) => Ok(FeedForward::Dense { width: up.rows }),
        (None, Some(up)) => Ok(FeedForward::Experts(Mixture {
            count: up.stack,
            top_k: moe.require("top_k")?,
            width: up.rows,
            scoring: if moe.flag("router_sigmoid")? { Scoring::Sigmoid } else { Scoring::Softmax },
            biased: weights.get(&format!("blk.{layer}.exp_probs_b.bias")).is_some(),
            renormalise: moe.flag("norm_topk_prob")?,
            scale: moe.get("routed_scaling_factor")?.unwrap_or(1.0),
            shared: shape("ffn_up_shexp").map(|up| SharedExpert {
                width: up.rows,
                gated: shape("ffn_gate_inp_shexp").is_some(),
            }),
        })),
        (None, None) => {
            Err(Error::MissingTensor(format!("model.layers.{layer}.mlp.up_proj.weight")))
        }
    }
}

fn rotary(keys: Keys, dim: usize) -> Result<Rotary> {
    let (mut rotary, given) =
        (Rotary::plain(keys.get("rope_theta")?.unwrap_or(1e4)), Keys(&keys.0["yarn"]));
    rotary.share = keys.get("partial_rotary_factor")?.unwrap_or(1.0);
    let dim = rotary.width(dim);
    match (given.0.is_null(), keys.get::<Vec<f32>>("rope_freq_factors")?) {
        (true, None) => {}
        (true, Some(factors)) if factors.len() == dim / 2 => {
            rotary.scaling = Scaling::Factors(factors)
        }
        (false, None) => {
            let usual = Yarn::new(
                given.require("factor")?,
                given.require("original_max_position_embeddings")?,
            );
            rotary.magnitude = given.get("attention_factor")?.unwrap_or(1.0);
            rotary.scaling = Scaling::Yarn(Yarn {
                beta_fast: given.get("beta_fast")?.unwrap_or(usual.beta_fast),
                beta_slow: given.get("beta_slow")?.unwrap_or(usual.beta_slow),
                ..usual
            });
        }
        _ => {
            return Err(Error::Config(format!(
                "`rope_freq_factors` needs {} numbers, and no `yarn`",
                dim / 2
            )));
        }
    }
    Ok(rotary)
}

fn sliding_rotary(keys: Keys, full: &Rotary) -> Result<Rotary> {
    let table = keys.get("rope_local_base_freq")?.map_or(full.clone(), Rotary::plain);
    let share = keys.get("local_partial_rotary_factor")?.unwrap_or(full.share);
    if share != full.share && matches!(table.scaling, Scaling::Factors(_)) {
        return Err(Error::unsupported("local_partial_rotary_factor", share));
    }
    Ok(Rotary { share, ..table })
}

impl Config {
    /// The `arch` of a CMF header.
    pub fn to_cmf(&self) -> Result<Value> {
        let Self { heads, multipliers, rotary, rare, .. } = self;
        let (local_share, share) = (self.sliding_rotary.share, rotary.share);
        let sliding_rotary = &Rotary { share, ..self.sliding_rotary.clone() };
        let own_table = self.window.is_some() && sliding_rotary != rotary;
        let yarn = rotary.whole_pair_yarn();
        let lacks = [
            (multipliers.residual != 1.0, "a residual multiplier"),
            (self.output_bias || self.feed_forward_bias, "biases beyond queries, keys and values"),
            (yarn.is_none() && rotary.magnitude != 1.0, "this RoPE scaling"),
            (
                own_table
                    && *sliding_rotary != Rotary { share, ..Rotary::plain(sliding_rotary.base) },
                "scaled RoPE in sliding layers alone",
            ),
        ];
        if let Some(&(_, what)) = lacks.iter().find(|lack| lack.0) {
            return Err(Error::Inexpressible { container: "CMF", what });
        }
        let usual = Multipliers::new(heads.dim, [None; 4]);
        let unusual = |given: f32, usual: f32| (given != usual).then_some(given);
        let tags: Vec<_> =
            self.layers.iter().map(|it| LAYER_TYPES[usize::from(it.sliding)]).collect();
        let moe = self.mixtures().next().map(|mixture| {
            without_nulls(json!({
                "num_experts": mixture.count,
                "top_k": mixture.top_k,
                "moe_intermediate_size": mixture.width,
                "norm_topk_prob": mixture.renormalise,
                "router_sigmoid": (mixture.scoring == Scoring::Sigmoid).then_some(true),
                "routed_scaling_factor": unusual(mixture.scale, 1.0),
                "shared_expert_intermediate_size": mixture.shared.map(|shared| shared.width),
            }))
        });
        let arch = json!({
            "arch_name": architectures::of(self).model_type,
            "hidden_size": self.hidden,
            "intermediate_size": self.dense_width(),
            "num_layers": self.layers.len(),
            "num_attention_heads": heads.query,
            "num_kv_heads": heads.key_value,
            "head_dim": heads.dim,
            "vocab_size": self.vocabulary,
            "max_position_embeddings": self.context,
            "rms_norm_eps": self.epsilon,
            "layer_types": tags,
            "tie_word_embeddings": self.tied,
            "rope_theta": rotary.base,
            "yarn": yarn.map(|yarn| json!({
                "factor": yarn.factor,
                "original_max_position_embeddings": yarn.original_context as usize,
                "beta_fast": yarn.beta_fast,
                "beta_slow": yarn.beta_slow,
                "attention_factor": rotary.magnitude,
            })),
            "rope_freq_factors": rotary.factors(heads.dim).filter(|_| yarn.is_none()),
            "sliding_window": self.window,
            "rope_local_base_freq": own_table.then_some(sliding_rotary.base),
            "embed_multiplier": unusual(multipliers.embedding, usual.embedding),
            "query_pre_attn_scalar": unusual(multipliers.attention, usual.attention).map(|it| it.powi(-2)),
            "logit_multiplier": unusual(multipliers.logits, usual.logits),
            "partial_rotary_factor": (share != 1.0).then_some(share),
            "local_partial_rotary_factor": (local_share != share).then_some(local_share),
            "hidden_act": (rare.gating == Gating::Gelu).then_some("gelu_tanh"),
            "qk_norm_after_rope": rare.norms_last.then_some(true),
            "attn_logit_softcapping": rare.score_cap,
            "final_logit_softcapping": rare.logit_cap,
            "moe": moe,
        });
        Ok(without_nulls(arch))
    }
}

fn without_nulls(mut object: Value) -> Value {
    object.as_object_mut().into_iter().for_each(|members| members.retain(|_, it| !it.is_null()));
    object
}
