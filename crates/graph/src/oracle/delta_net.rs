//! Gated DeltaNet, one row and one head at a time. A head's part of a slot is `S` as `[key][value]`,
//! then the convolution's earlier rows, oldest first.

use super::TensorData;
use super::step::{Evaluator, rms_norm, sigmoid, softplus};
use crate::{Activation, DeltaNet, Result};

const DIM: usize = DeltaNet::DIM;

pub fn mix(evaluator: &Evaluator, op: &DeltaNet) -> Result<Vec<f64>> {
    let (layer, heads) = (&op.layer, op.layer.heads);
    let filters = TensorData::copy_of(&layer.convolution)?;
    let (rates, biases) =
        (TensorData::copy_of(&layer.decay_rate)?, TensorData::copy_of(&layer.decay_bias)?);
    let state = layer.state.storage::<TensorData>()?;
    let mut slots = state.lock();
    let mut output = vec![0.0; evaluator.data(op.gate).len()];
    for sequence in &evaluator.batch.sequences {
        for head in 0..heads.value {
            let in_slot = |slot: u32| {
                let start = (slot as usize * heads.value + head) * DeltaNet::HEAD_STATE_LEN;
                start..start + DeltaNet::HEAD_STATE_LEN
            };
            let mut state = match sequence.position {
                0 => vec![0.0; DeltaNet::HEAD_STATE_LEN],
                _ => slots[in_slot(sequence.slots.read)].to_vec(),
            };
            let key_head = heads.key_head_of(head);
            let own_heads = [key_head, heads.key + key_head, 2 * heads.key + head];
            let channels =
                Vec::from_iter(own_heads.into_iter().flat_map(|it| it * DIM..(it + 1) * DIM));
            for row in sequence.rows.clone() {
                let (matrix, history) = state.split_at_mut(DIM * DIM);
                let inputs = &evaluator.data(op.qkv)[row * heads.channels()..];
                let qkv = convolve(history, inputs, &filters, &channels);
                let [beta, alpha] =
                    [op.beta, op.alpha].map(|it| evaluator.data(it)[row * heads.value + head]);
                let decay = (rates[head] * softplus(alpha + biases[head])).exp();
                let result = delta_rule(matrix, &qkv, decay, sigmoid(beta));

                let at = (row * heads.value + head) * DIM;
                let (gate, normed) =
                    (&evaluator.data(op.gate)[at..], rms_norm(&result, Some(&layer.norm))?);
                output[at..][..DIM].copy_from_slice(&Evaluator::gated(
                    Activation::Silu,
                    gate,
                    &normed,
                ));
                if let Some(slot) = sequence.row_slots.after(row - sequence.rows.start) {
                    slots[in_slot(slot)].copy_from_slice(&state);
                }
            }
            slots[in_slot(sequence.slots.write)].copy_from_slice(&state);
        }
    }
    Ok(output)
}

/// `silu(convolution(inputs))` for these channels of one row, which then joins the history.
fn convolve(history: &mut [f64], inputs: &[f64], filters: &[f64], channels: &[usize]) -> Vec<f64> {
    let rows = Vec::from_iter(history.iter().copied().chain(channels.iter().map(|&it| inputs[it])));
    history.copy_from_slice(&rows[channels.len()..]);
    let convolved = channels.iter().enumerate().map(|(index, channel)| {
        let taps = rows[index..].iter().step_by(channels.len());
        let sum: f64 = taps.zip(&filters[channel * DeltaNet::TAPS..]).map(|(x, w)| x * w).sum();
        sum * sigmoid(sum)
    });
    convolved.collect()
}

/// Updates `S` with one row, and returns `Sᵀq`.
fn delta_rule(matrix: &mut [f64], qkv: &[f64], decay: f64, beta: f64) -> Vec<f64> {
    let [query, key] = [&qkv[..DIM], &qkv[DIM..2 * DIM]].map(|head| {
        let length =
            (head.iter().map(|x| x * x).sum::<f64>() + f64::from(DeltaNet::L2_EPSILON)).sqrt();
        Vec::from_iter(head.iter().map(|x| x / length))
    });
    let column_result = |(column, value): (usize, &f64)| {
        let recalled: f64 = (0..DIM).map(|i| decay * matrix[i * DIM + column] * key[i]).sum();
        for i in 0..DIM {
            matrix[i * DIM + column] =
                decay * matrix[i * DIM + column] + key[i] * beta * (value - recalled);
        }
        (0..DIM).map(|i| matrix[i * DIM + column] * query[i]).sum::<f64>() / (DIM as f64).sqrt()
    };
    qkv[2 * DIM..].iter().enumerate().map(column_result).collect()
}
