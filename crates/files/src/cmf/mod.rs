//! CMF version 2, whole or in shards. The container and its skills are read and written only with
//! the feature `cmf`.

#[cfg(feature = "cmf")]
mod container;
#[cfg(feature = "cmf")]
mod encodings;
#[cfg(feature = "cmf")]
mod write;

use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::Entry;
use crate::mapping::MappedBytes;
#[cfg(feature = "cmf")]
pub use write::write_cmf;

/// An open CMF file.
#[derive(Debug)]
#[cfg_attr(not(feature = "cmf"), allow(dead_code, reason = "none can be opened"))]
pub struct Cmf {
    path: PathBuf,
    header: Value,
    entries: Vec<Entry>,
    tokenizer: Option<MappedBytes>,
    has_masks: bool,
    /// For each hash in the file: a description, the bytes that it covers, and its recorded value.
    hashes: Vec<(String, MappedBytes, u64)>,
}

impl Cmf {
    /// Whether `path` is named like one.
    pub fn is_named(path: &Path) -> bool {
        path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("cmf"))
    }

    /// Its first shard.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Its header, in which `arch` describes the model.
    pub fn header(&self) -> &Value {
        &self.header
    }

    /// The tensors of all shards, those of skills included.
    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    /// Its tokenizer.json, if it has one.
    pub fn tokenizer(&self) -> Option<&[u8]> {
        self.tokenizer.as_ref().map(MappedBytes::bytes)
    }

    /// Whether it has task masks, which are never applied.
    pub fn has_masks(&self) -> bool {
        self.has_masks
    }

    /// The ids of its skills.
    pub fn skills(&self) -> Vec<&str> {
        let records = self.header["skills"].as_array().into_iter().flatten();
        records.filter_map(|record| record["id"].as_str()).collect()
    }
}

#[cfg(not(feature = "cmf"))]
#[allow(missing_docs, reason = "they stand in for the real ones")]
mod left_out {
    use super::{Cmf, Entry, Path, Value};
    use crate::{Problem, Result, TensorToWrite};

    impl Cmf {
        pub fn open(path: &Path) -> Result<Self> {
            Err(Problem::CmfLeftOut.at(path))
        }

        pub fn verify(&self) -> Result<()> {
            Err(Problem::CmfLeftOut.at(&self.path))
        }

        pub(crate) fn entries_of(&self, _skill: Option<&str>) -> Result<Vec<Entry>> {
            Err(Problem::CmfLeftOut.at(&self.path))
        }
    }

    pub fn write_cmf<E: From<std::io::Error>>(
        _out: &mut (impl std::io::Write + std::io::Seek),
        _header: Value,
        _tokenizer: &[u8],
        _plan: &[TensorToWrite],
        _content: impl FnMut(usize) -> std::result::Result<Vec<u8>, E>,
    ) -> std::result::Result<(), E> {
        Err(std::io::Error::other(Problem::CmfLeftOut).into())
    }
}
#[cfg(not(feature = "cmf"))]
pub use left_out::write_cmf;
