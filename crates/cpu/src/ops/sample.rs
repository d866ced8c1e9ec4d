//! Sampling.
//!
//! Each filter of [`Sampling`] comes down to a floor under the logits. Floors are found a digit at
//! a time from histograms, so nothing is sorted, and a pass skips whole vectors below the floor.

use quantmill_graph::{NO_TOKEN, Sampling, Value};

use crate::isa::{Floats, Isa, LANES};
use crate::kernels::vector;
use crate::step::{Step, row_of};

pub fn sample<I: Isa>(step: &Step<I>, logits: Value, out: &mut [u32]) {
    let (isa, width, logits) = (step.isa, step.width(logits), step.read(logits));
    step.for_costly_rows(
        out,
        1,
        width,
        #[inline(always)]
        |row, out| {
            out[0] = pick(isa, row_of(logits, width, row), &step.batch.outputs[row].sampling)
        },
    );
}

#[inline(always)]
fn pick<I: Isa>(isa: I, logits: &[f32], sampling: &Sampling) -> u32 {
    let Some(highest) = vector::highest(isa, logits) else { return NO_TOKEN };
    let mut kept = Kept { isa, logits, floor: highest };
    if sampling.temperature == 0.0 {
        let mut first = NO_TOKEN;
        kept.for_each(|token, _| first = first.min(token));
        return first;
    }
    let score = |logit: f32| (logit - highest) / sampling.temperature;
    let logit_at = |score: f32| (highest + score * sampling.temperature).max(f32::MIN);
    kept.floor = logit_at(-Sampling::NOISE_RANGE);
    if sampling.top_k > 0 {
        // The best tokens of k parts are k tokens, so the worst of them is a first floor.
        let length = logits.len() / sampling.top_k as usize / LANES * LANES;
        if length > 0 {
            let mut floor = highest;
            for part in logits.chunks_exact(length).take(sampling.top_k as usize) {
                floor = floor.min(vector::highest(isa, part).unwrap_or(f32::MIN));
            }
            kept.floor = kept.floor.max(floor);
        }
        kept.cut(|_| 1.0, |_| sampling.top_k.into());
    }
    if sampling.top_p < 1.0 {
        kept.cut(|logit| score(logit).exp(), |total| f64::from(sampling.top_p) * total);
    }
    kept.floor = kept.floor.max(logit_at(sampling.min_p.ln()));

    let mut best = (f32::NEG_INFINITY, NO_TOKEN);
    kept.for_each(|token, logit| {
        // Noise costs two logarithms, and most tokens lose whatever theirs is.
        if score(logit) + Sampling::NOISE_RANGE > best.0 {
            let noisy = score(logit) + sampling.noise(token);
            if noisy > best.0 {
                best = (noisy, token);
            }
        }
    });
    best.1
}

/// The tokens whose logit is at least `floor`.
struct Kept<'a, I> {
    isa: I,
    logits: &'a [f32],
    floor: f32,
}

impl<I: Isa> Kept<'_, I> {
    /// Visits each token and its logit, in id order.
    fn for_each(&self, mut visit: impl FnMut(u32, f32)) {
        self.isa.enter(
            #[inline(always)]
            || {
                for (index, logits) in self.logits.chunks(LANES).enumerate() {
                    if let Some(vector) = logits.first_chunk()
                        && self.isa.load(vector).highest() < self.floor
                    {
                        continue;
                    }
                    for (token, &logit) in ((index * LANES) as u32..).zip(logits) {
                        if logit >= self.floor {
                            visit(token, logit);
                        }
                    }
                }
            },
        );
    }

    /// Keeps the fewest highest logits whose weights reach `wanted(total weight)`, and their ties.
    fn cut(&mut self, weight: impl Fn(f32) -> f32, wanted: impl Fn(f64) -> f64) {
        let (mut prefix, mut missing) = (0, None);
        for (shift, bits) in [(21, 11), (10, 11), (0, 10)] {
            let mut histogram = [0.0; 1 << 11];
            self.for_each(|_, logit| {
                let digits = rank(logit) >> shift;
                if digits >> bits == prefix {
                    histogram[(digits % (1 << bits)) as usize] += f64::from(weight(logit));
                }
            });
            let missing = missing.get_or_insert_with(|| wanted(histogram.iter().sum()));
            // If the weights never reach it, the lowest digit in use keeps everything.
            let (mut digit, mut passed) = (0, 0.0);
            for (next, &weight) in histogram.iter().enumerate().rev().filter(|bin| *bin.1 > 0.0) {
                *missing -= passed;
                (digit, passed) = (next as u32, weight);
                if weight >= *missing {
                    break;
                }
            }
            prefix = prefix << bits | digit;
            self.floor = self.floor.max(from_rank(prefix << shift));
        }
    }
}

/// An integer that orders as the logit does.
fn rank(logit: f32) -> u32 {
    let bits = logit.to_bits();
    if logit.is_sign_negative() { !bits } else { bits | 1 << 31 }
}

fn from_rank(rank: u32) -> f32 {
    f32::from_bits(if rank >> 31 == 0 { !rank } else { rank ^ 1 << 31 })
}
