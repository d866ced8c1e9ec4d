//! The ops that move rows between row spaces, and columns within rows.

use quantmill_graph::{OutputRow, Rows, Value};

use crate::isa::Isa;
use crate::step::{Step, row_of};

pub fn gather<I: Isa>(step: &Step<I>, input: Value, output: Value, out: &mut [f32]) {
    let (stride, input, output) = (step.width(input), step.read(input), &step.program[output]);
    step.for_rows(out, output.width, |row, out| {
        let token = step.batch.token_of(output.rows, row).expect("only tokens are gathered");
        out.copy_from_slice(&input[token * stride..][..output.width]);
    });
}

pub fn permute<I: Isa>(step: &Step<I>, input: Value, order: &[f32], out: &mut [f32]) {
    let (width, input) = (order.len(), step.read(input));
    step.for_rows(out, width, |row, out| permute_row(row_of(input, width, row), order, out));
}

pub fn permute_row(row: &[f32], order: &[f32], out: &mut [f32]) {
    let last = row.len() - 1;
    out.iter_mut().zip(order).for_each(|(out, &from)| *out = row[(from as usize).min(last)]);
}

pub fn scatter<I: Isa>(step: &Step<I>, base: Value, patches: Value, adds: bool, out: &mut [f32]) {
    let (width, has_only_text) = (step.width(base), step.program[base].rows == Rows::Text);
    let (base, patches) = (step.read(base), step.read(patches));
    step.for_rows(out, width, |token, out| match step.batch.own_row(token) {
        (Rows::Patches, row) => {
            out.copy_from_slice(row_of(patches, width, row));
            if adds {
                add_to(out, row_of(base, width, token));
            }
        }
        (_, row) => {
            out.copy_from_slice(row_of(base, width, if has_only_text { row } else { token }))
        }
    });
}

pub fn pool<I: Isa>(step: &Step<I>, input: Value, out: &mut [f32]) {
    let (width, input) = (step.width(input), step.read(input));
    step.for_rows_with_cost(out, width, input.len() / step.batch.outputs.len(), |index, out| {
        let OutputRow { row, pooled, .. } = step.batch.outputs[index];
        out.fill(0.0);
        (row..row + pooled).for_each(|row| add_to(out, row_of(input, width, row)));
        out.iter_mut().for_each(|sum| *sum /= pooled as f32);
    });
}

fn add_to(sums: &mut [f32], terms: &[f32]) {
    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
}
