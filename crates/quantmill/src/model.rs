//! Language models, from a path to a stream of text.

use std::fmt;
use std::path::{Path, PathBuf};

use quantmill_engine::{
    Completion, CompletionRequest, Engine, EngineBuilder, EngineConfig, Head, PreparedPrompt,
    Prompter, SamplingOptions, drafters_beside,
};
use quantmill_text::Chat;

use crate::{
    CacheType, Device, Draft, Error, ErrorKind, Finish, Format, GenerateOptions, Precision, Result,
};

/// A language model on a device, with its tokenizer and a KV cache for one conversation.
///
/// The prefix that a prompt shares with the last prompt and its completion is not computed again.
///
/// ```
/// use quantmill::{Device, Message, Model};
///
/// # let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/llama/model.gguf");
/// let mut model = Model::load(&Device::open("cpu")?, path)?;
/// let mut options = model.default_options();
/// options.max_tokens = Some(16);
/// for piece in model.chat(&[Message::user("Hello")], &options)? {
///     print!("{}", piece?);
/// }
/// # Ok::<(), quantmill::Error>(())
/// ```
pub struct Model {
    engine: Engine,
    prompter: Prompter,
    sampling: SamplingOptions,
    warnings: Vec<String>,
    placement: String,
}

/// Settings for [`Model::load_with`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ModelOptions {
    /// Tokens of prompt and completion together. The default is 4,096, or the model's if that is
    /// less.
    pub context: Option<usize>,
    /// The format to quantise the weights to while loading.
    pub quantise: Option<Format>,
    /// The precision of the arithmetic.
    pub precision: Precision,
    /// The format of the KV cache.
    pub cache_type: CacheType,
    /// The most memory to use on the device, or on each GPU of several, in bytes.
    pub memory: Option<usize>,
    /// The skills of a CMF file to load beside its base model, for [`GenerateOptions::skill`].
    pub skills: Vec<String>,
    /// The LoRA adapters to load beside it, for [`GenerateOptions::adapter`].
    pub adapters: Vec<Adapter>,
    /// Where the drafts of speculative decoding come from.
    pub draft: Draft,
    /// A drafter, or a smaller model with the same vocabulary, in place of the model's own MTP
    /// block or a file `mtp-*.gguf` beside it. It needs [`Draft::Auto`] or [`Draft::Model`].
    pub draft_model: Option<PathBuf>,
    /// The most tokens that are drafted for one step, up to 64. The default is 7. In a recurrent
    /// model that is the limit, and the default is 4.
    pub draft_tokens: Option<usize>,
}

/// A LoRA adapter to load: a PEFT folder or a GGUF file. It is never merged into the model.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Adapter {
    /// What [`GenerateOptions::adapter`] calls it.
    pub name: String,
    /// The path of its folder or file.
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

/// One turn of a chat. Spellings of control tokens within it stay text.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    role: &'static str,
    content: String,
}

impl Message {
    /// Instructions for the whole chat.
    pub fn system(content: impl Into<String>) -> Self {
        Self { role: "system", content: content.into() }
    }

    /// What the user says.
    pub fn user(content: impl Into<String>) -> Self {
        Self { role: "user", content: content.into() }
    }

    /// What the model said earlier.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self { role: "assistant", content: content.into() }
    }
}

impl Model {
    /// Loads a GGUF or CMF file, a checkpoint folder or a safetensors file. Any shard stands for
    /// all. A model that does not fit is refused before anything is loaded.
    pub fn load(device: &Device, path: impl AsRef<Path>) -> Result<Self> {
        Self::load_with(device, path, &ModelOptions::default())
    }

    /// Like [`Self::load`], with settings.
    pub fn load_with(
        device: &Device,
        path: impl AsRef<Path>,
        options: &ModelOptions,
    ) -> Result<Self> {
        let mut builder = EngineBuilder::open(path.as_ref(), options.quantise.map(Into::into))?;
        builder.memory_limit = options.memory;
        let tokenizer = builder.tokenizer()?;
        let mut warnings = [tokenizer.warnings(), &builder.warnings].concat();
        if let Some(drafter) = &options.draft_model {
            if matches!(options.draft, Draft::Off | Draft::Ngram) {
                let problem = "`draft_model` needs `Draft::Auto` or `Draft::Model`";
                return Err(Error::new(ErrorKind::Input, problem));
            }
            builder.add_drafter(drafter)?;
        }
        warnings.extend(builder.find_drafter(options.draft, || drafters_beside(path.as_ref()))?);
        options.skills.iter().try_for_each(|id| builder.add_skill(id))?;
        for Adapter { name, path, scale } in &options.adapters {
            builder.add_adapter(name, path, *scale)?;
        }
        let context =
            options.context.unwrap_or(builder.context_up_to(EngineConfig::DEFAULT_CONTEXT));
        let config = EngineConfig {
            cache_type: options.cache_type,
            draft: options.draft,
            draft_tokens: options.draft_tokens,
            ..EngineConfig::new(Head::SampleProcessed, options.precision, context)
        };
        let placed = device.place(&builder, config)?;
        let placement = placed.to_string();
        let engine = builder.build_placed(placed, |_| {})?.engine;
        let prompter = Prompter::new(tokenizer, engine.vocabulary());
        Ok(Self { engine, prompter, sampling: builder.sampling, warnings, placement })
    }

    /// One line that says which device holds what.
    pub fn placement(&self) -> &str {
        &self.placement
    }

    /// The default options, with the sampling settings that the model's files state.
    pub fn default_options(&self) -> GenerateOptions {
        GenerateOptions::with_defaults_of(&self.sampling)
    }

    /// The most tokens of prompt and completion together.
    pub fn context(&self) -> usize {
        self.engine.limits().context
    }

    /// Warnings from loading the model, which should be shown to the user.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Generates the assistant's reply to a chat, using the model's chat template.
    pub fn chat(&mut self, messages: &[Message], options: &GenerateOptions) -> Result<Answer<'_>> {
        let mut chat = Chat::default();
        messages.iter().for_each(|message| chat.push(message.role, &message.content));
        self.prompter.check_template().map_err(Error::of_model)?;
        let prompt = self.prompter.chat(&chat, options.parsed_constraint()?);
        self.generate(prompt.map_err(|error| Error::new(ErrorKind::Input, error))?, options)
    }

    /// Continues a text. Spellings of control tokens within it become those tokens.
    pub fn complete(&mut self, text: &str, options: &GenerateOptions) -> Result<Answer<'_>> {
        let prompt = self.prompter.raw(text, options.parsed_constraint()?);
        self.generate(prompt.map_err(|error| Error::new(ErrorKind::Input, error))?, options)
    }

    fn generate(
        &mut self,
        prompt: PreparedPrompt,
        options: &GenerateOptions,
    ) -> Result<Answer<'_>> {
        let tokenizer = self.prompter.tokenizer();
        let mut generation = options.sampling().generation(tokenizer);
        generation.max_tokens = options.max_tokens.unwrap_or(usize::MAX);
        generation.seed = options.seed.unwrap_or(generation.seed);
        generation.processing.min_tokens = options.min_tokens;
        generation.end_tokens.extend(&options.stop_token_ids);
        let adaptation =
            self.engine.adaptation(options.skill.as_deref(), options.adapter.as_deref())?;
        let request = CompletionRequest { prompt, generation, adaptation, stop: &options.stop };
        Ok(Answer(Completion::new(&mut self.engine, tokenizer, request)?))
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model").field("context", &self.context()).finish_non_exhaustive()
    }
}

/// A completion's text, piece by piece as it is generated. No piece splits a character. Dropping it
/// stops the generation.
pub struct Answer<'a>(Completion<'a>);

impl Answer<'_> {
    /// The tokens so far, an end token included.
    pub fn ids(&self) -> &[u32] {
        &self.0.stats.ids
    }

    /// What the model has reasoned so far in a chat. It is no part of the text.
    pub fn reasoning(&self) -> &str {
        &self.0.reasoning
    }

    /// Why the completion ended, once it has.
    pub fn finish(&self) -> Option<Finish> {
        self.0.stats.finish
    }
}

impl Iterator for Answer<'_> {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Self::Item> {
        Some(self.0.next()?.map_err(Error::from))
    }
}

impl fmt::Debug for Answer<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Answer").field("ids", &self.ids()).field("finish", &self.finish()).finish()
    }
}
