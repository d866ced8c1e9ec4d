//! Mamba-2 and the short convolution, one row at a time. A slot starts with the convolution's
//! earlier rows, oldest first. In Mamba-2, each head's `S` follows.

use super::TensorData;
use super::step::{Evaluator, sigmoid, softplus};
use crate::{CausalConvolution, Mamba, Result, ShortConvolution, Tensor};

const STATE_DIM: usize = Mamba::STATE_DIM;

pub fn short_convolution(evaluator: &Evaluator, op: &ShortConvolution) -> Result<Vec<f64>> {
    let width = op.convolution.channels();
    walk(evaluator, &op.state, op.convolution.history_len(), |row, history| {
        let input = &evaluator.data(op.input)[3 * width * row..];
        let gated = Vec::from_iter((0..width).map(|at| input[at] * input[2 * width + at]));
        let convolved = convolve(&op.convolution, history, &gated)?;
        Ok(convolved.iter().zip(&input[width..]).map(|(x, c)| x * c).collect())
    })
}

pub fn scan(evaluator: &Evaluator, op: &Mamba) -> Result<Vec<f64>> {
    let (layer, heads) = (&op.layer, op.layer.heads);
    let [rates, biases, skips, norm_weight] =
        [&layer.decay_rate, &layer.time_step_bias, &layer.skip, &layer.norm.weight]
            .map(TensorData::copy_of);
    let (rates, biases, skips, norm_weight) = (rates?, biases?, skips?, norm_weight?);
    let silu = |x: f64| x * sigmoid(x);
    walk(evaluator, &layer.state, heads.slot_len(), |row, state| {
        let (history, matrices) = state.split_at_mut(layer.convolution.history_len());
        let input = &evaluator.data(op.ubc)[row * heads.channels()..][..heads.channels()];
        let ubc =
            Vec::from_iter(convolve(&layer.convolution, history, input)?.into_iter().map(silu));
        let mut gated = vec![];
        for (channel, state) in matrices.chunks_mut(STATE_DIM).take(heads.width()).enumerate() {
            let (head, u) = (channel / heads.dim, ubc[channel]);
            let b = &ubc[heads.width() + head / heads.group_size() * STATE_DIM..];
            let c = &b[heads.groups * STATE_DIM..];
            let step =
                softplus(evaluator.data(op.time_step)[row * heads.count + head] + biases[head]);
            let (decay, mut sum) = ((rates[head] * step).exp(), skips[head] * u);
            for (at, element) in state.iter_mut().enumerate() {
                *element = decay * *element + step * u * b[at];
                sum += *element * c[at];
            }
            gated.push(sum * silu(evaluator.data(op.gate)[row * heads.width() + channel]));
        }
        let normed = gated.chunks(heads.width() / heads.groups).flat_map(|group| {
            let mean_square = group.iter().map(|x| x * x).sum::<f64>() / group.len() as f64;
            group.iter().map(move |x| x / (mean_square + f64::from(layer.norm.epsilon)).sqrt())
        });
        Ok(normed.zip(&norm_weight).map(|(x, weight)| x * weight).collect())
    })
}

/// Calls `advance` with each row and its sequence's state, and joins the results.
fn walk(
    evaluator: &Evaluator,
    state: &Tensor,
    slot_len: usize,
    advance: impl Fn(usize, &mut [f64]) -> Result<Vec<f64>>,
) -> Result<Vec<f64>> {
    let storage = state.storage::<TensorData>()?;
    let (mut slots, mut output) = (storage.lock(), vec![]);
    let in_slot = |slot: u32| slot as usize * slot_len..(slot as usize + 1) * slot_len;
    for sequence in &evaluator.batch.sequences {
        let mut state = match sequence.position {
            0 => vec![0.0; slot_len],
            _ => slots[in_slot(sequence.slots.read)].to_vec(),
        };
        for row in sequence.rows.clone() {
            output.extend(advance(row, &mut state)?);
            if let Some(slot) = sequence.row_slots.after(row - sequence.rows.start) {
                slots[in_slot(slot)].copy_from_slice(&state);
            }
        }
        slots[in_slot(sequence.slots.write)].copy_from_slice(&state);
    }
    Ok(output)
}

/// The convolution at one row, which then joins the history.
fn convolve(convolution: &CausalConvolution, history: &mut [f64], row: &[f64]) -> Result<Vec<f64>> {
    let filters = TensorData::copy_of(&convolution.filters)?;
    let mut sums =
        convolution.bias.as_ref().map_or(Ok(vec![0.0; row.len()]), TensorData::copy_of)?;
    let rows = [history, row].concat();
    history.copy_from_slice(&rows[row.len()..]);
    for (tap, row) in rows.chunks(row.len()).enumerate() {
        for (channel, sum) in sums.iter_mut().enumerate() {
            *sum += row[channel] * filters[channel * convolution.taps + tap];
        }
    }
    Ok(sums)
}
