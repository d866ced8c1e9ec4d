//! A weight as a file holds it.

use std::borrow::Cow;
use std::fmt;

use crate::formats::{float, fp8, grouped, nvfp4, q8_2f};
use crate::{Encoding, Error, Format, Planes, Result, Scales};

/// The size of a weight: `stack` matrices of `rows` outputs by `columns` inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shape {
    /// How many matrices: the expert count, or 1.
    pub stack: usize,
    /// Rows of each matrix.
    pub rows: usize,
    /// Weights in each row.
    pub columns: usize,
}

impl Shape {
    /// One matrix.
    pub fn matrix(rows: usize, columns: usize) -> Self {
        Self { stack: 1, rows, columns }
    }

    /// Weights in all.
    pub fn weights(self) -> usize {
        self.stack * self.rows * self.columns
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.stack {
            1 => write!(f, "{}x{}", self.rows, self.columns),
            stack => write!(f, "{stack}x{}x{}", self.rows, self.columns),
        }
    }
}

/// Matrices one after another, whose length has been checked against their shape. The bytes need
/// no alignment.
#[derive(Clone)]
pub struct Packed<'a> {
    name: String,
    format: Format,
    shape: Shape,
    bytes: Cow<'a, [u8]>,
    /// One for each row, or none.
    row_scales: Vec<f32>,
    fp8_activations: bool,
}

impl<'a> Packed<'a> {
    /// Checks that `bytes` is exactly one weight of this format and shape.
    pub fn new(
        name: impl Into<String>,
        format: Format,
        shape: Shape,
        bytes: impl Into<Cow<'a, [u8]>>,
    ) -> Result<Self> {
        let (name, bytes) = (name.into(), bytes.into());
        let expected = format.bytes_of(&name, shape)?;
        if bytes.len() != expected {
            return Err(Error::WrongLength { name, format, shape, expected, found: bytes.len() });
        }
        Ok(Self { name, format, shape, bytes, row_scales: vec![], fp8_activations: false })
    }

    /// Gives each matrix, or each row, the scale that a file keeps in a tensor of its own. That
    /// needs a format that [has row scales](Format::has_row_scales).
    pub fn scaled(self, scales: Vec<f32>) -> Result<Self> {
        let (Shape { stack, rows, .. }, count) = (self.shape, scales.len());
        if !self.format.has_row_scales()
            || ![stack, stack * rows].contains(&count)
            || !scales.iter().all(|scale| (scale * fp8::UNIT).is_finite())
        {
            return Err(Error::MatrixScales { name: self.name, count: stack });
        }
        let each = |scale| std::iter::repeat_n(scale, stack * rows / count);
        Ok(Self { row_scales: scales.into_iter().flat_map(each).collect(), ..self })
    }

    /// The scale of each row, if [`Packed::scaled`] gave it any.
    pub fn row_scales(&self) -> &[f32] {
        &self.row_scales
    }

    /// Records whether its checkpoint was made for activations that are rounded to FP8.
    pub fn with_fp8_activations(self, fp8_activations: bool) -> Self {
        Self { fp8_activations, ..self }
    }

    /// What [`Packed::with_fp8_activations`] recorded.
    pub fn allows_fp8_activations(&self) -> bool {
        self.fp8_activations
    }

    /// The same weight under another name.
    pub fn renamed(self, name: &str) -> Self {
        Self { name: name.into(), ..self }
    }

    /// The name that errors call it by.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its format.
    pub fn format(&self) -> Format {
        self.format
    }

    /// Its size.
    pub fn shape(&self) -> Shape {
        self.shape
    }

    /// All of its blocks.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The blocks of one row, without any trailing scales. Here and below, rows are counted through
    /// the whole stack.
    pub fn row(&self, row: usize) -> &[u8] {
        let length = self.format.layout().row_bytes(self.shape.columns).expect("`new` checks it");
        &self.matrix(row / self.shape.rows)[row % self.shape.rows * length..][..length]
    }

    /// Replaces the content of `planes` with one row. Float formats have no planes.
    pub fn split_row(&self, row: usize, planes: &mut Planes) {
        let (layout, rows) = (self.format.layout(), self.shape.rows);
        planes.clear();
        match layout.encoding {
            Encoding::Float(_) => {}
            _ if layout.block_weights == 1 => (layout.split)(self.row(row), planes),
            _ => {
                let blocks = self.row(row).chunks(layout.block_bytes);
                blocks.for_each(|block| (layout.split)(block, planes));
            }
        }
        planes.row_scale = self.row_scales.get(row).copied().unwrap_or(1.0);
        match layout.encoding {
            Encoding::Quantised(_, Scales::Minifloat) => {
                planes.scales.push(nvfp4::UNIT * planes.row_scale);
            }
            Encoding::Quantised(
                _,
                Scales::Grouped { shift, .. } | Scales::Single { shift, .. },
            ) => grouped::resolve(shift, planes),
            Encoding::Fp8 { block: None } => planes.scales.push(fp8::UNIT * planes.row_scale),
            _ => {}
        }
        if let Some(fields) = self.format.trailing_scales() {
            let bytes = &self.matrix(row / rows)[rows * self.row(row).len()..];
            (fields.split)(bytes, self.shape, row % rows, planes);
        }
    }

    /// What each column of one matrix is multiplied by, in a format that has such factors.
    pub fn column_factors(&self, matrix: usize) -> Option<impl Iterator<Item = f32>> {
        matches!(self.format.layout().encoding, Encoding::Quantised(_, Scales::RowAndColumn))
            .then(|| q8_2f::column_factors(self.matrix(matrix), self.shape))
    }

    /// Decodes one row into `out`, which is as long as it.
    pub fn decode_row(&self, row: usize, out: &mut [f32]) {
        self.decode_row_with(row, &mut Planes::default(), out);
    }

    /// The same, without allocating once `planes` has grown.
    pub(crate) fn decode_row_with(&self, row: usize, planes: &mut Planes, out: &mut [f32]) {
        match self.format.layout().encoding {
            Encoding::Float(kind) => float::decode(kind, self.row(row), out),
            Encoding::Quantised(codes, scales) => {
                self.split_row(row, planes);
                planes.decode(codes, scales, out);
            }
            Encoding::Fp8 { block } => {
                self.split_row(row, planes);
                fp8::decode(planes, block.unwrap_or(self.shape.columns), out);
            }
        }
        if let Some(factors) = self.column_factors(row / self.shape.rows) {
            out.iter_mut().zip(factors).for_each(|(out, factor)| *out *= factor);
        }
    }

    /// Every weight as an f32, row after row.
    pub fn decode(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.shape.weights()];
        for (row, out) in values.chunks_mut(self.shape.columns).enumerate() {
            self.decode_row(row, out);
        }
        values
    }

    fn matrix(&self, matrix: usize) -> &[u8] {
        let length = self.bytes.len() / self.shape.stack;
        &self.bytes[matrix * length..][..length]
    }

    /// Its blocks, without its row scales.
    pub fn into_bytes(self) -> Cow<'a, [u8]> {
        self.bytes
    }

    /// The same weight, no longer borrowed from its file.
    pub fn into_owned(self) -> Packed<'static> {
        let Self { name, format, shape, bytes, row_scales, fp8_activations } = self;
        Packed {
            name,
            format,
            shape,
            bytes: bytes.into_owned().into(),
            row_scales,
            fp8_activations,
        }
    }
}

impl fmt::Debug for Packed<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({}, {})", self.name, self.shape, self.format)
    }
}
