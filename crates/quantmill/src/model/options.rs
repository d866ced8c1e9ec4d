//! What is loaded with a language model, and at what sizes.

use std::path::{Path, PathBuf};

use quantmill_engine::{EngineBuilder, EngineConfig, Head};
use quantmill_files::ModelFiles;

use crate::source::{self, Need};
use crate::{CacheType, Draft, Error, Format, Observer, Precision, Recipe, Result};

/// Settings for [`crate::Model::load_with`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ModelOptions {
    /// Tokens of prompt and completion together. The default is 4,096, or the model's if that is
    /// less, and 0 is the model's.
    pub context: Option<usize>,
    /// If memory is short, the context is lowered to what fits, but not below this. By default it is
    /// never lowered.
    pub least_context: Option<usize>,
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
    /// A skill whose tensors take the place of the base model's, which are then never loaded.
    pub base_skill: Option<String>,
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
    /// A Jinja chat template, in place of the model's own.
    pub template: Option<String>,
    /// Is told of downloads, of the devices that are chosen, and of loading.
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

impl ModelOptions {
    /// The upper limit of [`Self::draft_tokens`].
    pub const MAX_DRAFT_TOKENS: usize = EngineConfig::MAX_DRAFT_TOKENS;

    /// The model in `files`, with all that is loaded beside it. What it was called leads to its
    /// drafter, its tower and its store's defaults.
    pub(crate) fn builder(&self, name: &Path, files: ModelFiles) -> Result<EngineBuilder> {
        let resolve = |name: &Path, need| source::resolve(name, need, &self.observer);
        let mut builder = self.bare_builder(files)?;
        if let Some(stored) = source::stored(name) {
            stored.modelfile.apply_to(&mut builder)?;
        }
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
        } else if self.pictures {
            match builder.find_tower(self.picture_tokens, elsewhere) {
                Ok(Some(path)) => {
                    self.observer.note(format_args!("pictures go through {}", path.display()))
                }
                Ok(None) => {}
                Err(error) => builder.warnings.push(format!("the model reads only text: {error}")),
            }
        }
        Ok(builder)
    }

    /// The model in `files` alone.
    pub(crate) fn bare_builder(&self, files: ModelFiles) -> Result<EngineBuilder> {
        let recipe = self.any_recipe()?.map(|it| it.0);
        let builder = EngineBuilder::new(files, recipe, self.base_skill.as_deref())?;
        Ok(EngineBuilder { memory_limit: self.memory, ..builder })
    }

    pub(crate) fn any_recipe(&self) -> Result<Option<Recipe>> {
        Error::check_input(self.quantise.is_none() || self.recipe.is_none(), || {
            "give `quantise` or `recipe`, not both".into()
        })?;
        Ok(self.recipe.or(self.quantise.map(Recipe::from)))
    }

    /// An engine for one sequence, unless `parallel` is set.
    pub(crate) fn config(&self, builder: &EngineBuilder, head: Head) -> EngineConfig {
        let context = match self.context {
            None => builder.context_up_to(EngineConfig::DEFAULT_CONTEXT),
            Some(0) => builder.blueprint.architecture.context,
            Some(tokens) => tokens,
        };
        EngineConfig {
            least_context: self.least_context,
            cache_type: self.cache_type,
            draft: self.draft,
            draft_tokens: self.draft_tokens,
            sequences: self.parallel.unwrap_or(1),
            cache_tokens: self.cache_tokens,
            ..EngineConfig::new(head, self.precision, context)
        }
    }
}
