//! Q5_1: an f16 scale, an f16 offset, 4 bytes of fifth bits, then 16 bytes of nibbles.

use super::bits::{five_bit_codes, half_at, put_fields, put_half};
use crate::quantise::{Fit, Quantiser};
use crate::{Codes, Encoding, Layout, Planes, Scales};

pub const LAYOUT: Layout = Layout {
    name: "Q5_1",
    ggml_id: Some(7),
    block_weights: 32,
    block_bytes: 24,
    encoding: Encoding::Quantised(
        Codes::Integer { bits: 5, zero: 0 },
        Scales::Half { offset: true },
    ),
    scale_at: 0,
    split,
    quantiser: Quantiser::Blocks(Fit::Range, pack),
};

fn split(block: &[u8], planes: &mut Planes) {
    planes.scales.push(half_at(block, 0));
    planes.offsets.push(half_at(block, 2));
    five_bit_codes(&block[4..], &mut planes.codes);
}

fn pack(planes: &Planes, block: &mut [u8]) {
    put_half(block, 0, planes.scales[0]);
    put_half(block, 2, planes.offsets[0]);
    put_fields::<1, 1>(&mut block[4..], &planes.codes, 4);
    put_fields::<4, 16>(&mut block[8..], &planes.codes, 0);
}
