//! NVFP4: four unsigned E4M3 factors, one for every 16 weights, then 32 bytes of E2M1 floats.
//! The f32 scale of each matrix is no part of the blocks: see [`crate::Packed::scaled`].

use super::bits::fields;
use super::mxfp4::DOUBLED;
use crate::quantise::Quantiser;
use crate::{Codes, Encoding, Layout, Planes, Scales};

pub const LAYOUT: Layout = Layout {
    name: "NVFP4",
    ggml_id: Some(40),
    block_weights: 64,
    block_bytes: 36,
    encoding: Encoding::Quantised(Codes::Table(&DOUBLED), Scales::Minifloat),
    scale_at: 0,
    split,
    quantiser: Quantiser::None,
};

/// The row's scale if its matrix has none: a minifloat is E4M3 over 256, and codes are doubled.
pub const UNIT: f32 = 128.0;

/// E4M3's NaN, which ggml reads as 0.
const NAN: u8 = 0x7f;

fn split(block: &[u8], planes: &mut Planes) {
    let factors = block[..4].iter().map(|&bits| if bits == NAN { 0 } else { bits & 0x7f });
    planes.minifloats.extend(factors);
    planes.codes.extend(fields::<4, 8, 64>(&block[4..]));
}
