//! q8_2f: signed bytes with two fields of factors. A matrix is all of its codes, then an f16 scale
//! for each row, then an f16 factor for each column.

use super::bits::half_at;
use crate::{Codes, Encoding, Layout, Planes, Scales, Shape};

pub const LAYOUT: Layout = Layout {
    name: "Q8_2F",
    ggml_id: None,
    block_weights: 1,
    block_bytes: 1,
    encoding: Encoding::Quantised(Codes::Integer { bits: 8, zero: 128 }, Scales::RowAndColumn),
    scale_at: 0,
    split: |_, _| {},
};

/// The bytes that follow the codes of one matrix.
pub fn field_bytes(shape: Shape) -> usize {
    2 * (shape.rows + shape.columns)
}

pub fn split_row(matrix: &[u8], shape: Shape, row: usize, planes: &mut Planes) {
    let (codes, fields) = matrix.split_at(shape.rows * shape.columns);
    let codes = &codes[row * shape.columns..][..shape.columns];
    planes.codes.extend(codes.iter().map(|signed| signed ^ 0x80));
    planes.scales.push(half_at(fields, 2 * row));
}

pub fn column_factors(matrix: &[u8], shape: Shape) -> impl Iterator<Item = f32> {
    let factors = &matrix[matrix.len() - 2 * shape.columns..];
    (0..shape.columns).map(move |column| half_at(factors, 2 * column))
}
