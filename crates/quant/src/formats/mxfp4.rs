//! MXFP4: one byte of exponent, then 16 bytes of E2M1 floats.

use super::bits::{fields, put_fields};
use crate::quantise::{Fit, Quantiser};
use crate::{Codes, Encoding, Layout, Planes, Scales};

/// The E2M1 values, doubled to make them integers. The scale is halved to match.
pub const DOUBLED: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

pub const LAYOUT: Layout = Layout {
    name: "MXFP4",
    ggml_id: Some(39),
    block_weights: 32,
    block_bytes: 17,
    encoding: Encoding::Quantised(Codes::Table(&DOUBLED), Scales::PowerOfTwo),
    scale_at: 0,
    split,
    quantiser: Quantiser::Blocks(Fit::Exponent, pack),
};

fn split(block: &[u8], planes: &mut Planes) {
    // 2^(exponent - 128), which is subnormal for the two lowest exponents.
    let bits = match u32::from(block[0]) {
        exponent @ 0..2 => 1 << (21 + exponent),
        exponent => (exponent - 1) << 23,
    };
    planes.scales.push(f32::from_bits(bits));
    planes.codes.extend(fields::<4, 16, 32>(&block[1..]));
}

fn pack(planes: &Planes, block: &mut [u8]) {
    block[0] = match planes.scales[0].to_bits() {
        subnormal @ ..0x80_0000 => (subnormal >> 22) as u8,
        normal => (normal >> 23) as u8 + 1,
    };
    put_fields::<4, 16>(&mut block[1..], &planes.codes, 0);
}
