//! Finds the tensors and the settings of one part of a pipeline, in any kind of file.

use std::path::{Path, PathBuf};

use quantmill_files::{
    Checkpoint, Cmf, Entry, Gguf, ModelFiles, pair_with_scales, read_json, safetensors_entries,
};
use serde_json::Value;

use crate::Result;

/// One part of a pipeline, and whatever else is in its files.
pub struct Component {
    pub path: PathBuf,
    pub entries: Vec<Entry>,
    /// Its config.json, or null.
    pub config: Value,
}

impl Component {
    /// `stem` is what a folder calls its weights, and `part` what a CMF file calls this part.
    pub fn open(path: &Path, stem: &str, part: &str) -> Result<Self> {
        // Beside a file of another name, a config.json may belong to another model.
        let is_own = path.file_name().is_some_and(|it| it.to_string_lossy().starts_with(stem));
        let config = match path.is_dir() || is_own {
            true => Some(optional_json(&Checkpoint::folder_of(path).join("config.json"))?),
            false => None,
        };
        let entries = if ModelFiles::is_checkpoint(path) {
            // Only a config.json of transformers says how its weights are quantised.
            let of_checkpoint = config.as_ref().filter(|it| it["model_type"].is_string());
            pair_with_scales(safetensors_entries(path, stem)?, of_checkpoint)?
        } else if Cmf::is_named(path) {
            Cmf::open(path)?.entries().into()
        } else {
            Gguf::open(path)?.entries().into()
        };
        let mut component = Self { path: path.into(), entries, config: Value::Null };
        component.config = config.map_or_else(|| component.embedded_config(part), Ok)?;
        component.entries.retain(|entry| entry.name != format!("{part}.config_json"));
        Ok(component)
    }

    /// The settings that a CMF file keeps in a tensor, or null.
    pub fn embedded_config(&self, part: &str) -> Result<Value> {
        let entry = self.entries.iter().find(|it| it.name == format!("{part}.config_json"));
        Ok(entry.map(|entry| entry.parse_json(&self.path)).transpose()?.unwrap_or_default())
    }
}

/// The value in a JSON file, or null if there is no such file.
pub fn optional_json(path: &Path) -> Result<Value> {
    Ok(path.exists().then(|| read_json(path)).transpose()?.unwrap_or_default())
}

/// The subfolder `name` of a pipeline's folder, or else one whose name starts with that, as those
/// of Bonsai-Image do: `text_encoder-mlx-4bit`.
pub fn subfolder(pipeline: &Path, name: &str) -> Option<PathBuf> {
    let folders = pipeline.read_dir().ok()?.flatten().map(|entry| entry.path());
    let is_variant = |found: &str| found.strip_prefix(name).is_some_and(|it| it.starts_with('-'));
    let is_wanted = |path: &PathBuf| {
        let found = path.file_name().and_then(|found| found.to_str());
        path.is_dir() && found.is_some_and(|found| found == name || is_variant(found))
    };
    folders.filter(is_wanted).min()
}
