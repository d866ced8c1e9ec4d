//! Ops that treat each row alone: lookups, norms, gates, sums and selection.

use quantmill_quant::{Format, Shape};

use super::harness::{Harness, row_length};
use super::{CaseList, Rounding};
use crate::{Activation, Batch, Element, Limits, OutputRow, PREVIOUS_OUTPUT, Result, TensorSpec};

pub fn cases(table: &mut CaseList) {
    for format in Format::sampled() {
        table.fast(&format!("embed/{format}"), Rounding::None, move |harness| {
            embed(harness, format)
        });
    }
    for width in [1, 67, 576, 4100] {
        let name = format!("rows/elementwise/{width}");
        table.fast(&name, Rounding::None, move |harness| elementwise(harness, width));
    }
    for (width, run, scaled) in
        [(67, 67, false), (5376, 5376, true), (1280, 256, false), (96, 8, true)]
    {
        let body = move |harness: &mut Harness| post_norm(harness, width, run, scaled);
        table.fast(&format!("rows/post-norm/{width}-in-runs-of-{run}"), Rounding::None, body);
    }
    for (width, offset) in [(256, 0), (256, 512), (33, 7)] {
        let body = move |harness: &mut Harness| gate_columns(harness, width, offset);
        table.fast(&format!("rows/gate-columns/{width}-from-{offset}"), Rounding::None, body);
    }
    table.fast("rows/permute", Rounding::None, permute);
    table.fast("rows/select", Rounding::None, select);
    table.fast("rows/feedback", Rounding::None, feedback);
}

fn embed(harness: &mut Harness, format: Format) -> Result<()> {
    let table = harness.weight(format, Shape::matrix(37, row_length(format, 331)))?;
    let mut builder = harness.builder();
    let rows = builder.embed(&table, 1.5)?;
    builder.output(rows)?;
    let mut compiled = harness.compile(builder, Limits::rows(40))?;
    for tokens in [vec![36], (0..37).rev().chain([5, 5]).collect()] {
        harness.step(&mut compiled, &Batch { tokens, ..Batch::default() }, &[])?;
    }
    Ok(())
}

fn elementwise(harness: &mut Harness, width: usize) -> Result<()> {
    let norm = harness.norm(width)?;
    let mut builder = harness.builder();
    let input = builder.input(width)?;
    let normed = builder.norm(input, &norm)?;
    let gated = builder.gate(input, normed, Activation::Silu)?;
    let sum = builder.add(input, gated, 0.25)?;
    for value in [normed, gated, sum] {
        builder.output(value)?;
    }
    // Wide enough that exp(-x) overflows in the gate.
    harness.map_rows(builder, &[1, 19], 40.0)
}

fn post_norm(harness: &mut Harness, width: usize, run: usize, scaled: bool) -> Result<()> {
    // Gemma's residual stream and branches are both beyond the range of f16.
    let (norm, size) = (harness.scaled_norm(run, 2e5)?, 3e5);
    let scale = scaled.then(|| harness.device.upload(&[0.37])).transpose()?;
    let mut builder = harness.builder();
    let (base, branch) = (builder.input(width)?, builder.input(width)?);
    let output = builder.post_norm(base, branch, &norm, scale.as_ref())?;
    builder.output(output)?;
    let mut compiled = harness.compile(builder, Limits::rows(19))?;
    [1, 19].into_iter().try_for_each(|rows| {
        let [base, branch] = [(); 2].map(|()| harness.floats(rows * width, size));
        harness.step(&mut compiled, &Batch::of_rows(rows), &[&base, &branch])
    })
}

fn gate_columns(harness: &mut Harness, width: usize, offset: usize) -> Result<()> {
    let mut builder = harness.builder();
    let (gate, up) = (builder.input(width)?, builder.input(3 * width)?);
    let output = builder.gate_columns(gate, up, offset, Activation::Gelu)?;
    builder.output(output)?;
    let mut compiled = harness.compile(builder, Limits::rows(19))?;
    [1, 19].into_iter().try_for_each(|rows| {
        let [gate, up] = [width, 3 * width].map(|width| harness.floats(rows * width, 2.0));
        harness.step(&mut compiled, &Batch::of_rows(rows), &[&gate, &up])
    })
}

fn permute(harness: &mut Harness) -> Result<()> {
    let (width, mut builder) = (1100, harness.builder());
    let mut order = Vec::from_iter((0..width).map(|column| (column * 37 % width) as f32));
    (order[3], order[4]) = (-1.0, 1e9);
    let input = builder.input(width)?;
    let output = builder.permute(input, &harness.device.upload(&order)?)?;
    builder.output(output)?;
    harness.map_rows(builder, &[1, 19], 1.0)
}

fn select(harness: &mut Harness) -> Result<()> {
    let (rows, width) = (9, 70);
    let mut builder = harness.builder();
    let input = builder.input(width)?;
    let selected = builder.select_outputs(input)?;
    builder.output(selected)?;
    let mut compiled = harness.compile(builder, Limits { outputs: 4, ..Limits::rows(rows) })?;
    let input = harness.floats(rows * width, 1.0);
    for wanted in [&[8][..], &[], &[3, 0, 3]] {
        let outputs = wanted.iter().map(|&row| OutputRow { row, ..OutputRow::default() }).collect();
        harness.step(&mut compiled, &Batch { outputs, ..Batch::of_rows(rows) }, &[&input])?;
    }
    Ok(())
}

/// Steps that are submitted ahead, each with tokens that the step before is yet to sample.
fn feedback(harness: &mut Harness) -> Result<()> {
    let (vocabulary, outputs) = (64, 12);
    // The row of token t is largest at 5t + 3. That of token 9 is NaN, so it samples no token.
    let logit = |at: usize| match (at / vocabulary, at % vocabulary) {
        (9, _) => f32::NAN,
        (token, next) => f32::from(u8::from(next == (5 * token + 3) % vocabulary)),
    };
    let table =
        harness.matrix(vocabulary, &Vec::from_iter((0..vocabulary * vocabulary).map(logit)))?;
    let mut builder = harness.builder();
    let rows = builder.embed(&table, 1.0)?;
    let logits = builder.select_outputs(rows)?;
    let sampled = builder.sample(logits)?;
    builder.output(sampled)?;
    let kept = harness.device.alloc(TensorSpec { element: Element::U32, len: outputs })?;
    let program = builder.finish().with_feedback(&kept)?;

    let batch = |tokens: Vec<u32>| {
        let outputs =
            (0..tokens.len()).map(|row| OutputRow { row, ..OutputRow::default() }).collect();
        Batch { tokens, outputs, ..Batch::default() }
    };
    let earlier = |output: u32| PREVIOUS_OUTPUT | output;
    let batches = [
        batch((0..12).collect()),
        batch((0..12).rev().map(earlier).collect()),
        batch(vec![earlier(2), 40, earlier(11)]),
        batch(vec![earlier(1)]),
        batch(vec![earlier(0)]),
        batch(vec![earlier(0)]),
    ];
    harness.pipeline(&program, Limits { outputs, ..Limits::rows(outputs) }, &batches)
}
