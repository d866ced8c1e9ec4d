//! LoRA adapters on every fusion of a linear op, in batches that mix them.

use quantmill_quant::{Format, Shape};

use super::trial::Trial;
use super::{Rounding, Table};
use crate::{Activation, Batch, Builder, Limits, OutputRow, Projection, Result};

/// One for each family of kernels.
const COUNTS: &[usize] = &[1, 3, 12, 130];

pub fn cases(table: &mut Table) {
    for (format, shape, rank, spread) in [
        (Format::Q4_K, Shape::matrix(75, 768), 16, 1.0),
        (Format::F16, Shape::matrix(130, 97), 8, 3e5),
        (Format::Q8_2F, Shape::matrix(300, 96), 136, 1.0),
        // Wide enough for kernels that are only chosen when they fill a large GPU.
        (Format::Q4_0, Shape::matrix(4200, 32), 8, 1.0),
    ] {
        let name = format!("low-rank/{format}/{shape}/rank-{rank}");
        table.both(&name, Rounding::of(format), move |trial| {
            let projection = adapted(trial, format, shape, rank)?;
            let mut builder = trial.builder();
            let input = builder.input(shape.columns)?;
            let output = builder.linear(input, &projection)?;
            builder.output(output)?;
            steps(trial, builder, shape.columns, spread, COUNTS)
        });
    }
    table.both("low-rank/fused/three-formats", Rounding::Int8, |trial| {
        three_formats(trial, 512, COUNTS)
    });
    table.both("low-rank/fused/feed-forward", Rounding::Int8, |trial| {
        feed_forward(trial, 256, 512, COUNTS)
    });
    // Rows so long, and so few, that a GPU splits their columns.
    table.fast("low-rank/fused/wide-feed-forward", Rounding::Int8, |trial| {
        feed_forward(trial, 1024, 1024, &[12])
    });
    table.fast("low-rank/fused/wide-three-formats", Rounding::Int8, |trial| {
        three_formats(trial, 4096, &[6])
    });
    table.both("low-rank/output-rows", Rounding::Int8, output_rows);
}

fn adapted(trial: &mut Trial, format: Format, shape: Shape, rank: usize) -> Result<Projection> {
    let projection = trial.projection(format, shape, rank == 8)?;
    Ok(Projection { lora: Some(trial.lora(shape, rank)?), ..projection })
}

/// Each row count with adapters and then without, on one executable.
fn steps(
    trial: &mut Trial,
    builder: Builder,
    width: usize,
    spread: f32,
    counts: &[usize],
) -> Result<()> {
    let mut compiled = trial.compile(builder, Limits { outputs: 3, ..Limits::rows(130) })?;
    for &rows in counts {
        let input = trial.floats(rows * width, spread);
        let wanted = [rows - 1, 0, rows / 2].map(|row| OutputRow { row, ..OutputRow::default() });
        let plain = Batch { outputs: wanted.into(), ..Batch::of_rows(rows) };
        let mixed = Batch { adapters: trial.adapters(rows), ..plain.clone() };
        trial.step(&mut compiled, &mixed, &[&input])?;
        trial.step(&mut compiled, &plain, &[&input])?;
    }
    Ok(())
}

/// Ranks that differ, and a projection that no adapter touches.
fn three_formats(trial: &mut Trial, width: usize, counts: &[usize]) -> Result<()> {
    let norm = trial.norm(width)?;
    let mut builder = trial.builder();
    let input = builder.input(width)?;
    let normed = builder.norm(input, &norm)?;
    for projection in [
        adapted(trial, Format::Q4_K, Shape::matrix(300, width), 24)?,
        trial.projection(Format::Q4_K, Shape::matrix(64, width), false)?,
        adapted(trial, Format::Q6_K, Shape::matrix(41, width), 8)?,
    ] {
        let output = builder.linear(normed, &projection)?;
        builder.output(output)?;
    }
    steps(trial, builder, width, 2e5, counts)
}

fn feed_forward(trial: &mut Trial, width: usize, hidden: usize, counts: &[usize]) -> Result<()> {
    let norm = trial.norm(width)?;
    let gate = adapted(trial, Format::Q4_K, Shape::matrix(hidden, width), 8)?;
    let up = adapted(trial, Format::Q4_K, Shape::matrix(hidden, width), 16)?;
    let down = adapted(trial, Format::Q6_K, Shape::matrix(width, hidden), 8)?;
    let mut builder = trial.builder();
    let input = builder.input(width)?;
    let normed = builder.norm(input, &norm)?;
    let (gate, up) = (builder.linear(normed, &gate)?, builder.linear(normed, &up)?);
    let hidden = builder.gate(gate, up, Activation::Silu)?;
    let branch = builder.linear(hidden, &down)?;
    let output = builder.add(input, branch, 0.5)?;
    builder.output(output)?;
    steps(trial, builder, width, 0.3, counts)
}

/// An output row takes the adapter of the token that it comes from.
fn output_rows(trial: &mut Trial) -> Result<()> {
    let shape = Shape::matrix(200, 256);
    let (norm, head) = (trial.norm(shape.columns)?, adapted(trial, Format::Q6_K, shape, 16)?);
    let mut builder = trial.builder();
    let input = builder.input(shape.columns)?;
    let wanted = builder.select_outputs(input)?;
    let normed = builder.norm(wanted, &norm)?;
    let logits = builder.linear(normed, &head)?;
    builder.output(logits)?;
    steps(trial, builder, shape.columns, 1.0, COUNTS)
}
