//! Codebooks whose entries stand for several weights at once, as in the IQ1 to IQ3 formats.

use std::fmt;
use std::hash::{Hash, Hasher};

use crate::Planes;
use crate::formats::bits::one_bit_a_byte;

/// A codebook of runs of 4 or 8 weights. Back ends keep the indices, and look them up as they
/// multiply.
pub struct Grid {
    /// What tells it from the others.
    pub name: &'static str,
    /// The weights in an entry.
    pub width: usize,
    /// A power of two of them, from 256 on. Each is a 4-bit code for every weight. Byte `b` has that
    /// of column `b` in its low half, and that of column `4 + b` in its high half.
    pub entries: &'static [u32],
    /// What each code stands for.
    pub values: [i8; 16],
    /// Whether entries have only magnitudes. Each weight then has a sign, as bit 3 of its code.
    /// Otherwise a code stands for `2 * code - zero`.
    pub is_signed: bool,
    /// A signed grid's entries for lookups in vector registers: all low bytes, then all high bytes.
    /// An entry has 2 bits for each of 8 levels, or 3 for each of 4. That leaves half of a high byte
    /// free, so those of the second half of such a grid lie in the high nibbles of the first.
    pub byte_planes: BytePlanes,
}

/// Two tables of a byte for each entry of a [`Grid`].
#[repr(align(64))]
pub struct BytePlanes(pub [[u8; 1024]; 2]);

impl Grid {
    /// A grid of magnitudes.
    pub(crate) const fn signed(
        name: &'static str,
        width: usize,
        entries: &'static [u32],
        magnitudes: &[i8],
    ) -> Self {
        let (mut values, mut code) = ([0; 16], 0);
        while code < magnitudes.len() {
            (values[code], values[8 + code]) = (magnitudes[code], -magnitudes[code]);
            code += 1;
        }
        let (mut planes, mut at) = ([[0; _]; 2], 0);
        while at < width * entries.len() {
            let (entry, column) = (at / width, at % width);
            let level = entries[entry] >> Self::shift_of(column) & 15;
            let (bits, half) =
                (level << (column * if width == 4 { 3 } else { 2 }), entries.len() / 2);
            planes[0][entry] |= bits as u8;
            match width {
                4 => planes[1][entry % half] |= ((bits >> 8) as u8) << (entry / half * 4),
                _ => planes[1][entry] |= (bits >> 8) as u8,
            }
            at += 1;
        }
        Self { name, width, entries, values, is_signed: true, byte_planes: BytePlanes(planes) }
    }

    /// A grid of eight weights whose values run from `-zero` to `zero` in steps of 2.
    pub(crate) const fn evenly_spaced(
        name: &'static str,
        entries: &'static [u32],
        zero: i8,
    ) -> Self {
        let (mut values, mut code) = ([0; 16], 0);
        while code <= zero {
            values[code as usize] = 2 * code - zero;
            code += 1;
        }
        Self {
            name,
            width: 8,
            entries,
            values,
            is_signed: false,
            byte_planes: BytePlanes([[0; _]; 2]),
        }
    }

    /// Where in an entry the code of a column starts.
    pub const fn shift_of(column: usize) -> usize {
        8 * (column % 4) + 4 * (column / 4)
    }

    /// The bits of an index above its lowest eight.
    #[inline]
    pub fn high_bits(&self) -> usize {
        self.entries.len().ilog2() as usize - 8
    }

    /// The entries that eight weights take.
    #[inline]
    pub fn lookups(&self) -> usize {
        8 / self.width
    }

    /// For a grid that is not signed, what twice a code exceeds its value by.
    pub fn zero(&self) -> u8 {
        self.values[0].unsigned_abs()
    }

    /// The magnitudes of a signed grid, as bytes: four columns after four.
    pub fn magnitudes(&self) -> impl Iterator<Item = [u8; 4]> {
        let quads = self
            .entries
            .iter()
            .flat_map(|entry| (0..self.width / 4).map(move |it| entry >> (4 * it)));
        quads.map(|quad| quad.to_le_bytes().map(|code| self.values[usize::from(code & 15)] as u8))
    }

    /// Appends eight weights, negative where `signs` has a bit set.
    #[inline(always)]
    pub(crate) fn push<const N: usize>(&self, planes: &mut Planes, indices: [u16; N], signs: u8) {
        let entry = |at: usize| self.entries[usize::from(indices[at])];
        let second = if N == 1 { entry(0) >> 4 } else { entry(N - 1) };
        let codes = (u64::from(entry(0)) | u64::from(second) << 32) & 0x0f0f_0f0f_0f0f_0f0f;
        planes.codes.extend_from_slice(&(codes | one_bit_a_byte(signs) << 3).to_le_bytes());
        planes.indices.extend(indices);
    }
}

impl PartialEq for Grid {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for Grid {}

impl Hash for Grid {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

impl fmt::Debug for Grid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}
