//! The models that are whole in the cache.

use std::fs;

use super::Need;
use super::cache::Repository;
use super::id::{Id, Selector};
use super::settings::Settings;
use crate::Observer;
use crate::naming::models_among;
use crate::stores::StoredModel;

pub fn list() -> Vec<StoredModel> {
    let Ok(Settings { cache, .. }) = Settings::from_environment(&Observer::default()) else {
        return vec![];
    };
    let mut models = vec![];
    for folder in fs::read_dir(&cache).into_iter().flatten().flatten() {
        let folder = folder.file_name().to_string_lossy().into_owned();
        let Some(name) = folder.strip_prefix("models--").map(|it| it.replacen("--", "/", 1)) else {
            continue;
        };
        let repository = Repository::new(&cache, &name);
        for revision in repository.revisions() {
            for commit in repository.commits_of(&revision) {
                models.extend(in_snapshot(&repository, &name, &revision, &commit));
            }
        }
    }
    // The latest commit that has a model comes first, and that is the one to keep.
    models.sort_by(|a, b| a.name.cmp(&b.name));
    models.dedup_by(|a, b| a.name == b.name);
    models
}

fn in_snapshot(
    repository: &Repository,
    name: &str,
    revision: &str,
    commit: &str,
) -> Vec<StoredModel> {
    let (files, snapshot) = (repository.files(commit), repository.snapshot(commit));
    let at = if revision == "main" { String::new() } else { format!("@{revision}") };
    let stored = |file: Option<&str>| {
        let selector = file.map_or(Selector::Whole, |file| Selector::File(file.into()));
        let id = Id { repository: name.into(), revision: revision.into(), selector };
        let selection =
            id.select(&files, Need::Any).ok()?.following_index(&snapshot, &files).ok()?;
        let name = file.map_or(format!("{name}{at}"), |file| format!("{name}{at}/{file}"));
        let paths = selection.files.iter().map(|file| snapshot.join(file));
        let is_folder = selection.entry.is_empty();
        (is_folder || file.is_some())
            .then(|| StoredModel::new("huggingface", name, snapshot.join(&selection.entry), paths))
    };
    let single_files = models_among(&files).into_iter().map(Some);
    [None].into_iter().chain(single_files).filter_map(stored).collect()
}
