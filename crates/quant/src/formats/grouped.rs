//! The integer formats that AWQ, GPTQ, compressed-tensors and MLX checkpoints are repacked into. A
//! block is one group: an f16 scale, an f16 [`Shift`] if it has one, then its codes from the lowest
//! bits up. Each row also has an f32 scale, which lets those halves stand for BF16 numbers: see
//! [`crate::Packed::scaled`].
//!
//! With an F in its name, a format has its scale and any offset as f32, and no scale for each row.

use half::f16;

use super::bits::short_at;
use crate::quantise::Quantiser;
use crate::{Codes, Encoding, Layout, Planes, Scales, Shift};

pub const S2_G32: Layout = layout::<2, 32>("S2_G32", Shift::None);
pub const S2_G128: Layout = layout::<2, 128>("S2_G128", Shift::None);
pub const S3_G32: Layout = layout::<3, 32>("S3_G32", Shift::None);
pub const S4_G32: Layout = layout::<4, 32>("S4_G32", Shift::None);
pub const S4_G64: Layout = layout::<4, 64>("S4_G64", Shift::None);
pub const Z2_G32: Layout = layout::<2, 32>("Z2_G32", Shift::Zero);
pub const Z2_G64: Layout = layout::<2, 64>("Z2_G64", Shift::Zero);
pub const Z2_G128: Layout = layout::<2, 128>("Z2_G128", Shift::Zero);
pub const Z3_G32: Layout = layout::<3, 32>("Z3_G32", Shift::Zero);
pub const Z3_G64: Layout = layout::<3, 64>("Z3_G64", Shift::Zero);
pub const Z3_G128: Layout = layout::<3, 128>("Z3_G128", Shift::Zero);
pub const Z4_G32: Layout = layout::<4, 32>("Z4_G32", Shift::Zero);
pub const Z4_G64: Layout = layout::<4, 64>("Z4_G64", Shift::Zero);
pub const Z4_G128: Layout = layout::<4, 128>("Z4_G128", Shift::Zero);
pub const Z8_G32: Layout = layout::<8, 32>("Z8_G32", Shift::Zero);
pub const Z8_G64: Layout = layout::<8, 64>("Z8_G64", Shift::Zero);
pub const A2_G32: Layout = layout::<2, 32>("A2_G32", Shift::Offset);
pub const A2_G64: Layout = layout::<2, 64>("A2_G64", Shift::Offset);
pub const A2_G128: Layout = layout::<2, 128>("A2_G128", Shift::Offset);
pub const A3_G32: Layout = layout::<3, 32>("A3_G32", Shift::Offset);
pub const A3_G64: Layout = layout::<3, 64>("A3_G64", Shift::Offset);
pub const A4_G32: Layout = layout::<4, 32>("A4_G32", Shift::Offset);
pub const A4_G64: Layout = layout::<4, 64>("A4_G64", Shift::Offset);
pub const A5_G32: Layout = layout::<5, 32>("A5_G32", Shift::Offset);
pub const A5_G64: Layout = layout::<5, 64>("A5_G64", Shift::Offset);
pub const A6_G32: Layout = layout::<6, 32>("A6_G32", Shift::Offset);
pub const A6_G64: Layout = layout::<6, 64>("A6_G64", Shift::Offset);
pub const A8_G32: Layout = layout::<8, 32>("A8_G32", Shift::Offset);
pub const A8_G64: Layout = layout::<8, 64>("A8_G64", Shift::Offset);
pub const S4F_G32: Layout = with_singles::<4, 32>("S4F_G32", Shift::None);
pub const S4F_G64: Layout = with_singles::<4, 64>("S4F_G64", Shift::None);
pub const A2F_G32: Layout = with_singles::<2, 32>("A2F_G32", Shift::Offset);
pub const A2F_G64: Layout = with_singles::<2, 64>("A2F_G64", Shift::Offset);
pub const A2F_G128: Layout = with_singles::<2, 128>("A2F_G128", Shift::Offset);
pub const A3F_G32: Layout = with_singles::<3, 32>("A3F_G32", Shift::Offset);
pub const A3F_G64: Layout = with_singles::<3, 64>("A3F_G64", Shift::Offset);
pub const A3F_G128: Layout = with_singles::<3, 128>("A3F_G128", Shift::Offset);
pub const A4F_G32: Layout = with_singles::<4, 32>("A4F_G32", Shift::Offset);
pub const A4F_G64: Layout = with_singles::<4, 64>("A4F_G64", Shift::Offset);
pub const A4F_G128: Layout = with_singles::<4, 128>("A4F_G128", Shift::Offset);
pub const A5F_G32: Layout = with_singles::<5, 32>("A5F_G32", Shift::Offset);
pub const A5F_G64: Layout = with_singles::<5, 64>("A5F_G64", Shift::Offset);
pub const A6F_G32: Layout = with_singles::<6, 32>("A6F_G32", Shift::Offset);
pub const A6F_G64: Layout = with_singles::<6, 64>("A6F_G64", Shift::Offset);
pub const A8F_G32: Layout = with_singles::<8, 32>("A8F_G32", Shift::Offset);
pub const A8F_G64: Layout = with_singles::<8, 64>("A8F_G64", Shift::Offset);

const fn layout<const BITS: usize, const GROUP: usize>(name: &'static str, shift: Shift) -> Layout {
    let is_symmetric = matches!(shift, Shift::None);
    let zero = if is_symmetric { 1 << (BITS - 1) } else { 0 };
    Layout {
        name,
        ggml_id: None,
        block_weights: GROUP,
        block_bytes: GROUP * BITS / 8 + if is_symmetric { 2 } else { 4 },
        encoding: Encoding::Quantised(
            Codes::Integer { bits: BITS as u8, zero },
            Scales::Grouped { group: GROUP, shift },
        ),
        scale_at: 0,
        split: split::<BITS, GROUP>,
        quantiser: Quantiser::None,
    }
}

const fn with_singles<const BITS: usize, const GROUP: usize>(
    name: &'static str,
    shift: Shift,
) -> Layout {
    let offset = matches!(shift, Shift::Offset);
    let zero = if offset { 0 } else { 1 << (BITS - 1) };
    Layout {
        block_bytes: GROUP * BITS / 8 + if offset { 8 } else { 4 },
        encoding: Encoding::Quantised(
            Codes::Integer { bits: BITS as u8, zero },
            Scales::Single { group: GROUP, offset },
        ),
        split: split_singles::<BITS, GROUP>,
        ..layout::<BITS, GROUP>(name, shift)
    }
}

fn split_singles<const BITS: usize, const GROUP: usize>(block: &[u8], planes: &mut Planes) {
    let (fields, bytes) = block.split_at(block.len() - GROUP * BITS / 8);
    let mut fields = fields.as_chunks().0.iter().map(|&field| f32::from_le_bytes(field));
    planes.scales.extend(fields.next());
    planes.offsets.extend(fields.next());
    split_codes::<BITS, GROUP>(bytes, planes);
}

fn split<const BITS: usize, const GROUP: usize>(block: &[u8], planes: &mut Planes) {
    let (fields, bytes) = block.split_at(block.len() - GROUP * BITS / 8);
    let shift = if fields.len() == 4 { short_at(fields, 2) } else { 0 };
    planes.halves.push([short_at(fields, 0), shift].map(f16::from_bits));
    split_codes::<BITS, GROUP>(bytes, planes);
}

fn split_codes<const BITS: usize, const GROUP: usize>(bytes: &[u8], planes: &mut Planes) {
    let mut codes = [0; GROUP];
    for (eight, bytes) in codes.as_chunks_mut::<8>().0.iter_mut().zip(bytes.as_chunks::<BITS>().0) {
        let word = bytes.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte));
        *eight = std::array::from_fn(|at| (word >> (at * BITS) & ((1 << BITS) - 1)) as u8);
    }
    planes.codes.extend_from_slice(&codes);
}

/// Works out the scales and offsets of a row from its halves and its own scale.
pub fn resolve(shift: Shift, planes: &mut Planes) {
    for [scale, second] in planes.halves.iter().map(|halves| halves.map(f16::to_f32)) {
        let scale = planes.row_scale * scale;
        planes.scales.push(scale);
        match shift {
            Shift::None => {}
            Shift::Offset => planes.offsets.push(planes.row_scale * second),
            Shift::Zero => planes.offsets.push(scale * second),
        }
    }
}
