//! The bit packings that several formats share.

use half::f16;

const ONES: u64 = 0x0101_0101_0101_0101;

/// The f16 that starts at `block[at]`.
pub fn half_at(block: &[u8], at: usize) -> f32 {
    f16::from_bits(short_at(block, at)).to_f32()
}

pub fn short_at(block: &[u8], at: usize) -> u16 {
    u16::from_le_bytes([block[at], block[at + 1]])
}

pub fn word_at(block: &[u8], at: usize) -> u32 {
    u32::from(short_at(block, at)) | u32::from(short_at(block, at + 2)) << 16
}

/// Writes an f16 from `block[at]` on.
pub fn put_half(block: &mut [u8], at: usize, value: f32) {
    block[at..][..2].copy_from_slice(&f16::from_f32(value).to_le_bytes());
}

/// Unpacks `N` fields of `BITS` bits. Each run of `RUN` bytes gives its lowest fields first, one
/// from every byte, then the next higher ones, and so on.
#[inline(always)]
pub fn fields<const BITS: usize, const RUN: usize, const N: usize>(bytes: &[u8]) -> [u8; N] {
    let mut out = [0; N];
    let per_byte = 8 / BITS;
    for (index, out) in out.as_chunks_mut::<RUN>().0.iter_mut().enumerate() {
        let run = &bytes[index / per_byte * RUN..][..RUN];
        let shift = index % per_byte * BITS;
        for (out, byte) in out.iter_mut().zip(run) {
            *out = byte >> shift & ((1 << BITS) - 1);
        }
    }
    out
}

/// The inverse of [`fields`], into zeroed bytes, for the bits of each value from bit `from` up.
#[inline(always)]
pub fn put_fields<const BITS: usize, const RUN: usize>(bytes: &mut [u8], values: &[u8], from: u8) {
    let per_byte = 8 / BITS;
    for (index, values) in values.as_chunks::<RUN>().0.iter().enumerate() {
        let run = &mut bytes[index / per_byte * RUN..][..RUN];
        let shift = index % per_byte * BITS;
        for (byte, value) in run.iter_mut().zip(values) {
            *byte |= (value >> from & ((1 << BITS) - 1)) << shift;
        }
    }
}

/// Spreads eight bits over eight bytes of 0 or 1, the lowest bit first.
#[inline(always)]
pub fn one_bit_a_byte(bits: u8) -> u64 {
    let in_place = (u64::from(bits) * ONES) & 0x8040_2010_0804_0201;
    (in_place + 0x7f * ONES) >> 7 & ONES
}

/// Appends 32 codes from 4 bytes of fifth bits and 16 bytes of nibbles, eight at a time.
#[inline(always)]
pub fn five_bit_codes(bytes: &[u8], codes: &mut Vec<u8>) {
    let (fifths, nibbles) = (&bytes[..4], bytes[4..20].as_chunks().0);
    for eighth in 0..4 {
        let low = u64::from_le_bytes(nibbles[eighth % 2]) >> (eighth / 2 * 4) & (15 * ONES);
        let high = one_bit_a_byte(fifths[eighth]) << 4;
        codes.extend_from_slice(&(low | high).to_le_bytes());
    }
}

/// Puts each of `high` above the `low_bits` bits of its counterpart in `low`.
#[inline(always)]
pub fn join<const N: usize>(mut low: [u8; N], high: [u8; N], low_bits: u8) -> [u8; N] {
    for (low, high) in low.iter_mut().zip(high) {
        *low |= high << low_bits;
    }
    low
}
