//! The model families. Each is one file, which reads its settings and describes its layers.

pub mod cmf;
mod granite;
mod granite_moe;
mod llama;
mod mellum;
mod mistral;
mod mixtral;
mod qwen2;
mod qwen2_moe;
mod qwen3;
mod qwen3_moe;
mod smollm3;

use quantmill_graph::Value;

use crate::keys::{Key, Keys};
use crate::names::NameTable;
use crate::trace::Trace;
use crate::{Error, Result};

/// Of families that share a GGUF architecture, a file gets the last whose marker it has.
pub const FAMILIES: &[Family] = &[
    llama::FAMILY,
    mistral::FAMILY,
    mixtral::FAMILY,
    qwen2::FAMILY,
    qwen2_moe::FAMILY,
    qwen3::FAMILY,
    qwen3_moe::FAMILY,
    mellum::FAMILY,
    granite::FAMILY,
    granite_moe::FAMILY,
    smollm3::FAMILY,
];

/// Reads a model's settings, adds its ops, and returns its logits.
pub type Build = fn(&mut Keys, &mut Trace) -> Result<Value>;

/// One architecture, and how each kind of file stores it.
#[derive(Debug)]
pub struct Family {
    /// Its `model_type` in config.json, then any that mean the same.
    pub model_types: &'static [&'static str],
    /// A JSON object: what its class in transformers assumes where config.json is silent.
    pub defaults: &'static str,
    /// What checkpoints call its modules.
    pub names: &'static [NameTable],
    /// Checkpoints may have tensors whose names start with these. They play no part in the logits.
    pub unused: &'static [&'static str],
    pub gguf: GgufConvention,
    pub build: Build,
}

/// The habits of llama.cpp's converter for one family.
#[derive(Debug)]
pub struct GgufConvention {
    /// Its `general.architecture`.
    pub architecture: &'static str,
    /// A key that is above 0 in its files, if another family has the same architecture.
    pub marker: Option<Key>,
    /// Whether the rows of query and key heads are reordered, so that RoPE pairs neighbours.
    pub interleaved_rope: bool,
}

impl GgufConvention {
    /// Heads keep the checkpoint's order.
    const fn named(architecture: &'static str) -> Self {
        Self { architecture, marker: None, interleaved_rope: false }
    }

    /// Heads are reordered as Llama's are.
    const fn interleaved(architecture: &'static str) -> Self {
        Self { interleaved_rope: true, ..Self::named(architecture) }
    }
}

impl Family {
    pub fn name(&self) -> &'static str {
        self.model_types[0]
    }

    pub fn of_model_type(name: &str) -> Result<&'static Self> {
        let family = FAMILIES.iter().find(|family| family.model_types.contains(&name));
        family.ok_or_else(|| unknown(name, architectures().map(|names| names.0)))
    }

    pub fn of_gguf(architecture: &str, keys: &mut Keys) -> Result<&'static Self> {
        for family in FAMILIES.iter().rev().filter(|it| it.gguf.architecture == architecture) {
            let marker = family.gguf.marker.map_or(Ok(Some(1)), |key| keys.peek::<usize>(key))?;
            if marker > Some(0) {
                return Ok(family);
            }
        }
        Err(unknown(architecture, architectures().map(|names| names.1)))
    }
}

/// What config.json and GGUF call each family.
pub fn architectures() -> impl Iterator<Item = (&'static str, &'static str)> {
    FAMILIES.iter().map(|family| (family.name(), family.gguf.architecture))
}

/// Whether config.json or GGUF calls any family by this name.
pub fn is_supported(name: &str) -> bool {
    FAMILIES.iter().any(|it| it.model_types.contains(&name) || it.gguf.architecture == name)
}

fn unknown(name: &str, known: impl IntoIterator<Item = &'static str>) -> Error {
    let mut known = Vec::from_iter(known);
    known.dedup();
    Error::UnknownArchitecture { name: name.into(), known: known.join(", ") }
}
