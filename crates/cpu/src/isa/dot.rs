//! [`Isa::accumulate`] for instruction sets that add four products of bytes to a lane at once.

use super::{Block, Isa, Lanes, QUADS, Tile, for_each_quad};

/// Enough independent sums to hide the instruction's latency.
const TOKENS: usize = 4;

pub trait Dot: Isa {
    /// Adds the dot product of each lane's codes with `quad` to the i32 in the same lane of `sums`.
    fn add_dot(self, sums: Self::Bytes, codes: Self::Bytes, quad: [i8; 4]) -> Self::Bytes;
    /// Takes each lane as an i32.
    fn to_floats(self, sums: Self::Bytes) -> Self::Floats;
}

#[inline(always)]
pub fn accumulate<I: Dot, const GROUPS: usize>(
    isa: I,
    tile: &Tile<I, GROUPS>,
    blocks: &[Block],
    sums: &mut [Lanes],
) {
    let ((blocks, last_blocks), (sums, last_sums)) = (blocks.as_chunks(), sums.as_chunks_mut());
    for (blocks, sums) in blocks.iter().zip(sums) {
        prefetch_blocks(isa, blocks);
        some::<I, GROUPS, TOKENS>(isa, tile, blocks, sums);
    }
    for (block, sum) in last_blocks.iter().zip(last_sums) {
        some(isa, tile, std::array::from_ref(block), std::array::from_mut(sum));
    }
}

#[inline(always)]
fn some<I: Dot, const GROUPS: usize, const COUNT: usize>(
    isa: I,
    tile: &Tile<I, GROUPS>,
    blocks: &[Block; COUNT],
    sums: &mut [Lanes; COUNT],
) {
    let (zero, length) = (isa.load_bytes(&[0; _]), QUADS / GROUPS);
    let mut dots = [zero; COUNT];
    for_each_quad!(|quad| {
        for (dot, block) in dots.iter_mut().zip(blocks) {
            *dot = isa.add_dot(*dot, tile.codes[quad], block.codes[quad]);
        }
        if (quad + 1).is_multiple_of(length) {
            for ((dot, block), sum) in dots.iter_mut().zip(blocks).zip(&mut *sums) {
                tile.add_group(isa, quad / length, isa.to_floats(*dot), block, sum);
                *dot = zero;
            }
        }
    });
}

/// Asks for the blocks that come some way after these: a wide input outgrows the nearer caches.
#[inline(always)]
pub fn prefetch_blocks<const COUNT: usize>(isa: impl Isa, blocks: &[Block; COUNT]) {
    for line in 0..size_of_val(blocks).div_ceil(64) {
        isa.prefetch(blocks.as_ptr().cast::<u8>().wrapping_add(1024 + 64 * line));
    }
}
