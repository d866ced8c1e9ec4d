//! Plain floats: blocks of one weight.

use half::{bf16, f16};

use crate::quantise::Quantiser;
use crate::{Encoding, Float, Layout};

pub const F32: Layout = layout("F32", 0, Float::F32, 4);
pub const F16: Layout = layout("F16", 1, Float::F16, 2);
pub const BF16: Layout = layout("BF16", 30, Float::BF16, 2);

const fn layout(name: &'static str, ggml_id: u32, kind: Float, block_bytes: usize) -> Layout {
    Layout {
        name,
        ggml_id: Some(ggml_id),
        block_weights: 1,
        block_bytes,
        encoding: Encoding::Float(kind),
        scale_at: 0,
        split: |_, _| {},
        quantiser: Quantiser::Floats(kind),
    }
}

pub fn decode(kind: Float, bytes: &[u8], out: &mut [f32]) {
    match kind {
        Float::F32 => widen(bytes, out, f32::from_le_bytes),
        Float::F16 => widen(bytes, out, |bytes| f16::from_le_bytes(bytes).to_f32()),
        Float::BF16 => widen(bytes, out, |bytes| bf16::from_le_bytes(bytes).to_f32()),
    }
}

fn widen<const N: usize>(bytes: &[u8], out: &mut [f32], read: impl Fn([u8; N]) -> f32) {
    for (out, &bytes) in out.iter_mut().zip(bytes.as_chunks().0) {
        *out = read(bytes);
    }
}

/// Rounds to the nearest float, or gives `None` if a value is beyond the type's range.
pub fn encode(kind: Float, values: &[f32], out: &mut [u8]) -> Option<()> {
    for (at, &value) in values.iter().enumerate() {
        let mut put = |bytes: &[u8]| out[at * bytes.len()..][..bytes.len()].copy_from_slice(bytes);
        match kind {
            Float::F32 => put(&value.to_le_bytes()),
            Float::F16 => put(&Some(f16::from_f32(value)).filter(|x| x.is_finite())?.to_le_bytes()),
            Float::BF16 => {
                put(&Some(bf16::from_f32(value)).filter(|x| x.is_finite())?.to_le_bytes())
            }
        }
    }
    Some(())
}
