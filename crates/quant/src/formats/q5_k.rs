//! Q5_K: the 16-byte header of Q4_K, 32 bytes of fifth bits, then 128 bytes of nibbles.

use super::bits::{fields, join, put_fields};
use crate::quantise::{Fit, Quantiser};
use crate::{Codes, Encoding, Layout, Planes, Scales};

pub const LAYOUT: Layout = Layout {
    name: "Q5_K",
    ggml_id: Some(13),
    block_weights: 256,
    block_bytes: 176,
    encoding: Encoding::Quantised(
        Codes::Integer { bits: 5, zero: 0 },
        Scales::Nested { group: 32, offset: true },
    ),
    scale_at: 0,
    split,
    quantiser: Quantiser::Blocks(Fit::Nested { factors: 0..=63 }, pack),
};

fn split(block: &[u8], planes: &mut Planes) {
    super::q4_k::split_header(block, planes);
    let high = fields::<1, 32, 256>(&block[16..]);
    planes.codes.extend(join(fields::<4, 32, 256>(&block[48..]), high, 4));
}

fn pack(planes: &Planes, block: &mut [u8]) {
    super::q4_k::pack_header(planes, block);
    put_fields::<1, 32>(&mut block[16..], &planes.codes, 4);
    put_fields::<4, 32>(&mut block[48..], &planes.codes, 0);
}
