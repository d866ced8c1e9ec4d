//! Gated DeltaNet. A work item is one value head of one sequence, and walks its rows in order.
//!
//! A head's part of a slot is the blocks of `S`, then the convolution's history of its query, its
//! key and its value.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use quantmill_graph::{DeltaHeads, DeltaNet, Result};

use super::slots::Slots;
use crate::isa::{Floats, Isa, LANES};
use crate::kernels::delta_rule::{Filters, Head, History, StateBlock, Update, l2_normalise};
use crate::kernels::vector::{NormParams, Normed, silu, softplus};
use crate::memory::{Disjoint, HostBuffer};
use crate::step::{Step, row_of};

const DIM: usize = DeltaNet::DIM;

/// Rows that update one block of `S` before the next block is taken. Their queries and keys fit in
/// the L1 cache beside it.
const RUN_ROWS: usize = 16;

pub fn mix<'a, I: Isa>(step: &Step<'a, I>, op: &'a DeltaNet, out: &mut [f32]) -> Result<()> {
    let (layer, heads, sequences) = (&op.layer, op.layer.heads, &step.batch.sequences);
    let mixer = Mixer {
        isa: step.isa,
        heads,
        qkv: cast_slice(step.read::<f32>(op.qkv)),
        gate: cast_slice(step.read::<f32>(op.gate)),
        beta: step.read(op.beta),
        alpha: step.read(op.alpha),
        filters: step.floats(&layer.convolution)?,
        decay_rate: step.floats(&layer.decay_rate)?,
        decay_bias: step.floats(&layer.decay_bias)?,
        norm: step.norm_params(&layer.norm)?,
        out: Disjoint::new(cast_slice_mut(out)),
    };
    let slots = Slots::of(step, &layer.state, heads.state_spec(1).len)?;
    step.for_each(
        heads.value * sequences.len(),
        DeltaNet::HEAD_STATE_LEN,
        #[inline(always)]
        |item, scratch| {
            // With heads outermost, every thread's range has a share of a long sequence.
            let (head, sequence) = (item / sequences.len(), &sequences[item % sequences.len()]);
            let part = head * DeltaNet::HEAD_STATE_LEN..(head + 1) * DeltaNet::HEAD_STATE_LEN;
            // SAFETY: no other item has both this sequence and this head.
            unsafe {
                slots.advance(
                    sequence,
                    part,
                    #[inline(always)]
                    |rows, state| mixer.walk(head, rows, state, scratch),
                );
            }
        },
    );
    Ok(())
}

/// The operands of one op, resolved to slices.
struct Mixer<'a, I> {
    isa: I,
    heads: DeltaHeads,
    qkv: &'a [Head],
    gate: &'a [Head],
    beta: &'a [f32],
    alpha: &'a [f32],
    filters: &'a [f32],
    decay_rate: &'a [f32],
    decay_bias: &'a [f32],
    norm: NormParams<'a>,
    out: Disjoint<'a, Head>,
}

impl<I: Isa> Mixer<'_, I> {
    /// Advances one head's state over these rows, and writes its results.
    #[inline(always)]
    fn walk(&self, head: usize, rows: Range<usize>, state: &mut [f32], scratch: &mut HostBuffer) {
        let (isa, heads) = (self.isa, self.heads);
        let (blocks, histories) = state.split_at_mut(DIM * DIM);
        let blocks: &mut [StateBlock] = cast_slice_mut(blocks);
        let histories: &mut [History] = cast_slice_mut(histories);
        let key_head = heads.key_head_of(head);
        let sources = [key_head, heads.key + key_head, 2 * heads.key + head];
        let filters = sources.map(|source| Filters::of_head(self.filters, source));

        for first in rows.clone().step_by(RUN_ROWS) {
            let run = first..rows.end.min(first + RUN_ROWS);
            let mut convolved = scratch.split::<Head, 3>([run.len(); 3]);
            for (part, convolved) in convolved.iter_mut().enumerate() {
                for (row, out) in run.clone().zip(convolved.iter_mut()) {
                    let input = &row_of(self.qkv, heads.channels() / DIM, row)[sources[part]];
                    filters[part].convolve(isa, &mut histories[part], input, out);
                }
            }
            let [queries, keys, values] = convolved;
            let mut gates = [[0.0; 2]; RUN_ROWS];
            for (at, row) in run.clone().enumerate() {
                l2_normalise(isa, &mut queries[at], (DIM as f32).sqrt().recip());
                l2_normalise(isa, &mut keys[at], 1.0);
                gates[at] = self.decay_and_beta(head, row);
            }
            // Each result takes the place of its value.
            for (vector, block) in blocks.iter_mut().enumerate() {
                for (at, (value, [decay, beta])) in values.iter_mut().zip(gates).enumerate() {
                    let update = Update { query: &queries[at], key: &keys[at], decay, beta };
                    value[vector] = update.apply(isa, block, &value[vector]);
                }
            }
            for (row, result) in run.zip(&*values) {
                self.finish(row * heads.value + head, result);
            }
        }
    }

    #[inline(always)]
    fn decay_and_beta(&self, head: usize, row: usize) -> [f32; 2] {
        let at = row * self.heads.value + head;
        let time_step = softplus(self.alpha[at] + self.decay_bias[head]);
        [(self.decay_rate[head] * time_step).exp(), 1.0 / (1.0 + (-self.beta[at]).exp())]
    }

    /// `out[at] = norm(result) * silu(gate[at])`
    #[inline(always)]
    fn finish(&self, at: usize, result: &Head) {
        let isa = self.isa;
        let normed = Normed::new(isa, result.as_flattened(), Some(self.norm));
        // SAFETY: each head of each row belongs to one item only.
        let out = &mut unsafe { self.out.part(at..at + 1) }[0];
        for (vector, (out, gate)) in out.iter_mut().zip(&self.gate[at]).enumerate() {
            *out = (normed.load(isa, vector * LANES) * silu(isa, isa.load(gate))).to_array();
        }
    }
}
