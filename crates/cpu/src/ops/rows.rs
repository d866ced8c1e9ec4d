//! Ops that treat each row alone.

use quantmill_graph::{Activation, PREVIOUS_OUTPUT, Residual, Value};

use crate::isa::{Isa, LANES};
use crate::kernels::floats::Panel;
use crate::kernels::vector::{NormParams, Normed, gated, load, softcapped, store, vector_starts};
use crate::step::{Step, row_of};
use crate::weight::PackedWeight;

pub fn embed<I: Isa>(
    step: &Step<I>,
    table: &PackedWeight,
    scale: f32,
    previous: &[u32],
    out: &mut [f32],
) {
    step.for_rows(out, table.shape.columns, |row, out| {
        let id = step.batch.tokens[row];
        let id = id.checked_sub(PREVIOUS_OUTPUT).map_or(id, |output| previous[output as usize]);
        let token = (id as usize).min(table.shape.rows - 1);
        let panel = Panel { weight: table, matrix: 0, index: token / LANES };
        panel.read_row(step.isa, token % LANES, out);
        out.iter_mut().for_each(|value| *value *= scale);
    });
}

pub fn norm<I: Isa>(step: &Step<I>, input: Value, norm: Option<NormParams>, out: &mut [f32]) {
    let (isa, width, input) = (step.isa, step.width(input), step.read(input));
    step.for_rows(
        out,
        width,
        #[inline(always)]
        |row, out| Normed::new(isa, row_of(input, width, row), norm).write_to(isa, out),
    );
}

/// A work item is one run of elements that is as long as the norm's weight.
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
    let (isa, width, input) = (step.isa, step.width(input), step.read(input));
    step.for_rows(
        out,
        width,
        #[inline(always)]
        |row, out| {
            for at in vector_starts(width) {
                store(softcapped(isa, load(isa, row_of(input, width, row), at), softcap), out, at);
            }
        },
    );
}

pub fn select<I: Isa>(step: &Step<I>, input: Value, out: &mut [f32]) {
    let (width, input) = (step.width(input), step.read(input));
    step.for_rows(out, width, |index, out| {
        out.copy_from_slice(row_of(input, width, step.batch.outputs[index].row));
    });
}
