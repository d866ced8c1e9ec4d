//! Q3_K: 32 bytes of third bits, 64 bytes of 2-bit codes, 12 bytes of 6-bit group scales biased
//! by 32, and an f16 scale.

use super::bits::{fields, half_at, join, put_fields, put_half};
use crate::quantise::{Fit, Quantiser};
use crate::{Codes, Encoding, Layout, Planes, Scales};

pub const LAYOUT: Layout = Layout {
    name: "Q3_K",
    ggml_id: Some(11),
    block_weights: 256,
    block_bytes: 110,
    encoding: Encoding::Quantised(
        Codes::Integer { bits: 3, zero: 4 },
        Scales::Nested { group: 16, offset: false },
    ),
    scale_at: 108,
    split,
    quantiser: Quantiser::Blocks(Fit::Nested { factors: -32..=31 }, pack),
};

fn split(block: &[u8], planes: &mut Planes) {
    planes.scales.push(half_at(block, 108));
    let factors = join(fields::<4, 8, 16>(&block[96..]), fields::<2, 4, 16>(&block[104..]), 4);
    planes.group_scales.extend(factors.map(|biased| biased as i8 - 32));
    planes.codes.extend(join(fields::<2, 32, 256>(&block[32..]), fields::<1, 32, 256>(block), 2));
}

fn pack(planes: &Planes, block: &mut [u8]) {
    put_fields::<1, 32>(block, &planes.codes, 2);
    put_fields::<2, 32>(&mut block[32..], &planes.codes, 0);
    let biased: [u8; 16] = std::array::from_fn(|group| (planes.group_scales[group] + 32) as u8);
    put_fields::<4, 8>(&mut block[96..], &biased, 0);
    put_fields::<2, 4>(&mut block[104..], &biased, 4);
    put_half(block, 108, planes.scales[0]);
}
