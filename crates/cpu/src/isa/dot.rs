//! [`Isa::accumulate`] and [`Isa::accumulate_int16`] for instruction sets that add several products
//! of integers to a lane at once.

use super::{
    ActivationBlock, CodePairs, Floats, Int16Block, Isa, Lanes, QUADS, WeightTile, for_each_quad,
};

/// Tokens processed at once: enough independent accumulators to hide the instruction's latency.
const TOKENS: usize = 4;

/// The same for int16, whose accumulators and operands then fill AVX2's registers.
const INT16_TOKENS: usize = 6;

pub trait Dot: Isa {
    /// Adds the dot product of each lane's codes with `quad` to the i32 in the same lane of `sums`.
    fn add_dot(self, sums: Self::Bytes, codes: Self::Bytes, quad: [i8; 4]) -> Self::Bytes;
    /// The same for lanes of two int16 codes.
    fn add_pair_dot(self, sums: Self::Bytes, codes: Self::Bytes, pair: [i16; 2]) -> Self::Bytes;
    /// Adds lanes of i32.
    fn add_sums(self, first: Self::Bytes, second: Self::Bytes) -> Self::Bytes;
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

#[inline(always)]
pub fn accumulate_int16<I: Dot, T, const PAIRS: usize>(
    isa: I,
    runs: &[T],
    codes_of: impl Fn(&T) -> [CodePairs; PAIRS],
    first: usize,
    scales: &Lanes,
    blocks: &[Int16Block],
    sums: &mut [Lanes],
) {
    for (blocks, sums) in blocks.chunks(INT16_TOKENS).zip(sums.chunks_mut(INT16_TOKENS)) {
        match sums.len() {
            1 => int16_tile::<I, T, PAIRS, 1>(isa, runs, &codes_of, first, scales, blocks, sums),
            2 => int16_tile::<I, T, PAIRS, 2>(isa, runs, &codes_of, first, scales, blocks, sums),
            3 => int16_tile::<I, T, PAIRS, 3>(isa, runs, &codes_of, first, scales, blocks, sums),
            4 => int16_tile::<I, T, PAIRS, 4>(isa, runs, &codes_of, first, scales, blocks, sums),
            5 => int16_tile::<I, T, PAIRS, 5>(isa, runs, &codes_of, first, scales, blocks, sums),
            _ => int16_tile::<I, T, PAIRS, INT16_TOKENS>(
                isa, runs, &codes_of, first, scales, blocks, sums,
            ),
        }
    }
}

#[inline(always)]
fn int16_tile<I: Dot, T, const PAIRS: usize, const COUNT: usize>(
    isa: I,
    runs: &[T],
    codes_of: &impl Fn(&T) -> [CodePairs; PAIRS],
    first: usize,
    scales: &Lanes,
    blocks: &[Int16Block],
    sums: &mut [Lanes],
) {
    let (blocks, sums) = (&blocks[..COUNT], &mut sums[..COUNT]);
    assert!(first + runs.len() * PAIRS <= blocks[0].codes.len());
    // A wide input does not fit in the inner caches, so this prefetches the next tile's blocks.
    let ahead = blocks.as_ptr_range().end.cast::<[u32; COUNT]>().wrapping_add(first);
    // One token has an accumulator for each pair of a run, to hide the instruction's latency.
    let ways = if COUNT == 1 { PAIRS } else { 1 };
    let mut dots = [[isa.load_bytes(&[0; _]); PAIRS]; COUNT];
    for (index, run) in runs.iter().enumerate() {
        isa.prefetch(ahead.wrapping_add(index * PAIRS).cast());
        let pairs = codes_of(run);
        for pair in 0..PAIRS {
            let codes = isa.load_bytes(&bytemuck::cast(pairs[pair].0));
            for token in 0..COUNT {
                let dot = &mut dots[token][pair % ways];
                // SAFETY: the assertion above covers the last pair.
                let input =
                    unsafe { blocks[token].codes.get_unchecked(first + index * PAIRS + pair) };
                *dot = isa.add_pair_dot(*dot, codes, *input);
            }
        }
    }
    for token in 0..COUNT {
        let mut dot = dots[token][0];
        for &other in &dots[token][1..ways] {
            dot = isa.add_sums(dot, other);
        }
        let (dot, scale) = (isa.to_floats(dot), isa.splat(blocks[token].scale));
        sums[token] = (dot * isa.load(scales)).mul_add(scale, isa.load(&sums[token])).to_array();
    }
}

/// Prefetches the blocks 1 KiB ahead of these, because a wide input does not fit in the inner
/// caches.
#[inline(always)]
pub fn prefetch_blocks<const COUNT: usize>(isa: impl Isa, blocks: &[ActivationBlock; COUNT]) {
    for line in 0..size_of_val(blocks).div_ceil(64) {
        isa.prefetch(blocks.as_ptr().cast::<u8>().wrapping_add(1024 + 64 * line));
    }
}
