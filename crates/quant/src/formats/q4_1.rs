//! Q4_1: an f16 scale, an f16 offset, then 16 bytes of nibbles.

use super::bits::{fields, half_at, put_fields, put_half};
use crate::quantise::{Fit, Quantiser};
use crate::{Codes, Encoding, Layout, Planes, Scales};

pub const LAYOUT: Layout = Layout {
    name: "Q4_1",
    ggml_id: Some(3),
    block_weights: 32,
    block_bytes: 20,
    encoding: Encoding::Quantised(
        Codes::Integer { bits: 4, zero: 0 },
        Scales::Half { offset: true },
    ),
    scale_at: 0,
    split,
    quantiser: Quantiser::Blocks(Fit::Range, pack),
};

fn split(block: &[u8], planes: &mut Planes) {
    planes.scales.push(half_at(block, 0));
    planes.offsets.push(half_at(block, 2));
    planes.codes.extend(fields::<4, 16, 32>(&block[4..]));
}

fn pack(planes: &Planes, block: &mut [u8]) {
    put_half(block, 0, planes.scales[0]);
    put_half(block, 2, planes.offsets[0]);
    put_fields::<4, 16>(&mut block[4..], &planes.codes, 0);
}
