//! Why a model or an adapter is refused.

use std::path::PathBuf;

use quantmill_quant::Shape;

/// The result of reading or loading a model.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a model cannot be run.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages document the variants")]
pub enum Error {
    #[error(transparent)]
    Files(#[from] quantmill_files::Error),
    #[error(transparent)]
    Format(#[from] quantmill_quant::Error),
    #[error(transparent)]
    Graph(#[from] quantmill_graph::Error),
    #[error("the architecture `{name}` is not supported; these are: {known}")]
    UnknownArchitecture { name: String, known: String },
    #[error("the model sets `{option}` to {value}, which is not supported")]
    Unsupported { option: String, value: String },
    #[error("the configuration is not valid: {0}")]
    Config(String),
    #[error("{container} cannot describe a model with {what}")]
    Inexpressible { container: &'static str, what: String },
    #[error(
        "{}: this holds no image autoencoder: it has no `encoder.conv_in` or `decoder.conv_in`",
        .0.display()
    )]
    NoAutoencoder(PathBuf),
    #[error("{}: this holds no transformer of FLUX.2-klein or of Z-Image", .0.display())]
    NoTransformer(PathBuf),
    #[error("the model's files lack a part; name it with --{what}, such as {repository}")]
    PartMissing { what: &'static str, repository: &'static str },
    #[error("this is a drafter, which runs only beside the model that it drafts for")]
    DrafterAlone,
    #[error("this is an embedder or a reranker, which only `embed` and `serve` run")]
    EncoderOnly,
    #[error("this is no embedder or reranker: its files name no pooling and no score")]
    NoEncoder,
    #[error("this holds no vision tower: it is no mmproj file, and no checkpoint with one")]
    NoTower,
    #[error("the file holds no weights, only metadata")]
    NoWeights,
    #[error("tensor `{name}` has the dimensions {found:?}, but should be {expected}")]
    WrongDims { name: String, found: Vec<usize>, expected: String },
    #[error("{0}")]
    Image(String),
    #[error("the model lacks tensor `{0}`")]
    MissingTensor(String),
    #[error("tensor `{name}` is {found}, but the model's configuration makes it {expected}")]
    WrongShape { name: String, found: Shape, expected: Shape },
    #[error("the model has the tensor `{name}`, which is no part of {architecture} as supported")]
    UnknownTensor { name: String, architecture: &'static str },
    #[error("the adapter {} cannot be used: {problem}", path.display())]
    Adapter { path: PathBuf, problem: String },
    #[error("{0}")]
    Mismatch(String),
    #[error("two skills or adapters are called `{0}`; give each a name of its own")]
    NameTaken(String),
}

impl Error {
    pub(crate) fn unsupported(option: impl Into<String>, value: impl ToString) -> Self {
        Self::Unsupported { option: option.into(), value: value.to_string() }
    }
}
