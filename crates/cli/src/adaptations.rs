//! `--skill` and `--lora`, which adapt a model without loading a second copy of it.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use quantmill::{Adapter, ModelOptions};

use crate::WrongUsage;

#[derive(clap::Args)]
pub struct AdaptationFlags {
    /// A skill of a CMF file; serve takes several
    #[arg(long, value_name = "ID")]
    skill: Vec<String>,
    /// A LoRA adapter: a PEFT folder, a GGUF file or a hub id; serve and bench take several
    #[arg(long, value_name = "[NAME=]PATH[:SCALE]", value_parser = Lora::parse)]
    lora: Vec<Lora>,
}

impl AdaptationFlags {
    /// Loads every skill and adapter beside the base model, for requests to choose from.
    pub fn add_all(&self, options: &mut ModelOptions) {
        options.skills.clone_from(&self.skill);
        options.adapters = self.lora.iter().map(Lora::for_language).collect();
    }

    /// For a command that takes one skill, which replaces the base model's tensors.
    pub fn add_with_one_skill(&self, options: &mut ModelOptions) -> Result<()> {
        ensure!(self.skill.len() <= 1, WrongUsage("this command takes one --skill".into()));
        self.add_all(options);
        options.base_skill = options.skills.pop();
        Ok(())
    }

    /// Rejects more than one adapter, for a command that runs one sequence.
    pub fn check_single(&self) -> Result<()> {
        ensure!(self.lora.len() <= 1, WrongUsage("this command takes one --lora".into()));
        Ok(())
    }

    /// The name of a sequence's adapter. Sequences get the adapters round-robin.
    pub fn of_sequence(&self, sequence: usize) -> Option<&str> {
        self.lora.iter().cycle().nth(sequence).map(|lora| lora.name.as_str())
    }

    /// The LoRAs for a diffusion model, which all apply at once.
    pub fn for_diffusion(&self) -> Result<Vec<(PathBuf, f32)>> {
        ensure!(self.skill.is_empty(), WrongUsage("a diffusion model takes no --skill".into()));
        Ok(self.lora.iter().map(Lora::for_diffusion).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.skill.is_empty() && self.lora.is_empty()
    }
}

/// Whether `name` may be that of a skill or an adapter.
pub fn is_id(name: &str) -> bool {
    (1..=64).contains(&name.len())
        && name.chars().all(|it| it.is_ascii_alphanumeric() || "_-".contains(it))
}

#[derive(Clone, Debug, PartialEq)]
pub struct Lora {
    name: String,
    /// A path or a hub id.
    source: String,
    scale: f32,
}

impl Lora {
    fn for_language(&self) -> Adapter {
        let mut adapter = Adapter::new(&self.name, &self.source);
        adapter.scale = self.scale;
        adapter
    }

    pub fn for_diffusion(&self) -> (PathBuf, f32) {
        (self.source.clone().into(), self.scale)
    }

    /// Parses `[NAME=]PATH[:SCALE]`. A path that exists is never split, even if it contains `=` or
    /// `:`. The default name is the path's last component.
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        let is_whole = |text: &str| Path::new(text).exists();
        let scaled = text.rsplit_once(':').filter(|_| !is_whole(text));
        let scaled = scaled.and_then(|(rest, scale)| Some((rest, scale.parse::<f32>().ok()?)));
        let (rest, scale) = scaled.unwrap_or((text, 1.0));
        let named = rest.split_once('=').filter(|(name, _)| is_id(name) && !is_whole(rest));
        let (name, source) = named.unwrap_or_else(|| {
            let last = Path::new(rest).file_name().and_then(|last| last.to_str()).unwrap_or(rest);
            (last.trim_end_matches(".gguf").trim_end_matches(".safetensors"), rest)
        });
        if source.is_empty() || !scale.is_finite() {
            return Err("an adapter is PATH, with NAME= before it and :SCALE after it if wanted");
        }
        Ok(Self { name: name.into(), source: source.into(), scale })
    }
}

#[cfg(test)]
mod tests {
    use super::Lora;

    #[test]
    fn an_adapter_has_a_name_and_a_scale_whether_or_not_they_are_given() {
        for (text, name, source, scale) in [
            ("my adapters/sql/", "sql", "my adapters/sql/", 1.0),
            ("a=x/sql.gguf:0.5", "a", "x/sql.gguf", 0.5),
            ("x/sql.gguf:-1", "sql", "x/sql.gguf", -1.0),
            ("a=owner/name:F16", "a", "owner/name:F16", 1.0),
            ("a=owner/name:F16:2", "a", "owner/name:F16", 2.0),
            ("runs/lr=3/last", "last", "runs/lr=3/last", 1.0),
            (r"a=C:\sql", "a", r"C:\sql", 1.0),
        ] {
            let expected = Lora { name: name.into(), source: source.into(), scale };
            assert_eq!(Lora::parse(text), Ok(expected));
        }
        assert!(["", "a=", "sql:nan"].iter().all(|text| Lora::parse(text).is_err()));
    }
}
