//! The layout of a weight in device memory, which decode and prefill both read.
//!
//! A matrix is cut into strips of 16 rows, and a strip into tiles of 64 columns. A tile is stored
//! in the fragment order of the tensor cores' operand A, so a lane gets its 32 weights in a few
//! wide loads:
//!
//! ```text
//! matrix = strip...  zeros  row factors  [column factors]
//! strip  = chunk...                      a chunk is what a warp loads at once
//! chunk  = [header]  tile...             the header has the scales that span several tiles
//! tile   = low bits  [high bits]  scales  [zero points]
//! ```
//!
//! Where codes come from a grid, a strip is instead the host's panel, and a chunk its superblock.
//! A tile of f16 is in the order in which `wgmma` reads shared memory: see `HalfTile` in
//! kernels/dequantise.cuh.
//!
//! Each row's scales are multiplied by a power of two that brings them to the top of f16's range,
//! and the row's f32 factor undoes it; kernels/dequantise.cuh says why. This also lets BF16 weights
//! and the scales of MXFP4 be stored as f16, and those of NVFP4 as eight bits of one. Only values
//! below 2^-32 of their row's largest can lose bits.

use bytemuck::{Pod, Zeroable};
use quantmill_quant::panels::PanelLayout;
use quantmill_quant::{Codes, Encoding, FP8_BLOCK, Float, Format, Scales, Shape, Shift};

use crate::driver::Address;
use crate::grids;

pub const STRIP_ROWS: usize = 16;
pub const TILE_COLUMNS: usize = 64;
/// The columns of a K block, which is the widest chunk. Activations are padded to a multiple of it.
pub const K_BLOCK_COLUMNS: usize = 256;
pub const K_BLOCK_TILES: usize = K_BLOCK_COLUMNS / TILE_COLUMNS;
/// A group that spans two tiles. A chunk's header has the scales and offsets of two in turn.
pub const WIDE_GROUP: usize = 2 * TILE_COLUMNS;
/// The f16 column factors of one tile.
const TILE_FACTOR_BYTES: usize = 2 * TILE_COLUMNS;

/// How the tiles of one format are laid out and dequantised.
#[derive(Clone, Copy, Debug)]
pub struct Codec {
    pub encoding: Encoding,
    /// Bits of a weight in the first plane and in the second.
    pub bits: [usize; 2],
    /// Words of scales, and as many of offsets, for each pair of rows in a tile.
    pub scale_words: usize,
    pub has_offset: bool,
    /// Whether a byte for each row and group follows the scales.
    pub has_zero_points: bool,
    pub header_bytes: usize,
    pub tile_bytes: usize,
    pub chunk_tiles: usize,
    /// Whether its tiles are plain f16, in the order in which `wgmma` reads shared memory.
    pub has_half_tiles: bool,
}

impl Codec {
    pub fn of(format: Format) -> Self {
        let encoding = format.layout().encoding;
        let (bits, scales) = match encoding {
            Encoding::Float(Float::F32) => (32, None),
            Encoding::Float(_) => (16, None),
            Encoding::Fp8 { block: None | Some(FP8_BLOCK) } => (8, None),
            Encoding::Fp8 { block: Some(group) } => {
                (8, Some(Scales::Single { group, shift: Shift::None }))
            }
            Encoding::Quantised(codes, scales) => (usize::from(codes.bits()), Some(scales)),
        };
        // Planes are 1, 2, 4 or 8 bits wide.
        let low: usize = if bits == 7 { 8 } else { 1 << bits.ilog2() };
        let bits = [low, bits.saturating_sub(low)];
        let (header_words, scale_words) = match scales {
            None if encoding == (Encoding::Fp8 { block: Some(FP8_BLOCK) }) => (2, 0),
            None | Some(Scales::RowAndColumn) => (0, 0),
            Some(Scales::Block) => (0, 1),
            Some(Scales::Grouped { group: WIDE_GROUP, .. }) => (K_BLOCK_COLUMNS / WIDE_GROUP, 0),
            Some(Scales::Grouped { group, .. }) => (0, TILE_COLUMNS / group),
            Some(Scales::Half { .. } | Scales::PowerOfTwo | Scales::Minifloat) => (0, 2),
            Some(Scales::Single { group: WIDE_GROUP, .. }) => (2 * K_BLOCK_COLUMNS / WIDE_GROUP, 0),
            Some(Scales::Single { group, .. }) => (0, 2 * TILE_COLUMNS / group),
            Some(Scales::Nested { group, .. }) => (1, TILE_COLUMNS / group / 2),
        };
        let has_offset = scales.is_some_and(Scales::stores_offsets);
        let (header_zero_points, tile_zero_points) = match scales.and_then(Scales::grouping) {
            Some((WIDE_GROUP, Shift::Zero)) => (K_BLOCK_COLUMNS / WIDE_GROUP, 0),
            Some((group, Shift::Zero)) => (0, TILE_COLUMNS / group),
            _ => (0, 0),
        };
        let word_bytes = 4 * (STRIP_ROWS / 2) * (1 + usize::from(has_offset));
        let codec = Self {
            encoding,
            bits,
            scale_words,
            has_offset,
            has_zero_points: scales.is_some_and(Scales::has_zero_points),
            header_bytes: header_words * word_bytes + header_zero_points * STRIP_ROWS,
            tile_bytes: (bits[0] + bits[1]) * STRIP_ROWS * TILE_COLUMNS / 8
                + scale_words * word_bytes
                + tile_zero_points * STRIP_ROWS,
            // Two to four kilobytes, and whole blocks of a format with a header.
            chunk_tiles: match (header_words, scales) {
                (0, _) => (16 / low).clamp(1, 4),
                (_, Some(Scales::Grouped { .. } | Scales::Single { .. })) => K_BLOCK_TILES,
                _ => format.layout().block_weights / TILE_COLUMNS,
            },
            has_half_tiles: low == 16,
        };
        match PanelLayout::of(format, K_BLOCK_COLUMNS) {
            PanelLayout::Quantised(panel) if format.grid().is_some() => Self {
                header_bytes: panel.header_bytes(),
                tile_bytes: 2 * panel.tile_bytes(),
                ..codec
            },
            _ => codec,
        }
    }

    /// A convolution loads its filter straight into registers, so even f16 is in fragment order.
    pub fn of_filter(format: Format) -> Self {
        Self { has_half_tiles: false, ..Self::of(format) }
    }

    pub fn has_column_factors(self) -> bool {
        matches!(self.encoding, Encoding::Quantised(_, Scales::RowAndColumn))
    }

    /// Whether its codes are 4-bit floats, which kernels decode by arithmetic and not by lookup.
    pub fn is_e2m1(self) -> bool {
        matches!(self.encoding, Encoding::Quantised(_, Scales::PowerOfTwo | Scales::Minifloat))
    }

    pub fn chunk_bytes(self) -> usize {
        self.header_bytes + self.chunk_tiles * self.tile_bytes
    }

    /// The shared memory that one chunk needs, with its barrier.
    pub fn buffer_bytes(self) -> usize {
        let factors = if self.has_column_factors() { TILE_FACTOR_BYTES } else { 0 };
        self.chunk_bytes() + self.chunk_tiles * factors + 32
    }

    /// Where a tile starts in its strip.
    pub fn tile_at(self, tile: usize) -> usize {
        (tile / self.chunk_tiles + 1) * self.header_bytes + tile * self.tile_bytes
    }

    /// Where the fields of a group of [`WIDE_GROUP`] columns start in its strip.
    pub fn wide_group_at(self, group: usize) -> usize {
        group / 2 * self.chunk_bytes() + group % 2 * self.header_bytes / 2
    }

    /// Its type in kernels/dequantise.cuh or kernels/grid.cuh.
    pub fn cpp_type(self) -> String {
        let [low, high] = self.bits;
        let weights = match self.encoding {
            Encoding::Float(Float::F32) => "SingleTile".into(),
            Encoding::Float(_) => "HalfTile".into(),
            Encoding::Fp8 { block: None } => "SmallFloats<E4M3, Unit>".into(),
            Encoding::Fp8 { block: Some(FP8_BLOCK) } => "SmallFloats<E4M3, ChunkSingles>".into(),
            Encoding::Fp8 { block: Some(block) } => {
                format!("SmallFloats<E4M3, Singles<{block}, false>>")
            }
            Encoding::Quantised(codes, scales) => {
                let codes = match codes {
                    _ if self.is_e2m1() => "E2M1".into(),
                    Codes::Integer { zero, .. } => format!("Integers<{low}, {high}, {zero}>"),
                    Codes::Signs => "Signs".into(),
                    Codes::Grid(grid) => {
                        let group =
                            if let Scales::Nested { group, .. } = scales { group } else { 32 };
                        return format!("GridCodec<{}, {group}>", grids::cpp_type(grid));
                    }
                    Codes::Table(values) => {
                        let biased = values.map(|value| value as u8 ^ 0x80);
                        let [a, b, c, d]: [u32; 4] = bytemuck::cast(biased);
                        format!("Table<{a:#x}, {b:#x}, {c:#x}, {d:#x}>")
                    }
                };
                let scales = match scales {
                    Scales::Half { .. } | Scales::PowerOfTwo => {
                        format!("Halves<32, {}>", self.has_offset)
                    }
                    Scales::Block => format!("Halves<{TILE_COLUMNS}, false>"),
                    Scales::Grouped { group, .. } => self.group_type("Halves", group),
                    Scales::Single { group, .. } => self.group_type("Singles", group),
                    Scales::Minifloat => "Minifloats".into(),
                    Scales::RowAndColumn => "Unit".into(),
                    Scales::Nested { group, offset } => format!("Nested<{group}, {offset}>"),
                };
                let kind = if self.is_e2m1() { "SmallFloats" } else { "Quantised" };
                format!("{kind}<{codes}, {scales}>")
            }
        };
        let Self { chunk_tiles, tile_bytes, .. } = self;
        format!("Codec<{weights}, {chunk_tiles}, {tile_bytes}, {}>", self.has_column_factors())
    }

    /// The type of scales that have a [`Scales::grouping`], given that of their `floats`.
    fn group_type(self, floats: &str, group: usize) -> String {
        let floats = format!("{floats}<{}, {}>", group.min(TILE_COLUMNS), self.has_offset);
        let fields = if self.has_zero_points { format!("ZeroPoints<{floats}>") } else { floats };
        if group == WIDE_GROUP { format!("WideGroups<{fields}>") } else { fields }
    }
}

/// A stack of matrices, as kernels/weights.cuh sees it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Matrix {
    pub start: Address,
    pub matrix_bytes: u64,
    pub row_factors_at: u64,
    pub column_factors_at: u64,
    pub strip_bytes: u32,
    pub rows: u32,
}

impl Matrix {
    /// The most rows or columns. It keeps indices within 32 bits and grids within 65,535 blocks.
    pub const MAX_SIDE: usize = 1 << 20;

    /// Lays a weight out from address 0.
    pub fn new(codec: Codec, shape: Shape) -> Self {
        let strip_bytes =
            codec.tile_at(shape.columns.div_ceil(TILE_COLUMNS) - 1) + codec.tile_bytes;
        let strips = shape.rows.div_ceil(STRIP_ROWS);
        // A strip's last chunk may overrun into what follows, which must dequantise to finite
        // values.
        let row_factors_at = strips * strip_bytes + codec.chunk_bytes();
        let column_factors_at = row_factors_at + 4 * strips * STRIP_ROWS;
        let factors = shape.columns.next_multiple_of(K_BLOCK_COLUMNS)
            * usize::from(codec.has_column_factors());
        Self {
            start: 0,
            matrix_bytes: (column_factors_at + 2 * factors).next_multiple_of(256) as u64,
            row_factors_at: row_factors_at as u64,
            column_factors_at: column_factors_at as u64,
            strip_bytes: strip_bytes as u32,
            rows: shape.rows as u32,
        }
    }

    pub fn strips(self) -> usize {
        (self.rows as usize).div_ceil(STRIP_ROWS)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn growth(format: Format) -> f64 {
        let shape = Shape::matrix(4096, 4096);
        let resident = Matrix::new(Codec::of(format), shape).matrix_bytes;
        resident as f64 / format.bytes_of("", shape).unwrap() as f64
    }

    #[test]
    fn small_formats_stay_within_fifteen_percent_of_their_file_size() {
        for format in Format::SMALL {
            assert!((1.0..1.15).contains(&growth(format)), "{format} grows by {}", growth(format));
        }
    }

    #[test]
    fn common_formats_stay_within_three_percent_of_their_file_size() {
        use Format::*;
        for format in [
            F32, F16, BF16, Q8_0, Q8_2F, Q4_0, Q4_1, Q5_0, Q5_1, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS,
            F8_E4M3, F8_B128, S4_G64, Z4_G32, A3_G64, NVFP4, Z4_G128, A2_G128, S2_G128, S3_G32,
            S4F_G64, A4F_G32, A4F_G128, Z4_G16, Z4F_G32, F8_B32, F8_B64,
        ] {
            assert!((1.0..1.03).contains(&growth(format)), "{format} grows by {}", growth(format));
        }
    }
}
