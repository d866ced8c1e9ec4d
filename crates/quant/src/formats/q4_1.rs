//! Q4_1: an f16 scale, an f16 offset, then 16 bytes of nibbles.

use super::bits::{fields, half_at};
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
};

fn split(block: &[u8], planes: &mut Planes) {
    planes.scales.push(half_at(block, 0));
    planes.offsets.push(half_at(block, 2));
    planes.codes.extend(fields::<4, 16, 32>(&block[4..]));
}
