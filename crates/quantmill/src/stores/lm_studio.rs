//! LM Studio's store, which has the files of each hub repository in `OWNER/NAME/`.

use std::path::PathBuf;
use std::{env, fs};

use quantmill_files::read_json;
use serde_json::Value;

use super::StoredModel;
use crate::naming::{files_under, is_of_type, models_among, shards};

const STORE: &str = "lmstudio";

fn root() -> Option<PathBuf> {
    let user = env::home_dir()?;
    let pointer = fs::read_to_string(user.join(".lmstudio-home-pointer")).unwrap_or_default();
    let homes = [pointer.trim().into(), user.join(".lmstudio"), user.join(".cache/lm-studio")];
    let home = homes.into_iter().find(|home| home.is_dir())?;
    let settings: Value = read_json(&home.join("settings.json")).unwrap_or_default();
    let chosen = settings["downloadsFolder"].as_str().map(PathBuf::from);
    Some(chosen.filter(|it| it.is_dir()).unwrap_or(home.join("models")))
}

pub fn list() -> Vec<StoredModel> {
    let Some(root) = root() else { return vec![] };
    let files = files_under(&root);
    let single_files = models_among(&files).into_iter().map(|file| {
        let parts = shards(file, &files).into_iter().map(|shard| root.join(shard));
        StoredModel::new(STORE, file.into(), root.join(file), parts)
    });
    let checkpoints = files.iter().filter_map(|file| {
        let name = file.strip_suffix("/config.json").filter(|it| it.matches('/').count() == 1)?;
        let own = Vec::from_iter(files.iter().filter(|it| it.starts_with(&format!("{name}/"))));
        own.iter().any(|it| it.ends_with(".safetensors")).then(|| {
            StoredModel::new(
                STORE,
                name.into(),
                root.join(name),
                own.iter().map(|it| root.join(it)),
            )
        })
    });
    single_files.chain(checkpoints).collect()
}

/// As on the hub, `owner/name` and `owner/name:TYPE` also name a file, if only one matches.
pub fn find(name: &str) -> Option<StoredModel> {
    let (repository, kind) = name.split_once(':').map_or((name, None), |it| (it.0, Some(it.1)));
    let folder = Some(format!("{repository}/")).filter(|_| repository.contains('/'))?;
    let mut found = list();
    found.retain(|it| {
        it.name == name
            || it.name.starts_with(&folder) && kind.is_none_or(|kind| is_of_type(&it.name, kind))
    });
    found.pop().filter(|_| found.is_empty())
}
