//! Q4_K: an f16 scale, an f16 minimum, 12 bytes of 6-bit group scales and minimums, then 128
//! bytes of nibbles.

use super::bits::{fields, half_at, put_fields, put_half};
use crate::quantise::{Fit, Quantiser};
use crate::{Codes, Encoding, Layout, Planes, Scales};

pub const LAYOUT: Layout = Layout {
    name: "Q4_K",
    ggml_id: Some(12),
    block_weights: 256,
    block_bytes: 144,
    encoding: Encoding::Quantised(
        Codes::Integer { bits: 4, zero: 0 },
        Scales::Nested { group: 32, offset: true },
    ),
    scale_at: 0,
    split,
    quantiser: Quantiser::Blocks(Fit::Nested { factors: 0..=63 }, pack),
};

fn split(block: &[u8], planes: &mut Planes) {
    split_header(block, planes);
    planes.codes.extend(fields::<4, 32, 256>(&block[16..]));
}

/// Splits the first 16 bytes. Groups 0 to 3 have a byte each for their scale and their minimum;
/// groups 4 to 7 have a nibble each, topped up by the two spare bits of those bytes.
pub fn split_header(block: &[u8], planes: &mut Planes) {
    planes.scales.push(half_at(block, 0));
    planes.offsets.push(-half_at(block, 2));
    let factors = |whole: &[u8], nibble_shift: u8| -> [u8; 8] {
        std::array::from_fn(|group| match group {
            0..4 => whole[group] & 63,
            _ => block[8 + group] >> nibble_shift & 15 | whole[group - 4] >> 6 << 4,
        })
    };
    planes.group_scales.extend(factors(&block[4..8], 0).map(|factor| factor as i8));
    planes.group_offsets.extend(factors(&block[8..12], 4));
}

fn pack(planes: &Planes, block: &mut [u8]) {
    pack_header(planes, block);
    put_fields::<4, 32>(&mut block[16..], &planes.codes, 0);
}

pub fn pack_header(planes: &Planes, block: &mut [u8]) {
    put_half(block, 0, planes.scales[0]);
    put_half(block, 2, -planes.offsets[0]);
    for group in 0..4 {
        let pair = |group: usize| [planes.group_scales[group] as u8, planes.group_offsets[group]];
        let (early, late) = (pair(group), pair(group + 4));
        block[4 + group] = early[0] | late[0] >> 4 << 6;
        block[8 + group] = early[1] | late[1] >> 4 << 6;
        block[12 + group] = late[0] & 15 | late[1] << 4;
    }
}
