//! Turns a `MODEL` argument into a local path, downloading from a Hugging Face hub if need be.
//!
//! The client is our own because the `hf-hub` crate, at version 1, neither resumes a download nor
//! obeys `HF_HUB_OFFLINE`. It follows `huggingface_hub` in its variables, its redirects and the
//! layout of its cache.

mod architecture;
mod cache;
mod client;
mod id;
mod partial;
mod pipeline;
mod proxy;
mod selection;
mod settings;
#[cfg(test)]
mod tests;
mod transport;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use quantmill_engine::drafters_beside;
use quantmill_engine::vision::projectors_beside;

use self::cache::Repository;
use self::client::Client;
use self::id::Id;
use self::selection::NoCompanion;
use self::settings::Settings;
use crate::output::note;

/// How much of a model a command reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    Model,
    Tokenizer,
    Autoencoder,
    Adapter,
    /// The file `mtp-*.gguf` that goes with a GGUF model.
    Drafter,
    /// The `mmproj` file that goes with a GGUF model.
    Projector,
    /// A diffusion model's transformer, and perhaps these other parts of its pipeline.
    Diffusion {
        text_encoder: bool,
        vae: bool,
    },
    /// A pipeline's text encoder and tokenizer, or a language model.
    TextEncoder,
    DiffusionLora,
    /// Only the index of a pipeline, which shows that a repository is one.
    PipelineIndex,
}

/// The file or folder that `model` names. A path that exists wins over a hub id.
pub fn resolve(model: &str, need: Need) -> Result<PathBuf> {
    if Path::new(model).exists() {
        return Ok(model.into());
    }
    let settings = Settings::from_variables(|name| std::env::var(name).ok())?;
    let id = Id::parse(model, &settings.endpoint).with_context(|| {
        format!("{model} does not exist, and is no hub id such as owner/name or owner/name:Q4_K_M")
    })?;
    fetch(&settings, &id, need)
}

/// The files that may be the drafter of a GGUF `model`: those beside it, or the one in its repository.
pub fn drafters_of(model: &str) -> Vec<PathBuf> {
    if Path::new(model).exists() {
        return drafters_beside(Path::new(model));
    }
    Vec::from_iter(fetch_companion(model, Need::Drafter, "a drafter"))
}

/// The same for its vision tower.
pub fn projectors_of(model: &str) -> Vec<PathBuf> {
    if Path::new(model).exists() {
        return projectors_beside(Path::new(model));
    }
    Vec::from_iter(fetch_companion(model, Need::Projector, "an mmproj file"))
}

/// Most repositories have none, and the model runs without it, so only a failed download is told.
fn fetch_companion(model: &str, need: Need, what: &str) -> Option<PathBuf> {
    let settings = Settings::from_variables(|name| std::env::var(name).ok()).ok()?;
    let fetched = fetch(&settings, &Id::parse(model, &settings.endpoint)?, need);
    let is_failure = |error: &&anyhow::Error| !settings.offline && !error.is::<NoCompanion>();
    if let Some(error) = fetched.as_ref().err().filter(is_failure) {
        note(format_args!("warning: the search for {what} has failed: {error:#}"));
    }
    fetched.ok()
}

/// Fetches the hub's latest copy. If that fails for any reason, a complete cached copy is used.
fn fetch(settings: &Settings, id: &Id, need: Need) -> Result<PathBuf> {
    let repository = Repository::new(&settings.cache, &id.repository);
    let cached = repository.commits_of(&id.revision).into_iter().find_map(|commit| {
        let selection = id.select(&repository.files(&commit), need).ok()?;
        Some(repository.snapshot(&commit).join(selection.entry))
    });
    if settings.offline {
        let (name, cache) = (&id.repository, settings.cache.display());
        return cached.with_context(|| {
            format!("HF_HUB_OFFLINE is set, and {cache} lacks these files of {name}")
        });
    }
    // It tries for less long where it can do without the hub.
    let is_optional = matches!(need, Need::Drafter | Need::Projector);
    let client = Client::new(settings, &id.repository, cached.is_some() || is_optional);
    match (download(&client, &repository, id, need), cached) {
        (Err(error), Some(path)) => {
            note(format_args!("warning: {error:#}\nusing the cached copy, {}", path.display()));
            Ok(path)
        }
        (outcome, _) => outcome,
    }
}

fn download(client: &Client, repository: &Repository, id: &Id, need: Need) -> Result<PathBuf> {
    let (commit, files) = client.list(&id.revision)?;
    let (selection, snapshot) = (id.select(&files, need)?, repository.snapshot(&commit));
    let is_missing = |file: &&String| !snapshot.join(file).exists();
    let store = |file: &str| {
        let blob = client.describe(&commit, file)?;
        repository
            .store(&commit, file, &blob, |partial| client.download(&commit, file, &blob, partial))
    };

    // The first file is a checkpoint's config.json, or the shard with a GGUF model's header.
    if need == Need::Model && selection.files.iter().any(|file| is_missing(&file)) {
        let first = &selection.files[0];
        if first.ends_with("config.json") {
            Some(first).filter(is_missing).map_or(Ok(()), |config| store(config))?;
            architecture::check_config(&snapshot.join(first), &id.repository)?;
        } else if first.ends_with(".gguf") {
            let start = client.start_of(&commit, first, architecture::GGUF_START_BYTES)?;
            architecture::check_gguf(&start, &id.repository)?;
        }
    }
    selection.files.iter().filter(is_missing).try_for_each(|file| store(file))?;
    // This fails on a read-only cache, which is harmless since all files are there.
    drop(repository.set_commit(&id.revision, &commit));
    Ok(snapshot.join(selection.entry))
}
