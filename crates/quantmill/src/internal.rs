//! The command line's way below the public API. Nothing here is promised.
//!
//! `bench` and `check` time and test single steps, and the server runs each engine itself. They open
//! and place their models as the public types do, and take them over from there.

use std::path::Path;

use quantmill_engine::drawing::{DrawJob, Pipeline, Planner};
use quantmill_engine::encoder::EncoderBuilder;
use quantmill_engine::images::Runner;
use quantmill_engine::{EngineBuilder, EngineConfig, Head, Placement, SamplingOptions};
use quantmill_files::ModelFiles;
use quantmill_models::autoencoder::{Autoencoder, Direction};
use quantmill_text::{Template, Tokenizer};
pub use {
    quantmill_engine as engine, quantmill_files as files, quantmill_graph as graph,
    quantmill_models as models, quantmill_placement as placement, quantmill_quant as quant,
    quantmill_text as text,
};

use crate::device::Backend;
pub use crate::model::load_progress;
pub use crate::source::{Need, resolve};
use crate::{
    AutoencoderOptions, Device, EncoderOptions, GenerateOptions, ModelOptions, Observer,
    PainterOptions, Result, UnloadedModel,
};

/// Opens back ends by their ids.
pub mod backends {
    pub use crate::backends::{Candidate, DeviceId, candidates, open, open_host};
}

/// The parts of an [`UnloadedModel`], for the server.
#[allow(missing_docs, reason = "the types say it")]
pub struct LanguageParts {
    pub builder: EngineBuilder,
    pub config: EngineConfig,
    pub tokenizer: std::sync::Arc<Tokenizer>,
    pub template: quantmill_text::Result<Template>,
}

/// [`UnloadedModel::open`] for files that are open already.
pub fn open_model(name: &Path, files: ModelFiles, options: &ModelOptions) -> Result<UnloadedModel> {
    UnloadedModel::of_files(name, files, options)
}

/// Takes a model apart.
pub fn parts_of(UnloadedModel { builder, prompts, options }: UnloadedModel) -> LanguageParts {
    let config = options.config(&builder, Head::SampleProcessed);
    let template = prompts.prompter.template().cloned();
    LanguageParts { builder, config, tokenizer: prompts.tokenizer.0.clone(), template }
}

/// What a server makes of `change`: where neither it nor the model sets a temperature or a filter,
/// there is none.
pub fn server_sampling(
    model: &SamplingOptions,
    change: impl Fn(&mut GenerateOptions),
) -> SamplingOptions {
    let neutral = SamplingOptions::default().without_tokenizer().sampling.into();
    let mut options = GenerateOptions::with_defaults_of(&model.clone().or(&neutral));
    change(&mut options);
    options.sampling()
}

/// A language model, which need have no tokenizer.
pub fn engine_builder(name: &Path, options: &ModelOptions) -> Result<EngineBuilder> {
    options.builder(name, ModelFiles::open(&resolve(name, Need::Model, &options.observer)?)?)
}

/// An embedder or a reranker.
pub fn encoder_builder(files: &ModelFiles, options: &EncoderOptions) -> Result<EncoderBuilder> {
    options.builder(files)
}

/// A diffusion model.
pub fn planner(name: &Path, options: &PainterOptions) -> Result<Planner> {
    options.with_local_loras()?.planner(name)
}

/// Its pipeline, on a device that has room for `job`.
pub fn pipeline(
    planner: &Planner,
    job: &DrawJob,
    device: &Device,
    options: &PainterOptions,
) -> Result<Pipeline> {
    options.pipeline(planner, job, device)
}

/// A device that has room for each of these halves of an autoencoder, and what loads one there.
pub fn autoencoder_halves<'a>(
    model: &'a Autoencoder,
    halves: &[Direction],
    device: &'a Device,
    options: &'a AutoencoderOptions,
) -> Result<(Backend, impl FnMut(Direction) -> Result<Runner> + use<'a>)> {
    let backend = options.backend(model, halves, device)?;
    let mut chosen = Some(backend.clone());
    Ok((backend, move |half| options.runner(model, half, device, &mut chosen)))
}

/// Places a language model where there is room for each of `configs` in turn.
pub fn place(
    device: &Device,
    builder: &EngineBuilder,
    configs: &[EngineConfig],
    observer: &Observer,
) -> Result<Placement> {
    device.place(builder, configs, observer)
}

/// The device that was named, or else the fastest that `has_room`.
pub fn choose_one(
    device: &Device,
    observer: &Observer,
    has_room: impl Fn(&Backend) -> Result<()>,
) -> Result<Backend> {
    device.choose_one(observer, has_room)
}

/// Each device of a list.
pub fn backends_of(device: &Device, observer: &Observer) -> Result<Vec<Backend>> {
    let caps = quantmill_placement::Spread::caps_of(&device.named());
    device
        .choose(true, observer, |devices| Ok((devices.to_vec(), caps.clone())), |it| &it.1)
        .map(|it| it.0)
}
