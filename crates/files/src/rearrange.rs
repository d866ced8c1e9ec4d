//! The ways in which a tensor's bytes can be reordered as it is read. None changes a number.

/// One pass over a tensor's bytes.
#[derive(Clone, Debug, PartialEq)]
pub enum Rearrangement {
    /// Of every `period` runs of `run_bytes`, keeps those in `picked`, in that order.
    Select { run_bytes: usize, period: usize, picked: Vec<usize> },
    /// Transposes each matrix.
    Transpose { element_bytes: usize, rows: usize, columns: usize },
}

/// The rows that are transposed together, so that both sides stay in the CPU's cache.
const TILE_ROWS: usize = 32;

impl Rearrangement {
    /// If this only selects whole rows of `from` bytes, the same for rows of `to` bytes.
    pub fn for_rows_of(&self, from: usize, to: usize) -> Option<Self> {
        match *self {
            Self::Select { run_bytes, period, ref picked } if run_bytes.is_multiple_of(from) => {
                Some(Self::Select {
                    run_bytes: run_bytes / from * to,
                    period,
                    picked: picked.clone(),
                })
            }
            _ => None,
        }
    }

    pub fn apply(&self, bytes: &[u8]) -> Vec<u8> {
        match *self {
            Self::Select { run_bytes, period, ref picked } => {
                let mut kept = Vec::with_capacity(bytes.len() / period * picked.len());
                for runs in bytes.chunks(period * run_bytes) {
                    for run in picked {
                        kept.extend_from_slice(&runs[run * run_bytes..][..run_bytes]);
                    }
                }
                kept
            }
            Self::Transpose { element_bytes, rows, columns } => match element_bytes {
                1 => transpose::<1>(bytes, rows, columns),
                2 => transpose::<2>(bytes, rows, columns),
                _ => transpose::<4>(bytes, rows, columns),
            },
        }
    }
}

fn transpose<const BYTES: usize>(bytes: &[u8], rows: usize, columns: usize) -> Vec<u8> {
    let elements = bytes.as_chunks::<BYTES>().0;
    let mut transposed = vec![[0; BYTES]; elements.len()];
    for (from, to) in elements.chunks(rows * columns).zip(transposed.chunks_mut(rows * columns)) {
        for first in (0..rows).step_by(TILE_ROWS) {
            for column in 0..columns {
                for row in first..rows.min(first + TILE_ROWS) {
                    to[column * rows + row] = from[row * columns + column];
                }
            }
        }
    }
    transposed.into_flattened()
}
