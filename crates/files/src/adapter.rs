//! The files of a LoRA adapter, as PEFT saves them or as llama.cpp converts them.

use std::path::Path;

use serde_json::Value;

use crate::checkpoint::{Checkpoint, safetensors_entries};
use crate::{Entry, Gguf, Metadata, ModelFiles, Problem, Result, read_json};

pub const PEFT_CONFIG: &str = "adapter_config.json";

/// An open adapter.
#[derive(Debug)]
pub struct AdapterFiles {
    /// Its configuration.
    pub settings: AdapterSettings,
    /// Its tensors.
    pub entries: Vec<Entry>,
}

/// The settings of either kind of adapter.
#[derive(Debug)]
pub enum AdapterSettings {
    /// adapter_config.json.
    Peft(Value),
    /// The file's metadata.
    Gguf(Metadata),
}

impl AdapterFiles {
    /// Opens a PEFT folder, the safetensors file within one, or a GGUF file.
    pub fn open(path: &Path) -> Result<Self> {
        if ModelFiles::is_checkpoint(path) { Self::open_peft(path) } else { Self::open_gguf(path) }
    }

    fn open_peft(path: &Path) -> Result<Self> {
        let config = Checkpoint::folder_of(path).join(PEFT_CONFIG);
        if !config.exists() {
            return Err(Problem::NotAnAdapter.at(path));
        }
        let settings = AdapterSettings::Peft(read_json(&config)?);
        Ok(Self { settings, entries: safetensors_entries(path, "adapter_model")? })
    }

    fn open_gguf(path: &Path) -> Result<Self> {
        let gguf = Gguf::open(path)?;
        if !gguf.is_adapter() {
            return Err(Problem::NotAnAdapter.at(path));
        }
        let settings = AdapterSettings::Gguf(gguf.metadata().clone());
        Ok(Self { settings, entries: gguf.entries().into() })
    }
}
