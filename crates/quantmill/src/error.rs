//! One public error, and the kind that each inner error has.

use std::fmt;

use {quantmill_engine as engine, quantmill_graph as graph};
use {quantmill_models as models, quantmill_quant as quant};

/// The result of any call in this crate.
pub type Result<T> = std::result::Result<T, Error>;

/// A failure. Its message names the cause, with the figures.
#[derive(Clone, Debug)]
pub struct Error {
    kind: ErrorKind,
    message: String,
    input: Option<usize>,
}

/// What a program may want to tell apart among failures.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A slice, tensor or matrix does not have the size that the call needs.
    Shape,
    /// A row is no whole number of its format's blocks.
    RaggedBlock,
    /// A request is past a limit of the device, the program or the model's context.
    TooLarge,
    /// Any other argument is out of range.
    Input,
    /// An operand is resident on another device.
    WrongDevice,
    /// The device has too little memory.
    OutOfMemory,
    /// The device cannot be opened, or cannot do this.
    Unavailable,
    /// The device's driver failed. It may be lost.
    Device,
    /// A model's files are missing, damaged or not supported.
    Model,
    /// An [`crate::Observer`] has cancelled the work.
    Cancelled,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl ToString) -> Self {
        Self { kind, message: message.to_string(), input: None }
    }

    pub(crate) fn of_model(error: impl std::error::Error) -> Self {
        Self::new(ErrorKind::Model, error)
    }

    pub(crate) fn of_input(problem: impl ToString) -> Self {
        Self::new(ErrorKind::Input, problem)
    }

    /// For a device whose id is shown beside the error, and so is left out of it.
    pub(crate) fn of_opening(error: graph::Error) -> Self {
        match error {
            graph::Error::Unavailable { reason, .. } => Self::new(ErrorKind::Unavailable, reason),
            other => other.into(),
        }
    }

    pub(crate) fn check_input(holds: bool, problem: impl FnOnce() -> String) -> Result<()> {
        if holds { Ok(()) } else { Err(Self::of_input(problem())) }
    }

    pub(crate) fn check_shape(holds: bool, problem: impl FnOnce() -> String) -> Result<()> {
        if holds { Ok(()) } else { Err(Self::new(ErrorKind::Shape, problem())) }
    }

    /// What kind of failure it is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Which of an [`crate::Encoder`]'s texts is at fault, if one is. The message then starts with
    /// `input N: `.
    pub fn input(&self) -> Option<usize> {
        self.input
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

#[doc(hidden)]
impl From<quant::Error> for Error {
    fn from(error: quant::Error) -> Self {
        let kind = match error {
            quant::Error::RaggedBlock { .. } => ErrorKind::RaggedBlock,
            quant::Error::BadShape { .. } | quant::Error::WrongLength { .. } => ErrorKind::Shape,
            quant::Error::OutOfMemory { .. } => ErrorKind::OutOfMemory,
            _ => ErrorKind::Input,
        };
        Self::new(kind, error)
    }
}

#[doc(hidden)]
impl From<graph::Error> for Error {
    fn from(error: graph::Error) -> Self {
        use graph::Error::*;
        let kind = match error {
            Format(inner) => return inner.into(),
            Shape { .. } => ErrorKind::Shape,
            Input(_) => ErrorKind::Input,
            TooLarge { .. } => ErrorKind::TooLarge,
            OutOfMemory { .. } => ErrorKind::OutOfMemory,
            WrongDevice(_) => ErrorKind::WrongDevice,
            Unsupported { .. } | Unavailable { .. } => ErrorKind::Unavailable,
            _ => ErrorKind::Device,
        };
        Self::new(kind, error)
    }
}

#[doc(hidden)]
impl From<models::Error> for Error {
    fn from(error: models::Error) -> Self {
        match error {
            // What a back end refuses while a model loads came from its files.
            models::Error::Graph(inner) => match Self::from(inner) {
                error if error.kind == ErrorKind::Input => Self { kind: ErrorKind::Model, ..error },
                error => error,
            },
            _ => Self::of_model(error),
        }
    }
}

#[doc(hidden)]
impl From<engine::Error> for Error {
    fn from(error: engine::Error) -> Self {
        use engine::Error::*;
        let kind = match error {
            Model(inner) => return inner.into(),
            Graph(inner) => return inner.into(),
            Cancelled => ErrorKind::Cancelled,
            DoesNotFit { .. } | ImageDoesNotFit { .. } | PartDoesNotFit { .. } | NoRoom { .. } => {
                ErrorKind::OutOfMemory
            }
            ContextTooLong { .. } | PromptTooLong { .. } => ErrorKind::TooLarge,
            Request(_) => ErrorKind::Input,
            EncoderInput { index, error: ref inner } => {
                let is_long = matches!(**inner, Tokenizer(quantmill_text::Error::TooLong { .. }));
                let kind = if is_long { ErrorKind::TooLarge } else { ErrorKind::Input };
                return Self { input: Some(index), ..Self::new(kind, &error) };
            }
            _ => ErrorKind::Model,
        };
        Self::new(kind, error)
    }
}

#[doc(hidden)]
impl From<quantmill_files::Error> for Error {
    fn from(error: quantmill_files::Error) -> Self {
        Self::of_model(error)
    }
}

/// Downloads and conversions give their errors context as they pass them up.
#[doc(hidden)]
impl From<anyhow::Error> for Error {
    fn from(error: anyhow::Error) -> Self {
        let kind = error.downcast_ref().map_or(ErrorKind::Model, Self::kind);
        Self::new(kind, format!("{error:#}"))
    }
}
