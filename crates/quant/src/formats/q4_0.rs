//! Q4_0: an f16 scale, then 16 bytes of nibbles.

use super::bits::{fields, half_at, put_fields, put_half};
use crate::quantise::{Fit, Quantiser};
use crate::{Codes, Encoding, Layout, Planes, Scales};

pub const LAYOUT: Layout = Layout {
    name: "Q4_0",
    ggml_id: Some(2),
    block_weights: 32,
    block_bytes: 18,
    encoding: Encoding::Quantised(
        Codes::Integer { bits: 4, zero: 8 },
        Scales::Half { offset: false },
    ),
    scale_at: 0,
    split,
    quantiser: Quantiser::Blocks(Fit::Extreme, pack),
};

fn split(block: &[u8], planes: &mut Planes) {
    planes.scales.push(half_at(block, 0));
    planes.codes.extend(fields::<4, 16, 32>(&block[2..]));
}

fn pack(planes: &Planes, block: &mut [u8]) {
    put_half(block, 0, planes.scales[0]);
    put_fields::<4, 16>(&mut block[2..], &planes.codes, 0);
}
