//! CMF's tensor encodings. Most hold the numbers of a GGUF format in another order, and are
//! rewritten as that without loss, so that no back end has to know them.

use quantmill_quant::{Format, Shape};

use crate::Dtype;
use crate::entry::{Recode, shape_of};

/// The ids whose payload is a [`Format`] as it stands.
pub const NATIVE: &[(u8, Format)] = &[
    (0, Format::F32),
    (1, Format::F16),
    (2, Format::BF16),
    (9, Format::Q8_2F),
    (15, Format::Q4TP),
    (16, Format::Q2TP),
];

#[rustfmt::skip]
const OTHERS: &[(u8, &str)] = &[
    (5, "mix8_4"), (6, "u8"), (7, "q4_col"), (8, "vbit"), (13, "q1s"), (14, "q1t"), (17, "u32"),
    (18, "u64"), (19, "blr"),
];

const GROUP: usize = 32;
const HALF_ONE: [u8; 2] = [0x00, 0x3c];

/// Checks a payload's length, and returns its type and its conversion, if it needs one. The error
/// is the rest of a sentence that starts "tensor X".
pub fn check(id: u8, dims: &[usize], payload: &[u8]) -> Result<(Dtype, Option<Recode>), String> {
    let shape @ Shape { rows, columns, .. } = shape_of(dims);
    let bytes_in = |format: Format| {
        format.bytes_of("", shape).map_err(|_| format!("cannot be {dims:?} in {format}"))
    };
    let sized = |name: &str, needed: usize| match payload.len() {
        found if found == needed => Ok(()),
        found => Err(format!("needs {needed} bytes as {name}, but has {found}")),
    };
    if let Some(&(_, format)) = NATIVE.iter().find(|native| native.0 == id) {
        sized(&format.to_string(), bytes_in(format)?)?;
        return Ok((Dtype::Known(format), None));
    }
    let (name, format, recode): (_, _, Recode) = match id {
        3 => ("q8_row", Format::Q8_2F, q8_row),
        4 => ("q4_block", Format::Q4_0, q4_block),
        10 => ("vbit_ro", Format::Q8_0, vbit),
        11 => ("q4t", Format::Q4_0, q4_tiled),
        12 => ("q1", Format::Q4_0, q1),
        20 => ("q1g", Format::Q1_0, q1_wide),
        21 => ("mxfp4", Format::MXFP4, mxfp4),
        _ => {
            let name = OTHERS.iter().find(|other| other.0 == id).map(|other| other.1.into());
            return Ok((Dtype::Other(name.unwrap_or(format!("id {id}"))), None));
        }
    };
    let rewritten = bytes_in(format)?;
    if dims.len() != 2 {
        return Err(format!("cannot be {dims:?} in {name}"));
    }
    let needed = match id {
        3 => rewritten - 2 * columns,
        10 => vbit_bytes(payload, shape)
            .ok_or(format!("has bad widths or starts for its {rows} rows"))?,
        12 => 6 * shape.weights() / GROUP,
        _ => rewritten,
    };
    sized(name, needed).map(|()| (Dtype::Recoded(name, format), Some(recode)))
}

/// Codes, then row scales: q8_2f whose column factors are all 1.
fn q8_row(payload: &[u8], shape: Shape) -> Vec<u8> {
    [payload, &HALF_ONE.repeat(shape.columns)].concat()
}

/// Blocks of a scale and 32 nibbles, in which GGUF pairs weights `j` and `j + 16`.
fn nibble_blocks<'a>(groups: impl Iterator<Item = (&'a [u8], impl Fn(usize) -> u8)>) -> Vec<u8> {
    let mut blocks = vec![];
    for (scale, nibble) in groups {
        blocks.extend_from_slice(scale);
        blocks.extend((0..GROUP / 2).map(|at| nibble(at) | nibble(at + GROUP / 2) << 4));
    }
    blocks
}

/// Reads CMF's nibbles, in which a byte holds two adjacent weights.
fn neighbours(codes: &[u8]) -> impl Fn(usize) -> u8 {
    |at| codes[at / 2] >> (4 * (at % 2)) & 15
}

/// Sign bits as the Q4_0 codes of -1 and 1.
fn signs(bits: &[u8]) -> impl Fn(usize) -> u8 {
    |at| 7 + 2 * (bits[at / 8] >> (at % 8) & 1)
}

/// All nibbles, then an f16 scale for each group.
fn q4_block(payload: &[u8], shape: Shape) -> Vec<u8> {
    let (codes, scales) = payload.split_at(shape.weights() / 2);
    nibble_blocks(scales.chunks(2).zip(codes.chunks(16).map(neighbours)))
}

/// Each group's f16 scale, then its nibbles.
fn q4_tiled(payload: &[u8], _: Shape) -> Vec<u8> {
    nibble_blocks(payload.chunks(18).map(|group| (&group[..2], neighbours(&group[2..]))))
}

/// All nibbles, then an exponent for each group.
fn mxfp4(payload: &[u8], shape: Shape) -> Vec<u8> {
    let (codes, exponents) = payload.split_at(shape.weights() / 2);
    nibble_blocks(exponents.chunks(1).zip(codes.chunks(16).map(neighbours)))
}

/// Each group's f16 scale, then its signs.
fn q1(payload: &[u8], _: Shape) -> Vec<u8> {
    nibble_blocks(payload.chunks(6).map(|group| (&group[..2], signs(&group[2..]))))
}

/// All signs, then an f16 scale for every 128.
fn q1_wide(payload: &[u8], shape: Shape) -> Vec<u8> {
    let (bits, scales) = payload.split_at(shape.weights() / 8);
    scales.chunks(2).zip(bits.chunks(16)).flat_map(|(scale, bits)| [scale, bits].concat()).collect()
}

/// The parts of vbit_ro: each row's width in bits, an f16 scale for each group, where each row
/// starts, and the rows.
fn vbit_parts(payload: &[u8], shape: Shape) -> Option<[&[u8]; 4]> {
    let (widths, rest) = payload.split_at_checked(shape.rows)?;
    let (scales, rest) = rest.split_at_checked(2 * shape.weights() / GROUP)?;
    let (starts, fields) = rest.split_at_checked(4 * (shape.rows + 1))?;
    Some([widths, scales, starts, fields])
}

fn vbit_bytes(payload: &[u8], shape: Shape) -> Option<usize> {
    let [widths, _, starts, fields] = vbit_parts(payload, shape)?;
    let mut end = 0;
    for (&width, &start) in widths.iter().zip(starts.as_chunks().0) {
        if !matches!(width, 3..=6 | 8) || u32::from_le_bytes(start) as usize != end {
            return None;
        }
        end += usize::from(width) * shape.columns / 8;
    }
    Some(payload.len() - fields.len() + end)
}

/// A weight is `(field - middle) * scale`, with each field's most significant bit first. The
/// difference can reach 128, which does not fit in an i8, so both it and the scale are negated.
fn vbit(payload: &[u8], shape: Shape) -> Vec<u8> {
    let [widths, scales, _, mut fields] = vbit_parts(payload, shape).unwrap_or_default();
    let mut blocks = vec![];
    for (&width, scales) in widths.iter().zip(scales.chunks(2 * shape.columns / GROUP)) {
        let (width, middle) = (usize::from(width), (1_u8 << (width - 1)) - 1);
        for scale in scales.chunks(2) {
            let group = fields.split_off(..width * GROUP / 8).unwrap_or_default();
            blocks.extend([scale[0], scale[1] ^ 0x80]);
            blocks.extend((0..GROUP).map(|at| {
                let (byte, skipped) = (at * width / 8, at * width % 8);
                let window = u16::from_be_bytes([group[byte], *group.get(byte + 1).unwrap_or(&0)]);
                middle.wrapping_sub((window << skipped >> (16 - width)) as u8)
            }));
        }
    }
    blocks
}
