use quantmill_graph::Device;

use crate::{Bytes, MemoryEstimate};

/// The result of loading a model or running requests.
pub type Result<T> = std::result::Result<T, Error>;

/// Why an engine cannot be built, or a request cannot be run.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages document the variants")]
pub enum Error {
    #[error(transparent)]
    Files(#[from] quantmill_files::Error),
    #[error(transparent)]
    Tokenizer(#[from] quantmill_text::Error),
    #[error(transparent)]
    Model(#[from] quantmill_models::Error),
    #[error(transparent)]
    Graph(#[from] quantmill_graph::Error),
    #[error("the model needs {needed}, but {device} has {available} {why}")]
    DoesNotFit { needed: MemoryEstimate, device: String, available: Bytes, why: String },
    #[error("{what} {needed}, but {device} may use {available}")]
    NoRoom { what: &'static str, needed: Bytes, device: String, available: Bytes },
    #[error("a context of {asked} tokens is more than the {most} that the model was made for")]
    ContextTooLong { asked: usize, most: usize },
    #[error("the prompt has {tokens} tokens, but the context holds {context}")]
    PromptTooLong { tokens: usize, context: usize },
    #[error("{0}")]
    Request(String),
    #[error(
        "the model has no MTP block, and no drafter was named or found beside it as mtp-*.gguf"
    )]
    NoDrafter,
    #[error("{} cannot draft for this model: {error}", path.display())]
    Drafter { path: std::path::PathBuf, error: Box<Error> },
    #[error("{} cannot read pictures for this model: {error}", path.display())]
    Tower { path: std::path::PathBuf, error: Box<Error> },
    #[error("the model's logits are not finite; its weights may be damaged")]
    NotFinite,
    #[error("the embedding is not finite; the model's weights may be damaged")]
    EmbeddingNotFinite,
    #[error("input {index}: {error}")]
    EncoderInput { index: usize, error: Box<Error> },
    #[error(
        "the result has numbers that are not finite; try exact precision, or check the weights"
    )]
    ImageNotFinite,
    #[error(
        "the {part} needs {needed}, but {device} may use {available}; try --quant Q4_K_M, or a \
         smaller size"
    )]
    PartDoesNotFit { part: &'static str, needed: Bytes, device: String, available: Bytes },
    #[error("{} has no tokenizer.json; name one with --tokenizer, such as Qwen/Qwen3-4B", .0.display())]
    NoTokenizer(std::path::PathBuf),
    #[error("the picture was cancelled")]
    Cancelled,
    #[error("{what} needs {needed} on {device}, but {available} is left beside the weights")]
    ImageDoesNotFit { what: String, needed: Bytes, device: String, available: Bytes },
}

impl Error {
    /// Fails if `needed` exceeds any of the bounds. `what` starts the message.
    pub fn check_room(
        what: &'static str,
        needed: Bytes,
        bounds: impl IntoIterator<Item = Option<usize>>,
        device: &dyn Device,
    ) -> Result<()> {
        match bounds.into_iter().flatten().min().map(Bytes).filter(|&least| least < needed) {
            Some(available) => {
                Err(Self::NoRoom { what, needed, device: device.caps().id.clone(), available })
            }
            None => Ok(()),
        }
    }
}
