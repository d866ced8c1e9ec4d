//! Q5_0: an f16 scale, 4 bytes of fifth bits, then 16 bytes of nibbles.

use super::bits::{fields, half_at, join, put_fields, put_half, single_bits};
use crate::quantise::{Fit, Quantiser};
use crate::{Codes, Encoding, Layout, Planes, Scales};

pub const LAYOUT: Layout = Layout {
    name: "Q5_0",
    ggml_id: Some(6),
    block_weights: 32,
    block_bytes: 22,
    encoding: Encoding::Quantised(
        Codes::Integer { bits: 5, zero: 16 },
        Scales::Half { offset: false },
    ),
    scale_at: 0,
    split,
    quantiser: Quantiser::Blocks(Fit::Extreme, pack),
};

fn split(block: &[u8], planes: &mut Planes) {
    planes.scales.push(half_at(block, 0));
    let high = single_bits(&block[2..]);
    planes.codes.extend(join(fields::<4, 16, 32>(&block[6..]), high, 4));
}

fn pack(planes: &Planes, block: &mut [u8]) {
    put_half(block, 0, planes.scales[0]);
    put_fields::<1, 1>(&mut block[2..], &planes.codes, 4);
    put_fields::<4, 16>(&mut block[6..], &planes.codes, 0);
}
