//! Ops on images, one image and one pixel at a time.

use super::TensorData;
use super::step::{Evaluator, project, sigmoid, softmax};
use crate::{
    ConvWindow, Convolution, ImageOp, ImageShape, NormActivation, Projection, Result, Value,
};

pub fn evaluate(evaluator: &Evaluator, op: &ImageOp) -> Result<Vec<Vec<f64>>> {
    let shape = |value| evaluator.program.image_shape(value);
    let data = match *op {
        ImageOp::Convolution(ref op) => return convolve(evaluator, op),
        ImageOp::Statistics { input, output } => {
            statistics(evaluator, evaluator.data(input), shape(input), output)
        }
        ImageOp::Activate { input, ref activation, .. } => activate(evaluator, input, activation)?,
        ImageOp::Upsample { input, output } => {
            let repeat = ConvWindow { upsample: true, ..ConvWindow::same(1) };
            patches(evaluator.data(input), shape(input), repeat, shape(output))
        }
        ImageOp::Add { first, second, .. } => {
            evaluator.data(first).iter().zip(evaluator.data(second)).map(|(a, b)| a + b).collect()
        }
        ImageOp::Attention { queries, keys, values, scale, .. } => {
            let images =
                evaluator.rows(queries).zip(evaluator.rows(keys)).zip(evaluator.rows(values));
            let channels = shape(queries).channels;
            images.flat_map(|((q, k), v)| attend([q, k, v], channels, scale.into())).collect()
        }
    };
    Ok(vec![data])
}

fn convolve(evaluator: &Evaluator, op: &Convolution) -> Result<Vec<Vec<f64>>> {
    let (from, to) =
        (evaluator.program.image_shape(op.input), evaluator.program.image_shape(op.output));
    let input = activate(evaluator, op.input, &op.activation)?;
    let (filter, mut output) = (Projection::of(op.filter.weight.clone()), vec![]);
    for patch in patches(&input, from, op.filter.window, to).chunks(filter.shape().columns) {
        output.extend(project(patch, &filter, 0, None)?);
    }
    let bias = op.filter.bias.as_ref().map(TensorData::copy_of).transpose()?;
    for addends in
        [bias.as_deref(), op.residual.map(|value| evaluator.data(value))].into_iter().flatten()
    {
        output.iter_mut().zip(addends.iter().cycle()).for_each(|(sum, addend)| *sum += addend);
    }
    let gathered = op.statistics.map(|value| statistics(evaluator, &output, to, value));
    Ok([output].into_iter().chain(gathered).collect())
}

/// For each output pixel, what the window covers: `[size][size][channels]`.
fn patches(data: &[f64], from: ImageShape, window: ConvWindow, to: ImageShape) -> Vec<f64> {
    let (mut patches, size) = (vec![], window.size);
    for image in data.chunks(from.elements()) {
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

fn statistics(evaluator: &Evaluator, data: &[f64], shape: ImageShape, output: Value) -> Vec<f64> {
    let groups = evaluator.program[output].width / 2;
    let (mut moments, count) = (vec![], (shape.elements() / groups) as f64);
    for image in data.chunks(shape.elements()) {
        for group in 0..groups {
            let members =
                || image.chunks(shape.channels / groups).skip(group).step_by(groups).flatten();
            let mean = members().sum::<f64>() / count;
            moments.extend([mean, members().map(|x| (x - mean).powi(2)).sum::<f64>() / count]);
        }
    }
    moments
}

fn activate(evaluator: &Evaluator, input: Value, activation: &NormActivation) -> Result<Vec<f64>> {
    let (mut data, shape) = (evaluator.data(input).to_vec(), evaluator.program.image_shape(input));
    if let Some(norm) = &activation.norm {
        let (norm_weight, bias) =
            (TensorData::copy_of(&norm.weight)?, TensorData::copy_of(&norm.bias)?);
        for (image, moments) in
            data.chunks_mut(shape.elements()).zip(evaluator.rows(norm.statistics))
        {
            for (x, channel) in image.iter_mut().zip((0..shape.channels).cycle()) {
                let group = channel / (2 * shape.channels / moments.len());
                let deviation = (moments[2 * group + 1] + f64::from(norm.epsilon)).sqrt();
                *x = norm_weight[channel] * (*x - moments[2 * group]) / deviation + bias[channel];
            }
        }
    }
    if activation.silu {
        data.iter_mut().for_each(|x| *x *= sigmoid(*x));
    }
    Ok(data)
}

fn attend([queries, keys, values]: [&[f64]; 3], channels: usize, scale: f64) -> Vec<f64> {
    let mut output = vec![0.0; queries.len()];
    for (query, sums) in queries.chunks(channels).zip(output.chunks_mut(channels)) {
        let score = |key: &[f64]| scale * query.iter().zip(key).map(|(q, k)| q * k).sum::<f64>();
        let probabilities = softmax(&keys.chunks(channels).map(score).collect::<Vec<_>>());
        for (probability, value) in probabilities.iter().zip(values.chunks(channels)) {
            sums.iter_mut().zip(value).for_each(|(sum, value)| *sum += probability * value);
        }
    }
    output
}
