//! An adapter's term, in two halves: a row shrinks to a few amounts, which expand into its sums.

use quantmill_graph::Lora;
use quantmill_quant::Shape;

use super::floats::{Strided, multiply};
use super::vector::{Normed, load, starts};
use crate::isa::{Floats, Isa, LANES, Lanes};

/// Amounts that share one pass over a row. It divides every rank.
pub const AMOUNTS: usize = 4;

/// How many panels ahead the up factor is asked for. Its rows are too many streams for the
/// processor to follow by itself.
const PREFETCH_PANELS: usize = 2;

/// The factors of a [`LowRank`] for a weight of this shape.
#[derive(Clone, Copy)]
pub struct Pools<'a> {
    pub down: &'a [f32],
    pub up: &'a [f32],
    pub rank: usize,
    pub shape: Shape,
}

/// One adapter's factors for one matrix.
#[derive(Clone, Copy)]
pub struct Term<'a> {
    down: Strided<'a>,
    up: Strided<'a>,
    rank: usize,
}

impl<'a> Pools<'a> {
    #[inline(always)]
    pub fn term(self, adapter: usize, matrix: usize) -> Term<'a> {
        let first = (adapter * self.shape.stack + matrix) * self.rank;
        let rows = |pool: &'a [f32], stride| Strided { values: &pool[first * stride..], stride };
        let (down, up) = (rows(self.down, self.shape.columns), rows(self.up, self.shape.rows));
        Term { down, up, rank: self.rank }
    }
}

impl Term<'_> {
    /// A row's amounts, from the `first` on.
    #[inline(always)]
    pub fn shrink<I: Isa>(self, isa: I, input: Normed, first: usize) -> [f32; AMOUNTS] {
        let rows: [_; AMOUNTS] = std::array::from_fn(|index| self.down.row(first + index));
        let mut sums = [isa.splat(0.0); AMOUNTS];
        for at in starts(self.down.stride) {
            let x = input.load(isa, at);
            for index in 0..AMOUNTS {
                sums[index] = load(isa, rows[index], at).mul_add(x, sums[index]);
            }
        }
        [sums[0].sum(), sums[1].sum(), sums[2].sum(), sums[3].sum()]
    }

    /// Adds one panel of the term to the sums of some rows, given all amounts of each.
    #[inline(always)]
    pub fn expand<I: Isa>(self, isa: I, panel: usize, amounts: &[f32], sums: &mut [Lanes]) {
        let amounts = Strided { values: amounts, stride: self.rank };
        let mut columns = [[0.0; LANES]; Lora::RANK_STEP];
        for first in (0..self.rank).step_by(columns.len()) {
            for (index, column) in columns.iter_mut().enumerate() {
                let row = self.up.row(first + index);
                isa.prefetch(row.as_ptr().wrapping_add((panel + PREFETCH_PANELS) * LANES).cast());
                *column = load(isa, row, panel * LANES).to_array();
            }
            multiply(isa, &columns, columns.as_ptr().cast(), amounts.skip(first), sums);
        }
    }
}
