//! NEON with `sdot`. A vector is four registers.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};
use std::ops::{Add, BitOr, Div, Mul, Sub};

use bytemuck::cast;
use half::{bf16, f16};

use super::{ActivationBlock, Bytes, Floats, Isa, LANES, Lanes, QUADS, WeightTile, for_each_quad};

/// Proof that the processor has the instructions.
#[derive(Clone, Copy)]
pub struct Neon(());

/// Four registers of four lanes. Only a [`Neon`] can create one, so it too proves that the
/// instructions exist.
#[derive(Clone, Copy)]
pub struct Quarters<T>([T; 4]);

/// Uses instructions that touch no memory.
macro_rules! neon {
    ($($body:tt)*) => {{
        // SAFETY: every use has a `Neon` or a `Quarters` at hand, so the instructions exist.
        unsafe { $($body)* }
    }};
}

/// Builds [`Quarters`] by evaluating an expression with `$at` from 0 to 3.
macro_rules! quarters {
    (|$at:ident| $body:expr) => {
        quarters!($at, $body, 0 1 2 3)
    };
    ($at:ident, $body:expr, $($index:literal)*) => {
        neon!(Quarters([$({
            let $at: usize = $index;
            $body
        }),*]))
    };
}

impl Neon {
    pub fn detect() -> Option<Self> {
        let present =
            is_aarch64_feature_detected!("dotprod") && is_aarch64_feature_detected!("fp16");
        present.then_some(Self(()))
    }

    /// [`Isa::accumulate`] for the eight rows from quarter `FIRST` on. A whole tile's codes would
    /// take all 32 registers, and half leaves room for a token.
    #[inline(always)]
    fn accumulate_half<const FIRST: usize, const GROUPS: usize>(
        self,
        tile: &WeightTile<Self, GROUPS>,
        blocks: &[ActivationBlock],
        sums: &mut [Lanes],
    ) {
        for (block, sum) in blocks.iter().zip(sums) {
            let (inputs, sums): ([int8x16_t; 2], _) = (cast(block.codes), sum.as_chunks_mut().0);
            for quarter in [FIRST, FIRST + 1] {
                let mut dots: [int32x4_t; GROUPS] = [cast([0; 4]); GROUPS];
                for_each_quad!(|quad| {
                    let (dots, codes) = (&mut dots[quad * GROUPS / QUADS], tile.codes[quad]);
                    *dots =
                        neon!(add_dot(*dots, cast(codes.0[quarter]), inputs[quad / 4], quad % 4));
                });
                for (group, dots) in dots.into_iter().enumerate() {
                    let (scale, offset) =
                        (tile.scales[group].0[quarter], tile.offsets[group].0[quarter]);
                    let sum = cast::<[f32; 4], _>(sums[quarter]);
                    sums[quarter] = neon! {
                        let shifted = vfmaq_n_f32(sum, offset, block.sum_of::<GROUPS>(group));
                        let scale = vmulq_n_f32(scale, block.scale);
                        cast(vfmaq_f32(shifted, vcvtq_f32_s32(dots), scale))
                    };
                }
            }
        }
    }
}

/// Adds the dot product of each lane's codes with one lane of `inputs`. Stable Rust has no
/// intrinsic for it.
#[target_feature(enable = "dotprod")]
#[inline]
fn add_dot(mut sums: int32x4_t, codes: int8x16_t, inputs: int8x16_t, lane: usize) -> int32x4_t {
    macro_rules! sdot {
        ($lane:literal) => {
            neon!(asm!(
                "sdot {:v}.4s, {:v}.16b, {:v}.4b[{}]",
                inout(vreg) sums, in(vreg) codes, in(vreg) inputs, const $lane,
                options(pure, nomem, nostack, preserves_flags),
            ))
        };
    }
    match lane {
        0 => sdot!(0),
        1 => sdot!(1),
        2 => sdot!(2),
        _ => sdot!(3),
    }
    sums
}

impl Isa for Neon {
    const NAME: &str = "neon-dot";
    type Floats = Quarters<float32x4_t>;
    type Bytes = Quarters<uint8x16_t>;

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "dotprod,fp16")]
        #[inline(never)]
        fn enabled<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        neon!(enabled(kernel))
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Self::Floats {
        Quarters([neon!(vdupq_n_f32(value)); 4])
    }

    #[inline(always)]
    fn load(self, values: &Lanes) -> Self::Floats {
        Quarters(cast(*values))
    }

    #[inline(always)]
    fn load_f16(self, values: &[f16; LANES]) -> Self::Floats {
        let halves: [uint16x8_t; 2] = cast(*values);
        quarters!(|at| vcvt_f32_f16(vreinterpret_f16_u16(half_of(halves, at))))
    }

    #[inline(always)]
    fn fp8_as_halves(self, quad: &[u8; 4 * LANES]) -> [[f16; LANES]; 4] {
        // SAFETY: it reads the 64 bytes of `quad`, and deals them out to four registers.
        let int8x16x4_t(a, b, c, d) = unsafe { vld4q_s8(quad.as_ptr().cast()) };
        let columns = quarters!(|at| {
            let (codes, mask) = ([a, b, c, d][at], vdupq_n_s16(!0x4000));
            let (low, high) = (vshll_n_s8::<7>(vget_low_s8(codes)), vshll_high_n_s8::<7>(codes));
            [vandq_s16(low, mask), vandq_s16(high, mask)]
        });
        cast(columns.0)
    }

    #[inline(always)]
    fn load_bf16(self, values: &[bf16; LANES]) -> Self::Floats {
        let halves: [uint16x8_t; 2] = cast(*values);
        quarters!(|at| vreinterpretq_f32_u32(vshll_n_u16(half_of(halves, at), 16)))
    }

    #[inline(always)]
    fn load_i8(self, values: &[i8; LANES]) -> Self::Floats {
        let bytes: int8x16_t = cast(*values);
        let words = neon!([cast(vmovl_s8(vget_low_s8(bytes))), cast(vmovl_high_s8(bytes))]);
        quarters!(|at| vcvtq_f32_s32(vmovl_s16(cast(half_of(words, at)))))
    }

    #[inline(always)]
    fn load_bytes(self, bytes: &[u8; 4 * LANES]) -> Self::Bytes {
        Quarters(cast(*bytes))
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        neon!(asm!(
            "prfm pldl1keep, [{}]",
            in(reg) address.addr(),
            options(nomem, nostack, preserves_flags),
        ));
    }

    #[inline(always)]
    fn accumulate<const BITS: u32, const GROUPS: usize>(
        self,
        tile: &WeightTile<Self, GROUPS>,
        blocks: &[ActivationBlock],
        sums: &mut [Lanes],
    ) {
        let mut tile = WeightTile { ..*tile };
        // `sdot` takes signed bytes, so subtract 128 from 8-bit codes and compensate in the
        // offsets.
        if BITS == 8 {
            for codes in &mut tile.codes {
                *codes = quarters!(|at| veorq_u8(codes.0[at], vdupq_n_u8(128)));
            }
            for (offset, scale) in tile.offsets.iter_mut().zip(tile.scales) {
                *offset = scale.mul_add(self.splat(128.0), *offset);
            }
        }
        self.accumulate_half::<0, GROUPS>(&tile, blocks, sums);
        self.accumulate_half::<2, GROUPS>(&tile, blocks, sums);
    }
}

/// Extracts one quarter from sixteen 16-bit lanes.
#[inline(always)]
fn half_of(registers: [uint16x8_t; 2], quarter: usize) -> uint16x4_t {
    let register = registers[quarter / 2];
    neon!(if quarter.is_multiple_of(2) { vget_low_u16(register) } else { vget_high_u16(register) })
}

macro_rules! operators {
    ($($name:ident::$method:ident for $register:ty => $intrinsic:ident,)*) => {$(
        impl $name for Quarters<$register> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                quarters!(|at| $intrinsic(self.0[at], other.0[at]))
            }
        }
    )*};
}

operators! {
    Add::add for float32x4_t => vaddq_f32,
    Sub::sub for float32x4_t => vsubq_f32,
    Mul::mul for float32x4_t => vmulq_f32,
    Div::div for float32x4_t => vdivq_f32,
    BitOr::bitor for uint8x16_t => vorrq_u8,
}

impl Floats for Quarters<float32x4_t> {
    #[inline(always)]
    fn mul_add(self, factor: Self, term: Self) -> Self {
        quarters!(|at| vfmaq_f32(term.0[at], self.0[at], factor.0[at]))
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        quarters!(|at| vmaxq_f32(self.0[at], other.0[at]))
    }

    #[inline(always)]
    fn min(self, other: Self) -> Self {
        quarters!(|at| vminq_f32(self.0[at], other.0[at]))
    }

    #[inline(always)]
    fn low_bits_as_exponent(self) -> Self {
        quarters!(|at| cast(vshlq_n_u32(cast(self.0[at]), 23)))
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        let [a, b, c, d] = self.0;
        neon!(vaddvq_f32(vaddq_f32(vaddq_f32(a, b), vaddq_f32(c, d))))
    }

    #[inline(always)]
    fn max_lane(self) -> f32 {
        let [a, b, c, d] = self.0;
        neon!(vmaxvq_f32(vmaxq_f32(vmaxq_f32(a, b), vmaxq_f32(c, d))))
    }

    #[inline(always)]
    fn to_array(self) -> Lanes {
        cast(self.0)
    }

    #[inline(always)]
    fn to_f16(self) -> [f16; LANES] {
        cast(quarters!(|at| vreinterpret_u16_f16(vcvt_f16_f32(self.0[at]))).0)
    }

    #[inline(always)]
    fn to_i8(self) -> [i8; LANES] {
        let [a, b, c, d] = quarters!(|at| vreinterpretq_s16_s32(vcvtq_s32_f32(self.0[at]))).0;
        cast(neon!(vuzp1q_s8(cast(vuzp1q_s16(a, b)), cast(vuzp1q_s16(c, d)))))
    }
}

impl Bytes for Quarters<uint8x16_t> {
    type Floats = Quarters<float32x4_t>;

    #[inline(always)]
    fn field(self, width: u32, from: u32, to: u32) -> Self {
        let (mask, left) = ((((1 << width) - 1) << to) as u8, to as i8 - from as i8);
        quarters!(|at| vandq_u8(vshlq_u8(self.0[at], vdupq_n_s8(left)), vdupq_n_u8(mask)))
    }

    #[inline(always)]
    fn look_up(self, table: &[u8; 16]) -> Self {
        quarters!(|at| vqtbl1q_u8(cast(*table), self.0[at]))
    }

    #[inline(always)]
    fn widen(self, high: Self) -> [[u16; 2 * LANES]; 2] {
        let even: Self = quarters!(|at| vtrn1q_u8(self.0[at], high.0[at]));
        let odd: Self = quarters!(|at| vtrn2q_u8(self.0[at], high.0[at]));
        cast([even.0, odd.0])
    }

    #[inline(always)]
    fn byte_as_float(self, byte: u32) -> Self::Floats {
        quarters!(|at| {
            let moved = vshlq_u32(cast(self.0[at]), vdupq_n_s32(-8 * byte as i32));
            vcvtq_f32_u32(vandq_u32(moved, vdupq_n_u32(255)))
        })
    }
}
