//! 8-bit floats. F8_E4M3 is plain bytes, and its scales are no part of them: see
//! [`crate::Packed::scaled`]. A block of the others is an f32 scale, then 32, 64 or 128 such bytes,
//! or fewer at the end of a row.

use crate::quantise::Quantiser;
use crate::{Encoding, FP8_BLOCK, Layout, Planes};

/// What [`Planes::minifloat`] must be multiplied by to give the value of an E4M3 code.
pub const UNIT: f32 = 256.0;

pub const BY_ROW: Layout = Layout {
    name: "F8_E4M3",
    ggml_id: Some(43),
    block_weights: 1,
    block_bytes: 1,
    encoding: Encoding::Fp8 { block: None },
    scale_at: 0,
    split: |row, planes| planes.codes.extend_from_slice(row),
    quantiser: Quantiser::None,
};

pub const B32: Layout = by_block("F8_B32", 32);
pub const B64: Layout = by_block("F8_B64", 64);
pub const B128: Layout = by_block("F8_B128", FP8_BLOCK);

const fn by_block(name: &'static str, block: usize) -> Layout {
    Layout {
        name,
        ggml_id: None,
        block_weights: block,
        block_bytes: 4 + block,
        encoding: Encoding::Fp8 { block: Some(block) },
        split: |block, planes| {
            planes.scales.push(UNIT * f32::from_le_bytes([block[0], block[1], block[2], block[3]]));
            planes.codes.extend_from_slice(&block[4..]);
        },
        ..BY_ROW
    }
}

pub fn decode(planes: &Planes, block: usize, out: &mut [f32]) {
    let blocks = planes.codes.chunks(block).zip(out.chunks_mut(block));
    for (scale, (codes, out)) in planes.scales.iter().zip(blocks) {
        out.iter_mut().zip(codes).for_each(|(out, &code)| *out = scale * Planes::minifloat(code));
    }
}

/// Doubles the codes and halves their scale for as long as the largest code has room, which changes
/// no weight.
pub fn normalise(codes: &mut [u8], scale: &mut f32) {
    /// The magnitude of 224, which is half of the largest value.
    const HALF_OF_MAX: u8 = 0x76;
    // The exponent grows by 1, or for a subnormal the mantissa doubles.
    let doubled = |code: u8| code + (code & 0x7f).min(8);
    let mut largest = codes.iter().map(|code| code & 0x7f).max().unwrap_or(0);
    while (1..=HALF_OF_MAX).contains(&largest) && (*scale / 2.0).is_normal() {
        codes.iter_mut().for_each(|code| *code = doubled(*code));
        (largest, *scale) = (doubled(largest), *scale / 2.0);
    }
}
