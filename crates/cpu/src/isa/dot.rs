//! [`Isa::accumulate`] for instruction sets that add four products of bytes to a lane at once.

use super::{ActivationBlock, Isa, Lanes, QUADS, WeightTile, for_each_quad};

/// Tokens processed at once: enough independent accumulators to hide the instruction's latency.
const TOKENS: usize = 4;

pub trait Dot: Isa {
    /// Adds the dot product of each lane's codes with `quad` to the i32 in the same lane of `sums`.
    fn add_dot(self, sums: Self::Bytes, codes: Self::Bytes, quad: [i8; 4]) -> Self::Bytes;
    /// Converts each lane from i32 to f32.
    fn to_floats(self, sums: Self::Bytes) -> Self::Floats;
}

#[inline(always)]
pub fn accumulate<I: Dot, const GROUPS: usize>(
    isa: I,
    tile: &WeightTile<I, GROUPS>,
    blocks: &[ActivationBlock],
    sums: &mut [Lanes],
) {
    let ((blocks, last_blocks), (sums, last_sums)) = (blocks.as_chunks(), sums.as_chunks_mut());
    for (blocks, sums) in blocks.iter().zip(sums) {
        prefetch_blocks(isa, blocks);
        accumulate_tokens::<I, GROUPS, TOKENS>(isa, tile, blocks, sums);
    }
    for (block, sum) in last_blocks.iter().zip(last_sums) {
        accumulate_tokens(isa, tile, std::array::from_ref(block), std::array::from_mut(sum));
    }
}

#[inline(always)]
fn accumulate_tokens<I: Dot, const GROUPS: usize, const COUNT: usize>(
    isa: I,
    tile: &WeightTile<I, GROUPS>,
    blocks: &[ActivationBlock; COUNT],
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

/// Prefetches the blocks 1 KiB ahead of these, because a wide input does not fit in the inner
/// caches.
#[inline(always)]
pub fn prefetch_blocks<const COUNT: usize>(isa: impl Isa, blocks: &[ActivationBlock; COUNT]) {
    for line in 0..size_of_val(blocks).div_ceil(64) {
        isa.prefetch(blocks.as_ptr().cast::<u8>().wrapping_add(1024 + 64 * line));
    }
}
