//! GGUF versions 2 and 3, whole or split.

mod cursor;
mod header;
mod metadata;
mod write;

use std::path::Path;

pub use metadata::{FromValue, Metadata, Value};
pub use write::write_gguf;

use crate::entry::check_unique;
use crate::mapping::MappedBytes;
use crate::{Entry, Problem, Result, shards};

/// An open GGUF model, or a vocabulary with no tensors.
#[derive(Debug)]
pub struct Gguf {
    metadata: Metadata,
    entries: Vec<Entry>,
}

impl Gguf {
    /// Opens a file, and all other shards if it is one of several.
    pub fn open(path: &Path) -> Result<Self> {
        let named = Self::open_one(path)?;
        let gguf = match named.metadata.get("split.count")? {
            Some(count @ 2..) => Self::open_shards(path, count)?,
            _ => named,
        };
        check_unique(&gguf.entries).map(|()| gguf)
    }

    /// Its keys and values.
    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    /// The tensors of all shards.
    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    pub(crate) fn is_adapter(&self) -> bool {
        matches!(self.metadata.get("general.type"), Ok(Some("adapter")))
    }

    fn open_one(path: &Path) -> Result<Self> {
        let parsed = header::parse(&MappedBytes::open(path)?);
        let (metadata, entries) = parsed.map_err(|problem| problem.at(path))?;
        Ok(Self { metadata, entries })
    }

    /// The first shard has the metadata.
    fn open_shards(path: &Path, count: usize) -> Result<Self> {
        let paths = shards::all(path, count)?;
        let mut whole = Self { metadata: Metadata::default(), entries: vec![] };
        for (index, path) in paths.iter().enumerate() {
            let shard = Self::open_one(path)?;
            if shard.metadata.get("split.no")? != Some(index) {
                return Err(Problem::Damaged(format!("it is not shard {}", index + 1)).at(path));
            }
            if index == 0 {
                whole.metadata = shard.metadata;
            }
            whole.entries.extend(shard.entries);
        }
        let found = whole.entries.len();
        match whole.metadata.get::<usize>("split.tensors.count")? {
            Some(listed) if listed != found => {
                let problem = format!("its shards hold {found} tensors instead of {listed}");
                Err(Problem::Damaged(problem).at(path))
            }
            _ => Ok(whole),
        }
    }
}
