//! Ops on images, one image and one pixel at a time.

use super::Cells;
use super::step::{Step, project, sigmoid, softmax};
use crate::{
    ConvWindow, Convolution, ImageOp, ImageShape, NormActivation, Projection, Result, Value,
};

pub fn evaluate(step: &Step, op: &ImageOp) -> Result<Vec<Vec<f64>>> {
    let grid = |value| step.program.image_shape(value);
    let cells = match *op {
        ImageOp::Convolution(ref op) => return convolve(step, op),
        ImageOp::Statistics { input, output } => {
            statistics(step, step.cells(input), grid(input), output)
        }
        ImageOp::Activate { input, ref activation, .. } => activate(step, input, activation)?,
        ImageOp::Upsample { input, output } => {
            let repeat = ConvWindow { upsample: true, ..ConvWindow::same(1) };
            patches(step.cells(input), grid(input), repeat, grid(output))
        }
        ImageOp::Add { first, second, .. } => {
            step.cells(first).iter().zip(step.cells(second)).map(|(a, b)| a + b).collect()
        }
        ImageOp::Attention { queries, keys, values, scale, .. } => {
            let images = step.rows(queries).zip(step.rows(keys)).zip(step.rows(values));
            let channels = grid(queries).channels;
            images.flat_map(|((q, k), v)| attend([q, k, v], channels, scale.into())).collect()
        }
    };
    Ok(vec![cells])
}

fn convolve(step: &Step, op: &Convolution) -> Result<Vec<Vec<f64>>> {
    let (from, to) = (step.program.image_shape(op.input), step.program.image_shape(op.output));
    let input = activate(step, op.input, &op.activation)?;
    let (filter, mut output) = (Projection::of(op.filter.weight.clone()), vec![]);
    for patch in patches(&input, from, op.filter.window, to).chunks(filter.shape().columns) {
        output.extend(project(patch, &filter, 0, None)?);
    }
    let bias = op.filter.bias.as_ref().map(Cells::copy_of).transpose()?;
    for addends in
        [bias.as_deref(), op.residual.map(|value| step.cells(value))].into_iter().flatten()
    {
        output.iter_mut().zip(addends.iter().cycle()).for_each(|(sum, addend)| *sum += addend);
    }
    let gathered = op.statistics.map(|value| statistics(step, &output, to, value));
    Ok([output].into_iter().chain(gathered).collect())
}

/// For each output pixel, what the window covers: `[size][size][channels]`.
fn patches(cells: &[f64], from: ImageShape, window: ConvWindow, to: ImageShape) -> Vec<f64> {
    let (mut patches, size) = (vec![], window.size);
    for image in cells.chunks(from.elements()) {
        for (pixel, tap) in
            (0..to.pixels()).flat_map(|pixel| (0..size * size).map(move |tap| (pixel, tap)))
        {
            let y = window.source(pixel / to.width, tap / size, from.height);
            match y.zip(window.source(pixel % to.width, tap % size, from.width)) {
                Some((y, x)) => {
                    patches.extend(&image[(y * from.width + x) * from.channels..][..from.channels])
                }
                None => patches.resize(patches.len() + from.channels, 0.0),
            }
        }
    }
    patches
}

fn statistics(step: &Step, cells: &[f64], grid: ImageShape, output: Value) -> Vec<f64> {
    let groups = step.program[output].width / 2;
    let (mut moments, count) = (vec![], (grid.elements() / groups) as f64);
    for image in cells.chunks(grid.elements()) {
        for group in 0..groups {
            let members =
                || image.chunks(grid.channels / groups).skip(group).step_by(groups).flatten();
            let mean = members().sum::<f64>() / count;
            moments.extend([mean, members().map(|x| (x - mean).powi(2)).sum::<f64>() / count]);
        }
    }
    moments
}

fn activate(step: &Step, input: Value, activation: &NormActivation) -> Result<Vec<f64>> {
    let (mut cells, grid) = (step.cells(input).to_vec(), step.program.image_shape(input));
    if let Some(norm) = &activation.norm {
        let (gain, bias) = (Cells::copy_of(&norm.weight)?, Cells::copy_of(&norm.bias)?);
        for (image, moments) in cells.chunks_mut(grid.elements()).zip(step.rows(norm.statistics)) {
            for (x, channel) in image.iter_mut().zip((0..grid.channels).cycle()) {
                let group = channel / (2 * grid.channels / moments.len());
                let deviation = (moments[2 * group + 1] + f64::from(norm.epsilon)).sqrt();
                *x = gain[channel] * (*x - moments[2 * group]) / deviation + bias[channel];
            }
        }
    }
    if activation.silu {
        cells.iter_mut().for_each(|x| *x *= sigmoid(*x));
    }
    Ok(cells)
}

fn attend([queries, keys, values]: [&[f64]; 3], channels: usize, scale: f64) -> Vec<f64> {
    let mut output = vec![0.0; queries.len()];
    for (query, sums) in queries.chunks(channels).zip(output.chunks_mut(channels)) {
        let score = |key: &[f64]| scale * query.iter().zip(key).map(|(q, k)| q * k).sum::<f64>();
        let shares = softmax(&keys.chunks(channels).map(score).collect::<Vec<_>>());
        for (share, value) in shares.iter().zip(values.chunks(channels)) {
            sums.iter_mut().zip(value).for_each(|(sum, value)| *sum += share * value);
        }
    }
    output
}
