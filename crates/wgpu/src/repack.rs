//! Rewrites a file's rows in the layout of [`crate::layout`].

use half::f16;
use quantmill_quant::{Codes, Encoding, Packed, Planes, Scales};

use crate::layout::{CHUNK_COLUMNS, HALF_CHUNK, Layout, TILE_ROWS};

impl Layout {
    /// Writes a row of `weight` to one lane of a tile of zeros.
    pub fn pack_row(
        &self,
        weight: &Packed,
        row: usize,
        lane: usize,
        planes: &mut Planes,
        tile: &mut [u32],
    ) {
        if let Some((panels, _)) = self.panels {
            return panels.pack_row(weight, row, lane, planes, bytemuck::cast_slice_mut(tile));
        }
        if let Encoding::Float(_) = self.encoding {
            for (index, vector) in weight.row(row).chunks(16).enumerate() {
                let words = &mut tile[4 * (index * TILE_ROWS + lane)..][..4];
                bytemuck::cast_slice_mut(words)[..vector.len()].copy_from_slice(vector);
            }
            return;
        }
        weight.split_row(row, planes);
        let (zero, scales) = match self.encoding {
            Encoding::Quantised(Codes::Integer { zero, .. }, scales) => (zero, Some(scales)),
            Encoding::Quantised(_, scales) => (0, Some(scales)),
            Encoding::Float(_) | Encoding::Fp8 { .. } => (0, None),
        };
        planes.codes.resize(self.chunks * CHUNK_COLUMNS, zero);
        let [.., factors_at, zero_points_at, blocks_at, end] = self.starts;
        for (chunk, codes) in planes.codes.as_chunks().0.iter().enumerate() {
            self.pack_codes(codes, chunk, lane, tile);
            if let Some(scales) = scales.filter(|_| self.factor_bits > 0) {
                let bit = (chunk / self.factor_chunks * TILE_ROWS + lane) * self.factor_bits;
                tile[factors_at + bit / 32] |= factors(planes, scales, chunk) << (bit % 32);
            }
        }
        if self.zero_point_bits > 0 {
            let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut tile[zero_points_at..]);
            for (index, own) in planes.zero_points.chunks(self.zero_point_bits / 8).enumerate() {
                bytes[(index * TILE_ROWS + lane) * own.len()..][..own.len()].copy_from_slice(own);
            }
        } else {
            for (group, &zero_point) in planes.zero_points.iter().enumerate() {
                tile[factors_at + group * TILE_ROWS + lane] |= u32::from(zero_point) << 16;
            }
        }
        for block in 0..(end - blocks_at) / TILE_ROWS {
            tile[blocks_at + block * TILE_ROWS + lane] = match scales {
                Some(Scales::Grouped { .. }) => planes.row_scale.to_bits(),
                Some(Scales::Single { group: HALF_CHUNK, .. }) => {
                    planes.scales[2 * block + 1].to_bits()
                }
                Some(Scales::Single { .. }) => planes.offsets[block].to_bits(),
                Some(scales) if scales.has_offset() => scale_and_offset(planes, block),
                _ => planes.scales[block].to_bits(),
            };
        }
    }

    /// A field's word has one byte for each column of a quad, and successive quads in higher bits.
    fn pack_codes(&self, codes: &[u8; CHUNK_COLUMNS], chunk: usize, lane: usize, tile: &mut [u32]) {
        let quads: [u32; 8] =
            std::array::from_fn(|q| u32::from_le_bytes([0, 2, 1, 3].map(|at| codes[4 * q + at])));
        let [pairs_at, singles_at, ..] = self.starts;
        let mut vector = |index: usize, words: &[u32]| {
            tile[4 * (index * TILE_ROWS + lane)..][..4].copy_from_slice(words);
        };
        if self.bits == 8 {
            vector(2 * chunk, &quads[..4]);
            vector(2 * chunk + 1, &quads[4..]);
        } else if self.bits & 4 != 0 {
            vector(chunk, &field::<4>(&quads, 0));
        }
        if self.bits & 2 != 0 {
            for (word, bits) in field::<2>(&quads, self.bits & 4).into_iter().enumerate() {
                tile[pairs_at + (2 * chunk + word) * TILE_ROWS + lane] = bits;
            }
        }
        if self.bits & 1 != 0 {
            [tile[singles_at + chunk * TILE_ROWS + lane]] = field::<1>(&quads, self.bits & 6);
        }
    }
}

/// `BITS` bits of every code in a chunk, from bit `low` up.
fn field<const BITS: usize>(quads: &[u32; 8], low: usize) -> [u32; BITS] {
    let mut words = [0; BITS];
    for (at, quad) in quads.iter().enumerate() {
        words[at * BITS / 8] |=
            (quad >> low & (0x0101_0101 * ((1 << BITS) - 1))) << (at * BITS % 8);
    }
    words
}

fn scale_and_offset(planes: &Planes, block: usize) -> u32 {
    halves([planes.scales[block], planes.offsets.get(block).copied().unwrap_or(0.0)])
}

/// Two floats that came from f16.
pub fn halves(values: [f32; 2]) -> u32 {
    bytemuck::cast(values.map(f16::from_f32))
}

fn factors(planes: &Planes, scales: Scales, chunk: usize) -> u32 {
    let scale = |group: usize| planes.group_scales[group] as u8;
    let offset = |group: usize| planes.group_offsets.get(group).copied().unwrap_or(0);
    // A block of several chunks repeats its scale in each.
    let block = chunk * CHUNK_COLUMNS * planes.scales.len() / planes.codes.len();
    match scales {
        Scales::Half { .. } => scale_and_offset(planes, block),
        Scales::Grouped { group: HALF_CHUNK, .. } => {
            bytemuck::cast([planes.halves[block][0], planes.halves[block + 1][0]])
        }
        Scales::Grouped { .. } => bytemuck::cast(planes.halves[block]),
        Scales::Single { .. } => planes.scales[block].to_bits(),
        Scales::PowerOfTwo => planes.scales[block].to_bits() >> 16,
        Scales::Block | Scales::RowAndColumn => 0,
        Scales::Minifloat => u32::from_le_bytes([
            planes.minifloats[2 * chunk],
            planes.minifloats[2 * chunk + 1],
            0,
            0,
        ]),
        Scales::Nested { group: CHUNK_COLUMNS, .. } => {
            u32::from_le_bytes([scale(chunk), offset(chunk), 0, 0])
        }
        Scales::Nested { .. } => {
            let [first, second] = [2 * chunk, 2 * chunk + 1];
            u32::from_le_bytes([scale(first), scale(second), offset(first), offset(second)])
        }
    }
}
