//! The in-memory layout of every weight: panels of [`LANES`] rows, with one row in each lane.
//!
//! A panel is read from start to end, once for any number of tokens. The last panel of each matrix
//! is padded with rows of zeros. A panel of floats is one vector a column. A quantised one is:
//!
//! ```text
//! panel      = superblock...                           the columns that share a float scale
//! superblock = scales, [offsets], tile...              16 of each, in the type of `Scales`
//! tile       = [group scales], [group offsets], codes  32 columns; 16 bytes for each group
//! codes      = one plane for each power of two in the bit count, the widest and lowest first
//! ```
//!
//! A plane of `w` bits is `w` vectors of bytes. Quad `q`, which is columns `4q..4q + 4`, lies in
//! vector `q % w`, at bit `q / w * w` of each byte.

mod pack;
pub mod unpack;

use quantmill_quant::{Codes, Float, Scales, Shape};

use crate::isa::{BLOCK, LANES};
use crate::memory::HostBuffer;

/// A matrix, or a stack of them, repacked into panels.
pub struct PackedWeight {
    pub shape: Shape,
    pub layout: PanelLayout,
    memory: HostBuffer,
    /// The column factors of each matrix in turn, if the format has them.
    column_factors: Vec<f32>,
}

/// What a panel holds.
#[derive(Clone, Copy)]
pub enum PanelLayout {
    Floats(Float),
    Quantised(QuantLayout),
}

/// The structure of a quantised panel.
#[derive(Clone, Copy)]
pub struct QuantLayout {
    pub codes: Codes,
    pub scales: Scales,
    /// Superblocks in a panel.
    pub superblocks: usize,
    /// Tiles in a superblock.
    pub tiles: usize,
}

/// How a superblock's scales and offsets are stored. The discriminant is the size of one in bytes.
#[derive(Clone, Copy)]
enum ScaleType {
    /// The byte `e` stands for `2^(e - 128)`.
    Exponent = 1,
    F16 = 2,
    F32 = 4,
}

impl PackedWeight {
    /// Panels in each matrix.
    pub fn count(&self) -> usize {
        self.shape.rows.div_ceil(LANES)
    }

    pub fn panel(&self, matrix: usize, panel: usize) -> &[u8] {
        let length = self.layout.panel_bytes(self.shape.columns);
        &self.memory.as_slice()[(matrix * self.count() + panel) * length..][..length]
    }

    pub fn column_factors(&self, matrix: usize) -> Option<&[f32]> {
        self.column_factors.chunks(self.shape.columns).nth(matrix)
    }

    pub fn resident_bytes(&self) -> usize {
        self.memory.len() + size_of_val(self.column_factors.as_slice())
    }
}

impl PanelLayout {
    fn panel_bytes(self, columns: usize) -> usize {
        match self {
            Self::Floats(Float::F32) => columns * LANES * 4,
            Self::Floats(Float::F16 | Float::BF16) => columns * LANES * 2,
            Self::Quantised(quant) => {
                quant.superblocks * (quant.header_bytes() + quant.tiles * quant.tile_bytes())
            }
        }
    }
}

impl QuantLayout {
    /// Groups of columns in a tile, each with a scale of its own.
    fn groups(self) -> usize {
        match self.scales {
            Scales::Nested { group, .. } => BLOCK / group,
            Scales::Minifloat => 2,
            _ => 1,
        }
    }

    /// 1 if there are only scales, or 2 if there are also offsets.
    fn fields(self) -> usize {
        1 + usize::from(self.scales.has_offset())
    }

    /// The type that holds the format's scales exactly.
    fn scale_type(self) -> ScaleType {
        match self.scales {
            Scales::Single | Scales::Minifloat => ScaleType::F32,
            Scales::Nested { .. } if matches!(self.codes, Codes::Table(_)) => ScaleType::F32,
            Scales::PowerOfTwo => ScaleType::Exponent,
            Scales::Half { .. } | Scales::Nested { .. } | Scales::RowAndColumn => ScaleType::F16,
        }
    }

    fn is_nested(self) -> bool {
        matches!(self.scales, Scales::Nested { .. })
    }

    fn header_bytes(self) -> usize {
        self.scale_type() as usize * LANES * self.fields()
    }

    fn tile_bytes(self) -> usize {
        let has_factors = self.is_nested() || self.scales == Scales::Minifloat;
        let factors = if has_factors { self.groups() * self.fields() } else { 0 };
        LANES * (factors + BLOCK * usize::from(self.codes.bits()) / 8)
    }
}

/// If codes of `bits` bits have a plane of this `width`, the number of code bits below that plane.
#[inline(always)]
fn plane(bits: u32, width: u32) -> Option<u32> {
    (bits & width != 0).then_some(bits & !(2 * width - 1))
}
