//! Q5_K: the 16-byte header of Q4_K, 32 bytes of fifth bits, then 128 bytes of nibbles.

use super::bits::{fields, join};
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
};

fn split(block: &[u8], planes: &mut Planes) {
    super::q4_k::split_header(block, planes);
    let high = fields::<1, 32, 256>(&block[16..]);
    planes.codes.extend(join(fields::<4, 32, 256>(&block[48..]), high, 4));
}
