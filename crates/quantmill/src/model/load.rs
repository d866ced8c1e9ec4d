//! From a path or a hub id to a [`Model`].

use std::fmt;
use std::path::Path;
use std::time::Instant;

use quantmill_engine::{
    BuiltEngine, Bytes, EngineBuilder, EngineConfig, Head, LoadProgress, Placement, Prompter,
};
use quantmill_files::ModelFiles;
use quantmill_text::Template;

use super::{EngineThread, Model, ModelOptions, Prompts};
use crate::device::Backend;
use crate::source::{self, Need};
use crate::{Device, Error, GenerateOptions, Message, Observer, Progress, Result, Tokenizer};

const DEFAULT_PARALLEL: usize = 8;

/// A language model that has been checked, and is still in its files. It can measure a prompt before
/// the context is chosen.
pub struct UnloadedModel {
    pub(crate) builder: EngineBuilder,
    pub(crate) prompts: Prompts,
    pub(crate) options: ModelOptions,
}

impl Model {
    /// Loads a GGUF or CMF file, a checkpoint folder or a safetensors file. Any shard stands for
    /// all. A name that is no path is a hub id, `owner/name[:Q4_K_M]`, and is downloaded. A model
    /// that does not fit is refused before anything is loaded.
    pub fn load(device: &Device, path: impl AsRef<Path>) -> Result<Self> {
        Self::load_with(device, path, &ModelOptions::default())
    }

    /// Like [`Self::load`], with settings.
    pub fn load_with(
        device: &Device,
        path: impl AsRef<Path>,
        options: &ModelOptions,
    ) -> Result<Self> {
        UnloadedModel::open(path, options)?.load(device)
    }
}

impl UnloadedModel {
    /// The first half of [`Model::load_with`], which needs no device.
    pub fn open(path: impl AsRef<Path>, options: &ModelOptions) -> Result<Self> {
        let found = source::resolve(path.as_ref(), Need::Model, &options.observer)?;
        Self::of_files(path.as_ref(), ModelFiles::open(&found)?, options)
    }

    pub(crate) fn of_files(name: &Path, files: ModelFiles, options: &ModelOptions) -> Result<Self> {
        let mut builder = options.builder(name, files)?;
        let tokenizer = builder.tokenizer()?;
        builder.warnings.extend_from_slice(tokenizer.warnings());
        // A fault of the model's own template is an error only for a chat.
        let template = match &options.template {
            Some(source) => Some(Template::new(source).map_err(Error::of_input)?),
            None => builder.system.as_ref().and_then(|_| tokenizer.template().ok()),
        };
        let mut prompter = Prompter::new(tokenizer, builder.blueprint.architecture.vocabulary());
        if let Some(template) = template {
            prompter = prompter.with_template(template.with_system(builder.system.as_deref()));
        }
        let prompts = Prompts::new(prompter, builder.picture_reader());
        Ok(Self { builder, prompts, options: options.clone() })
    }

    /// Warnings about its files, which should be shown to the user.
    pub fn warnings(&self) -> &[String] {
        &self.builder.warnings
    }

    /// The longest context that it was made for.
    pub fn max_context(&self) -> usize {
        self.builder.blueprint.architecture.context
    }

    /// Replaces [`ModelOptions::context`] and [`ModelOptions::least_context`].
    pub fn set_context(&mut self, context: usize, least_context: Option<usize>) {
        (self.options.context, self.options.least_context) = (Some(context), least_context);
    }

    /// Whether it has a vision tower to load.
    pub fn reads_pictures(&self) -> bool {
        self.prompts.picture_reader.is_some()
    }

    /// The system message of a chat that starts with none. Only an ollama model has one.
    pub fn system_message(&self) -> Option<&str> {
        self.builder.system.as_deref()
    }

    /// As [`Model::default_options`].
    pub fn default_options(&self) -> GenerateOptions {
        GenerateOptions::with_defaults_of(&self.builder.sampling)
    }

    /// Checks that each of these settings is in its range, and that any schema is JSON.
    pub fn check_options(&self, options: &GenerateOptions) -> Result<()> {
        self.prompts.generation(options).and(options.parsed_constraint()).map(drop)
    }

    /// Its tokenizer.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.prompts.tokenizer
    }

    /// As [`Model::tokenize_chat`].
    pub fn tokenize_chat(
        &self,
        messages: &[Message],
        options: &GenerateOptions,
    ) -> Result<Vec<u32>> {
        Ok(self.prompts.of_chat(messages, options)?.ids)
    }

    /// The second half of [`Model::load_with`].
    pub fn load(self, device: &Device) -> Result<Model> {
        let (BuiltEngine { engine, .. }, placement) = self.build(device, Head::SampleProcessed)?;
        let Self { builder: EngineBuilder { sampling, mut warnings, .. }, prompts, options } = self;
        let (running, wanted) =
            (engine.limits().sequences, options.parallel.unwrap_or(DEFAULT_PARALLEL));
        if running < wanted {
            warnings
                .push(format!("there is memory for only {running} of {wanted} answers at once"));
        }
        Ok(Model {
            adaptations: engine.adaptations().clone(),
            context: engine.limits().context,
            vocabulary: engine.vocabulary(),
            thread: EngineThread::start(engine, prompts.tokenizer.0.clone())?,
            prompts,
            sampling,
            warnings,
            placement,
        })
    }

    /// Also says which device holds what. Unless `parallel` is set, a model is neither refused nor
    /// spread only for the sake of batching.
    pub(super) fn build(&self, device: &Device, head: Head) -> Result<(BuiltEngine, String)> {
        let Self { builder, options, .. } = self;
        let config = options.config(builder, head);
        let batched = EngineConfig { sequences: DEFAULT_PARALLEL, ..config };
        config.check(&builder.blueprint.architecture)?;
        let placed = device.place_by(&options.observer, |devices| {
            let fits = |config| builder.check_fits(config, devices[0].as_ref()).is_ok();
            let batches = options.parallel.is_none() && (fits(&batched) || !fits(&config));
            let placed = batches.then(|| builder.place(&[batched], devices).ok()).flatten();
            placed.map_or_else(|| Ok(builder.place(&[config], devices)?), Ok)
        })?;
        let placement = placed.to_string();
        Ok((builder.build_placed(placed, load_progress(builder, &options.observer))?, placement))
    }
}

impl Device {
    /// Places a model where there is room for each of `configs` in turn.
    pub(crate) fn place(
        &self,
        builder: &EngineBuilder,
        configs: &[EngineConfig],
        observer: &Observer,
    ) -> Result<Placement> {
        configs.iter().try_for_each(|config| config.check(&builder.blueprint.architecture))?;
        self.place_by(observer, |devices| Ok(builder.place(configs, devices)?))
    }

    fn place_by(
        &self,
        observer: &Observer,
        place: impl Fn(&[Backend]) -> Result<Placement>,
    ) -> Result<Placement> {
        let placed = self.choose(true, observer, place, |it| it.device.caps())?;
        if !placed.shares.is_empty() {
            observer.note(&placed);
        }
        Ok(placed)
    }
}

/// Tells how much of the weights has been loaded, and then how long that took.
pub fn load_progress(builder: &EngineBuilder, observer: &Observer) -> impl FnMut(LoadProgress) {
    let (start, total) = (Instant::now(), Bytes(builder.blueprint.weight_bytes()));
    move |progress| match progress {
        LoadProgress::Loading(done) => {
            _ = observer.tell(Progress::Loading("model", (done.0 as f32 / total.0 as f32).min(1.0)))
        }
        LoadProgress::Done => {
            _ = observer.tell(Progress::Loading("model", 1.0));
            let (name, seconds) =
                (builder.blueprint.architecture.name, start.elapsed().as_secs_f64());
            observer.note(format_args!("loaded {total} of {name} weights in {seconds:.1} s"));
        }
    }
}

impl fmt::Debug for UnloadedModel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let architecture = self.builder.blueprint.architecture.name;
        f.debug_struct("UnloadedModel").field("architecture", &architecture).finish_non_exhaustive()
    }
}
