//! IQ1_S and IQ1_M: 11-bit indices of eight weights that are -1, 0 or 1, all moved up or down by
//! an eighth. Both start their indices with 32 low bytes.

use half::f16;

use super::bits::{fields, half_at, short_at};
use super::codebooks::{IQ1, layout, odd};
use crate::{Layout, Planes};

pub const S: Layout = layout(("IQ1_S", 19, 50), &IQ1, 32, split_s);
pub const M: Layout = layout(("IQ1_M", 29, 56), &IQ1, 16, split_m);

fn push_entry(planes: &mut Planes, low: u8, high: u8, down: bool) {
    IQ1.push(planes, [u16::from(down) << 11 | u16::from(high & 7) << 8 | u16::from(low)], 0);
}

/// An f16 scale, the low bytes, then for each group 16 bits: four indices' top three, three of
/// factor, and the direction.
fn split_s(block: &[u8], planes: &mut Planes) {
    planes.scales.push(half_at(block, 0) / 8.0);
    for (group, lows) in block[2..34].chunks(4).enumerate() {
        let bits = short_at(block, 34 + 2 * group);
        planes.group_scales.push(odd((bits >> 12) as u8 & 7));
        for (at, &low) in lows.iter().enumerate() {
            push_entry(planes, low, (bits >> (3 * at)) as u8, bits >> 15 == 1);
        }
    }
}

/// The low bytes, a nibble for each index with its top three bits and its direction, then four
/// times 16 bits: four 3-bit factors, and a nibble of the f16 scale.
fn split_m(block: &[u8], planes: &mut Planes) {
    let mut scale = 0;
    for quarter in 0..4 {
        let bits = short_at(block, 48 + 2 * quarter);
        planes.group_scales.extend([0, 3, 6, 9].map(|shift| odd((bits >> shift) as u8 & 7)));
        scale |= bits >> 12 << (4 * quarter);
    }
    planes.scales.push(f16::from_bits(scale).to_f32() / 8.0);
    for (&low, high) in block.iter().zip(fields::<4, 1, 32>(&block[32..])) {
        push_entry(planes, low, high, high >= 8);
    }
}

/// Overwrites the scale of an IQ1_M block.
pub fn put_scattered_scale(block: &mut [u8], scale: f32) {
    let nibbles = fields::<4, 1, 4>(&f16::from_f32(scale).to_le_bytes());
    for (byte, nibble) in block[49..].iter_mut().step_by(2).zip(nibbles) {
        *byte = *byte & 15 | nibble << 4;
    }
}
