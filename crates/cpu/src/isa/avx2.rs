//! AVX2 with FMA and F16C, with or without AVX-VNNI. A vector is two registers.

use std::arch::asm;
use std::arch::x86_64::*;
use std::ops::{Add, BitOr, Div, Mul, Range, Sub};

use bytemuck::cast;
use half::{bf16, f16};

use super::dot::{self, Dot};
use super::e4m3::{HIGH_TERMS, LOW_TERMS, bytes_of};
use super::{
    ActivationBlock, Bytes, CodePairs, Floats, Int16Block, Isa, LANES, Lanes, QUADS, WeightTile,
    for_each_quad,
};

/// Proof that the processor has the instructions.
#[derive(Clone, Copy)]
pub struct Avx<const VNNI: bool>(());

pub type Avx2 = Avx<false>;
pub type AvxVnni = Avx<true>;

/// The low and the high eight lanes. Only an [`Avx`] can create one, so it too proves that the
/// instructions exist.
#[derive(Clone, Copy)]
pub struct Pair<T>([T; 2]);

impl<T> Pair<T> {
    #[inline(always)]
    pub fn halves(self) -> [T; 2] {
        self.0
    }
}

/// Uses intrinsics that touch no memory.
macro_rules! avx2 {
    ($($body:tt)*) => {{
        // SAFETY: every use has an `Avx` or a `Pair` at hand, so the instructions exist.
        unsafe { $($body)* }
    }};
}

/// Builds a [`Pair`] by evaluating an expression with `$half` set to 0 and to 1.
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

impl<const VNNI: bool> Avx<VNNI> {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c")
            && (!VNNI || is_x86_feature_detected!("avxvnni"));
        present.then_some(Self(()))
    }

    /// The dot products of some quads of a tile with those of each block.
    ///
    /// `maddubs` multiplies bytes into i16 lanes. Those can accumulate 8 quads of 4-bit codes, and
    /// half as many for each further bit, before `madd` must widen them to i32. 8-bit codes would
    /// saturate at once, so they are split into two nibbles.
    #[inline(always)]
    fn dots<const BITS: u32, const TOKENS: usize>(
        self,
        codes: &[Pair<__m256i>; QUADS],
        quads: Range<usize>,
        blocks: &[ActivationBlock; TOKENS],
    ) -> [Pair<__m256i>; TOKENS] {
        let depth = if matches!(BITS, 5..=7) { 128 >> BITS } else { quads.len() };
        let zeros = [self.load_bytes(&[0; 4 * LANES]); TOKENS];
        let (mut totals, mut low, mut high) = (zeros, zeros, zeros);
        for_each_quad!(|quad| if quads.contains(&quad) {
            let fresh = quad.is_multiple_of(depth);
            if BITS == 8 {
                Self::add_products(&mut low, fresh, codes[quad].field(4, 0, 0), blocks, quad);
                Self::add_products(&mut high, fresh, codes[quad].field(4, 4, 0), blocks, quad);
            } else {
                Self::add_products(&mut low, fresh, codes[quad], blocks, quad);
            }
            if (quad + 1).is_multiple_of(depth) {
                Self::add_widened(&mut totals, low, 1);
                Self::add_widened(&mut totals, high, 16);
            }
        });
        totals
    }

    /// Adds one quad's products to i16 sums, or starts them afresh.
    #[inline(always)]
    fn add_products<const TOKENS: usize>(
        sums: &mut [Pair<__m256i>; TOKENS],
        fresh: bool,
        codes: Pair<__m256i>,
        blocks: &[ActivationBlock; TOKENS],
        quad: usize,
    ) {
        for (sum, block) in sums.iter_mut().zip(blocks) {
            *sum = pair!(|half| {
                let x = _mm256_set1_epi32(cast(block.codes[quad]));
                let products = _mm256_maddubs_epi16(codes.0[half], x);
                optimisation_barrier(if fresh {
                    products
                } else {
                    _mm256_add_epi16(sum.0[half], products)
                })
            });
        }
    }

    #[inline(always)]
    fn add_widened<const TOKENS: usize>(
        totals: &mut [Pair<__m256i>; TOKENS],
        sums: [Pair<__m256i>; TOKENS],
        factor: i16,
    ) {
        for (total, sum) in totals.iter_mut().zip(sums) {
            *total = pair!(|half| {
                _mm256_add_epi32(
                    total.0[half],
                    _mm256_madd_epi16(sum.0[half], _mm256_set1_epi16(factor)),
                )
            });
        }
    }

    /// Accumulates `TOKENS` tokens at a time, and returns how many that covered.
    #[inline(always)]
    fn accumulate_by<const BITS: u32, const GROUPS: usize, const TOKENS: usize>(
        self,
        tile: &WeightTile<Self, GROUPS>,
        blocks: &[ActivationBlock],
        sums: &mut [Lanes],
    ) -> usize {
        for (blocks, sums) in
            blocks.as_chunks::<TOKENS>().0.iter().zip(sums.as_chunks_mut::<TOKENS>().0)
        {
            if TOKENS > 1 {
                dot::prefetch_blocks(self, blocks);
            }
            let dots = self.dots::<BITS, TOKENS>(&tile.codes, 0..QUADS / GROUPS, blocks);
            self.finish(tile, 0, dots, blocks, sums);
            if GROUPS == 2 {
                let dots = self.dots::<BITS, TOKENS>(&tile.codes, QUADS / 2..QUADS, blocks);
                self.finish(tile, 1, dots, blocks, sums);
            }
        }
        blocks.len() / TOKENS * TOKENS
    }

    #[inline(always)]
    fn finish<const GROUPS: usize, const TOKENS: usize>(
        self,
        tile: &WeightTile<Self, GROUPS>,
        group: usize,
        dots: [Pair<__m256i>; TOKENS],
        blocks: &[ActivationBlock; TOKENS],
        sums: &mut [Lanes; TOKENS],
    ) {
        for token in 0..TOKENS {
            let dot = self.to_floats(dots[token]);
            tile.add_group(self, group, dot, &blocks[token], &mut sums[token]);
        }
    }
}

/// Returns its argument, but hides it from the optimiser. Otherwise the compiler reassociates a
/// tile's integer sums into trees, which need more registers than there are.
#[target_feature(enable = "avx2")]
#[inline]
fn optimisation_barrier(mut value: __m256i) -> __m256i {
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {} */", inout(ymm_reg) value, options(nomem, nostack, preserves_flags)) };
    value
}

impl<const VNNI: bool> Isa for Avx<VNNI> {
    const NAME: &str = if VNNI { "avx-vnni" } else { "avx2" };
    const HAS_INT16_DOT: bool = true;
    type Floats = Pair<__m256>;
    type Bytes = Pair<__m256i>;

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        #[inline(never)]
        fn enabled<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        #[target_feature(enable = "avx2,fma,f16c,avxvnni")]
        #[inline(never)]
        fn enabled_with_vnni<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        if VNNI { avx2!(enabled_with_vnni(kernel)) } else { avx2!(enabled(kernel)) }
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

    /// A broadcast needs only a load port, and a blend can take any other. The compiler would make
    /// inserts of them, which all need the shuffle port.
    #[inline(always)]
    fn gather(self, word: impl Fn(usize) -> u32) -> Pair<__m256i> {
        macro_rules! blended {
            ($first:expr, $($lane:literal)*) => {{
                let mut words = _mm256_set1_epi32(word($first) as i32);
                $(
                    let next = optimisation_barrier(_mm256_set1_epi32(word($first + $lane) as i32));
                    words = _mm256_blend_epi32::<{ 1 << $lane }>(words, next);
                )*
                words
            }};
        }
        pair!(|half| blended!(8 * half, 1 2 3 4 5 6 7))
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        avx2!(_mm_prefetch(address.cast(), _MM_HINT_T0));
    }

    #[inline(always)]
    fn accumulate<const BITS: u32, const GROUPS: usize>(
        self,
        tile: &WeightTile<Self, GROUPS>,
        blocks: &[ActivationBlock],
        sums: &mut [Lanes],
    ) {
        if VNNI {
            return dot::accumulate(self, tile, blocks, sums);
        }
        // Eight registers are free for accumulators. That is four tokens, or two with wider codes,
        // which need both i16 and i32 accumulators.
        let done = match BITS {
            ..=4 => self.accumulate_by::<BITS, GROUPS, 4>(tile, blocks, sums),
            _ => self.accumulate_by::<BITS, GROUPS, 2>(tile, blocks, sums),
        };
        self.accumulate_by::<BITS, GROUPS, 1>(tile, &blocks[done..], &mut sums[done..]);
    }

    #[inline(always)]
    fn fp8_as_int16(self, codes: Self::Bytes) -> [CodePairs; 2] {
        const EVEN_THEN_ODD: [u8; 16] = [0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15];
        let low = codes.field(4, 0, 0).look_up(&const { bytes_of(LOW_TERMS, 1) }).0;
        let nibbles = codes.field(4, 4, 0).0;
        let nibbles = pair!(|half| _mm256_shuffle_epi8(nibbles[half], cast([EVEN_THEN_ODD; 2])));
        let first = nibbles.look_up(&const { bytes_of(HIGH_TERMS, 0) }).0;
        let second = nibbles.look_up(&const { bytes_of(HIGH_TERMS, 1) }).0;
        let even = pair!(|half| _mm256_mulhrs_epi16(
            _mm256_slli_epi16::<8>(low[half]),
            _mm256_unpacklo_epi8(first[half], second[half])
        ));
        let odd = pair!(|half| _mm256_mulhrs_epi16(
            _mm256_and_si256(low[half], _mm256_set1_epi16(!0xff)),
            _mm256_unpackhi_epi8(first[half], second[half])
        ));
        [CodePairs(cast(even.0)), CodePairs(cast(odd.0))]
    }

    #[inline(always)]
    fn accumulate_int16<T, const PAIRS: usize>(
        self,
        runs: &[T],
        codes_of: impl Fn(&T) -> [CodePairs; PAIRS],
        first: usize,
        scales: &Lanes,
        blocks: &[Int16Block],
        sums: &mut [Lanes],
    ) {
        dot::accumulate_int16(self, runs, codes_of, first, scales, blocks, sums);
    }
}

impl<const VNNI: bool> Dot for Avx<VNNI> {
    #[inline(always)]
    fn add_dot(self, sums: Self::Bytes, codes: Self::Bytes, quad: [i8; 4]) -> Self::Bytes {
        assert!(VNNI);
        pair!(|half| _mm256_dpbusd_avx_epi32(
            sums.0[half],
            codes.0[half],
            _mm256_set1_epi32(cast(quad))
        ))
    }

    #[inline(always)]
    fn add_pair_dot(self, sums: Self::Bytes, codes: Self::Bytes, pair: [i16; 2]) -> Self::Bytes {
        let x = avx2!(_mm256_set1_epi32(cast(pair)));
        pair!(|half| match VNNI {
            true => _mm256_dpwssd_avx_epi32(sums.0[half], codes.0[half], x),
            false => optimisation_barrier(_mm256_add_epi32(
                sums.0[half],
                _mm256_madd_epi16(codes.0[half], x)
            )),
        })
    }

    #[inline(always)]
    fn add_sums(self, first: Self::Bytes, second: Self::Bytes) -> Self::Bytes {
        pair!(|half| _mm256_add_epi32(first.0[half], second.0[half]))
    }

    #[inline(always)]
    fn to_floats(self, sums: Self::Bytes) -> Self::Floats {
        pair!(|half| _mm256_cvtepi32_ps(sums.0[half]))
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
    fn max_lane(self) -> f32 {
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
    fn widen(self, high: Self) -> [[u16; 2 * LANES]; 2] {
        let low_bytes = avx2!(_mm256_set1_epi16(0xff));
        let even = pair!(|half| {
            let low = _mm256_and_si256(self.0[half], low_bytes);
            _mm256_or_si256(low, _mm256_slli_epi16::<8>(high.0[half]))
        });
        let odd = pair!(|half| {
            let low = _mm256_srli_epi16::<8>(self.0[half]);
            _mm256_or_si256(low, _mm256_andnot_si256(low_bytes, high.0[half]))
        });
        cast([even.0, odd.0])
    }

    #[inline(always)]
    fn byte_as_float(self, byte: u32) -> Pair<__m256> {
        pair!(|half| {
            let moved = _mm256_srl_epi32(self.0[half], _mm_cvtsi32_si128(8 * byte as i32));
            _mm256_cvtepi32_ps(_mm256_and_si256(moved, _mm256_set1_epi32(255)))
        })
    }
}
