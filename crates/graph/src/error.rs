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
    #[error("{device} is out of memory: {what} {}", shortfall(*bytes, *free))]
    OutOfMemory { device: String, what: String, bytes: usize, free: Option<usize> },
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

/// The figures of an allocation that failed, and the cure. `bytes` is 0 if they are not known.
fn shortfall(bytes: usize, free: Option<usize>) -> String {
    let needed = match bytes {
        0 => "does not fit".into(),
        _ => format!("needs {} MiB", bytes.div_ceil(1 << 20)),
    };
    let free = free.map(|free| format!(", and {} MiB are free", free >> 20)).unwrap_or_default();
    format!("{needed}{free}; close what else is using it, or set a lower limit with --memory")
}

impl Error {
    /// `device` refused `bytes` for `what`, while it had `free` bytes.
    pub fn out_of_memory(device: &str, what: &str, bytes: usize, free: Option<usize>) -> Self {
        Self::OutOfMemory { device: device.into(), what: what.into(), bytes, free }
    }

    /// A program in stages was given to a device that runs only whole steps.
    pub fn no_stages() -> Self {
        Self::Unsupported { device: "this device".into(), what: "a step in stages".into() }
    }

    /// [`crate::Executable::resume`] was called with no step that has a stage left.
    pub fn nothing_to_resume() -> Self {
        Self::Input("no step has a stage left".into())
    }

    /// [`crate::Executable::wait`] was called with no step to wait for.
    pub fn nothing_in_flight() -> Self {
        Self::Input("no step is in flight".into())
    }

    /// [`crate::Executable::submit`] was called with too many steps in flight.
    pub fn too_many_in_flight() -> Self {
        Self::Input("too many steps are in flight".into())
    }
}
