//! The bit packings that several formats share.

use half::f16;

/// The f16 that starts at `block[at]`.
pub fn half_at(block: &[u8], at: usize) -> f32 {
    f16::from_le_bytes([block[at], block[at + 1]]).to_f32()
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

/// Puts each of `high` above the `low_bits` bits of its counterpart in `low`.
#[inline(always)]
pub fn join<const N: usize>(mut low: [u8; N], high: [u8; N], low_bits: u8) -> [u8; N] {
    for (low, high) in low.iter_mut().zip(high) {
        *low |= high << low_bits;
    }
    low
}
