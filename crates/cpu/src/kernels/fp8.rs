//! Panels of FP8 weights, which are widened as they are read: to int16 where there is an int16
//! kernel, and otherwise to f32.
//!
//! As int16, a code is a whole number of 1/32. Packing has scaled each row's codes so that the
//! largest with each scale is at least 240, so only weights below 1/960 of it are rounded at all.
//! Weights then have a fixed bound, and activations are scaled by the sum of their magnitudes, so
//! that no dot product overflows i32.

use bytemuck::{cast_slice, cast_slice_mut};
use quantmill_quant::FP8_BLOCK;

use super::int16;
use super::vector::Normed;
use crate::isa::{CodePairs, Floats, Int16Block, Isa, LANES, Lanes};
use crate::weight::unpack;

/// Widening keeps few loads in flight, so FP8 is prefetched from further ahead than other weights.
const PREFETCH_BYTES: usize = 2 * unpack::PREFETCH_BYTES;

/// What an int16 weight of 1 is as a [`quantmill_quant::Planes::minifloat`].
const UNIT: f32 = 1.0 / (32.0 * 256.0);

/// The most that the magnitudes of a block's activations may add up to. Weights are at most
/// 480 * 32, and this leaves room for the rounding.
const CODE_SUM: f32 = 139_000.0;

/// The largest magnitude of one activation.
const CODE_MAX: f32 = 32_000.0;

/// Four columns, which fill each lane.
type Quad = [u8; 4 * LANES];

/// Like [`int16::round`], in the order of [`Isa::fp8_as_int16`]: columns 0, 2, 1 and 3 of a quad.
#[inline(always)]
pub fn round<I: Isa>(isa: I, row: Normed, first: usize, count: usize, out: &mut Int16Block) {
    let codes = &mut cast_slice_mut::<_, [i16; LANES]>(&mut out.codes)[..count.div_ceil(LANES)];
    let (mut sum, mut max) = (isa.splat(0.0), isa.splat(0.0));
    for vector in 0..codes.len() {
        let x = row.load(isa, first + vector * LANES);
        let magnitude = x.max(isa.splat(0.0) - x);
        (sum, max) = (sum + magnitude, max.max(magnitude));
    }
    // The lower bound keeps the reciprocal finite. The comparison keeps a NaN in the sum.
    let (by_sum, by_max) = (sum.sum() / CODE_SUM + 1e-35, max.max_lane() / CODE_MAX);
    let scale = if by_max > by_sum { by_max } else { by_sum };
    for (vector, codes) in codes.iter_mut().enumerate() {
        let x = row.load(isa, first + vector * LANES);
        let words = int16::rounded(isa, x, isa.splat(scale.recip()));
        for lane in 0..LANES {
            codes[lane] = words[lane / 4 * 4 + [0, 2, 1, 3][lane % 4]] as i16;
        }
    }
    out.scale = scale;
}

/// One panel.
#[derive(Clone, Copy)]
pub struct Fp8Panel<'a> {
    /// One for each block, or one in all.
    scales: &'a [Lanes],
    quads: &'a [Quad],
    columns: usize,
    /// The columns that are widened at once. They share a scale, and a block of activations.
    run: usize,
}

impl<'a> Fp8Panel<'a> {
    pub fn new(bytes: &'a [u8], columns: usize, block: usize) -> Self {
        let (scales, quads) = bytes.split_at(bytes.len() - columns.div_ceil(4) * size_of::<Quad>());
        let run = if block < columns { block } else { FP8_BLOCK };
        Self { scales: cast_slice(scales), quads: quads.as_chunks().0, columns, run }
    }

    /// Each run, with its scales and its first column.
    #[inline(always)]
    fn runs(self) -> impl Iterator<Item = (&'a [Quad], &'a Lanes, usize)> {
        let last = self.scales.len() - 1;
        self.quads.chunks(self.run / 4).enumerate().map(
            #[inline(always)]
            move |(index, quads)| (quads, &self.scales[index.min(last)], index * self.run),
        )
    }

    /// Calls `visit` with the first column of each run, and with its weights.
    pub fn decode<I: Isa>(self, isa: I, visit: &mut dyn FnMut(usize, &[Lanes])) {
        let mut buffer = [[[0.0; LANES]; 4]; FP8_BLOCK / 4];
        for (quads, scales, first) in self.runs() {
            isa.enter(
                #[inline(always)]
                || {
                    for (columns, quad) in buffer.iter_mut().zip(quads) {
                        isa.prefetch(quad.as_ptr().wrapping_add(PREFETCH_BYTES));
                        for (column, halves) in columns.iter_mut().zip(&isa.fp8_as_halves(quad)) {
                            *column = (isa.load_f16(halves) * isa.load(scales)).to_array();
                        }
                    }
                },
            );
            visit(first, &buffer.as_flattened()[..self.run.min(self.columns - first)]);
        }
    }

    /// As [`int16::multiply`], for `blocks` that each have [`FP8_BLOCK`] activations from [`round`].
    pub fn multiply<I: Isa>(self, isa: I, blocks: &[Int16Block], sums: &mut [Lanes]) {
        match isa.permutes_bytes() {
            true => self.multiply_with::<I, true>(isa, blocks, sums),
            false => self.multiply_with::<I, false>(isa, blocks, sums),
        }
    }

    fn multiply_with<I: Isa, const PERMUTES: bool>(
        self,
        isa: I,
        blocks: &[Int16Block],
        sums: &mut [Lanes],
    ) {
        // With one token the count is a constant, which takes the choice of a tile out of each run.
        if let Ok(sums) = <&mut [Lanes; 1]>::try_from(&mut *sums) {
            return self.multiply_unbuffered::<I, PERMUTES>(isa, blocks, sums);
        }
        if sums.len() <= int16::MAX_UNBUFFERED_TOKENS {
            return self.multiply_unbuffered::<I, PERMUTES>(isa, blocks, sums);
        }
        let mut buffer = [[CodePairs([0; LANES]); 2]; FP8_BLOCK / 4];
        for (quads, scales, first) in self.runs() {
            let codes = &mut buffer[..quads.len()];
            let scales = enter::<I, PERMUTES, _>(
                isa,
                #[inline(always)]
                |isa| {
                    for (codes, quad) in codes.iter_mut().zip(quads) {
                        *codes = widen::<I, PERMUTES>(isa, quad);
                    }
                    (isa.load(scales) * isa.splat(UNIT)).to_array()
                },
            );
            int16::multiply_codes(
                isa,
                codes.as_flattened(),
                first % FP8_BLOCK / 2,
                &scales,
                blocks_at(blocks, first, sums.len()),
                sums,
            );
        }
    }

    fn multiply_unbuffered<I: Isa, const PERMUTES: bool>(
        self,
        isa: I,
        blocks: &[Int16Block],
        sums: &mut (impl AsMut<[Lanes]> + ?Sized),
    ) {
        enter::<I, PERMUTES, _>(
            isa,
            #[inline(always)]
            move |isa| {
                let sums = sums.as_mut();
                for (quads, scales, first) in self.runs() {
                    isa.accumulate_int16(
                        quads,
                        #[inline(always)]
                        |quad| widen::<I, PERMUTES>(isa, quad),
                        first % FP8_BLOCK / 2,
                        &(isa.load(scales) * isa.splat(UNIT)).to_array(),
                        blocks_at(blocks, first, sums.len()),
                        sums,
                    );
                }
            },
        );
    }
}

/// Each token's block that has this column.
#[inline(always)]
fn blocks_at(blocks: &[Int16Block], column: usize, tokens: usize) -> &[Int16Block] {
    &blocks[column / FP8_BLOCK * tokens..][..tokens]
}

#[inline(always)]
fn enter<I: Isa, const PERMUTES: bool, R>(isa: I, kernel: impl FnOnce(I) -> R) -> R {
    if !PERMUTES {
        return isa.enter(
            #[inline(always)]
            move || kernel(isa),
        );
    }
    isa.enter_permuting(
        #[inline(always)]
        move || {
            // The compiler then drops the same check from the kernel's loop.
            assert!(isa.permutes_bytes());
            kernel(isa)
        },
    )
}

#[inline(always)]
fn widen<I: Isa, const PERMUTES: bool>(isa: I, quad: &Quad) -> [CodePairs; 2] {
    isa.prefetch(quad.as_ptr().wrapping_add(PREFETCH_BYTES));
    let codes = isa.load_bytes(quad);
    if PERMUTES { isa.permute_fp8(codes) } else { isa.fp8_as_int16(codes) }
}
