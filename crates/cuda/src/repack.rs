//! Rewrites a file's rows in the layout of [`crate::layout`].

use std::ops::Range;

use half::f16;
use half::slice::HalfFloatSliceExt;
use quantmill_quant::panels::PanelLayout;
use quantmill_quant::{Codes, Encoding, Packed, Planes, Scales, Shift};

use crate::layout::{Codec, Matrix, STRIP_ROWS, TILE_COLUMNS, WIDE_GROUP};

/// The value of the lowest mantissa bit of a subnormal f16.
const SUBNORMAL: f64 = 1.0 / (1 << 24) as f64;

/// What `E2M1` in kernels/dequantise.cuh makes of a code that stands for 1. The formats double their
/// values to make them integers, so that is the float 0.5.
const E2M1_UNIT: f64 = 1.0 / (1 << 15) as f64;

/// The largest factor of a group whose codes come from a grid.
pub const MAX_GRID_FACTOR: f32 = 31.0;

/// Consecutive strips of one matrix, repacked on the host for one upload.
#[derive(Default)]
pub struct Slab {
    pub words: Vec<u32>,
    pub row_factors: Vec<f32>,
    planes: Planes,
    floats: Vec<f32>,
    halves: Vec<f16>,
}

impl Slab {
    /// Replaces the content with some strips of one matrix of `weight`.
    pub fn fill(
        &mut self,
        weight: &Packed,
        codec: Codec,
        layout: Matrix,
        matrix: usize,
        strips: Range<usize>,
    ) {
        let shape = weight.shape();
        let strip_words = layout.strip_bytes as usize / 4;
        let mut words = std::mem::take(&mut self.words);
        words.clear();
        words.resize(strips.len() * strip_words, 0);
        self.row_factors.clear();
        let column_prescale = weight.column_factors(matrix).map_or(1.0, prescale);

        for (at, row) in
            (strips.start * STRIP_ROWS..(strips.end * STRIP_ROWS).min(shape.rows)).enumerate()
        {
            let strip = &mut words[at / STRIP_ROWS * strip_words..][..strip_words];
            let mut place = RowWriter { codec, strip, pair: row % STRIP_ROWS / 2, second: row % 2 };
            let row = matrix * shape.rows + row;
            let factor = match codec.encoding {
                Encoding::Float(_) => self.place_floats(weight, row, &mut place),
                Encoding::Quantised(Codes::Grid(_), _) => {
                    self.place_indices(weight, row, &mut place)
                }
                Encoding::Fp8 { .. } => {
                    self.place_codes(weight, row, &mut place);
                    place.fp8_scales(&self.planes.scales)
                }
                Encoding::Quantised(_, scales) => {
                    self.place_codes(weight, row, &mut place);
                    let unit = if codec.is_e2m1() { E2M1_UNIT } else { SUBNORMAL };
                    place.scales(scales, &self.planes) / unit / column_prescale
                }
            };
            self.row_factors.push(factor as f32);
        }
        self.words = words;
    }

    fn place_codes(&mut self, weight: &Packed, row: usize, place: &mut RowWriter) {
        weight.split_row(row, &mut self.planes);
        self.planes.codes.resize(weight.shape().columns.next_multiple_of(TILE_COLUMNS), 0);
        place.codes(&mut self.planes.codes);
    }

    /// Returns the row's factor.
    fn place_indices(&mut self, weight: &Packed, row: usize, place: &mut RowWriter) -> f64 {
        let (panels, lane) = (
            PanelLayout::of(weight.format(), weight.shape().columns),
            2 * place.pair + place.second,
        );
        panels.pack_row(weight, row, lane, &mut self.planes, bytemuck::cast_slice_mut(place.strip));
        let prescale = prescale(self.planes.scales.iter().map(|scale| MAX_GRID_FACTOR * scale));
        let chunks = place.strip.chunks_mut(place.codec.chunk_bytes() / 4);
        for (chunk, &scale) in chunks.zip(&self.planes.scales) {
            chunk[lane] = ((f64::from(scale) * prescale) as f32).to_bits();
        }
        prescale.recip() / SUBNORMAL
    }

    /// Returns the row's factor.
    fn place_floats(&mut self, weight: &Packed, row: usize, place: &mut RowWriter) -> f64 {
        let (columns, bits) = (weight.shape().columns, place.codec.bits[0]);
        self.floats.clear();
        self.floats.resize(columns.next_multiple_of(TILE_COLUMNS), 0.0);
        weight.decode_row(row, &mut self.floats[..columns]);
        let prescale = prescale(self.floats.iter().copied());
        self.floats.iter_mut().for_each(|value| *value = (f64::from(*value) * prescale) as f32);
        if bits == 32 {
            place.floats::<2>(bytemuck::cast_slice(&self.floats));
        } else {
            self.halves.resize(self.floats.len(), f16::ZERO);
            self.halves.convert_from_f32_slice(&self.floats);
            place.floats::<1>(bytemuck::cast_slice(&self.halves));
        }
        prescale.recip()
    }
}

/// One matrix's column factors, in the order of operand B and prescaled as its row factors expect.
pub fn column_factors(weight: &Packed, matrix: usize) -> Option<Vec<f16>> {
    let prescale = prescale(weight.column_factors(matrix)?);
    let mut ordered = vec![f16::ZERO; weight.shape().columns.next_multiple_of(TILE_COLUMNS)];
    for (column, factor) in weight.column_factors(matrix)?.enumerate() {
        let (pair, quarter) = (column % TILE_COLUMNS / 8, column % 8 / 2);
        let word = column / TILE_COLUMNS * 32 + interleaved(8, 4, quarter, pair);
        ordered[2 * word + column % 2] = f16::from_f64(f64::from(factor) * prescale);
    }
    Some(ordered)
}

/// The largest power of two that keeps all of `values` within f16's range.
fn prescale(values: impl Iterator<Item = f32>) -> f64 {
    let absmax = values.map(|value| value.abs().to_bits()).max().map_or(0.0, f32::from_bits);
    if absmax == 0.0 || !absmax.is_finite() {
        return 1.0;
    }
    // Past these, the row's factor would leave f32's range.
    let exponent = (f16::MAX.to_f64() / f64::from(absmax)).log2().floor().clamp(-100.0, 125.0);
    exponent.exp2()
}

/// The index of a reader's `word`, when each of `readers` has `run` words. It mirrors `Words` in
/// kernels/dequantise.cuh.
fn interleaved(run: usize, readers: usize, reader: usize, word: usize) -> usize {
    if run < 4 { reader * run + word } else { (word / 4 * readers + reader) * 4 + word % 4 }
}

/// Writes one row into its strip. The row and its neighbour are spread over the same four lanes.
struct RowWriter<'a> {
    codec: Codec,
    strip: &'a mut [u32],
    /// Which of the strip's eight pairs of rows.
    pair: usize,
    /// Which row of the pair: 0 or 1.
    second: usize,
}

impl RowWriter<'_> {
    /// `WORDS` words hold two neighbouring weights. It mirrors `HalfTile` and `SingleTile` in
    /// kernels/dequantise.cuh.
    fn floats<const WORDS: usize>(&mut self, bytes: &[u8]) {
        for (tile, weights) in bytes.chunks_exact(32 * 4 * WORDS).enumerate() {
            let plane = &mut self.strip[self.codec.tile_at(tile) / 4..];
            for (at, &word) in weights.as_chunks().0.iter().enumerate() {
                let (pair, quarter) = (at / WORDS / 4, at / WORDS % 4);
                let lane = 4 * self.pair + quarter;
                let index = if self.codec.has_half_tiles {
                    (8 * self.second + pair) * 32 + lane
                } else {
                    interleaved(16 * WORDS, 32, lane, (2 * pair + self.second) * WORDS + at % WORDS)
                };
                plane[index] = u32::from_ne_bytes(word);
            }
        }
    }

    fn codes(&mut self, codes: &mut [u8]) {
        if self.codec.is_e2m1() {
            let [sign_at, magnitude_at] = [[7, 1], [0, 4]][self.second];
            codes
                .iter_mut()
                .for_each(|code| *code = *code >> 3 << sign_at | (*code & 7) << magnitude_at);
        }
        if matches!(self.codec.encoding, Encoding::Fp8 { .. }) {
            return self.fp8_codes(codes);
        }
        let [low, high] = self.codec.bits;
        for (bits, skipped) in [(low, 0), (high, low)] {
            match bits {
                1 => self.plane::<1>(codes, skipped),
                2 => self.plane::<2>(codes, skipped),
                4 => self.plane::<4>(codes, skipped),
                8 => self.plane::<8>(codes, skipped),
                _ => {}
            }
        }
    }

    /// A word has two columns, interleaved with the two that lie eight further on.
    fn fp8_codes(&mut self, codes: &[u8]) {
        for (tile, codes) in codes.as_chunks::<TILE_COLUMNS>().0.iter().enumerate() {
            let plane = &mut self.strip[self.codec.tile_at(tile) / 4..];
            for (run, sixteen) in codes.as_chunks::<16>().0.iter().enumerate() {
                for quarter in 0..4 {
                    plane[interleaved(8, 32, 4 * self.pair + quarter, 2 * run + self.second)] =
                        u32::from_le_bytes([0, 8, 1, 9].map(|at| sixteen[2 * quarter + at]));
                }
            }
        }
    }

    /// Places `BITS` bits of each code, above its lowest `skipped`. A lane has `BITS` words.
    fn plane<const BITS: usize>(&mut self, codes: &[u8], skipped: usize) {
        let (mask, row_shift) = match self.codec.is_e2m1() {
            // These already have their place in the byte that two rows share.
            true => (0xff_00ff, 0),
            false => (((1 << BITS) - 1) * 0x1_0001, self.second * BITS.max(4)),
        };
        for (tile, codes) in codes.as_chunks::<TILE_COLUMNS>().0.iter().enumerate() {
            let mut lanes = [[0_u32; 4]; BITS];
            for (pair, eight) in codes.as_chunks::<8>().0.iter().enumerate() {
                let per_byte = (4 / BITS).max(1);
                let byte = if BITS == 8 { 2 * pair } else { pair / per_byte };
                let shift = byte % 2 * 8 + pair % per_byte * BITS;
                for (word, two) in lanes[byte / 2].iter_mut().zip(eight.as_chunks::<2>().0) {
                    *word |=
                        ((u32::from(two[0]) | u32::from(two[1]) << 16) >> skipped & mask) << shift;
                }
            }
            let plane = &mut self.strip[self.codec.tile_at(tile) / 4 + 32 * skipped..][..32 * BITS];
            for (index, words) in lanes.iter().enumerate() {
                for (quarter, word) in words.iter().enumerate() {
                    plane[interleaved(BITS, 32, 4 * self.pair + quarter, index)] |=
                        word << row_shift;
                }
            }
        }
    }

    /// Writes the scales of FP8 by block, prescaled, and returns the row's factor.
    fn fp8_scales(&mut self, scales: &[f32]) -> f64 {
        if self.codec.encoding == (Encoding::Fp8 { block: None }) {
            return scales[0].into();
        }
        // A code is below 2.
        let prescale = prescale(scales.iter().map(|scale| 2.0 * scale));
        self.singles(0, scales, prescale);
        prescale.recip()
    }

    /// Writes the scales (field 0) or the offsets (field 1) as f32, prescaled.
    fn singles(&mut self, field: usize, values: &[f32], prescale: f64) {
        let (Codec { scale_words, header_bytes, has_offset, .. }, second) =
            (self.codec, self.second);
        let values = values.iter().map(|&value| ((f64::from(value) * prescale) as f32).to_bits());
        if header_bytes == 0 {
            let place = |group| (field * scale_words + 2 * group + second, 0);
            return self.fields(scale_words / 2, values, place);
        }
        let run = if has_offset { 4 } else { 2 };
        let groups = header_bytes / (4 * run * STRIP_ROWS / 2);
        for (index, value) in values.enumerate() {
            let header = index / groups * self.codec.chunk_bytes() / 4;
            let pair = index % groups * (STRIP_ROWS / 2) + self.pair;
            self.strip[header + pair * run + 2 * field + second] = value;
        }
    }

    /// The same as [`Self::scales`].
    fn grouped_scales(&mut self, group: usize, planes: &Planes) -> f64 {
        let (words, second) = (self.codec.scale_words, self.second);
        let prescale = prescale(planes.halves.as_flattened().iter().map(|half| half.to_f32()));
        let field_count = 1 + usize::from(self.codec.has_offset);
        for field in 0..field_count {
            let half = |it: &[f16; 2]| f16::from_f32(it[field].to_f32() * prescale as f32);
            let values = planes.halves.iter().map(|halves| u32::from(half(halves).to_bits()));
            if group == WIDE_GROUP {
                for (index, value) in values.enumerate() {
                    let word = self.codec.wide_group_at(index) / 4 + self.pair * field_count;
                    self.strip[word + field] |= value << (16 * second);
                }
            } else {
                self.fields(words, values, |group| (field * words + group, 16 * second));
            }
        }
        f64::from(planes.row_scale) / prescale
    }

    /// They end a tile, or a wide group's part of a header. It mirrors `ZeroPoints` in
    /// kernels/dequantise.cuh.
    fn zero_points(&mut self, group: usize, zero_points: &[u8]) {
        let (codec, groups) = (self.codec, TILE_COLUMNS.div_ceil(group));
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(self.strip);
        for (index, &zero_point) in zero_points.iter().enumerate() {
            let end = match group {
                WIDE_GROUP => codec.wide_group_at(index) + codec.header_bytes / 2,
                _ => codec.tile_at(index / groups) + codec.tile_bytes,
            };
            let within = 2 * (self.pair * groups + index % groups) + self.second;
            bytes[end - groups * STRIP_ROWS + within] = zero_point;
        }
    }

    /// Writes the scales and offsets, prescaled, and returns the factor that undoes the prescaling.
    fn scales(&mut self, kind: Scales, planes: &Planes) -> f64 {
        if kind == Scales::RowAndColumn {
            return planes.scales[0].into();
        }
        if let Some((group, Shift::Zero)) = kind.grouping() {
            self.zero_points(group, &planes.zero_points);
        }
        if let Scales::Grouped { group, .. } = kind {
            return self.grouped_scales(group, planes);
        }
        if kind == Scales::Minifloat {
            let minifloats = planes.minifloats.iter().map(|&bits| Planes::minifloat(bits));
            let (prescale, second) = (prescale(minifloats.clone()), self.second);
            let halves =
                minifloats.map(|value| f16::from_f64(f64::from(value) * prescale).to_bits());
            // Each has no sign, and only three bits of mantissa.
            let bytes = halves.map(|half| u32::from(half >> 7));
            self.fields(4, bytes, |group| (group / 2, group % 2 * 8 + 16 * second));
            return f64::from(planes.scales[0]) / prescale;
        }
        let offsets = if kind.stores_offsets() { &planes.offsets[..] } else { &[] };
        let stored = planes.scales.iter().chain(offsets).copied();
        let prescale = prescale(stored.chain(planes.groups().map(|(scale, _)| scale)));
        let half =
            |value: &f32| u32::from(f16::from_f32((f64::from(*value) * prescale) as f32).to_bits());
        let (words, second) = (self.codec.scale_words, self.second);
        match kind {
            Scales::Single { .. } => {
                self.singles(0, &planes.scales, prescale);
                self.singles(1, offsets, prescale);
            }
            Scales::Block => {
                let (tiles, blocks) = (planes.codes.len() / TILE_COLUMNS, planes.scales.len());
                let of_tile = |tile| half(&planes.scales[tile * blocks / tiles]);
                self.fields(1, (0..tiles).map(of_tile), |_| (0, 16 * second));
            }
            Scales::Nested { group, .. } => {
                let per_tile = TILE_COLUMNS / group;
                let byte =
                    |first| move |group: usize| (first + group / 2, group % 2 * 8 + 16 * second);
                let biased =
                    planes.group_scales.iter().map(|&factor| u32::from(factor as u8 ^ 0x80));
                self.fields(per_tile, biased, byte(0));
                self.fields(
                    per_tile,
                    planes.group_offsets.iter().map(|&factor| factor.into()),
                    byte(words),
                );
                let run = 1 + usize::from(self.codec.has_offset);
                for (word, values) in [&planes.scales, &planes.offsets].into_iter().enumerate() {
                    for (chunk, value) in values.iter().enumerate() {
                        let header = chunk * self.codec.chunk_bytes() / 4;
                        self.strip[header + run * self.pair + word] |= half(value) << (16 * second);
                    }
                }
            }
            _ => {
                self.fields(2, planes.scales.iter().map(half), |group| (group, 16 * second));
                self.fields(2, planes.offsets.iter().map(half), |group| {
                    (words + group, 16 * second)
                });
            }
        }
        prescale.recip()
    }

    /// Places one field for each group; `place` gives its word and shift from its index in the tile.
    fn fields(
        &mut self,
        per_tile: usize,
        mut fields: impl ExactSizeIterator<Item = u32>,
        place: impl Fn(usize) -> (usize, usize),
    ) {
        let Codec { bits: [low, high], scale_words, has_offset, .. } = self.codec;
        let run = scale_words * (1 + usize::from(has_offset));
        for tile in 0..fields.len().div_ceil(per_tile) {
            let words = &mut self.strip[self.codec.tile_at(tile) / 4 + 32 * (low + high)..];
            for (group, field) in fields.by_ref().take(per_tile).enumerate() {
                let (word, shift) = place(group);
                words[interleaved(run, STRIP_ROWS / 2, self.pair, word)] |= field << shift;
            }
        }
    }
}
