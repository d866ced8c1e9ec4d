//! Q5_0: an f16 scale, 4 bytes of fifth bits, then 16 bytes of nibbles.

use super::bits::{fields, half_at, join};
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
};

fn split(block: &[u8], planes: &mut Planes) {
    planes.scales.push(half_at(block, 0));
    let high = fields::<1, 1, 32>(&block[2..]);
    planes.codes.extend(join(fields::<4, 16, 32>(&block[6..]), high, 4));
}
