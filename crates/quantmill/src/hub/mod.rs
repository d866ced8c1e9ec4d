//! Downloads models from a Hugging Face hub.
//!
//! The client is our own because the `hf-hub` crate, at version 1, neither resumes a download nor
//! obeys `HF_HUB_OFFLINE`. It follows `huggingface_hub` in its variables, its redirects and the
//! layout of its cache.

mod architecture;
mod cache;
mod client;
mod id;
mod listing;
mod partial;
mod pipeline;
mod proxy;
mod selection;
mod settings;
#[cfg(test)]
mod tests;
mod transport;

use std::path::PathBuf;

use anyhow::{Context, Result};

use self::cache::Repository;
use self::client::Client;
use self::id::{Id, Selector};
pub use self::listing::list;
use self::selection::NoCompanion;
use self::settings::Settings;
use crate::source::Need;
use crate::{Error, Observer};

/// Downloads what is needed of the repository that `model` names.
pub fn resolve(model: &str, need: Need, observer: &Observer) -> Result<PathBuf> {
    let settings = Settings::from_environment(observer)?;
    let id = Id::parse(model, &settings.endpoint).with_context(|| {
        format!(
            "{model} does not exist, and is no hub id such as owner/name or owner/name:Q4_K_M; \
             `quantmill list` shows the models on this computer"
        )
    })?;
    fetch(&settings, &id, need)
}

/// Most repositories have none, and the model runs without it, so only a failed download is told.
pub fn fetch_companion(
    model: &str,
    need: Need,
    what: &str,
    observer: &Observer,
) -> Option<PathBuf> {
    let settings = Settings::from_environment(observer).ok()?;
    let fetched = fetch(&settings, &Id::parse(model, &settings.endpoint)?, need);
    let is_failure = |error: &&anyhow::Error| !settings.offline && !error.is::<NoCompanion>();
    if let Some(error) = fetched.as_ref().err().filter(is_failure) {
        log::warn!("the search for {what} has failed: {error:#}");
    }
    fetched.ok()
}

/// Fetches the hub's latest copy. If that fails for any reason, a complete cached copy is used.
fn fetch(settings: &Settings, id: &Id, need: Need) -> Result<PathBuf> {
    let repository = Repository::new(&settings.cache, &id.repository);
    let cached = repository.commits_of(&id.revision).into_iter().find_map(|commit| {
        let (files, snapshot) = (repository.files(&commit), repository.snapshot(&commit));
        let selection = id.select(&files, need).ok()?.following_index(&snapshot, &files).ok()?;
        Some(snapshot.join(selection.entry))
    });
    if settings.offline {
        let (name, cache) = (&id.repository, settings.cache.display());
        return cached.with_context(|| {
            format!("HF_HUB_OFFLINE is set, and {cache} lacks these files of {name}")
        });
    }
    // The client gives up sooner if the files are cached or optional.
    let is_optional = matches!(need, Need::Drafter | Need::Projector);
    let client = Client::new(settings, &id.repository, cached.is_some() || is_optional);
    match (download(&client, &repository, id, need), cached) {
        // Any failure falls back to the cache, except a cancellation, which alone is an `Error` here.
        (Err(error), Some(path)) if !error.is::<Error>() => {
            log::warn!("{error:#}\nusing the cached copy, {}", path.display());
            Ok(path)
        }
        (outcome, _) => outcome,
    }
}

fn download(client: &Client, repository: &Repository, id: &Id, need: Need) -> Result<PathBuf> {
    let (commit, files) = client.list(&id.revision)?;
    let (selection, snapshot) = (id.select(&files, need)?, repository.snapshot(&commit));
    // `Need::Any` is narrowed only for a whole repository. A single GGUF file may be a diffusion
    // model or a vision tower, so its architecture is not checked.
    let need = match (need, &id.selector) {
        (Need::Any, Selector::Whole) if selection.entry.is_empty() => id.need_for(&files),
        _ => need,
    };
    let is_missing = |file: &&String| !snapshot.join(file).exists();
    let store = |file: &str| {
        let blob = client.describe(&commit, file)?;
        repository.store(&commit, file, &blob, client.observer, |partial| {
            client.download(&commit, file, &blob, partial)
        })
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
    if let Some(index) = selection.shard_index().filter(|it| !snapshot.join(it).exists()) {
        store(index)?;
    }
    let selection = selection.following_index(&snapshot, &files)?;
    selection.files.iter().filter(is_missing).try_for_each(|file| store(file))?;
    // This fails on a read-only cache, which is harmless since all files are there.
    drop(repository.set_commit(&id.revision, &commit));
    Ok(snapshot.join(selection.entry))
}
