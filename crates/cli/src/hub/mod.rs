//! Turns a `MODEL` argument into a local path, downloading from a Hugging Face hub if need be.
//!
//! The client is our own because the `hf-hub` crate, at version 1, neither resumes a download nor
//! obeys `HF_HUB_OFFLINE`. It follows `huggingface_hub` in its variables, its redirects and the
//! layout of its cache.

mod architecture;
mod cache;
mod choice;
mod client;
mod id;
mod partial;
mod proxy;
mod settings;
#[cfg(test)]
mod tests;
mod transport;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use self::cache::Repository;
use self::client::Client;
use self::id::Id;
use self::settings::Settings;
use crate::output::note;

/// How much of a model a command reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    Model,
    Tokenizer,
    Autoencoder,
    Adapter,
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

/// The hub's latest copy. Whatever prevents that, a complete copy in the cache serves instead.
fn fetch(settings: &Settings, id: &Id, need: Need) -> Result<PathBuf> {
    let repository = Repository::new(&settings.cache, &id.repository);
    let cached = repository.commits_of(&id.revision).into_iter().find_map(|commit| {
        let choice = id.choose(&repository.files(&commit), need).ok()?;
        Some(repository.snapshot(&commit).join(choice.entry))
    });
    if settings.offline {
        let (name, cache) = (&id.repository, settings.cache.display());
        return cached.with_context(|| {
            format!("HF_HUB_OFFLINE is set, and {cache} lacks these files of {name}")
        });
    }
    let client = Client::new(settings, &id.repository, cached.is_some());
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
    let (choice, snapshot) = (id.choose(&files, need)?, repository.snapshot(&commit));
    let is_missing = |file: &&String| !snapshot.join(file).exists();
    let store = |file: &str| {
        let blob = client.describe(&commit, file)?;
        repository
            .store(&commit, file, &blob, |partial| client.download(&commit, file, &blob, partial))
    };

    // The first file is a checkpoint's config.json, or the shard with a GGUF model's header.
    if need == Need::Model && choice.files.iter().any(|file| is_missing(&file)) {
        let first = &choice.files[0];
        if first.ends_with("config.json") {
            Some(first).filter(is_missing).map_or(Ok(()), |config| store(config))?;
            architecture::check_config(&snapshot.join(first), &id.repository)?;
        } else if first.ends_with(".gguf") {
            let start = client.start_of(&commit, first, architecture::GGUF_START_BYTES)?;
            architecture::check_gguf(&start, &id.repository)?;
        }
    }
    choice.files.iter().filter(is_missing).try_for_each(|file| store(file))?;
    // A read-only cache has all that is needed by now, and only cannot be told so.
    drop(repository.set_commit(&id.revision, &commit));
    Ok(snapshot.join(choice.entry))
}
