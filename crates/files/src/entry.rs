//! A tensor as its file lists it.

use std::collections::HashSet;
use std::fmt;

use quantmill_quant::{Format, Packed, Shape};

use crate::mapping::Span;
use crate::{Error, Result};

/// The type of a tensor's elements.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Dtype {
    /// One that can be loaded.
    Known(Format),
    /// Any other, by name. It is an error only once the tensor is needed.
    Other(String),
}

impl fmt::Display for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Known(format) => format.fmt(f),
            Self::Other(name) => f.pad(name),
        }
    }
}

/// One tensor, whose bytes lie within its file.
#[derive(Clone, Debug)]
pub struct Entry {
    /// Its name in the file.
    pub name: String,
    /// The type of its elements.
    pub dtype: Dtype,
    /// Its dimensions, the slowest first.
    pub dims: Vec<usize>,
    pub(crate) span: Span,
}

impl Entry {
    /// Its bytes, which need not be aligned.
    pub fn bytes(&self) -> &[u8] {
        self.span.bytes()
    }

    /// Its elements. Its file pages are released afterwards.
    pub fn decode(&self) -> Result<Vec<f32>> {
        let packed = Packed::new(&self.name, self.format()?, shape_of(&self.dims), self.bytes())?;
        let values = packed.decode();
        self.span.release();
        Ok(values)
    }

    pub(crate) fn format(&self) -> Result<Format> {
        match &self.dtype {
            Dtype::Known(format) => Ok(*format),
            Dtype::Other(name) => Err(Error::tensor(
                &self.name,
                format!("has the type {name}, which is not supported; get the model in another"),
            )),
        }
    }
}

/// Reads dimensions, the slowest first, as a stack of matrices. A vector is one row.
pub fn shape_of(dims: &[usize]) -> Shape {
    let mut fastest_first = dims.iter().rev().copied();
    let columns = fastest_first.next().unwrap_or(1);
    let rows = fastest_first.next().unwrap_or(1);
    Shape { stack: fastest_first.fold(1, usize::saturating_mul), rows, columns }
}

pub fn check_unique(entries: &[Entry]) -> Result<()> {
    let mut seen = HashSet::new();
    let repeated = entries.iter().find(|entry| !seen.insert(&entry.name));
    repeated.map_or(Ok(()), |entry| Err(Error::tensor(&entry.name, "is stored twice")))
}
