//! Convolutions, group norms and attention over pixels.

use quantmill_quant::{Format, Packed, Shape};

use super::harness::Harness;
use super::{CaseList, Rounding};
use crate::{
    Batch, Builder, ConvWindow, Filter, GroupNorm, ImageShape, Limits, NormActivation, PaddingMode,
    Result, Value,
};

const fn shape_of(height: usize, width: usize, channels: usize) -> ImageShape {
    ImageShape { height, width, channels }
}

pub fn cases(table: &mut CaseList) {
    let three = ConvWindow::same(3);
    let mirror = ConvWindow { padding_mode: PaddingMode::Reflect, ..three };
    let down = ConvWindow { stride: 2, padding: [0, 1], ..three };
    for (name, window, input, outputs) in [
        ("3x3", three, shape_of(35, 19, 80), 136),
        ("3x3-whole-tiles", three, shape_of(32, 16, 64), 128),
        ("3x3-from-colours", three, shape_of(17, 41, 3), 40),
        ("3x3-to-colours", three, shape_of(9, 33, 130), 3),
        ("3x3-one-pixel", three, shape_of(1, 1, 5), 7),
        ("3x3-narrow", three, shape_of(70, 1, 8), 16),
        ("3x3-many-pixels", three, shape_of(260, 257, 2), 2),
        ("3x3-reflected", mirror, shape_of(34, 9, 24), 24),
        ("3x3-unpadded", ConvWindow { padding: [0, 0], ..three }, shape_of(11, 12, 16), 9),
        ("1x1", ConvWindow::same(1), shape_of(37, 10, 200), 72),
        ("1x1-stride-2", ConvWindow { stride: 2, ..ConvWindow::same(1) }, shape_of(9, 20, 16), 16),
        ("2x2", ConvWindow { size: 2, padding: [0, 1], ..three }, shape_of(9, 9, 10), 12),
        (
            "5x5-reflected",
            ConvWindow { padding_mode: PaddingMode::Reflect, ..ConvWindow::same(5) },
            shape_of(3, 20, 12),
            20,
        ),
        ("7x7-stride-2", ConvWindow { stride: 2, ..ConvWindow::same(7) }, shape_of(21, 22, 6), 10),
        ("down", down, shape_of(70, 22, 72), 48),
        (
            "down-reflected",
            ConvWindow { padding_mode: PaddingMode::Reflect, ..down },
            shape_of(18, 35, 32),
            32,
        ),
        ("down-centred", ConvWindow { stride: 2, ..three }, shape_of(15, 16, 8), 8),
        ("upsampling", ConvWindow::UPSAMPLING, shape_of(33, 9, 72), 40),
    ] {
        table.both(&format!("image/convolution/{name}"), Rounding::Half, move |harness| {
            run(harness, input, InputDistribution::UNIT, |harness, builder, x| {
                builder.convolution(x, &filter(harness, window, [input.channels, outputs], 1.0)?)
            })
        });
    }
    for (group, mean) in [(1, 0.0), (3, 0.0), (4, 300.0), (6, 0.0), (12, -300.0)] {
        table.both(
            &format!("image/group-norm/{group}/mean-{mean}"),
            Rounding::Half,
            move |harness| {
                run(
                    harness,
                    shape_of(45, 31, 8 * group),
                    InputDistribution { mean, std_dev: 1.0 },
                    |harness, builder, x| norm(harness, builder, x, 8, group != 6),
                )
            },
        );
    }
    for (name, window, channels, std_dev) in [
        ("plain", three, [32, 32], 1.0),
        ("widening", mirror, [24, 48], 1.0),
        ("beyond-f16", three, [48, 24], 3e5),
    ] {
        table.both(&format!("image/residual-block/{name}"), Rounding::Half, move |harness| {
            run(harness, shape_of(34, 11, 4), InputDistribution::UNIT, |harness, builder, x| {
                let x = builder.convolution(
                    x,
                    &filter(harness, ConvWindow::UPSAMPLING, [4, channels[0]], std_dev)?,
                )?;
                let x = residual_block(harness, builder, x, window, channels[1], std_dev)?;
                norm(harness, builder, x, 8, true)
            })
        });
    }
    table.both("image/unfused", Rounding::Half, |harness| {
        run(harness, shape_of(7, 9, 6), InputDistribution::UNIT, unfused)
    });
    for input in
        [shape_of(1, 1, 8), shape_of(13, 11, 40), shape_of(9, 16, 512), shape_of(47, 45, 16)]
    {
        table.both(
            &format!("image/attention/{}x{}", input.pixels(), input.channels),
            Rounding::Half,
            move |harness| run(harness, input, InputDistribution::UNIT, attention),
        );
    }
}

#[derive(Clone, Copy)]
struct InputDistribution {
    mean: f32,
    std_dev: f32,
}

impl InputDistribution {
    const UNIT: Self = Self { mean: 0.0, std_dev: 1.0 };
}

/// Runs a chain on one image, then on two that differ in contrast.
fn run(
    harness: &mut Harness,
    image_shape: ImageShape,
    distribution: InputDistribution,
    chain: impl FnOnce(&mut Harness, &mut Builder, Value) -> Result<Value>,
) -> Result<()> {
    let mut builder = harness.builder();
    let input = builder.image_input(image_shape)?;
    let output = chain(harness, &mut builder, input)?;
    builder.output(output)?;
    let mut compiled = harness.compile(builder, Limits::images(3))?;
    for contrasts in [&[1.0][..], &[0.5, 1.25]] {
        let images = contrasts.iter().flat_map(|contrast| {
            harness.floats(image_shape.elements(), contrast * distribution.std_dev)
        });
        let input: Vec<_> = images.map(|x| x + distribution.mean).collect();
        harness.step(&mut compiled, &Batch::of_images(contrasts.len()), &[&input])?;
    }
    Ok(())
}

/// Its outputs are about `scale` times its inputs.
fn filter(
    harness: &mut Harness,
    window: ConvWindow,
    [inputs, outputs]: [usize; 2],
    scale: f32,
) -> Result<Filter> {
    let shape = Shape::matrix(outputs, window.size * window.size * inputs);
    let weights = harness.floats(shape.weights(), scale / (shape.columns as f32).sqrt());
    let weights = Packed::new("filter", Format::F32, shape, bytemuck::cast_slice(&weights))?;
    let bias = (window.size != 2).then(|| harness.floats(outputs, scale));
    Filter::load(harness.device, &weights, bias.as_deref(), window, harness.precision)
}

fn norm(
    harness: &mut Harness,
    builder: &mut Builder,
    x: Value,
    groups: usize,
    silu: bool,
) -> Result<Value> {
    let channels = builder.image_shape(x)?.channels;
    let (weight, bias) = (harness.norm(channels)?.weight, harness.tensor(channels, 0.5)?);
    let norm =
        GroupNorm { statistics: builder.statistics(x, groups)?, weight, bias, epsilon: 1e-6 };
    builder.activate(x, &NormActivation { norm: Some(norm), silu })
}

fn residual_block(
    harness: &mut Harness,
    builder: &mut Builder,
    x: Value,
    window: ConvWindow,
    channels: usize,
    scale: f32,
) -> Result<Value> {
    let (mut branch, inputs) = (x, builder.image_shape(x)?.channels);
    for inputs in [inputs, channels] {
        let activated = norm(harness, builder, branch, 8, true)?;
        branch =
            builder.convolution(activated, &filter(harness, window, [inputs, channels], scale)?)?;
    }
    if inputs == channels {
        return builder.add_images(x, branch);
    }
    let skip =
        builder.convolution(x, &filter(harness, ConvWindow::same(1), [inputs, channels], 1.0)?)?;
    builder.add_images(skip, branch)
}

/// Ops that no convolution absorbs, and SiLU without a norm.
fn unfused(harness: &mut Harness, builder: &mut Builder, x: Value) -> Result<Value> {
    let silu = NormActivation { norm: None, silu: true };
    let large = builder.upsample(x)?;
    let activated = builder.activate(large, &silu)?;
    let sum = builder.add_images(large, activated)?;
    let normed = norm(harness, builder, sum, 2, false)?;
    let larger = builder.upsample(normed)?;
    let activated = builder.activate(larger, &silu)?;
    builder.convolution(activated, &filter(harness, ConvWindow::same(3), [6, 5], 1.0)?)
}

fn attention(harness: &mut Harness, builder: &mut Builder, x: Value) -> Result<Value> {
    let channels = builder.image_shape(x)?.channels;
    let mut project =
        |x| builder.convolution(x, &filter(harness, ConvWindow::same(1), [channels; 2], 1.0)?);
    let operands = [project(x)?, project(x)?, project(x)?];
    let attended = builder.image_attention(operands, (channels as f32).sqrt().recip())?;
    builder.convolution(attended, &filter(harness, ConvWindow::same(1), [channels; 2], 1.0)?)
}
