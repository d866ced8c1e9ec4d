//! Mamba-2 and the short convolution. A work item is one part of one sequence's state, and walks its
//! rows in order, so a row gets the same bits however a prompt is divided.
//!
//! A slot starts with the convolution's history: for each vector of channels, its earlier rows, oldest
//! first. In Mamba-2, `S` follows in blocks of [`LANES`] channels.

use bytemuck::{cast_slice, cast_slice_mut};
use quantmill_graph::{CausalConvolution, Mamba, Result, ShortConvolution};

use super::slots::Slots;
use crate::isa::{Floats, Isa, LANES, Lanes};
use crate::kernels::vector::{inverse_rms, load, silu, softplus};
use crate::memory::Disjoint;
use crate::step::{Step, row_of};
use crate::workspace::Workspace;

const STATE_DIM: usize = Mamba::STATE_DIM;

/// The vectors of channels in one item of a convolution.
const ITEM_VECTORS: usize = 16;

/// Rows that update one block of `S` before the next block is taken. Their `B` and `C` fit in the
/// L1 cache beside it.
const RUN_ROWS: usize = 16;

/// Independent accumulators in a sum over a block: enough to hide the latency of an FMA.
const ACCUMULATORS: usize = 4;

/// [`LANES`] channels of `S`, with a vector for each element of `B`.
type StateBlock = [Lanes; STATE_DIM];

pub fn short_convolution<'a, I: Isa>(
    step: &Step<'a, I>,
    op: &'a ShortConvolution,
    out: &mut [f32],
) -> Result<()> {
    let (isa, vectors) = (step.isa, op.convolution.channels() / LANES);
    let input: &[Lanes] = step.read(op.input);
    let part = |part: usize, row: usize, vector: usize| &input[(3 * row + part) * vectors + vector];
    convolve(
        step,
        &op.convolution,
        &Slots::of(step, &op.state, op.convolution.history_len())?,
        out,
        #[inline(always)]
        |row, vector| isa.load(part(0, row, vector)) * isa.load(part(2, row, vector)),
        #[inline(always)]
        |row, vector, sum| isa.load(part(1, row, vector)) * sum,
    )
}

pub fn mix<'a, I: Isa>(
    step: &Step<'a, I>,
    workspace: &mut Workspace,
    op: &'a Mamba,
    out: &mut [f32],
) -> Result<()> {
    let (isa, layer, heads) = (step.isa, &op.layer, op.layer.heads);
    let (slots, input) =
        (Slots::of(step, &layer.state, heads.slot_len())?, step.read::<Lanes>(op.ubc));
    let [convolved] = workspace.staging.split([input.len() * LANES]);
    convolve(
        step,
        &layer.convolution,
        &slots,
        convolved,
        #[inline(always)]
        |row, vector| isa.load(&input[row * (heads.channels() / LANES) + vector]),
        #[inline(always)]
        |_, _, sum| silu(isa, sum),
    )?;
    scan(step, op, &slots, convolved, out)?;

    let (norm, width) = (step.norm_params(&layer.norm)?, heads.width() / heads.groups);
    step.for_rows(
        out,
        width,
        #[inline(always)]
        |index, group| {
            let factor = inverse_rms(isa, group, norm.epsilon);
            for (element, weight) in
                group.iter_mut().zip(row_of(norm.weight, width, index % heads.groups))
            {
                *element *= factor * weight;
            }
        },
    );
    Ok(())
}

/// `out = finish(convolution(input))`. Both functions take a row and a vector of channels.
fn convolve<'a, I: Isa>(
    step: &Step<'a, I>,
    convolution: &'a CausalConvolution,
    slots: &Slots,
    out: &mut [f32],
    input: impl Fn(usize, usize) -> I::Floats + Sync,
    finish: impl Fn(usize, usize, I::Floats) -> I::Floats + Sync,
) -> Result<()> {
    let (isa, sequences, taps) = (step.isa, &step.batch.sequences, convolution.taps);
    let (filters, bias) =
        (step.floats(&convolution.filters)?, step.optional(convolution.bias.as_ref())?);
    let (width, out) =
        (convolution.channels() / LANES, Disjoint::<Lanes>::new(cast_slice_mut(out)));
    step.for_each(
        width.div_ceil(ITEM_VECTORS) * sequences.len(),
        ITEM_VECTORS * LANES * taps * step.batch.tokens.len() / sequences.len(),
        #[inline(always)]
        |item, scratch| {
            let (first, sequence) =
                (item / sequences.len() * ITEM_VECTORS, &sequences[item % sequences.len()]);
            let vectors = first..width.min(first + ITEM_VECTORS);
            let [by_tap] = scratch.split::<Lanes, 1>([vectors.len() * taps]);
            for (vector, by_tap) in vectors.clone().zip(by_tap.chunks_mut(taps)) {
                for (lane, filter) in row_of(filters, LANES * taps, vector).chunks(taps).enumerate()
                {
                    by_tap.iter_mut().zip(filter).for_each(|(tap, &weight)| tap[lane] = weight);
                }
            }
            let part = vectors.start * (taps - 1) * LANES..vectors.end * (taps - 1) * LANES;
            // SAFETY: no other item has both this sequence and these channels.
            unsafe {
                slots.advance(
                    sequence,
                    part,
                    #[inline(always)]
                    |rows, history| {
                        let history: &mut [Lanes] = cast_slice_mut(history);
                        for row in rows {
                            let out =
                                out.part(row * width + vectors.start..row * width + vectors.end);
                            for (at, out) in out.iter_mut().enumerate() {
                                let (vector, weights) = (first + at, row_of(by_tap, taps, at));
                                let mut newer = input(row, vector);
                                let bias = bias
                                    .map_or(isa.splat(0.0), |bias| load(isa, bias, vector * LANES));
                                let mut sum = newer.mul_add(isa.load(&weights[taps - 1]), bias);
                                for tap in (0..taps - 1).rev() {
                                    let place = &mut history[at * (taps - 1) + tap];
                                    newer = isa.load(&std::mem::replace(place, newer.to_array()));
                                    sum = newer.mul_add(isa.load(&weights[tap]), sum);
                                }
                                *out = finish(row, vector, sum).to_array();
                            }
                        }
                    },
                );
            }
        },
    );
    Ok(())
}

/// `out = (S C + skip * u) * silu(gate)`. An item is one head of one sequence.
fn scan<'a, I: Isa>(
    step: &Step<'a, I>,
    op: &'a Mamba,
    slots: &Slots,
    convolved: &[f32],
    out: &mut [f32],
) -> Result<()> {
    let (isa, layer, heads, sequences) =
        (step.isa, &op.layer, op.layer.heads, &step.batch.sequences);
    let (rates, biases) = (step.floats(&layer.decay_rate)?, step.floats(&layer.time_step_bias)?);
    let (skips, time_steps) = (step.floats(&layer.skip)?, step.read::<f32>(op.time_step));
    let (gates, out) = (step.read::<Lanes>(op.gate), Disjoint::<Lanes>::new(cast_slice_mut(out)));
    step.for_each(
        heads.count * sequences.len(),
        heads.dim * STATE_DIM,
        #[inline(always)]
        |item, _| {
            // With heads outermost, every thread's range has a share of a long sequence.
            let (head, sequence) = (item / sequences.len(), &sequences[item % sequences.len()]);
            let start = layer.convolution.history_len() + head * heads.dim * STATE_DIM;
            let group = head / heads.group_size();
            // SAFETY: no other item has both this sequence and this head.
            unsafe {
                slots.advance(
                    sequence,
                    start..start + heads.dim * STATE_DIM,
                    #[inline(always)]
                    |rows, state| {
                        for first in rows.clone().step_by(RUN_ROWS) {
                            let (run, mut factors) =
                                (first..rows.end.min(first + RUN_ROWS), [[0.0; 2]; RUN_ROWS]);
                            for (factors, row) in factors.iter_mut().zip(run.clone()) {
                                let time_step =
                                    softplus(time_steps[row * heads.count + head] + biases[head]);
                                *factors = [time_step, (rates[head] * time_step).exp()];
                            }
                            for (index, block) in
                                cast_slice_mut::<_, StateBlock>(state).iter_mut().enumerate()
                            {
                                let channel = head * heads.dim + index * LANES;
                                for (row, [time_step, decay]) in run.clone().zip(factors) {
                                    let (u, bc) = row_of(convolved, heads.channels(), row)
                                        .split_at(heads.width());
                                    let (u, bc) = (
                                        load(isa, u, channel),
                                        cast_slice::<_, [f32; STATE_DIM]>(bc),
                                    );
                                    let bc = [&bc[group], &bc[heads.groups + group]];
                                    let read =
                                        update(isa, block, decay, u * isa.splat(time_step), bc);
                                    let at = (row * heads.width() + channel) / LANES;
                                    let result = u.mul_add(isa.splat(skips[head]), read);
                                    out.part(at..at + 1)[0] =
                                        (result * silu(isa, isa.load(&gates[at]))).to_array();
                                }
                            }
                        }
                    },
                );
            }
        },
    );
    Ok(())
}

/// `S = decay * S + input Bᵀ` for one block. Returns `S C`.
#[inline(always)]
fn update<I: Isa>(
    isa: I,
    block: &mut StateBlock,
    decay: f32,
    input: I::Floats,
    [b, c]: [&[f32; STATE_DIM]; 2],
) -> I::Floats {
    let (decay, mut sums) = (isa.splat(decay), [isa.splat(0.0); ACCUMULATORS]);
    for first in (0..STATE_DIM / ACCUMULATORS).map(|run| run * ACCUMULATORS) {
        for (at, sum) in (first..).zip(&mut sums) {
            let element = input.mul_add(isa.splat(b[at]), isa.load(&block[at]) * decay);
            *sum = element.mul_add(isa.splat(c[at]), *sum);
            block[at] = element.to_array();
        }
    }
    (sums[0] + sums[1]) + (sums[2] + sums[3])
}
