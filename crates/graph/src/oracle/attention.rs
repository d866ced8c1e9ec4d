//! Attention, one row and one head at a time. A page holds its positions' rows in order.

use super::TensorData;
use super::step::{Evaluator, rms_norm, sigmoid, softcapped, softmax};
use crate::{
    Attention, AttentionLayer, Batch, Heads, KvCache, Norm, PAGE_TOKENS, Result, Rope, Rows,
    Sequence, Value,
};

pub fn attend(evaluator: &Evaluator, op: &Attention) -> Result<Vec<f64>> {
    if let Some(keys_values) = op.keys_values {
        write_cache(evaluator, op, keys_values)?;
    }
    let (layer, batch, dim) = (&op.layer, evaluator.batch, op.layer.heads.dim);
    let (keys, values) =
        (layer.cache.keys.storage::<TensorData>()?, layer.cache.values.storage::<TensorData>()?);
    let (keys, values) = (keys.lock(), values.lock());
    let sinks = layer.sinks.as_ref().map(TensorData::copy_of).transpose()?;
    let sequences = match evaluator.program[op.queries].rows {
        Rows::Outputs => batch.output_sequences().collect(),
        _ => batch.sequences.clone(),
    };

    let (mut output, value_heads) = (vec![], layer.value_heads());
    let latent_queries = op.latent_queries.map_or(&[][..], |it| evaluator.data(it));
    let mut latent_queries = latent_queries.chunks(value_heads.dim);
    for ((sequence, row), queries) in rows_of(&sequences).zip(evaluator.rows(op.queries)) {
        let angles = angles(batch, layer, sequence, row)?;
        for (head, query_and_gate) in queries.chunks(layer.query_stride()).enumerate() {
            let (query, gate) = query_and_gate.split_at(dim);
            let query = norm_and_rotate(query, layer.query_norm.as_ref(), layer, &angles)?;
            let latent_query = latent_queries.next().unwrap_or_default();
            let growth = layer.query_growth.map_or(1.0, |it| it.factor(sequence.position_of(row)));
            let start = |seen| {
                [layer.heads, value_heads].map(|heads| {
                    cache_offset(batch, op, heads, sequence, seen)
                        + head / heads.group() * heads.dim
                })
            };
            let starts = Vec::from_iter(layer.visible(batch, sequence, row).map(start));
            let score = |&[key, value]: &[usize; 2]| {
                let pairs =
                    query.iter().zip(&keys[key..]).chain(latent_query.iter().zip(&values[value..]));
                let score =
                    pairs.map(|(q, k)| q * k).sum::<f64>() * f64::from(layer.scale * growth);
                layer.softcap.map_or(score, |softcap| softcapped(score, softcap))
            };
            let sink = sinks.as_ref().map(|sinks| sinks[head]);
            let probabilities = softmax(&Vec::from_iter(starts.iter().map(score).chain(sink)));
            output.extend((0..value_heads.dim).map(|i| {
                let terms = starts.iter().zip(&probabilities);
                let sum: f64 =
                    terms.map(|([_, start], probability)| probability * values[start + i]).sum();
                sum * gate.get(i).map_or(1.0, |&gate| sigmoid(gate))
            }));
        }
    }
    Ok(output)
}

fn write_cache(evaluator: &Evaluator, op: &Attention, [keys, values]: [Value; 2]) -> Result<()> {
    let (layer, batch, dim) = (&op.layer, evaluator.batch, op.layer.heads.dim);
    let rows = evaluator.rows(keys).zip(evaluator.rows(values));
    for ((sequence, row), (keys, values)) in rows_of(&batch.sequences).zip(rows) {
        let (position, angles) = (sequence.position_of(row), angles(batch, layer, sequence, row)?);
        let values = rms_norm(values, layer.latent.as_ref().map(|latent| &latent.norm))?;
        let values = values.chunks(layer.value_heads().dim);
        for (head, (key, value)) in keys.chunks(dim).zip(values).enumerate() {
            let key = norm_and_rotate(key, layer.key_norm.as_ref(), layer, &angles)?;
            let mean_square = value.iter().map(|x| x * x).sum::<f64>() / dim as f64;
            let divisor =
                layer.value_norm.map_or(1.0, |epsilon| (mean_square + f64::from(epsilon)).sqrt());
            let value = Vec::from_iter(value.iter().map(|x| x / divisor));
            for (cache, elements) in [(&layer.cache.keys, key), (&layer.cache.values, value)] {
                let heads = Heads { dim: elements.len(), ..layer.heads };
                let start = cache_offset(batch, op, heads, sequence, position) + head * heads.dim;
                cache.storage::<TensorData>()?.lock()[start..][..heads.dim]
                    .copy_from_slice(&elements);
            }
        }
    }
    Ok(())
}

/// Each row, with its sequence.
fn rows_of(sequences: &[Sequence]) -> impl Iterator<Item = (&Sequence, usize)> {
    sequences.iter().flat_map(|sequence| sequence.rows.clone().map(move |row| (sequence, row)))
}

/// The angle by which RoPE rotates each pair of one row's heads.
fn angles(
    batch: &Batch,
    layer: &AttentionLayer,
    sequence: &Sequence,
    row: usize,
) -> Result<Vec<f64>> {
    let axes = layer.rope.axes.as_ref().map(TensorData::copy_of).transpose()?;
    let position = |pair: usize| match &axes {
        Some(axes) => batch.coordinates_of(row)[Rope::axis(axes[pair] as f32)] as f32,
        None => sequence.position_of(row) as f32,
    };
    let frequencies = TensorData::copy_of(&layer.rope.frequencies)?.into_iter().enumerate();
    Ok(frequencies.map(|(pair, frequency)| f64::from(position(pair) * frequency as f32)).collect())
}

/// Where the heads of one position start in the keys, or in the values.
fn cache_offset(
    batch: &Batch,
    op: &Attention,
    heads: Heads,
    sequence: &Sequence,
    position: usize,
) -> usize {
    let page = batch.table(sequence, op.group)[position / PAGE_TOKENS] as usize;
    page * KvCache::page_len(heads, op.layer.cache.element())
        + position % PAGE_TOKENS * heads.key_value * heads.dim
}

fn norm_and_rotate(
    head: &[f64],
    norm: Option<&Norm>,
    layer: &AttentionLayer,
    angles: &[f64],
) -> Result<Vec<f64>> {
    let mut head = rms_norm(head, norm.filter(|_| !layer.norm_after_rope))?;
    rotate(&mut head, angles, layer.rope.magnitude.into());
    rms_norm(&head, norm.filter(|_| layer.norm_after_rope))
}

fn rotate(head: &mut [f64], angles: &[f64], magnitude: f64) {
    let (first, second) = head.split_at_mut(angles.len());
    for ((x, y), angle) in first.iter_mut().zip(second).zip(angles) {
        let (sin, cos) = angle.sin_cos();
        (*x, *y) = (magnitude * (*x * cos - *y * sin), magnitude * (*y * cos + *x * sin));
    }
}
