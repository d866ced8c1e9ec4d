//! The formats of models trained with weights of -1, 0 and 1 times a block's f16 scale. All split
//! into 2-bit codes, with the scale repeated for every 32.

use std::iter::repeat_n;

use super::bits::{fields, half_at, one_bit_a_byte};
use crate::quantise::Quantiser;
use crate::{Codes, Encoding, Layout, Planes, Scales};

/// The scale, then a bit for each weight: set for 1, clear for -1.
pub const Q1_0: Layout = layout(("Q1_0", 41, 128, 18), 0, |block, planes| {
    planes.scales.extend(repeat_n(half_at(block, 0), 4));
    for &bits in &block[2..] {
        planes.codes.extend_from_slice(&(one_bit_a_byte(bits) << 1).to_le_bytes());
    }
});

/// The scale, then two bits for each weight in order.
pub const Q2_0: Layout = layout(("Q2_0", 42, 64, 18), 0, |block, planes| {
    planes.scales.extend(repeat_n(half_at(block, 0), 2));
    planes.codes.extend(fields::<2, 1, 64>(&block[2..]));
});

/// Two bits for each weight in runs of 32 bytes, then the scale.
pub const TQ2_0: Layout = layout(("TQ2_0", 35, 256, 66), 64, |block, planes| {
    planes.scales.extend(repeat_n(half_at(block, 64), 8));
    planes.codes.extend(fields::<2, 32, 256>(block));
});

/// Three runs of bytes, then the scale. A byte is a fraction of 256, whose digits in base three are
/// codes; a run gives the first digit of each byte, then the second, and so on.
pub const TQ1_0: Layout = layout(("TQ1_0", 34, 256, 54), 52, |block, planes| {
    planes.scales.extend(repeat_n(half_at(block, 52), 8));
    for (run, digits) in [(&block[..32], 5), (&block[32..48], 5), (&block[48..52], 4)] {
        for power in (0..digits).map(|digit| 3_u8.pow(digit)) {
            let digit = |byte: &u8| ((u16::from(byte.wrapping_mul(power)) * 3) >> 8) as u8;
            planes.codes.extend(run.iter().map(digit));
        }
    }
});

const fn layout(
    (name, ggml_id, block_weights, block_bytes): (&'static str, u32, usize, usize),
    scale_at: usize,
    split: fn(&[u8], &mut Planes),
) -> Layout {
    Layout {
        name,
        ggml_id: Some(ggml_id),
        block_weights,
        block_bytes,
        encoding: Encoding::Quantised(
            Codes::Integer { bits: 2, zero: 1 },
            Scales::Half { offset: false },
        ),
        scale_at,
        split,
        quantiser: Quantiser::None,
    }
}
