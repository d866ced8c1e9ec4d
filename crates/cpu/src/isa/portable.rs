//! Plain arrays, which the compiler vectorises as far as the build's target allows.

use std::ops::{Add, BitOr, Div, Mul, Sub};

use bytemuck::cast;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::{ActivationBlock, Bytes, Floats, Isa, LANES, Lanes, QUADS, WeightTile};

/// Any processor.
#[derive(Clone, Copy)]
pub struct Portable;

#[derive(Clone, Copy)]
pub struct Array<T>([T; LANES]);

impl<T: Copy> Array<T> {
    #[inline(always)]
    fn zip(mut self, other: Self, op: impl Fn(T, T) -> T) -> Self {
        for lane in 0..LANES {
            self.0[lane] = op(self.0[lane], other.0[lane]);
        }
        self
    }

    /// Folds halves onto each other, which vectorises where a running total would not.
    #[inline(always)]
    fn reduce(mut self, op: impl Fn(T, T) -> T) -> T {
        for width in [8, 4, 2, 1] {
            for lane in 0..width {
                self.0[lane] = op(self.0[lane], self.0[lane + width]);
            }
        }
        self.0[0]
    }
}

impl Isa for Portable {
    const NAME: &str = "portable";
    type Floats = Array<f32>;
    type Bytes = Array<u32>;

    #[inline(never)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Array<f32> {
        Array([value; LANES])
    }

    #[inline(always)]
    fn load(self, values: &Lanes) -> Array<f32> {
        Array(*values)
    }

    #[inline(always)]
    fn load_f16(self, values: &[f16; LANES]) -> Array<f32> {
        let mut wide = [0.0; LANES];
        values.convert_to_f32_slice(&mut wide);
        Array(wide)
    }

    #[inline(always)]
    fn load_bf16(self, values: &[bf16; LANES]) -> Array<f32> {
        Array(values.map(|value| f32::from_bits(u32::from(value.to_bits()) << 16)))
    }

    #[inline(always)]
    fn load_i8(self, values: &[i8; LANES]) -> Array<f32> {
        Array(values.map(f32::from))
    }

    #[inline(always)]
    fn load_bytes(self, bytes: &[u8; 4 * LANES]) -> Array<u32> {
        Array(cast(*bytes))
    }

    #[inline(always)]
    fn prefetch(self, _: *const u8) {}

    #[inline(always)]
    fn accumulate<const BITS: u32, const GROUPS: usize>(
        self,
        tile: &WeightTile<Self, GROUPS>,
        blocks: &[ActivationBlock],
        sums: &mut [Lanes],
    ) {
        // 8-bit codes would overflow i16 sums at once, so they are split into two nibbles.
        let (width, parts) = if BITS == 8 { (4, 2) } else { (BITS, 1) };
        let depth = (128 >> width).min(QUADS / GROUPS);
        let mut codes = [[[[0; 2 * LANES]; 2]; QUADS]; 2];
        for (part, codes) in (0..parts).zip(&mut codes) {
            for (codes, quad) in codes.iter_mut().zip(&tile.codes) {
                let pairs: [i16; 2 * LANES] = cast(quad.field(width, width * part, 0).0);
                for (at, pair) in pairs.into_iter().enumerate() {
                    (codes[0][at], codes[1][at]) = (pair & 255, pair >> 8);
                }
            }
        }
        for (block, sum) in blocks.iter().zip(sums) {
            for group in 0..GROUPS {
                let mut dots = [0; LANES];
                for first in (group * QUADS / GROUPS..(group + 1) * QUADS / GROUPS).step_by(depth) {
                    for (part, codes) in (0..parts).zip(&codes) {
                        let quads = first..first + depth;
                        add_dots(&codes[quads.clone()], &block.codes[quads], 4 * part, &mut dots);
                    }
                }
                tile.add_group(self, group, Array(dots.map(|dot| dot as f32)), block, sum);
            }
        }
    }
}

/// Adds each row's products, shifted left, to its dot product. For each quad, `codes` has every
/// row's first and third code, then its second and fourth: every target can multiply i16 lanes.
#[inline(never)]
fn add_dots(
    codes: &[[[i16; 2 * LANES]; 2]],
    quads: &[[i8; 4]],
    shift: u32,
    dots: &mut [i32; LANES],
) {
    let mut sums = [0; 2 * LANES];
    for (codes, &quad) in codes.iter().zip(quads) {
        let pairs: [i16; 2 * LANES] = cast([cast::<_, u32>(quad); LANES]);
        for at in 0..2 * LANES {
            sums[at] += codes[0][at] * (pairs[at] << 8 >> 8) + codes[1][at] * (pairs[at] >> 8);
        }
    }
    for (dot, pair) in dots.iter_mut().zip(cast::<_, [i32; LANES]>(sums)) {
        *dot += ((pair << 16 >> 16) + (pair >> 16)) << shift;
    }
}

macro_rules! operators {
    ($($name:ident::$method:ident for $lane:ty),*) => {$(
        impl $name for Array<$lane> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                self.zip(other, $name::$method)
            }
        }
    )*};
}

operators!(Add::add for f32, Sub::sub for f32, Mul::mul for f32, Div::div for f32);
operators!(BitOr::bitor for u32);

impl Floats for Array<f32> {
    #[inline(always)]
    fn mul_add(self, factor: Self, term: Self) -> Self {
        // Where the target has no such instruction, `f32::mul_add` is a slow library call.
        self * factor + term
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        self.zip(other, |a, b| if b > a { b } else { a })
    }

    #[inline(always)]
    fn min(self, other: Self) -> Self {
        self.zip(other, |a, b| if b < a { b } else { a })
    }

    #[inline(always)]
    fn low_bits_as_exponent(self) -> Self {
        Self(self.0.map(|lane| f32::from_bits(lane.to_bits() << 23)))
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        self.reduce(f32::add)
    }

    #[inline(always)]
    fn max_lane(self) -> f32 {
        self.reduce(f32::max)
    }

    #[inline(always)]
    fn to_array(self) -> Lanes {
        self.0
    }

    #[inline(always)]
    fn to_f16(self) -> [f16; LANES] {
        let mut narrow = [f16::ZERO; LANES];
        narrow.convert_from_f32_slice(&self.0);
        narrow
    }

    #[inline(always)]
    fn to_i8(self) -> [i8; LANES] {
        self.0.map(|lane| lane as i8)
    }
}

impl Bytes for Array<u32> {
    type Floats = Array<f32>;

    #[inline(always)]
    fn field(self, width: u32, from: u32, to: u32) -> Self {
        let mask = 0x0101_0101 * ((1 << width) - 1);
        Self(self.0.map(|lane| (lane >> from & mask) << to))
    }

    #[inline(always)]
    fn look_up(self, table: &[u8; 16]) -> Self {
        let entry = |index: u8| table[usize::from(index & 15)];
        Self(self.0.map(|lane| u32::from_le_bytes(lane.to_le_bytes().map(entry))))
    }

    #[inline(always)]
    fn widen(self, high: Self) -> [[u16; 2 * LANES]; 2] {
        let half = |byte: u32| -> [u32; LANES] {
            let bytes = |lane: u32| lane >> (8 * byte) & 0x00ff_00ff;
            std::array::from_fn(|lane| bytes(self.0[lane]) | bytes(high.0[lane]) << 8)
        };
        cast([half(0), half(1)])
    }

    #[inline(always)]
    fn byte_as_float(self, byte: u32) -> Array<f32> {
        Array(self.0.map(|lane| f32::from((lane >> (8 * byte)) as u8)))
    }
}
