//! Turns a `MODEL` argument into a local path, downloading from a Hugging Face hub if need be.

mod cache;
mod client;
mod id;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use self::cache::Repository;
use self::client::{Client, Unreachable};
use self::id::Id;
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
    let id = Id::parse(model).with_context(|| {
        format!("{model} does not exist, and is no hub id such as owner/name or owner/name:Q4_K_M")
    })?;
    Hub::from_variables(|name| std::env::var(name).ok())?.fetch(&id, need)
}

/// A hub and its local cache.
struct Hub {
    endpoint: String,
    token: Option<String>,
    cache: PathBuf,
    offline: bool,
}

impl Hub {
    /// Reads the variables that `huggingface_hub` reads, with its defaults.
    fn from_variables(variable: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let variable = |name| variable(name).filter(|value| !value.is_empty());
        let path = |name| variable(name).map(PathBuf::from);
        let caches = path("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
        let home = path("HF_HOME").or_else(|| Some(caches?.join("huggingface")));
        let home = home.context("there is no home folder for downloads: set HF_HOME")?;
        let token =
            variable("HF_TOKEN").or_else(|| std::fs::read_to_string(home.join("token")).ok());
        let endpoint = variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
        let is_on = |flag: String| ["1", "on", "true", "yes"].contains(&&*flag.to_lowercase());
        Ok(Self {
            endpoint: endpoint.trim_end_matches('/').into(),
            token: token.map(|token| token.trim().into()),
            cache: path("HF_HUB_CACHE").unwrap_or(home.join("hub")),
            offline: variable("HF_HUB_OFFLINE").is_some_and(is_on),
        })
    }

    fn fetch(&self, id: &Id, need: Need) -> Result<PathBuf> {
        let repository = Repository::new(&self.cache, &id.repository);
        let cached = || {
            let (commit, files) = repository.latest()?;
            Some(repository.snapshot(&commit).join(id.choose(&files, need).ok()?.entry))
        };
        if self.offline {
            let (name, cache) = (&id.repository, self.cache.display());
            return cached().with_context(|| {
                format!("HF_HUB_OFFLINE is set, and {cache} lacks these files of {name}")
            });
        }

        let client = Client::new(&self.endpoint, self.token.as_deref(), &id.repository);
        let (commit, files) = match client.list() {
            Err(error) if error.is::<Unreachable>() => {
                let Some(path) = cached() else { bail!(error) };
                note(format_args!("{error}; using the cached copy"));
                return Ok(path);
            }
            listing => listing?,
        };
        let (choice, snapshot) = (id.choose(&files, need)?, repository.snapshot(&commit));
        for file in choice.files.iter().filter(|file| !snapshot.join(file).exists()) {
            let blob = client.describe(&commit, file)?;
            repository.store(&commit, file, &blob, |partial| {
                client.download(&commit, file, &blob, partial)
            })?;
        }
        repository.set_latest(&commit)?;
        Ok(snapshot.join(choice.entry))
    }
}
