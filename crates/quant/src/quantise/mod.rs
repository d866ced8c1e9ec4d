//! Converts any weight to any format that has a quantiser. The bytes do not depend on the thread
//! count.

mod direct;
mod levels;
mod nested;
mod search;

use std::ops::RangeInclusive;

use half::f16;
use rayon::prelude::*;

use crate::formats::{bits, float, ladder, q8_2f, q8_f32};
use crate::{Codes, Encoding, Error, Float, Format, Packed, Planes, Result, Scales};
use levels::Levels;
pub(crate) use levels::{largest_magnitude, round, round_to_byte};

/// How floats become a format.
#[derive(Debug)]
pub(crate) enum Quantiser {
    Floats(Float),
    /// Fits planes to each block, and packs them into its zeroed bytes.
    Blocks(Fit, fn(&Planes, &mut [u8])),
    /// A factor for each column, its RMS; then a scale for each row.
    RowAndColumn,
    /// A ladder for each row, that spans the scales of its groups.
    Ladder,
    /// The format needs calibration data, or a model that was trained for it.
    None,
}

/// How a block's scales are chosen. The first four give the same bytes as ggml's rules.
#[derive(Debug)]
pub(crate) enum Fit {
    /// The largest magnitude becomes the highest level.
    Symmetric,
    /// The weight of largest magnitude becomes the lowest level.
    Extreme,
    /// The lowest and the highest weight become the lowest and the highest level.
    Range,
    /// The largest magnitude and the highest level get the same exponent.
    Exponent,
    /// The scale with the least squared error that a search finds.
    Search,
    /// A search for each group of a superblock. The groups' integer factors lie in this range.
    Nested { factors: RangeInclusive<i8> },
}

impl Packed<'_> {
    /// The same weight in another format, or a copy if it has that format already. Uses all cores.
    ///
    /// # Errors
    /// If the format has no quantiser, a row is not a whole number of the format's blocks, or a
    /// weight is not finite or is too large for the format.
    pub fn quantise(&self, format: Format) -> Result<Packed<'static>> {
        let (name, shape) = (self.name(), self.shape());
        let length = format.bytes_of(name, shape)?;
        // Fresh pages, so that each thread faults in the ones that it fills.
        let refused = |()| Error::OutOfMemory { name: name.into(), format, bytes: length };
        let mut bytes = bytemuck::try_zeroed_vec(length).map_err(refused)?;

        let conversion = Conversion { source: self, format };
        let rows = bytes.par_chunks_mut((length / (shape.stack * shape.rows)).max(1));
        match (&format.layout().quantiser, format.layout().encoding) {
            _ if format == self.format() => {
                conversion
                    .rows(0, (0..shape.stack * shape.rows).into_par_iter(), |_, _, _| Some(()))?;
                return Ok(self.clone().into_owned());
            }
            _ if format == Format::Q8_F32 && self.format().fits_q8_f32() => {
                rows.enumerate().for_each_init(Planes::default, |planes, (row, out)| {
                    if let Encoding::Quantised(codes, _) = self.format().layout().encoding {
                        self.split_row(row, planes);
                        q8_f32::widen(codes, planes, out);
                    }
                });
            }
            (Quantiser::Floats(kind), _) => {
                conversion.rows(0, rows, |values, out, _| float::encode(*kind, values, out))?;
            }
            (Quantiser::Blocks(fit, pack), Encoding::Quantised(codes, scales)) => {
                let layout = format.layout();
                conversion.rows(0, rows, |values, out, planes| {
                    let blocks = out.chunks_mut(layout.block_bytes);
                    for (values, block) in values.chunks(layout.block_weights).zip(blocks) {
                        fit.apply(codes, scales, values, planes)?;
                        pack(planes, block);
                    }
                    Some(())
                })?;
            }
            (Quantiser::RowAndColumn, _) => {
                conversion.matrices(&mut bytes, Conversion::row_and_column)?;
            }
            (Quantiser::Ladder, _) => {
                conversion.matrices(&mut bytes, Conversion::ladder)?;
            }
            _ => return Err(Error::NoQuantiser(format)),
        }
        Packed::new(name, format, shape, bytes)
    }
}

impl Fit {
    /// Replaces `planes` with one block, or gives `None` if its scales are too large to store.
    fn apply(
        &self,
        codes: Codes,
        scales: Scales,
        values: &[f32],
        planes: &mut Planes,
    ) -> Option<()> {
        let levels = Levels(codes);
        planes.clear();
        match self {
            Self::Symmetric => direct::symmetric(levels, values, planes),
            Self::Extreme => direct::extreme(levels, values, planes),
            Self::Range => direct::range(levels, values, planes),
            Self::Exponent => direct::exponent(levels, values, planes),
            Self::Search => search::block(levels, values, planes),
            Self::Nested { factors } => nested::block(levels, scales, factors, values, planes),
        }
        let stored = |&field: &f32| match scales {
            Scales::Single { .. } | Scales::PowerOfTwo => field.is_finite(),
            _ => as_half(field).is_finite(),
        };
        planes.scales.iter().chain(&planes.offsets).all(stored).then_some(())
    }
}

/// A value rounded to f16.
fn as_half(value: f32) -> f32 {
    f16::from_f32(value).to_f32()
}

struct Conversion<'a> {
    source: &'a Packed<'a>,
    format: Format,
}

impl Conversion<'_> {
    /// Encodes the rows from `first` on, one into each output. `encode` gives `None` for weights
    /// that are too large. The error is that of the first bad row.
    fn rows<T: Send>(
        &self,
        first: usize,
        outputs: impl IndexedParallelIterator<Item = T>,
        encode: impl Fn(&mut [f32], T, &mut Planes) -> Option<()> + Sync,
    ) -> Result<()> {
        let scratch = || (vec![0.0; self.source.shape().columns], Planes::default());
        let results = outputs.enumerate().map_init(scratch, |(values, planes), (row, out)| {
            self.read(first + row, planes, values)?;
            encode(values, out, planes).ok_or_else(|| self.out_of_range())
        });
        results.find_first(Result::is_err).unwrap_or(Ok(()))
    }

    /// Encodes each matrix of the stack. The error is that of the first bad one.
    fn matrices(
        &self,
        out: &mut [u8],
        encode: fn(&Self, usize, &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let length = out.len() / self.source.shape().stack;
        let matrices = out.par_chunks_mut(length).enumerate();
        let results = matrices.map(|(matrix, out)| encode(self, matrix, out));
        results.find_first(Result::is_err).unwrap_or(Ok(()))
    }

    fn read(&self, row: usize, planes: &mut Planes, values: &mut [f32]) -> Result<()> {
        self.source.decode_row_with(row, planes, values);
        if largest_magnitude(values).is_finite() {
            return Ok(());
        }
        values.iter().position(|value| !value.is_finite()).map_or(Ok(()), |column| {
            let (name, value) = (self.source.name().into(), values[column]);
            Err(Error::NotFinite { name, row, column, value })
        })
    }

    fn out_of_range(&self) -> Error {
        Error::OutOfRange { name: self.source.name().into(), format: self.format }
    }

    fn ladder(&self, matrix: usize, out: &mut [u8]) -> Result<()> {
        let (rows, columns) = (self.source.shape().rows, self.source.shape().columns);
        let (codes, fields) = out.split_at_mut(rows * columns / 2);
        let (headers, rungs) = fields.split_at_mut(4 * rows);
        let fields =
            headers.par_chunks_mut(4).zip(rungs.par_chunks_mut(ladder::rung_bytes(columns)));
        let outputs = codes.par_chunks_mut(columns / 2).zip(fields);
        self.rows(matrix * rows, outputs, |values, (codes, (header, rungs)), _| {
            ladder::encode_row(values, codes, header, rungs)
        })
    }

    fn row_and_column(&self, matrix: usize, out: &mut [u8]) -> Result<()> {
        let (rows, columns) = (self.source.shape().rows, self.source.shape().columns);
        let (codes, fields) = out.split_at_mut(rows * columns);
        let (scales, stored_factors) = fields.split_at_mut(2 * rows);
        let factor = |squares: f64| q8_2f::field((squares / rows as f64).sqrt() as f32);
        let factors: Option<Vec<_>> =
            self.column_squares(matrix)?.into_iter().map(factor).collect();
        let factors = factors.ok_or_else(|| self.out_of_range())?;
        for (column, &factor) in factors.iter().enumerate() {
            bits::put_half(stored_factors, 2 * column, factor);
        }
        let outputs = codes.par_chunks_mut(columns).zip(scales.par_chunks_mut(2));
        self.rows(matrix * rows, outputs, |values, (codes, scale), _| {
            q8_2f::encode_row(values, &factors, codes, scale)
        })
    }

    /// The sum of squares of each column, over fixed bands of rows so that its order is fixed.
    fn column_squares(&self, matrix: usize) -> Result<Vec<f64>> {
        let (rows, columns) = (self.source.shape().rows, self.source.shape().columns);
        let count = rows.div_ceil(64).min(64);
        let band = |band: usize| {
            let (mut values, mut sums) = (vec![0.0; columns], vec![0.0; columns]);
            let mut planes = Planes::default();
            for row in band * rows / count..(band + 1) * rows / count {
                self.read(matrix * rows + row, &mut planes, &mut values)?;
                sums.iter_mut().zip(&values).for_each(|(sum, &x)| *sum += f64::from(x).powi(2));
            }
            Ok(sums)
        };
        let bands: Vec<Result<Vec<f64>>> = (0..count).into_par_iter().map(band).collect();
        bands.into_iter().try_fold(vec![0.0; columns], |mut totals, sums| {
            totals.iter_mut().zip(sums?).for_each(|(total, sum)| *total += sum);
            Ok(totals)
        })
    }
}
