//! Diffusion models: a text encoder, a transformer and an autoencoder.
//!
//! Each family of transformer is one file over the shared `layers`. Its sizes follow from its
//! tensors, so a single file needs no configuration.

pub mod conformance;
mod denoiser;
mod family;
mod files;
mod flux2;
mod layers;
mod lora;
mod names;
mod text_encoder;
mod transformer;
mod z_image;

use std::path::{Path, PathBuf};

use quantmill_files::{Checkpoint, Cmf, Entry, ModelFiles};
use quantmill_graph::Precision;
use quantmill_quant::Format;
use serde_json::json;

pub use denoiser::{Denoiser, Pass, PassTensors, TextStream};
pub use family::{Facts, SamplingDefaults, Sizes};
pub use text_encoder::{LoadedTextEncoder, TextEncoder};
pub use transformer::Transformer;

use crate::autoencoder::{Autoencoder, AutoencoderFiles, LatentScaling, LatentSpace};
use crate::json::Object;
use crate::{Error, Recipe, Result};
use files::{Component, optional_json, subfolder};

/// The most tokens of a prompt, with its template.
pub const MAX_TEXT_ROWS: usize = 512;

/// Where the parts of a diffusion model are, and how they are to be loaded.
#[derive(Clone, Debug, Default)]
pub struct DiffusionSource {
    /// A pipeline's folder, a CMF file of one, or the transformer alone.
    pub model: PathBuf,
    /// A Qwen3 model, or a pipeline's folder with one, in place of the model's own.
    pub text_encoder: Option<PathBuf>,
    /// An autoencoder, or a pipeline's folder with one, in place of the model's own.
    pub autoencoder: Option<PathBuf>,
    /// Whether the model is distilled, in place of what its files or its name say.
    pub is_distilled: Option<bool>,
    /// What the transformer and the text encoder are quantised to.
    pub recipe: Option<Recipe>,
    /// The precision of the arithmetic.
    pub precision: Precision,
}

/// A diffusion model whose parts fit together, still in its files.
#[derive(Clone, Debug)]
pub struct DiffusionModel {
    /// The files and folders that it is read from.
    pub paths: [PathBuf; 3],
    /// Its text encoder.
    pub text_encoder: TextEncoder,
    /// The file or folder that should have the text encoder's tokenizer.
    pub tokenizer: PathBuf,
    /// Its transformer.
    pub transformer: Transformer,
    /// Its autoencoder.
    pub autoencoder: Autoencoder,
    /// The space of the transformer's latents.
    pub space: LatentSpace,
    /// Whether it was distilled to a few steps without guidance.
    pub is_distilled: bool,
    /// Whether it can be given reference images.
    pub takes_references: bool,
    /// How it is sampled by default.
    pub sampling: SamplingDefaults,
    /// The precision of the arithmetic.
    pub precision: Precision,
}

impl DiffusionModel {
    /// Whether `path` holds a transformer of any family.
    pub fn is_at(path: &Path) -> bool {
        open_transformer(path).is_ok_and(|component| Transformer::is_in(&component))
    }

    /// The transformer at `path` and its tensors, without the other parts.
    pub fn transformer_at(path: &Path) -> Result<(Transformer, Vec<Entry>)> {
        let component = open_transformer(path)?;
        Ok((Transformer::read(&component)?, component.entries))
    }

    /// Opens every part, and checks that they fit together.
    pub fn open(source: &DiffusionSource) -> Result<Self> {
        let component = open_transformer(&source.model)?;
        let mut transformer = Transformer::read(&component)?;
        transformer.set_formats(source.recipe, source.precision);
        let facts = transformer.facts();

        let has = |part| component.entries.iter().any(|entry| entry.name.contains(part));
        let find = |given: &Option<PathBuf>, folder, tensor, what| {
            let is_within = subfolder(&source.model, folder).is_some() || has(tensor);
            let own = is_within.then(|| source.model.clone());
            let repository = facts.repository;
            given.clone().or(own).ok_or(Error::PartMissing { what, repository })
        };
        let encoder = find(&source.text_encoder, "text_encoder", "embed_tokens.", "text-encoder")?;
        let autoencoder = find(&source.autoencoder, "vae", "decoder.conv_in.", "vae")?;
        let paths = [source.model.clone(), encoder.clone(), autoencoder.clone()];
        let (text_encoder, tokenizer) = open_text_encoder(&encoder, facts, source)?;
        let autoencoder = Autoencoder::read(AutoencoderFiles::open(&autoencoder)?)?;
        let mut space = autoencoder.latent_space()?;
        if space.candidates.is_some() {
            space = space.scaled(LatentScaling::FLUX.scale, LatentScaling::FLUX.shift);
        }

        let Sizes { text_width, channels, .. } = transformer.sizes();
        let given_channels = space.packed_channels() * facts.patch.pow(2);
        for (part, given, needed) in [
            ("text encoder", text_encoder.width(), text_width),
            ("autoencoder", given_channels, channels),
        ] {
            if given != needed {
                return Err(Error::Mismatch(format!(
                    "the {part} gives rows of {given}, but this {} takes {needed}; it belongs to \
                     another model, or to another size of this one",
                    facts.name
                )));
            }
        }
        let (is_distilled, sampling) = sampling_of(source, &component, &transformer)?;
        // In klein-9B-KV, references attend only to each other.
        let is_kv = source.name().split(['-', '_', '.']).any(|word| word == "kv")
            || source.index()?["_class_name"] == "Flux2KleinKVPipeline";
        Ok(Self {
            paths,
            text_encoder,
            tokenizer,
            transformer,
            autoencoder,
            space,
            is_distilled,
            takes_references: facts.takes_references && !is_kv,
            sampling,
            precision: source.precision,
        })
    }

    /// The pixels along each side of the patch that one row of the transformer stands for.
    pub fn patch_pixels(&self) -> usize {
        self.autoencoder.factor * self.space.patch * self.transformer.facts().patch
    }
}

impl DiffusionSource {
    /// The model's name in lower case, which may be all that tells a base model from a distilled
    /// one. It is the last part of its path that is not generic.
    fn name(&self) -> String {
        let path = absolute(&self.model);
        let mut names = path.iter().rev().map(|name| name.to_string_lossy().to_lowercase());
        let name = names.find(|name| !is_generic(name)).unwrap_or_default();
        // The hub's cache calls a folder `models--OWNER--NAME`.
        let in_cache = name.strip_prefix("models--").and_then(|rest| rest.split_once("--"));
        in_cache.map_or(&*name, |(_, own)| own).into()
    }

    /// Where the pipeline's own files are, also if the model is given as its `transformer` folder.
    fn pipeline(&self) -> PathBuf {
        let path = absolute(&self.model);
        let folder = Checkpoint::folder_of(&path);
        folder.parent().filter(|_| folder.ends_with("transformer")).unwrap_or(&path).into()
    }

    fn index(&self) -> Result<serde_json::Value> {
        optional_json(&self.pipeline().join("model_index.json"))
    }
}

fn absolute(path: &Path) -> PathBuf {
    std::path::absolute(path).unwrap_or_else(|_| path.into())
}

/// Whether any model's file or folder might have this name, such as `model-q4_k_m.gguf` or a commit.
fn is_generic(name: &str) -> bool {
    const WORDS: [&str; 7] =
        ["diffusion", "pytorch", "model", "transformer", "snapshots", "safetensors", "gguf"];
    name.split(['-', '_', '.']).all(|word| {
        let is_code = word.chars().filter(|it| it.is_alphabetic()).count() <= 2;
        is_code || WORDS.contains(&word) || word.chars().all(|it| it.is_ascii_hexdigit())
    })
}

fn open_transformer(model: &Path) -> Result<Component> {
    let path = subfolder(model, "transformer").unwrap_or(model.into());
    Component::open(&path, "diffusion_pytorch_model", "dit")
}

/// Also returns where its tokenizer should be.
fn open_text_encoder(
    given: &Path,
    facts: &Facts,
    source: &DiffusionSource,
) -> Result<(TextEncoder, PathBuf)> {
    let path = subfolder(given, "text_encoder").unwrap_or(given.into());
    let component = Component::open(&path, "model", "te")?;
    let is_checkpoint = ModelFiles::is_checkpoint(&path);
    let is_in_pipeline = Cmf::is_named(&path) && !component.config.is_null();
    let mut encoder = match is_checkpoint || is_in_pipeline {
        true => TextEncoder::of_component(&component, facts)?,
        false => TextEncoder::of_model(&ModelFiles::open(&path)?, facts)?,
    };
    let has_e5m2 = component.entries.iter().any(|entry| entry.dtype.is_e5m2());
    let for_e5m2 = (has_e5m2 && source.precision == Precision::Fast).then_some(Format::Q8_0.into());
    encoder.blueprint.set_formats(source.recipe.or(for_e5m2));
    let beside = if is_checkpoint { Checkpoint::folder_of(&path).into() } else { path };
    let given = absolute(given);
    let pipeline = given.parent().filter(|_| given.ends_with("text_encoder")).unwrap_or(&given);
    Ok((encoder, subfolder(pipeline, "tokenizer").unwrap_or(beside)))
}

/// Whether the model is distilled, and its defaults. A pipeline's files may say so. Otherwise only
/// the name does, since base and distilled models have the same shapes.
fn sampling_of(
    source: &DiffusionSource,
    component: &Component,
    transformer: &Transformer,
) -> Result<(bool, SamplingDefaults)> {
    let (family, pipeline) = (transformer.traced.family, source.pipeline());
    let scheduler = optional_json(&pipeline.join("scheduler/scheduler_config.json"))?;
    let (index, recipe) = (source.index()?, component.embedded_config("zimage")?);
    let (scheduler, recipe) = (Object(&scheduler), Object(&recipe));
    let distilled_shift = family.sampling(true).shift;
    scheduler.insist("_class_name", json!("FlowMatchEulerDiscreteScheduler"))?;
    scheduler.insist("use_dynamic_shifting", json!(distilled_shift.is_none()))?;
    scheduler.insist("time_shift_type", json!("exponential"))?;
    scheduler.insist("shift_terminal", json!(null))?;
    for option in ["karras", "exponential", "beta"].map(|it| format!("use_{it}_sigmas")) {
        scheduler.insist(&option, json!(false))?;
    }
    scheduler.insist("invert_sigmas", json!(false))?;
    scheduler.insist("stochastic_sampling", json!(false))?;

    let shift = distilled_shift.and(scheduler.get("shift")?.or(recipe.get("shift")?));
    let by_shift =
        [true, false].into_iter().find(|&it| shift.is_some() && shift == family.sampling(it).shift);
    // diffusers takes a klein pipeline as base unless its index says otherwise. It cannot read one
    // whose folders have other names, such as Bonsai-Image.
    let is_klein_of_diffusers =
        index["_class_name"] == "Flux2KleinPipeline" && pipeline.join("transformer").is_dir();
    let stated = (Object(&index).get("is_distilled")?)
        .or(is_klein_of_diffusers.then_some(false))
        .or(recipe.get::<String>("variant")?.map(|variant| variant == "turbo"))
        .or(by_shift)
        .unwrap_or_else(|| family.is_named_as_distilled(&source.name()));
    let is_distilled = source.is_distilled.unwrap_or(stated);
    let mut sampling = family.sampling(is_distilled);
    if is_distilled == stated {
        sampling.steps = recipe.get("steps")?.unwrap_or(sampling.steps);
        // Z-Image's own scale is 0 for no guidance.
        sampling.guidance = recipe.get("guidance")?.map_or(sampling.guidance, |it: f32| it + 1.0);
    }
    // A shift that is neither variant's was chosen on purpose.
    if is_distilled == stated || by_shift.is_none() {
        sampling.shift = shift.or(sampling.shift);
    }
    Ok((is_distilled, sampling))
}
