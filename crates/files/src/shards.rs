//! Files that are split as `name-00002-of-00005.ending`.

use std::path::{Path, PathBuf};

use crate::{Problem, Result};

/// The most missing shards that an error lists by name.
const MAX_NAMED: usize = 20;

/// All shards in order, if `path` is named like one. gpt-oss numbers its own from 0 to the count, so
/// a shard 0 is among them if it `exists`.
pub fn siblings(path: &Path, exists: impl Fn(&Path) -> bool) -> Option<Vec<PathBuf>> {
    let (stem, ending) = path.file_name()?.to_str()?.rsplit_once('.')?;
    let (numbered, count) = stem.rsplit_once("-of-")?;
    let (base, index) = numbered.rsplit_once('-')?;
    let (digits, last) = (index.len(), count.parse::<u16>().ok()?);
    let name = |shard| path.with_file_name(format!("{base}-{shard:0digits$}-of-{count}.{ending}"));
    let shards = u16::from(!exists(&name(0)))..=last;
    shards.contains(&index.parse().ok()?).then(|| shards.map(name).collect())
}

/// All shards of a file that says that it is one of `count`.
pub fn all(path: &Path, count: usize) -> Result<Vec<PathBuf>> {
    let paths =
        siblings(path, |_| false).filter(|paths| paths.len() == count).ok_or_else(|| {
            let ending = path.extension().unwrap_or_default().display();
            let wanted = format!("all {count}, named like NAME-00001-of-{count:05}.{ending}");
            Problem::MissingShards(vec![wanted]).at(path)
        })?;
    check_present(path, &paths).map(|()| paths)
}

/// Returns an error that names any missing shards. `origin` is the file that refers to them.
pub fn check_present(origin: &Path, shards: &[PathBuf]) -> Result<()> {
    let absent = shards.iter().filter(|shard| !shard.exists()).filter_map(|path| path.file_name());
    let mut names: Vec<_> = absent.map(|name| name.to_string_lossy().into_owned()).collect();
    if names.len() > MAX_NAMED {
        let others = names.drain(MAX_NAMED..).len();
        names.push(format!("and {others} more"));
    }
    if names.is_empty() { Ok(()) } else { Err(Problem::MissingShards(names).at(origin)) }
}
