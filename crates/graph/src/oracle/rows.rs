//! LayerNorm, the ops that treat each column alone, and those that move rows between row spaces.

use super::TensorData;
use super::step::Evaluator;
use crate::{Affine, LayerNorm, Result, Rows, Tensor, Value};

pub fn layer_norm(evaluator: &Evaluator, input: Value, norm: &LayerNorm) -> Result<Vec<f64>> {
    let normed = evaluator.rows(input).flat_map(|row| {
        let mean = row.iter().sum::<f64>() / row.len() as f64;
        let variance = row.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / row.len() as f64;
        row.iter().map(move |x| (x - mean) / (variance + f64::from(norm.epsilon)).sqrt())
    });
    scale_and_shift(normed, norm.weight.as_ref(), norm.bias.as_ref())
}

pub fn affine(evaluator: &Evaluator, op: &Affine) -> Result<Vec<f64>> {
    let input = evaluator.data(op.input).iter().copied();
    let mut output = scale_and_shift(input, Some(&op.scale), op.bias.as_ref())?;
    let base = op.base.map_or(&[][..], |base| evaluator.data(base));
    output.iter_mut().zip(base).for_each(|(sum, base)| *sum += base);
    Ok(output)
}

fn scale_and_shift(
    elements: impl Iterator<Item = f64>,
    scale: Option<&Tensor>,
    bias: Option<&Tensor>,
) -> Result<Vec<f64>> {
    let scale = scale.map_or(Ok(vec![1.0]), TensorData::copy_of)?;
    let bias = bias.map_or(Ok(vec![0.0]), TensorData::copy_of)?;
    let result = |(at, x): (usize, f64)| x * scale[at % scale.len()] + bias[at % bias.len()];
    Ok(elements.enumerate().map(result).collect())
}

pub fn clamp(data: &[f64], [lower, upper]: &[Tensor; 2]) -> Result<Vec<f64>> {
    let (lower, upper) = (TensorData::copy_of(lower)?[0], TensorData::copy_of(upper)?[0]);
    Ok(data.iter().map(|&x| if x.is_nan() { x } else { x.max(lower).min(upper) }).collect())
}

pub fn permute(data: &[f64], order: &Tensor) -> Result<Vec<f64>> {
    let order = TensorData::copy_of(order)?;
    Ok(data.chunks(order.len()).flat_map(|row| permuted(row, &order)).collect())
}

pub fn permuted(row: &[f64], order: &[f64]) -> Vec<f64> {
    Vec::from_iter(order.iter().map(|&from| row[(from as usize).min(row.len() - 1)]))
}

pub fn gather(evaluator: &Evaluator, input: Value, output: Value) -> Vec<f64> {
    let (stride, output) = (evaluator.program[input].width, &evaluator.program[output]);
    let row = |token: usize| &evaluator.data(input)[token * stride..][..output.width];
    evaluator.batch.tokens_of(output.rows).flat_map(row).copied().collect()
}

pub fn scatter(evaluator: &Evaluator, base: Value, patches: Value, adds: bool) -> Vec<f64> {
    let [base_rows, patch_rows] = [base, patches].map(|it| Vec::from_iter(evaluator.rows(it)));
    let row = |token: usize| match evaluator.batch.own_row(token) {
        (Rows::Patches, row) if adds => {
            base_rows[token].iter().zip(patch_rows[row]).map(|(x, y)| x + y).collect()
        }
        (Rows::Patches, row) => patch_rows[row].to_vec(),
        (_, row) if evaluator.program[base].rows == Rows::Text => base_rows[row].to_vec(),
        _ => base_rows[token].to_vec(),
    };
    (0..evaluator.batch.tokens.len()).flat_map(row).collect()
}

pub fn pool(evaluator: &Evaluator, input: Value) -> Vec<f64> {
    let (rows, mut means) = (Vec::from_iter(evaluator.rows(input)), vec![]);
    for output in &evaluator.batch.outputs {
        let run = &rows[output.row..][..output.pooled];
        let mean = |column| run.iter().map(|row| row[column]).sum::<f64>() / run.len() as f64;
        means.extend((0..evaluator.program[input].width).map(mean));
    }
    means
}
