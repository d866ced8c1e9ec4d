//! AVX-512 with VNNI. A vector is one register. Where there are VBMI, VBMI2 and GFNI too, which came
//! together, grids and FP8 are decoded with them.

use std::arch::x86_64::*;
use std::mem::transmute;
use std::ops::{Add, BitOr, Div, Mul, Sub};

use bytemuck::cast;
use half::{bf16, f16};
use quantmill_quant::Grid;

use super::dot::{self, Dot};
use super::e4m3::{HIGH_TERMS, LOW_TERMS, SIGNED_MANTISSAS};
use super::{
    ActivationBlock, Avx2, Bytes, CodePairs, Floats, GridTile, Int16Block, Isa, LANES, Lanes,
    QUADS, WeightTile, for_each_quad,
};

/// The mask of the high byte of each word.
const HIGH_BYTES: u64 = 0xaaaa_aaaa_aaaa_aaaa;

/// Proof that the processor has the instructions.
#[derive(Clone, Copy)]
pub struct Avx512 {
    avx2: Avx2,
    has_vbmi: bool,
    /// [`HIGH_BYTES`], hidden from the compiler. It would replace a constant mask with an AND.
    high_bytes: u64,
}

/// One 512-bit register. Only an [`Avx512`] can create one, so it too proves that the instructions
/// exist.
#[derive(Clone, Copy)]
pub struct Wide<T>(T);

/// Uses intrinsics that touch no memory, and casts between vectors and arrays.
macro_rules! avx512 {
    ($($body:tt)*) => {{
        // SAFETY: every use has an `Avx512` or a `Wide` at hand, so the instructions exist; and
        // any bits are a valid vector or array of numbers.
        unsafe { $($body)* }
    }};
}

impl Avx512 {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni");
        let has_vbmi = is_x86_feature_detected!("avx512vbmi")
            && is_x86_feature_detected!("avx512vbmi2")
            && is_x86_feature_detected!("gfni");
        let high_bytes = std::hint::black_box(HIGH_BYTES);
        Avx2::detect().filter(|_| present).map(|avx2| Self { avx2, has_vbmi, high_bytes })
    }

    /// Looks up 64 indices in a table of `parts` times 128 bytes. `bits` are those of the indices from
    /// bit 7 on. An instruction serves the lanes of one part, and leaves the other lanes as they are.
    #[inline(always)]
    fn look_up(
        self,
        table: &[u8; 1024],
        parts: usize,
        mut bytes: __m512i,
        bits: [u64; 3],
    ) -> __m512i {
        for (part, halves) in table.as_chunks().0.as_chunks::<2>().0[..parts].iter().enumerate() {
            let mut mask = u64::MAX;
            for (bit, set) in bits[..parts.ilog2() as usize].iter().enumerate() {
                mask &= if part >> bit & 1 == 1 { *set } else { !set };
            }
            let (first, second) = (self.load_bytes(&halves[0]).0, self.load_bytes(&halves[1]).0);
            bytes = avx512!(_mm512_mask2_permutex2var_epi8(first, bytes, mask, second));
        }
        bytes
    }

    /// The entries of 64 indices in a grid of `PARTS` times 128, in the order of [`Bytes::widen`].
    #[inline(always)]
    fn entries<const LOOKUPS: usize, const PARTS: usize>(
        self,
        grid: &Grid,
        low: __m512i,
        high: [u64; 2],
    ) -> [__m512i; 2] {
        let bits = [avx512!(_mm512_movepi8_mask(low)), high[0], high[1]];
        let first = self.look_up(&grid.byte_planes.0[0], PARTS, low, bits);
        let mut second = self.look_up(&grid.byte_planes.0[1], PARTS / LOOKUPS, low, bits);
        if LOOKUPS == 2 {
            let in_second_half = bits[PARTS.ilog2() as usize - 1];
            second = avx512!(_mm512_mask_mov_epi8(
                second,
                in_second_half,
                _mm512_srli_epi16::<4>(second)
            ));
        }
        avx512!(transmute::<[[u16; 2 * LANES]; 2], [__m512i; 2]>(Wide(first).widen(Wide(second))))
    }
}

impl Isa for Avx512 {
    const NAME: &str = "avx512-vnni";
    const HAS_INT16_DOT: bool = true;
    type Floats = Wide<__m512>;
    type Bytes = Wide<__m512i>;

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vnni")]
        #[inline(never)]
        fn enabled<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        avx512!(enabled(kernel))
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Wide<__m512> {
        Wide(avx512!(_mm512_set1_ps(value)))
    }

    #[inline(always)]
    fn load(self, values: &Lanes) -> Wide<__m512> {
        Wide(avx512!(transmute::<Lanes, __m512>(*values)))
    }

    #[inline(always)]
    fn load_f16(self, values: &[f16; LANES]) -> Wide<__m512> {
        Wide(avx512!(_mm512_cvtph_ps(cast(*values))))
    }

    #[inline(always)]
    fn load_bf16(self, values: &[bf16; LANES]) -> Wide<__m512> {
        Wide(avx512!(_mm512_castsi512_ps(_mm512_slli_epi32(
            _mm512_cvtepu16_epi32(cast(*values)),
            16
        ))))
    }

    #[inline(always)]
    fn load_i8(self, values: &[i8; LANES]) -> Wide<__m512> {
        // Load as two i64s, or the compiler assembles the vector a byte at a time.
        let [low, high]: [i64; 2] = cast(*values);
        Wide(avx512!(_mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_set_epi64x(high, low)))))
    }

    #[inline(always)]
    fn load_bytes(self, bytes: &[u8; 4 * LANES]) -> Wide<__m512i> {
        Wide(avx512!(transmute::<[u8; 4 * LANES], __m512i>(*bytes)))
    }

    #[inline(always)]
    fn gather(self, word: impl Fn(usize) -> u32) -> Wide<__m512i> {
        self.load_bytes(&cast(self.avx2.gather(word).halves()))
    }

    #[inline(always)]
    fn permutes_bytes(self) -> bool {
        self.has_vbmi
    }

    #[inline(always)]
    fn enter_permuting<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(
            enable = "avx512f,avx512bw,avx512vl,avx512vnni,avx512vbmi,avx512vbmi2,gfni"
        )]
        #[inline(never)]
        fn enabled<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        assert!(self.has_vbmi);
        avx512!(enabled(kernel))
    }

    #[inline(always)]
    fn permute_grid<const LOOKUPS: usize>(
        self,
        grid: &Grid,
        tile: GridTile<LOOKUPS>,
        table: &[u8; 16],
    ) -> [Self::Bytes; QUADS] {
        assert!(self.has_vbmi);
        let (signs, field_bits) = (self.load_bytes(tile.signs).0, 1 + LOOKUPS);
        let (mut entries, mut codes) = ([[signs; 2]; LOOKUPS], [Wide(signs); QUADS]);
        for lookup in 0..LOOKUPS {
            let (low, mut high) = (self.load_bytes(&tile.low_bytes[lookup]).0, [0; 2]);
            for (high, planes) in high.iter_mut().zip(tile.high_bits) {
                let plane = self.load_bytes(&planes[lookup]).0;
                *high = avx512!(_mm512_test_epi8_mask(plane, _mm512_set1_epi8(1 << tile.index)));
            }
            entries[lookup] = match tile.high_bits.len() {
                0 => self.entries::<LOOKUPS, 2>(grid, low, high),
                1 => self.entries::<LOOKUPS, 4>(grid, low, high),
                _ => self.entries::<LOOKUPS, 8>(grid, low, high),
            };
        }
        let level_mask = if LOOKUPS == 2 { 7 } else { 3 };
        // Bits beside the level and the sign are left as they come, so the table ignores them.
        let all_codes: [u8; 16] = std::array::from_fn(|code| code as u8 & (8 | level_mask));
        let table = self.load_bytes(&cast([all_codes; 4])).look_up(table).0;
        for_each_quad!(|quad| {
            let (octet, half) = (quad / 2, quad % 2);
            let first = 16 * (octet / 2) + if LOOKUPS == 1 { 8 * half } else { 0 };
            let offsets: [u8; 8] =
                std::array::from_fn(|byte| (byte / 4 * 32 + first + byte % 4 * field_bits) as u8);
            let sign_bit = (4 * half + octet) as i32;
            codes[quad] = Wide(avx512! {
                let offsets = _mm512_set1_epi64(cast(offsets));
                let levels = _mm512_multishift_epi64_epi8(offsets, entries[half % LOOKUPS][octet % 2]);
                let sign = _mm512_rolv_epi32(signs, _mm512_set1_epi32(3 - sign_bit));
                // Takes the second operand's bits where the third has a 1, and else the first's.
                let code = _mm512_ternarylogic_epi32::<0xd8>(levels, sign, _mm512_set1_epi8(8));
                _mm512_permutexvar_epi8(code, table)
            });
        });
        codes
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        self.avx2.prefetch(address);
    }

    #[inline(always)]
    fn accumulate<const BITS: u32, const GROUPS: usize>(
        self,
        tile: &WeightTile<Self, GROUPS>,
        blocks: &[ActivationBlock],
        sums: &mut [Lanes],
    ) {
        dot::accumulate(self, tile, blocks, sums);
    }

    #[inline(always)]
    fn fp8_as_int16(self, Wide(codes): Self::Bytes) -> [CodePairs; 2] {
        // `vpermw` reads five bits of an index. The tables repeat, so that the fifth is ignored.
        let low = self.load_bytes(&cast([LOW_TERMS; 2])).0;
        let high = self.load_bytes(&cast([HIGH_TERMS; 2])).0;
        avx512! {
            let even = _mm512_mulhrs_epi16(
                _mm512_permutexvar_epi16(codes, low),
                _mm512_permutexvar_epi16(_mm512_srli_epi16::<4>(codes), high),
            );
            let odd = _mm512_mulhrs_epi16(
                _mm512_permutexvar_epi16(_mm512_srli_epi16::<8>(codes), low),
                _mm512_permutexvar_epi16(_mm512_srli_epi16::<12>(codes), high),
            );
            transmute::<[__m512i; 2], [CodePairs; 2]>([even, odd])
        }
    }

    /// On Intel's cores `vpermw` takes two micro-ops, and each instruction here takes one.
    #[inline(always)]
    fn permute_fp8(self, Wide(codes): Self::Bytes) -> [CodePairs; 2] {
        /// The bit matrix that rotates a byte left by one, and so puts its sign below its mantissa.
        const ROTATION: u64 = 0x8001_0204_0810_2040;
        assert!(self.has_vbmi);
        let mantissas = self.load_bytes(&cast([SIGNED_MANTISSAS; 4])).0;
        let rotated =
            avx512!(_mm512_gf2p8affine_epi64_epi8::<0>(codes, _mm512_set1_epi64(cast(ROTATION))));
        let mut pairs = [CodePairs([0; LANES]); 2];
        for (pairs, bit) in pairs.iter_mut().zip([0, 8]) {
            // Each word gets one code: its exponent in the low byte, and the rest in the high one.
            let offsets: [[u8; 2]; 4] =
                std::array::from_fn(|word| [4, 0].map(|it| 16 * word as u8 + bit + it));
            avx512! {
                let fields = _mm512_multishift_epi64_epi8(_mm512_set1_epi64(cast(offsets)), rotated);
                let mantissa = _mm512_maskz_permutexvar_epi8(self.high_bytes, fields, mantissas);
                // Unlike a plain shift, this one reads only four bits of its count.
                let power = _mm512_shldv_epi16(_mm512_setzero_si512(), _mm512_set1_epi16(i16::MIN), fields);
                *pairs = transmute::<__m512i, CodePairs>(_mm512_mulhrs_epi16(mantissa, power));
            }
        }
        pairs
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

impl Dot for Avx512 {
    #[inline(always)]
    fn add_dot(self, sums: Self::Bytes, codes: Self::Bytes, quad: [i8; 4]) -> Self::Bytes {
        Wide(avx512!(_mm512_dpbusd_epi32(sums.0, codes.0, _mm512_set1_epi32(cast(quad)))))
    }

    #[inline(always)]
    fn add_pair_dot(self, sums: Self::Bytes, codes: Self::Bytes, pair: [i16; 2]) -> Self::Bytes {
        Wide(avx512!(_mm512_dpwssd_epi32(sums.0, codes.0, _mm512_set1_epi32(cast(pair)))))
    }

    #[inline(always)]
    fn add_sums(self, first: Self::Bytes, second: Self::Bytes) -> Self::Bytes {
        Wide(avx512!(_mm512_add_epi32(first.0, second.0)))
    }

    #[inline(always)]
    fn to_floats(self, sums: Self::Bytes) -> Self::Floats {
        Wide(avx512!(_mm512_cvtepi32_ps(sums.0)))
    }
}

macro_rules! operators {
    ($($name:ident::$method:ident for $register:ty => $intrinsic:ident,)*) => {$(
        impl $name for Wide<$register> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self(avx512!($intrinsic(self.0, other.0)))
            }
        }
    )*};
}

operators! {
    Add::add for __m512 => _mm512_add_ps,
    Sub::sub for __m512 => _mm512_sub_ps,
    Mul::mul for __m512 => _mm512_mul_ps,
    Div::div for __m512 => _mm512_div_ps,
    BitOr::bitor for __m512i => _mm512_or_si512,
}

impl Floats for Wide<__m512> {
    #[inline(always)]
    fn mul_add(self, factor: Self, term: Self) -> Self {
        Self(avx512!(_mm512_fmadd_ps(self.0, factor.0, term.0)))
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        Self(avx512!(_mm512_max_ps(other.0, self.0)))
    }

    #[inline(always)]
    fn min(self, other: Self) -> Self {
        Self(avx512!(_mm512_min_ps(other.0, self.0)))
    }

    #[inline(always)]
    fn low_bits_as_exponent(self) -> Self {
        Self(avx512!(_mm512_castsi512_ps(_mm512_slli_epi32(_mm512_castps_si512(self.0), 23))))
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        avx512!(_mm512_reduce_add_ps(self.0))
    }

    #[inline(always)]
    fn max_lane(self) -> f32 {
        avx512!(_mm512_reduce_max_ps(self.0))
    }

    #[inline(always)]
    fn to_array(self) -> Lanes {
        avx512!(transmute::<__m512, Lanes>(self.0))
    }

    #[inline(always)]
    fn to_f16(self) -> [f16; LANES] {
        cast(avx512!(_mm512_cvtps_ph(self.0, _MM_FROUND_TO_NEAREST_INT)))
    }

    #[inline(always)]
    fn to_i8(self) -> [i8; LANES] {
        cast(avx512!(_mm512_cvtepi32_epi8(_mm512_cvtps_epi32(self.0))))
    }
}

impl Bytes for Wide<__m512i> {
    type Floats = Wide<__m512>;

    #[inline(always)]
    fn field(self, width: u32, from: u32, to: u32) -> Self {
        let mask = (((1 << width) - 1) << to) as i8;
        avx512! {
            let count = _mm_cvtsi32_si128(from.abs_diff(to) as i32);
            let moved = match from > to {
                true => _mm512_srl_epi16(self.0, count),
                false => _mm512_sll_epi16(self.0, count),
            };
            Self(_mm512_and_si512(moved, _mm512_set1_epi8(mask)))
        }
    }

    #[inline(always)]
    fn look_up(self, table: &[u8; 16]) -> Self {
        Self(avx512!(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(cast(*table)), self.0)))
    }

    #[inline(always)]
    fn widen(self, high: Self) -> [[u16; 2 * LANES]; 2] {
        avx512! {
            let even = _mm512_mask_blend_epi8(HIGH_BYTES, self.0, _mm512_slli_epi16::<8>(high.0));
            let odd = _mm512_mask_blend_epi8(HIGH_BYTES, _mm512_srli_epi16::<8>(self.0), high.0);
            transmute::<[__m512i; 2], [[u16; 2 * LANES]; 2]>([even, odd])
        }
    }

    #[inline(always)]
    fn byte_as_float(self, byte: u32) -> Wide<__m512> {
        avx512! {
            let moved = _mm512_srl_epi32(self.0, _mm_cvtsi32_si128(8 * byte as i32));
            Wide(_mm512_cvtepi32_ps(_mm512_and_si512(moved, _mm512_set1_epi32(255))))
        }
    }
}
