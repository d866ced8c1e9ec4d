//! Products of quantised weights with activations rounded to int8.
//!
//! The weights stand still: a tile is unpacked into registers once, and every token's block streams
//! past it. So one kernel serves one token or a hundred, and gives each the same bits.

use super::vector::ROUNDER;
use crate::isa::{Block, Floats, Isa, Lanes, Tile};
use crate::weight::{Spans, unpack};

/// Rounds a block of activations. One that is not finite makes the sums NaN, and so every product.
#[inline(always)]
pub fn round<I: Isa>(isa: I, [low, high]: [I::Floats; 2]) -> Block {
    // The floor keeps the reciprocal finite.
    let size = low.max(high).max(isa.splat(0.0) - low.min(high)).highest().max(1e-35);
    let (factor, rounder) = (isa.splat(127.0 / size), isa.splat(ROUNDER));
    let low = low.mul_add(factor, rounder) - rounder;
    let high = high.mul_add(factor, rounder) - rounder;
    let (scale, sums) = (size * (1.0 / 127.0), [low.sum(), high.sum()]);
    Block {
        codes: bytemuck::cast([low.to_i8(), high.to_i8()]),
        scale,
        sum: scale * (sums[0] + sums[1]),
        half_sums: [scale * sums[0], scale * sums[1]],
    }
}

/// `sums[t] += panel · token t`. `blocks` has the first block of every token, then the second...
pub fn multiply<I: Isa>(isa: I, spans: Spans, panel: &[u8], blocks: &[Block], sums: &mut [Lanes]) {
    // With the count known, one token's products merge with the unpacking.
    match <&mut [Lanes; 1]>::try_from(&mut *sums) {
        Ok(sums) => unpack::tiles(isa, spans, panel, Products { isa, current: &[], blocks, sums }),
        Err(_) => unpack::tiles(isa, spans, panel, Products { isa, current: &[], blocks, sums }),
    }
}

struct Products<'a, I, Sums: ?Sized> {
    isa: I,
    current: &'a [Block],
    /// Those after the current ones.
    blocks: &'a [Block],
    sums: &'a mut Sums,
}

impl<I: Isa, Sums: AsMut<[Lanes]> + ?Sized> unpack::Sink<I> for Products<'_, I, Sums> {
    #[inline(always)]
    fn advance(&mut self) {
        (self.current, self.blocks) = self.blocks.split_at(self.sums.as_mut().len());
    }

    #[inline(always)]
    fn take<const BITS: u32, const GROUPS: usize>(&mut self, mut tile: Tile<I, GROUPS>, zero: f32) {
        for (offset, scale) in tile.offsets.iter_mut().zip(tile.scales) {
            *offset = scale.mul_add(self.isa.splat(-zero), *offset);
        }
        self.isa.accumulate::<BITS, GROUPS>(&tile, self.current, self.sums.as_mut());
    }
}
