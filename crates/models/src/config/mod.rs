//! Which variant of the decoder a model is.

mod architectures;
mod checkpoint;
mod cmf;
mod gguf;
mod to_gguf;

use quantmill_files::{ModelFiles, Weights};
use quantmill_graph::{Gating, Heads, Routing, Scoring};

use crate::{Error, Result, Rotary, Scaling};
pub use architectures::architectures;

/// No real size comes near these, and products of sizes within them cannot overflow.
const MAX_SIZE: usize = 1 << 24;
const MAX_LAYERS: usize = 1 << 12;

/// Everything about a decoder but its weights.
#[derive(Clone, Debug)]
pub struct Config {
    /// What its file calls the architecture.
    pub architecture: &'static str,
    /// Rows of the embedding and the head.
    pub vocabulary: usize,
    /// The width of the residual stream.
    pub hidden: usize,
    /// The most positions that it was made for.
    pub context: usize,
    /// The heads of every layer.
    pub heads: Heads,
    /// Of every norm.
    pub epsilon: f32,
    /// How many positions a sliding layer sees.
    pub window: Option<usize>,
    /// The rotations of full layers.
    pub rotary: Rotary,
    /// The rotations of sliding layers.
    pub sliding_rotary: Rotary,
    /// The layers in order.
    pub layers: Vec<Layer>,
    /// Whether each query and key head is normed.
    pub head_norms: bool,
    /// Whether queries, keys and values have biases.
    pub qkv_bias: bool,
    /// Whether attention's output projection has one.
    pub output_bias: bool,
    /// Whether the dense feed-forward projections have them.
    pub feed_forward_bias: bool,
    /// What only CMF files ask for.
    pub rare: Rare,
    /// Whether the head is the embedding.
    pub tied: bool,
    /// Constant factors along the way.
    pub multipliers: Multipliers,
}

/// Departures from the usual decoder. The default has none.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Rare {
    /// Whether the file stores the gains of norms less 1.
    pub gains_lack_one: bool,
    /// The activation of the feed-forward blocks.
    pub gating: Gating,
    /// Whether heads are normed after their rotation.
    pub norms_last: bool,
    /// A soft limit on attention scores.
    pub score_cap: Option<f32>,
    /// A soft limit on logits.
    pub logit_cap: Option<f32>,
}

/// What differs between layers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Layer {
    /// Whether it sees only [`Config::window`].
    pub sliding: bool,
    /// What follows its attention.
    pub feed_forward: FeedForward,
}

/// A SwiGLU block, or a mixture of them.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs, reason = "the variants document their fields")]
pub enum FeedForward {
    /// One block with `width` hidden units.
    Dense { width: usize },
    /// Several blocks, of which a router picks a few for each token.
    Experts(Mixture),
}

/// The experts of one layer, and how they are picked.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Mixture {
    /// How many there are.
    pub count: usize,
    /// How many a token uses.
    pub top_k: usize,
    /// The hidden units of each.
    pub width: usize,
    /// How the router's logits become scores.
    pub scoring: Scoring,
    /// Whether a bias takes part in picking them, though not in their shares.
    pub biased: bool,
    /// Whether the picked scores are divided by their sum.
    pub renormalise: bool,
    /// What the shares are then multiplied by.
    pub scale: f32,
    /// One more, that every token uses.
    pub shared: Option<SharedExpert>,
}

/// A block that is added to a mixture's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SharedExpert {
    /// Its hidden units.
    pub width: usize,
    /// Whether its share is the sigmoid of a logit of its own, rather than 1.
    pub gated: bool,
}

impl Mixture {
    /// The usual kind: a softmax, with no bias, scale or shared expert.
    fn plain(count: usize, top_k: usize, width: usize, renormalise: bool) -> Self {
        let scoring = Scoring::Softmax;
        Self { count, top_k, width, scoring, biased: false, renormalise, scale: 1.0, shared: None }
    }
}

/// Factors that most models leave at their defaults.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Multipliers {
    /// Of the embedding's rows.
    pub embedding: f32,
    /// Of attention scores.
    pub attention: f32,
    /// Of each branch as it joins the residual stream.
    pub residual: f32,
    /// Of the logits.
    pub logits: f32,
}

impl Multipliers {
    /// Fills in defaults for what a file gives: the first three, and a divisor of the logits.
    fn new(head_dim: usize, given: [Option<f32>; 4]) -> Self {
        let [embedding, attention, residual, logit_divisor] = given;
        Self {
            embedding: embedding.unwrap_or(1.0),
            attention: attention.unwrap_or((head_dim as f32).sqrt().recip()),
            residual: residual.unwrap_or(1.0),
            logits: logit_divisor.map_or(1.0, f32::recip),
        }
    }
}

impl Config {
    /// Reads a model's configuration, and takes from `weights` those that are part of it.
    pub(crate) fn read(files: &ModelFiles, weights: &mut Weights) -> Result<Self> {
        let mut config = match files {
            ModelFiles::Checkpoint(checkpoint) => checkpoint::read(checkpoint.config())?,
            ModelFiles::Gguf(gguf) => gguf::read(gguf.metadata(), weights)?,
            ModelFiles::Cmf(cmf) => cmf::read(&cmf.header()["arch"], weights)?,
        };
        // Configurations that turn YaRN on tend to keep their old context length.
        if let Scaling::Yarn(yarn) = &config.rotary.scaling {
            config.context = config.context.max((yarn.factor * yarn.original_context) as usize);
        }
        config.context = config.context.min(MAX_SIZE);
        config.window = config.window.filter(|_| config.layers.iter().any(|layer| layer.sliding));
        config.check().map(|()| config)
    }

    /// The width of all query heads.
    pub fn query_width(&self) -> usize {
        self.heads.query * self.heads.dim
    }

    /// The width of all key heads, or of all value heads.
    pub fn key_width(&self) -> usize {
        self.heads.key_value * self.heads.dim
    }

    /// How many experts a mixture has and how many a token uses, if the model has any.
    pub fn experts(&self) -> Option<(usize, usize)> {
        self.mixtures().next().map(|mixture| (mixture.count, mixture.top_k))
    }

    /// What GGUF calls its architecture.
    pub(crate) fn gguf_name(&self) -> &'static str {
        architectures::of(self).gguf
    }

    fn mixtures(&self) -> impl Iterator<Item = Mixture> {
        self.layers.iter().filter_map(|layer| match layer.feed_forward {
            FeedForward::Experts(mixture) => Some(mixture),
            FeedForward::Dense { .. } => None,
        })
    }

    /// The width of the first dense block, or of an expert if there is none.
    fn dense_width(&self) -> usize {
        let widths = self.layers.iter().map(|layer| match layer.feed_forward {
            FeedForward::Dense { width } => (false, width),
            FeedForward::Experts(mixture) => (true, mixture.width),
        });
        widths.min_by_key(|&(is_mixture, _)| is_mixture).map_or(0, |(_, width)| width)
    }

    fn check(&self) -> Result<()> {
        let Heads { query, key_value, dim } = self.heads;
        within("vocabulary", self.vocabulary, MAX_SIZE)?;
        within("hidden size", self.hidden, MAX_SIZE)?;
        within("context", self.context, MAX_SIZE)?;
        within("window", self.window.unwrap_or(1), MAX_SIZE)?;
        within("head count", query, MAX_SIZE)?;
        if !query.is_multiple_of(key_value) {
            return Err(Error::Config(format!("{query} heads cannot share {key_value} key heads")));
        }
        if !dim.is_multiple_of(16) || !(16..=Heads::MAX_DIM).contains(&dim) {
            return Err(Error::unsupported("head_dim", dim));
        }
        for Mixture { count, top_k, .. } in self.mixtures() {
            within("expert count", count, Routing::MAX_EXPERTS)?;
            within("count of experts for a token", top_k, count.min(Routing::MAX_TOP_K))?;
        }
        let Multipliers { embedding, attention, residual, logits } = self.multipliers;
        let factors = [self.epsilon, embedding, attention, residual, logits];
        let mut factors = factors.into_iter().chain(self.mixtures().map(|mixture| mixture.scale));
        if self.epsilon < 0.0 || !factors.all(f32::is_finite) {
            return Err(Error::Config("its epsilon or a multiplier is out of range".into()));
        }
        for rotary in [&self.rotary, &self.sliding_rotary] {
            let width = rotary.width(dim);
            if !width.is_multiple_of(8) || !(8..=dim).contains(&width) {
                return Err(Error::unsupported("partial_rotary_factor", rotary.share));
            }
            let mut numbers = rotary.frequencies(dim).into_iter().chain([rotary.magnitude as f32]);
            if !numbers.all(|number| number.is_finite() && number >= 0.0) {
                return Err(Error::Config("its RoPE parameters are out of range".into()));
            }
        }
        Ok(())
    }
}

fn within(what: &str, size: usize, most: usize) -> Result<usize> {
    if (1..=most).contains(&size) {
        return Ok(size);
    }
    Err(Error::Config(format!("its {what} is {size}, not from 1 to {most}")))
}
