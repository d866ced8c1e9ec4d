//! The codebooks of the IQ1 to IQ3 formats: constants of ggml's, written by
//! tools/project/codebooks.py.
//!
//! In their files, an entry is a byte for each of 4 or 8 weights, which counts its level from the
//! lowest.

use crate::quantise::Quantiser;
use crate::{Codes, Encoding, Grid, Layout, Planes, Scales};

/// In eighths.
const IQ2_LEVELS: &[i8] = &[8, 25, 43];

pub static IQ1: Grid = Grid::evenly_spaced("IQ1", &moved(entries(include_bytes!("iq1_s.bin"))), 9);
pub static IQ2_XXS: Grid =
    Grid::signed("IQ2_XXS", 8, &entries::<256>(include_bytes!("iq2_xxs.bin")), IQ2_LEVELS);
pub static IQ2_XS: Grid =
    Grid::signed("IQ2_XS", 8, &entries::<512>(include_bytes!("iq2_xs.bin")), IQ2_LEVELS);
pub static IQ2_S: Grid =
    Grid::signed("IQ2_S", 8, &entries::<1024>(include_bytes!("iq2_s.bin")), IQ2_LEVELS);
pub static IQ3_XXS: Grid = Grid::signed(
    "IQ3_XXS",
    4,
    &entries::<256>(include_bytes!("iq3_xxs.bin")),
    &[4, 12, 20, 28, 36, 44, 52, 62],
);
pub static IQ3_S: Grid = Grid::signed(
    "IQ3_S",
    4,
    &entries::<512>(include_bytes!("iq3_s.bin")),
    &[1, 3, 5, 7, 9, 11, 13, 15],
);

/// The `N` entries of a file.
const fn entries<const N: usize>(levels: &[u8]) -> [u32; N] {
    let (width, mut entries, mut at) = (levels.len() / N, [0; N], 0);
    while at < levels.len() {
        entries[at / width] |= (levels[at] as u32) << Grid::shift_of(at % width);
        at += 1;
    }
    entries
}

/// IQ1's levels are -1, 0 and 1, and a further bit of the index moves them all up or down by an
/// eighth. In eighths, that gives -7, 1 and 9, or -9, -1 and 7.
const fn moved(levels: [u32; 2048]) -> [u32; 4096] {
    let (mut entries, mut at) = ([0; 4096], 0);
    while at < levels.len() {
        (entries[at], entries[2048 + at]) = (4 * levels[at] + 0x1111_1111, 4 * levels[at]);
        at += 1;
    }
    entries
}

/// A format with blocks of 256 weights, `group` of which share a factor.
pub const fn layout(
    (name, ggml_id, block_bytes): (&'static str, u32, usize),
    grid: &'static Grid,
    group: usize,
    split: fn(&[u8], &mut Planes),
) -> Layout {
    Layout {
        name,
        ggml_id: Some(ggml_id),
        block_weights: 256,
        block_bytes,
        encoding: Encoding::Quantised(Codes::Grid(grid), Scales::Nested { group, offset: false }),
        scale_at: 0,
        split,
        quantiser: Quantiser::None,
    }
}

/// Eight signs from the lowest seven bits: the last makes the count of negative ones even.
pub fn with_parity(bits: u32) -> u8 {
    let seven = bits as u8 & 127;
    seven | (seven.count_ones() as u8) << 7
}

/// A group's scale factor from its stored bits: the odd number `2 * bits + 1`.
pub fn odd(bits: u8) -> i8 {
    2 * bits as i8 + 1
}
