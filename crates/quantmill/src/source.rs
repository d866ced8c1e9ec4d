//! Turns a model's name, which is a path or a hub id, into a local path. Internal: the command line
//! shares it.

use std::path::{Path, PathBuf};

use anyhow::Result;
use quantmill_engine::drafters_beside;
use quantmill_engine::vision::projectors_beside;

use crate::Observer;
#[cfg(feature = "hub")]
use crate::hub;

/// How much of a model is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    /// A language model, an embedder or a reranker.
    Model,
    /// Its tokenizer alone.
    Tokenizer,
    /// An autoencoder, or that of a pipeline.
    Autoencoder,
    /// A LoRA adapter of a language model.
    Adapter,
    /// The file `mtp-*.gguf` that goes with a GGUF model.
    Drafter,
    /// The `mmproj` file that goes with a GGUF model.
    Projector,
    /// A diffusion model's transformer, and perhaps these other parts of its pipeline.
    Diffusion {
        /// The text encoder and its tokenizer.
        text_encoder: bool,
        /// The autoencoder.
        vae: bool,
    },
    /// A pipeline's text encoder and tokenizer, or a language model.
    TextEncoder,
    /// A LoRA of a diffusion model.
    DiffusionLora,
    /// Only the index of a pipeline, which shows that a repository is one.
    PipelineIndex,
}

/// The file or folder that `model` names. A path that exists wins over a hub id.
pub fn resolve(model: &Path, need: Need, observer: &Observer) -> Result<PathBuf> {
    if model.exists() {
        return Ok(model.into());
    }
    hub::resolve(&model.to_string_lossy(), need, observer)
}

/// The files that may be the drafter of a GGUF `model`: those beside it, or the one in its repository.
pub fn drafters_of(model: &Path, observer: &Observer) -> Vec<PathBuf> {
    if model.exists() {
        return drafters_beside(model);
    }
    let id = model.to_string_lossy();
    Vec::from_iter(hub::fetch_companion(&id, Need::Drafter, "a drafter", observer))
}

/// The same for its vision tower.
pub fn projectors_of(model: &Path, observer: &Observer) -> Vec<PathBuf> {
    if model.exists() {
        return projectors_beside(model);
    }
    let id = model.to_string_lossy();
    Vec::from_iter(hub::fetch_companion(&id, Need::Projector, "an mmproj file", observer))
}

#[cfg(not(feature = "hub"))]
mod hub {
    use super::{Need, Observer, PathBuf, Result};

    pub fn resolve(model: &str, _: Need, _: &Observer) -> Result<PathBuf> {
        anyhow::bail!("{model} does not exist; hub ids need a build with `--features hub`")
    }

    pub fn fetch_companion(_: &str, _: Need, _: &str, _: &Observer) -> Option<PathBuf> {
        None
    }
}
