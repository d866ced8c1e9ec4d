//! The cache that `huggingface_hub` keeps, so that each can use what the other downloaded.
//!
//! `blobs/` holds files by their hash, `snapshots/COMMIT/` links to them by name, and `refs/main`
//! names that branch's latest commit. The latest snapshot may have only a tokenizer, so we add a
//! list of the commits that each branch has had.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::client::Blob;
use super::id::is_name;
use super::partial;
use crate::naming::files_under;
use crate::{Observer, Progress};

/// Laid out like `refs`, with one commit a line and the latest first.
const HISTORY: &str = ".quantmill/history-v1";

pub struct Repository {
    folder: PathBuf,
    locks: PathBuf,
}

impl Repository {
    pub fn new(cache: &Path, name: &str) -> Self {
        let name = format!("models--{}", name.replace('/', "--"));
        Self { folder: cache.join(&name), locks: cache.join(".locks").join(name) }
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    /// The files of a commit that are in the cache.
    pub fn files(&self, commit: &str) -> Vec<String> {
        files_under(&self.snapshot(commit))
    }

    /// The branches and tags that are in the cache.
    pub fn revisions(&self) -> Vec<String> {
        files_under(&self.folder.join("refs"))
    }

    /// The commits that `revision` has named, the latest first.
    pub fn commits_of(&self, revision: &str) -> Vec<String> {
        if is_name(revision) && self.snapshot(revision).is_dir() {
            return vec![revision.into()];
        }
        let read = |folder| fs::read_to_string(self.folder.join(folder).join(revision));
        let listed = ["refs", HISTORY].map(|folder| read(folder).unwrap_or_default()).join("\n");
        without_repeats(listed.split_whitespace().filter(|commit| is_name(commit)))
    }

    pub fn set_commit(&self, revision: &str, commit: &str) -> Result<()> {
        if revision == commit {
            return Ok(());
        }
        let earlier = self.commits_of(revision);
        let history = without_repeats([commit].into_iter().chain(earlier.iter().map(|it| &**it)));
        replace(&self.folder.join(HISTORY).join(revision), &history.join("\n"))?;
        replace(&self.folder.join("refs").join(revision), commit)
    }

    /// Puts `blob` into a snapshot as `file`. If it is not cached, `download` is called to complete
    /// a partial copy.
    pub fn store(
        &self,
        commit: &str,
        file: &str,
        blob: &Blob,
        observer: &Observer,
        download: impl Fn(&mut File) -> Result<()>,
    ) -> Result<()> {
        let _held = self.lock(blob, file, observer);
        let (whole, link) =
            (self.folder.join("blobs").join(&blob.hash), self.snapshot(commit).join(file));
        if link.exists() {
            return Ok(());
        }
        if !whole.exists() {
            with_folder(&whole, |_| Ok(()))?;
            partial::complete(&whole, blob, file, download)?;
        }
        with_folder(&link, |link| link_to(&whole, link, file.matches('/').count()))
    }

    /// The lock only saves a second download, so a file system without locks is no obstacle.
    fn lock(&self, blob: &Blob, file: &str, observer: &Observer) -> Option<File> {
        let path = self.locks.join(format!("{}.lock", blob.hash));
        let lock = with_folder(&path, |path| File::create(path)).ok()?;
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            _ = observer
                .tell(Progress::Waiting(&format!("waiting for another download of {file}")));
            lock.lock().ok()?;
        }
        Some(lock)
    }
}

fn without_repeats<'a>(commits: impl Iterator<Item = &'a str>) -> Vec<String> {
    let mut seen = std::collections::HashSet::new();
    commits.filter(|&commit| seen.insert(commit)).map(String::from).collect()
}

/// Replaces a file atomically, so that another process never reads half of it.
fn replace(path: &Path, text: &str) -> Result<()> {
    if fs::read_to_string(path).is_ok_and(|known| known == text) {
        return Ok(());
    }
    let temporary = path.with_added_extension(format!("{:08x}.tmp", fastrand::u32(..)));
    let written = with_folder(path, |path| {
        fs::write(&temporary, text).and_then(|()| fs::rename(&temporary, path))
    });
    written.inspect_err(|_| drop(fs::remove_file(&temporary)))
}

/// Creates something at `path`, and first the folder for it.
fn with_folder<T>(path: &Path, create: impl FnOnce(&Path) -> io::Result<T>) -> Result<T> {
    let created = path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| create(path));
    created.with_context(|| format!("cannot write {}", path.display()))
}

#[cfg(unix)]
fn link_to(blob: &Path, link: &Path, depth: usize) -> io::Result<()> {
    // A link dangles if its blob was deleted.
    if link.is_symlink() && !link.exists() {
        fs::remove_file(link)?;
    }
    let blobs = PathBuf::from("../".repeat(depth + 2) + "blobs");
    let linked = std::os::unix::fs::symlink(blobs.join(blob.file_name().unwrap_or_default()), link);
    // Some file systems have no links.
    linked.or_else(|_| if link.exists() { Ok(()) } else { fs::rename(blob, link) })
}

/// Links need a privilege on Windows, so the file itself moves.
#[cfg(not(unix))]
fn link_to(blob: &Path, link: &Path, _depth: usize) -> io::Result<()> {
    fs::rename(blob, link)
}
