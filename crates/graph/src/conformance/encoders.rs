//! What encoders add to the row ops: LayerNorm, lone activations, scales for each column, lookups by
//! coordinate, and the moves between row spaces. Each is also tested beside the matmuls that a back
//! end may fuse it into.

use std::ops::Range;

use quantmill_quant::{Format, Shape};

use super::harness::Harness;
use super::{CaseList, Rounding};
use crate::{Activation, Batch, LayerNorm, Limits, OutputRow, Projection, Result, Rows};

/// Diffusion transformers have activations of this size.
const HUGE: f32 = 1e7;

/// One for each family of matmul kernels: matvec, small batch, full tiles.
const ROW_COUNTS: &[usize] = &[1, 3, 12, 130];

/// The count of tokens, and where runs of patches start and end among them.
const LAYOUTS: &[(usize, &[[usize; 2]])] = &[
    (140, &[[7, 140]]),
    (140, &[[0, 131]]),
    (41, &[[1, 2], [2, 5], [20, 40]]),
    (3, &[[0, 3]]),
    (2, &[]),
];

pub fn cases(table: &mut CaseList) {
    for (width, size) in [(3, 1.0), (67, 1.0), (384, 1e-3), (1152, HUGE), (4100, 1.0)] {
        let body = move |harness: &mut Harness| layer_norm(harness, width, size);
        table.fast(&format!("rows/layer-norm/{width}"), Rounding::None, body);
    }
    for (width, size) in [(67, 1.5), (576, HUGE)] {
        let body = move |harness: &mut Harness| elementwise(harness, width, size);
        table.fast(&format!("rows/activate/{width}"), Rounding::None, body);
    }
    for (width, run) in [(3072, 128), (240, 80), (21, 7)] {
        let body = move |harness: &mut Harness| norm_in_runs(harness, width, run);
        table.fast(&format!("rows/norm/{width}-in-runs-of-{run}"), Rounding::None, body);
    }
    for width in [67, 1152] {
        let body = move |harness: &mut Harness| text_and_patches(harness, width);
        table.fast(&format!("rows/text-and-patches/{width}"), Rounding::None, body);
        table.fast(&format!("rows/pool/{width}"), Rounding::None, move |it| pool(it, width));
    }
    table.fast("embed/coordinates", Rounding::None, embed_coordinates);
    for (name, format, width, activation, size) in [
        ("erf-gelu", Format::F16, 136, Activation::ErfGelu, 1.0),
        ("gelu", Format::Q8_0, 256, Activation::Gelu, 1.0),
        ("beyond-f16", Format::BF16, 256, Activation::Silu, HUGE),
    ] {
        let body = move |harness: &mut Harness| mlp(harness, format, width, activation, size);
        table.both(&format!("linear/encoder/{name}"), Rounding::of(format), body);
    }
    table.both("linear/encoder/two-streams", Rounding::Half, |it| two_streams(it, false));
    table.fast("low-rank/two-streams", Rounding::Half, |it| two_streams(it, true));
}

fn batch_of((tokens, patches): (usize, &[[usize; 2]])) -> Batch {
    let patches = patches.iter().map(|&[start, end]| start..end).collect();
    Batch { patches, ..Batch::of_rows(tokens) }
}

/// A LayerNorm with a weight and a bias, whose results have a magnitude of about `size`.
fn modulation(harness: &mut Harness, width: usize, size: f32) -> Result<LayerNorm> {
    let weight = Some(harness.scaled_norm(width, size)?.weight);
    Ok(LayerNorm { weight, bias: Some(harness.tensor(width, size)?), epsilon: 1e-6 })
}

fn layer_norm(harness: &mut Harness, width: usize, size: f32) -> Result<()> {
    let full = modulation(harness, width, 1.0)?;
    let unbiased = LayerNorm { bias: None, ..full.clone() };
    let mut builder = harness.builder();
    let input = builder.input(width)?;
    for norm in [LayerNorm { weight: None, ..unbiased.clone() }, unbiased, full] {
        let output = builder.layer_norm(input, &norm)?;
        builder.output(output)?;
    }
    let mut compiled = harness.compile(builder, Limits::rows(19))?;
    // With a mean so far from 0, a variance that is taken as `mean(x²) - mean(x)²` fails.
    [(1, 0.0), (19, if width < 16 { 1.0 } else { 100.0 })].into_iter().try_for_each(
        |(rows, mean)| {
            let mut input = harness.floats(rows * width, size);
            input.iter_mut().for_each(|x| *x += mean * size);
            harness.step(&mut compiled, &Batch::of_rows(rows), &[&input])
        },
    )
}

fn elementwise(harness: &mut Harness, width: usize, size: f32) -> Result<()> {
    let (scale, bias) = (harness.tensor(width, 1.0)?, harness.tensor(width, size)?);
    let bounds = [-0.5 * size, size, f32::INFINITY].map(|bound| harness.device.upload(&[bound]));
    let [lower, upper, unbounded] = bounds;
    let (lower, mut builder) = (lower?, harness.builder());
    let input = builder.input(width)?;
    let clamped = builder.clamp(input, [&lower, &upper?])?;
    for output in [
        builder.activation(input, Activation::Silu)?,
        builder.activation(input, Activation::Gelu)?,
        builder.activation(input, Activation::ErfGelu)?,
        builder.gate(input, clamped, Activation::ErfGelu)?,
        builder.softcap(input, 1.0)?,
        builder.clamp(input, [&lower, &unbounded?])?,
        builder.affine(input, &scale, None)?,
        builder.affine(input, &scale, Some(&bias))?,
        builder.add_scaled(clamped, input, &scale)?,
        clamped,
    ] {
        builder.output(output)?;
    }
    harness.map_rows(builder, &[1, 19], size)
}

fn norm_in_runs(harness: &mut Harness, width: usize, run: usize) -> Result<()> {
    let norm = harness.norm(run)?;
    let mut builder = harness.builder();
    let input = builder.input(width)?;
    let output = builder.head_norm(input, &norm)?;
    builder.output(output)?;
    harness.map_rows(builder, &[1, 19], HUGE)
}

fn text_and_patches(harness: &mut Harness, width: usize) -> Result<()> {
    let mut builder = harness.builder();
    let spaces = [Rows::Tokens, Rows::Text, Rows::Patches];
    let [tokens, text, patches] = spaces.map(|rows| builder.input_in(rows, width));
    let (tokens, text, patches) = (tokens?, text?, patches?);
    for output in [
        builder.join(text, patches)?,
        builder.join(tokens, patches)?,
        builder.add_patches(tokens, patches)?,
        builder.gather(tokens, Rows::Text)?,
        builder.gather(tokens, Rows::Patches)?,
    ] {
        builder.output(output)?;
    }
    let mut compiled = harness.compile(builder, Limits::rows(140))?;
    LAYOUTS.iter().copied().map(batch_of).try_for_each(|batch| {
        let inputs = spaces.map(|rows| harness.floats(rows.count(&batch) * width, HUGE));
        harness.step(&mut compiled, &batch, &inputs.each_ref().map(Vec::as_slice))
    })
}

fn pool(harness: &mut Harness, width: usize) -> Result<()> {
    let mut builder = harness.builder();
    let input = builder.input(width)?;
    for output in [builder.pool(input)?, builder.merge_rows(input, 4)?] {
        builder.output(output)?;
    }
    let mut compiled = harness.compile(builder, Limits { outputs: 20, ..Limits::rows(320) })?;
    let squares = Vec::from_iter((0..20).map(|index| 9 * index..9 * (index + 1)));
    for (rows, runs) in [(180, squares), (320, vec![0..1, 6..309, 309..316, 316..320]), (1, vec![])]
    {
        let output = |run: Range<usize>| OutputRow {
            row: run.start,
            pooled: run.len(),
            ..OutputRow::default()
        };
        let batch =
            Batch { outputs: runs.into_iter().map(output).collect(), ..Batch::of_rows(rows) };
        let input = harness.floats(rows * width, HUGE);
        harness.step(&mut compiled, &batch, &[&input])?;
    }
    Ok(())
}

fn embed_coordinates(harness: &mut Harness) -> Result<()> {
    let table = harness.weight(Format::F16, Shape::matrix(37, 72))?;
    let mut builder = harness.builder();
    for axis in [0, 3] {
        let output = builder.embed_coordinate(&table, axis)?;
        builder.output(output)?;
    }
    let limits = Limits { sequences: 2, context: 37, ..Limits::rows(40) };
    let mut compiled = harness.compile(builder, limits)?;
    // Neither the tokens nor the other coordinates are rows of the table.
    let mut batch = Batch::default();
    batch.push_bidirectional([1000; 30]);
    batch.set_coordinates((0..30).map(|at| [at + 7, 99, 99, at % 2]));
    batch.push_bidirectional([1000; 5]);
    harness.step(&mut compiled, &batch, &[])
}

/// LayerNorm, up, activation, down, and a residual with a scale for each column. The hidden values
/// have a magnitude of about `size`.
fn mlp(
    harness: &mut Harness,
    format: Format,
    width: usize,
    activation: Activation,
    size: f32,
) -> Result<()> {
    let (norm, scale) = (modulation(harness, width, size)?, harness.tensor(width, 1.0)?);
    let up = harness.projection(format, Shape::matrix(288, width), true)?;
    let down = harness.projection(format, Shape::matrix(width, 288), true)?;
    let mut builder = harness.builder();
    let input = builder.input(width)?;
    let normed = builder.layer_norm(input, &norm)?;
    let hidden = builder.linear(normed, &up)?;
    let hidden = builder.activation(hidden, activation)?;
    let branch = builder.linear(hidden, &down)?;
    let middle = builder.add_scaled(input, branch, &scale)?;
    // The same again, where every intermediate has a second reader and so must be written.
    let normed = builder.layer_norm(middle, &norm)?;
    let raw = builder.linear(normed, &up)?;
    let hidden = builder.activation(raw, activation)?;
    let branch = builder.linear(hidden, &down)?;
    let output = builder.add_scaled(normed, branch, &scale)?;
    [output, raw, branch].into_iter().try_for_each(|value| builder.output(value).map(drop))?;
    harness.map_rows(builder, ROW_COUNTS, 0.3 * size)
}

/// A double-stream block without its attention: text and patches have weights of their own.
fn two_streams(harness: &mut Harness, adapted: bool) -> Result<()> {
    let (shape, spaces) = (Shape::matrix(128, 128), [Rows::Text, Rows::Patches]);
    let (mut builder, mut streams) = (harness.builder(), vec![]);
    for rows in spaces {
        let lora = adapted.then(|| harness.lora(shape, 8)).transpose()?;
        let projection = Projection { lora, ..harness.projection(Format::BF16, shape, false)? };
        let input = builder.input_in(rows, shape.columns)?;
        let normed = builder.layer_norm(input, &modulation(harness, shape.columns, 1.0)?)?;
        let heads = builder.linear(normed, &projection)?;
        let heads = builder.head_norm(heads, &harness.scaled_norm(32, HUGE)?)?;
        streams.push((input, builder.linear(heads, &projection)?, projection));
    }
    let joined = builder.join(streams[0].1, streams[1].1)?;
    for (rows, (input, _, projection)) in spaces.into_iter().zip(streams) {
        let own = builder.gather(joined, rows)?;
        let branch = builder.linear(own, &projection)?;
        let output = builder.add_scaled(input, branch, &harness.tensor(shape.rows, 1.0)?)?;
        builder.output(output)?;
    }
    let mut compiled = harness.compile(builder, Limits::rows(140))?;
    LAYOUTS.iter().copied().map(batch_of).try_for_each(|mut batch| {
        batch.adapters = harness.adapters(if adapted { batch.tokens.len() } else { 0 });
        let inputs = spaces.map(|rows| harness.floats(rows.count(&batch) * shape.columns, HUGE));
        harness.step(&mut compiled, &batch, &[&inputs[0], &inputs[1]])
    })
}
