//! AVX2 with FMA and F16C. A vector is two registers.

use std::arch::x86_64::*;
use std::ops::{Add, BitOr, Div, Mul, Sub};

use bytemuck::cast;
use half::{bf16, f16};

use super::{Block, Bytes, Floats, Isa, LANES, Lanes, QUADS, Tile};

/// Proof that the processor has the instructions.
#[derive(Clone, Copy)]
pub struct Avx2(());

/// The low and the high eight lanes. Only an [`Avx2`] makes one, so it is the same proof.
#[derive(Clone, Copy)]
pub struct Pair<T>([T; 2]);

/// Uses intrinsics that touch no memory.
macro_rules! avx2 {
    ($($body:tt)*) => {{
        // SAFETY: every use has an `Avx2` or a `Pair` at hand, so the instructions exist.
        unsafe { $($body)* }
    }};
}

/// The pair that an expression gives for `$half` 0 and 1.
macro_rules! pair {
    (|$half:ident| $body:expr) => {
        avx2!(Pair([
            {
                let $half = 0;
                $body
            },
            {
                let $half = 1;
                $body
            }
        ]))
    };
}

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        present.then_some(Self(()))
    }

    /// Each lane's dot product of `codes` with the same `quads`.
    ///
    /// `maddubs` multiplies bytes into i16 lanes, which hold the sum of 8 steps of 4-bit codes, and
    /// half as many for each further bit, before `madd` has to widen them. Wider codes would
    /// saturate, and go as two nibbles.
    #[inline(always)]
    fn dot<const BITS: u32>(self, codes: &[__m256i], quads: &[[i8; 4]]) -> __m256i {
        avx2! {
            let (zero, nibble) = (_mm256_setzero_si256(), _mm256_set1_epi8(15));
            let steps = if matches!(BITS, 5..=7) { 128 >> BITS } else { QUADS };
            let (mut total, mut low, mut high) = (zero, zero, zero);
            for step in 0..codes.len() {
                let (code, quad) = (codes[step], _mm256_set1_epi32(cast(quads[step])));
                if BITS == 8 {
                    let upper = _mm256_and_si256(_mm256_srli_epi16(code, 4), nibble);
                    let lower = _mm256_and_si256(code, nibble);
                    high = _mm256_add_epi16(high, _mm256_maddubs_epi16(upper, quad));
                    low = _mm256_add_epi16(low, _mm256_maddubs_epi16(lower, quad));
                } else {
                    low = _mm256_add_epi16(low, _mm256_maddubs_epi16(code, quad));
                }
                if (step + 1) % steps == 0 || step + 1 == codes.len() {
                    total = _mm256_add_epi32(total, _mm256_madd_epi16(low, _mm256_set1_epi16(1)));
                    low = zero;
                }
            }
            _mm256_add_epi32(total, _mm256_madd_epi16(high, _mm256_set1_epi16(16)))
        }
    }

    /// Half of a tile is all that the registers hold while the tokens stream by.
    #[inline(always)]
    fn accumulate_half<const BITS: u32, const GROUPS: usize>(
        self,
        half: usize,
        tile: &Tile<Self, GROUPS>,
        blocks: &[Block],
        sums: &mut [Lanes],
    ) {
        let codes = tile.codes.map(|quad| quad.0[half]);
        for (block, sum) in blocks.iter().zip(sums) {
            let sum = &mut sum.as_chunks_mut::<8>().0[half];
            avx2! {
                let (mut total, mut scaled) = (cast(*sum), _mm256_setzero_ps());
                for group in 0..GROUPS {
                    let quads = group * QUADS / GROUPS..(group + 1) * QUADS / GROUPS;
                    let dot = self.dot::<BITS>(&codes[quads.clone()], &block.codes[quads]);
                    let (dot, scale) = (_mm256_cvtepi32_ps(dot), tile.scales[group].0[half]);
                    scaled = match group {
                        0 => _mm256_mul_ps(dot, scale),
                        _ => _mm256_fmadd_ps(dot, scale, scaled),
                    };
                    let group_sum = _mm256_set1_ps(block.group_sum::<GROUPS>(group));
                    total = _mm256_fmadd_ps(tile.offsets[group].0[half], group_sum, total);
                }
                *sum = cast(_mm256_fmadd_ps(scaled, _mm256_set1_ps(block.scale), total));
            }
        }
    }
}

impl Isa for Avx2 {
    const NAME: &str = "avx2";
    type Floats = Pair<__m256>;
    type Bytes = Pair<__m256i>;

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        #[inline(never)]
        fn enabled<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        avx2!(enabled(kernel))
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Pair<__m256> {
        Pair([avx2!(_mm256_set1_ps(value)); 2])
    }

    #[inline(always)]
    fn load(self, values: &Lanes) -> Pair<__m256> {
        Pair(cast(*values))
    }

    #[inline(always)]
    fn load_f16(self, values: &[f16; LANES]) -> Pair<__m256> {
        let halves: [__m128i; 2] = cast(*values);
        pair!(|half| _mm256_cvtph_ps(halves[half]))
    }

    #[inline(always)]
    fn load_bf16(self, values: &[bf16; LANES]) -> Pair<__m256> {
        let halves: [__m128i; 2] = cast(*values);
        pair!(|half| cast(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves[half]), 16)))
    }

    #[inline(always)]
    fn load_i8(self, values: &[i8; LANES]) -> Pair<__m256> {
        let halves: [i64; 2] = cast(*values);
        pair!(|half| _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(halves[half]))))
    }

    #[inline(always)]
    fn load_bytes(self, bytes: &[u8; 4 * LANES]) -> Pair<__m256i> {
        Pair(cast(*bytes))
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        avx2!(_mm_prefetch(address.cast(), _MM_HINT_T0));
    }

    #[inline(always)]
    fn accumulate<const BITS: u32, const GROUPS: usize>(
        self,
        tile: &Tile<Self, GROUPS>,
        blocks: &[Block],
        sums: &mut [Lanes],
    ) {
        self.accumulate_half::<BITS, GROUPS>(0, tile, blocks, sums);
        self.accumulate_half::<BITS, GROUPS>(1, tile, blocks, sums);
    }
}

macro_rules! operators {
    ($($name:ident::$method:ident for $register:ty => $intrinsic:ident,)*) => {$(
        impl $name for Pair<$register> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                pair!(|half| $intrinsic(self.0[half], other.0[half]))
            }
        }
    )*};
}

operators! {
    Add::add for __m256 => _mm256_add_ps,
    Sub::sub for __m256 => _mm256_sub_ps,
    Mul::mul for __m256 => _mm256_mul_ps,
    Div::div for __m256 => _mm256_div_ps,
    BitOr::bitor for __m256i => _mm256_or_si256,
}

/// Folds the lanes of a pair into one, with the 8-lane and 4-lane forms of an operation.
macro_rules! reduce {
    ($pair:expr, $wide:ident, $narrow:ident) => {
        avx2! {
            let eight = $wide($pair.0[0], $pair.0[1]);
            let four = $narrow(_mm256_castps256_ps128(eight), _mm256_extractf128_ps(eight, 1));
            let two = $narrow(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32($narrow(two, _mm_movehdup_ps(two)))
        }
    };
}

impl Floats for Pair<__m256> {
    #[inline(always)]
    fn mul_add(self, factor: Self, term: Self) -> Self {
        pair!(|half| _mm256_fmadd_ps(self.0[half], factor.0[half], term.0[half]))
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        pair!(|half| _mm256_max_ps(other.0[half], self.0[half]))
    }

    #[inline(always)]
    fn min(self, other: Self) -> Self {
        pair!(|half| _mm256_min_ps(other.0[half], self.0[half]))
    }

    #[inline(always)]
    fn low_bits_as_exponent(self) -> Self {
        pair!(|half| cast(_mm256_slli_epi32(cast(self.0[half]), 23)))
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        reduce!(self, _mm256_add_ps, _mm_add_ps)
    }

    #[inline(always)]
    fn highest(self) -> f32 {
        reduce!(self, _mm256_max_ps, _mm_max_ps)
    }

    #[inline(always)]
    fn to_array(self) -> Lanes {
        cast(self.0)
    }

    #[inline(always)]
    fn to_f16(self) -> [f16; LANES] {
        cast(pair!(|half| _mm256_cvtps_ph(self.0[half], _MM_FROUND_TO_NEAREST_INT)).0)
    }

    #[inline(always)]
    fn to_i8(self) -> [i8; LANES] {
        let [low, high] = pair!(|half| _mm256_cvtps_epi32(self.0[half])).0;
        avx2! {
            let words = _mm256_permute4x64_epi64(_mm256_packs_epi32(low, high), 0b11_01_10_00);
            cast(_mm_packs_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1)))
        }
    }
}

impl Bytes for Pair<__m256i> {
    type Floats = Pair<__m256>;

    #[inline(always)]
    fn field(self, width: u32, from: u32, to: u32) -> Self {
        let mask = (((1 << width) - 1) << to) as i8;
        pair!(|half| {
            let count = _mm_cvtsi32_si128(from.abs_diff(to) as i32);
            let moved = match from > to {
                true => _mm256_srl_epi16(self.0[half], count),
                false => _mm256_sll_epi16(self.0[half], count),
            };
            _mm256_and_si256(moved, _mm256_set1_epi8(mask))
        })
    }

    #[inline(always)]
    fn look_up(self, table: &[u8; 16]) -> Self {
        pair!(|half| _mm256_shuffle_epi8(cast([*table; 2]), self.0[half]))
    }

    #[inline(always)]
    fn byte_as_float(self, byte: u32) -> Pair<__m256> {
        pair!(|half| {
            let moved = _mm256_srl_epi32(self.0[half], _mm_cvtsi32_si128(8 * byte as i32));
            _mm256_cvtepi32_ps(_mm256_and_si256(moved, _mm256_set1_epi32(255)))
        })
    }
}
