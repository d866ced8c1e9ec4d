//! Attention, one row and one head at a time. A page holds its positions' rows in order.

use super::TensorData;
use super::step::{Evaluator, rms_norm, softcapped, softmax};
use crate::{Attention, KvCache, PAGE_TOKENS, Result};

pub fn attend(evaluator: &Evaluator, op: &Attention) -> Result<Vec<f64>> {
    let (layer, batch) = (&op.layer, evaluator.batch);
    let dim = layer.heads.dim;
    let (query_width, key_width) = (layer.heads.query * dim, layer.heads.key_value * dim);
    let (mut queries, mut keys) =
        (evaluator.data(op.queries).to_vec(), evaluator.data(op.keys).to_vec());
    let frequencies = TensorData::copy_of(&layer.rope.frequencies)?;
    let caches =
        (layer.cache.keys.storage::<TensorData>()?, layer.cache.values.storage::<TensorData>()?);
    let (mut cached_keys, mut cached_values) = (caches.0.lock(), caches.1.lock());

    let page_len = KvCache::page_len(layer.heads, layer.cache.keys.spec().element);
    let mut output = vec![];
    for sequence in &batch.sequences {
        let table = batch.table(sequence, op.group);
        let slot = |position: usize| {
            let page = table[position / PAGE_TOKENS] as usize;
            page * page_len + position % PAGE_TOKENS * key_width
        };
        for (row, position) in sequence.rows.clone().zip(sequence.position..) {
            let query = &mut queries[row * query_width..][..query_width];
            let key = &mut keys[row * key_width..][..key_width];
            for (heads, norm) in [(&mut *query, &layer.query_norm), (&mut *key, &layer.key_norm)] {
                let norm_if = |due: bool| norm.as_ref().filter(|_| due);
                let normed = rms_norm(heads, norm_if(!layer.norm_after_rope))?;
                heads.copy_from_slice(&normed);
                for head in heads.chunks_mut(dim) {
                    rotate(head, position, &frequencies, layer.rope.magnitude.into());
                }
                let normed = rms_norm(heads, norm_if(layer.norm_after_rope))?;
                heads.copy_from_slice(&normed);
            }
            let value = &evaluator.data(op.values)[row * key_width..][..key_width];
            cached_keys[slot(position)..][..key_width].copy_from_slice(key);
            cached_values[slot(position)..][..key_width].copy_from_slice(value);

            for (head, query) in query.chunks(dim).enumerate() {
                let visible = layer.first_visible(position)..=position;
                let starts: Vec<_> =
                    visible.map(|seen| slot(seen) + head / layer.heads.group() * dim).collect();
                let score = |&start: &usize| {
                    let dot: f64 =
                        query.iter().zip(&cached_keys[start..]).map(|(q, k)| q * k).sum();
                    let score = dot * f64::from(layer.scale);
                    layer.softcap.map_or(score, |softcap| softcapped(score, softcap))
                };
                let probabilities = softmax(&starts.iter().map(score).collect::<Vec<_>>());
                output.extend((0..dim).map(|i| -> f64 {
                    let terms = starts.iter().zip(&probabilities);
                    terms.map(|(start, probability)| probability * cached_values[start + i]).sum()
                }));
            }
        }
    }
    Ok(output)
}

fn rotate(head: &mut [f64], position: usize, frequencies: &[f64], magnitude: f64) {
    let (first, second) = head.split_at_mut(frequencies.len());
    for ((x, y), &frequency) in first.iter_mut().zip(second).zip(frequencies) {
        let (sin, cos) = f64::from(position as f32 * frequency as f32).sin_cos();
        (*x, *y) = (magnitude * (*x * cos - *y * sin), magnitude * (*y * cos + *x * sin));
    }
}
