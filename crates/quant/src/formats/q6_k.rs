//! Q6_K: 128 bytes of nibbles, 64 bytes of top two bits, 16 signed group scales, an f16 scale.

use super::bits::{fields, half_at, join, put_fields, put_half};
use crate::quantise::{Fit, Quantiser};
use crate::{Codes, Encoding, Layout, Planes, Scales};

pub const LAYOUT: Layout = Layout {
    name: "Q6_K",
    ggml_id: Some(14),
    block_weights: 256,
    block_bytes: 210,
    encoding: Encoding::Quantised(
        Codes::Integer { bits: 6, zero: 32 },
        Scales::Nested { group: 16, offset: false },
    ),
    scale_at: 208,
    split,
    quantiser: Quantiser::Blocks(Fit::Nested { factors: -128..=127 }, pack),
};

fn split(block: &[u8], planes: &mut Planes) {
    planes.scales.push(half_at(block, 208));
    planes.group_scales.extend(block[192..208].iter().map(|&factor| factor as i8));
    let high = fields::<2, 32, 256>(&block[128..]);
    planes.codes.extend(join(fields::<4, 64, 256>(block), high, 4));
}

fn pack(planes: &Planes, block: &mut [u8]) {
    put_fields::<4, 64>(block, &planes.codes, 0);
    put_fields::<2, 32>(&mut block[128..], &planes.codes, 4);
    block[192..].iter_mut().zip(&planes.group_scales).for_each(|(byte, &by)| *byte = by as u8);
    put_half(block, 208, planes.scales[0]);
}
