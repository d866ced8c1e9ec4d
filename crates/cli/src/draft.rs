//! Output files. One appears whole or not at all, and never takes the place of an input.

use std::fs::{self, File};
use std::io::BufWriter;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use quantmill_files::{Checkpoint, Cmf, ModelFiles, shard_paths};

use crate::WrongUsage;
use crate::signals::Temporary;

/// Linux gives up after as many.
const MAX_LINKS: usize = 40;

/// Where a command's result goes. It cannot be made without naming the command's inputs.
pub struct Destination {
    /// As the user gave it.
    pub path: PathBuf,
    /// The file that `path` leads to, through any symbolic links.
    target: PathBuf,
}

impl Destination {
    /// Refuses a `path` that is one of the files of `inputs`, by whatever name or link.
    pub fn new<'a>(path: &Path, inputs: impl IntoIterator<Item = &'a Path>) -> Result<Self> {
        let shown = path.display();
        if let Ok(existing) = fs::metadata(path) {
            // A rename would put a file in the place of a device such as /dev/null.
            ensure!(existing.is_file(), "cannot write {shown}: it is not a regular file");
            let is_output = |file: &PathBuf| {
                file.is_file() && same_file::is_same_file(file, path).unwrap_or(false)
            };
            if let Some(input) = inputs.into_iter().flat_map(files_of).find(is_output) {
                bail!(WrongUsage(format!(
                    "the output {shown} would replace {}, which is part of the input; choose \
                     another name",
                    input.display()
                )));
            }
        }
        let target = follow_links(path).with_context(|| format!("cannot write {shown}"))?;
        Ok(Self { path: path.into(), target })
    }

    /// Writes under a temporary name, which becomes the file once `fill` has succeeded. After an
    /// error or a signal, an earlier file is as it was and nothing else is left.
    pub fn write(&self, fill: impl FnOnce(&mut BufWriter<File>) -> Result<()>) -> Result<()> {
        let draft = self.target.with_added_extension(format!("{}.partial", std::process::id()));
        let write = || {
            let _removed = Temporary::new(draft.clone())?;
            let mut file = BufWriter::new(File::create(&draft)?);
            if let Ok(earlier) = fs::metadata(&self.target) {
                inherit(file.get_ref(), &earlier)?;
            }
            fill(&mut file)?;
            file.into_inner().map_err(|error| error.into_error())?.sync_all()?;
            anyhow::Ok(fs::rename(&draft, &self.target)?)
        };
        write().with_context(|| format!("cannot write {}", self.path.display()))
    }
}

/// Gives a new file the owner and mode of the one that it replaces.
fn inherit(file: &File, earlier: &fs::Metadata) -> std::io::Result<()> {
    let new = file.metadata()?;
    if !new.is_file() {
        return Ok(());
    }
    #[cfg(unix)]
    {
        use std::os::unix::fs::{MetadataExt, fchown};
        // Any member of the group may set the group, but only root may set the owner.
        _ = fchown(file, None, Some(earlier.gid()));
        _ = fchown(file, Some(earlier.uid()), None);
    }
    // File systems that have no modes may refuse to set even the one that a file has.
    if new.permissions() != earlier.permissions() {
        file.set_permissions(earlier.permissions())?;
    }
    Ok(())
}

/// Unlike `canonicalize`, this also follows a link to a file that does not exist yet.
fn follow_links(path: &Path) -> Result<PathBuf> {
    let mut path = path.to_owned();
    for _ in 0..MAX_LINKS {
        let Ok(target) = path.read_link() else { return Ok(path) };
        path.pop();
        path.push(target);
    }
    bail!("its symbolic links form a loop")
}

/// The files that an input stands for. For a folder, those in it and in its subfolders, such as a
/// pipeline's `vae`. For a file, its fellow shards and the settings that are read from beside it.
fn files_of(input: &Path) -> Vec<PathBuf> {
    if input.is_dir() {
        return listing(input).flat_map(|entry| listing(&entry).chain([entry])).collect();
    }
    let mut files = shard_paths(input).unwrap_or(vec![input.into()]);
    if ModelFiles::is_checkpoint(input) || Cmf::is_named(input) {
        let is_setting = |file: &PathBuf| {
            file.extension().is_some_and(|ending| ending == "json" || ending == "jinja")
        };
        let folder = Checkpoint::folder_of(input);
        files.extend(listing(folder).filter(is_setting));
        files.extend(listing(&folder.join("additional_chat_templates")));
    }
    files
}

/// Nothing, if `folder` is no folder.
fn listing(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}
