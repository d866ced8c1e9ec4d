//! Cuts a part out of a matrix without decoding it.

use std::ops::Range;

use quantmill_quant::{Format, Packed, Shape};

use crate::{Error, Result};

/// These rows of a matrix, in this order, and of each these columns. All must be within it. Only
/// formats that are nothing but blocks can lose columns, and only whole blocks.
pub fn select<'a>(matrix: &'a Packed, rows: &[usize], columns: Range<usize>) -> Result<Packed<'a>> {
    let part = select_bytes(matrix, rows, columns)?;
    let part = part.with_fp8_activations(matrix.allows_fp8_activations());
    Ok(match matrix.row_scales() {
        [] => part,
        scales => part.scaled(rows.iter().map(|&row| scales[row]).collect())?,
    })
}

fn select_bytes<'a>(
    matrix: &'a Packed,
    rows: &[usize],
    columns: Range<usize>,
) -> Result<Packed<'a>> {
    let (format, whole, bytes) = (matrix.format(), matrix.shape(), matrix.bytes());
    let (layout, shape) = (format.layout(), Shape::matrix(rows.len(), columns.len()));
    let is_blocks = format.is_only_blocks();
    let is_aligned = [columns.start, columns.end].iter().all(|it| it % layout.block_weights == 0);
    if columns.len() != whole.columns && !(is_blocks && is_aligned) {
        let problem = format!("({whole} in {format}) cannot be cut at the columns {columns:?}");
        return Err(Error::tensor(matrix.name(), problem));
    }
    let bytes_before = |column| layout.row_bytes(column).expect("it is aligned, or the row's end");
    let row_bytes = bytes_before(whole.columns);
    let is_run = rows.windows(2).all(|pair| pair[0] + 1 == pair[1]);
    if let (true, Some(first)) =
        (is_blocks && is_run && shape.columns == whole.columns, rows.first())
    {
        let run = &bytes[first * row_bytes..][..rows.len() * row_bytes];
        return Ok(Packed::new(matrix.name(), format, shape, run)?);
    }

    let (codes, mut fields) = bytes.split_at(whole.rows * row_bytes);
    let (mut kept, within) = (vec![], bytes_before(columns.start)..bytes_before(columns.end));
    kept.reserve(rows.len() * within.len());
    rows.iter().for_each(|row| kept.extend_from_slice(&codes[row * row_bytes..][within.clone()]));
    // CMF's formats follow their codes with tables that have an entry for each row.
    let entry_bytes = match format {
        Format::Q8_2F => vec![2],
        Format::Q4TP | Format::Q2TP => vec![4, fields.len() / whole.rows - 4],
        _ => vec![],
    };
    for size in entry_bytes {
        let table = fields.split_off(..whole.rows * size).unwrap_or_default();
        rows.iter().for_each(|row| kept.extend_from_slice(&table[row * size..][..size]));
    }
    kept.extend_from_slice(fields);
    Ok(Packed::new(matrix.name(), format, shape, kept)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_part_has_the_weights_of_the_whole_in_every_format() {
        for &format in Format::ALL {
            let whole = Packed::random(format, Shape::matrix(5, 512), 1).unwrap();
            let values = whole.decode();
            for (rows, columns) in [([1, 2, 3], 0..512), ([4, 0, 2], 0..512), ([3, 1, 2], 256..512)]
            {
                let Ok(part) = select(&whole, &rows, columns.clone()) else {
                    assert!(columns.start > 0 && !format.is_only_blocks(), "{format}");
                    continue;
                };
                let expected = rows.map(|row| &values[row * 512..][columns.clone()]).concat();
                assert_eq!(part.decode(), expected, "{format}");
            }
        }
    }
}
