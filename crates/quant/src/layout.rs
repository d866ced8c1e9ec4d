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
    /// Weights in one block. A row is a whole number of blocks.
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

/// How a format stores its weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Encoding {
    /// Little-endian floats, as they are.
    Float(Float),
    /// Codes times scales: see [`Planes`].
    Quantised(Codes, Scales),
}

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

    /// The integer that `code` stands for.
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
    /// One f32 scale for every 32 weights.
    Single,
    /// One power of two a block, anywhere in f32's range.
    PowerOfTwo,
    /// One f16 scale for the whole row, which may have any length. Each matrix also has
    /// [`crate::Packed::column_factors`] of its own.
    RowAndColumn,
    /// One f32 scale for the whole row, times one of [`Planes::minifloats`] for every 16 weights.
    Minifloat,
    /// One f16 scale a block, times a small integer for each group within it. With a table
    /// or a grid, the scale may be an f16 times a power of two.
    Nested {
        /// Weights in one group.
        group: usize,
        /// Whether offsets come with the scales, nested in the same way.
        offset: bool,
    },
}

impl Scales {
    /// Whether weights have an offset as well as a scale.
    pub fn has_offset(self) -> bool {
        matches!(self, Self::Half { offset: true } | Self::Nested { offset: true, .. })
    }
}
