//! A folder as transformers saves it: config.json, and weights in safetensors files.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::adapter::PEFT_CONFIG;
use crate::entry::check_unique;
use crate::{Entry, Problem, Result, Safetensors, mxfp4, pair_with_scales, read_json, shards};

/// An open checkpoint.
#[derive(Debug)]
pub struct Checkpoint {
    folder: PathBuf,
    config: serde_json::Value,
    entries: Vec<Entry>,
}

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

impl Checkpoint {
    /// Opens a folder, or one of its safetensors files together with that file's other shards.
    pub fn open(path: &Path) -> Result<Self> {
        let folder = Self::folder_of(path);
        let entries = mxfp4::pair_up(safetensors_entries(path, "model")?)?;
        let config = folder.join("config.json");
        if !config.exists() {
            let is_adapter = folder.join(PEFT_CONFIG).exists();
            let problem =
                if is_adapter { Problem::NotTheBase } else { Problem::Lacks("config.json") };
            return Err(problem.at(folder));
        }
        let config = read_json(&config)?;
        let entries = pair_with_scales(entries, Some(&config))?;
        Ok(Self { folder: folder.into(), config, entries })
    }

    /// The folder that [`Checkpoint::open`] reads for `path`.
    pub fn folder_of(path: &Path) -> &Path {
        let parent = path.parent().filter(|parent| !parent.as_os_str().is_empty());
        if path.is_dir() { path } else { parent.unwrap_or(Path::new(".")) }
    }

    /// Where its tokenizer and other small files are.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Its config.json.
    pub fn config(&self) -> &serde_json::Value {
        &self.config
    }

    /// The tensors of all shards.
    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }
}

/// The tensors of a safetensors file and its other shards. For a folder, those of the file or the
/// shard index that is named `stem`, or else of the folder's only set of shards.
pub fn safetensors_entries(path: &Path, stem: &str) -> Result<Vec<Entry>> {
    let mut entries = vec![];
    for file in if path.is_dir() { files_in(path, stem)? } else { sibling_shards(path)? } {
        entries.extend(Safetensors::open(&file)?.entries);
    }
    check_unique(&entries).map(|()| entries)
}

/// The names of the files that a shard index lists.
pub fn indexed_shards(index: &Path) -> Result<BTreeSet<String>> {
    let names: BTreeSet<_> = read_json::<Index>(index)?.weight_map.into_values().collect();
    match names.iter().find(|&name| Path::new(name).components().count() != 1) {
        Some(name) => Err(Problem::Damaged(format!("`{name}` is outside its folder")).at(index)),
        None => Ok(names),
    }
}

fn files_in(folder: &Path, stem: &str) -> Result<Vec<PathBuf>> {
    let whole = folder.join(format!("{stem}.safetensors"));
    let index = folder.join(format!("{stem}.safetensors.index.json"));
    if whole.exists() {
        // llm-compressor keeps a tower or an MTP block in further files, which only the index names.
        let listed = indexed_shards(&index).unwrap_or_default();
        let files =
            Vec::from_iter(listed.iter().map(|it| folder.join(it)).filter(|it| it.exists()));
        return Ok(if files.contains(&whole) { files } else { vec![whole] });
    }
    let listing = folder.read_dir().map_err(|error| Problem::Io(error).at(folder))?;
    let visible = listing.flatten().filter(|it| !it.file_name().to_string_lossy().starts_with('.'));
    let found: BTreeSet<_> = (visible.map(|file| file.path()))
        .filter(|path| path.extension().is_some_and(|ending| ending == "safetensors"))
        .collect();
    if index.exists() {
        let files = Vec::from_iter(indexed_shards(&index)?.iter().map(|name| folder.join(name)));
        // MLX's converters may copy the index of the source beside fewer shards of their own.
        let is_shard = |file: &PathBuf| {
            file.file_name().is_some_and(|name| name.to_string_lossy().starts_with(stem))
        };
        let is_stale = found.iter().any(is_shard) && !files.iter().any(|it| found.contains(it));
        if !is_stale {
            return shards::check_present(&index, &files).map(|()| files);
        }
    }
    let first = found.first().ok_or_else(|| {
        Problem::Lacks("a safetensors file (pickled .bin weights are not read)").at(folder)
    })?;
    let files = sibling_shards(first)?;
    if files.len() < found.len() {
        return Err(Problem::Lacks("an index of its safetensors files; name one").at(folder));
    }
    Ok(files)
}

fn sibling_shards(file: &Path) -> Result<Vec<PathBuf>> {
    match shards::siblings(file, Path::exists) {
        Some(files) => shards::check_present(file, &files).map(|()| files),
        None => Ok(vec![file.into()]),
    }
}
