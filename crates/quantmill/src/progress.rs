//! Reports from slow work, and the way to cancel it.

use std::fmt;
use std::ops::ControlFlow;
use std::sync::Arc;

use crate::{Error, ErrorKind, Result};

/// How far some slow work has come.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Progress<'a> {
    /// This file of a hub has this many of that many bytes on disk.
    Downloading(&'a str, u64, u64),
    /// A download is held up, for this reason.
    Waiting(&'a str),
    /// This fraction of the named part, such as `model` or `text encoder`, is on the device.
    Loading(&'a str, f32),
    /// This many of that many texts have been embedded or scored.
    Encoding(usize, usize),
    /// A picture has had this many of that many steps.
    Denoising(usize, usize),
    /// A conversion is writing this tensor, after this many of that many.
    Writing(&'a str, usize, usize),
    /// An inspection is reading this tensor.
    Verifying(&'a str),
    /// Something has been decided or done, such as which device is used and why.
    Note(&'a str),
}

type Callback = dyn Fn(Progress) -> ControlFlow<()> + Send + Sync;

/// A function that is told of [`Progress`]. The default does nothing.
#[derive(Clone, Default)]
pub struct Observer(Option<Arc<Callback>>);

impl Observer {
    /// If `callback` breaks during a download, an encoding, a drawing or a verification, that fails with
    /// [`ErrorKind::Cancelled`]. A download resumes the next time.
    pub fn new(callback: impl Fn(Progress) -> ControlFlow<()> + Send + Sync + 'static) -> Self {
        Self(Some(Arc::new(callback)))
    }

    /// Calls the function, and fails if that breaks.
    pub fn tell(&self, progress: Progress) -> Result<()> {
        match &self.0 {
            Some(callback) if callback(progress).is_break() => {
                Err(Error::new(ErrorKind::Cancelled, "the work was cancelled"))
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn note(&self, text: impl fmt::Display) {
        _ = self.tell(Progress::Note(&text.to_string()));
    }
}

impl fmt::Debug for Observer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Observer").finish_non_exhaustive()
    }
}
