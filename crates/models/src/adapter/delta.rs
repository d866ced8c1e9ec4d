//! One LoRA delta, and the conversion of its factors from their file's layout to a pool's.

use std::hash::{Hash, Hasher};

use quantmill_files::Entry;
use quantmill_graph::Lora;
use quantmill_quant::Shape;

use super::config::LoraConfig;
use super::tensors::FactorPair;
use crate::{Error, Result};

/// The part of a weight that a pair changes, and the part of the pair that does so.
#[derive(Clone, Debug, Hash)]
pub struct LoraTarget {
    /// The shape of the whole weight.
    pub shape: Shape,
    /// The one matrix of a stack that is changed, or `None` for all.
    pub expert: Option<usize>,
    /// The pair's rows, which are more than the weight's if the pair is for a joined matrix.
    pub pair_rows: usize,
    /// For each of the weight's rows, the pair's.
    pub rows: Vec<usize>,
    /// For each of the weight's columns, the pair's.
    pub columns: Vec<usize>,
}

/// `scale * up * down`
#[derive(Clone, Debug)]
pub struct LoraDelta {
    pub target: LoraTarget,
    pub rank: usize,
    scale: f32,
    down: Entry,
    up: Entry,
    /// The strides of `up` for experts, rows and ranks.
    strides: [usize; 3],
}

impl LoraDelta {
    /// Checks the factors' dimensions against their target.
    pub fn new(
        pair: &FactorPair,
        target: LoraTarget,
        settings: &LoraConfig,
        scale: f32,
    ) -> Result<Self> {
        let FactorPair { module, down, up, .. } = pair;
        let experts = if target.expert.is_some() { 1 } else { target.shape.stack };
        let rows = target.pair_rows;
        let (rank, own_scale) = settings.rank_and_scale(pair, experts)?;
        if !(1..=Lora::MAX_RANK).contains(&rank) {
            let max = Lora::MAX_RANK;
            return Err(Error::Mismatch(format!("`{module}` has rank {rank}, not 1 to {max}")));
        }
        let columns = target.shape.columns;
        let (down_dims, up_dims, strides) = if settings.has_expert_axis() && experts > 1 {
            (vec![experts, rank, columns], vec![experts, rows, rank], [rows * rank, rank, 1])
        } else {
            (
                vec![experts * rank, columns],
                vec![rows, rank * experts],
                [1, rank * experts, experts],
            )
        };
        for (factor, dims) in [(down, down_dims), (up, up_dims)] {
            if factor.dims != dims {
                let expected = format!("{dims:?} for this model at rank {rank}");
                let (name, found) = (factor.name.clone(), factor.dims.clone());
                return Err(Error::WrongDims { name, found, expected });
            }
        }
        let scale = scale * own_scale;
        if !scale.is_finite() {
            return Err(Error::Mismatch(format!("the scale of `{module}` is {scale}")));
        }
        Ok(Self { target, rank, scale, down: down.clone(), up: up.clone(), strides })
    }

    /// Whether both change the same matrix of their weight.
    pub fn overlaps(&self, other: &Self) -> bool {
        self.target.expert.zip(other.target.expert).is_none_or(|(ours, theirs)| ours == theirs)
    }

    /// Hashes everything that its effect depends on.
    pub fn hash(&self, hasher: &mut impl Hasher) {
        (&self.target, self.rank, self.scale.to_bits(), self.strides).hash(hasher);
        for factor in [&self.down, &self.up] {
            (factor.dtype.to_string(), factor.bytes()).hash(hasher);
        }
    }

    /// Writes it into one adapter's slot of a pool of `pool_rank`.
    pub fn write(&self, pool_rank: usize, down: &mut [f32], up: &mut [f32]) -> Result<()> {
        let LoraTarget { shape: Shape { rows, columns, .. }, expert: only, .. } = self.target;
        let (own_down, own_up) =
            (decode_scaled(&self.down, 1.0)?, decode_scaled(&self.up, self.scale)?);
        let [expert_stride, row_stride, rank_stride] = self.strides;
        for (vector, values) in own_down.chunks(columns).enumerate() {
            let (expert, rank) = (vector / self.rank, vector % self.rank);
            let slot = only.unwrap_or(expert) * pool_rank + rank;
            for (out, &column) in down[slot * columns..].iter_mut().zip(&self.target.columns) {
                *out = values[column];
            }
            let first = expert * expert_stride + rank * rank_stride;
            for (out, row) in up[slot * rows..].iter_mut().zip(&self.target.rows) {
                *out = own_up[first + row * row_stride];
            }
        }
        Ok(())
    }
}

/// A factor's values times `scale`. It is an error if any is not finite.
fn decode_scaled(factor: &Entry, scale: f32) -> Result<Vec<f32>> {
    let mut values = factor.decode()?;
    values.iter_mut().for_each(|value| *value *= scale);
    if !values.iter().all(|value| value.is_finite()) {
        let name = &factor.name;
        return Err(Error::Mismatch(format!(
            "the adapter's `{name}` has numbers that are not finite"
        )));
    }
    Ok(values)
}
