//! The int8 matmul kernel: quantised weights times activations that are rounded to int8.
//!
//! It is weight-stationary: a tile is unpacked into registers once, then multiplied by every
//! token's block. So one kernel serves decode and prefill, and gives a token the same bits in both.

use super::vector::ROUNDER;
use crate::isa::{ActivationBlock, Floats, Isa, Lanes, WeightTile};
use crate::weight::{QuantLayout, unpack};

/// Quantises a block of activations to int8. A non-finite activation makes the block's sums NaN,
/// which then propagates to every result.
#[inline(always)]
pub fn round<I: Isa>(isa: I, [low, high]: [I::Floats; 2]) -> ActivationBlock {
    // The lower bound keeps the reciprocal finite.
    let abs_max = low.max(high).max(isa.splat(0.0) - low.min(high)).max_lane().max(1e-35);
    let (factor, rounder) = (isa.splat(127.0 / abs_max), isa.splat(ROUNDER));
    let low = low.mul_add(factor, rounder) - rounder;
    let high = high.mul_add(factor, rounder) - rounder;
    let (scale, sums) = (abs_max * (1.0 / 127.0), [low.sum(), high.sum()]);
    ActivationBlock {
        codes: bytemuck::cast([low.to_i8(), high.to_i8()]),
        scale,
        sum: scale * (sums[0] + sums[1]),
        half_sums: [scale * sums[0], scale * sums[1]],
    }
}

/// `sums[t] += panel · token t`. `blocks` has the first block of every token, then the second...
pub fn multiply<I: Isa>(
    isa: I,
    quant: QuantLayout,
    panel: &[u8],
    blocks: &[ActivationBlock],
    sums: &mut [Lanes],
) {
    // With one token the count is a constant, so the compiler merges the multiplication into the
    // unpacking.
    match <&mut [Lanes; 1]>::try_from(&mut *sums) {
        Ok(sums) => {
            unpack::tiles(isa, quant, panel, MultiplySink { isa, current: &[], blocks, sums })
        }
        Err(_) => {
            unpack::tiles(isa, quant, panel, MultiplySink { isa, current: &[], blocks, sums })
        }
    }
}

struct MultiplySink<'a, I, Sums: ?Sized> {
    isa: I,
    current: &'a [ActivationBlock],
    /// The blocks that follow `current`.
    blocks: &'a [ActivationBlock],
    sums: &'a mut Sums,
}

impl<I: Isa, Sums: AsMut<[Lanes]> + ?Sized> unpack::TileSink<I> for MultiplySink<'_, I, Sums> {
    #[inline(always)]
    fn advance(&mut self) {
        (self.current, self.blocks) = self.blocks.split_at(self.sums.as_mut().len());
    }

    #[inline(always)]
    fn take<const BITS: u32, const GROUPS: usize>(
        &mut self,
        mut tile: WeightTile<I, GROUPS>,
        zero: f32,
    ) {
        for (offset, scale) in tile.offsets.iter_mut().zip(tile.scales) {
            *offset = scale.mul_add(self.isa.splat(-zero), *offset);
        }
        self.isa.accumulate::<BITS, GROUPS>(&tile, self.current, self.sums.as_mut());
    }
}
