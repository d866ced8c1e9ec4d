//! Turns a model's name, which is a path, a name in a store or a hub id, into a local path.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use quantmill_engine::drafters_beside;
use quantmill_engine::vision::projectors_beside;
use quantmill_files::{Checkpoint, Cmf, ModelFiles, shard_paths};

#[cfg(feature = "hub")]
use crate::hub;
use crate::naming::models_among;
use crate::{Observer, StoredModel, stores};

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

/// Downloads a hub id of any kind, unless the cache has it, and returns its file or folder. A GGUF model
/// comes with its `mmproj` and `mtp` files. Any other name of a model is only looked up.
pub fn pull(model: impl AsRef<Path>, observer: &Observer) -> crate::Result<PathBuf> {
    let path = resolve(model.as_ref(), Need::Any, observer)?;
    if path.is_file() {
        projectors_of(model.as_ref(), observer);
        drafters_of(model.as_ref(), observer);
    }
    Ok(path)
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
    let Some(stored) = stored(model).filter(|_| may_be_gguf_model) else {
        return Ok(None);
    };
    if let Some(adapter) = stored.adapter {
        let (name, base, adapter) = (stored.name, stored.path.display(), adapter.display());
        bail!("{name} is a model with an adapter; name both, as `{base} --lora {adapter}`");
    }
    Ok(Some(stored.path))
}

/// The model in ollama's or LM Studio's store that `model` names, unless that is a path.
pub fn stored(model: &Path) -> Option<StoredModel> {
    if model.exists() { None } else { stores::find(&model.to_string_lossy()) }
}

/// A folder that is no checkpoint and no pipeline stands for its one GGUF or CMF model.
fn within_folder(folder: &Path, need: Need) -> Result<PathBuf> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let mut names = Vec::from_iter(entries.filter_map(|it| it.file_name().into_string().ok()));
    names.retain(|name| !name.starts_with('.'));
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
        return stored(model)
            .and_then(|it| it.projector)
            .map_or_else(|| projectors_beside(&path), |it| vec![it]);
    }
    Vec::from_iter(hub::fetch_companion(&id, Need::Projector, "an mmproj file", observer))
}

/// The files that make up a model. For a folder, these are the files in it and in its subfolders,
/// such as a pipeline's `vae`. For a file, they are all its shards and the configuration files that
/// are read from beside it.
pub fn files_of(input: &Path) -> Vec<PathBuf> {
    if input.is_dir() {
        return listing(input).flat_map(|entry| listing(&entry).chain([entry])).collect();
    }
    let mut files = shard_paths(input, Path::exists).unwrap_or(vec![input.into()]);
    if ModelFiles::is_checkpoint(input) || Cmf::is_named(input) {
        let is_setting = |file: &PathBuf| {
            file.extension().is_some_and(|ending| ending == "json" || ending == "jinja")
        };
        let folder = Checkpoint::folder_of(input);
        files.extend(listing(folder).filter(is_setting));
        files.extend(listing(&folder.join("additional_chat_templates")));
    }
    files
}

/// The entries of `folder`, or none if it is not a folder.
fn listing(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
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
