//! What the names of the files in a repository or a folder say about them.

use std::fs;
use std::path::Path;

use quantmill_files::shard_paths;

/// llama.cpp's prefixes for speculative draft models, whose files have the same type as the main
/// one.
const DRAFT_PREFIXES: [&str; 4] = ["mtp-", "eagle3-", "dflash-", "dspark-"];

/// The GGUF and CMF models among `files`. A split one is listed by its first shard.
pub fn models_among(files: &[String]) -> Vec<&str> {
    let is_first = |file: &&str| shards(file, files)[0] == *file;
    files.iter().map(String::as_str).filter(|it| is_model(it)).filter(is_first).collect()
}

/// Whether the name of `file` ends in a type such as `Q4_K_M`.
pub fn is_of_type(file: &str, kind: &str) -> bool {
    let name = stem(file).to_uppercase();
    let before = name.strip_suffix(&kind.to_uppercase());
    before.is_some_and(|before| before.is_empty() || before.ends_with(['-', '.', '_', '/']))
}

/// The best of several files of one type. A plain name beats one such as `model-mtp-Q8_0`, which
/// may be a model or its draft, and a whole file beats a split one.
#[cfg(feature = "hub")]
pub fn preferred(mut files: Vec<&str>) -> Vec<&str> {
    let rank = |file: &str| {
        let name = lowercase_name(file);
        let is_doubtful = DRAFT_PREFIXES.iter().chain(&["imatrix"]).any(|it| name.contains(it));
        (is_doubtful, split_name(file).is_some())
    };
    let best = files.iter().map(|file| rank(file)).min();
    files.retain(|file| Some(rank(file)) == best);
    files
}

fn lowercase_name(file: &str) -> String {
    file.rsplit('/').next().unwrap_or(file).to_lowercase()
}

/// Repositories also keep vision projectors, draft models and importance matrices as GGUF. On
/// some disks, macOS puts a hidden `._NAME` beside each file.
pub fn is_model(file: &str) -> bool {
    let name = lowercase_name(file);
    (name.ends_with(".gguf") || name.ends_with(".cmf"))
        && !name.starts_with('.')
        && !name.contains("mmproj")
        && !DRAFT_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
        && !name.starts_with("imatrix")
        && !stem(&name).ends_with("imatrix")
}

/// Splits `NAME-00001-of-00003.gguf` into its name and its count.
fn split_name(file: &str) -> Option<(&str, u16)> {
    let (rest, count) = file.rsplit_once('.')?.0.rsplit_once("-of-")?;
    Some((rest.rsplit_once('-')?.0, count.parse().ok().filter(|&count| count > 0)?))
}

pub fn stem(file: &str) -> &str {
    split_name(file)
        .map_or(file.trim_end_matches(".gguf").trim_end_matches(".cmf"), |(name, _)| name)
}

/// All the files of the model that `file` is a part of, in a repository that has `files`.
pub fn shards(file: &str, files: &[String]) -> Vec<String> {
    let exists = |path: &Path| files.iter().any(|file| Path::new(file) == path);
    let Some(paths) = shard_paths(Path::new(file), exists) else { return vec![file.into()] };
    let folder = file.trim_end_matches(|char| char != '/');
    let names = paths.iter().filter_map(|path| path.file_name()?.to_str());
    names.map(|name| format!("{folder}{name}")).collect()
}

/// The paths of the files in a folder and its subfolders, from there and with `/` between their parts.
pub fn files_under(folder: &Path) -> Vec<String> {
    let mut files = vec![];
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let (name, path) = (entry.file_name().to_string_lossy().into_owned(), entry.path());
        files.extend(files_under(&path).iter().map(|inner| format!("{name}/{inner}")));
        files.extend(path.is_file().then_some(name));
    }
    files
}
