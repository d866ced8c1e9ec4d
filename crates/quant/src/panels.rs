//! The layout of a weight in host memory: panels of [`LANES`] rows, with one row in each lane. The
//! CPU's kernels read it, and so does a GPU that the weight is streamed through.
//!
//! A panel is read from start to end, once for any number of tokens. The last panel of each matrix
//! is padded with rows of zeros. A panel of floats is one vector a column. One of FP8 is a vector of
//! f32 scales for each block, then a vector for every four columns, which fill a lane. Its codes are
//! normalised: the largest with each scale is at least 240, unless all are zero. A quantised one is:
//!
//! ```text
//! panel      = [row scales], superblock...             the columns that share a float scale
//! superblock = header..., tile...                      two headers for a tile's two groups of 16
//! header     = scales, [offsets or zero points]        16 of each: of one `ScaleType`, or bytes
//! tile       = [group scales], [group offsets], codes  32 columns; 16 bytes for each group
//! codes      = one plane for each power of two in the bit count, the widest and lowest first
//! ```
//!
//! A plane of `w` bits is `w` vectors of four bytes a lane. Quad `q`, which is columns
//! `4q..4q + 4`, lies in vector `q % w`, at bit `q / w * w` of each byte.
//!
//! Where codes come from a [`Grid`], a superblock has eight tiles, and all is in 32-bit words:
//!
//! ```text
//! superblock = scales, factors..., high bits..., tile...
//! tile       = low bytes..., [signs]
//! ```
//!
//! | Words | Hold |
//! |---|---|
//! | factors | For each group in turn, a nibble `n` that stands for `2n + 1` |
//! | low bytes | In byte `o`, the low byte of the index for columns `8o..8o + 8`. With entries of four weights, a second word has those of the last four columns. |
//! | high bits | For each further bit of an index, as many words again. Bit `t` of a byte is tile `t`'s. |
//! | signs | That of column `8o + 4h + b`, at bit `8b + 4h + o` |

use half::f16;

use crate::formats::fp8;
use crate::{Codes, Encoding, Float, Format, Grid, Packed, Planes, Scales};

/// Rows in a panel.
pub const LANES: usize = 16;

/// Columns in a tile.
pub const TILE_COLUMNS: usize = 32;

const QUADS: usize = TILE_COLUMNS / 4;

/// What a panel holds.
#[derive(Clone, Copy, Debug)]
pub enum PanelLayout {
    /// Floats, as they are in the file.
    Floats(Float),
    /// Minifloats, and their scales.
    Fp8 {
        /// The columns that share a scale.
        block: usize,
    },
    /// Codes and scales.
    Quantised(QuantLayout),
}

/// The structure of a quantised panel.
#[derive(Clone, Copy, Debug)]
pub struct QuantLayout {
    /// The format's codes.
    pub codes: Codes,
    /// The format's scales.
    pub scales: Scales,
    /// Superblocks in a panel.
    pub superblocks: usize,
    /// Tiles in a superblock.
    pub tiles: usize,
}

/// How a superblock's scales and offsets are stored. The discriminant is the size of one in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScaleType {
    /// The byte `e` stands for `2^(e - 128)`.
    Exponent = 1,
    /// IEEE half precision.
    F16 = 2,
    /// IEEE single precision.
    F32 = 4,
}

impl PanelLayout {
    /// The layout of rows of `columns` weights.
    pub fn of(format: Format, columns: usize) -> Self {
        let format = format.layout();
        let (codes, scales) = match format.encoding {
            Encoding::Float(float) => return Self::Floats(float),
            Encoding::Fp8 { block } => return Self::Fp8 { block: block.unwrap_or(columns) },
            Encoding::Quantised(codes, scales) => (codes, scales),
        };
        let superblock = match scales {
            Scales::RowAndColumn | Scales::Minifloat => columns,
            Scales::Single { group, .. } | Scales::Grouped { group, .. } => group.max(TILE_COLUMNS),
            Scales::Nested { .. } | Scales::Block => format.block_weights,
            _ => TILE_COLUMNS,
        };
        let (superblocks, tiles) = (columns / superblock, superblock.div_ceil(TILE_COLUMNS));
        Self::Quantised(QuantLayout { codes, scales, superblocks, tiles })
    }

    /// The size of a panel whose rows have `columns` weights.
    #[inline]
    pub fn panel_bytes(self, columns: usize) -> usize {
        match self {
            Self::Floats(Float::F32) => columns * LANES * 4,
            Self::Floats(Float::F16 | Float::BF16) => columns * LANES * 2,
            Self::Fp8 { block } => 4 * (columns.div_ceil(block) + columns.div_ceil(4)) * LANES,
            Self::Quantised(quant) => {
                quant.row_scale_bytes() + quant.superblocks * quant.superblock_bytes()
            }
        }
    }

    /// Writes a row of `weight` to one lane of a panel, without changing any weight. `planes` is
    /// scratch.
    pub fn pack_row(
        self,
        weight: &Packed,
        row: usize,
        lane: usize,
        planes: &mut Planes,
        panel: &mut [u8],
    ) {
        match self {
            Self::Floats(Float::F32) => pack_floats::<4>(weight.row(row), lane, panel),
            Self::Floats(_) => pack_floats::<2>(weight.row(row), lane, panel),
            Self::Fp8 { block } => {
                weight.split_row(row, planes);
                for (codes, scale) in planes.codes.chunks_mut(block).zip(&mut planes.scales) {
                    fp8::normalise(codes, scale);
                }
                planes.codes.resize(weight.shape().columns.next_multiple_of(4), 0);
                let mut out = LaneWriter { rest: panel, lane };
                planes.scales.iter().for_each(|scale| out.put(scale.to_ne_bytes()));
                pack_floats::<4>(&planes.codes, lane, out.rest);
            }
            Self::Quantised(quant) => {
                weight.split_row(row, planes);
                planes.codes.resize(weight.shape().columns.next_multiple_of(TILE_COLUMNS), 0);
                let out = LaneWriter { rest: panel, lane };
                match quant.codes {
                    Codes::Grid(grid) => quant.pack_indices(grid, planes, out),
                    _ => quant.pack(planes, out),
                }
            }
        }
    }
}

impl QuantLayout {
    /// Groups of columns in a tile, each with a scale of its own.
    #[inline]
    pub fn groups(self) -> usize {
        match self.scales {
            Scales::Nested { group, .. } => TILE_COLUMNS / group,
            Scales::Minifloat => 2,
            _ => self.headers(),
        }
    }

    /// Headers in a superblock, each with a float scale for every row.
    #[inline]
    pub fn headers(self) -> usize {
        self.scales.grouping().map_or(1, |(group, _)| TILE_COLUMNS.div_ceil(group))
    }

    /// 1 if there are only scales, or 2 if there are also offsets.
    #[inline]
    fn fields(self) -> usize {
        1 + usize::from(self.scales.stores_offsets())
    }

    /// The type that holds the format's scales exactly.
    #[inline]
    pub fn scale_type(self) -> ScaleType {
        match self.scales {
            Scales::Single { .. } | Scales::Minifloat => ScaleType::F32,
            Scales::Nested { .. } if matches!(self.codes, Codes::Table(_) | Codes::Grid(_)) => {
                ScaleType::F32
            }
            Scales::PowerOfTwo => ScaleType::Exponent,
            Scales::Half { .. }
            | Scales::Block
            | Scales::Nested { .. }
            | Scales::RowAndColumn
            | Scales::Grouped { .. } => ScaleType::F16,
        }
    }

    /// Whether each group has an integer factor.
    #[inline]
    pub fn is_nested(self) -> bool {
        matches!(self.scales, Scales::Nested { .. })
    }

    /// The size of the f32 scales of whole rows, which come before the superblocks.
    #[inline]
    pub fn row_scale_bytes(self) -> usize {
        if matches!(self.scales, Scales::Grouped { .. }) { 4 * LANES } else { 0 }
    }

    /// The size of what comes before a superblock's tiles.
    #[inline]
    pub fn header_bytes(self) -> usize {
        match self.codes {
            Codes::Grid(grid) => {
                4 * LANES * (1 + self.groups() + grid.high_bits() * grid.lookups())
            }
            _ => {
                let floats = self.scale_type() as usize * self.fields();
                self.headers() * LANES * (floats + usize::from(self.scales.has_zero_points()))
            }
        }
    }

    /// The size of a tile's group scales and group offsets, unless its codes come from a grid.
    #[inline]
    pub fn factor_bytes(self) -> usize {
        let has_factors = self.is_nested() || self.scales == Scales::Minifloat;
        if has_factors { LANES * self.groups() * self.fields() } else { 0 }
    }

    /// The size of a tile.
    #[inline]
    pub fn tile_bytes(self) -> usize {
        match self.codes {
            Codes::Grid(grid) => 4 * LANES * (grid.lookups() + usize::from(grid.is_signed)),
            codes => self.factor_bytes() + LANES * TILE_COLUMNS * usize::from(codes.bits()) / 8,
        }
    }

    /// The size of a superblock.
    #[inline]
    pub fn superblock_bytes(self) -> usize {
        self.header_bytes() + self.tiles * self.tile_bytes()
    }

    fn pack_indices(self, grid: &Grid, planes: &Planes, mut out: LaneWriter) {
        let (lookups, groups) = (grid.lookups(), self.tiles * self.groups());
        for superblock in 0..self.superblocks {
            out.put(planes.scales[superblock].to_ne_bytes());
            for factors in planes.group_scales[superblock * groups..][..groups].chunks(8) {
                let nibbles = factors.iter().rev().fold(0, |word, &it| word << 4 | (it as u32 / 2));
                out.put(nibbles.to_le_bytes());
            }
            let tiles = superblock * self.tiles..(superblock + 1) * self.tiles;
            let indices = |tile: usize, lookup: usize| {
                [0, 1, 2, 3].map(|octet| planes.indices[(4 * tile + octet) * lookups + lookup])
            };
            for word in 0..grid.high_bits() * lookups {
                let bits = |tile| {
                    indices(tile, word % lookups).map(|it| (it >> (8 + word / lookups)) as u8 & 1)
                };
                let bits = tiles.clone().rev().map(|tile| u32::from_le_bytes(bits(tile)));
                out.put(bits.fold(0, |all, bits| all << 1 | bits).to_le_bytes());
            }
            for tile in tiles {
                (0..lookups).for_each(|lookup| out.put(indices(tile, lookup).map(|it| it as u8)));
                if grid.is_signed {
                    let quads =
                        planes.codes[tile * TILE_COLUMNS..].as_chunks().0.iter().zip(0..QUADS);
                    let signs = quads.map(|(&codes, quad)| {
                        (u32::from_le_bytes(codes) >> 3 & 0x0101_0101) << (quad % 2 * 4 + quad / 2)
                    });
                    out.put(signs.sum::<u32>().to_le_bytes());
                }
            }
        }
    }

    fn pack(self, planes: &Planes, mut out: LaneWriter) {
        let (bits, groups) = (self.codes.bits().into(), self.groups());
        let tiles = planes.codes.as_chunks::<TILE_COLUMNS>().0;
        if self.row_scale_bytes() > 0 {
            out.put(planes.row_scale.to_ne_bytes());
        }
        for superblock in 0..self.superblocks {
            for header in superblock * self.headers()..(superblock + 1) * self.headers() {
                if let Some(halves) = planes.halves.get(header) {
                    halves[..self.fields()].iter().for_each(|half| out.put(half.to_ne_bytes()));
                } else {
                    for field in &[&planes.scales, &planes.offsets][..self.fields()] {
                        out.put_float(self.scale_type(), field[header]);
                    }
                }
                planes.zero_points.get(header).into_iter().for_each(|&zero| out.put([zero]));
            }
            for (tile, codes) in
                tiles.iter().enumerate().skip(superblock * self.tiles).take(self.tiles)
            {
                for group in tile * groups..(tile + 1) * groups {
                    if self.is_nested() {
                        out.put(planes.group_scales[group].to_ne_bytes());
                        // Group offsets are read back as i8, which is safe because no format's
                        // exceed six bits.
                        planes.group_offsets.get(group).into_iter().for_each(|&by| out.put([by]));
                    } else if self.scales == Scales::Minifloat {
                        out.put([planes.minifloats[group]]);
                    }
                }
                let quads = bytemuck::cast(*codes);
                out.put_plane::<8>(bits, &quads);
                out.put_plane::<4>(bits, &quads);
                out.put_plane::<2>(bits, &quads);
                out.put_plane::<1>(bits, &quads);
            }
        }
    }
}

/// If codes of `bits` bits have a plane of this `width`, the number of code bits below that plane.
#[inline(always)]
pub fn plane(bits: u32, width: u32) -> Option<u32> {
    (bits & width != 0).then_some(bits & !(2 * width - 1))
}

fn pack_floats<const SIZE: usize>(row: &[u8], lane: usize, panel: &mut [u8]) {
    let columns = panel.as_chunks_mut::<SIZE>().0.as_chunks_mut::<LANES>().0;
    for (column, value) in columns.iter_mut().zip(row.as_chunks().0) {
        column[lane] = *value;
    }
}

/// Fills one lane of successive vectors.
struct LaneWriter<'a> {
    rest: &'a mut [u8],
    lane: usize,
}

impl LaneWriter<'_> {
    #[inline(always)]
    fn put<const SIZE: usize>(&mut self, bytes: [u8; SIZE]) {
        let vector = self.rest.split_off_mut(..LANES * SIZE).expect("the panel has room");
        vector.as_chunks_mut().0[self.lane] = bytes;
    }

    #[inline(always)]
    fn put_float(&mut self, scale_type: ScaleType, value: f32) {
        match scale_type {
            ScaleType::F32 => self.put(value.to_ne_bytes()),
            ScaleType::F16 => self.put(f16::from_f32(value).to_ne_bytes()),
            // The two lowest are subnormal in f32. The exponent of f64 has a bias of 1023.
            ScaleType::Exponent => {
                self.put([((f64::from(value).to_bits() >> 52) + 128 - 1023) as u8])
            }
        }
    }

    #[inline(always)]
    fn put_plane<const WIDTH: usize>(&mut self, bits: u32, quads: &[u32; QUADS]) {
        let Some(below) = plane(bits, WIDTH as u32) else { return };
        let mut words = [0; WIDTH];
        for (index, quad) in quads.iter().enumerate() {
            let field = quad >> below & (0x0101_0101 * ((1 << WIDTH) - 1));
            words[index % WIDTH] |= field << (index / WIDTH * WIDTH);
        }
        words.into_iter().for_each(|word| self.put(word.to_le_bytes()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Shape;

    #[test]
    fn small_formats_stay_within_fifteen_percent_of_their_file_size() {
        for format in Format::SMALL {
            let resident = PanelLayout::of(format, 4096).panel_bytes(4096) as f64;
            let growth = resident / format.bytes_of("", Shape::matrix(LANES, 4096)).unwrap() as f64;
            assert!((1.0..1.15).contains(&growth), "{format} grows by {growth}");
        }
    }
}
