//! IQ2_XXS, IQ2_XS and IQ2_S: an f16 scale, then indices of eight magnitudes, with their signs.

use super::bits::{fields, half_at, short_at, word_at};
use super::codebooks::{IQ2_S, IQ2_XS, IQ2_XXS, layout, odd, with_parity};
use crate::{Layout, Planes};

pub const XXS: Layout = layout(("IQ2_XXS", 16, 66), &IQ2_XXS, 32, split_xxs);
pub const XS: Layout = layout(("IQ2_XS", 17, 74), &IQ2_XS, 16, split_xs);
pub const S: Layout = layout(("IQ2_S", 22, 82), &IQ2_S, 16, split_s);

/// For each group, four 8-bit indices and then a word: four times seven signs, and the factor.
fn split_xxs(block: &[u8], planes: &mut Planes) {
    planes.scales.push(half_at(block, 0) / 8.0);
    for group in block[2..].chunks(8) {
        let word = word_at(group, 4);
        planes.group_scales.push(odd((word >> 28) as u8));
        for (at, &index) in group[..4].iter().enumerate() {
            IQ2_XXS.push(planes, [index.into()], with_parity(word >> (7 * at)));
        }
    }
}

/// 32 times a 9-bit index under seven signs, then a nibble for each factor.
fn split_xs(block: &[u8], planes: &mut Planes) {
    planes.scales.push(half_at(block, 0) / 8.0);
    planes.group_scales.extend(fields::<4, 1, 16>(&block[66..]).map(odd));
    for bits in (0..32).map(|entry| short_at(block, 2 + 2 * entry)) {
        IQ2_XS.push(planes, [bits & 511], with_parity(u32::from(bits >> 9)));
    }
}

/// The 32 indices' low bytes, their signs, their top two bits, then a nibble for each factor.
fn split_s(block: &[u8], planes: &mut Planes) {
    planes.scales.push(half_at(block, 0) / 8.0);
    planes.group_scales.extend(fields::<4, 1, 16>(&block[74..]).map(odd));
    for (entry, high) in fields::<2, 1, 32>(&block[66..]).into_iter().enumerate() {
        let index = u16::from(high) << 8 | u16::from(block[2 + entry]);
        IQ2_S.push(planes, [index], block[34 + entry]);
    }
}
