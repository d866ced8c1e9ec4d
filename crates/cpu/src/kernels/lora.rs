//! LoRA in two stages. Shrink multiplies a row by A, giving `rank` values. Expand multiplies those
//! by B, and adds the result to the row's accumulators.

use quantmill_graph::Lora;
use quantmill_quant::Shape;

use super::floats::{Strided, multiply};
use super::vector::{Normed, load, vector_starts};
use crate::isa::{Floats, Isa, LANES, Lanes};

/// Ranks that one pass over an input row computes. Every padded rank is a multiple of it.
pub const SHRINK_RANKS: usize = 4;

/// How many panels ahead the up factor is prefetched. It is read as one stream for each rank, which
/// is more than the hardware prefetcher can follow.
const PREFETCH_PANELS: usize = 2;

/// The factors of a [`Lora`], for a weight of this shape.
#[derive(Clone, Copy)]
pub struct LoraFactors<'a> {
    pub down: &'a [f32],
    pub up: &'a [f32],
    pub rank: usize,
    pub shape: Shape,
}

/// One adapter's factors for one matrix.
#[derive(Clone, Copy)]
pub struct LoraPair<'a> {
    down: Strided<'a>,
    up: Strided<'a>,
    rank: usize,
}

impl<'a> LoraFactors<'a> {
    #[inline(always)]
    pub fn pair(self, adapter: usize, matrix: usize) -> LoraPair<'a> {
        let first = (adapter * self.shape.stack + matrix) * self.rank;
        let rows =
            |factor: &'a [f32], stride| Strided { values: &factor[first * stride..], stride };
        let (down, up) = (rows(self.down, self.shape.columns), rows(self.up, self.shape.rows));
        LoraPair { down, up, rank: self.rank }
    }
}

impl LoraPair<'_> {
    /// Multiplies a row by the down factor, for [`SHRINK_RANKS`] ranks from `first` on.
    #[inline(always)]
    pub fn shrink<I: Isa>(self, isa: I, input: Normed, first: usize) -> [f32; SHRINK_RANKS] {
        let rows: [_; SHRINK_RANKS] = std::array::from_fn(|index| self.down.row(first + index));
        let mut sums = [isa.splat(0.0); SHRINK_RANKS];
        for at in vector_starts(self.down.stride) {
            let x = input.load(isa, at);
            for index in 0..SHRINK_RANKS {
                sums[index] = load(isa, rows[index], at).mul_add(x, sums[index]);
            }
        }
        [sums[0].sum(), sums[1].sum(), sums[2].sum(), sums[3].sum()]
    }

    /// Multiplies some shrunk rows by one panel of the up factor, and adds the results to `sums`.
    #[inline(always)]
    pub fn expand<I: Isa>(self, isa: I, panel: usize, shrunk: &[f32], sums: &mut [Lanes]) {
        let shrunk = Strided { values: shrunk, stride: self.rank };
        let mut columns = [[0.0; LANES]; Lora::RANK_STEP];
        for first in (0..self.rank).step_by(columns.len()) {
            for (index, column) in columns.iter_mut().enumerate() {
                let row = self.up.row(first + index);
                isa.prefetch(row.as_ptr().wrapping_add((panel + PREFETCH_PANELS) * LANES).cast());
                *column = load(isa, row, panel * LANES).to_array();
            }
            multiply(isa, &columns, columns.as_ptr().cast(), shrunk.skip(first), sums);
        }
    }
}
