//! Reads config.json, in the spellings of transformers 4 and 5.

use quantmill_graph::Heads;
use serde_json::{Value, json};

use super::architectures::{self, Architecture, Experts, Windows};
use super::{
    Config, FeedForward, Layer, MAX_LAYERS, Mixture, Multipliers, Rare, SharedExpert, within,
};
use crate::json::Keys;
use crate::{Error, Result, Rotary, Scaling, Yarn};

const ROPE_KEYS: &[&str] = &[
    "type",
    "rope_type",
    "rope_theta",
    "factor",
    "original_max_position_embeddings",
    "low_freq_factor",
    "high_freq_factor",
    "attention_factor",
    "mscale",
    "mscale_all_dim",
    "beta_fast",
    "beta_slow",
    "truncate",
    "finetuned",
    "partial_rotary_factor",
];

pub fn read(json: &Value) -> Result<Config> {
    let keys = Keys(json);
    let architecture =
        architectures::find(&keys.require::<String>("model_type")?, |a| a.model_type)?;
    keys.insist("hidden_act", json!("silu"))?;
    keys.insist("partial_rotary_factor", json!(1.0))?;
    keys.insist("rope_interleaved", json!(false))?;
    if json["quantization_config"].is_object() {
        let method = &json["quantization_config"]["quant_method"];
        return Err(Error::unsupported("quantization_config", method));
    }

    let (hidden, query): (usize, _) =
        (keys.require("hidden_size")?, keys.require("num_attention_heads")?);
    let heads = Heads {
        query,
        key_value: keys.get("num_key_value_heads")?.unwrap_or(query),
        dim: keys.get("head_dim")?.unwrap_or(hidden / query.max(1)),
    };
    let window = window(keys, architecture)?;
    let layer = |index| {
        let sliding = window.is_some() && slides(keys, architecture, index)?;
        Ok(Layer { sliding, feed_forward: feed_forward(keys, architecture, index)? })
    };
    let layer_count = within("layer count", keys.require("num_hidden_layers")?, MAX_LAYERS)?;
    let multiplier = |key| architecture.multipliers.then(|| keys.require(key)).transpose();
    let multipliers = [
        multiplier("embedding_multiplier")?,
        multiplier("attention_multiplier")?,
        multiplier("residual_multiplier")?,
        multiplier("logits_scaling")?,
    ];
    Ok(Config {
        architecture: architecture.model_type,
        vocabulary: keys.require("vocab_size")?,
        hidden,
        context: keys.require("max_position_embeddings")?,
        heads,
        epsilon: keys.require("rms_norm_eps")?,
        window,
        rotary: rotary(keys, architecture, "full_attention")?,
        sliding_rotary: rotary(keys, architecture, "sliding_attention")?,
        layers: (0..layer_count).map(layer).collect::<Result<_>>()?,
        head_norms: architecture.head_norms,
        qkv_bias: architecture.qkv_bias || keys.flag("attention_bias")?,
        output_bias: !architecture.qkv_bias && keys.flag("attention_bias")?,
        feed_forward_bias: keys.flag("mlp_bias")?,
        rare: Rare::default(),
        tied: keys.flag("tie_word_embeddings")?,
        multipliers: Multipliers::new(heads.dim, multipliers),
    })
}

fn window(keys: Keys, architecture: &Architecture) -> Result<Option<usize>> {
    let enabled = match architecture.windows {
        Windows::Never => keys.insist("use_sliding_window", json!(false)).map(|()| false)?,
        Windows::All | Windows::Listed => true,
        Windows::AllIfEnabled | Windows::UpperIfEnabled => keys.flag("use_sliding_window")?,
    };
    if enabled { keys.get("sliding_window") } else { Ok(None) }
}

fn slides(keys: Keys, architecture: &Architecture, layer: usize) -> Result<bool> {
    let listed = || keys.choice("layer_types", layer, ["full_attention", "sliding_attention"]);
    match architecture.windows {
        Windows::Never => Ok(false),
        Windows::All | Windows::AllIfEnabled => Ok(true),
        Windows::Listed => Ok(listed()?.unwrap_or(false)),
        Windows::UpperIfEnabled => match listed()? {
            Some(sliding) => Ok(sliding),
            None => Ok(layer >= keys.require("max_window_layers")?),
        },
    }
}

fn feed_forward(keys: Keys, architecture: &Architecture, layer: usize) -> Result<FeedForward> {
    let (width, renormalise) = match architecture.experts {
        Experts::Everywhere => (keys.require("intermediate_size")?, true),
        Experts::Configured | Experts::WithShared if is_sparse(keys, layer)? => {
            (keys.require("moe_intermediate_size")?, keys.flag("norm_topk_prob")?)
        }
        _ => return Ok(FeedForward::Dense { width: keys.require("intermediate_size")? }),
    };
    let count = keys.get("num_experts")?.map_or_else(|| keys.require("num_local_experts"), Ok)?;
    let mut mixture =
        Mixture::plain(count, keys.require("num_experts_per_tok")?, width, renormalise);
    if architecture.experts == Experts::WithShared {
        let width = keys.require("shared_expert_intermediate_size")?;
        mixture.shared = Some(SharedExpert { width, gated: true });
    }
    Ok(FeedForward::Experts(mixture))
}

fn is_sparse(keys: Keys, layer: usize) -> Result<bool> {
    let dense: Vec<usize> = keys.get("mlp_only_layers")?.unwrap_or_default();
    let step = keys.get("decoder_sparse_step")?.unwrap_or(1);
    let listed = keys.choice("mlp_layer_types", layer, ["dense", "sparse"])?;
    Ok(listed.unwrap_or(!dense.contains(&layer) && (layer + 1).is_multiple_of(step)))
}

fn rotary(model: Keys, architecture: &Architecture, layer_type: &str) -> Result<Rotary> {
    let newer = &model.0["rope_parameters"];
    let all = model.0.get("rope_scaling").filter(|older| !older.is_null()).unwrap_or(newer);
    let keys = Keys(all.get(layer_type).or(all.get("full_attention")).unwrap_or(all));
    let kind: String = keys.get("rope_type")?.or(keys.get("type")?).unwrap_or("default".into());
    let mut given = keys.0.as_object().into_iter().flatten();
    if let Some((key, _)) = given.find(|(key, _)| !ROPE_KEYS.contains(&key.as_str())) {
        return Err(Error::unsupported("rope_type", format!("{kind} with `{key}`")));
    }
    keys.insist("partial_rotary_factor", json!(1.0))?;

    let base = match keys.get("rope_theta")?.or(Keys(newer).get("rope_theta")?) {
        Some(base) => base,
        // The first Llama checkpoints predate the key.
        None if architecture.model_type == "llama" => model.get("rope_theta")?.unwrap_or(1e4),
        None => model.require("rope_theta")?,
    };
    let original_context = || match keys.get("original_max_position_embeddings")? {
        Some(context) => Ok(context),
        None => model.require("max_position_embeddings"),
    };
    let scaling = match kind.as_str() {
        "default" => Scaling::None,
        "linear" => Scaling::Linear(keys.require("factor")?),
        "llama3" => Scaling::Llama3 {
            factor: keys.require("factor")?,
            original_context: original_context()?,
            low_turns: keys.require("low_freq_factor")?,
            high_turns: keys.require("high_freq_factor")?,
        },
        "yarn" => return yarn(keys, base, Yarn::new(keys.require("factor")?, original_context()?)),
        other => return Err(Error::unsupported("rope_type", other)),
    };
    Ok(Rotary { scaling, ..Rotary::plain(base) })
}

fn yarn(keys: Keys, base: f64, usual: Yarn) -> Result<Rotary> {
    let yarn = Yarn {
        beta_fast: keys.get("beta_fast")?.unwrap_or(usual.beta_fast),
        beta_slow: keys.get("beta_slow")?.unwrap_or(usual.beta_slow),
        truncate: keys.get("truncate")?.unwrap_or(usual.truncate),
        ..usual
    };
    let derived = match (keys.get("mscale")?, keys.get("mscale_all_dim")?) {
        (Some(own), Some(all)) if own * all != 0.0 => yarn.magnitude(own) / yarn.magnitude(all),
        _ => yarn.magnitude(1.0),
    };
    let magnitude = keys.get("attention_factor")?.unwrap_or(derived);
    Ok(Rotary { scaling: Scaling::Yarn(yarn), magnitude, ..Rotary::plain(base) })
}
