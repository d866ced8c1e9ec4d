//! The model families. Each is one file, which reads its settings and describes its layers.

pub mod cmf;
mod deepseek_v2;
mod deepseek_v3;
mod gemma3;
mod gemma4;
mod gemma4_assistant;
mod glm4_moe;
mod glm4_moe_lite;
mod gpt_oss;
mod granite;
mod granite_hybrid;
mod granite_moe;
mod lfm2;
mod lfm2_moe;
mod lfm3;
mod llama;
mod mellum;
mod ministral3;
mod mistral;
mod mixtral;
mod muse_glimmer;
mod nemotron_h;
mod phi3;
mod qwen2;
mod qwen2_moe;
pub mod qwen3;
mod qwen3_5;
mod qwen3_5_moe;
mod qwen3_moe;
mod qwen3_next;
mod qwen3_vl;
pub mod qwen3_vl_moe;
mod smollm3;

use quantmill_graph::Value;

use crate::keys::{Key, Keys};
use crate::names::NameTable;
use crate::trace::Trace;
use crate::{Architecture, DraftKind, Error, Result};

/// Of families that share a GGUF architecture, a file gets the last whose marker it has.
pub const FAMILIES: &[Family] = &[
    llama::FAMILY,
    mistral::FAMILY,
    mixtral::FAMILY,
    qwen2::FAMILY,
    qwen2_moe::FAMILY,
    qwen3::FAMILY,
    qwen3_moe::FAMILY,
    qwen3_vl::FAMILY,
    qwen3_vl_moe::FAMILY,
    qwen3_next::FAMILY,
    qwen3_5::FAMILY,
    qwen3_5_moe::FAMILY,
    mellum::FAMILY,
    granite::FAMILY,
    granite_moe::FAMILY,
    smollm3::FAMILY,
    gemma3::FAMILY,
    gemma4::FAMILY,
    gpt_oss::FAMILY,
    ministral3::FAMILY,
    phi3::FAMILY,
    muse_glimmer::FAMILY,
    glm4_moe::FAMILY,
    glm4_moe_lite::FAMILY,
    deepseek_v3::FAMILY,
    deepseek_v2::FAMILY,
    lfm2::FAMILY,
    lfm2_moe::FAMILY,
    lfm3::FAMILY,
    nemotron_h::FAMILY,
    granite_hybrid::FAMILY,
];

/// Families that run only as the drafter of another model.
const DRAFTERS: &[Family] = &[gemma4_assistant::FAMILY];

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
    /// What that is for a model with experts, if it is another.
    pub with_experts: Option<&'static str>,
    /// A key that is above 0 in its files, if another family has the same architecture.
    pub marker: Option<Key>,
    /// Whether the rows of query and key heads are reordered, so that RoPE pairs neighbours.
    pub interleaved_rope: bool,
    /// How ollama's own files differ in their names, if they do.
    pub ollama: Option<Dialect>,
}

/// Another converter's names for one family.
#[derive(Debug)]
pub struct Dialect {
    /// Its `general.architecture`.
    pub architecture: &'static str,
    /// The modules that it names otherwise, beside llama.cpp's names.
    pub names: NameTable,
}

impl GgufConvention {
    /// Heads keep the checkpoint's order.
    pub const fn named(architecture: &'static str) -> Self {
        Self {
            architecture,
            with_experts: None,
            marker: None,
            interleaved_rope: false,
            ollama: None,
        }
    }

    /// Heads are reordered as Llama's are.
    const fn interleaved(architecture: &'static str) -> Self {
        Self { interleaved_rope: true, ..Self::named(architecture) }
    }

    /// The same with ollama's names.
    const fn in_ollama(self, architecture: &'static str, names: NameTable) -> Self {
        Self { ollama: Some(Dialect { architecture, names }), ..self }
    }

    /// The `general.architecture` of one of its models.
    pub fn name_of(&self, model: &Architecture) -> &'static str {
        self.with_experts.filter(|_| model.experts().is_some()).unwrap_or(self.architecture)
    }

    /// Whether any converter gives the family this `general.architecture`.
    pub fn is_called(&self, name: &str) -> bool {
        self.architecture == name
            || self.with_experts == Some(name)
            || self.ollama.as_ref().is_some_and(|it| it.architecture == name)
    }
}

impl Family {
    pub fn name(&self) -> &'static str {
        self.model_types[0]
    }

    pub fn is_drafter(&self) -> bool {
        DRAFTERS.iter().any(|drafter| drafter.name() == self.name())
    }

    pub fn of_model_type(name: &str) -> Result<&'static Self> {
        let family = all().find(|family| family.model_types.contains(&name));
        family.ok_or_else(|| unknown(name, architectures().map(|names| names.0)))
    }

    pub fn of_gguf(architecture: &str, keys: &mut Keys) -> Result<&'static Self> {
        for family in all().rev().filter(|it| it.gguf.is_called(architecture)) {
            let marker = family.gguf.marker.map_or(Ok(Some(1)), |key| keys.peek::<usize>(key))?;
            if marker > Some(0) {
                return Ok(family);
            }
        }
        Err(unknown(architecture, architectures().map(|names| names.1)))
    }
}

/// The names that ollama's files of this architecture have in place of llama.cpp's.
pub fn ollama_names(architecture: &str) -> NameTable {
    let mut dialects = FAMILIES.iter().filter_map(|family| family.gguf.ollama.as_ref());
    dialects.find(|it| it.architecture == architecture).map_or(&[], |it| it.names)
}

/// The `model_type` that decides a checkpoint's family, given its `own`. Mistral 3 is a vision tower
/// around any decoder.
pub fn decoder_type<'a>(config: &'a serde_json::Value, own: &'a str) -> &'a str {
    if own == "mistral3" {
        config["text_config"]["model_type"].as_str().unwrap_or("mistral")
    } else {
        own
    }
}

/// What config.json and GGUF call each family.
pub fn architectures() -> impl Iterator<Item = (&'static str, &'static str)> {
    FAMILIES.iter().map(|family| (family.name(), family.gguf.architecture))
}

/// Whether config.json or GGUF calls any family by this name.
pub fn is_supported(name: &str) -> bool {
    all().any(|it| it.model_types.contains(&name) || it.gguf.is_called(name))
        || crate::encoder::is_encoder_family(name)
}

/// The kind of drafter that is published for a family's models, if any is.
pub fn published_drafter(family: &Family) -> Option<DraftKind> {
    let is_any = |others: &[Family]| others.iter().any(|other| other.name() == family.name());
    // GGUF does not tell DeepSeek-V2, which has no such block, from V3 and GLM-4.7-Flash.
    let has_mtp = is_any(&[qwen3_5::FAMILY, qwen3_5_moe::FAMILY, qwen3_next::FAMILY])
        || is_any(&[glm4_moe::FAMILY, nemotron_h::FAMILY])
        || family.gguf.architecture == deepseek_v3::FAMILY.gguf.architecture;
    has_mtp.then_some(DraftKind::Mtp).or(is_any(&[gemma4::FAMILY]).then_some(DraftKind::Assistant))
}

fn all() -> impl DoubleEndedIterator<Item = &'static Family> {
    FAMILIES.iter().chain(DRAFTERS)
}

fn unknown(name: &str, known: impl IntoIterator<Item = &'static str>) -> Error {
    let mut known = Vec::from_iter(known);
    known.dedup();
    Error::UnknownArchitecture { name: name.into(), known: known.join(", ") }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::path::Path;

    use super::*;
    use crate::names::HEAD;
    use crate::trace::Shapes;
    use crate::{Architecture, keys};

    /// The counts are those of transformers' text models, with Gemma 4's layer scalars.
    #[test]
    fn published_configurations_have_the_parameters_of_their_models() {
        let Some(corpus) = std::env::var_os("QUANTMILL_CORPUS") else {
            let _ =
                writeln!(std::io::stderr(), "SKIPPED: the configurations need QUANTMILL_CORPUS");
            return;
        };
        for (name, expected) in [
            ("Qwen3.5-27B", 26_895_998_464),
            ("Qwen3.5-35B-A3B", 34_660_610_688),
            ("Qwen3.6-27B", 26_895_998_464),
            ("Qwen3.6-35B-A3B.reconstructed", 34_660_610_688),
            ("gemma-4-26B-A4B", 25_233_141_790),
            ("gemma-4-31B-it", 30_697_345_340),
            ("gemma-4-E4B-it.reconstructed", 7_463_013_418),
            ("GLM-4.7-Flash", 29_943_393_920),
            ("Nemotron-3-Nano-30B-A3B", 31_577_940_288),
            ("gpt-oss-20b", 20_914_757_184),
        ] {
            let path = Path::new(&corpus).join(format!("configs/{name}.json"));
            let config: serde_json::Value = quantmill_files::read_json(&path).unwrap();
            let family = Family::of_model_type(config["model_type"].as_str().unwrap()).unwrap();
            let keys = Keys::of_checkpoint(&config, family.defaults);
            let traced =
                Architecture::trace(family, family.build, keys, &Shapes::new()).expect(name);
            let tied = traced.settings.get(keys::TIED) == Some(true);
            let stored = traced.declarations.iter().filter(|it| !tied || it.name != HEAD);
            assert_eq!(stored.map(|it| it.shape.weights()).sum::<usize>(), expected, "{name}");
        }
    }
}
