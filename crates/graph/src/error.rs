/// The result of building, compiling or running a program.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a program could not be built, compiled or run.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages document the fields")]
pub enum Error {
    /// Bytes that are not the weight they claim to be.
    #[error(transparent)]
    Format(#[from] quantmill_quant::Error),
    /// Operands that do not fit together.
    #[error("{op}: {problem}")]
    Shape { op: &'static str, problem: String },
    /// A batch or an input that the program cannot take.
    #[error("bad input: {0}")]
    Input(String),
    /// A request past a limit of the device or of the compiled program.
    #[error("{what} is {size}, above the limit of {limit}")]
    TooLarge { what: String, size: usize, limit: usize },
    /// An allocation that the device refused.
    #[error("{device} is out of memory: {what} needs {} MiB", bytes.div_ceil(1 << 20))]
    OutOfMemory { device: String, what: String, bytes: usize },
    /// A weight or tensor that belongs to another device.
    #[error("{0} is resident on another device")]
    WrongDevice(String),
    /// Something that this device cannot do.
    #[error("{device} cannot run {what}")]
    Unsupported { device: String, what: String },
    /// A device that cannot be opened. The reason says how to fix that.
    #[error("{device} is not available: {reason}")]
    Unavailable { device: String, reason: String },
    /// A device that claims [`crate::Caps::batch_invariant`] was found not to be.
    #[error("not batch-invariant: {0}")]
    NotInvariant(String),
    /// A driver or compiler failure. The device may be lost.
    #[error("{device} failed: {reason}")]
    Device { device: String, reason: String },
}

impl Error {
    /// [`crate::Executable::wait`] was called with no step to wait for.
    pub fn nothing_in_flight() -> Self {
        Self::Input("no step is in flight".into())
    }

    /// [`crate::Executable::submit`] was called with too many steps in flight.
    pub fn too_many_in_flight() -> Self {
        Self::Input("too many steps are in flight".into())
    }
}
