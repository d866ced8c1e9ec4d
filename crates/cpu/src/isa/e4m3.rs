//! Tables that turn E4M3 floats into int16, for [`Isa::fp8_as_int16`](super::Isa::fp8_as_int16).
//!
//! A code is a sign, four exponent bits `e` and three mantissa bits `m`. Its value is the product of
//! a term for each nibble: `(8 + m) << (e & 1)` for the low one, and `±4^(e >> 1)` for the high one.
//! `vpmulhrsw` multiplies them, shifts right by 15 and rounds, which gives 32 times the value. That
//! is exact from 1/4 up. Zero and the subnormals are read with a leading 1 that they do not have,
//! but round to 0 all the same.

/// The terms of the low nibble. Each has only a high byte.
pub const LOW_TERMS: [i16; 16] = {
    let (mut terms, mut nibble) = ([0; 16], 0);
    while nibble < 16 {
        terms[nibble] = (8 + nibble as i16 % 8) << (10 + nibble / 8);
        nibble += 1;
    }
    terms
};

/// The terms of the high nibble.
pub const HIGH_TERMS: [i16; 16] = {
    let (mut terms, mut nibble) = ([0; 16], 0);
    while nibble < 16 {
        terms[nibble] = if nibble < 8 { 1 } else { -1 } << (nibble % 8 * 2);
        nibble += 1;
    }
    terms
};

/// For [`Isa::permute_fp8`](super::Isa::permute_fp8), which divides a code differently: the high
/// byte of `±(8 + m) << 11`, by the bits of `m` and then the sign. The other term is `2^(e - 1)`.
pub const SIGNED_MANTISSAS: [i8; 16] = {
    let (mut terms, mut nibble) = ([0; 16], 0);
    while nibble < 16 {
        terms[nibble] = if nibble % 2 == 0 { 8 } else { -8 } * (8 + nibble as i8 / 2);
        nibble += 1;
    }
    terms
};

/// Byte 0 or 1 of each term.
pub const fn bytes_of(terms: [i16; 16], byte: usize) -> [u8; 16] {
    let (mut bytes, mut nibble) = ([0; 16], 0);
    while nibble < 16 {
        bytes[nibble] = terms[nibble].to_le_bytes()[byte];
        nibble += 1;
    }
    bytes
}
