//! `quantmill convert`

use std::fs::{self, File};
use std::io::BufWriter;
use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use quantmill::internal::engine::{Bytes, EngineBuilder, SamplingOptions};
use quantmill::internal::files::{Cmf, Metadata, ModelFiles, Value};
use quantmill::internal::models::{Blueprint, ParameterKind, Parameters, Recipe, Skill, Writing};
use quantmill::internal::quant::Format;
use quantmill::internal::text::Tokenizer;
use serde_json::{Value as Json, json};

use crate::adaptations::is_id;
use crate::destination::Destination;
use crate::hub::{self, Need};
use crate::model::{self, ModelArg};
use crate::output::{Progress, note};
use crate::{Common, WrongUsage};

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

#[derive(clap::Args)]
#[command(after_help = "Examples:
  quantmill convert path/to/checkpoint model.gguf --quant Q4_K_M
  quantmill convert path/to/checkpoint model.cmf --quant q8_2f --skill legal=path/to/fine-tune")]
pub struct Args {
    #[command(flatten)]
    model: ModelArg,
    /// The file to write: .gguf (F16, BF16, Q8_0, Q4_0, Q4_K_M, Q5_K_M, Q6_K) or .cmf (f16, q8_2f,
    /// q4tp)
    out: PathBuf,
    /// Also store the tensors in which a fine-tune differs, as a skill of a CMF file
    #[arg(long, value_name = "ID=CHECKPOINT", value_parser = skill)]
    skill: Vec<(String, String)>,
    /// Leave out the skills and task masks of a CMF source
    #[arg(long)]
    base_only: bool,
    /// Leave out vision and audio towers, and any other tensors that are not read
    #[arg(long)]
    decoder_only: bool,
}

fn skill(text: &str) -> Result<(String, String), &'static str> {
    let (id, model) = text
        .split_once('=')
        .filter(|(id, _)| is_id(id))
        .ok_or("a skill is ID=CHECKPOINT, with letters, digits, _ and - in ID")?;
    Ok((id.into(), model.into()))
}

pub fn main(args: &Args, common: &Common) -> Result<()> {
    let (out, is_cmf) = (&args.out, Cmf::is_named(&args.out));
    let types = match is_cmf {
        true => CMF_TYPES.to_vec(),
        false if out.extension().is_some_and(|it| it == "gguf") => {
            GGUF_TYPES.iter().map(|it| it.0).collect()
        }
        false => bail!(WrongUsage(format!("{} must end in .gguf or .cmf", out.display()))),
    };
    let recipe = common.load.quant.filter(|recipe| types.contains(&recipe.to_string().as_str()));
    let recipe = recipe.ok_or_else(|| {
        WrongUsage(format!("for this file, give --quant as one of {}", types.join(", ")))
    })?;
    ensure!(is_cmf || args.skill.is_empty(), WrongUsage("only a .cmf file can hold skills".into()));

    let model = hub::resolve(&args.model.model, Need::Model)?;
    let added = args.skill.iter().map(|(id, name)| Ok((&**id, hub::resolve(name, Need::Model)?)));
    let added = added.collect::<Result<Vec<_>>>()?;
    let destination = Destination::new(out, added.iter().map(|it| &*it.1).chain([&*model]))?;

    let EngineBuilder { files, mut blueprint, sampling, .. } =
        common.builder(ModelFiles::open(&model)?, None)?;
    // The tensors of a block that cannot be read stay among those that need --decoder-only.
    if !is_cmf && let Err(error) = blueprint.add_own_drafter(&files) {
        note(format_args!("warning: the MTP block cannot be converted: {error}"));
    }
    args.drop_unread_tensors(&mut blueprint)?;
    let tokenizer = model::tokenizer(&files)?;
    let skills = args.kept_skills(&files, is_cmf)?;
    let source = Source { files, blueprint, tokenizer, sampling, recipe, skills };
    destination.write(|file| match is_cmf {
        true => source.write_cmf(file, &added),
        false => source.write_gguf(file),
    })?;

    let bytes = Bytes(fs::metadata(out)?.len() as usize);
    let json =
        json!({ "output": out.to_string_lossy(), "quant": recipe.to_string(), "bytes": bytes.0 });
    Ok(common.output.result(format_args!("{}: {bytes} in {recipe}", out.display()), json)?)
}

impl Args {
    /// It is an error if a tensor would be lost without `--decoder-only`.
    fn drop_unread_tensors(&self, blueprint: &mut Blueprint) -> Result<()> {
        let dropped = blueprint.drop_unread_tensors();
        let Some(first) = dropped.first() else { return Ok(()) };
        let what =
            format!("{} tensors that are no part of the decoder, such as `{first}`", dropped.len());
        ensure!(
            self.decoder_only,
            "the model has {what}, which cannot be converted; --decoder-only converts the model \
             without them"
        );
        note(format_args!("leaving out {what}"));
        Ok(())
    }

    /// The header's record of each skill to carry over. It is an error if a skill or a task mask
    /// would be lost without `--base-only`.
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

struct Source {
    files: ModelFiles,
    blueprint: Blueprint,
    tokenizer: Tokenizer,
    sampling: SamplingOptions,
    recipe: Recipe,
    /// The records of the source's own skills that are kept.
    skills: Vec<Json>,
}

impl Source {
    fn write_gguf(mut self, out: &mut BufWriter<File>) -> Result<()> {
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
        self.blueprint.write_gguf(out, &metadata, progress_line())
    }

    fn write_cmf(mut self, out: &mut BufWriter<File>, added: &[(&str, PathBuf)]) -> Result<()> {
        let arch = self.blueprint.cmf_arch()?;
        let (tokenizer, tokenizer_config) = self.tokenizer.to_cmf()?;
        let own = self.skills.iter().filter_map(|record| record["id"].as_str());
        let own = own.map(|id| Ok((id, Blueprint::read(&self.files, Some(id))?)));
        let added = added.iter().map(|(id, model)| -> Result<_> {
            Ok((*id, Blueprint::read(&ModelFiles::open(model)?, None)?))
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
            note(format_args!("the skill `{id}` replaces {} tensors", changes.list.len()));
            set_small_formats(&mut changes, Format::F16);
            self.blueprint.skills.push(Skill { id: id.into(), changes });
            let record = self.skills.iter().find(|record| record["id"] == id);
            records.push(record.cloned().unwrap_or_else(|| json!({ "id": id })));
        }
        let quant = self.recipe.to_string().to_lowercase();
        let mut header = json!({
            "tokenizer_config": tokenizer_config,
            "skills": records,
            "provenance": { "tool": "quantmill convert", "weight_quant": quant },
        });
        if self.sampling != SamplingOptions::default() {
            header["generation_config"] = self.sampling.to_json();
        }
        set_small_formats(&mut self.blueprint.parameters, Format::F16);
        self.blueprint.write_cmf(out, header, &tokenizer, progress_line())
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

fn progress_line() -> impl Fn(Writing) {
    let progress = Progress::new();
    move |Writing { index, count, name }| {
        progress.set(format_args!("{} of {count}: {name}", index + 1))
    }
}
