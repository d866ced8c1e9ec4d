//! Q8_F32: an f32 scale, then 32 signed bytes. No file holds it: it carries weights that a caller
//! has quantised with scales that f16 would round.

use crate::quantise::{Fit, Quantiser};
use crate::{Codes, Encoding, Layout, Planes, Scales};

pub const LAYOUT: Layout = Layout {
    name: "Q8_F32",
    ggml_id: None,
    block_weights: 32,
    block_bytes: 36,
    encoding: Encoding::Quantised(Codes::Integer { bits: 8, zero: 128 }, Scales::SINGLE),
    scale_at: 0,
    split,
    quantiser: Quantiser::Blocks(Fit::Symmetric, pack),
};

fn split(block: &[u8], planes: &mut Planes) {
    planes.scales.push(f32::from_le_bytes([block[0], block[1], block[2], block[3]]));
    planes.codes.extend(block[4..].iter().map(|signed| signed ^ 0x80));
}

fn pack(planes: &Planes, block: &mut [u8]) {
    block[..4].copy_from_slice(&planes.scales[0].to_le_bytes());
    block[4..].iter_mut().zip(&planes.codes).for_each(|(signed, code)| *signed = code ^ 0x80);
}

/// Converts a row to Q8_F32 without loss. Its format must have no offsets, and one scale for every
/// 32 weights or more.
pub fn widen(kind: Codes, planes: &Planes, row: &mut [u8]) {
    let scales: Vec<_> = planes.groups().map(|(scale, _)| scale).collect();
    let blocks = row.chunks_mut(LAYOUT.block_bytes).zip(planes.codes.chunks(32));
    for (index, (block, codes)) in blocks.enumerate() {
        let scale = scales[index * 32 * scales.len() / planes.codes.len()];
        block[..4].copy_from_slice(&scale.to_le_bytes());
        block[4..].iter_mut().zip(codes).for_each(|(byte, &code)| *byte = kind.value(code) as u8);
    }
}
