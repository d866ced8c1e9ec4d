//! Weights that stay in host memory, and pass through a GPU's for each large step.

use crate::{Result, Tensor, Weight};

/// A weight in host memory.
pub trait HostWeight: Send + Sync {
    /// The panels of all its matrices, in the layout of [`quantmill_quant::panels`]. They never
    /// change.
    fn panels(&self) -> &[u8];

    /// Whether nothing else lies in the same pages of memory, so that a driver can pin them.
    fn has_own_pages(&self) -> bool;
}

/// A [`HostWeight`] that one GPU can copy to a buffer of its own, and multiply by there. A buffer is
/// a tensor of that GPU, which several weights take turns in.
pub trait StreamedWeight: Send + Sync {
    /// The least size of a buffer.
    fn buffer_bytes(&self) -> usize;

    /// The weight for a program to use, at times when it has been copied to `buffer`.
    fn in_buffer(&self, buffer: &Tensor) -> Result<Weight>;

    /// Does ahead of time what would slow the first copy.
    fn warm_up(&self) -> Result<()> {
        Ok(())
    }

    /// Starts to copy it, beside any step that is running. None may be using `buffer`.
    fn start_copy(&self, buffer: &Tensor) -> Result<()>;

    /// Waits until a step that is submitted next would find it in its buffer.
    fn wait(&self) -> Result<()>;
}
