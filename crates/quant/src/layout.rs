//! The vocabulary in which formats describe themselves.

use crate::quantise::Quantiser;
use crate::{Grid, Planes};

/// Everything there is to know about one format.
#[derive(Debug)]
pub struct Layout {
    /// The name that users know it by.
    pub name: &'static str,
    /// Its type id in GGUF files.
    pub ggml_id: Option<u32>,
    /// Weights in one block. A row is a whole number of blocks, but see [`Layout::row_bytes`].
    pub block_weights: usize,
    /// Bytes in one block.
    pub block_bytes: usize,
    /// What the bytes mean.
    pub encoding: Encoding,
    /// Where in a block its scale starts, and its offset right after.
    pub(crate) scale_at: usize,
    /// Appends one block to the planes, or a whole row if a block is one weight.
    pub(crate) split: fn(&[u8], &mut Planes),
    /// How floats become this format.
    pub(crate) quantiser: Quantiser,
}

impl Layout {
    /// The size of a block or, if a block has two groups that each start with a scale, of a group.
    pub fn group_bytes(&self) -> usize {
        let Encoding::Quantised(_, scales) = self.encoding else { return self.block_bytes };
        self.block_bytes / scales.grouping().map_or(1, |(group, _)| self.block_weights / group)
    }

    /// The size of the blocks of a row, if a row can have so many weights. Only a row of FP8 may end
    /// in a partial block.
    pub fn row_bytes(&self, columns: usize) -> Option<usize> {
        let whole = (columns / self.block_weights).saturating_mul(self.block_bytes);
        match (columns % self.block_weights, self.encoding) {
            (0, _) => Some(whole),
            (rest, Encoding::Fp8 { .. }) => Some(whole.saturating_add(size_of::<f32>() + rest)),
            _ => None,
        }
    }
}

/// How a format stores its weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Encoding {
    /// Little-endian floats, as they are.
    Float(Float),
    /// Codes times scales: see [`Planes`].
    Quantised(Codes, Scales),
    /// E4M3 floats times f32 scales. [`Planes`] has them as minifloats.
    Fp8 {
        /// The weights that share a scale, unless those are the whole row. It divides [`FP8_BLOCK`].
        block: Option<usize>,
    },
}

/// The widest block of FP8, which is also the usual one.
pub const FP8_BLOCK: usize = 128;

/// A floating-point type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Float {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// The top half of an f32.
    BF16,
}

/// What a weight's unsigned code stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Codes {
    /// The integer `code - zero`.
    Integer {
        /// Width of a code, from 1 to 8.
        bits: u8,
        /// The code that means 0.
        zero: u8,
    },
    /// A 4-bit index into a table.
    Table(&'static [i8; 16]),
    /// One bit: -1 if it is clear, and 1 if it is set.
    Signs,
    /// A 4-bit index into the values of a grid, which stores the codes of several weights as one of
    /// [`Planes::indices`]. Its scales are nested, and their factors are odd numbers below 32.
    Grid(&'static Grid),
}

impl Codes {
    /// Width of one code.
    pub fn bits(self) -> u8 {
        match self {
            Self::Integer { bits, .. } => bits,
            Self::Table(_) | Self::Grid(_) => 4,
            Self::Signs => 1,
        }
    }

    /// The integer that `code` stands for, in a format whose integers fit.
    #[inline]
    pub fn value(self, code: u8) -> i8 {
        match self {
            Self::Integer { zero, .. } => code.wrapping_sub(zero) as i8,
            Self::Table(values) | Self::Grid(Grid { values, .. }) => values[usize::from(code & 15)],
            Self::Signs => 2 * (code & 1) as i8 - 1,
        }
    }
}

/// How codes are scaled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scales {
    /// One f16 scale for every 32 weights.
    Half {
        /// Whether an f16 offset comes with it.
        offset: bool,
    },
    /// One f16 scale for a block of 64 weights or more.
    Block,
    /// One f32 scale for each group.
    Single {
        /// Weights in one group: 16, 32, 64 or 128.
        group: usize,
        /// What comes with it. An offset is an f32 too.
        shift: Shift,
    },
    /// One power of two a block, anywhere in f32's range.
    PowerOfTwo,
    /// One f16 scale for the whole row, which may have any length. Each matrix also has
    /// [`crate::Packed::column_factors`] of its own.
    RowAndColumn,
    /// One f32 scale for the whole row, times one of [`Planes::minifloats`] for every 16 weights.
    Minifloat,
    /// One f32 scale for the whole row, times one of [`Planes::halves`] for each group.
    Grouped {
        /// Weights in one group: 16, 32, 64 or 128.
        group: usize,
        /// What comes with it. An offset is an f16 too, which the row's scale also multiplies.
        shift: Shift,
    },
    /// One f16 scale a block, times a small integer for each group within it. With a table
    /// or a grid, the scale may be an f16 times a power of two.
    Nested {
        /// Weights in one group.
        group: usize,
        /// Whether offsets come with the scales, nested in the same way.
        offset: bool,
    },
}

/// What moves the levels of a group of [`Scales::Single`] or [`Scales::Grouped`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Shift {
    /// Nothing: the group has only a scale.
    None,
    /// An offset, which is added to each weight. Groups of 16 have none.
    Offset,
    /// A zero point, which is a byte that is subtracted from each code.
    Zero,
}

impl Scales {
    /// One f32 scale for every 32 weights.
    pub(crate) const SINGLE: Self = Self::Single { group: 32, shift: Shift::None };

    /// The size of a group and its shift, with [`Self::Single`] or [`Self::Grouped`].
    #[inline]
    pub fn grouping(self) -> Option<(usize, Shift)> {
        match self {
            Self::Single { group, shift } | Self::Grouped { group, shift } => Some((group, shift)),
            _ => None,
        }
    }

    /// Whether offsets are stored beside the scales.
    #[inline]
    pub fn stores_offsets(self) -> bool {
        matches!(self, Self::Half { offset: true } | Self::Nested { offset: true, .. })
            || matches!(self.grouping(), Some((_, Shift::Offset)))
    }

    /// Whether offsets follow from zero points instead.
    #[inline]
    pub fn has_zero_points(self) -> bool {
        matches!(self.grouping(), Some((_, Shift::Zero)))
    }

    /// Whether weights have an offset as well as a scale, in either way.
    pub fn has_offset(self) -> bool {
        self.stores_offsets() || self.has_zero_points()
    }
}
