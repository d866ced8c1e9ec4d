//! Model files. Internal to quantmill: use the `quantmill` crate.
//!
//! Readers map a file and check every count, length and offset before they trust it. [`Weights`]
//! then presents any of them in one convention, so that a model is written once.

mod autoencoder;
mod checkpoint;
mod entry;
mod error;
mod gguf;
mod mapping;
mod names;
mod safetensors;
mod shards;
mod weights;

use std::path::Path;

pub use autoencoder::AutoencoderFiles;
pub use checkpoint::Checkpoint;
pub use entry::{Dtype, Entry};
pub use error::{Error, Problem, Result};
pub use gguf::{FromValue, Gguf, Metadata, Value};
pub use safetensors::Safetensors;
pub use weights::{Stored, Weights};

/// The files of one model.
#[derive(Debug)]
pub enum ModelFiles {
    /// A GGUF file and its shards.
    Gguf(Gguf),
    /// A folder in the layout of transformers.
    Checkpoint(Checkpoint),
}

impl ModelFiles {
    /// Opens a checkpoint folder, a safetensors file within one, or a GGUF file. Any shard stands
    /// for all of them.
    pub fn open(path: &Path) -> Result<Self> {
        if Self::is_checkpoint(path) {
            Checkpoint::open(path).map(Self::Checkpoint)
        } else {
            Gguf::open(path).map(Self::Gguf)
        }
    }

    /// Whether [`ModelFiles::open`] takes `path` for a checkpoint.
    pub fn is_checkpoint(path: &Path) -> bool {
        path.is_dir() || path.extension().is_some_and(|ending| ending == "safetensors")
    }

    /// The tensors as the files list them.
    pub fn entries(&self) -> &[Entry] {
        match self {
            Self::Gguf(gguf) => gguf.entries(),
            Self::Checkpoint(checkpoint) => checkpoint.entries(),
        }
    }

    /// The tensors of a decoder, in one convention.
    pub fn weights(&self) -> Result<Weights> {
        match self {
            Self::Gguf(gguf) => Weights::from_gguf(gguf),
            Self::Checkpoint(checkpoint) => Weights::from_checkpoint(checkpoint),
        }
    }
}
