//! Why a weight is refused.

use crate::{Format, Shape};

/// The result of describing or converting a weight.
pub type Result<T> = std::result::Result<T, Error>;

/// Why bytes are not the weight they claim to be, or why a weight cannot be converted.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages document the variants")]
pub enum Error {
    #[error("`{0}` is not a weight format; the formats are {all}", all = Format::names(|_| true))]
    UnknownFormat(String),
    #[error("tensor `{name}` has the shape {shape}, which is empty or too large to address")]
    BadShape { name: String, shape: Shape },
    #[error(
        "tensor `{name}` has rows of {columns} weights, but {format} comes in blocks of {block}",
        block = format.layout().block_weights
    )]
    RaggedBlock { name: String, format: Format, columns: usize },
    #[error("tensor `{name}` ({shape}, {format}) needs {expected} bytes, but has {found}")]
    WrongLength { name: String, format: Format, shape: Shape, expected: usize, found: usize },
    #[error(
        "tensor `{name}` needs to be NVFP4 or F8_E4M3, with {count} finite numbers in its `.scale`"
    )]
    MatrixScales { name: String, count: usize },
    #[error("tensor `{name}` is damaged: row {row}, column {column} is {value}")]
    NotFinite { name: String, row: usize, column: usize, value: f32 },
    #[error("tensor `{name}` has weights too large for {format}; use a format with more range")]
    OutOfRange { name: String, format: Format },
    #[error(
        "{0} weights can be read but not made; use one of {all}",
        all = Format::names(Format::has_quantiser)
    )]
    NoQuantiser(Format),
    #[error("out of memory: tensor `{name}` needs {} MiB as {format}", bytes.div_ceil(1 << 20))]
    OutOfMemory { name: String, format: Format, bytes: usize },
}
