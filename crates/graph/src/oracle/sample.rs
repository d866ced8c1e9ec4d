//! Sampling by a full sort.

use crate::{NO_TOKEN, Sampling};

pub fn pick(logits: &[f64], sampling: &Sampling) -> u32 {
    if logits.iter().any(|logit| !logit.is_finite()) {
        return NO_TOKEN;
    }
    let mut ranked: Vec<(u32, f64)> = (0..).zip(logits.iter().copied()).collect();
    ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
    let (best, highest) = ranked[0];
    if sampling.temperature == 0.0 {
        return best;
    }
    for (_, score) in &mut ranked {
        *score = (*score - highest) / f64::from(sampling.temperature);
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
