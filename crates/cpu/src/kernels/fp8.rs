//! Panels of FP8 weights, which are widened as they are read. They go through the int16 kernel
//! where there is one, and otherwise through the f32 kernel.

use bytemuck::{Pod, Zeroable, cast_slice};
use half::f16;
use quantmill_quant::{FP8_BLOCK, Planes};

use super::floats::FloatElement;
use super::int16;
use crate::isa::{Floats, Int16Block, Isa, LANES, Lanes};

/// A code, which stands for [`Planes::minifloat`].
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
struct Minifloat(u8);

impl FloatElement for Minifloat {
    #[inline(always)]
    fn widen<I: Isa>(isa: I, values: &[Self; LANES]) -> I::Floats {
        let mut halves = [f16::ZERO; LANES];
        for lane in 0..LANES {
            halves[lane] = Planes::minifloat_as_half(values[lane].0);
        }
        isa.load_f16(&halves)
    }
}

/// One panel.
#[derive(Clone, Copy)]
pub struct Fp8Panel<'a> {
    /// One for each block, or one in all.
    scales: &'a [Lanes],
    columns: &'a [[Minifloat; LANES]],
}

impl<'a> Fp8Panel<'a> {
    pub fn new(bytes: &'a [u8], columns: usize) -> Self {
        let (scales, columns) = bytes.split_at(bytes.len() - columns * LANES);
        Self { scales: cast_slice(scales), columns: cast_slice(columns) }
    }

    /// Each run of [`FP8_BLOCK`] columns, with its scales.
    #[inline(always)]
    fn blocks(self) -> impl Iterator<Item = (&'a [[Minifloat; LANES]], &'a Lanes)> {
        self.columns.chunks(FP8_BLOCK).zip(self.scales.iter().cycle())
    }

    /// Calls `visit` with the first column of each block, and with its weights.
    pub fn decode<I: Isa>(self, isa: I, visit: &mut dyn FnMut(usize, &[Lanes])) {
        let mut buffer = [[0.0; LANES]; FP8_BLOCK];
        for (index, (columns, scales)) in self.blocks().enumerate() {
            isa.enter(
                #[inline(always)]
                || {
                    for (out, column) in buffer.iter_mut().zip(columns) {
                        *out = (Minifloat::widen(isa, column) * isa.load(scales)).to_array();
                    }
                },
            );
            visit(index * FP8_BLOCK, &buffer[..columns.len()]);
        }
    }

    /// As [`int16::row_scales`].
    pub fn int16_scales<I: Isa>(self, isa: I) -> Lanes {
        let mut largest = [f32::MIN_POSITIVE; LANES];
        for (columns, scales) in self.blocks() {
            let unscaled = int16::scales_of_columns(isa, columns);
            for lane in 0..LANES {
                largest[lane] = largest[lane].max(unscaled[lane] * scales[lane].abs());
            }
        }
        largest
    }

    /// As [`int16::multiply`], but each of `blocks` has only [`FP8_BLOCK`] activations.
    pub fn multiply<I: Isa>(
        self,
        isa: I,
        scales: &Lanes,
        blocks: &[Int16Block],
        sums: &mut [Lanes],
    ) {
        let runs = self.blocks().map(|(columns, scales)| (columns.as_chunks().0, scales));
        int16::multiply_runs(isa, runs, scales, blocks, sums);
    }
}
