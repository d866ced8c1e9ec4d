//! Output files, which are written atomically and never replace an input.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use crate::WrongUsage;
use crate::signals::TempFileGuard;

/// The most symbolic links to follow, as on Linux.
const MAX_LINKS: usize = 40;

/// Where a command's result goes. It cannot be made without naming the command's inputs.
pub struct Destination {
    /// As the user gave it.
    pub path: PathBuf,
    /// The file that `path` leads to, through any symbolic links.
    target: PathBuf,
}

impl Destination {
    /// Refuses a `path` that is one of `inputs`, by whatever name or link.
    pub fn new<'a>(path: &Path, inputs: impl IntoIterator<Item = &'a PathBuf>) -> Result<Self> {
        let shown = path.display();
        if let Ok(existing) = fs::metadata(path) {
            // The final rename would replace a device such as /dev/null with a file.
            ensure!(existing.is_file(), "cannot write {shown}: it is not a regular file");
            let is_output = |file: &&PathBuf| {
                file.is_file() && same_file::is_same_file(file, path).unwrap_or(false)
            };
            if let Some(input) = inputs.into_iter().find(is_output) {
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

    /// [`Self::write`] for what is in memory.
    pub fn write_all(&self, bytes: &[u8]) -> Result<()> {
        self.write(|file| Ok(file.write_all(bytes)?))
    }

    /// Writes to a temporary file, and renames it once `fill` has succeeded. After an error or a
    /// signal, any earlier file is unchanged and the temporary one is gone.
    pub fn write(&self, fill: impl FnOnce(&mut BufWriter<File>) -> Result<()>) -> Result<()> {
        let temporary = self.target.with_added_extension(format!("{}.partial", std::process::id()));
        let write = || {
            let _removed = TempFileGuard::new(temporary.clone())?;
            let mut file = BufWriter::new(File::create(&temporary)?);
            if let Ok(earlier) = fs::metadata(&self.target) {
                inherit(file.get_ref(), &earlier)?;
            }
            fill(&mut file)?;
            file.into_inner().map_err(|error| error.into_error())?.sync_all()?;
            anyhow::Ok(fs::rename(&temporary, &self.target)?)
        };
        write().with_context(|| format!("cannot write {}", self.path.display()))
    }
}

/// The ending of `path` in lower case, which must be one of `known`.
pub fn ending(path: &Path, known: &[&'static str]) -> Result<&'static str> {
    let given = path.extension().unwrap_or_default();
    let found = known.iter().find(|ending| given.eq_ignore_ascii_case(ending));
    let (others, last) = known.split_at(known.len() - 1);
    let problem =
        || format!("{} must end in .{} or .{}", path.display(), others.join(", ."), last[0]);
    Ok(found.ok_or_else(|| WrongUsage(problem()))?)
}

/// Adds to a file's name before its ending: `fox.png` becomes `fox-2.png`.
pub fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.file_stem().unwrap_or_default().to_owned();
    name.push(format!("{suffix}."));
    name.push(path.extension().unwrap_or_default());
    path.with_file_name(name)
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
    // A file system without modes may refuse even to set the mode that a file already has.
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
