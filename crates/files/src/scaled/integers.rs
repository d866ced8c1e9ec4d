//! Repacks integer codes with a scale for each group, whichever library packed them.

use std::borrow::Cow;

use half::f16;
use quantmill_quant::{Encoding, Format, Layout, Packed, Scales, Shape, Shift};
use rayon::prelude::*;

use crate::rearrange::Rearrangement;
use crate::{Dtype, Entry, Result};

/// One weight's scales, and how its codes lie. Codes fill a word from its lowest bits up, and may
/// go on in the next.
#[derive(Debug)]
pub struct Integers {
    pub(super) packing: Packing,
    pub(super) bits: usize,
    /// Groups in a row.
    pub(super) groups: usize,
    /// Columns in a group. The last may have fewer.
    pub(super) group_size: usize,
    pub(super) scales: Entry,
    pub(super) levels: Levels,
    /// With act-order, the columns of each group in turn.
    pub order: Option<Vec<u32>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Packing {
    /// Row after row. Scales are `[row][group]`, and words of zero points `[rows][group]`.
    Rows,
    /// Words of codes are `[columns][row]`, scales `[group][row]`, and zero points `[group][rows]`.
    Gptq,
    /// Like GPTQ, but words of codes are `[column][rows]`. A word has rows 0, 2, 4, 6, 1, 3, 5, 7.
    Awq,
}

/// What a code stands for.
#[derive(Debug)]
pub(super) enum Levels {
    /// `(code - 2^(bits - 1)) * scale`
    Symmetric,
    /// `(code - zero) * scale`
    ZeroPoints {
        zeros: Entry,
        /// Whether each is stored as one less, as in the first version of GPTQ.
        are_lowered: bool,
    },
    /// `code * scale + offset`
    Offsets(Entry),
}

impl Levels {
    /// Symmetric checkpoints may store their zero points too.
    pub fn of_zeros(zeros: Entry, bits: usize, are_lowered: bool) -> Self {
        let middle = [(1 << (bits - 1)) - u8::from(are_lowered); 8];
        let pattern = Vec::from_iter(packed_eight(middle, bits));
        let is_symmetric = zeros.bytes().iter().zip(pattern.iter().cycle()).all(|(a, b)| a == b);
        zeros.mapped.release();
        if is_symmetric { Self::Symmetric } else { Self::ZeroPoints { zeros, are_lowered } }
    }

    pub fn entry(&self) -> Option<&Entry> {
        match self {
            Self::Symmetric => None,
            Self::ZeroPoints { zeros: entry, .. } | Self::Offsets(entry) => Some(entry),
        }
    }
}

/// Field `index` of a run of fields of `bits` bits.
fn field(bytes: &[u8], bits: usize, index: usize) -> u8 {
    let (first, last) = (index * bits, index * bits + bits - 1);
    (u16::from_le_bytes([bytes[first / 8], bytes[last / 8]]) >> (first % 8) & ((1 << bits) - 1))
        as u8
}

/// The same field before it was lowered by 1, which takes a 0 round to the largest value. GPTQModel
/// lowers all fields of a word in one subtraction, so that also borrows from the next. Fields of 3
/// bits, which cross words, it lowers one by one.
fn raised_field(bytes: &[u8], bits: usize, index: usize) -> u8 {
    let (largest, per_word) = ((1 << bits) - 1, 32 / bits);
    if bits == 3 {
        return (field(bytes, bits, index) + 1) & largest as u8;
    }
    let word = u32::from_le_bytes(bytes.as_chunks().0[index / per_word]);
    field(&word.wrapping_add(u32::MAX / largest).to_le_bytes(), bits, index % per_word)
}

/// The `bits` bytes that eight such fields fill.
fn packed_eight(fields: [u8; 8], bits: usize) -> impl Iterator<Item = u8> {
    let word = fields.iter().rev().fold(0, |word, &field| word << bits | u64::from(field));
    word.to_le_bytes().into_iter().take(bits)
}

/// Where AWQ puts a row among the nibbles of its word.
fn awq_nibble(row: usize) -> usize {
    row % 8 / 2 + row % 2 * 4
}

impl Integers {
    /// The smallest format that holds it exactly once its columns are in [`Integers::order`], if any does.
    pub fn format(&self, columns: usize) -> Option<Format> {
        let is_half =
            |entry: &Entry| matches!(entry.dtype, Dtype::Known(Format::F16 | Format::BF16));
        let fits_halves = match &self.levels {
            Levels::Offsets(offsets) => is_half(&self.scales) && is_half(offsets),
            _ => is_half(&self.scales) || self.has_one_scale(),
        };
        let suits = |format: &Format| {
            let layout = format.layout();
            let Encoding::Quantised(codes, scales) = layout.encoding else { return false };
            let Some((group, shift)) = scales.grouping() else { return false };
            let is_grouped = matches!(scales, Scales::Grouped { .. });
            let holds_levels = match self.levels {
                _ if is_grouped && !fits_halves => false,
                // A power of two times the scale is an exact offset.
                Levels::Symmetric => true,
                Levels::ZeroPoints { .. } => {
                    shift == Shift::Zero || shift == Shift::Offset && !is_grouped
                }
                Levels::Offsets(_) => shift == Shift::Offset,
            };
            usize::from(codes.bits()) == self.bits
                && self.group_size.is_multiple_of(group)
                && columns.is_multiple_of(layout.block_weights)
                && holds_levels
        };
        let formats = Format::ALL.iter().copied().filter(|it| it.is_grouped()).filter(suits);
        formats.min_by_key(|format| format.layout().row_bytes(columns))
    }

    /// Whether a row is one scale times whole numbers, so that the row's own f32 can be that scale.
    fn has_one_scale(&self) -> bool {
        self.groups == 1 && !matches!(self.levels, Levels::Offsets(_))
    }

    /// The weight in [`Integers::format`] with its columns in that order, or else in F32 with its
    /// columns in their own.
    pub fn read(
        &self,
        name: &str,
        format: Format,
        shape: Shape,
        codes: &[u8],
    ) -> Result<Packed<'static>> {
        let (rows, columns) = (shape.stack * shape.rows, shape.columns);
        let transposed = |rows, columns| {
            Rearrangement::Transpose { element_bytes: 4, rows, columns }.apply(codes).into()
        };
        let words: Cow<[u8]> = match self.packing {
            Packing::Rows => codes.into(),
            Packing::Gptq => transposed(columns * self.bits / 32, rows),
            Packing::Awq => transposed(columns, rows / 8),
        };
        let scales = self.scales.decode_scales()?;
        let offsets = match &self.levels {
            Levels::Offsets(offsets) => offsets.decode_scales()?,
            _ => vec![],
        };
        let mut bytes = vec![0; format.bytes_of(name, shape)?];
        let row_bytes = bytes.len() / rows;
        let repack = |(row, out): (usize, &mut [u8])| {
            let groups = (0..self.groups).map(|group| self.group(&scales, &offsets, row, group));
            let (groups, codes) = (Vec::from_iter(groups), self.row(&words, columns, row));
            match format.layout().encoding {
                Encoding::Quantised(_, scales) => {
                    self.write_blocks(&groups, &codes, format.layout(), scales, out)
                }
                _ => self.write_floats(&groups, &codes, out),
            }
        };
        let row_scales = bytes.par_chunks_mut(row_bytes).enumerate().map(repack).collect();
        let packed = Packed::new(name, format, shape, bytes)?;
        Ok(if format.has_row_scales() { packed.scaled(row_scales)? } else { packed })
    }

    fn group(&self, scales: &[f32], offsets: &[f32], row: usize, group: usize) -> Group {
        let (rows, per_word) = (scales.len() / self.groups, 32 / self.bits);
        let at = if self.packing == Packing::Rows {
            row * self.groups + group
        } else {
            group * rows + row
        };
        let zero = match &self.levels {
            Levels::Symmetric => 1 << (self.bits - 1),
            Levels::Offsets(_) => {
                return Group { scale: scales[at], zero: 0, offset: offsets[at] };
            }
            Levels::ZeroPoints { zeros, are_lowered } => {
                let index = match self.packing {
                    Packing::Rows => {
                        (row / per_word * self.groups + group) * per_word + row % per_word
                    }
                    Packing::Gptq => at,
                    Packing::Awq => at - row % 8 + awq_nibble(row),
                };
                let read = if *are_lowered { raised_field } else { field };
                read(zeros.bytes(), self.bits, index)
            }
        };
        Group { scale: scales[at], zero, offset: -f32::from(zero) * scales[at] }
    }

    /// One row's codes, group after group.
    fn row<'a>(&self, words: &'a [u8], columns: usize, row: usize) -> Cow<'a, [u8]> {
        let (bits, length) = (self.bits, columns * self.bits / 8);
        let own: Cow<[u8]> = match self.packing {
            Packing::Awq => {
                let pairs = words[row / 8 * 4 * columns..][..4 * columns].as_chunks::<8>().0;
                let nibbles =
                    |&pair| u64::from_le_bytes(pair) >> (4 * awq_nibble(row)) & 0xf_0000_000f;
                pairs.iter().map(nibbles).map(|it| (it | it >> 28) as u8).collect()
            }
            _ => words[row * length..][..length].into(),
        };
        let Some(order) = &self.order else { return own };
        let gather = |columns: &[u32; 8]| columns.map(|column| field(&own, bits, column as usize));
        order.as_chunks().0.iter().flat_map(|eight| packed_eight(gather(eight), bits)).collect()
    }

    /// Returns the row's scale, as [`Self::write_blocks`] does.
    fn write_floats(&self, groups: &[Group], codes: &[u8], out: &mut [u8]) -> f32 {
        let out = out.as_chunks_mut().0;
        for at in 0..out.len() {
            let Group { scale, offset, .. } = groups[at / self.group_size];
            let column = self.order.as_ref().map_or(at, |order| order[at] as usize);
            out[column] = (f32::from(field(codes, self.bits, at)) * scale + offset).to_le_bytes();
        }
        1.0
    }

    /// Writes a row's blocks. Where their fields are f16, it returns the row's scale, which brings
    /// the largest to the top of f16's range. A BF16 field is then exact down to 2^-31 of that one.
    fn write_blocks(
        &self,
        groups: &[Group],
        codes: &[u8],
        layout: &Layout,
        scales: Scales,
        out: &mut [u8],
    ) -> f32 {
        let (width, shift) = scales.grouping().expect("`format` gives only such formats");
        let size = |it: &Group| {
            it.scale.abs().max(if shift == Shift::Offset { it.offset.abs() } else { 0.0 })
        };
        let largest = groups.iter().map(size).fold(1e-20, f32::max);
        let power_of_two = f32::from_bits(largest.to_bits() & 0x7f80_0000);
        let row_scale = if self.has_one_scale() { largest } else { power_of_two } / 32768.0;
        let pieces = out.chunks_mut(layout.group_bytes()).zip(codes.chunks(width * self.bits / 8));
        for (index, (mut piece, codes)) in pieces.enumerate() {
            let Group { scale, zero, offset } = groups[index * width / self.group_size];
            let mut put = |bytes: &[u8]| {
                piece
                    .split_off_mut(..bytes.len())
                    .expect("a group has room")
                    .copy_from_slice(bytes);
            };
            for float in &[scale, offset][..1 + usize::from(shift == Shift::Offset)] {
                match scales {
                    Scales::Single { .. } => put(&float.to_le_bytes()),
                    _ => put(&f16::from_f32(float / row_scale).to_le_bytes()),
                }
            }
            if shift == Shift::Zero {
                put(&[zero]);
            }
            put(codes);
        }
        row_scale
    }
}

/// A weight is `code * scale + offset`. With a zero point, the offset is `-zero * scale`.
#[derive(Clone, Copy)]
struct Group {
    scale: f32,
    zero: u8,
    offset: f32,
}
