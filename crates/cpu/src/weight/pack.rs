//! From a file's rows to panels, without changing any weight.

use half::f16;
use quantmill_graph::{Error, Result};
use quantmill_quant::{Encoding, Float, Packed, Planes, Scales};

use super::{PackedWeight, PanelLayout, QuantLayout, ScaleType, plane, unpack};
use crate::isa::{BLOCK, LANES, QUADS};
use crate::memory::{Arena, Disjoint};
use crate::thread_pool::ThreadPool;

impl PackedWeight {
    pub fn pack(weight: &Packed, arena: &Arena, pool: &ThreadPool) -> Result<Self> {
        let (shape, layout) = (weight.shape(), layout_of(weight)?);
        let (count, length) = (shape.rows.div_ceil(LANES), layout.panel_bytes(shape.columns));
        let what = format!("weight `{}`", weight.name());
        let mut memory = arena.take(&what, (shape.stack * count).saturating_mul(length))?;

        let bytes = Disjoint::new(memory.as_mut_slice());
        pool.run(shape.stack * count, true, &|panels, _| {
            let mut planes = Planes::default();
            for index in panels {
                // SAFETY: each item has a panel of its own.
                let panel = unsafe { bytes.part(index * length..(index + 1) * length) };
                let (matrix, first) = (index / count, index % count * LANES);
                for lane in 0..LANES.min(shape.rows - first) {
                    let row = matrix * shape.rows + first + lane;
                    match layout {
                        PanelLayout::Floats(Float::F32) => {
                            floats::<4>(weight.row(row), lane, panel)
                        }
                        PanelLayout::Floats(_) => floats::<2>(weight.row(row), lane, panel),
                        PanelLayout::Quantised(quant) => {
                            weight.split_row(row, &mut planes);
                            planes.codes.resize(shape.columns.next_multiple_of(BLOCK), 0);
                            quantised(quant, &planes, LaneWriter { rest: panel, lane });
                        }
                    }
                }
            }
        });
        let factors = (0..shape.stack).filter_map(|matrix| weight.column_factors(matrix));
        Ok(Self { shape, layout, memory, column_factors: factors.flatten().collect() })
    }
}

fn layout_of(weight: &Packed) -> Result<PanelLayout> {
    let (format, columns) = (weight.format().layout(), weight.shape().columns);
    let (codes, scales) = match format.encoding {
        Encoding::Float(float) => return Ok(PanelLayout::Floats(float)),
        Encoding::Quantised(codes, scales) => (codes, scales),
    };
    let superblock = match scales {
        Scales::RowAndColumn | Scales::Minifloat => columns,
        Scales::Nested { .. } => format.block_weights,
        _ => BLOCK,
    };
    let quant = QuantLayout {
        codes,
        scales,
        superblocks: columns / superblock,
        tiles: superblock.div_ceil(BLOCK),
    };
    if unpack::TileKind::of(quant).is_none() {
        return Err(Error::Unsupported { device: "cpu".into(), what: format!("{weight:?}") });
    }
    Ok(PanelLayout::Quantised(quant))
}

fn floats<const SIZE: usize>(row: &[u8], lane: usize, panel: &mut [u8]) {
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

fn quantised(quant: QuantLayout, planes: &Planes, mut out: LaneWriter) {
    let (bits, groups) = (quant.codes.bits().into(), quant.groups());
    let tiles = planes.codes.as_chunks::<BLOCK>().0;
    for superblock in 0..quant.superblocks {
        out.put_float(quant.scale_type(), planes.scales[superblock]);
        if quant.scales.has_offset() {
            out.put_float(quant.scale_type(), planes.offsets[superblock]);
        }
        for (tile, codes) in
            tiles.iter().enumerate().skip(superblock * quant.tiles).take(quant.tiles)
        {
            if quant.is_nested() {
                for group in tile * groups..(tile + 1) * groups {
                    out.put(planes.group_scales[group].to_ne_bytes());
                    // Group offsets are read back as i8, which is safe because no format's exceed
                    // six bits.
                    planes.group_offsets.get(group).into_iter().for_each(|&by| out.put([by]));
                }
            }
            if quant.scales == Scales::Minifloat {
                planes.minifloats[tile * groups..][..groups]
                    .iter()
                    .for_each(|&bits| out.put([bits]));
            }
            let quads = bytemuck::cast(*codes);
            out.put_plane::<8>(bits, &quads);
            out.put_plane::<4>(bits, &quads);
            out.put_plane::<2>(bits, &quads);
            out.put_plane::<1>(bits, &quads);
        }
    }
}
