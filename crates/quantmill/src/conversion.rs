//! Writes a language model as GGUF or CMF, quantised.

use std::io::{self, Seek, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use quantmill_engine::{EngineBuilder, SamplingOptions};
use quantmill_files::{Cmf, Metadata, ModelFiles, Value};
use quantmill_models::{Blueprint, ParameterKind, Parameters, Skill, Writing};
use quantmill_quant::Format;
use quantmill_text::Tokenizer;
use serde_json::{Value as Json, json};

use crate::source::{self, Need};
use crate::{Error, Observer, Progress, Recipe};

/// The types that a GGUF file can be written in, each with its `general.file_type`.
const GGUF_TYPES: &[(&str, i64)] = &[
    ("F16", 1),
    ("BF16", 32),
    ("Q8_0", 7),
    ("Q4_0", 2),
    ("Q4_K_M", 15),
    ("Q5_K_M", 17),
    ("Q6_K", 18),
];
const CMF_TYPES: &[&str] = &["F16", "Q8_2F", "Q4TP"];

/// Settings for [`Conversion::new`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ConvertOptions {
    /// Fine-tunes to store as skills of a CMF file, each with its id.
    pub skills: Vec<(String, PathBuf)>,
    /// Leaves out the skills and task masks of a CMF source, which is otherwise an error.
    pub base_only: bool,
    /// Leaves out towers and other tensors that are not read, which is otherwise an error.
    pub decoder_only: bool,
    /// Is told of downloads and of each tensor.
    pub observer: Observer,
}

/// A model that is known to convert, and has not been written yet.
pub struct Conversion {
    files: ModelFiles,
    blueprint: Blueprint,
    tokenizer: Tokenizer,
    sampling: SamplingOptions,
    recipe: Recipe,
    is_cmf: bool,
    /// The header's record of each skill.
    skills: Vec<Json>,
    notes: Vec<String>,
    /// The model and its added skills.
    sources: Vec<PathBuf>,
    observer: Observer,
}

impl Conversion {
    /// The names of the recipes for a file that is called `name`, which ends in `.gguf` or `.cmf`.
    pub fn recipes_for(name: impl AsRef<Path>) -> crate::Result<Vec<&'static str>> {
        match name.as_ref() {
            name if Cmf::is_named(name) => Ok(CMF_TYPES.into()),
            name if name.extension().is_some_and(|it| it == "gguf") => {
                Ok(GGUF_TYPES.iter().map(|it| it.0).collect())
            }
            name => Err(Error::of_input(format!("{} must end in .gguf or .cmf", name.display()))),
        }
    }

    /// Checks that `model`, a path or a hub id, can become a file that is called `name`. Only the
    /// ending of that counts.
    pub fn new(
        model: impl AsRef<Path>,
        name: impl AsRef<Path>,
        recipe: Recipe,
        options: &ConvertOptions,
    ) -> crate::Result<Self> {
        let (types, is_cmf) = (Self::recipes_for(&name)?, Cmf::is_named(name.as_ref()));
        Error::check_input(types.contains(&&*recipe.to_string()), || {
            format!("for this file, the recipe is one of {}", types.join(", "))
        })?;
        Error::check_input(is_cmf || options.skills.is_empty(), || {
            "only a .cmf file can hold skills".into()
        })?;
        let path = source::resolve(model.as_ref(), Need::Model, &options.observer)?;
        let builder = EngineBuilder::open(&path, Some(recipe.0))?;
        let tokenizer = builder.tokenizer()?;
        let EngineBuilder { files, mut blueprint, sampling, mut warnings, .. } = builder;
        warnings.extend_from_slice(tokenizer.warnings());
        // If the MTP block cannot be read, its tensors count as unread: `decoder_only` drops them.
        if !is_cmf && let Err(error) = blueprint.add_own_drafter(&files) {
            warnings.push(format!("the MTP block cannot be converted: {error}"));
        }
        let mut notes = Vec::from_iter(warnings.iter().map(|it| format!("warning: {it}")));
        notes.extend(options.drop_unread_tensors(&mut blueprint)?);
        let (skills, observer) = (options.kept_skills(&files, is_cmf)?, options.observer.clone());
        let sources = vec![path];
        let mut conversion = Self {
            files,
            blueprint,
            tokenizer,
            sampling,
            recipe,
            is_cmf,
            skills,
            notes,
            sources,
            observer,
        };
        if is_cmf {
            conversion.add_skills(&options.skills)?;
        }
        Ok(conversion)
    }

    /// Warnings, and what is left out or added. They should be shown to the user.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    /// The files that it reads.
    pub fn files(&self) -> Vec<PathBuf> {
        self.sources.iter().flat_map(|path| source::files_of(path)).collect()
    }

    /// Quantises and writes the model. `out` must not be one of [`Self::files`]. An error of `out`
    /// comes back as it is.
    pub fn write(self, out: &mut (impl Write + Seek)) -> io::Result<()> {
        let written = if self.is_cmf { self.write_cmf(out) } else { self.write_gguf(out) };
        written.map_err(|error| error.downcast().unwrap_or_else(io::Error::other))?;
        out.flush()
    }

    fn write_gguf(mut self, out: &mut impl Write) -> Result<()> {
        let described = match &self.files {
            ModelFiles::Gguf(gguf) => gguf.metadata(),
            _ => &self.tokenizer.to_gguf(self.blueprint.architecture.vocabulary())?,
        };
        let is_carried = |key: &str| {
            key.starts_with("tokenizer.")
                || key.starts_with("general.") && key != "general.alignment"
        };
        let mut metadata = Metadata::default();
        for (key, value) in described.iter().filter(|(key, _)| is_carried(key)) {
            metadata.insert(key, value.clone());
        }
        self.sampling.write_to_gguf(&mut metadata);
        let file_type =
            GGUF_TYPES.iter().find(|it| it.0 == self.recipe.to_string()).map_or(0, |it| it.1);
        metadata.insert("general.file_type", Value::Integer(file_type));
        metadata.insert("general.quantization_version", Value::Integer(2));

        set_small_formats(&mut self.blueprint.parameters, Format::F32);
        if let Some(drafter) = &mut self.blueprint.drafter {
            set_small_formats(&mut drafter.model.parameters, Format::F32);
        }
        self.blueprint.write_gguf(out, &metadata, progress(&self.observer))
    }

    /// Finds the tensors in which each kept or added skill differs from the model.
    fn add_skills(&mut self, added: &[(String, PathBuf)]) -> Result<()> {
        let arch = self.blueprint.cmf_arch()?;
        let own = self.skills.iter().filter_map(|record| record["id"].as_str());
        let own = own.map(|id| Ok((id, Blueprint::read(&self.files, Some(id))?)));
        let added = added.iter().map(|(id, model)| -> Result<_> {
            let path = source::resolve(model, Need::Model, &self.observer)?;
            self.sources.push(path.clone());
            Ok((&**id, Blueprint::read(&ModelFiles::open(&path)?, None)?))
        });

        let mut records: Vec<Json> = vec![];
        for skill in own.chain(added) {
            let (id, tuned) = skill?;
            ensure!(records.iter().all(|it| it["id"] != id), "there are two skills `{id}`");
            ensure!(
                tuned.cmf_arch()? == arch,
                "the skill `{id}` has another configuration than the model"
            );
            let mut changes = self.blueprint.changes_in(tuned)?;
            ensure!(!changes.list.is_empty(), "the skill `{id}` does not differ from the model");
            self.notes.push(format!("the skill `{id}` replaces {} tensors", changes.list.len()));
            set_small_formats(&mut changes, Format::F16);
            self.blueprint.skills.push(Skill { id: id.into(), changes });
            let record = self.skills.iter().find(|record| record["id"] == id);
            records.push(record.cloned().unwrap_or_else(|| json!({ "id": id })));
        }
        self.skills = records;
        Ok(())
    }

    fn write_cmf(mut self, out: &mut (impl Write + Seek)) -> Result<()> {
        let (tokenizer, tokenizer_config) = self.tokenizer.to_cmf()?;
        let quant = self.recipe.to_string().to_lowercase();
        let mut header = json!({
            "tokenizer_config": tokenizer_config,
            "skills": self.skills,
            "provenance": { "tool": "quantmill convert", "weight_quant": quant },
        });
        if self.sampling != SamplingOptions::default() {
            header["generation_config"] = self.sampling.to_json();
        }
        set_small_formats(&mut self.blueprint.parameters, Format::F16);
        self.blueprint.write_cmf(out, header, &tokenizer, progress(&self.observer))
    }
}

impl std::fmt::Debug for Conversion {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Conversion").field("recipe", &self.recipe).finish_non_exhaustive()
    }
}

impl ConvertOptions {
    /// It is an error if a tensor would be lost without `decoder_only`. Returns a note if any is.
    fn drop_unread_tensors(&self, blueprint: &mut Blueprint) -> Result<Option<String>> {
        let dropped = blueprint.drop_unread_tensors();
        let Some(first) = dropped.first() else { return Ok(None) };
        let what =
            format!("{} tensors that are no part of the decoder, such as `{first}`", dropped.len());
        ensure!(
            self.decoder_only,
            "the model has {what}, which cannot be converted; --decoder-only converts the model \
             without them"
        );
        Ok(Some(format!("leaving out {what}")))
    }

    /// The header's record of each skill to carry over. It is an error if a skill or a task mask
    /// would be lost without `base_only`.
    fn kept_skills(&self, files: &ModelFiles, to_cmf: bool) -> Result<Vec<Json>> {
        let (ModelFiles::Cmf(cmf), false) = (files, self.base_only) else { return Ok(vec![]) };
        let (skills, advice) = (cmf.skills(), "--base-only converts the model without them");
        ensure!(!cmf.has_masks(), "the file's task masks cannot be converted; {advice}");
        ensure!(
            to_cmf || skills.is_empty(),
            "GGUF cannot hold the skills {}; {advice}",
            skills.join(", ")
        );
        Ok(cmf.header()["skills"].as_array().cloned().unwrap_or_default())
    }
}

/// Sets the format of norm weights, biases and routers, which the file format prescribes.
fn set_small_formats(parameters: &mut Parameters, format: Format) {
    for parameter in &mut parameters.list {
        let is_small = matches!(parameter.kind(), ParameterKind::Vector | ParameterKind::Router);
        // A router's bias decides between scores that are closer than f16 can resolve.
        if is_small && !parameter.name().ends_with("exp_probs_b.bias") {
            parameter.format = format;
        }
    }
}

fn progress(observer: &Observer) -> impl Fn(Writing) {
    |Writing { index, count, name }| _ = observer.tell(Progress::Writing(name, index, count))
}
