//! Why a file is refused. Where possible, a message also says how to fix the problem.

use std::path::{Path, PathBuf};

/// The result of reading a model's files.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a model's files cannot be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages document the variants")]
pub enum Error {
    #[error("weights quantised with the `{key}` {value} are not supported, only with {supported}")]
    Quantisation { key: String, value: String, supported: String },
    #[error("{}: {problem}", path.display())]
    File { path: PathBuf, problem: Problem },
    #[error("the model's metadata lacks `{0}`")]
    MissingKey(String),
    #[error("the model's metadata has {found} for `{key}`, which should be {expected}")]
    WrongType { key: String, found: String, expected: &'static str },
    #[error("tensor `{name}` {problem}")]
    Tensor { name: String, problem: String },
    #[error("the model has no skill `{id}`; it has {known}")]
    UnknownSkill { id: String, known: String },
    #[error(transparent)]
    Format(#[from] quantmill_quant::Error),
}

/// What is wrong with one file or folder.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages document the variants")]
pub enum Problem {
    #[error("{0}")]
    Io(std::io::Error),
    #[error("this is a Git LFS pointer, not the file itself; fetch that with `git lfs pull`")]
    LfsPointer,
    #[error(
        "this is a web page, not the file itself; fetch it again, from its download link (with \
         `resolve` in place of `blob`) and logged in if the model is gated"
    )]
    WebPage,
    #[error("this is not UTF-8 from byte {0} on; save it as UTF-8")]
    NotUtf8(usize),
    #[error("the file has or claims {found} {what}, and the limit is {limit}")]
    PastLimit { what: &'static str, found: usize, limit: usize },
    #[error("these are no latents that can be read: {0}")]
    NotLatents(String),
    #[error("this is no model: expected a GGUF, CMF or safetensors file, or a checkpoint folder")]
    NotAModel,
    #[error(
        "this is no LoRA adapter: expected a folder with adapter_config.json, or a GGUF adapter"
    )]
    NotAnAdapter,
    #[error("this is a LoRA adapter, not a model; load it beside the model that it was made for")]
    NotTheBase,
    #[error("this is GGUF version {0}; convert the model again to get version 2 or 3")]
    Version(u32),
    #[error("this GGUF file is big-endian; get the little-endian one")]
    BigEndian,
    #[error(
        "the file has {found} bytes, but {what} needs {needed}; if its download was cut short, \
         fetch it again"
    )]
    Incomplete { what: String, found: usize, needed: usize },
    #[error("the file uses {0}, which is not supported")]
    Unsupported(String),
    #[error("this build leaves CMF out; build with `--features cmf`")]
    CmfLeftOut,
    #[error("the file is damaged: {0}")]
    Damaged(String),
    #[error("these shards are missing; fetch them into its folder: {}", .0.join(", "))]
    MissingShards(Vec<String>),
    #[error("this folder lacks {0}")]
    Lacks(&'static str),
}

impl Problem {
    pub(crate) fn at(self, path: &Path) -> Error {
        Error::File { path: path.into(), problem: self }
    }
}

impl Error {
    /// Something is wrong with the tensor of this name.
    pub fn tensor(name: &str, problem: impl Into<String>) -> Self {
        Self::Tensor { name: name.into(), problem: problem.into() }
    }
}
