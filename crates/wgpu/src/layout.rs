//! How a weight lies in memory: one layout for every kernel, which `dequantise.wgsl` reads.
//!
//! Rows go in tiles of 16 and columns in chunks of 32, both padded with zeros. A tile is a few
//! planes, one after another. Each plane goes chunk by chunk, and within a chunk row by row, so
//! sixteen neighbouring threads read one run of memory:
//!
//! | Plane | For each chunk of a row |
//! |---|---|
//! | vectors | floats, or the low 4 or all 8 bits of the codes |
//! | pairs, singles | the next 2 bits, and the last 1, where codes have them |
//! | factors | 16 or 32 bits: scales and offsets, or their nested factors. A few chunks may share them. |
//! | zero points | a byte for each group, unless the factors have them |
//! | blocks | an f32 scale or offset, or an f16 scale and offset, that several chunks share. With f32 scales for groups of 16, it is the second group's. |
//!
//! A streamed weight stays in the host's layout instead, whose panels are its tiles. So does one whose
//! codes come from a grid.

use quantmill_quant::panels::{PanelLayout, ScaleType};
use quantmill_quant::{Codes, Encoding, Float, Format, Grid, Scales, Shift};

use crate::shader::Constants;

pub const TILE_ROWS: usize = 16;
pub const CHUNK_COLUMNS: usize = 32;
pub const HALF_CHUNK: usize = CHUNK_COLUMNS / 2;

/// Tiles start on a cache line.
const TILE_ALIGNMENT_WORDS: usize = 32;

/// A larger grid is read from the weight's buffer, and not from a copy in workgroup memory.
const MAX_TABLE_WORDS: usize = 512;

/// The codebook of MXFP4 and NVFP4, which kernels compute and do not look up: E2M1 floats, doubled.
const E2M1: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// The layout of a tile, for one format and one row length.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub encoding: Encoding,
    pub chunks: usize,
    /// Bits of each weight that are in the planes of codes.
    pub bits: usize,
    pub factor_bits: usize,
    pub zero_point_bits: usize,
    /// Chunks that share their factors and their zero points.
    pub factor_chunks: usize,
    /// Chunks that share a word of the last plane, or 0 without one.
    block_chunks: usize,
    /// The word at which each plane after the first starts, and where the last one ends.
    pub starts: [usize; 6],
    /// If the weight is in the host's layout, that and its count of columns.
    pub panels: Option<(PanelLayout, usize)>,
}

impl Layout {
    pub fn new(format: Format, columns: usize) -> Self {
        let (encoding, chunks) = (format.layout().encoding, columns.div_ceil(CHUNK_COLUMNS));
        let (bits, factor_bits, block_chunks) = match encoding {
            Encoding::Float(_) => (8 * format.layout().block_bytes, 0, 0),
            Encoding::Fp8 { block } => (8, 0, block.map_or(chunks, |it| it / CHUNK_COLUMNS)),
            Encoding::Quantised(codes, scales) => {
                let (bits, fields) =
                    (codes.bits().into(), 1 + usize::from(scales.stores_offsets()));
                match scales {
                    Scales::Half { .. } | Scales::PowerOfTwo => (bits, 16 * fields, 0),
                    Scales::Single { group: HALF_CHUNK, .. } => (bits, 32, 1),
                    Scales::Single { group, .. } => {
                        (bits, 32, (fields - 1) * group / CHUNK_COLUMNS)
                    }
                    Scales::Block => (bits, 0, format.layout().block_weights / CHUNK_COLUMNS),
                    Scales::RowAndColumn => (bits, 0, chunks),
                    Scales::Minifloat => (bits, 16, chunks),
                    Scales::Grouped { group: HALF_CHUNK, .. } => (bits, 32, chunks),
                    Scales::Grouped { .. } if factors_have_zero_points(encoding) => {
                        (bits, 32, chunks)
                    }
                    Scales::Grouped { .. } => (bits, 16 * fields, chunks),
                    Scales::Nested { group, .. } => {
                        let factor_bits = (8 * fields * CHUNK_COLUMNS / group).max(16);
                        (bits, factor_bits, format.layout().block_weights / CHUNK_COLUMNS)
                    }
                }
            }
        };
        let blocks = if block_chunks == 0 { 0 } else { chunks.div_ceil(block_chunks) };
        let (group, shift) = match encoding {
            Encoding::Quantised(_, scales) => scales.grouping(),
            _ => None,
        }
        .unwrap_or((CHUNK_COLUMNS, Shift::None));
        let factor_chunks = group.div_ceil(CHUNK_COLUMNS);
        let has_plane = shift == Shift::Zero && !factors_have_zero_points(encoding);
        let zero_point_bits = if has_plane { 8 * CHUNK_COLUMNS.div_ceil(group) } else { 0 };
        let [vectors, pairs, singles] = [bits & !3, bits & 2, bits & 1].map(|it| 32 * it * chunks);
        let [factors, zero_points] =
            [factor_bits, zero_point_bits].map(|it| it * chunks / factor_chunks);
        let mut end = 0;
        let starts = [vectors, pairs, singles, factors, zero_points, 32 * blocks].map(|bits| {
            end += bits * TILE_ROWS / 32;
            end
        });
        Self {
            encoding,
            chunks,
            bits,
            factor_bits,
            zero_point_bits,
            factor_chunks,
            block_chunks,
            starts,
            panels: format.grid().map(|_| (PanelLayout::of(format, columns), columns)),
        }
    }

    /// For a weight in the host's layout.
    pub fn of_panels(format: Format, columns: usize) -> Self {
        let panels = Some((PanelLayout::of(format, columns), columns));
        Self { panels, ..Self::new(format, columns) }
    }

    pub fn tile_words(&self) -> usize {
        match self.panels {
            Some((panels, columns)) => panels.panel_bytes(columns) / 4,
            None => self.starts[5].next_multiple_of(TILE_ALIGNMENT_WORDS),
        }
    }

    /// The registers that a fetched chunk takes.
    pub fn chunk_words(&self) -> usize {
        self.bits + 2
    }

    /// The workgroup memory that its codebook takes.
    pub fn table_bytes(&self) -> usize {
        match self.encoding {
            Encoding::Quantised(Codes::Table(values), _) if *values != E2M1 => 4 * 64,
            Encoding::Quantised(Codes::Grid(grid), _) if grid.is_signed => {
                Some(grid.entries.len() * grid.width)
                    .filter(|&bytes| bytes <= 4 * MAX_TABLE_WORDS)
                    .unwrap_or(0)
            }
            _ => 0,
        }
    }

    /// Its grid as `grid.wgsl` reads it, with each quad's columns in the order 0, 2, 1 and 3: a byte of
    /// 128 more than each magnitude, or else the entries. This is empty without a grid.
    pub fn grid_words(&self) -> Vec<u32> {
        let ordered = |[a, b, c, d]: [u8; 4]| u32::from_le_bytes([a, c, b, d]);
        match self.encoding {
            Encoding::Quantised(Codes::Grid(grid @ Grid { is_signed: true, .. }), _) => {
                grid.magnitudes().map(|quad| ordered(quad) | 0x8080_8080).collect()
            }
            Encoding::Quantised(Codes::Grid(grid), _) => {
                grid.entries.iter().map(|entry| ordered(entry.to_le_bytes())).collect()
            }
            _ => vec![],
        }
    }

    /// Whether its codes are integers.
    pub fn is_quantised(&self) -> bool {
        matches!(self.encoding, Encoding::Quantised(..))
    }

    pub fn has_column_factors(&self) -> bool {
        matches!(self.encoding, Encoding::Quantised(_, Scales::RowAndColumn))
    }

    /// The constants of `dequantise.wgsl`, and of the files that it includes.
    pub fn constants(&self) -> Constants {
        let Some((panels, columns)) = self.panels else { return self.format_constants() };
        let constants = self.format_constants().with("PANELS", true).with("PANEL_COLUMNS", columns);
        let PanelLayout::Quantised(quant) = panels else { return constants };
        (constants.with("CODE_BITS", self.bits))
            .with("BLOCK_CHUNKS", quant.tiles)
            .with("ROW_SCALE_WORDS", quant.row_scale_bytes() / 4)
            .with("BLOCK_WORDS", quant.superblock_bytes() / 4)
            .with("HEADER_WORDS", quant.header_bytes() / 4)
            .with("CHUNK_WORDS", quant.tile_bytes() / 4)
            .with("FACTOR_WORDS", quant.factor_bytes() / 4)
            .with("CHUNK_GROUPS", quant.groups())
            .with("SINGLE_SCALES", quant.scale_type() == ScaleType::F32)
            .with("EXPONENT_SCALES", quant.scale_type() == ScaleType::Exponent)
    }

    fn format_constants(&self) -> Constants {
        let [pairs_at, singles_at, factors_at, zero_points_at, blocks_at, _] = self.starts;
        let planes = Constants::default()
            .with("CHUNKS", self.chunks)
            .with("TILE_WORDS", self.tile_words())
            .with("VECTORS", self.bits / 4)
            .with("PAIRS", self.bits & 2 != 0)
            .with("PAIRS_AT", pairs_at)
            .with("SINGLES", self.bits & 1 != 0)
            .with("SINGLES_AT", singles_at)
            .with("FACTOR_BITS", self.factor_bits)
            .with("FACTORS_AT", factors_at)
            .with("ZERO_POINT_BITS", self.zero_point_bits)
            .with("ZERO_POINTS_AT", zero_points_at)
            .with("FACTOR_CHUNKS", self.factor_chunks)
            .with("BLOCK_CHUNKS", self.block_chunks)
            .with("BLOCKS_AT", blocks_at)
            .with("QUANTISED", self.is_quantised())
            .with("COLUMN_FACTORS", self.has_column_factors());
        let (codes, scales) = match self.encoding {
            Encoding::Float(float) => {
                return planes
                    .with("FLOAT32", float == Float::F32)
                    .with("FLOAT16", float == Float::F16);
            }
            Encoding::Fp8 { .. } => return planes.with("FP8", true),
            Encoding::Quantised(codes, scales) => (codes, scales),
        };
        let has_two_scales = matches!(scales.grouping(), Some((HALF_CHUNK, _)));
        let is_halved = has_two_scales
            || matches!(scales, Scales::Minifloat | Scales::Nested { group: 16, .. });
        let quantised = planes
            .with("BYTES", self.bits == 8)
            .with("TABLE_WORDS", self.table_bytes() / 4)
            .with("OFFSETS", scales.has_offset())
            .with("HALF_SCALES", matches!(scales, Scales::Half { .. }))
            .with("FLOAT_SCALES", matches!(scales, Scales::Single { .. } | Scales::PowerOfTwo))
            .with("GROUPED", matches!(scales, Scales::Grouped { .. }))
            .with("ZERO_POINTS", scales.has_zero_points())
            .with("STORED_OFFSETS", scales.stores_offsets())
            .with("TWO_SCALES", has_two_scales)
            .with("MINIFLOATS", scales == Scales::Minifloat)
            .with("SCALE_GROUPS", 1 + usize::from(is_halved))
            .with("GROUPS_OF_16", matches!(scales, Scales::Nested { group: 16, .. }))
            .with("GROUPS_OF_32", matches!(scales, Scales::Nested { group: 32, .. }));
        match codes {
            Codes::Integer { zero, .. } => quantised.with("ZERO", usize::from(zero)),
            Codes::Signs => quantised.with("DOUBLED", true).with("ZERO", 1),
            Codes::Grid(grid) => (quantised.with("GRID", true).with("LOOKUPS", grid.lookups()))
                .with("HIGH_BITS", grid.high_bits())
                .with("HIGH_WORDS", grid.high_bits() * grid.lookups())
                .with("SIGNED", grid.is_signed)
                .with("DOUBLED", !grid.is_signed)
                .with("ZERO", if grid.is_signed { 128 } else { usize::from(grid.zero()) }),
            Codes::Table(&E2M1) => quantised.with("E2M1", true).with("ZERO", 16),
            // A table gives bytes whose zero is 128.
            Codes::Table(values) => {
                let words =
                    values.as_chunks().0.iter().map(|quad: &[i8; 4]| {
                        u32::from_le_bytes(quad.map(|value| value as u8 ^ 128))
                    });
                let named = ["TABLE_0", "TABLE_1", "TABLE_2", "TABLE_3"].into_iter().zip(words);
                named.fold(quantised.with("TABLE", true).with("ZERO", 128), |all, (name, word)| {
                    all.with(name, word as usize)
                })
            }
        }
    }
}

/// Whether a zero point takes the 16 bits beside its scale. That saves a load, and costs a byte for
/// each group, which is too much only beside a few small codes.
fn factors_have_zero_points(encoding: Encoding) -> bool {
    let Encoding::Quantised(codes, scales) = encoding else { return false };
    codes.bits() >= 4 && matches!(scales, Scales::Grouped { group: 32.., shift: Shift::Zero })
}

#[cfg(test)]
mod tests {
    use quantmill_quant::Shape;

    use super::*;

    #[test]
    fn small_formats_stay_within_fifteen_percent_of_their_file_size() {
        for format in Format::SMALL {
            let (shape, layout) = (Shape::matrix(4096, 4096), Layout::new(format, 4096));
            let words = shape.rows / TILE_ROWS * layout.tile_words() + layout.grid_words().len();
            let growth = 4.0 * words as f64 / format.bytes_of("", shape).unwrap() as f64;
            assert!((1.0..1.15).contains(&growth), "{format} grows by {growth}");
        }
    }

    #[test]
    fn zero_points_stay_within_a_tenth_of_their_size_in_gptq() {
        use Format::*;
        let formats = [Z2_G32, Z3_G16, Z3_G32, Z4_G16, Z4_G32, Z8_G16];
        for (format, (bits, group)) in
            formats.into_iter().zip([(2, 32), (3, 16), (3, 32), (4, 16), (4, 32), (8, 16)])
        {
            let in_file = 4096 * bits + 4096 / group * (16 + bits);
            let resident = 32 * Layout::new(format, 4096).tile_words() / TILE_ROWS;
            assert!(10 * resident <= 11 * in_file, "{format}: {resident} bits for {in_file}");
        }
    }
}
