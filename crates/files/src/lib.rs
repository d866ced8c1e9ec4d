//! Model files. Internal to quantmill: use the `quantmill` crate.
//!
//! Readers map a file and check every count, length and offset before they trust it. They know
//! containers, not models: what a tensor's name means is up to its model's family.

mod adapter;
mod checkpoint;
mod cmf;
mod entry;
mod error;
mod gguf;
mod latents;
mod limits;
mod mapping;
mod mxfp4;
mod rearrange;
mod safetensors;
mod scaled;
mod select;
mod shards;
mod stored;
mod text;

use std::path::Path;

pub use adapter::{AdapterFiles, AdapterSettings};
pub use checkpoint::{Checkpoint, indexed_shards, safetensors_entries};
pub use cmf::{Cmf, write_cmf};
pub use entry::{Dtype, Entry, TensorToWrite};
pub use error::{Error, Problem, Result};
pub use gguf::{FromValue, Gguf, Metadata, Value, write_gguf};
pub use latents::{Latents, Space};
pub use mapping::check_genuine;
pub use safetensors::Safetensors;
pub use scaled::{check_quantisation, pair_with_scales};
pub use select::select;
pub use shards::siblings as shard_paths;
pub use stored::StoredTensor;
pub use text::{decode_text, read_json, read_text};

/// The files of one model.
#[derive(Debug)]
pub enum ModelFiles {
    /// A GGUF file and its shards.
    Gguf(Gguf),
    /// A folder in the layout of transformers.
    Checkpoint(Checkpoint),
    /// A CMF file and its shards.
    Cmf(Cmf),
}

impl ModelFiles {
    /// Opens a checkpoint folder, a safetensors file within one, a CMF file or a GGUF file. Any
    /// shard stands for all of them.
    pub fn open(path: &Path) -> Result<Self> {
        if Self::is_checkpoint(path) {
            Checkpoint::open(path).map(Self::Checkpoint)
        } else if Cmf::is_named(path) {
            Cmf::open(path).map(Self::Cmf)
        } else {
            let gguf = Gguf::open(path)?;
            if gguf.is_adapter() { Err(Problem::NotTheBase.at(path)) } else { Ok(Self::Gguf(gguf)) }
        }
    }

    /// Whether [`ModelFiles::open`] takes `path` for a checkpoint.
    pub fn is_checkpoint(path: &Path) -> bool {
        path.is_dir() || path.extension().is_some_and(|ending| ending == "safetensors")
    }

    /// The tensors as the files list them.
    pub fn entries(&self) -> &[Entry] {
        match self {
            Self::Gguf(gguf) => gguf.entries(),
            Self::Checkpoint(checkpoint) => checkpoint.entries(),
            Self::Cmf(cmf) => cmf.entries(),
        }
    }

    /// The ids of its skills.
    pub fn skills(&self) -> Vec<&str> {
        if let Self::Cmf(cmf) = self { cmf.skills() } else { vec![] }
    }

    /// A warning for the user about these files, if there is one.
    pub fn warning(&self) -> Option<&'static str> {
        matches!(self, Self::Cmf(cmf) if cmf.has_masks())
            .then_some("the file has masks, which are not applied")
    }

    /// The tensors of its base model, with a skill's replacements applied.
    pub fn entries_with(&self, skill: Option<&str>) -> Result<Vec<Entry>> {
        let known = self.skills();
        if let Some(id) = skill.filter(|id| !known.contains(id)) {
            let known = if known.is_empty() { "none".into() } else { known.join(", ") };
            return Err(Error::UnknownSkill { id: id.into(), known });
        }
        match self {
            Self::Cmf(cmf) => cmf.entries_of(skill),
            _ => Ok(self.entries().into()),
        }
    }
}
