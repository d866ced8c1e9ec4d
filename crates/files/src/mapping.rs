//! Read-only views of mapped files.

#![allow(unsafe_code, reason = "mapping a file cannot be done without")]

use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use memmap2::Mmap;

use crate::{Problem, Result};

/// A range of bytes within a memory-mapped file. It keeps the mapping alive.
#[derive(Clone, Debug)]
pub struct MappedBytes {
    map: Arc<Mmap>,
    range: Range<usize>,
}

impl MappedBytes {
    /// Maps a whole file.
    pub fn open(path: &Path) -> Result<Self> {
        let map = map(path).map_err(|error| Problem::Io(error).at(path))?;
        check_genuine(&map).map_err(|problem| problem.at(path))?;
        Ok(Self { range: 0..map.len(), map: Arc::new(map) })
    }

    pub fn bytes(&self) -> &[u8] {
        &self.map[self.range.clone()]
    }

    /// The `len` bytes from `start` on. `what` describes them, for the error.
    pub fn part(
        &self,
        start: usize,
        len: usize,
        what: impl FnOnce() -> String,
    ) -> std::result::Result<Self, Problem> {
        let (needed, found) = (start.saturating_add(len), self.range.len());
        if needed > found {
            return Err(Problem::Incomplete { what: what(), found, needed });
        }
        let first = self.range.start + start;
        Ok(Self { map: Arc::clone(&self.map), range: first..first + len })
    }

    /// Takes its pages out of the process's resident memory. They come back if they are read.
    pub fn release(&self) {
        #[cfg(unix)]
        {
            let (advice, Range { start, end }) = (memmap2::UncheckedAdvice::DontNeed, &self.range);
            // SAFETY: the mapping is backed by a file and never written, so a dropped page reads
            // the same afterwards. A refusal only leaves the pages where they are.
            let _ = unsafe { self.map.unchecked_advise_range(advice, *start, end - start) };
        }
    }
}

/// Refuses what a failed download leaves in place of a file: a Git LFS pointer, or a web page.
pub fn check_genuine(file: &[u8]) -> std::result::Result<(), Problem> {
    let start = file[..file.len().min(256)].to_ascii_lowercase();
    let start = start.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&start).trim_ascii_start();
    if start.starts_with(b"version https://git-lfs") {
        return Err(Problem::LfsPointer);
    }
    let is_page = ["<!doctype html", "<html", "<?xml"].map(|tag| start.starts_with(tag.as_bytes()));
    if is_page.contains(&true) { Err(Problem::WebPage) } else { Ok(()) }
}

fn map(path: &Path) -> io::Result<Mmap> {
    // Opening a pipe would wait for its writer, and a folder cannot be mapped.
    if !std::fs::metadata(path)?.is_file() {
        return Err(io::Error::other("this is not a regular file"));
    }
    let file = File::open(path)?;
    // SAFETY: nothing here writes to the file. Like every program that maps its input, this one
    // relies on others not changing the file while it is open.
    unsafe { Mmap::map(&file) }
}
