//! Functions of vectors, and of rows of any length.

use std::ops::Range;

use quantmill_graph::Activation;

use crate::isa::{Floats, Isa, LANES, Lanes};

/// Adding this to a small float rounds it to a whole number, which then sits in the lowest bits.
pub const ROUNDER: f32 = (3 << 22) as f32;

/// The vector that starts at `row[at]`, with zeros past the end of the row.
#[inline(always)]
pub fn load<I: Isa>(isa: I, row: &[f32], at: usize) -> I::Floats {
    match row.get(at..).and_then(<[f32]>::first_chunk) {
        Some(whole) => isa.load(whole),
        None => isa.load(&padded(row, at)),
    }
}

#[cold]
fn padded(row: &[f32], at: usize) -> [f32; LANES] {
    std::array::from_fn(|lane| row.get(at + lane).copied().unwrap_or(0.0))
}

/// Writes as much of a vector as fits from `row[at]` on.
#[inline(always)]
pub fn store(vector: impl Floats, row: &mut [f32], at: usize) {
    let rest = &mut row[at..];
    match rest.first_chunk_mut() {
        Some(whole) => *whole = vector.to_array(),
        None => rest.copy_from_slice(&vector.to_array()[..rest.len()]),
    }
}

/// Where each vector of a row starts.
#[inline(always)]
pub fn vector_starts(len: usize) -> impl Iterator<Item = usize> {
    (0..len.div_ceil(LANES)).map(|vector| vector * LANES)
}

/// The highest value of a row, if all are finite.
#[inline(always)]
pub fn finite_max<I: Isa>(isa: I, row: &[f32]) -> Option<f32> {
    let (vectors, rest) = row.as_chunks();
    let (mut max, mut zeros) = (isa.splat(f32::MIN), isa.splat(0.0));
    for vector in vectors {
        max = max.max(isa.load(vector));
        // Zero times an infinity or a NaN is NaN.
        zeros = zeros + isa.load(vector) * isa.splat(0.0);
    }
    let finite = zeros.sum() == 0.0 && rest.iter().all(|value| value.is_finite());
    finite.then_some(rest.iter().copied().fold(max.max_lane(), f32::max))
}

/// `e^x` to within 3e-7, exactly 0 from -88 down, and never above `e^88`.
#[inline(always)]
pub fn exp<I: Isa>(isa: I, x: I::Floats) -> I::Floats {
    // ln 2 in two parts, the first so short that its product with the power is exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    const BIASED: f32 = ROUNDER + 127.0;
    let x = x.max(isa.splat(-88.0)).min(isa.splat(88.0));
    let biased = x.mul_add(isa.splat(std::f32::consts::LOG2_E), isa.splat(BIASED));
    let power = biased - isa.splat(BIASED);
    let rest = power.mul_add(isa.splat(-LN_2[1]), power.mul_add(isa.splat(-LN_2[0]), x));
    let mut series = isa.splat(1.0 / 720.0);
    for coefficient in [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = series.mul_add(rest, isa.splat(coefficient));
    }
    series * biased.low_bits_as_exponent()
}

/// `x * sigmoid(logit)`
#[inline(always)]
pub fn times_sigmoid<I: Isa>(isa: I, x: I::Floats, logit: I::Floats) -> I::Floats {
    x / (isa.splat(1.0) + exp(isa, isa.splat(0.0) - logit))
}

#[inline(always)]
pub fn softplus(x: f32) -> f32 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}

#[inline(always)]
pub fn silu<I: Isa>(isa: I, x: I::Floats) -> I::Floats {
    times_sigmoid(isa, x, x)
}

/// `activation(gate) * up`
#[inline(always)]
pub fn gated<I: Isa>(isa: I, activation: Activation, gate: I::Floats, up: I::Floats) -> I::Floats {
    let (gate, logit, up) = match activation {
        Activation::Silu => (gate, gate, up),
        Activation::Sigmoid => return times_sigmoid(isa, up, gate),
        Activation::ReluSquared => {
            let positive = gate.max(isa.splat(0.0));
            return positive * positive * up;
        }
        Activation::Gelu => {
            let [linear, cubic] = Activation::GELU;
            (gate, gate * (gate * gate).mul_add(isa.splat(cubic), isa.splat(linear)), up)
        }
        Activation::ErfGelu => {
            let square = (gate * gate).min(isa.splat(Activation::ERF_GELU_RANGE));
            let [lower @ .., highest] = Activation::ERF_GELU;
            let mut polynomial = isa.splat(highest);
            for &coefficient in lower.iter().rev() {
                polynomial = polynomial.mul_add(square, isa.splat(coefficient));
            }
            (gate, gate * polynomial, up)
        }
        Activation::ClampedSwiglu => {
            let limit = isa.splat(Activation::LIMIT);
            let (gate, up) = (gate.min(limit), up.min(limit).max(isa.splat(-Activation::LIMIT)));
            (gate, gate * isa.splat(Activation::ALPHA), up + isa.splat(1.0))
        }
    };
    times_sigmoid(isa, gate, logit) * up
}

/// `softcap * tanh(x / softcap)`, or NaN where `x` is not finite.
#[inline(always)]
pub fn softcapped<I: Isa>(isa: I, x: I::Floats, softcap: f32) -> I::Floats {
    let rest = isa.splat(2.0 * softcap) / (isa.splat(1.0) + exp(isa, x * isa.splat(2.0 / softcap)));
    x.mul_add(isa.splat(0.0), isa.splat(softcap) - rest)
}

/// One block of an online softmax. Replaces each score in `visible` with `exp(score - max)`, and
/// the others, which may hold anything, with 0. `max` is the larger of the finite `running_max` and
/// the highest visible score. Returns `max` and the sum of the exponentials.
#[inline(always)]
pub fn exp_scores<I: Isa>(
    isa: I,
    scores: &mut [Lanes],
    visible: Range<usize>,
    running_max: f32,
) -> [f32; 2] {
    let flat = scores.as_flattened_mut();
    let len = flat.len();
    flat[..visible.start.min(len)].fill(f32::NEG_INFINITY);
    flat[visible.end.min(len)..].fill(f32::NEG_INFINITY);
    let mut max = isa.splat(running_max);
    for scores in &*scores {
        max = max.max(isa.load(scores));
    }
    let (max, mut sum) = (max.max_lane(), isa.splat(0.0));
    for scores in scores {
        let probabilities = exp(isa, isa.load(scores) - isa.splat(max));
        (*scores, sum) = (probabilities.to_array(), sum + probabilities);
    }
    [max, sum.sum()]
}

#[inline(always)]
pub fn sum_of_squares<I: Isa>(isa: I, row: &[f32]) -> f32 {
    let mut squares = isa.splat(0.0);
    for at in vector_starts(row.len()) {
        let x = load(isa, row, at);
        squares = x.mul_add(x, squares);
    }
    squares.sum()
}

/// The variance takes a second pass, so that a large mean does not cancel its digits.
#[inline(always)]
pub fn mean_and_variance<I: Isa>(isa: I, row: &[f32]) -> [f32; 2] {
    let ((vectors, rest), count) = (row.as_chunks(), row.len() as f32);
    let (mut sums, mut squares) = (isa.splat(0.0), isa.splat(0.0));
    for vector in vectors {
        sums = sums + isa.load(vector);
    }
    let mean = (sums.sum() + rest.iter().sum::<f32>()) / count;
    for vector in vectors {
        let deviation = isa.load(vector) - isa.splat(mean);
        squares = deviation.mul_add(deviation, squares);
    }
    [mean, (squares.sum() + rest.iter().map(|x| (x - mean).powi(2)).sum::<f32>()) / count]
}

/// `1 / sqrt(mean(row²) + epsilon)`
#[inline(always)]
pub fn inverse_rms<I: Isa>(isa: I, row: &[f32], epsilon: f32) -> f32 {
    (sum_of_squares(isa, row) / row.len() as f32 + epsilon).sqrt().recip()
}

/// An RMS norm whose weight has been resolved to a slice.
#[derive(Clone, Copy)]
pub struct NormParams<'a> {
    pub weight: &'a [f32],
    pub epsilon: f32,
}

/// A row whose norm, if it has one, is applied as it is loaded.
#[derive(Clone, Copy)]
pub struct Normed<'a> {
    row: &'a [f32],
    /// The norm weight, and the reciprocal of the row's RMS.
    factors: Option<(&'a [f32], f32)>,
}

impl<'a> Normed<'a> {
    #[inline(always)]
    pub fn new<I: Isa>(isa: I, row: &'a [f32], norm: Option<NormParams<'a>>) -> Self {
        let Some(NormParams { weight, epsilon }) = norm else { return Self { row, factors: None } };
        Self { row, factors: Some((weight, inverse_rms(isa, row, epsilon))) }
    }

    #[inline(always)]
    pub fn load<I: Isa>(self, isa: I, at: usize) -> I::Floats {
        let x = load(isa, self.row, at);
        match self.factors {
            Some((weight, factor)) => x * isa.splat(factor) * load(isa, weight, at),
            None => x,
        }
    }

    #[inline(always)]
    pub fn write_to<I: Isa>(self, isa: I, out: &mut [f32]) {
        for at in vector_starts(out.len()) {
            store(self.load(isa, at), out, at);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::isa::Portable;

    #[test]
    fn exp_is_accurate_in_range_and_safe_outside() {
        let exp = |x| exp(Portable, Portable.splat(x)).to_array()[0];
        for x in (-8700..8800).map(|step| step as f32 / 100.0) {
            assert!((f64::from(exp(x)) / f64::from(x).exp() - 1.0).abs() < 3e-7, "at {x}");
        }
        assert_eq!([exp(0.0), exp(-88.0), exp(f32::NEG_INFINITY)], [1.0, 0.0, 0.0]);
        assert!(exp(f32::INFINITY).is_finite() && exp(f32::NAN).is_nan());
    }
}
