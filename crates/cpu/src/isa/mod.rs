//! The SIMD interface between kernels and instruction sets.
//!
//! Vectors have [`LANES`] lanes on every processor, in however many registers that takes, so there
//! is one weight layout and one source for each kernel. Code that uses them must be inlined into
//! [`Isa::enter`], which is why it is all `#[inline(always)]`, closures too.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "x86_64")]
mod dot;
#[cfg(target_arch = "x86_64")]
mod e4m3;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;

use std::ops::{Add, BitOr, Div, Mul, Sub};

use bytemuck::{Pod, Zeroable};
use half::{bf16, f16};
use quantmill_quant::{Grid, Planes};

#[cfg(target_arch = "x86_64")]
pub use avx2::{Avx2, AvxVnni};
#[cfg(target_arch = "x86_64")]
pub use avx512::Avx512;
#[cfg(target_arch = "aarch64")]
pub use neon::Neon;
pub use portable::Portable;

/// Lanes in a vector, and so rows in a panel.
pub const LANES: usize = quantmill_quant::panels::LANES;

/// Columns that share one scale when activations are rounded to int8.
pub const BLOCK: usize = quantmill_quant::panels::TILE_COLUMNS;

/// Quads in a block. A quad is four adjacent columns, whose byte codes fill one 32-bit lane.
pub const QUADS: usize = BLOCK / 4;

/// Columns that share one scale in the int16 kernel.
pub const INT16_BLOCK: usize = 256;

/// A loop over the quads of a block that is certain to be unrolled.
macro_rules! for_each_quad {
    (|$quad:ident| $body:expr) => {
        for_each_quad!($quad, $body, 0 1 2 3 4 5 6 7)
    };
    ($quad:ident, $body:expr, $($index:literal)*) => {{
        $({
            let $quad: usize = $index;
            $body;
        })*
    }};
}
pub(crate) use for_each_quad;

/// A vector of floats in memory.
pub type Lanes = [f32; LANES];

/// An instruction set. A value exists only if the processor can run it.
pub trait Isa: Copy + Send + Sync + 'static {
    /// What `Caps::path` calls it.
    const NAME: &str;
    /// Whether it has [`Isa::accumulate_int16`] and [`Isa::fp8_as_int16`].
    const HAS_INT16_DOT: bool = false;
    type Floats: Floats;
    type Bytes: Bytes<Floats = Self::Floats>;

    /// Runs a kernel that is compiled for these instructions.
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R;

    fn splat(self, value: f32) -> Self::Floats;
    fn load(self, values: &Lanes) -> Self::Floats;
    fn load_f16(self, values: &[f16; LANES]) -> Self::Floats;
    fn load_bf16(self, values: &[bf16; LANES]) -> Self::Floats;
    fn load_i8(self, values: &[i8; LANES]) -> Self::Floats;
    fn load_bytes(self, bytes: &[u8; 4 * LANES]) -> Self::Bytes;

    /// A vector of the word that `word` finds for each lane. Separate loads beat the gather
    /// instructions, which are several times slower on AMD's processors and on many of Intel's.
    #[inline(always)]
    fn gather(self, word: impl Fn(usize) -> u32) -> Self::Bytes {
        let mut words = [0; LANES];
        for (lane, place) in words.iter_mut().enumerate() {
            *place = word(lane);
        }
        self.load_bytes(&bytemuck::cast(words))
    }

    /// Whether [`Isa::permute_grid`] and [`Isa::permute_fp8`] may be called, within
    /// [`Isa::enter_permuting`].
    #[inline(always)]
    fn permutes_bytes(self) -> bool {
        false
    }

    /// Like [`Isa::enter`], with the instructions that permute bytes.
    #[inline(always)]
    fn enter_permuting<R>(self, _kernel: impl FnOnce() -> R) -> R {
        unreachable!("{} gathers a grid's entries", Self::NAME)
    }

    /// A tile's codes in a signed grid, looked up in registers, and then in `table`.
    fn permute_grid<const LOOKUPS: usize>(
        self,
        _grid: &Grid,
        _tile: GridTile<LOOKUPS>,
        _table: &[u8; 16],
    ) -> [Self::Bytes; QUADS] {
        unreachable!("{} gathers a grid's entries", Self::NAME)
    }

    /// Hints that memory will be read soon. The address need not be valid.
    fn prefetch(self, address: *const u8);

    /// `sums[t] += tile · blocks[t]`, for codes of up to `BITS` bits.
    fn accumulate<const BITS: u32, const GROUPS: usize>(
        self,
        tile: &WeightTile<Self, GROUPS>,
        blocks: &[ActivationBlock],
        sums: &mut [Lanes],
    );

    /// The four columns of a quad of E4M3 floats, each as a [`Planes::minifloat_as_half`].
    #[inline(always)]
    fn fp8_as_halves(self, quad: &[u8; 4 * LANES]) -> [[f16; LANES]; 4] {
        let (words, mut columns) =
            (bytemuck::cast::<_, [u32; LANES]>(*quad), [[f16::ZERO; LANES]; 4]);
        for (byte, halves) in columns.iter_mut().enumerate() {
            for lane in 0..LANES {
                halves[lane] =
                    Planes::minifloat_as_half((u32::from_le(words[lane]) >> (8 * byte)) as u8);
            }
        }
        columns
    }

    /// 32 times each E4M3 float, rounded: bytes 0 and 2 of each lane, then bytes 1 and 3.
    fn fp8_as_int16(self, _codes: Self::Bytes) -> [CodePairs; 2] {
        unreachable!("{} multiplies float weights as floats", Self::NAME)
    }

    /// The same in fewer instructions, where [`Isa::permutes_bytes`].
    fn permute_fp8(self, _codes: Self::Bytes) -> [CodePairs; 2] {
        unreachable!("{} does not permute bytes", Self::NAME)
    }

    /// `sums[t] += scales * codes · blocks[t]`, for one block of a panel. Each of `runs` has `PAIRS`
    /// pairs of columns, and they start at pair `first` of the block.
    fn accumulate_int16<T, const PAIRS: usize>(
        self,
        _runs: &[T],
        _codes_of: impl Fn(&T) -> [CodePairs; PAIRS],
        _first: usize,
        _scales: &Lanes,
        _blocks: &[Int16Block],
        _sums: &mut [Lanes],
    ) {
        unreachable!("{} multiplies float weights as floats", Self::NAME)
    }
}

/// [`LANES`] floats.
pub trait Floats:
    Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    /// `self * factor + term`, with one rounding or two.
    fn mul_add(self, factor: Self, term: Self) -> Self;
    /// The lane-wise maximum. A NaN in `self` propagates, but one in `other` may be ignored.
    fn max(self, other: Self) -> Self;
    /// The lane-wise minimum, with the same treatment of NaN.
    fn min(self, other: Self) -> Self;
    /// Shifts the lowest bits of each lane up into its exponent.
    fn low_bits_as_exponent(self) -> Self;
    fn sum(self) -> f32;
    /// The highest lane, if none is NaN.
    fn max_lane(self) -> f32;
    fn to_array(self) -> Lanes;
    fn to_f16(self) -> [f16; LANES];
    /// Converts lanes that hold integers within the range of i8.
    fn to_i8(self) -> [i8; LANES];
}

/// [`LANES`] lanes of four bytes.
pub trait Bytes: Copy + BitOr<Output = Self> {
    type Floats;

    /// Moves `width` bits of every byte from bit `from` to bit `to`, and clears the others.
    fn field(self, width: u32, from: u32, to: u32) -> Self;
    /// Replaces every byte, which is below 16, with its entry in the table.
    fn look_up(self, table: &[u8; 16]) -> Self;
    /// Makes 16-bit numbers of these bytes and those of `high`. The first half of the result has
    /// those of bytes 0 and 2 of each lane in turn, and the second half those of bytes 1 and 3.
    fn widen(self, high: Self) -> [[u16; 2 * LANES]; 2];
    /// One of the four bytes of each lane.
    fn byte_as_float(self, byte: u32) -> Self::Floats;
}

/// [`LANES`] rows by [`BLOCK`] columns of a weight, in registers. The columns fall into `GROUPS`
/// equal groups, in which a weight is `scale * code + offset`.
pub struct WeightTile<I: Isa, const GROUPS: usize> {
    /// Unsigned codes, with one weight row in each lane.
    pub codes: [I::Bytes; QUADS],
    pub scales: [I::Floats; GROUPS],
    pub offsets: [I::Floats; GROUPS],
}

/// One tile's words in a superblock of a grid, as [`quantmill_quant::panels`] lays them out.
#[derive(Clone, Copy)]
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code, reason = "only x86 permutes grids"))]
pub struct GridTile<'a, const LOOKUPS: usize> {
    pub index: usize,
    pub low_bytes: &'a [[u8; 64]],
    pub high_bits: &'a [[[u8; 64]; LOOKUPS]],
    pub signs: &'a [u8; 64],
}

/// [`BLOCK`] activations, each `scale * code`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct ActivationBlock {
    /// From -127 to 127.
    pub codes: [[i8; 4]; QUADS],
    pub scale: f32,
    /// The sum of all the rounded activations. It is multiplied by the weight's offset.
    pub sum: f32,
    /// The same for each half.
    pub half_sums: [f32; 2],
}

/// [`INT16_BLOCK`] activations, each `scale * code`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Int16Block {
    pub codes: [[i16; 2]; INT16_BLOCK / 2],
    pub scale: f32,
}

/// Two columns of a panel as int16, the first in the low half of each lane.
#[derive(Clone, Copy)]
#[repr(align(64))]
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code, reason = "only x86 has the int16 kernel"))]
pub struct CodePairs(pub [u32; LANES]);

impl ActivationBlock {
    /// The sum of the activations in one of a tile's groups of columns.
    #[inline(always)]
    fn sum_of<const GROUPS: usize>(&self, group: usize) -> f32 {
        if GROUPS == 1 { self.sum } else { self.half_sums[group] }
    }
}

impl<I: Isa, const GROUPS: usize> WeightTile<I, GROUPS> {
    /// Adds one group's contribution to `sum`, given the integer dot product of the weight and
    /// activation codes.
    #[inline(always)]
    fn add_group(
        &self,
        isa: I,
        group: usize,
        dot: I::Floats,
        block: &ActivationBlock,
        sum: &mut Lanes,
    ) {
        let activations = block.sum_of::<GROUPS>(group);
        let shifted = self.offsets[group].mul_add(isa.splat(activations), isa.load(sum));
        *sum = dot.mul_add(self.scales[group] * isa.splat(block.scale), shifted).to_array();
    }
}
