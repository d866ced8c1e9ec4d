//! LoRA adapters on every fusion of a linear op, in batches that mix them.

use quantmill_quant::{Format, Shape};

use super::harness::Harness;
use super::{CaseList, Rounding};
use crate::{Activation, Batch, Builder, Limits, OutputRow, Projection, Result};

/// One for each family of kernels.
const COUNTS: &[usize] = &[1, 3, 12, 130];

pub fn cases(table: &mut CaseList) {
    for (format, shape, rank, std_dev) in [
        (Format::Q4_K, Shape::matrix(75, 768), 16, 1.0),
        (Format::F16, Shape::matrix(130, 97), 8, 3e5),
        (Format::Q8_2F, Shape::matrix(300, 96), 136, 1.0),
        (Format::Q8_0, Shape::matrix(20, 4640), 8, 1.0),
        // Wide enough for kernels that are only chosen when they fill a large GPU.
        (Format::Q4_0, Shape::matrix(4200, 32), 8, 1.0),
    ] {
        let name = format!("low-rank/{format}/{shape}/rank-{rank}");
        table.both(&name, Rounding::of(format), move |harness| {
            let projection = with_lora(harness, format, shape, rank)?;
            let mut builder = harness.builder();
            let input = builder.input(shape.columns)?;
            let output = builder.linear(input, &projection)?;
            builder.output(output)?;
            steps(harness, builder, shape.columns, std_dev, COUNTS)
        });
    }
    table.both("low-rank/fused/three-formats", Rounding::Int8, |harness| {
        three_formats(harness, 512, COUNTS)
    });
    table.both("low-rank/fused/feed-forward", Rounding::Int8, |harness| {
        feed_forwards(harness, 1, [256, 512], COUNTS)
    });
    // Rows so long, and so few, that a GPU uses split-K.
    table.fast("low-rank/fused/wide-feed-forward", Rounding::Int8, |harness| {
        feed_forwards(harness, 1, [1024, 1024], &[12])
    });
    table.fast("low-rank/fused/wide-three-formats", Rounding::Int8, |harness| {
        three_formats(harness, 4096, &[6])
    });
    // Rows so short that it does not.
    table.fast("low-rank/fused/narrow-three-formats", Rounding::Int8, |harness| {
        three_formats(harness, 256, &[130])
    });
    // The kernel that adds a delta may also prepare the next layer's normalised input.
    table.fast("low-rank/fused/two-feed-forwards", Rounding::Int8, |harness| {
        feed_forwards(harness, 2, [768, 256], &[12, 40])
    });
    table.both("low-rank/output-rows", Rounding::Int8, output_rows);
}

fn with_lora(
    harness: &mut Harness,
    format: Format,
    shape: Shape,
    rank: usize,
) -> Result<Projection> {
    let projection = harness.projection(format, shape, rank == 8)?;
    Ok(Projection { lora: Some(harness.lora(shape, rank)?), ..projection })
}

/// Each row count with adapters and then without, on one executable.
fn steps(
    harness: &mut Harness,
    builder: Builder,
    width: usize,
    std_dev: f32,
    counts: &[usize],
) -> Result<()> {
    let mut compiled = harness.compile(builder, Limits { outputs: 3, ..Limits::rows(130) })?;
    for &rows in counts {
        let input = harness.floats(rows * width, std_dev);
        let wanted = [rows - 1, 0, rows / 2].map(|row| OutputRow { row, ..OutputRow::default() });
        let plain = Batch { outputs: wanted.into(), ..Batch::of_rows(rows) };
        let mixed = Batch { adapters: harness.adapters(rows), ..plain.clone() };
        harness.step(&mut compiled, &mixed, &[&input])?;
        harness.step(&mut compiled, &plain, &[&input])?;
    }
    Ok(())
}

/// Ranks that differ, and a projection that no adapter touches.
fn three_formats(harness: &mut Harness, width: usize, counts: &[usize]) -> Result<()> {
    let norm = harness.norm(width)?;
    let mut builder = harness.builder();
    let input = builder.input(width)?;
    let normed = builder.norm(input, &norm)?;
    for projection in [
        with_lora(harness, Format::Q4_K, Shape::matrix(300, width), 24)?,
        harness.projection(Format::Q4_K, Shape::matrix(64, width), false)?,
        with_lora(harness, Format::Q6_K, Shape::matrix(41, width), 8)?,
    ] {
        let output = builder.linear(normed, &projection)?;
        builder.output(output)?;
    }
    steps(harness, builder, width, 2e5, counts)
}

fn feed_forwards(
    harness: &mut Harness,
    layers: usize,
    [width, hidden]: [usize; 2],
    counts: &[usize],
) -> Result<()> {
    let norm = harness.norm(width)?;
    let gate = with_lora(harness, Format::Q4_K, Shape::matrix(hidden, width), 8)?;
    let up = with_lora(harness, Format::Q4_K, Shape::matrix(hidden, width), 16)?;
    let down = with_lora(harness, Format::Q6_K, Shape::matrix(width, hidden), 8)?;
    let mut builder = harness.builder();
    let mut x = builder.input(width)?;
    for _ in 0..layers {
        let normed = builder.norm(x, &norm)?;
        let (gate, up) = (builder.linear(normed, &gate)?, builder.linear(normed, &up)?);
        let hidden = builder.gate(gate, up, Activation::Silu)?;
        let branch = builder.linear(hidden, &down)?;
        x = builder.add(x, branch, 0.5)?;
    }
    builder.output(x)?;
    steps(harness, builder, width, 0.3, counts)
}

/// An output row takes the adapter of the token that it comes from.
fn output_rows(harness: &mut Harness) -> Result<()> {
    let shape = Shape::matrix(200, 256);
    let (norm, head) = (harness.norm(shape.columns)?, with_lora(harness, Format::Q6_K, shape, 16)?);
    let mut builder = harness.builder();
    let input = builder.input(shape.columns)?;
    let wanted = builder.select_outputs(input)?;
    let normed = builder.norm(wanted, &norm)?;
    let logits = builder.linear(normed, &head)?;
    builder.output(logits)?;
    steps(harness, builder, shape.columns, 1.0, COUNTS)
}
