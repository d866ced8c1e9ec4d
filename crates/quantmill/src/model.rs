//! Language models, from a path to a stream of text.

use std::fmt;
use std::path::{Path, PathBuf};

use quantmill_engine::{
    Completion, CompletionRequest, Engine, EngineBuilder, EngineConfig, GenerationConfig,
    LogitProcessing, Sampling,
};
use quantmill_text::{Chat, Tokenizer};

use crate::{Device, Error, ErrorKind, Finish, Format, Precision, Result};

/// A language model on a device, with its tokenizer and a KV cache for one conversation.
///
/// The prefix that a prompt shares with the last prompt and its completion is not computed again.
///
/// ```
/// use quantmill::{Device, GenerateOptions, Message, Model};
///
/// # let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/llama/model.gguf");
/// let mut model = Model::load(&Device::open("cpu")?, path)?;
/// let mut options = GenerateOptions::default();
/// options.max_tokens = Some(16);
/// for piece in model.chat(&[Message::user("Hello")], &options)? {
///     print!("{}", piece?);
/// }
/// # Ok::<(), quantmill::Error>(())
/// ```
pub struct Model {
    engine: Engine,
    tokenizer: Tokenizer,
    warnings: Vec<String>,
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
    /// The most device memory to use, in bytes.
    pub memory: Option<usize>,
    /// The skills of a CMF file to load beside its base model, for [`GenerateOptions::skill`].
    pub skills: Vec<String>,
    /// The LoRA adapters to load beside it, for [`GenerateOptions::adapter`].
    pub adapters: Vec<Adapter>,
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

/// How a completion is sampled. Logits are divided by the temperature, then cut by top-k, top-p and
/// min-p.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GenerateOptions {
    /// The most tokens in the completion. By default only the context limits it.
    pub max_tokens: Option<usize>,
    /// 0 always takes the likeliest token. The default is 0.8.
    pub temperature: f32,
    /// Keep this many of the likeliest tokens, or all if it is 0. The default is 40.
    pub top_k: u32,
    /// Keep the fewest tokens that have this much probability. The default is 0.95.
    pub top_p: f32,
    /// Keep tokens with this fraction of the likeliest one's probability. The default is 0.05.
    pub min_p: f32,
    /// The sampling seed. By default each completion has a new one.
    pub seed: Option<u64>,
    /// The completion ends before the first of these strings.
    pub stop: Vec<String>,
    /// Which of [`ModelOptions::skills`] to use. Switching loads nothing.
    pub skill: Option<String>,
    /// Which of [`ModelOptions::adapters`] to use. Switching loads nothing.
    pub adapter: Option<String>,
}

impl Default for GenerateOptions {
    fn default() -> Self {
        let Sampling { temperature, top_k, top_p, min_p, .. } = GenerationConfig::DEFAULT_SAMPLING;
        Self {
            max_tokens: None,
            temperature,
            top_k,
            top_p,
            min_p,
            seed: None,
            stop: vec![],
            skill: None,
            adapter: None,
        }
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
        let warnings = [tokenizer.warnings(), &builder.warnings].concat();
        options.skills.iter().try_for_each(|id| builder.add_skill(id))?;
        for Adapter { name, path, scale } in &options.adapters {
            builder.add_adapter(name, path, *scale)?;
        }
        let context =
            options.context.unwrap_or(builder.context_up_to(EngineConfig::DEFAULT_CONTEXT));
        let processing = LogitProcessing::default().suppressing(tokenizer.suppressed_tokens());
        let config = EngineConfig::new(processing.head(), options.precision, context);
        let engine = builder.build(&config, device.0.clone(), |_| {})?.engine;
        Ok(Self { engine, tokenizer, warnings })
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
        let template = self.tokenizer.template().map_err(Error::of_model)?;
        let prompt = self.tokenizer.encode_chat(&template, &chat);
        let prompt = prompt.map_err(|error| Error::new(ErrorKind::Input, error))?;
        self.generate(prompt.ids, true, options)
    }

    /// Continues a text. Spellings of control tokens within it become those tokens.
    pub fn complete(&mut self, text: &str, options: &GenerateOptions) -> Result<Answer<'_>> {
        let prompt =
            self.tokenizer.encode(text).map_err(|error| Error::new(ErrorKind::Input, error))?;
        self.generate(prompt, false, options)
    }

    fn generate(
        &mut self,
        prompt: Vec<u32>,
        is_chat: bool,
        options: &GenerateOptions,
    ) -> Result<Answer<'_>> {
        let GenerateOptions { max_tokens, temperature, top_k, top_p, min_p, seed, .. } = *options;
        let generation = GenerationConfig {
            max_tokens: max_tokens.unwrap_or(usize::MAX),
            sampling: Sampling { temperature, top_k, top_p, min_p, seed: 0 },
            seed: seed.unwrap_or_else(|| fastrand::u64(..)),
            end_tokens: self.tokenizer.end_tokens().into(),
            processing: LogitProcessing::default().suppressing(self.tokenizer.suppressed_tokens()),
        };
        let adaptation =
            self.engine.adaptation(options.skill.as_deref(), options.adapter.as_deref())?;
        let request =
            CompletionRequest { prompt, is_chat, generation, adaptation, stop: &options.stop };
        Ok(Answer(Completion::new(&mut self.engine, &self.tokenizer, request)?))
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
