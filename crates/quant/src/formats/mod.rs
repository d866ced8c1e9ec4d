//! The table of formats. Each has a module that states its block, splits it into planes and
//! packs it again.

pub(crate) mod bits;
pub(crate) mod float;
mod iq4_nl;
mod iq4_xs;
mod mxfp4;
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
mod q8_f32;

use std::fmt;
use std::str::FromStr;

use crate::{Error, Layout, Result, Shape};

macro_rules! formats {
    ($($(#[$doc:meta])* $variant:ident => $layout:path,)*) => {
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
                    $(Self::$variant => &$layout,)*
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
}

#[doc(hidden)]
impl Format {
    /// The format that GGUF files give this type id.
    pub fn from_ggml_id(id: u32) -> Option<Self> {
        Self::ALL.iter().copied().find(|format| format.layout().ggml_id == Some(id))
    }

    /// The size of a weight of this format and shape; `name` is for the error.
    pub fn bytes_of(self, name: &str, shape: Shape) -> Result<usize> {
        let layout = self.layout();
        if !shape.columns.is_multiple_of(layout.block_weights) {
            let (name, columns) = (name.into(), shape.columns);
            return Err(Error::RaggedBlock { name, format: self, columns });
        }
        let fields = |shape| if self == Self::Q8_2F { q8_2f::field_bytes(shape) } else { 0 };
        // Bounding the size as f64 also bounds `Shape::weights` and every format's size.
        [shape.stack, shape.rows, shape.columns]
            .into_iter()
            .try_fold(size_of::<f64>(), usize::checked_mul)
            .filter(|&widest| widest > 0)
            .map(|_| shape.weights() / layout.block_weights * layout.block_bytes)
            .map(|blocks| blocks + shape.stack * fields(shape))
            .ok_or_else(|| Error::BadShape { name: name.into(), shape })
    }

    pub(crate) fn names() -> String {
        Self::ALL.iter().map(|format| format.layout().name).collect::<Vec<_>>().join(", ")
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
