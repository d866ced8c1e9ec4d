//! The integer formats that AWQ, GPTQ, compressed-tensors and MLX checkpoints are repacked into. A
//! group is a scale, its [`Shift`] if it has one, then its codes from the lowest bits up. A block is
//! one group, or two groups of 16.
//!
//! Scales and offsets are f16, and each row also has an f32 scale, which lets those halves stand for
//! BF16 numbers: see [`crate::Packed::scaled`]. With an F in its name, a format has them as f32, and
//! no scale for each row. A zero point is a byte.

use half::f16;

use super::bits::short_at;
use crate::quantise::Quantiser;
use crate::{Codes, Encoding, Layout, Planes, Scales, Shift};

pub const fn with_halves<const BITS: usize, const GROUP: usize>(
    name: &'static str,
    shift: Shift,
) -> Layout {
    let scales = Scales::Grouped { group: GROUP, shift };
    layout::<BITS, GROUP, 2>(name, scales, shift)
}

pub const fn with_singles<const BITS: usize, const GROUP: usize>(
    name: &'static str,
    shift: Shift,
) -> Layout {
    let scales = Scales::Single { group: GROUP, shift };
    layout::<BITS, GROUP, 4>(name, scales, shift)
}

/// `FLOAT` is the size of a scale.
const fn layout<const BITS: usize, const GROUP: usize, const FLOAT: usize>(
    name: &'static str,
    scales: Scales,
    shift: Shift,
) -> Layout {
    let (zero, shift_bytes) = match shift {
        Shift::None => (1 << (BITS - 1), 0),
        Shift::Offset => (0, FLOAT),
        Shift::Zero => (0, 1),
    };
    let groups = 32_usize.div_ceil(GROUP);
    Layout {
        name,
        ggml_id: None,
        block_weights: groups * GROUP,
        block_bytes: groups * (FLOAT + shift_bytes + GROUP * BITS / 8),
        encoding: Encoding::Quantised(Codes::Integer { bits: BITS as u8, zero }, scales),
        scale_at: 0,
        split: split::<BITS, GROUP, FLOAT>,
        quantiser: Quantiser::None,
    }
}

fn split<const BITS: usize, const GROUP: usize, const FLOAT: usize>(
    block: &[u8],
    planes: &mut Planes,
) {
    for group in block.chunks(block.len() / 32_usize.div_ceil(GROUP)) {
        let (fields, bytes) = group.split_at(group.len() - GROUP * BITS / 8);
        let (floats, zero_point) = fields.split_at(fields.len() / FLOAT * FLOAT);
        if FLOAT == size_of::<f32>() {
            let mut singles = floats.as_chunks().0.iter().map(|&field| f32::from_le_bytes(field));
            planes.scales.extend(singles.next());
            planes.offsets.extend(singles.next());
        } else {
            let offset = if floats.len() > FLOAT { short_at(floats, FLOAT) } else { 0 };
            planes.halves.push([short_at(floats, 0), offset].map(f16::from_bits));
        }
        planes.zero_points.extend(zero_point.first());
        split_codes::<BITS, GROUP>(bytes, planes);
    }
}

fn split_codes<const BITS: usize, const GROUP: usize>(bytes: &[u8], planes: &mut Planes) {
    let mut codes = [0; GROUP];
    for (eight, bytes) in codes.as_chunks_mut::<8>().0.iter_mut().zip(bytes.as_chunks::<BITS>().0) {
        let word = bytes.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte));
        *eight = std::array::from_fn(|at| (word >> (at * BITS) & ((1 << BITS) - 1)) as u8);
    }
    planes.codes.extend_from_slice(&codes);
}

/// Works out the scales and offsets of a row from its halves, its own scale and its zero points.
pub fn resolve(shift: Shift, planes: &mut Planes) {
    for [scale, offset] in planes.halves.iter().map(|halves| halves.map(f16::to_f32)) {
        planes.scales.push(planes.row_scale * scale);
        planes.offsets.extend((shift == Shift::Offset).then_some(planes.row_scale * offset));
    }
    let groups = planes.zero_points.iter().zip(&planes.scales);
    planes.offsets.extend(groups.map(|(&zero, scale)| -f32::from(zero) * scale));
}
