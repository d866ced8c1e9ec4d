//! IQ4_NL: an f16 scale, then 16 bytes of nibbles that index a table.

use super::bits::{fields, half_at, put_fields, put_half};
use crate::quantise::{Fit, Quantiser};
use crate::{Codes, Encoding, Layout, Planes, Scales};

/// The table, a constant of the format as ggml defines it.
pub const VALUES: [i8; 16] =
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

pub const LAYOUT: Layout = Layout {
    name: "IQ4_NL",
    ggml_id: Some(20),
    block_weights: 32,
    block_bytes: 18,
    encoding: Encoding::Quantised(Codes::Table(&VALUES), Scales::Half { offset: false }),
    scale_at: 0,
    split,
    quantiser: Quantiser::Blocks(Fit::Search, pack),
};

fn split(block: &[u8], planes: &mut Planes) {
    planes.scales.push(half_at(block, 0));
    planes.codes.extend(fields::<4, 16, 32>(&block[2..]));
}

fn pack(planes: &Planes, block: &mut [u8]) {
    put_half(block, 0, planes.scales[0]);
    put_fields::<4, 16>(&mut block[2..], &planes.codes, 0);
}
