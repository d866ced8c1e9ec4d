//! The int16 matmul kernel, for float weights in fast precision. On x86, one instruction multiplies
//! twice as many int16 pairs as floats.
//!
//! Both operands are scaled so that no block of [`INT16_BLOCK`] columns has a Euclidean norm above
//! [`CODE_NORM`]. By the Cauchy-Schwarz inequality, no dot product of two blocks then overflows i32.
//! Activations have a scale for each block, and weights one for each row. The rounding error is
//! 1.4e-4 of a block's RMS, about as for f16.
//!
//! Weights stay as they are in memory, and a block of a panel is rounded each time that it is used.
//! So one kernel serves decode and prefill, and gives a token the same bits in both.

use bytemuck::{cast, cast_slice, cast_slice_mut};
use half::{bf16, f16};
use quantmill_quant::Float;

use super::floats::FloatElement;
use super::vector::{Normed, ROUNDER};
use crate::isa::{CodePairs, Floats, INT16_BLOCK, Int16Block, Isa, LANES, Lanes};
use crate::weight::unpack::PREFETCH_BYTES;

/// Leaves room within int16 for the rounding of the norm.
const CODE_NORM: f32 = 32_000.0;

/// Up to this many tokens, rounded weights go straight from registers into the products.
pub const MAX_UNBUFFERED_TOKENS: usize = 6;

/// What a block's codes are multiplied by, given its sum of squares. It is not finite if that is
/// not, and its lower bound keeps the reciprocal finite.
#[inline(always)]
fn scale_of(squares: f32) -> f32 {
    (squares + 1e-34).sqrt() / CODE_NORM
}

/// Rounds `factor * x`. The integers are in the low halves of the words.
#[inline(always)]
pub fn rounded<I: Isa>(isa: I, x: I::Floats, factor: I::Floats) -> [u32; LANES] {
    cast(x.mul_add(factor, isa.splat(ROUNDER)).to_array())
}

/// Rounds the block of a row that has these columns, of which there may be fewer than a whole block.
#[inline(always)]
pub fn round<I: Isa>(isa: I, row: Normed, first: usize, count: usize, out: &mut Int16Block) {
    let codes = &mut cast_slice_mut::<_, [i16; LANES]>(&mut out.codes)[..count.div_ceil(LANES)];
    let mut squares = isa.splat(0.0);
    for vector in 0..codes.len() {
        let x = row.load(isa, first + vector * LANES);
        squares = x.mul_add(x, squares);
    }
    let scale = scale_of(squares.sum());
    for (vector, codes) in codes.iter_mut().enumerate() {
        let words = rounded(isa, row.load(isa, first + vector * LANES), isa.splat(scale.recip()));
        for lane in 0..LANES {
            codes[lane] = words[lane] as i16;
        }
    }
    out.scale = scale;
}

/// The scale of each row of a panel, which is that of the row's largest block.
pub fn row_scales<I: Isa>(isa: I, float: Float, panel: &[u8]) -> Lanes {
    match float {
        Float::F32 => scales_of_columns::<I, f32>(isa, cast_slice(panel)),
        Float::F16 => scales_of_columns::<I, f16>(isa, cast_slice(panel)),
        Float::BF16 => scales_of_columns::<I, bf16>(isa, cast_slice(panel)),
    }
}

fn scales_of_columns<I: Isa, E: FloatElement>(isa: I, columns: &[[E; LANES]]) -> Lanes {
    isa.enter(
        #[inline(always)]
        || {
            let mut largest = isa.splat(0.0);
            for block in columns.chunks(INT16_BLOCK) {
                let mut squares = isa.splat(0.0);
                for column in block {
                    let x = E::widen(isa, column);
                    squares = x.mul_add(x, squares);
                }
                // The product with 0 keeps a NaN, which `max` may drop.
                largest = squares.mul_add(isa.splat(0.0), largest.max(squares));
            }
            largest.to_array().map(scale_of)
        },
    )
}

/// `sums[t] += panel · token t`, for a panel with an even number of columns. `blocks` has the first
/// block of every token, then the second...
pub fn multiply<I: Isa>(
    isa: I,
    float: Float,
    panel: &[u8],
    scales: &Lanes,
    blocks: &[Int16Block],
    sums: &mut [Lanes],
) {
    match float {
        Float::F32 => multiply_pairs::<I, f32>(isa, cast_slice(panel), scales, blocks, sums),
        Float::F16 => multiply_pairs::<I, f16>(isa, cast_slice(panel), scales, blocks, sums),
        Float::BF16 => multiply_pairs::<I, bf16>(isa, cast_slice(panel), scales, blocks, sums),
    }
}

fn multiply_pairs<I: Isa, E: FloatElement>(
    isa: I,
    pairs: &[[[E; LANES]; 2]],
    scales: &Lanes,
    blocks: &[Int16Block],
    sums: &mut [Lanes],
) {
    let by_blocks = pairs.chunks(INT16_BLOCK / 2).zip(blocks.chunks(sums.len()));
    if sums.len() <= MAX_UNBUFFERED_TOKENS {
        return isa.enter(
            #[inline(always)]
            || {
                let factors = isa.splat(1.0) / isa.load(scales);
                for (pairs, blocks) in by_blocks {
                    isa.accumulate_int16(
                        pairs,
                        #[inline(always)]
                        |pair| [round_pair(isa, pair, factors)],
                        0,
                        scales,
                        blocks,
                        sums,
                    );
                }
            },
        );
    }
    let mut buffer = [CodePairs([0; LANES]); INT16_BLOCK / 2];
    for (pairs, blocks) in by_blocks {
        let codes = &mut buffer[..pairs.len()];
        isa.enter(
            #[inline(always)]
            || {
                let factors = isa.splat(1.0) / isa.load(scales);
                for (codes, pair) in codes.iter_mut().zip(pairs) {
                    *codes = round_pair(isa, pair, factors);
                }
            },
        );
        multiply_codes(isa, codes, 0, scales, blocks, sums);
    }
}

/// Multiplies by codes that start at pair `first` of a block. It is a function of its own so that all
/// types of float share its code.
pub fn multiply_codes<I: Isa>(
    isa: I,
    codes: &[CodePairs],
    first: usize,
    scales: &Lanes,
    blocks: &[Int16Block],
    sums: &mut [Lanes],
) {
    isa.enter(
        #[inline(always)]
        || {
            isa.accumulate_int16(
                codes,
                #[inline(always)]
                |codes| [*codes],
                first,
                scales,
                blocks,
                sums,
            );
        },
    );
}

#[inline(always)]
fn round_pair<I: Isa, E: FloatElement>(
    isa: I,
    pair: &[[E; LANES]; 2],
    factors: I::Floats,
) -> CodePairs {
    for line in 0..size_of_val(pair).div_ceil(64) {
        isa.prefetch(pair.as_ptr().cast::<u8>().wrapping_add(PREFETCH_BYTES + 64 * line));
    }
    let mut words = rounded(isa, E::widen(isa, &pair[0]), factors);
    let high = rounded(isa, E::widen(isa, &pair[1]), factors);
    for lane in 0..LANES {
        words[lane] = words[lane] & 0xffff | high[lane] << 16;
    }
    CodePairs(words)
}
