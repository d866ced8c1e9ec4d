//! The frequencies of rotary position embeddings.

use std::f64::consts::TAU;

/// One table of rotations.
#[derive(Clone, Debug, PartialEq)]
pub struct Rotary {
    /// Before scaling, pair `i` of a head turns by `base^(-2i / dim)` a position.
    pub base: f64,
    /// How the frequencies are lowered to reach a longer context.
    pub scaling: Scaling,
    /// Multiplies queries and keys.
    pub magnitude: f64,
    /// The leading share of each head that rotates. To the rest of this, that is the head.
    pub share: f64,
}

/// A way to stretch rotations over more positions than a model was first trained on.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs, reason = "the fields are named as in the papers and configurations")]
pub enum Scaling {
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
    pub(crate) fn new(factor: f64, original_context: f64) -> Self {
        Self { factor, original_context, beta_fast: 32.0, beta_slow: 1.0, truncate: true }
    }

    /// The magnitude that makes up for flatter attention. The paper's `strength` is 1.
    pub(crate) fn magnitude(&self, strength: f64) -> f64 {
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

impl Rotary {
    pub(crate) fn plain(base: f64) -> Self {
        Self { base, scaling: Scaling::None, magnitude: 1.0, share: 1.0 }
    }

    /// The elements that rotate in a head of width `dim`.
    pub(crate) fn width(&self, dim: usize) -> usize {
        (dim as f64 * self.share) as usize
    }

    /// The angle a position of each pair that rotates in a head of width `dim`.
    pub fn frequencies(&self, dim: usize) -> Vec<f32> {
        let dim = self.width(dim);
        (0..dim / 2).map(|pair| self.frequency(pair, dim as f64) as f32).collect()
    }

    /// What each plain frequency is divided by, if any is.
    pub(crate) fn factors(&self, dim: usize) -> Option<Vec<f32>> {
        let dim = self.width(dim);
        let (plain, width) = (Self::plain(self.base), dim as f64);
        let factor = |pair| (plain.frequency(pair, width) / self.frequency(pair, width)) as f32;
        (self.scaling != Scaling::None).then(|| (0..dim / 2).map(factor).collect())
    }

    /// Its YaRN, if that is the kind that GGUF and CMF have keys for.
    pub(crate) fn whole_pair_yarn(&self) -> Option<&Yarn> {
        match &self.scaling {
            Scaling::Yarn(yarn) if yarn.truncate => Some(yarn),
            _ => None,
        }
    }

    fn frequency(&self, pair: usize, dim: f64) -> f64 {
        let plain = self.base.powf(-2.0 * pair as f64 / dim);
        let stretched = |factor: f64, blend: f64| plain * (1.0 - blend) + plain / factor * blend;
        match &self.scaling {
            Scaling::None => plain,
            Scaling::Linear(factor) => plain / factor,
            Scaling::Factors(factors) => plain / f64::from(factors[pair]),
            &Scaling::Llama3 { factor, original_context, low_turns, high_turns } => {
                let turns = original_context * plain / TAU;
                stretched(factor, ((high_turns - turns) / (high_turns - low_turns)).clamp(0.0, 1.0))
            }
            Scaling::Yarn(yarn) => stretched(yarn.factor, yarn.blend(pair, self.base, dim)),
        }
    }
}
