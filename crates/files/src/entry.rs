//! A tensor as its file lists it.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;
use std::{fmt, io};

use quantmill_quant::{Format, Shape};

use crate::mapping::MappedBytes;
use crate::scaled::Scaled;
use crate::text::parse_json;
use crate::{Error, Problem, Result, StoredTensor};

/// The type of a tensor's elements.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Dtype {
    /// A format that can be loaded as it is.
    Known(Format),
    /// A named encoding that is converted to a format, without loss, as it is read.
    Recoded(&'static str, Format),
    /// Any other, by name. It is an error only once the tensor is needed.
    Other(String),
}

impl Dtype {
    /// Whether it is the 8-bit float that no kernel reads, which becomes F16.
    pub fn is_e5m2(&self) -> bool {
        matches!(self, Self::Recoded("F8_E5M2", _))
    }
}

impl fmt::Display for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Known(format) => format.fmt(f),
            Self::Recoded(name, _) => f.pad(name),
            Self::Other(name) => f.pad(name),
        }
    }
}

/// Rewrites one matrix of a [`Dtype::Recoded`], whose length has been checked.
pub type Recode = fn(&[u8], Shape) -> Vec<u8>;

/// One tensor, whose bytes lie within its file.
#[derive(Clone, Debug)]
pub struct Entry {
    /// Its name in the file.
    pub name: String,
    /// The type of its elements.
    pub dtype: Dtype,
    /// Its dimensions, the slowest first.
    pub dims: Vec<usize>,
    pub(crate) mapped: MappedBytes,
    pub(crate) recode: Option<Recode>,
    /// The scales of MXFP4 in a checkpoint, which lie apart from its other bytes.
    pub(crate) exponents: Option<MappedBytes>,
    pub(crate) scaled: Option<Arc<Scaled>>,
}

impl Entry {
    /// Its bytes, which need not be aligned.
    pub fn bytes(&self) -> &[u8] {
        self.mapped.bytes()
    }

    /// The bytes that it takes in its files.
    pub fn size(&self) -> usize {
        let companions = self.scaled.iter().flat_map(|it| it.companions()).chain(&self.exponents);
        self.bytes().len() + companions.map(|it| it.bytes().len()).sum::<usize>()
    }

    /// Its elements. Its file pages are released afterwards.
    pub fn decode(&self) -> Result<Vec<f32>> {
        let values = StoredTensor::whole(self)?.read()?.decode();
        self.mapped.release();
        Ok(values)
    }

    /// Its only element, which may also have a type that PyTorch gives to Python's numbers.
    pub fn scalar(&self) -> Result<f32> {
        let bytes = self.bytes();
        let value = match &*self.dtype.to_string() {
            "I32" => bytes.try_into().ok().map(|it| i32::from_le_bytes(it) as f32),
            "I64" => bytes.try_into().ok().map(|it| i64::from_le_bytes(it) as f32),
            "F64" => bytes.try_into().ok().map(|it| f64::from_le_bytes(it) as f32),
            _ => <[f32; 1]>::try_from(self.decode()?).ok().map(|[value]| value),
        };
        value.ok_or_else(|| Error::tensor(&self.name, "should be one number"))
    }

    /// Its bytes, parsed as JSON. `path` is its file, for the error.
    pub fn parse_json(&self, path: &Path) -> Result<serde_json::Value> {
        parse_json(self.bytes(), &self.name).map_err(|problem| problem.at(path))
    }

    pub(crate) fn format(&self) -> Result<Format> {
        match &self.dtype {
            Dtype::Known(format) | Dtype::Recoded(_, format) => Ok(*format),
            Dtype::Other(name) => Err(Error::tensor(
                &self.name,
                format!("has the type {name}, which is not supported; get the model in another"),
            )),
        }
    }
}

/// A tensor that is to be written.
#[derive(Clone, Debug)]
pub struct TensorToWrite {
    /// Its name. Where a container has no stacks, the name of each of its matrices.
    pub names: Vec<String>,
    /// The format of its bytes.
    pub format: Format,
    /// Its dimensions, the slowest first. A stack of experts has three.
    pub dims: Vec<usize>,
}

impl TensorToWrite {
    pub(crate) fn type_id<T>(
        &self,
        container: &str,
        id_of: impl Fn(Format) -> Option<T>,
    ) -> io::Result<T> {
        let (name, format) = (&self.names[0], &self.format);
        id_of(*format).ok_or_else(|| {
            io::Error::other(format!("{container} cannot hold `{name}` as {format}"))
        })
    }
}

/// Reads dimensions, the slowest first, as a stack of matrices. A vector is one row.
pub fn shape_of(dims: &[usize]) -> Shape {
    let mut fastest_first = dims.iter().rev().copied();
    let columns = fastest_first.next().unwrap_or(1);
    let rows = fastest_first.next().unwrap_or(1);
    Shape { stack: fastest_first.fold(1, usize::saturating_mul), rows, columns }
}

/// Refuses tensors that overlap. Overlap would let a small file describe a model of any size.
pub fn check_no_overlap(entries: &[Entry]) -> std::result::Result<(), Problem> {
    let mut sorted: Vec<_> = entries.iter().filter(|entry| !entry.bytes().is_empty()).collect();
    sorted.sort_by_key(|entry| entry.bytes().as_ptr());
    let overlap = |pair: &&[&Entry]| pair[0].bytes().as_ptr_range().end > pair[1].bytes().as_ptr();
    sorted.windows(2).find(overlap).map_or(Ok(()), |pair| {
        Err(Problem::Damaged(format!("tensors `{}` and `{}` overlap", pair[0].name, pair[1].name)))
    })
}

pub fn check_unique(entries: &[Entry]) -> Result<()> {
    let mut seen = HashSet::new();
    let repeated = entries.iter().find(|entry| !seen.insert(&entry.name));
    repeated.map_or(Ok(()), |entry| Err(Error::tensor(&entry.name, "is stored twice")))
}
