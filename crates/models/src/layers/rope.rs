//! The frequencies of rotary position embeddings.

use std::f64::consts::TAU;

use crate::{Error, Result};

/// The factor with which GGUF turns off a pair's rotation.
const NO_ROTATION: f32 = 1e30;

/// One table of rotations.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    /// Before scaling, pair `i` of a head turns by `base^(-2i / dim)` a position.
    pub base: f64,
    /// How the frequencies are lowered to reach a longer context.
    pub scaling: RopeScaling,
    /// Multiplies queries and keys.
    pub magnitude: f64,
    /// The leading fraction of each head that rotates. `dim` above is the width of that part.
    pub fraction: f64,
    pub long: Option<LongRope>,
}

/// LongRoPE's second table of factors, which takes the place of [`RopeScaling::Factors`] in an engine
/// whose context is longer than the original. A cached key cannot change its table later.
#[derive(Clone, Debug, PartialEq)]
pub struct LongRope {
    pub original_context: usize,
    pub factors: Vec<f32>,
}

/// A way to stretch rotations over more positions than a model was first trained on.
#[derive(Clone, Debug, PartialEq)]
pub enum RopeScaling {
    /// Frequencies stay as they are.
    None,
    /// All are divided by one factor.
    Linear(f64),
    /// Each is divided by a factor of its own, as GGUF stores Llama 3's.
    Factors(Vec<f32>),
    /// Slow pairs are divided by `factor`, fast ones kept, and those between blended by their
    /// turns.
    Llama3 { factor: f64, original_context: f64, low_turns: f64, high_turns: f64 },
    /// The same, but blended by their index.
    Yarn(Yarn),
}

/// The parameters of YaRN.
#[derive(Clone, Debug, PartialEq)]
pub struct Yarn {
    /// What the slowest pairs are divided by.
    pub factor: f64,
    /// The context before stretching.
    pub original_context: f64,
    /// Pairs that turn more often than this within that context are kept.
    pub beta_fast: f64,
    /// Pairs that turn less often than this are divided by the whole factor.
    pub beta_slow: f64,
    /// Whether the ends of the blend are rounded outwards to whole pairs.
    pub truncate: bool,
}

impl Yarn {
    /// A beta that is absent or 0 gets the paper's value.
    pub fn new(factor: f64, original_context: f64, betas: [Option<f64>; 2]) -> Self {
        let [fast, slow] = betas.map(|beta| beta.filter(|&beta| beta != 0.0));
        let (beta_fast, beta_slow) = (fast.unwrap_or(32.0), slow.unwrap_or(1.0));
        Self { factor, original_context, beta_fast, beta_slow, truncate: true }
    }

    /// The magnitude that makes up for flatter attention. The paper's `strength` is 1.
    pub fn mscale(&self, strength: f64) -> f64 {
        1.0 + 0.1 * strength * self.factor.max(1.0).ln()
    }

    /// How much of the stretch a pair gets, from 0 to 1.
    fn blend(&self, pair: usize, base: f64, dim: f64) -> f64 {
        let pair_with =
            |turns: f64| dim * (self.original_context / (turns * TAU)).ln() / (2.0 * base.ln());
        let (first, last) = (pair_with(self.beta_fast), pair_with(self.beta_slow));
        let (first, last) =
            if self.truncate { (first.floor(), last.ceil()) } else { (first, last) };
        let (first, last) = (first.max(0.0), last.min(dim - 1.0));
        let length = if first == last { 0.001 } else { last - first };
        ((pair as f64 - first) / length).clamp(0.0, 1.0)
    }
}

impl Rope {
    pub fn plain(base: f64) -> Self {
        Self { base, scaling: RopeScaling::None, magnitude: 1.0, fraction: 1.0, long: None }
    }

    pub fn yarn(base: f64, yarn: Yarn, magnitude: f64) -> Self {
        Self { scaling: RopeScaling::Yarn(yarn), magnitude, ..Self::plain(base) }
    }

    /// Gemma 4's: the frequencies are those of a whole head of `dim`, divided by `factor`, but only
    /// the leading `fraction` of the pairs rotate.
    pub fn proportional(base: f64, factor: f32, fraction: f64, dim: usize) -> Self {
        let rotating = (fraction * dim as f64 / 2.0) as usize;
        let factors = (0..dim / 2).map(|pair| if pair < rotating { factor } else { NO_ROTATION });
        Self { scaling: RopeScaling::Factors(factors.collect()), ..Self::plain(base) }
    }

    /// The table of an engine with this context, if that is another.
    pub fn for_context(&self, context: usize) -> Option<Self> {
        let long = self.long.as_ref().filter(|long| context > long.original_context)?;
        Some(Self {
            scaling: RopeScaling::Factors(long.factors.clone()),
            long: None,
            ..self.clone()
        })
    }

    /// The context that YaRN stretches a model to, or 0. Configurations that turn it on tend to
    /// keep their old context length.
    pub fn extended_context(&self) -> usize {
        match &self.scaling {
            RopeScaling::Yarn(yarn) => (yarn.factor * yarn.original_context) as usize,
            _ => 0,
        }
    }

    /// Checks that it gives frequencies that kernels can use, for heads of width `dim`.
    pub fn check(&self, dim: usize) -> Result<()> {
        let width = self.width(dim);
        if !width.is_multiple_of(8) || !(8..=dim).contains(&width) {
            return Err(Error::unsupported("partial_rotary_factor", self.fraction));
        }
        if let RopeScaling::Factors(factors) = &self.scaling
            && factors.len() != width / 2
        {
            let (found, pairs) = (factors.len(), width / 2);
            return Err(Error::Config(format!("it has {found} RoPE factors for {pairs} pairs")));
        }
        let mut numbers = self.frequencies(dim).into_iter().chain([self.magnitude as f32]);
        if !numbers.all(|number| number.is_finite() && number >= 0.0) {
            return Err(Error::Config("its RoPE parameters are out of range".into()));
        }
        Ok(())
    }

    /// The elements that rotate in a head of width `dim`.
    pub fn width(&self, dim: usize) -> usize {
        (dim as f64 * self.fraction) as usize
    }

    /// For each pair that rotates in a head of width `dim`, its angle per position.
    pub fn frequencies(&self, dim: usize) -> Vec<f32> {
        let dim = self.width(dim);
        (0..dim / 2).map(|pair| self.frequency(pair, dim as f64) as f32).collect()
    }

    /// What each plain frequency is divided by, if any is.
    pub fn factors(&self, dim: usize) -> Option<Vec<f32>> {
        let dim = self.width(dim);
        let (plain, width) = (Self::plain(self.base), dim as f64);
        let factor = |pair| {
            ((plain.frequency(pair, width) / self.frequency(pair, width)) as f32).min(NO_ROTATION)
        };
        (self.scaling != RopeScaling::None).then(|| (0..dim / 2).map(factor).collect())
    }

    /// Its YaRN, if that is the kind that llama.cpp and cortiq compute.
    pub fn truncated_yarn(&self) -> Option<&Yarn> {
        match &self.scaling {
            RopeScaling::Yarn(yarn) if yarn.truncate => Some(yarn),
            _ => None,
        }
    }

    fn frequency(&self, pair: usize, dim: f64) -> f64 {
        let plain = self.base.powf(-2.0 * pair as f64 / dim);
        let stretched = |factor: f64, blend: f64| plain * (1.0 - blend) + plain / factor * blend;
        match &self.scaling {
            RopeScaling::None => plain,
            RopeScaling::Linear(factor) => plain / factor,
            RopeScaling::Factors(factors) if factors[pair] >= NO_ROTATION => 0.0,
            RopeScaling::Factors(factors) => plain / f64::from(factors[pair]),
            &RopeScaling::Llama3 { factor, original_context, low_turns, high_turns } => {
                let turns = original_context * plain / TAU;
                stretched(factor, ((high_turns - turns) / (high_turns - low_turns)).clamp(0.0, 1.0))
            }
            RopeScaling::Yarn(yarn) => stretched(yarn.factor, yarn.blend(pair, self.base, dim)),
        }
    }
}
