//! The arithmetic of one Gated DeltaNet head: the convolution and the delta rule.
//!
//! The columns of the state `S` do not affect each other, so `S` is stored in blocks of [`LANES`]
//! columns. A block takes 8 KiB, and stays in the L1 cache while a run of rows updates it.

use quantmill_graph::DeltaNet;

use super::vector::{silu, sum_of_squares};
use crate::isa::{Floats, Isa, LANES, Lanes};

const DIM: usize = DeltaNet::DIM;

/// Vectors in a head, and so blocks in `S`.
pub const HEAD_VECTORS: usize = DIM / LANES;

/// Independent accumulators in a sum over a block: enough to hide the latency of an FMA.
const ACCUMULATORS: usize = 4;

/// One row of one head.
pub type Head = [Lanes; HEAD_VECTORS];

/// [`LANES`] columns of `S`, with a vector for each element of a key.
pub type StateBlock = [Lanes; DIM];

/// The earlier rows that the convolution needs of one head, oldest first.
pub type History = [Head; DeltaNet::TAPS - 1];

/// The convolution's filters for the channels of one head, by tap.
pub struct Filters([Head; DeltaNet::TAPS]);

impl Filters {
    /// Takes one head from filters that are stored as `[channel][tap]`.
    #[inline(always)]
    pub fn of_head(filters: &[f32], head: usize) -> Self {
        let channels = &filters.as_chunks::<{ DeltaNet::TAPS }>().0[head * DIM..][..DIM];
        let mut by_tap = [[[0.0; LANES]; HEAD_VECTORS]; DeltaNet::TAPS];
        for (tap, weights) in by_tap.iter_mut().enumerate() {
            for (weight, channel) in weights.as_flattened_mut().iter_mut().zip(channels) {
                *weight = channel[tap];
            }
        }
        Self(by_tap)
    }

    /// `out = silu(convolution(history, input))`. The input then joins the history.
    #[inline(always)]
    pub fn convolve<I: Isa>(&self, isa: I, history: &mut History, input: &Head, out: &mut Head) {
        for vector in 0..HEAD_VECTORS {
            let mut newer = input[vector];
            let mut sum = isa.load(&newer) * isa.load(&self.0[DeltaNet::TAPS - 1][vector]);
            for (row, weights) in history.iter_mut().zip(&self.0).rev() {
                newer = std::mem::replace(&mut row[vector], newer);
                sum = isa.load(&newer).mul_add(isa.load(&weights[vector]), sum);
            }
            out[vector] = silu(isa, sum).to_array();
        }
    }
}

/// Scales a head to the Euclidean norm `length`.
#[inline(always)]
pub fn l2_normalise<I: Isa>(isa: I, head: &mut Head, length: f32) {
    let squares = sum_of_squares(isa, head.as_flattened());
    let factor = isa.splat(length / (squares + DeltaNet::L2_EPSILON).sqrt());
    for vector in head {
        *vector = (isa.load(vector) * factor).to_array();
    }
}

/// One row's inputs to the delta rule.
#[derive(Clone, Copy)]
pub struct Update<'a> {
    pub query: &'a Head,
    pub key: &'a Head,
    pub decay: f32,
    pub beta: f32,
}

impl Update<'_> {
    /// `S = decay * S + k (beta * (v - decay * Sᵀk))ᵀ` for one block of `S` and the same columns of
    /// `v`. Returns those columns of `Sᵀq`.
    #[inline(always)]
    pub fn apply<I: Isa>(self, isa: I, block: &mut StateBlock, value: &Lanes) -> Lanes {
        let block = block.as_chunks_mut::<ACCUMULATORS>().0;
        let keys = self.key.as_flattened().as_chunks::<ACCUMULATORS>().0;
        let queries = self.query.as_flattened().as_chunks::<ACCUMULATORS>().0;

        let mut recalled = [isa.splat(0.0); ACCUMULATORS];
        for (rows, keys) in block.iter().zip(keys) {
            for at in 0..ACCUMULATORS {
                recalled[at] = isa.load(&rows[at]).mul_add(isa.splat(keys[at]), recalled[at]);
            }
        }
        let decay = isa.splat(self.decay);
        let delta = (isa.load(value) - decay * total(recalled)) * isa.splat(self.beta);

        let mut results = [isa.splat(0.0); ACCUMULATORS];
        for ((rows, keys), queries) in block.iter_mut().zip(keys).zip(queries) {
            for at in 0..ACCUMULATORS {
                let row = delta.mul_add(isa.splat(keys[at]), isa.load(&rows[at]) * decay);
                results[at] = row.mul_add(isa.splat(queries[at]), results[at]);
                rows[at] = row.to_array();
            }
        }
        total(results).to_array()
    }
}

#[inline(always)]
fn total<F: Floats>([first, second, third, fourth]: [F; ACCUMULATORS]) -> F {
    (first + second) + (third + fourth)
}
