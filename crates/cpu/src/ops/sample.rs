//! Sampling.
//!
//! Each filter of [`Sampling`] comes down to a threshold on the logits. Top-k and top-p find theirs
//! by radix select, so nothing is sorted, and each pass skips whole vectors that are below the
//! threshold.

use quantmill_graph::{NO_TOKEN, Sampling, Value};

use crate::isa::{Floats, Isa, LANES};
use crate::kernels::vector;
use crate::step::{Step, row_of};

pub fn sample<I: Isa>(step: &Step<I>, logits: Value, out: &mut [u32]) {
    let (isa, width, logits) = (step.isa, step.width(logits), step.read(logits));
    step.for_rows_with_cost(
        out,
        1,
        width,
        #[inline(always)]
        |row, out| {
            out[0] = sample_row(isa, row_of(logits, width, row), &step.batch.outputs[row].sampling)
        },
    );
}

#[inline(always)]
fn sample_row<I: Isa>(isa: I, logits: &[f32], sampling: &Sampling) -> u32 {
    let Some(max) = vector::finite_max(isa, logits) else { return NO_TOKEN };
    let mut candidates = Candidates { isa, logits, threshold: max };
    if sampling.temperature == 0.0 {
        let mut first = NO_TOKEN;
        candidates.for_each(|token, _| first = first.min(token));
        return first;
    }
    let score = |logit: f32| (logit - max) / sampling.temperature;
    let logit_at = |score: f32| (max + score * sampling.temperature).max(f32::MIN);
    candidates.threshold = logit_at(-Sampling::NOISE_RANGE);
    if sampling.top_k > 0 {
        // Split the row into k parts. Their maxima are k distinct tokens, so the smallest is a
        // lower bound on the top-k threshold.
        let length = logits.len() / sampling.top_k as usize / LANES * LANES;
        if length > 0 {
            let mut threshold = max;
            for part in logits.chunks_exact(length).take(sampling.top_k as usize) {
                threshold = threshold.min(vector::finite_max(isa, part).unwrap_or(f32::MIN));
            }
            candidates.threshold = candidates.threshold.max(threshold);
        }
        candidates.radix_select(|_| 1.0, |_| sampling.top_k.into());
    }
    if sampling.top_p < 1.0 {
        candidates
            .radix_select(|logit| score(logit).exp(), |total| f64::from(sampling.top_p) * total);
    }
    candidates.threshold = candidates.threshold.max(logit_at(sampling.min_p.ln()));

    let mut best = (f32::NEG_INFINITY, NO_TOKEN);
    candidates.for_each(|token, logit| {
        // Noise costs two logarithms, so skip tokens that cannot win with any noise.
        if score(logit) + Sampling::NOISE_RANGE > best.0 {
            let noisy = score(logit) + sampling.noise(token);
            if noisy > best.0 {
                best = (noisy, token);
            }
        }
    });
    best.1
}

/// The tokens whose logit is at least `threshold`.
struct Candidates<'a, I> {
    isa: I,
    logits: &'a [f32],
    threshold: f32,
}

impl<I: Isa> Candidates<'_, I> {
    /// Visits each token and its logit, in id order.
    fn for_each(&self, mut visit: impl FnMut(u32, f32)) {
        self.isa.enter(
            #[inline(always)]
            || {
                for (index, logits) in self.logits.chunks(LANES).enumerate() {
                    if let Some(vector) = logits.first_chunk()
                        && self.isa.load(vector).max_lane() < self.threshold
                    {
                        continue;
                    }
                    for (token, &logit) in ((index * LANES) as u32..).zip(logits) {
                        if logit >= self.threshold {
                            visit(token, logit);
                        }
                    }
                }
            },
        );
    }

    /// Raises the threshold, to keep the fewest highest logits whose weights add up to
    /// `wanted(total weight)`, and their ties.
    fn radix_select(&mut self, weight: impl Fn(f32) -> f32, wanted: impl Fn(f64) -> f64) {
        let (mut prefix, mut missing) = (0, None);
        for (shift, bits) in [(21, 11), (10, 11), (0, 10)] {
            let mut histogram = [0.0; 1 << 11];
            self.for_each(|_, logit| {
                let digits = sort_key(logit) >> shift;
                if digits >> bits == prefix {
                    histogram[(digits % (1 << bits)) as usize] += f64::from(weight(logit));
                }
            });
            let missing = missing.get_or_insert_with(|| wanted(histogram.iter().sum()));
            // If the weights never reach the target, the lowest occupied bin is chosen, which keeps
            // everything.
            let (mut digit, mut passed) = (0, 0.0);
            for (next, &weight) in histogram.iter().enumerate().rev().filter(|bin| *bin.1 > 0.0) {
                *missing -= passed;
                (digit, passed) = (next as u32, weight);
                if weight >= *missing {
                    break;
                }
            }
            prefix = prefix << bits | digit;
            self.threshold = self.threshold.max(from_sort_key(prefix << shift));
        }
    }
}

/// An integer that orders as the logit does.
fn sort_key(logit: f32) -> u32 {
    let bits = logit.to_bits();
    if logit.is_sign_negative() { !bits } else { bits | 1 << 31 }
}

fn from_sort_key(sort_key: u32) -> f32 {
    f32::from_bits(if sort_key >> 31 == 0 { !sort_key } else { sort_key ^ 1 << 31 })
}
