//! The cache that `huggingface_hub` keeps, so that each can use what the other downloaded.
//!
//! `blobs/` holds files by their hash, `snapshots/COMMIT/` links to them by name, and `refs/main`
//! names the latest commit.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use ring::digest::{self, SHA256};

use super::client::Blob;
use crate::output::note;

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

    /// The latest commit that was downloaded, and the files of it that are here.
    pub fn latest(&self) -> Option<(String, Vec<String>)> {
        let commit = fs::read_to_string(self.folder.join("refs/main")).ok()?.trim().to_owned();
        let files = files_under(&self.snapshot(&commit));
        Some((commit, files))
    }

    pub fn set_latest(&self, commit: &str) -> Result<()> {
        let path = self.folder.join("refs/main");
        if fs::read_to_string(&path).is_ok_and(|known| known == commit) {
            return Ok(());
        }
        with_folder(&path, |path| fs::write(path, commit))
    }

    /// Puts `blob` into a snapshot as `file`. If it is not here, `download` appends what a partial
    /// copy lacks.
    pub fn store(
        &self,
        commit: &str,
        file: &str,
        blob: &Blob,
        download: impl FnOnce(&mut File) -> Result<()>,
    ) -> Result<()> {
        let lock = self.locks.join(format!("{}.lock", blob.hash));
        let _held = with_folder(&lock, |path| {
            let lock = File::create(path)?;
            if lock.try_lock().is_err() {
                note(format_args!("waiting for another download of {file}"));
                lock.lock()?;
            }
            Ok(lock)
        })?;
        let (whole, link) =
            (self.folder.join("blobs").join(&blob.hash), self.snapshot(commit).join(file));
        if link.exists() {
            return Ok(());
        }
        if !whole.exists() {
            let partial = whole.with_added_extension("incomplete");
            download(&mut with_folder(&partial, |path| {
                File::options().create(true).append(true).open(path)
            })?)?;
            if !is_intact(&partial, blob)? {
                fs::remove_file(&partial)?;
                bail!("{file} arrived damaged and was discarded; run the command again");
            }
            with_folder(&whole, |whole| fs::rename(&partial, whole))?;
        }
        with_folder(&link, |link| link_to(&whole, link, file.matches('/').count()))
    }
}

/// Creates something at `path`, and first the folder for it.
fn with_folder<T>(path: &Path, create: impl FnOnce(&Path) -> io::Result<T>) -> Result<T> {
    let created = path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| create(path));
    created.with_context(|| format!("cannot write {}", path.display()))
}

#[cfg(unix)]
fn link_to(blob: &Path, link: &Path, depth: usize) -> io::Result<()> {
    if link.is_symlink() {
        fs::remove_file(link)?;
    }
    let blobs = PathBuf::from("../".repeat(depth + 2) + "blobs");
    let linked = std::os::unix::fs::symlink(blobs.join(blob.file_name().unwrap_or_default()), link);
    // Some file systems have no links.
    linked.or_else(|_| fs::rename(blob, link))
}

/// Links need a privilege on Windows, so the file itself moves.
#[cfg(not(unix))]
fn link_to(blob: &Path, link: &Path, _depth: usize) -> io::Result<()> {
    fs::rename(blob, link)
}

/// Large files are named by their SHA-256. Of the others only the length is checked.
fn is_intact(path: &Path, blob: &Blob) -> io::Result<bool> {
    let mut file = File::open(path)?;
    let whole = file.metadata()?.len() == blob.bytes;
    if !whole || blob.hash.len() != 2 * SHA256.output_len() {
        return Ok(whole);
    }
    let (mut hash, mut buffer) = (digest::Context::new(&SHA256), vec![0; 1 << 20]);
    while let count @ 1.. = io::Read::read(&mut file, &mut buffer)? {
        hash.update(&buffer[..count]);
    }
    Ok(hex(hash.finish().as_ref()) == blob.hash)
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn files_under(folder: &Path) -> Vec<String> {
    let mut files = vec![];
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let (name, path) = (entry.file_name().to_string_lossy().into_owned(), entry.path());
        files.extend(files_under(&path).iter().map(|inner| format!("{name}/{inner}")));
        files.extend(path.is_file().then_some(name));
    }
    files
}
