//! The table of formats. Each has a module that states its block, splits it into planes and
//! packs it again.

pub(crate) mod bits;
mod codebooks;
pub(crate) mod float;
pub(crate) mod fp8;
pub(crate) mod grouped;
pub(crate) mod iq1;
mod iq2;
mod iq3;
mod iq4_nl;
mod iq4_xs;
pub(crate) mod ladder;
mod mxfp4;
pub(crate) mod nvfp4;
mod q2_k;
mod q3_k;
mod q4_0;
mod q4_1;
mod q4_k;
mod q5_0;
mod q5_1;
mod q5_k;
mod q6_k;
mod q8_0;
pub(crate) mod q8_2f;
pub(crate) mod q8_f32;
mod ternary;

use std::fmt;
use std::str::FromStr;

use self::grouped::{with_halves, with_singles};
use crate::quantise::Quantiser;
use crate::{Codes, Encoding, Error, Grid, Layout, Planes, Result, Scales, Shape, Shift};

macro_rules! formats {
    ($($(#[$doc:meta])* $variant:ident => $layout:expr,)*) => {
        /// How a weight's numbers are stored.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[allow(non_camel_case_types, reason = "these are the names that files and users know")]
        #[non_exhaustive]
        pub enum Format {
            $($(#[$doc])* $variant,)*
        }

        impl Format {
            /// Every format.
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            /// Its block and encoding.
            #[doc(hidden)]
            pub fn layout(self) -> &'static Layout {
                match self {
                    $(Self::$variant => const { &$layout },)*
                }
            }
        }
    };
}

formats! {
    /// Single-precision floats.
    F32 => float::F32,
    /// Half-precision floats.
    F16 => float::F16,
    /// Brain floats.
    BF16 => float::BF16,
    /// 8 bits, with a scale for every 32 weights.
    Q8_0 => q8_0::LAYOUT,
    /// 8 bits, with an f32 scale for every 32 weights.
    Q8_F32 => q8_f32::LAYOUT,
    /// 8 bits, with a scale for each row and a factor for each column.
    Q8_2F => q8_2f::LAYOUT,
    /// 4 bits, with a scale for every 32 weights.
    Q4_0 => q4_0::LAYOUT,
    /// 4 bits, with a scale and an offset for every 32 weights.
    Q4_1 => q4_1::LAYOUT,
    /// 5 bits, with a scale for every 32 weights.
    Q5_0 => q5_0::LAYOUT,
    /// 5 bits, with a scale and an offset for every 32 weights.
    Q5_1 => q5_1::LAYOUT,
    /// 2 bits, with nested scales and offsets.
    Q2_K => q2_k::LAYOUT,
    /// 3 bits, with nested scales.
    Q3_K => q3_k::LAYOUT,
    /// 4 bits, with nested scales and offsets.
    Q4_K => q4_k::LAYOUT,
    /// 5 bits, with nested scales and offsets.
    Q5_K => q5_k::LAYOUT,
    /// 6 bits, with nested scales.
    Q6_K => q6_k::LAYOUT,
    /// 4-bit indices into a non-linear table, with a scale for every 32 weights.
    IQ4_NL => iq4_nl::LAYOUT,
    /// The table of IQ4_NL, with nested scales.
    IQ4_XS => iq4_xs::LAYOUT,
    /// 4-bit floats, with a power of two for every 32 weights.
    MXFP4 => mxfp4::LAYOUT,
    /// 4-bit floats, with an 8-bit float for every 16 weights.
    NVFP4 => nvfp4::LAYOUT,
    /// 1.56 bits, from a codebook.
    IQ1_S => iq1::S,
    /// 1.75 bits, from a codebook.
    IQ1_M => iq1::M,
    /// 2.06 bits, from a codebook.
    IQ2_XXS => iq2::XXS,
    /// 2.31 bits, from a codebook.
    IQ2_XS => iq2::XS,
    /// 2.56 bits, from a codebook.
    IQ2_S => iq2::S,
    /// 3.06 bits, from a codebook.
    IQ3_XXS => iq3::XXS,
    /// 3.44 bits, from a codebook.
    IQ3_S => iq3::S,
    /// Signs alone, with a scale for every 128 weights.
    Q1_0 => ternary::Q1_0,
    /// 2 bits, with a scale for every 64 weights.
    Q2_0 => ternary::Q2_0,
    /// Ternary weights, five to a byte, with a scale for every 256.
    TQ1_0 => ternary::TQ1_0,
    /// Ternary weights, four to a byte, with a scale for every 256.
    TQ2_0 => ternary::TQ2_0,
    /// 4 bits, with a rung of the row's ladder of scales for every 32 weights.
    Q4TP => ladder::Q4TP,
    /// 2 bits, with the ladder of Q4TP.
    Q2TP => ladder::Q2TP,
    /// 8-bit floats, with a scale for each matrix or each row.
    F8_E4M3 => fp8::BY_ROW,
    /// 8-bit floats, with an f32 scale for every 32 weights.
    F8_B32 => fp8::B32,
    /// 8-bit floats, with an f32 scale for every 64 weights.
    F8_B64 => fp8::B64,
    /// 8-bit floats, with an f32 scale for every 128 weights.
    F8_B128 => fp8::B128,
    /// 2 bits, with a scale for every 16 weights.
    S2_G16 => with_halves::<2, 16>("S2_G16", Shift::None),
    /// 2 bits, with a scale for every 32 weights.
    S2_G32 => with_halves::<2, 32>("S2_G32", Shift::None),
    /// 2 bits, with a scale for every 64 weights.
    S2_G64 => with_halves::<2, 64>("S2_G64", Shift::None),
    /// 2 bits, with a scale for every 128 weights.
    S2_G128 => with_halves::<2, 128>("S2_G128", Shift::None),
    /// 3 bits, with a scale for every 32 weights.
    S3_G32 => with_halves::<3, 32>("S3_G32", Shift::None),
    /// 4 bits, with a scale for every 16 weights.
    S4_G16 => with_halves::<4, 16>("S4_G16", Shift::None),
    /// 4 bits, with a scale for every 32 weights.
    S4_G32 => with_halves::<4, 32>("S4_G32", Shift::None),
    /// 4 bits, with a scale for every 64 weights.
    S4_G64 => with_halves::<4, 64>("S4_G64", Shift::None),
    /// 4 bits, with a scale for every 128 weights.
    S4_G128 => with_halves::<4, 128>("S4_G128", Shift::None),
    /// 2 bits, with a scale and a zero point for every 16 weights.
    Z2_G16 => with_halves::<2, 16>("Z2_G16", Shift::Zero),
    /// 2 bits, with a scale and a zero point for every 32 weights.
    Z2_G32 => with_halves::<2, 32>("Z2_G32", Shift::Zero),
    /// 2 bits, with a scale and a zero point for every 64 weights.
    Z2_G64 => with_halves::<2, 64>("Z2_G64", Shift::Zero),
    /// 2 bits, with a scale and a zero point for every 128 weights.
    Z2_G128 => with_halves::<2, 128>("Z2_G128", Shift::Zero),
    /// 3 bits, with a scale and a zero point for every 16 weights.
    Z3_G16 => with_halves::<3, 16>("Z3_G16", Shift::Zero),
    /// 3 bits, with a scale and a zero point for every 32 weights.
    Z3_G32 => with_halves::<3, 32>("Z3_G32", Shift::Zero),
    /// 3 bits, with a scale and a zero point for every 64 weights.
    Z3_G64 => with_halves::<3, 64>("Z3_G64", Shift::Zero),
    /// 3 bits, with a scale and a zero point for every 128 weights.
    Z3_G128 => with_halves::<3, 128>("Z3_G128", Shift::Zero),
    /// 4 bits, with a scale and a zero point for every 16 weights.
    Z4_G16 => with_halves::<4, 16>("Z4_G16", Shift::Zero),
    /// 4 bits, with a scale and a zero point for every 32 weights.
    Z4_G32 => with_halves::<4, 32>("Z4_G32", Shift::Zero),
    /// 4 bits, with a scale and a zero point for every 64 weights.
    Z4_G64 => with_halves::<4, 64>("Z4_G64", Shift::Zero),
    /// 4 bits, with a scale and a zero point for every 128 weights.
    Z4_G128 => with_halves::<4, 128>("Z4_G128", Shift::Zero),
    /// 8 bits, with a scale and a zero point for every 16 weights.
    Z8_G16 => with_halves::<8, 16>("Z8_G16", Shift::Zero),
    /// 8 bits, with a scale and a zero point for every 32 weights.
    Z8_G32 => with_halves::<8, 32>("Z8_G32", Shift::Zero),
    /// 8 bits, with a scale and a zero point for every 64 weights.
    Z8_G64 => with_halves::<8, 64>("Z8_G64", Shift::Zero),
    /// 2 bits, with a scale and an offset for every 32 weights.
    A2_G32 => with_halves::<2, 32>("A2_G32", Shift::Offset),
    /// 2 bits, with a scale and an offset for every 64 weights.
    A2_G64 => with_halves::<2, 64>("A2_G64", Shift::Offset),
    /// 2 bits, with a scale and an offset for every 128 weights.
    A2_G128 => with_halves::<2, 128>("A2_G128", Shift::Offset),
    /// 3 bits, with a scale and an offset for every 32 weights.
    A3_G32 => with_halves::<3, 32>("A3_G32", Shift::Offset),
    /// 3 bits, with a scale and an offset for every 64 weights.
    A3_G64 => with_halves::<3, 64>("A3_G64", Shift::Offset),
    /// 4 bits, with a scale and an offset for every 32 weights.
    A4_G32 => with_halves::<4, 32>("A4_G32", Shift::Offset),
    /// 4 bits, with a scale and an offset for every 64 weights.
    A4_G64 => with_halves::<4, 64>("A4_G64", Shift::Offset),
    /// 5 bits, with a scale and an offset for every 32 weights.
    A5_G32 => with_halves::<5, 32>("A5_G32", Shift::Offset),
    /// 5 bits, with a scale and an offset for every 64 weights.
    A5_G64 => with_halves::<5, 64>("A5_G64", Shift::Offset),
    /// 6 bits, with a scale and an offset for every 32 weights.
    A6_G32 => with_halves::<6, 32>("A6_G32", Shift::Offset),
    /// 6 bits, with a scale and an offset for every 64 weights.
    A6_G64 => with_halves::<6, 64>("A6_G64", Shift::Offset),
    /// 8 bits, with a scale and an offset for every 32 weights.
    A8_G32 => with_halves::<8, 32>("A8_G32", Shift::Offset),
    /// 8 bits, with a scale and an offset for every 64 weights.
    A8_G64 => with_halves::<8, 64>("A8_G64", Shift::Offset),
    /// 4 bits, with an f32 scale for every 16 weights.
    S4F_G16 => with_singles::<4, 16>("S4F_G16", Shift::None),
    /// 4 bits, with an f32 scale for every 32 weights.
    S4F_G32 => with_singles::<4, 32>("S4F_G32", Shift::None),
    /// 4 bits, with an f32 scale for every 64 weights.
    S4F_G64 => with_singles::<4, 64>("S4F_G64", Shift::None),
    /// 8 bits, with an f32 scale for every 32 weights.
    S8F_G32 => with_singles::<8, 32>("S8F_G32", Shift::None),
    /// 4 bits, with an f32 scale and a zero point for every 16 weights.
    Z4F_G16 => with_singles::<4, 16>("Z4F_G16", Shift::Zero),
    /// 4 bits, with an f32 scale and a zero point for every 32 weights.
    Z4F_G32 => with_singles::<4, 32>("Z4F_G32", Shift::Zero),
    /// 8 bits, with an f32 scale and a zero point for every 16 weights.
    Z8F_G16 => with_singles::<8, 16>("Z8F_G16", Shift::Zero),
    /// 2 bits, with an f32 scale and offset for every 32 weights.
    A2F_G32 => with_singles::<2, 32>("A2F_G32", Shift::Offset),
    /// 2 bits, with an f32 scale and offset for every 64 weights.
    A2F_G64 => with_singles::<2, 64>("A2F_G64", Shift::Offset),
    /// 2 bits, with an f32 scale and offset for every 128 weights.
    A2F_G128 => with_singles::<2, 128>("A2F_G128", Shift::Offset),
    /// 3 bits, with an f32 scale and offset for every 32 weights.
    A3F_G32 => with_singles::<3, 32>("A3F_G32", Shift::Offset),
    /// 3 bits, with an f32 scale and offset for every 64 weights.
    A3F_G64 => with_singles::<3, 64>("A3F_G64", Shift::Offset),
    /// 3 bits, with an f32 scale and offset for every 128 weights.
    A3F_G128 => with_singles::<3, 128>("A3F_G128", Shift::Offset),
    /// 4 bits, with an f32 scale and offset for every 32 weights.
    A4F_G32 => with_singles::<4, 32>("A4F_G32", Shift::Offset),
    /// 4 bits, with an f32 scale and offset for every 64 weights.
    A4F_G64 => with_singles::<4, 64>("A4F_G64", Shift::Offset),
    /// 4 bits, with an f32 scale and offset for every 128 weights.
    A4F_G128 => with_singles::<4, 128>("A4F_G128", Shift::Offset),
    /// 5 bits, with an f32 scale and offset for every 32 weights.
    A5F_G32 => with_singles::<5, 32>("A5F_G32", Shift::Offset),
    /// 5 bits, with an f32 scale and offset for every 64 weights.
    A5F_G64 => with_singles::<5, 64>("A5F_G64", Shift::Offset),
    /// 6 bits, with an f32 scale and offset for every 32 weights.
    A6F_G32 => with_singles::<6, 32>("A6F_G32", Shift::Offset),
    /// 6 bits, with an f32 scale and offset for every 64 weights.
    A6F_G64 => with_singles::<6, 64>("A6F_G64", Shift::Offset),
    /// 8 bits, with an f32 scale and offset for every 32 weights.
    A8F_G32 => with_singles::<8, 32>("A8F_G32", Shift::Offset),
    /// 8 bits, with an f32 scale and offset for every 64 weights.
    A8F_G64 => with_singles::<8, 64>("A8F_G64", Shift::Offset),
}

/// The scales that follow all codes of a matrix, in a format that does not keep them in its blocks.
pub(crate) struct TrailingScales {
    pub bytes: fn(Shape) -> usize,
    /// Appends the scales of one row to the planes.
    pub split: fn(&[u8], Shape, usize, &mut Planes),
}

#[doc(hidden)]
impl Format {
    /// The IQ, ternary and 1-bit formats, which are chosen in order to fit. No back end widens them
    /// by more than 15%.
    pub const SMALL: [Self; 13] = {
        use Format::*;
        [
            IQ4_NL, IQ4_XS, IQ3_S, IQ3_XXS, IQ2_S, IQ2_XS, IQ2_XXS, IQ1_M, IQ1_S, TQ2_0, TQ1_0,
            Q2_0, Q1_0,
        ]
    };

    /// The formats that costly tests run. The others only pair codes and scales that these have.
    pub fn sampled() -> impl Iterator<Item = Self> {
        Self::ALL.iter().copied().filter(|format| match format {
            Self::S4_G64 | Self::Z4_G16 | Self::Z4_G128 | Self::A8_G32 | Self::A4F_G128 => true,
            Self::F8_B64 => false,
            _ => !format.is_grouped(),
        })
    }

    /// Whether it is one of those that checkpoints' integer codes are repacked into.
    pub fn is_grouped(self) -> bool {
        use Scales::{Grouped, Single};
        matches!(self.layout().encoding, Encoding::Quantised(_, Grouped { .. } | Single { .. }))
            && !matches!(self, Self::Q8_F32 | Self::Q4TP | Self::Q2TP)
    }

    /// Whether it is one of those that quantised checkpoints are repacked into.
    pub fn is_from_checkpoints(self) -> bool {
        self == Self::NVFP4
            || self.is_grouped()
            || matches!(self.layout().encoding, Encoding::Fp8 { .. })
    }

    /// Whether its rows have scales apart from its bytes, which [`crate::Packed::scaled`] sets.
    pub fn has_row_scales(self) -> bool {
        matches!(self, Self::NVFP4 | Self::F8_E4M3)
            || matches!(self.layout().encoding, Encoding::Quantised(_, Scales::Grouped { .. }))
    }

    /// Whether its bytes are nothing but blocks, so that those can be reordered.
    pub fn is_only_blocks(self) -> bool {
        self.trailing_scales().is_none()
    }

    /// The format that GGUF files give this type id.
    pub fn from_ggml_id(id: u32) -> Option<Self> {
        Self::ALL.iter().copied().find(|format| format.layout().ggml_id == Some(id))
    }

    /// The size of a weight of this format and shape; `name` is for the error.
    pub fn bytes_of(self, name: &str, shape: Shape) -> Result<usize> {
        let Some(row_bytes) = self.layout().row_bytes(shape.columns) else {
            let (name, columns) = (name.into(), shape.columns);
            return Err(Error::RaggedBlock { name, format: self, columns });
        };
        let fields = |shape| self.trailing_scales().map_or(0, |fields| (fields.bytes)(shape));
        // Bounding the size as f64 also bounds `Shape::weights` and every format's size.
        [shape.stack, shape.rows, shape.columns]
            .into_iter()
            .try_fold(size_of::<f64>(), usize::checked_mul)
            .filter(|&widest| widest > 0)
            .map(|_| shape.stack * shape.rows * row_bytes)
            .map(|blocks| blocks + shape.stack * fields(shape))
            .ok_or_else(|| Error::BadShape { name: name.into(), shape })
    }

    /// The codebook that its codes come from, if it has one.
    pub fn grid(self) -> Option<&'static Grid> {
        match self.layout().encoding {
            Encoding::Quantised(Codes::Grid(grid), _) => Some(grid),
            _ => None,
        }
    }

    pub(crate) fn trailing_scales(self) -> Option<TrailingScales> {
        match self {
            Self::Q8_2F => Some(q8_2f::TRAILING_SCALES),
            Self::Q4TP => Some(ladder::Q4TP_TRAILING_SCALES),
            Self::Q2TP => Some(ladder::Q2TP_TRAILING_SCALES),
            _ => None,
        }
    }

    /// The smallest format to which [`crate::Packed::quantise`] converts both without loss.
    pub fn common(self, other: Self) -> Self {
        match self == other {
            true => self,
            false if self.fits_q8_f32() && other.fits_q8_f32() => Self::Q8_F32,
            false => Self::F32,
        }
    }

    /// Whether each run of 32 weights is i8 values times one scale, which Q8_F32 holds exactly.
    pub(crate) fn fits_q8_f32(self) -> bool {
        use Scales::{Block, Half, Nested, PowerOfTwo, Single};
        matches!(
            self.layout().encoding,
            Encoding::Quantised(
                _,
                Half { offset: false }
                    | Block
                    | Single { group: 32.., shift: Shift::None }
                    | PowerOfTwo
                    | Nested { group: 32, offset: false }
            )
        )
    }

    /// Whether [`crate::Packed::quantise`] can make it from other formats.
    pub fn has_quantiser(self) -> bool {
        !matches!(self.layout().quantiser, Quantiser::None)
    }

    pub(crate) fn names(wanted: fn(Self) -> bool) -> String {
        let formats = Self::ALL.iter().filter(|&&format| wanted(format));
        formats.map(|format| format.layout().name).collect::<Vec<_>>().join(", ")
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.layout().name)
    }
}

impl FromStr for Format {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let known = |format: &Self| format.layout().name.eq_ignore_ascii_case(name);
        Self::ALL.iter().copied().find(known).ok_or_else(|| Error::UnknownFormat(name.into()))
    }
}
