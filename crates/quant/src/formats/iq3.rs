//! IQ3_XXS and IQ3_S: an f16 scale, then the low bytes of 64 indices of four magnitudes.

use super::bits::{fields, half_at, word_at};
use super::codebooks::{IQ3_S, IQ3_XXS, layout, odd, with_parity};
use crate::{Layout, Planes};

pub const XXS: Layout = layout(("IQ3_XXS", 18, 98), &IQ3_XXS, 32, split_xxs);
pub const S: Layout = layout(("IQ3_S", 21, 110), &IQ3_S, 32, split_s);

/// After the indices comes a 32-bit word for each group: four times seven signs, and the factor.
fn split_xxs(block: &[u8], planes: &mut Planes) {
    planes.scales.push(half_at(block, 0) / 4.0);
    for (group, indices) in block[2..66].chunks(8).enumerate() {
        let word = word_at(block, 66 + 4 * group);
        planes.group_scales.push(odd((word >> 28) as u8));
        for (at, pair) in indices.as_chunks::<2>().0.iter().enumerate() {
            IQ3_XXS.push(planes, pair.map(u16::from), with_parity(word >> (7 * at)));
        }
    }
}

/// After the indices come their ninth bits, every sign, and a nibble for each factor.
fn split_s(block: &[u8], planes: &mut Planes) {
    planes.scales.push(half_at(block, 0));
    planes.group_scales.extend(fields::<4, 1, 8>(&block[106..]).map(odd));
    let ninths = fields::<1, 1, 64>(&block[66..]);
    let index = |at: usize| u16::from(ninths[at]) << 8 | u16::from(block[2 + at]);
    for (pair, &signs) in block[74..106].iter().enumerate() {
        IQ3_S.push(planes, [index(2 * pair), index(2 * pair + 1)], signs);
    }
}
