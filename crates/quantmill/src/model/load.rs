//! From a path or a hub id to a [`Model`].

use std::path::{Path, PathBuf};
use std::sync::Mutex;

use quantmill_engine::{EngineBuilder, EngineConfig, Head, LoadProgress, Placement, Prompter};

use super::{EngineThread, Model};
use crate::source::{self, Need};
use crate::{
    CacheType, Device, Draft, Error, Format, Observer, Precision, Progress, Recipe, Result,
};

const DEFAULT_PARALLEL: usize = 8;

/// Settings for [`Model::load_with`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ModelOptions {
    /// Tokens of prompt and completion together. The default is 4,096, or the model's if that is
    /// less.
    pub context: Option<usize>,
    /// The format to quantise the weights to while loading.
    pub quantise: Option<Format>,
    /// A mix to quantise them to, such as Q4_K_M, in place of one format.
    pub recipe: Option<Recipe>,
    /// The precision of the arithmetic.
    pub precision: Precision,
    /// The format of the KV cache.
    pub cache_type: CacheType,
    /// The most memory to use on the device, or on each GPU of several, in bytes.
    pub memory: Option<usize>,
    /// The skills of a CMF file to load beside its base model, for [`crate::GenerateOptions::skill`].
    pub skills: Vec<String>,
    /// The LoRA adapters to load beside it, for [`crate::GenerateOptions::adapter`].
    pub adapters: Vec<Adapter>,
    /// Where the drafts of speculative decoding come from.
    pub draft: Draft,
    /// A drafter, or a smaller model with the same vocabulary, in place of the model's own MTP
    /// block or a file `mtp-*.gguf` beside it. It needs [`Draft::Auto`] or [`Draft::Model`].
    pub draft_model: Option<PathBuf>,
    /// The most tokens that are drafted for one step, up to 64. The default is 7. In a recurrent
    /// model that is the limit, and the default is 4.
    pub draft_tokens: Option<usize>,
    /// The most answers that run at once; more wait their turn. The default is 8, or 1 if only that fits.
    pub parallel: Option<usize>,
    /// Tokens in the KV cache that all answers share, which is at least one context. The default is
    /// a context for each answer that may run, or what fits.
    pub cache_tokens: Option<usize>,
    /// Whether to load the model's vision tower, if it has one: a checkpoint's own, or an `mmproj`
    /// file beside a GGUF model or in its repository.
    pub pictures: bool,
    /// The `mmproj` file or checkpoint to take the vision tower from. It implies `pictures`.
    pub projector: Option<PathBuf>,
    /// The most tokens for a picture, where the model has a choice of sizes.
    pub picture_tokens: Option<usize>,
    /// Is told of downloads and of loading.
    pub observer: Observer,
}

/// A LoRA adapter to load: a PEFT folder, a GGUF file or a hub id. It is never merged into the model.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Adapter {
    /// What [`crate::GenerateOptions::adapter`] calls it.
    pub name: String,
    /// The path of its folder or file, or its hub id.
    pub path: PathBuf,
    /// The factor on the adapter's contribution. At 0 it has no effect.
    pub scale: f32,
}

impl Adapter {
    /// An adapter with a scale of 1.
    pub fn new(name: impl Into<String>, path: impl Into<PathBuf>) -> Self {
        Self { name: name.into(), path: path.into(), scale: 1.0 }
    }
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
        let builder = options.builder(path.as_ref())?;
        let tokenizer = builder.tokenizer()?;
        let mut warnings = [tokenizer.warnings(), &builder.warnings].concat();
        let placed = options.place(&builder, device)?;
        let (placement, total) = (placed.to_string(), builder.blueprint.weight_bytes());
        let built = builder.build_placed(placed, |progress| {
            let done = match progress {
                LoadProgress::Loading(bytes) => (bytes.0 as f32 / total as f32).min(1.0),
                LoadProgress::Done => 1.0,
            };
            _ = options.observer.tell(Progress::Loading("model", done));
        })?;
        let (engine, sampling) = (built.engine, builder.sampling);
        let (running, wanted) =
            (engine.limits().sequences, options.parallel.unwrap_or(DEFAULT_PARALLEL));
        if running < wanted {
            warnings
                .push(format!("there is memory for only {running} of {wanted} answers at once"));
        }
        let prompter = Prompter::new(tokenizer, engine.vocabulary());
        let tokenizer = prompter.tokenizer().clone();
        Ok(Self {
            picture_reader: engine.picture_reader().cloned(),
            adaptations: engine.adaptations().clone(),
            context: engine.limits().context,
            vocabulary: engine.vocabulary(),
            thread: EngineThread::start(engine, tokenizer.clone())?,
            prompter: Mutex::new(prompter),
            tokenizer,
            sampling,
            warnings,
            placement,
        })
    }
}

impl ModelOptions {
    /// The model `name`, with all that is loaded beside it.
    fn builder(&self, name: &Path) -> Result<EngineBuilder> {
        Error::check_input(self.quantise.is_none() || self.recipe.is_none(), || {
            "give `quantise` or `recipe`, not both".into()
        })?;
        let resolve = |name: &Path, need| source::resolve(name, need, &self.observer);
        let recipe = self.recipe.or(self.quantise.map(Recipe::from));
        let mut builder = EngineBuilder::open(&resolve(name, Need::Model)?, recipe.map(|it| it.0))?;
        builder.memory_limit = self.memory;
        if let Some(drafter) = &self.draft_model {
            Error::check_input(!matches!(self.draft, Draft::Off | Draft::Ngram), || {
                "`draft_model` needs `Draft::Auto` or `Draft::Model`".into()
            })?;
            builder.add_drafter(&resolve(drafter, Need::Model)?)?;
        }
        let warning =
            builder.find_drafter(self.draft, || source::drafters_of(name, &self.observer))?;
        builder.warnings.extend(warning);
        self.skills.iter().try_for_each(|id| builder.add_skill(id))?;
        for Adapter { name, path, scale } in &self.adapters {
            builder.add_adapter(name, &resolve(path, Need::Adapter)?, *scale)?;
        }
        let elsewhere = || source::projectors_of(name, &self.observer);
        if let Some(projector) = &self.projector {
            builder.add_tower(&resolve(projector, Need::Projector)?, self.picture_tokens)?;
        } else if self.pictures
            && let Err(error) = builder.find_tower(self.picture_tokens, elsewhere)
        {
            builder.warnings.push(format!("the model reads only text: {error}"));
        }
        Ok(builder)
    }

    /// Unless `parallel` is set, a model is neither refused nor spread only for the sake of batching.
    fn place(&self, builder: &EngineBuilder, device: &Device) -> Result<Placement> {
        let place = |sequences| device.place(builder, self.config(builder, sequences));
        let fits = |sequences| {
            builder.check_fits(&self.config(builder, sequences), device.backend().as_ref()).is_ok()
        };
        match self.parallel {
            Some(sequences) => place(sequences),
            None if fits(1) && !fits(DEFAULT_PARALLEL) => place(1),
            None => place(DEFAULT_PARALLEL).or_else(|_| place(1)),
        }
    }

    fn config(&self, builder: &EngineBuilder, sequences: usize) -> EngineConfig {
        let context = self.context.unwrap_or(builder.context_up_to(EngineConfig::DEFAULT_CONTEXT));
        EngineConfig {
            cache_type: self.cache_type,
            draft: self.draft,
            draft_tokens: self.draft_tokens,
            sequences,
            cache_tokens: self.cache_tokens,
            ..EngineConfig::new(Head::SampleProcessed, self.precision, context)
        }
    }
}
