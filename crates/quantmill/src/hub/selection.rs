//! The files of a repository that a hub id stands for.

use std::collections::BTreeSet;
use std::fmt;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use quantmill_engine::rank_drafters;
use quantmill_engine::vision::rank_projectors;

use super::Need;
use super::id::{Id, Selector};
use crate::naming::{is_model, is_of_type, models_among, preferred, shards, stem};

/// What a repository of GGUF files gives when no type is asked for.
const DEFAULT_TYPE: &str = "Q4_K_M";

/// The files that a checkpoint needs beside its weights, if it has them. They are downloaded in
/// this order: the first names the architecture, and the presence of the last shows that all are
/// there.
const SMALL_FILES: &[&str] = &[
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    SHARD_INDEX,
    "tokenizer.json",
];

const WHOLE_WEIGHTS: &str = "model.safetensors";
const SHARD_INDEX: &str = "model.safetensors.index.json";

const PEFT_FILES: [&str; 2] = ["adapter_config.json", "adapter_model.safetensors"];

/// The files to download, and the path among them to open: empty for the folder itself.
#[derive(Debug, PartialEq)]
pub struct Selection {
    pub files: Vec<String>,
    pub entry: String,
}

impl Selection {
    /// The shard index, if that says which files hold the weights.
    pub fn shard_index(&self) -> Option<&'static str> {
        let has = |name: &str| self.files.iter().any(|file| file == name);
        let has_weights = self.files.iter().any(|it| may_be_weights(it));
        (self.entry.is_empty() && has_weights && has(SHARD_INDEX)).then_some(SHARD_INDEX)
    }

    /// Takes the shards that the index in `snapshot` lists, in place of those chosen by their names.
    /// An index that lists none of the repository's `files` is stale, and changes nothing. So is one
    /// that leaves out a whole file beside it.
    pub fn following_index(mut self, snapshot: &Path, files: &[String]) -> Result<Self> {
        let Some(index) = self.shard_index() else { return Ok(self) };
        let listed = quantmill_files::indexed_shards(&snapshot.join(index))?;
        let (present, missing): (Vec<_>, Vec<_>) =
            listed.into_iter().partition(|shard| files.contains(shard));
        let has_whole = |files: &[String]| files.iter().any(|file| file == WHOLE_WEIGHTS);
        if has_whole(&self.files) && !has_whole(&present)
            || present.is_empty() && self.files.iter().any(|it| has_usual_name(it))
        {
            return Ok(self);
        }
        ensure!(missing.is_empty(), "{index} lists {}, which is missing", missing[0]);
        self.files.retain(|file| !may_be_weights(file));
        self.files.extend(present);
        Ok(self)
    }
}

/// The error for [`Need::Drafter`] or [`Need::Projector`] if a repository has no file of this pattern.
#[derive(Debug)]
pub struct NoCompanion(&'static str);

impl fmt::Display for NoCompanion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the repository has no {}", self.0)
    }
}

impl Id {
    /// Picks from the repository's `files`.
    pub fn select(&self, files: &[String], need: Need) -> Result<Selection> {
        match (need, &self.selector) {
            (Need::Any, _) => return self.select(files, self.need_for(files)),
            (Need::Model, Selector::Whole) => self.check_is_model(files)?,
            (Need::Projector, Selector::File(file)) if !is_model(file) => {}
            (Need::Projector, _) => return self.companion(files, rank_projectors, "mmproj*.gguf"),
            (Need::Drafter, _) => return self.companion(files, rank_drafters, "mtp-*.gguf"),
            _ => {}
        }
        if let Some(selection) = self.select_for_diffusion(files, need)? {
            return Ok(selection);
        }
        let has = |name: &str| files.iter().any(|file| file == name);
        let weights = checkpoint_weights(files);
        let is_checkpoint = !weights.is_empty() || need == Need::Tokenizer;
        let first = match &self.selector {
            Selector::Whole if need == Need::Autoencoder => return self.autoencoder(files),
            Selector::Whole if need == Need::Adapter && has(PEFT_FILES[0]) => {
                let (name, weights) = (&self.repository, PEFT_FILES[1]);
                ensure!(has(weights), "{name} has no {weights}; pickled adapters are not read");
                return Ok(Selection {
                    files: PEFT_FILES.map(String::from).into(),
                    entry: String::new(),
                });
            }
            Selector::Whole if is_checkpoint && need != Need::Adapter && has("tokenizer.json") => {
                let files = self.checkpoint(files, "", &weights, need)?;
                return Ok(Selection { files, entry: String::new() });
            }
            Selector::Whole => self.of_type(files, None)?,
            Selector::Type(kind) => self.of_type(files, Some(kind))?,
            Selector::File(file) => file,
        };
        let folder = first.trim_end_matches(|char| char != '/');
        let parts = self.with_shards(files, &[first])?;
        if first.ends_with(".safetensors") && matches!(need, Need::Model | Need::Tokenizer) {
            // The weights' path stands for the folder, so `tokenize` needs it to exist too.
            let files = self.checkpoint(files, folder, &[first], Need::Model)?;
            return Ok(Selection { files, entry: first.into() });
        }
        let config = match need {
            Need::Autoencoder => Some("config.json"),
            Need::Adapter => Some(PEFT_FILES[0]).filter(|_| first.ends_with(".safetensors")),
            _ => None,
        };
        let config = config.map(|name| format!("{folder}{name}")).filter(|config| has(config));
        Ok(Selection { files: config.into_iter().chain(parts).collect(), entry: first.into() })
    }

    /// What the repository or the file is, as far as the names of `files` tell.
    pub fn need_for(&self, files: &[String]) -> Need {
        let has = |start: &str| files.iter().any(|file| file.starts_with(start));
        let has_weights = files.iter().any(|file| file.ends_with(".safetensors"));
        match &self.selector {
            Selector::File(file) if file.ends_with(".safetensors") => {
                match file.trim_end_matches(|char| char != '/') {
                    folder if has(&format!("{folder}{}", PEFT_FILES[0])) => Need::Adapter,
                    folder if has(&format!("{folder}tokenizer.json")) => Need::Model,
                    // This takes the file, and any config.json beside it.
                    _ => Need::Autoencoder,
                }
            }
            Selector::File(_) | Selector::Type(_) => Need::Model,
            _ if self.select_for_diffusion(files, Need::PipelineIndex).is_ok() => {
                Need::Diffusion { text_encoder: true, vae: true }
            }
            _ if !models_among(files).is_empty() || !checkpoint_weights(files).is_empty() => {
                Need::Model
            }
            _ if has(PEFT_FILES[0]) => Need::Adapter,
            _ if has("diffusion_pytorch_model") || has("vae/") => Need::Autoencoder,
            _ if has_weights && !has("config.json") => Need::DiffusionLora,
            _ => Need::Model,
        }
    }

    /// Refuses a repository that another command takes, before any of it is downloaded.
    fn check_is_model(&self, files: &[String]) -> Result<()> {
        let has_model = !models_among(files).is_empty() || !checkpoint_weights(files).is_empty();
        let what = match self.need_for(files) {
            Need::Diffusion { .. } if !has_model => "a diffusion model, which `quantmill draw`",
            Need::Autoencoder if !files.iter().any(|it| it == "model_index.json") => {
                "an autoencoder, which `quantmill vae`"
            }
            Need::Adapter => "a LoRA adapter, which `--lora`",
            _ => return Ok(()),
        };
        bail!("{} is {what} takes", self.repository)
    }

    /// The file that `rank` puts first for the model's file.
    fn companion(
        &self,
        files: &[String],
        rank: for<'a> fn(&str, &'a [String]) -> Vec<&'a str>,
        pattern: &'static str,
    ) -> Result<Selection> {
        let ranked = rank(&self.select(files, Need::Model)?.entry, files);
        let Some(&entry) = ranked.first() else { bail!(NoCompanion(pattern)) };
        let files = self.with_shards(files, &[entry])?.into_iter().collect();
        Ok(Selection { files, entry: entry.into() })
    }

    /// Small files come first, so that a snapshot which has the weights has everything.
    fn checkpoint(
        &self,
        files: &[String],
        folder: &str,
        weights: &[&str],
        need: Need,
    ) -> Result<Vec<String>> {
        let is_template =
            |file: &&String| file.starts_with(&format!("{folder}additional_chat_templates/"));
        let small = SMALL_FILES.iter().map(|name| format!("{folder}{name}"));
        let mut chosen: Vec<_> = small.filter(|file| files.contains(file)).collect();
        let last = chosen.pop();
        chosen.extend(files.iter().filter(is_template).cloned().chain(last));
        if need == Need::Model {
            chosen.extend(files.iter().filter(|file| is_of_stage(file, folder)).cloned());
            chosen.extend(self.with_shards(files, weights)?);
        }
        Ok(chosen)
    }

    /// These files and all their shards, in order. It fails if one is missing, as in a partial
    /// snapshot.
    pub(super) fn with_shards(&self, files: &[String], named: &[&str]) -> Result<BTreeSet<String>> {
        let all: BTreeSet<_> = named.iter().flat_map(|file| shards(file, files)).collect();
        match all.iter().find(|file| !files.contains(file)) {
            Some(file) => bail!("{} has no file {file}", self.repository),
            None => Ok(all),
        }
    }

    /// A pipeline's `vae` folder, or else the top of the repository. Variants such as `.fp16` are
    /// taken only if there is nothing else.
    fn autoencoder(&self, files: &[String]) -> Result<Selection> {
        let folder = if files.iter().any(|file| file.starts_with("vae/")) { "vae/" } else { "" };
        let names = files
            .iter()
            .filter_map(|file| file.strip_prefix(folder))
            .filter(|name| !name.contains('/'));
        let all: Vec<_> = names.clone().filter(|name| name.ends_with(".safetensors")).collect();
        let is_default = |name: &&str| {
            name.starts_with("diffusion_pytorch_model") && name.matches('.').count() == 1
        };
        let weights = match Vec::from_iter(all.iter().copied().filter(is_default)) {
            default if !default.is_empty() => default,
            _ if all.len() == 1 => all,
            _ => {
                bail!("{0} has no diffusers autoencoder; name a file, as {0}/FILE", self.repository)
            }
        };
        let small = names.filter(|name| {
            ["config.json", "diffusion_pytorch_model.safetensors.index.json"].contains(name)
        });
        let weights = Vec::from_iter(weights.iter().map(|name| format!("{folder}{name}")));
        let weights = self.with_shards(files, &Vec::from_iter(weights.iter().map(|it| &**it)))?;
        let files = small.map(|name| format!("{folder}{name}")).chain(weights).collect();
        Ok(Selection { files, entry: String::new() })
    }

    fn of_type<'a>(&self, files: &'a [String], kind: Option<&str>) -> Result<&'a str> {
        let wanted = kind.unwrap_or(DEFAULT_TYPE);
        let (names_type, models) = (|file: &&str| is_of_type(file, wanted), models_among(files));
        let matching = preferred(models.iter().copied().filter(names_type).collect());
        let name = &self.repository;
        match (&matching[..], &models[..]) {
            ([only], _) => Ok(only),
            (_, []) => bail!("{name} has no GGUF file, nor safetensors with a tokenizer.json"),
            ([], all) if kind.is_none() && all.iter().all(|it| stem(it) == stem(all[0])) => {
                Ok(preferred(models)[0])
            }
            ([], all) => bail!("{name} has no {wanted} file; it has {}", all.join(", ")),
            (several, _) => {
                bail!("{name} has several {wanted} files; name one of {}", several.join(", "))
            }
        }
    }
}

/// sentence-transformers keeps each stage after the first in a numbered folder, such as `1_Pooling`.
fn is_of_stage(file: &str, folder: &str) -> bool {
    file.strip_prefix(folder).and_then(|it| it.split_once('/')).is_some_and(|(stage, name)| {
        let is_numbered = stage.split_once('_').is_some_and(|it| it.0.parse::<u8>().is_ok());
        is_numbered && ["config.json", "model.safetensors"].contains(&name)
    })
}

/// The weights, as far as their names tell. Some repositories hold them a second time, under other
/// names.
fn checkpoint_weights(files: &[String]) -> Vec<&str> {
    let has = |name: &str| files.iter().any(|file| file == name);
    // transformers too takes a whole file before shards.
    if has(WHOLE_WEIGHTS) {
        return vec![WHOLE_WEIGHTS];
    }
    let all = files.iter().map(String::as_str).filter(|it| may_be_weights(it));
    let (usual, others): (Vec<_>, Vec<_>) = all.partition(|it| has_usual_name(it));
    if usual.is_empty() && has(SHARD_INDEX) { others } else { usual }
}

/// Whether a file may hold a checkpoint's own weights.
fn may_be_weights(file: &str) -> bool {
    file.ends_with(".safetensors") && !file.contains('/') && file != PEFT_FILES[1]
}

fn has_usual_name(file: &str) -> bool {
    file.starts_with("model") && may_be_weights(file)
}
