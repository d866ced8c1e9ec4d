//! Q2_K: 16 bytes that each hold a group's 4-bit scale and minimum, 64 bytes of 2-bit codes, an
//! f16 scale and an f16 minimum.

use super::bits::{fields, half_at, put_fields, put_half};
use crate::quantise::{Fit, Quantiser};
use crate::{Codes, Encoding, Layout, Planes, Scales};

pub const LAYOUT: Layout = Layout {
    name: "Q2_K",
    ggml_id: Some(10),
    block_weights: 256,
    block_bytes: 84,
    encoding: Encoding::Quantised(
        Codes::Integer { bits: 2, zero: 0 },
        Scales::Nested { group: 16, offset: true },
    ),
    scale_at: 80,
    split,
    quantiser: Quantiser::Blocks(Fit::Nested { factors: 0..=15 }, pack),
};

fn split(block: &[u8], planes: &mut Planes) {
    planes.scales.push(half_at(block, 80));
    planes.offsets.push(-half_at(block, 82));
    planes.group_scales.extend(block[..16].iter().map(|pair| (pair & 15) as i8));
    planes.group_offsets.extend(block[..16].iter().map(|pair| pair >> 4));
    planes.codes.extend(fields::<2, 32, 256>(&block[16..]));
}

fn pack(planes: &Planes, block: &mut [u8]) {
    for (group, pair) in block[..16].iter_mut().enumerate() {
        *pair = planes.group_scales[group] as u8 | planes.group_offsets[group] << 4;
    }
    put_fields::<2, 32>(&mut block[16..], &planes.codes, 0);
    put_half(block, 80, planes.scales[0]);
    put_half(block, 82, -planes.offsets[0]);
}
