//! Turns a model's name, which is a path, a name in a store or a hub id, into a local path.
//! Internal: the command line shares it.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use quantmill_engine::drafters_beside;
use quantmill_engine::vision::projectors_beside;

#[cfg(feature = "hub")]
use crate::hub;
use crate::naming::models_among;
use crate::{Observer, stores};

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
    /// All of whatever it is.
    Any,
}

/// The file or folder that `model` names. A path that exists wins over a name in ollama's or LM
/// Studio's store, and that over a hub id.
pub fn resolve(model: &Path, need: Need, observer: &Observer) -> Result<PathBuf> {
    local(model, need)?.map_or_else(|| hub::resolve(&model.to_string_lossy(), need, observer), Ok)
}

/// The same without the hub.
pub fn local(model: &Path, need: Need) -> Result<Option<PathBuf>> {
    let may_be_gguf_model = !matches!(
        need,
        Need::Autoencoder | Need::Projector | Need::DiffusionLora | Need::PipelineIndex
    );
    if model.is_dir() && may_be_gguf_model {
        return within_folder(model, need).map(Some);
    } else if model.exists() {
        return Ok(Some(model.into()));
    }
    let Some(stored) = stores::find(&model.to_string_lossy()).filter(|_| may_be_gguf_model) else {
        return Ok(None);
    };
    if let Some(adapter) = stored.adapter {
        let (name, base, adapter) = (stored.name, stored.path.display(), adapter.display());
        bail!("{name} is a model with an adapter; name both, as `{base} --lora {adapter}`");
    }
    Ok(Some(stored.path))
}

/// A folder that is no checkpoint and no pipeline stands for its one GGUF or CMF model.
fn within_folder(folder: &Path, need: Need) -> Result<PathBuf> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let mut names = Vec::from_iter(entries.filter_map(|it| it.file_name().into_string().ok()));
    names.sort();
    let is_its_own = names.iter().any(|name| {
        name.ends_with(".safetensors")
            || ["model_index.json", "transformer", "text_encoder"].contains(&name.as_str())
            || need == Need::Tokenizer && name == "tokenizer.json"
    });
    match &models_among(&names)[..] {
        [only] if !is_its_own => Ok(folder.join(only)),
        several @ [_, _, ..] if !is_its_own => {
            bail!("{} has several models; name one of {}", folder.display(), several.join(", "))
        }
        _ => Ok(folder.into()),
    }
}

/// The files that may be the drafter of a GGUF `model`: those beside it, or the one in its repository.
pub fn drafters_of(model: &Path, observer: &Observer) -> Vec<PathBuf> {
    if let Ok(Some(path)) = local(model, Need::Model) {
        return drafters_beside(&path);
    }
    let id = model.to_string_lossy();
    Vec::from_iter(hub::fetch_companion(&id, Need::Drafter, "a drafter", observer))
}

/// The same for its vision tower.
pub fn projectors_of(model: &Path, observer: &Observer) -> Vec<PathBuf> {
    let id = model.to_string_lossy();
    if let Ok(Some(path)) = local(model, Need::Model) {
        let named = if model.exists() { None } else { stores::find(&id) };
        return named
            .and_then(|it| it.projector)
            .map_or_else(|| projectors_beside(&path), |it| vec![it]);
    }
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
