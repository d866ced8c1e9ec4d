use std::path::PathBuf;

/// The result of loading or using a tokenizer or a template.
pub type Result<T> = std::result::Result<T, Error>;

/// Why text could not be turned into tokens.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages document the fields")]
pub enum Error {
    /// A GGUF key that is missing or has the wrong type.
    #[error(transparent)]
    Metadata(#[from] quantmill_files::Error),
    /// A file that is missing or damaged.
    #[error("cannot read {}: {reason}", path.display())]
    File { path: PathBuf, reason: String },
    /// A vocabulary whose parts do not fit together.
    #[error("the tokenizer is damaged: {0}")]
    Vocabulary(String),
    /// A way of tokenising that is not implemented.
    #[error("unknown {what} `{name}`; the known ones are {known}")]
    Unknown { what: &'static str, name: String, known: String },
    /// A tokenizer that the target file format cannot represent.
    #[error("{container} cannot keep this tokenizer's {what}")]
    Inexpressible { container: &'static str, what: String },
    /// Text that the vocabulary has no tokens for.
    #[error("cannot tokenise the text: {0}")]
    Encode(String),
    /// A text that is far too long.
    #[error("the prompt has at least {at_least} tokens, but the context holds {limit}")]
    TooLong { at_least: usize, limit: usize },
    /// A gap to fill, with a model that was not trained for that.
    #[error("the model has no fill-in-the-middle tokens, such as <|fim_prefix|>")]
    NoInfill,
    /// A message, a tool or an option that is not valid.
    #[error("`{field}`: {problem}")]
    Request { field: String, problem: String },
    /// JSON that is not valid, or does not have the shape of a chat.
    #[error("it is no chat: {0}")]
    NoChat(serde_json::Error),
    /// A chat with a base model.
    #[error("the model has no chat template: give it one, or use a raw prompt")]
    NoTemplate,
    /// A conversation that the template itself rejects.
    #[error("the chat template refuses this conversation: {0}")]
    Refused(String),
    /// A template that does not parse, or that fails on this conversation.
    #[error("the chat template failed: {0}")]
    Template(String),
    /// A template that runs out of fuel.
    #[error("the chat template takes more than the limit of {limit} steps of work")]
    TemplateWork { limit: u64 },
    /// A template that runs out of time.
    #[error("the chat template takes more than the limit of {seconds} seconds")]
    TemplateTime { seconds: u64 },
    /// A lack of memory or threads for rendering a template or compiling a grammar.
    #[error("cannot start a thread: {0}")]
    Thread(std::io::Error),
    /// A schema or a grammar that is invalid, or that the grammar engine does not support.
    #[error("{what} cannot be enforced: {problem}")]
    Grammar { what: String, problem: String },
}

impl Error {
    pub(crate) fn request(field: impl ToString, problem: impl ToString) -> Self {
        Self::Request { field: field.to_string(), problem: problem.to_string() }
    }
}
