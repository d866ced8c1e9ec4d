//! The variables that `huggingface_hub` reads, with its defaults.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, Result};
use quantmill_files::read_text;

use super::proxy::Proxies;
use crate::Observer;

pub struct Settings {
    /// The hub's URL, without a trailing slash.
    pub endpoint: String,
    pub token: Option<String>,
    pub cache: PathBuf,
    pub offline: bool,
    pub proxies: Proxies,
    pub observer: Observer,
    /// How to wait between tries. Tests record the waits instead.
    pub sleep: fn(Duration),
}

impl Settings {
    pub fn from_environment(observer: &Observer) -> Result<Self> {
        Ok(Self { observer: observer.clone(), ..Self::from_variables(|name| env::var(name).ok())? })
    }

    pub fn from_variables(variable: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let variable = |name: &str| variable(name).filter(|value| !value.is_empty());
        let first_of = |names: &[&str]| names.iter().find_map(|name| variable(name));
        let path = |names: &[&str]| first_of(names).map(expand_home);
        let is_on = |names: &[&str]| {
            first_of(names)
                .is_some_and(|it| ["1", "on", "true", "yes"].contains(&&*it.to_lowercase()))
        };

        let caches = path(&["XDG_CACHE_HOME"]).or_else(|| Some(env::home_dir()?.join(".cache")));
        let home = path(&["HF_HOME"]).or_else(|| Some(caches?.join("huggingface")));
        let within_home = |name| Some(home.as_ref()?.join(name));
        let cache = path(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"]).or_else(|| within_home("hub"));

        let clean = |token: String| Some(token.trim().to_owned()).filter(|it| !it.is_empty());
        let saved = || read_text(&path(&["HF_TOKEN_PATH"]).or(within_home("token"))?).ok();
        let token = first_of(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]).and_then(clean);
        let token = token.or_else(|| saved().and_then(clean));

        let endpoint = variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
        Ok(Self {
            endpoint: endpoint.trim_end_matches('/').into(),
            token: token.filter(|_| !is_on(&["HF_HUB_DISABLE_IMPLICIT_TOKEN"])),
            cache: cache.context("there is no home folder for downloads: set HF_HOME")?,
            offline: is_on(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]),
            proxies: Proxies::from_variables(variable),
            observer: Observer::default(),
            sleep: thread::sleep,
        })
    }

    /// The hub's URL for messages, without any name and password before its host.
    pub fn shown_endpoint(&self) -> String {
        let Some((before, host)) = self.endpoint.rsplit_once('@') else {
            return self.endpoint.clone();
        };
        before.split_once("://").map_or(host.into(), |(scheme, _)| format!("{scheme}://{host}"))
    }
}

/// Dockerfiles and service units set `HF_HOME=~/x` with no shell to expand it.
fn expand_home(text: String) -> PathBuf {
    let path = PathBuf::from(text);
    match (path.strip_prefix("~"), env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path,
    }
}
