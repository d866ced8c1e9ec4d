//! Ops that treat each row alone.

use quantmill_graph::{Activation, Affine, LayerNorm, PREVIOUS_OUTPUT, Residual, Result, Value};

use crate::isa::{Floats, Isa, LANES};
use crate::kernels::floats::Panel;
use crate::kernels::vector::{
    NormParams, Normed, gated, load, mean_and_variance, softcapped, store, vector_starts,
};
use crate::step::{Step, row_of};
use crate::weight::PackedWeight;

pub fn embed<I: Isa>(
    step: &Step<I>,
    table: &PackedWeight,
    scale: f32,
    axis: Option<usize>,
    previous: &[u32],
    out: &mut [f32],
) {
    step.for_rows(out, table.shape.columns, |row, out| {
        let id = axis.map_or(step.batch.tokens[row], |axis| step.batch.coordinates_of(row)[axis]);
        let id = id.checked_sub(PREVIOUS_OUTPUT).map_or(id, |output| previous[output as usize]);
        let token = (id as usize).min(table.shape.rows - 1);
        let panel = Panel { weight: table, matrix: 0, index: token / LANES };
        panel.read_row(step.isa, token % LANES, out);
        out.iter_mut().for_each(|value| *value *= scale);
    });
}

/// A work item is one run of elements that is as long as the norm's weight.
pub fn norm<I: Isa>(step: &Step<I>, input: Value, norm: NormParams, out: &mut [f32]) {
    let (isa, width, input) = (step.isa, norm.weight.len(), step.read(input));
    step.for_rows(
        out,
        width,
        #[inline(always)]
        |run, out| Normed::new(isa, row_of(input, width, run), Some(norm)).write_to(isa, out),
    );
}

pub fn layer_norm<'a, I: Isa>(
    step: &Step<'a, I>,
    input: Value,
    norm: &'a LayerNorm,
    out: &mut [f32],
) -> Result<()> {
    let (isa, width, input) = (step.isa, step.width(input), step.read(input));
    let (weight, bias) = (step.optional(norm.weight.as_ref())?, step.optional(norm.bias.as_ref())?);
    step.for_rows(
        out,
        width,
        #[inline(always)]
        |row, out| {
            let row = row_of(input, width, row);
            let [mean, variance] = mean_and_variance(isa, row);
            let factor = isa.splat((variance + norm.epsilon).sqrt().recip());
            for at in vector_starts(width) {
                let x = (load(isa, row, at) - isa.splat(mean)) * factor;
                store(
                    x.mul_add(load_or(isa, weight, at, 1.0), load_or(isa, bias, at, 0.0)),
                    out,
                    at,
                );
            }
        },
    );
    Ok(())
}

/// Like [`norm`], it works by runs.
pub fn post_norm<I: Isa>(
    step: &Step<I>,
    branch: Value,
    norm: NormParams,
    base: Value,
    scale: f32,
    out: &mut [f32],
) {
    let (isa, width, branch, base) =
        (step.isa, norm.weight.len(), step.read(branch), step.read(base));
    step.for_rows(
        out,
        width,
        #[inline(always)]
        |run, out| {
            let branch = Normed::new(isa, row_of(branch, width, run), Some(norm));
            let base = row_of(base, width, run);
            for at in vector_starts(width) {
                store((load(isa, base, at) + branch.load(isa, at)) * isa.splat(scale), out, at);
            }
        },
    );
}

pub fn gate<I: Isa>(
    step: &Step<I>,
    activation: Activation,
    gate: Value,
    up: Value,
    up_offset: usize,
    out: &mut [f32],
) {
    let (isa, width, up_width) = (step.isa, step.width(gate), step.width(up));
    let (gate, up) = (step.read(gate), step.read(up));
    step.for_rows(
        out,
        width,
        #[inline(always)]
        |row, out| {
            let (gate, up) = (row_of(gate, width, row), &row_of(up, up_width, row)[up_offset..]);
            for at in vector_starts(width) {
                store(gated(isa, activation, load(isa, gate, at), load(isa, up, at)), out, at);
            }
        },
    );
}

/// The same with one element of `gate` for each head.
pub fn gate_heads<I: Isa>(
    step: &Step<I>,
    activation: Activation,
    gate: Value,
    up: Value,
    out: &mut [f32],
) {
    let (isa, dim) = (step.isa, step.width(up) / step.width(gate));
    let (gate, up) = (step.read(gate), step.read(up));
    step.for_rows(
        out,
        dim,
        #[inline(always)]
        |head, out| {
            let (gate, up) = (isa.splat(gate[head]), row_of(up, dim, head));
            for at in vector_starts(dim) {
                store(gated(isa, activation, gate, load(isa, up, at)), out, at);
            }
        },
    );
}

pub fn add<I: Isa>(step: &Step<I>, branch: Value, residual: Residual, out: &mut [f32]) {
    let width = step.width(branch);
    let (base, branch) = (step.read::<f32>(residual.base), step.read::<f32>(branch));
    step.for_rows(out, width, |row, out| {
        let terms = row_of(base, width, row).iter().zip(row_of(branch, width, row));
        for (out, (base, branch)) in out.iter_mut().zip(terms) {
            *out = base + residual.scale * branch;
        }
    });
}

pub fn softcap<I: Isa>(step: &Step<I>, input: Value, softcap: f32, out: &mut [f32]) {
    map(
        step,
        input,
        out,
        #[inline(always)]
        |x| softcapped(step.isa, x, softcap),
    );
}

pub fn activate<I: Isa>(step: &Step<I>, input: Value, activation: Activation, out: &mut [f32]) {
    map(
        step,
        input,
        out,
        #[inline(always)]
        |x| gated(step.isa, activation, x, step.isa.splat(1.0)),
    );
}

pub fn clamp<I: Isa>(step: &Step<I>, input: Value, [lower, upper]: [f32; 2], out: &mut [f32]) {
    map(
        step,
        input,
        out,
        #[inline(always)]
        |x| x.max(step.isa.splat(lower)).min(step.isa.splat(upper)),
    );
}

pub fn affine<'a, I: Isa>(step: &Step<'a, I>, op: &'a Affine, out: &mut [f32]) -> Result<()> {
    let (isa, width, input) = (step.isa, step.width(op.input), step.read(op.input));
    let (scale, bias) = (step.floats(&op.scale)?, step.optional(op.bias.as_ref())?);
    let base = op.base.map(|base| step.read::<f32>(base));
    step.for_rows(
        out,
        width,
        #[inline(always)]
        |row, out| {
            let (input, base) = (row_of(input, width, row), base.map(|it| row_of(it, width, row)));
            for at in vector_starts(width) {
                let term = load_or(isa, base, at, 0.0) + load_or(isa, bias, at, 0.0);
                store(load(isa, input, at).mul_add(load(isa, scale, at), term), out, at);
            }
        },
    );
    Ok(())
}

/// Applies a function to each vector of a value.
fn map<I: Isa>(
    step: &Step<I>,
    input: Value,
    out: &mut [f32],
    function: impl Fn(I::Floats) -> I::Floats + Sync,
) {
    let (isa, width, input) = (step.isa, step.width(input), step.read(input));
    step.for_rows(
        out,
        width,
        #[inline(always)]
        |row, out| {
            let row = row_of(input, width, row);
            for at in vector_starts(width) {
                store(function(load(isa, row, at)), out, at);
            }
        },
    );
}

/// A vector of an optional row, or `absent` in every lane.
#[inline(always)]
fn load_or<I: Isa>(isa: I, row: Option<&[f32]>, at: usize, absent: f32) -> I::Floats {
    match row {
        Some(row) => load(isa, row, at),
        None => isa.splat(absent),
    }
}
