//! Q8_0: an f16 scale, then 32 signed bytes.

use super::bits::{half_at, put_half};
use crate::quantise::{Fit, Quantiser};
use crate::{Codes, Encoding, Layout, Planes, Scales};

pub const LAYOUT: Layout = Layout {
    name: "Q8_0",
    ggml_id: Some(8),
    block_weights: 32,
    block_bytes: 34,
    encoding: Encoding::Quantised(
        Codes::Integer { bits: 8, zero: 128 },
        Scales::Half { offset: false },
    ),
    scale_at: 0,
    split,
    quantiser: Quantiser::Blocks(Fit::Symmetric, pack),
};

fn split(block: &[u8], planes: &mut Planes) {
    planes.scales.push(half_at(block, 0));
    planes.codes.extend(block[2..].iter().map(|signed| signed ^ 0x80));
}

fn pack(planes: &Planes, block: &mut [u8]) {
    put_half(block, 0, planes.scales[0]);
    block[2..].iter_mut().zip(&planes.codes).for_each(|(signed, code)| *signed = code ^ 0x80);
}
