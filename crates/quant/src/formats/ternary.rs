//! The formats of models trained with weights of -1, 0 and 1 times a block's f16 scale.

use super::bits::{fields, half_at, one_bit_a_byte};
use super::codebooks;
use crate::quantise::Quantiser;
use crate::{Codes, Encoding, Grid, Layout, Planes, Scales};

const TWO_BITS: Codes = Codes::Integer { bits: 2, zero: 1 };

/// Every run of eight ternary weights, in 13 bits. An index has their codes as its digits in base
/// three, and the values are doubled.
static TERNARY: Grid = Grid::evenly_spaced("TERNARY", &ternary_entries(), 2);

/// The scale, then a bit for each weight: set for 1, clear for -1.
pub const Q1_0: Layout = layout(("Q1_0", 41, 128, 18), Codes::Signs, 0, |block, planes| {
    planes.scales.push(half_at(block, 0));
    for &bits in &block[2..] {
        planes.codes.extend_from_slice(&one_bit_a_byte(bits).to_le_bytes());
    }
});

/// The scale, then two bits for each weight in order.
pub const Q2_0: Layout = layout(("Q2_0", 42, 64, 18), TWO_BITS, 0, |block, planes| {
    planes.scales.push(half_at(block, 0));
    planes.codes.extend(fields::<2, 1, 64>(&block[2..]));
});

/// Two bits for each weight in runs of 32 bytes, then the scale.
pub const TQ2_0: Layout = layout(("TQ2_0", 35, 256, 66), TWO_BITS, 64, |block, planes| {
    planes.scales.push(half_at(block, 64));
    planes.codes.extend(fields::<2, 32, 256>(block));
});

/// Three runs of bytes, then the scale. A byte is a fraction of 256, whose digits in base three are
/// codes; a run gives the first digit of each byte, then the second, and so on.
pub const TQ1_0: Layout =
    Layout { scale_at: 52, ..codebooks::layout(("TQ1_0", 34, 54), &TERNARY, 32, split_fractions) };

fn split_fractions(block: &[u8], planes: &mut Planes) {
    planes.scales.push(half_at(block, 52) / 2.0);
    planes.group_scales.extend([1; 8]);
    let first = planes.codes.len();
    for (run, digits) in [(&block[..32], 5), (&block[32..48], 5), (&block[48..52], 4)] {
        for power in (0..digits).map(|digit| 3_u8.pow(digit)) {
            let digit = |byte: &u8| ((u16::from(byte.wrapping_mul(power)) * 3) >> 8) as u8;
            planes.codes.extend(run.iter().map(digit));
        }
    }
    let index =
        |codes: &[u8]| codes.iter().rev().fold(0, |index, &code| 3 * index + u16::from(code));
    planes.indices.extend(planes.codes[first..].chunks(8).map(index));
}

const fn ternary_entries() -> [u32; 1 << 13] {
    let (mut entries, mut at) = ([0; 1 << 13], 0);
    while at < 8 * entries.len() {
        let (index, column) = (at / 8, at % 8);
        entries[index] |= (index as u32 / 3_u32.pow(column as u32) % 3) << Grid::shift_of(column);
        at += 1;
    }
    entries
}

const fn layout(
    (name, ggml_id, block_weights, block_bytes): (&'static str, u32, usize, usize),
    codes: Codes,
    scale_at: usize,
    split: fn(&[u8], &mut Planes),
) -> Layout {
    Layout {
        name,
        ggml_id: Some(ggml_id),
        block_weights,
        block_bytes,
        encoding: Encoding::Quantised(codes, Scales::Block),
        scale_at,
        split,
        quantiser: Quantiser::None,
    }
}
