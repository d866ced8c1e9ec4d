//! Reads a GGUF file's metadata. What it leaves unsaid follows from which tensors are there.

use std::collections::HashSet;

use quantmill_files::{FromValue, Metadata, Value, Weights};
use quantmill_graph::Heads;
use quantmill_quant::Shape;

use super::architectures::{self, Architecture, Experts, Windows};
use super::{
    Config, FeedForward, Layer, MAX_LAYERS, Mixture, Multipliers, Rare, SharedExpert, within,
};
use crate::{Error, Result, Rotary, Scaling, Yarn};

/// Keys that change nothing, or nothing unless another key brings them into play.
const HARMLESS: &[&str] = &[
    "vocab_size",
    "feed_forward_length",
    "expert_feed_forward_length",
    "expert_shared_feed_forward_length",
    "attention.sliding_window_pattern",
    "rope.freq_base_swa",
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    "tensor_data_layout",
];

pub fn read(metadata: &Metadata, weights: &mut Weights) -> Result<Config> {
    let architecture = architectures::find(metadata.require("general.architecture")?, |a| a.gguf)?;
    let keys = &mut Keys { metadata, prefix: architecture.gguf, read: HashSet::new() };
    let (hidden, query): (usize, _) =
        (keys.require("embedding_length")?, keys.require("attention.head_count")?);
    let heads = Heads {
        query,
        key_value: keys.get("attention.head_count_kv")?.unwrap_or(query),
        dim: keys.get("attention.key_length")?.unwrap_or(hidden / query.max(1)),
    };
    keys.insist("attention.value_length", heads.dim)?;
    keys.insist("rope.dimension_count", heads.dim)?;
    keys.insist("attention.causal", true)?;
    keys.insist("expert_gating_func", 1_usize)?;

    let context = keys.require("context_length")?;
    let window = keys.get("attention.sliding_window")?.filter(|&window| window > 0);
    let layer_count = within("layer count", keys.require("block_count")?, MAX_LAYERS)?;
    let layer = |index| {
        let sliding = window.is_some() && slides(keys, architecture, index)?;
        Ok(Layer { sliding, feed_forward: feed_forward(keys, architecture, weights, index)? })
    };
    let layers = (0..layer_count).map(layer).collect::<Result<_>>()?;
    let rotary = rotary(keys, weights, heads.dim, context)?;
    let sliding_rotary = match architecture.windows {
        Windows::Listed => Rotary::plain(keys.number("rope.freq_base_swa")?.unwrap_or(rotary.base)),
        _ => rotary.clone(),
    };
    let mut multiplier = |key| architecture.multipliers.then(|| keys.require(key)).transpose();
    let multipliers = [
        multiplier("embedding_scale")?,
        multiplier("attention.scale")?,
        multiplier("residual_scale")?,
        multiplier("logit_scale")?,
    ];
    let has = |name| weights.get(name).is_some();
    let embedding = "token_embd.weight";
    let embedding = weights.get(embedding).ok_or(Error::MissingTensor(embedding.into()))?;
    let config = Config {
        architecture: architecture.gguf,
        vocabulary: embedding.shape.rows,
        hidden,
        context,
        heads,
        epsilon: keys.require("attention.layer_norm_rms_epsilon")?,
        window,
        rotary,
        sliding_rotary,
        layers,
        head_norms: architecture.head_norms,
        qkv_bias: architecture.qkv_bias || has("blk.0.attn_q.bias"),
        output_bias: has("blk.0.attn_output.bias"),
        feed_forward_bias: has("blk.0.ffn_up.bias"),
        rare: Rare::default(),
        tied: !has("output.weight"),
        multipliers: Multipliers::new(heads.dim, multipliers),
    };
    keys.refuse_unread().map(|()| config)
}

/// The pattern is a flag for each layer, or the length of a cycle that ends with a full layer.
fn slides(keys: &mut Keys, architecture: &Architecture, layer: usize) -> Result<bool> {
    const KEY: &str = "attention.sliding_window_pattern";
    if let Ok(Some(flags)) = keys.get::<&[bool]>(KEY) {
        let too_short = || Error::Config(format!("`{KEY}` lists only {} layers", flags.len()));
        return flags.get(layer).copied().ok_or_else(too_short);
    }
    let usual = if architecture.windows == Windows::Listed { 4 } else { 0 };
    Ok(!(layer + 1).is_multiple_of(keys.get(KEY)?.unwrap_or(usual)))
}

fn feed_forward(
    keys: &mut Keys,
    architecture: &Architecture,
    weights: &Weights,
    layer: usize,
) -> Result<FeedForward> {
    let count = keys.get("expert_count")?.unwrap_or(0);
    if count == 0 || weights.get(&format!("blk.{layer}.ffn_up.weight")).is_some() {
        return Ok(FeedForward::Dense { width: keys.require("feed_forward_length")? });
    }
    let own_width = keys.get("expert_feed_forward_length")?;
    let width = own_width.map_or_else(|| keys.require("feed_forward_length"), Ok)?;
    let has_shared = architecture.experts == Experts::WithShared;
    let renormalise = keys.get("expert_weights_norm")?.unwrap_or(!has_shared);
    let mut mixture = Mixture::plain(count, keys.require("expert_used_count")?, width, renormalise);
    let shared = weights.get(&format!("blk.{layer}.ffn_up_shexp.weight")).filter(|_| has_shared);
    mixture.shared = shared.map(|up| SharedExpert { width: up.shape.rows, gated: true });
    Ok(FeedForward::Experts(mixture))
}

fn rotary(keys: &mut Keys, weights: &mut Weights, dim: usize, context: usize) -> Result<Rotary> {
    let mut rotary = Rotary::plain(keys.number("rope.freq_base")?.unwrap_or(1e4));
    let factor = keys.number("rope.scaling.factor")?.or(keys.number("rope.scale_linear")?);
    let factor = factor.filter(|&factor| factor != 0.0).unwrap_or(1.0);
    match keys.get("rope.scaling.type")?.unwrap_or("linear") {
        "linear" if factor != 1.0 => rotary.scaling = Scaling::Linear(factor),
        "linear" | "none" => {}
        "yarn" => {
            let original = keys.number("rope.scaling.original_context_length")?;
            let usual = Yarn::new(factor, original.unwrap_or(context as f64));
            let yarn = Yarn {
                beta_fast: keys.number("rope.scaling.yarn_beta_fast")?.unwrap_or(usual.beta_fast),
                beta_slow: keys.number("rope.scaling.yarn_beta_slow")?.unwrap_or(usual.beta_slow),
                ..usual
            };
            // Converters copy config.json's `attention_factor` here, so it is the whole magnitude.
            let given = keys.number("rope.scaling.yarn_attn_factor")?;
            rotary.magnitude = given.unwrap_or(yarn.magnitude(1.0));
            rotary.scaling = Scaling::Yarn(yarn);
        }
        other => return Err(Error::unsupported("rope.scaling.type", other)),
    }
    rotary.magnitude *= keys.number("rope.scaling.attn_factor")?.unwrap_or(1.0);

    // Beside another scaling the factors stay untaken, and are refused as an unknown tensor.
    if rotary.scaling == Scaling::None
        && let Some(factors) = weights.take("rope_freqs.weight")
    {
        let (found, expected) = (factors.shape, Shape::matrix(1, dim / 2));
        if found != expected {
            return Err(Error::WrongShape { name: factors.name, found, expected });
        }
        rotary.scaling = Scaling::Factors(factors.read()?.decode());
    }
    Ok(rotary)
}

/// The keys of one architecture. It remembers which were read, so that none is ignored.
struct Keys<'a> {
    metadata: &'a Metadata,
    prefix: &'static str,
    read: HashSet<&'static str>,
}

impl<'a> Keys<'a> {
    fn get<T: FromValue<'a>>(&mut self, key: &'static str) -> Result<Option<T>> {
        self.read.insert(key);
        Ok(self.metadata.get(&format!("{}.{key}", self.prefix))?)
    }

    fn require<T: FromValue<'a>>(&mut self, key: &'static str) -> Result<T> {
        self.read.insert(key);
        Ok(self.metadata.require(&format!("{}.{key}", self.prefix))?)
    }

    fn number(&mut self, key: &'static str) -> Result<Option<f64>> {
        Ok(self.get::<f32>(key)?.map(f64::from))
    }

    /// Refuses any value but the usual one.
    fn insist<T>(&mut self, key: &'static str, usual: T) -> Result<()>
    where
        T: FromValue<'a> + PartialEq + ToString,
    {
        let unusual = self.get::<T>(key)?.filter(|given| *given != usual);
        unusual.map_or(Ok(()), |given| Err(Error::unsupported(key, given)))
    }

    /// An unknown key that is zero or false turns off something that this decoder lacks anyway.
    fn refuse_unread(&self) -> Result<()> {
        for (key, value) in self.metadata.iter() {
            let Some((prefix, name)) = key.split_once('.') else { continue };
            let known = self.read.contains(name) || HARMLESS.contains(&name);
            let off = matches!(value, Value::Bool(false) | Value::Integer(0) | Value::Float(0.0));
            if prefix == self.prefix && !known && !off {
                return Err(Error::unsupported(key, value));
            }
        }
        Ok(())
    }
}
