//! The codebooks of the IQ1 to IQ3 formats: constants of ggml's, written by tools/codebooks.py.
//!
//! An entry is the levels of 4 or 8 weights. Splitting looks each one up and gives every weight a
//! 4-bit code: its level, and above that its sign.

use crate::quantise::Quantiser;
use crate::{Codes, Encoding, Layout, Planes, Scales};

pub static IQ1: &[[u8; 8]] = include_bytes!("iq1_s.bin").as_chunks().0;
pub static IQ2_XXS: &[[u8; 8]] = include_bytes!("iq2_xxs.bin").as_chunks().0;
pub static IQ2_XS: &[[u8; 8]] = include_bytes!("iq2_xs.bin").as_chunks().0;
pub static IQ2_S: &[[u8; 8]] = include_bytes!("iq2_s.bin").as_chunks().0;
pub static IQ3_XXS: &[[u8; 4]] = include_bytes!("iq3_xxs.bin").as_chunks().0;
pub static IQ3_S: &[[u8; 4]] = include_bytes!("iq3_s.bin").as_chunks().0;

/// A format with blocks of 256 weights, `group` of which share a factor.
pub const fn layout(
    (name, ggml_id, block_bytes): (&'static str, u32, usize),
    table: &'static [i8; 16],
    group: usize,
    split: fn(&[u8], &mut Planes),
) -> Layout {
    Layout {
        name,
        ggml_id: Some(ggml_id),
        block_weights: 256,
        block_bytes,
        encoding: Encoding::Quantised(Codes::Table(table), Scales::Nested { group, offset: false }),
        scale_at: 0,
        split,
        quantiser: Quantiser::None,
    }
}

/// The table of codes whose levels have these magnitudes.
pub const fn signed(magnitudes: &[i8]) -> [i8; 16] {
    let (mut table, mut level) = ([0; 16], 0);
    while level < magnitudes.len() {
        (table[level], table[8 + level]) = (magnitudes[level], -magnitudes[level]);
        level += 1;
    }
    table
}

/// Appends eight weights, negative where `signs` has a bit set.
#[inline(always)]
pub fn push(planes: &mut Planes, levels: [u8; 8], signs: u8) {
    let codes = u64::from_le_bytes(levels) | super::bits::one_bit_a_byte(signs) << 3;
    planes.codes.extend_from_slice(&codes.to_le_bytes());
}

/// Eight signs from the lowest seven bits: the last makes the count of negative ones even.
pub fn with_parity(bits: u32) -> u8 {
    let seven = bits as u8 & 127;
    seven | (seven.count_ones() as u8) << 7
}

/// A group's scale factor from its stored bits: the odd number `2 * bits + 1`.
pub fn odd(bits: u8) -> i8 {
    2 * bits as i8 + 1
}
