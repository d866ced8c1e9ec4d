//! q8_2f: signed bytes, scaled by row and by column. A matrix is all of its codes, then an f16
//! scale for each row, then an f16 factor for each column.

use half::f16;

use super::TrailingScales;
use super::bits::{half_at, put_half};
use crate::quantise::{Quantiser, largest_magnitude, round_to_byte};
use crate::{Codes, Encoding, Layout, Scales, Shape};

pub const LAYOUT: Layout = Layout {
    name: "Q8_2F",
    ggml_id: None,
    block_weights: 1,
    block_bytes: 1,
    encoding: Encoding::Quantised(Codes::Integer { bits: 8, zero: 128 }, Scales::RowAndColumn),
    scale_at: 0,
    split: |row, planes| planes.codes.extend(row.iter().map(|signed| signed ^ 0x80)),
    quantiser: Quantiser::RowAndColumn,
};

pub const TRAILING_SCALES: TrailingScales = TrailingScales {
    bytes: |shape| 2 * (shape.rows + shape.columns),
    split: |fields, _, row, planes| planes.scales.push(half_at(fields, 2 * row)),
};

pub fn column_factors(matrix: &[u8], shape: Shape) -> impl Iterator<Item = f32> {
    let factors = &matrix[matrix.len() - 2 * shape.columns..];
    (0..shape.columns).map(move |column| half_at(factors, 2 * column))
}

/// The nearest normal f16, which is safe to divide by, or `None` if the value is too large.
pub fn field(value: f32) -> Option<f32> {
    Some(f16::from_f32(value).max(f16::MIN_POSITIVE).to_f32()).filter(|field| field.is_finite())
}

/// Writes the codes and the scale of a row, or gives `None` if the scale is too large.
pub fn encode_row(
    row: &mut [f32],
    factors: &[f32],
    codes: &mut [u8],
    out: &mut [u8],
) -> Option<()> {
    row.iter_mut().zip(factors).for_each(|(value, factor)| *value /= factor);
    let scale = field(largest_magnitude(row) / 127.0)?;
    for (code, value) in codes.iter_mut().zip(row) {
        *code = round_to_byte((*value / scale).clamp(-127.0, 127.0));
    }
    put_half(out, 0, scale);
    Some(())
}
