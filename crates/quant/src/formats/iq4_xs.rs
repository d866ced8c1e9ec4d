//! IQ4_XS: an f16 scale, the top two bits (2 bytes) and low nibbles (4 bytes) of eight group scales
//! biased by 32, then 128 bytes of nibbles that index the table of IQ4_NL.

use super::bits::{fields, half_at, join, put_fields, put_half};
use crate::quantise::{Fit, Quantiser};
use crate::{Codes, Encoding, Layout, Planes, Scales};

pub const LAYOUT: Layout = Layout {
    name: "IQ4_XS",
    ggml_id: Some(23),
    block_weights: 256,
    block_bytes: 136,
    encoding: Encoding::Quantised(
        Codes::Table(&super::iq4_nl::VALUES),
        Scales::Nested { group: 32, offset: false },
    ),
    scale_at: 0,
    split,
    quantiser: Quantiser::Blocks(Fit::Nested { factors: -32..=31 }, pack),
};

fn split(block: &[u8], planes: &mut Planes) {
    planes.scales.push(half_at(block, 0));
    let factors = join(fields::<4, 1, 8>(&block[4..]), fields::<2, 1, 8>(&block[2..]), 4);
    planes.group_scales.extend(factors.map(|biased| biased as i8 - 32));
    planes.codes.extend(fields::<4, 16, 256>(&block[8..]));
}

fn pack(planes: &Planes, block: &mut [u8]) {
    put_half(block, 0, planes.scales[0]);
    let biased: [u8; 8] = std::array::from_fn(|group| (planes.group_scales[group] + 32) as u8);
    put_fields::<2, 1>(&mut block[2..], &biased, 4);
    put_fields::<4, 1>(&mut block[4..], &biased, 0);
    put_fields::<4, 16>(&mut block[8..], &planes.codes, 0);
}
