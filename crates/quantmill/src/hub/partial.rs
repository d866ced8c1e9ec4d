//! Partial downloads.
//!
//! Each process writes a file of its own, `HASH.UNIQUE.incomplete`, because some network file
//! systems grant a lock to everyone who asks. To resume, it takes over a file that was abandoned.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use ring::digest::{self, SHA1_FOR_LEGACY_USE_ONLY as SHA1, SHA256};

use super::client::Blob;

/// A file that does not grow for this long counts as abandoned.
const QUIET_TIME: Duration = Duration::from_secs(2);

/// Downloads and verifies the file `whole`. `download` is given a partial copy to complete.
pub fn complete(
    whole: &Path,
    blob: &Blob,
    name: &str,
    download: impl Fn(&mut File) -> Result<()>,
) -> Result<()> {
    let own = whole.with_added_extension(format!("{:08x}.incomplete", fastrand::u32(..)));
    let cannot_write = || format!("cannot write {}", own.display());
    // Of several processes, only one succeeds in renaming it.
    let resumes = abandoned(whole, blob).is_some_and(|other| fs::rename(other, &own).is_ok());
    // If the part that was taken over is at fault, a second download from the start succeeds.
    for _ in 0..=u8::from(resumes) {
        let file = File::options().create(true).truncate(false).write(true).open(&own);
        let mut file = file.with_context(cannot_write)?;
        download(&mut file)?;
        file.sync_all().with_context(cannot_write)?;
        drop(file);
        if is_intact(&own, blob)? {
            return fs::rename(&own, whole).with_context(cannot_write);
        }
        fs::remove_file(&own)?;
    }
    bail!("{name} arrived damaged and was discarded; run the command again")
}

/// The longest partial copy of a blob, unless it is still being written.
fn abandoned(whole: &Path, blob: &Blob) -> Option<PathBuf> {
    let start = format!("{}.", blob.hash);
    let is_partial = |name: &str| name.starts_with(&start) && name.ends_with(".incomplete");
    let (path, before) = (whole.parent()?.read_dir().ok()?.flatten())
        .filter(|entry| entry.file_name().to_str().is_some_and(is_partial))
        .filter_map(|entry| Some((entry.path(), entry.path().metadata().ok()?)))
        .max_by_key(|(_, metadata)| metadata.len())?;
    let age = before.modified().ok()?.elapsed().unwrap_or_default();
    std::thread::sleep(QUIET_TIME.saturating_sub(age));
    (path.metadata().ok()?.len() == before.len()).then_some(path)
}

/// Checks a file against its hash: SHA-256 for a large file, and git's SHA-1 for a small one. If a
/// mirror gives another kind of hash, only the length can be checked.
fn is_intact(path: &Path, blob: &Blob) -> io::Result<bool> {
    let mut file = File::open(path)?;
    if file.metadata()?.len() != blob.bytes {
        return Ok(false);
    }
    let (algorithm, prefix) = match blob.hash.len() {
        64 => (&SHA256, String::new()),
        40 => (&SHA1, format!("blob {}\0", blob.bytes)),
        _ => return Ok(true),
    };
    let (mut hash, mut buffer) = (digest::Context::new(algorithm), vec![0; 1 << 20]);
    hash.update(prefix.as_bytes());
    while let count @ 1.. = file.read(&mut buffer)? {
        hash.update(&buffer[..count]);
    }
    Ok(hex(hash.finish().as_ref()).eq_ignore_ascii_case(&blob.hash))
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
