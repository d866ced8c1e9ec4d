//! Logit processing, sampling and top log-probabilities, by a full sort.

use super::step::{Evaluator, softmax};
use crate::{Batch, LogitEdits, NO_TOKEN, Sampling, TOP_LOG_PROBS_WIDTH, Value};

pub fn process_logits(logits: &[f64], batch: &Batch, edits: LogitEdits) -> Vec<f64> {
    let mut processed = logits.to_vec();
    for bias in batch.biases_of(edits) {
        let (logit, penalty) = (logits[bias.token as usize], f64::from(bias.penalty));
        let penalised = if logit > 0.0 { logit / penalty } else { logit * penalty };
        processed[bias.token as usize] = penalised + f64::from(bias.amount);
    }
    for (token, logit) in processed.iter_mut().enumerate() {
        if edits.mask.is_some_and(|at| batch.masks[at + token / 32] >> (token % 32) & 1 == 0) {
            *logit += f64::from(LogitEdits::FORBIDDEN);
        }
    }
    processed
}

/// The ids of the sampled and the likeliest tokens, and their log-probabilities.
pub fn top_log_probs(evaluator: &Evaluator, logits: Value, sampled: Value) -> Vec<Vec<f64>> {
    let (mut ids, mut log_probs) = (vec![], vec![]);
    let rows =
        evaluator.batch.outputs.iter().zip(evaluator.rows(logits)).zip(evaluator.data(sampled));
    for ((output, logits), &sampled) in rows {
        let end = ids.len() + TOP_LOG_PROBS_WIDTH;
        if output.top_log_probs && sampled != f64::from(NO_TOKEN) {
            let mut order: Vec<usize> = (0..logits.len()).collect();
            order.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
            order.insert(0, sampled as usize);
            let probabilities = softmax(logits);
            ids.extend(order.iter().map(|&id| id as f64));
            log_probs.extend(order.iter().map(|&id| probabilities[id].ln()));
        }
        ids.resize(end, f64::from(NO_TOKEN));
        log_probs.resize(end, 0.0);
    }
    vec![ids, log_probs]
}

pub fn sample_token(logits: &[f64], sampling: &Sampling) -> u32 {
    if logits.iter().any(|logit| !logit.is_finite()) {
        return NO_TOKEN;
    }
    let mut ranked: Vec<(u32, f64)> = (0..).zip(logits.iter().copied()).collect();
    ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
    let (best, max_score) = ranked[0];
    if sampling.temperature == 0.0 {
        return best;
    }
    for (_, score) in &mut ranked {
        *score = (*score - max_score) / f64::from(sampling.temperature);
    }
    let keep_down_to = |ranked: &mut Vec<(u32, f64)>, floor| ranked.retain(|kept| kept.1 >= floor);

    if let Some(&(_, floor)) = sampling.top_k.checked_sub(1).and_then(|k| ranked.get(k as usize)) {
        keep_down_to(&mut ranked, floor);
    }
    let total: f64 = ranked.iter().map(|(_, score)| score.exp()).sum();
    let mut missing = f64::from(sampling.top_p) * total;
    let last = ranked.iter().find(|(_, score)| {
        missing -= score.exp();
        missing <= 0.0
    });
    if let Some(&(_, floor)) = last {
        keep_down_to(&mut ranked, floor);
    }
    keep_down_to(&mut ranked, f64::from(sampling.min_p).ln());

    let noisy = ranked.iter().map(|&(id, score)| (id, score + f64::from(sampling.noise(id))));
    noisy.min_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0))).map_or(best, |(id, _)| id)
}
