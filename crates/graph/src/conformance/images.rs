//! Convolutions, group norms and attention over pixels.

use quantmill_quant::{Format, Packed, Shape};

use super::trial::Trial;
use super::{Rounding, Table};
use crate::{
    Batch, Builder, ConvWindow, Filter, GroupNorm, ImageShape, Limits, NormActivation, PaddingMode,
    Result, Value,
};

const fn grid(height: usize, width: usize, channels: usize) -> ImageShape {
    ImageShape { height, width, channels }
}

pub fn cases(table: &mut Table) {
    let three = ConvWindow::same(3);
    let mirror = ConvWindow { padding_mode: PaddingMode::Reflect, ..three };
    let down = ConvWindow { stride: 2, padding: [0, 1], ..three };
    for (name, window, input, outputs) in [
        ("3x3", three, grid(35, 19, 80), 136),
        ("3x3-whole-tiles", three, grid(32, 16, 64), 128),
        ("3x3-from-colours", three, grid(17, 41, 3), 40),
        ("3x3-to-colours", three, grid(9, 33, 130), 3),
        ("3x3-one-pixel", three, grid(1, 1, 5), 7),
        ("3x3-narrow", three, grid(70, 1, 8), 16),
        ("3x3-many-pixels", three, grid(260, 257, 2), 2),
        ("3x3-reflected", mirror, grid(34, 9, 24), 24),
        ("3x3-unpadded", ConvWindow { padding: [0, 0], ..three }, grid(11, 12, 16), 9),
        ("1x1", ConvWindow::same(1), grid(37, 10, 200), 72),
        ("1x1-stride-2", ConvWindow { stride: 2, ..ConvWindow::same(1) }, grid(9, 20, 16), 16),
        ("2x2", ConvWindow { size: 2, padding: [0, 1], ..three }, grid(9, 9, 10), 12),
        (
            "5x5-reflected",
            ConvWindow { padding_mode: PaddingMode::Reflect, ..ConvWindow::same(5) },
            grid(3, 20, 12),
            20,
        ),
        ("7x7-stride-2", ConvWindow { stride: 2, ..ConvWindow::same(7) }, grid(21, 22, 6), 10),
        ("down", down, grid(70, 22, 72), 48),
        (
            "down-reflected",
            ConvWindow { padding_mode: PaddingMode::Reflect, ..down },
            grid(18, 35, 32),
            32,
        ),
        ("down-centred", ConvWindow { stride: 2, ..three }, grid(15, 16, 8), 8),
        ("upsampling", ConvWindow::UPSAMPLING, grid(33, 9, 72), 40),
    ] {
        table.both(&format!("image/convolution/{name}"), Rounding::Half, move |trial| {
            run(trial, input, Signal::UNIT, |trial, builder, x| {
                builder.convolution(x, &filter(trial, window, [input.channels, outputs], 1.0)?)
            })
        });
    }
    for (group, mean) in [(1, 0.0), (3, 0.0), (4, 300.0), (6, 0.0), (12, -300.0)] {
        table.both(
            &format!("image/group-norm/{group}/mean-{mean}"),
            Rounding::Half,
            move |trial| {
                run(
                    trial,
                    grid(45, 31, 8 * group),
                    Signal { mean, spread: 1.0 },
                    |trial, builder, x| norm(trial, builder, x, 8, group != 6),
                )
            },
        );
    }
    for (name, window, channels, spread) in [
        ("plain", three, [32, 32], 1.0),
        ("widening", mirror, [24, 48], 1.0),
        ("beyond-f16", three, [48, 24], 3e5),
    ] {
        table.both(&format!("image/residual-block/{name}"), Rounding::Half, move |trial| {
            run(trial, grid(34, 11, 4), Signal::UNIT, |trial, builder, x| {
                let x = builder.convolution(
                    x,
                    &filter(trial, ConvWindow::UPSAMPLING, [4, channels[0]], spread)?,
                )?;
                let x = residual_block(trial, builder, x, window, channels[1], spread)?;
                norm(trial, builder, x, 8, true)
            })
        });
    }
    table.both("image/unfused", Rounding::Half, |trial| {
        run(trial, grid(7, 9, 6), Signal::UNIT, unfused)
    });
    for input in [grid(1, 1, 8), grid(13, 11, 40), grid(9, 16, 512), grid(47, 45, 16)] {
        table.both(
            &format!("image/attention/{}x{}", input.pixels(), input.channels),
            Rounding::Half,
            move |trial| run(trial, input, Signal::UNIT, attention),
        );
    }
}

#[derive(Clone, Copy)]
struct Signal {
    mean: f32,
    spread: f32,
}

impl Signal {
    const UNIT: Self = Self { mean: 0.0, spread: 1.0 };
}

/// Runs a chain on one image, then on two that differ in contrast.
fn run(
    trial: &mut Trial,
    grid: ImageShape,
    signal: Signal,
    chain: impl FnOnce(&mut Trial, &mut Builder, Value) -> Result<Value>,
) -> Result<()> {
    let mut builder = trial.builder();
    let input = builder.image_input(grid)?;
    let output = chain(trial, &mut builder, input)?;
    builder.output(output)?;
    let mut compiled = trial.compile(builder, Limits::images(3))?;
    for contrasts in [&[1.0][..], &[0.5, 1.25]] {
        let images = contrasts
            .iter()
            .flat_map(|contrast| trial.floats(grid.elements(), contrast * signal.spread));
        let input: Vec<_> = images.map(|x| x + signal.mean).collect();
        trial.step(&mut compiled, &Batch::of_images(contrasts.len()), &[&input])?;
    }
    Ok(())
}

/// Its outputs are about `gain` times its inputs.
fn filter(
    trial: &mut Trial,
    window: ConvWindow,
    [inputs, outputs]: [usize; 2],
    gain: f32,
) -> Result<Filter> {
    let shape = Shape::matrix(outputs, window.size * window.size * inputs);
    let weights = trial.floats(shape.weights(), gain / (shape.columns as f32).sqrt());
    let weights = Packed::new("filter", Format::F32, shape, bytemuck::cast_slice(&weights))?;
    let bias = (window.size != 2).then(|| trial.floats(outputs, gain));
    Filter::load(trial.device, &weights, bias.as_deref(), window, trial.precision)
}

fn norm(
    trial: &mut Trial,
    builder: &mut Builder,
    x: Value,
    groups: usize,
    silu: bool,
) -> Result<Value> {
    let channels = builder.image_shape(x)?.channels;
    let (gain, bias) = (trial.norm(channels)?.weight, trial.tensor(channels, 0.5)?);
    let norm =
        GroupNorm { statistics: builder.statistics(x, groups)?, weight: gain, bias, epsilon: 1e-6 };
    builder.activate(x, &NormActivation { norm: Some(norm), silu })
}

fn residual_block(
    trial: &mut Trial,
    builder: &mut Builder,
    x: Value,
    window: ConvWindow,
    channels: usize,
    gain: f32,
) -> Result<Value> {
    let (mut branch, inputs) = (x, builder.image_shape(x)?.channels);
    for inputs in [inputs, channels] {
        let activated = norm(trial, builder, branch, 8, true)?;
        branch =
            builder.convolution(activated, &filter(trial, window, [inputs, channels], gain)?)?;
    }
    if inputs == channels {
        return builder.add_images(x, branch);
    }
    let skip =
        builder.convolution(x, &filter(trial, ConvWindow::same(1), [inputs, channels], 1.0)?)?;
    builder.add_images(skip, branch)
}

/// Ops that no convolution absorbs, and SiLU without a norm.
fn unfused(trial: &mut Trial, builder: &mut Builder, x: Value) -> Result<Value> {
    let silu = NormActivation { norm: None, silu: true };
    let large = builder.upsample(x)?;
    let activated = builder.activate(large, &silu)?;
    let sum = builder.add_images(large, activated)?;
    let normed = norm(trial, builder, sum, 2, false)?;
    let larger = builder.upsample(normed)?;
    let activated = builder.activate(larger, &silu)?;
    builder.convolution(activated, &filter(trial, ConvWindow::same(3), [6, 5], 1.0)?)
}

fn attention(trial: &mut Trial, builder: &mut Builder, x: Value) -> Result<Value> {
    let channels = builder.image_shape(x)?.channels;
    let mut project =
        |x| builder.convolution(x, &filter(trial, ConvWindow::same(1), [channels; 2], 1.0)?);
    let operands = [project(x)?, project(x)?, project(x)?];
    let mixed = builder.image_attention(operands, (channels as f32).sqrt().recip())?;
    builder.convolution(mixed, &filter(trial, ConvWindow::same(1), [channels; 2], 1.0)?)
}
