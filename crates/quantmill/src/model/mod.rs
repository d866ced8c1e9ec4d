//! Language models, from a path to a stream of text.

mod answer;
mod decoding;
mod load;
mod message;

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use quantmill_engine::vision::PictureReader;
use quantmill_engine::{Adaptations, PreparedPrompt, Prompter, SamplingOptions};
use quantmill_graph::TOP_LOG_PROBS_WIDTH;
use quantmill_text::{ReplyOptions, Tokenizer};

pub use self::answer::{Answer, AnswerStats, LogProbs};
pub use self::decoding::EngineThread;
pub use self::load::{Adapter, ModelOptions};
pub use self::message::{Message, Tool, ToolCall};
use crate::{Error, GenerateOptions, Result};

/// A language model on a device, with its tokenizer and its KV cache.
///
/// Threads may share it. All answers that are under way, from one thread or from many, are batched
/// step by step. A prefix that a prompt shares with an earlier one is not computed again.
///
/// ```
/// use quantmill::{Device, Message, Model};
///
/// # let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/llama/model.gguf");
/// let model = Model::load(&Device::open("cpu")?, path)?;
/// let mut options = model.default_options();
/// options.max_tokens = Some(16);
/// for piece in model.chat(&[Message::user("Hello")], &options)? {
///     print!("{}", piece?);
/// }
/// # Ok::<(), quantmill::Error>(())
/// ```
pub struct Model {
    thread: Arc<EngineThread>,
    prompter: Mutex<Prompter>,
    tokenizer: Arc<Tokenizer>,
    picture_reader: Option<PictureReader>,
    adaptations: Adaptations,
    context: usize,
    vocabulary: usize,
    sampling: SamplingOptions,
    warnings: Vec<String>,
    placement: String,
}

impl Model {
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
        self.context
    }

    /// Warnings from loading the model, which should be shown to the user.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Starts the assistant's reply to a chat, using the model's chat template.
    pub fn chat(&self, messages: &[Message], options: &GenerateOptions) -> Result<Answer<'static>> {
        self.generate(self.chat_prompt(messages, options)?, options)
    }

    /// Starts to continue a text. Spellings of control tokens within it become those tokens.
    pub fn complete(&self, text: &str, options: &GenerateOptions) -> Result<Answer<'static>> {
        self.complete_tokens(&self.tokenize(text)?, options)
    }

    /// Starts to continue these tokens, to which nothing is added.
    pub fn complete_tokens(
        &self,
        ids: &[u32],
        options: &GenerateOptions,
    ) -> Result<Answer<'static>> {
        let is_plain = options.tools.is_empty() && options.reasoning.is_none();
        Error::check_input(is_plain, || "tools and reasoning need a chat".into())?;
        let prompt = self.prompter().tokens(ids.into(), options.parsed_constraint()?);
        self.generate(prompt.map_err(Error::of_input)?, options)
    }

    /// The tokens that [`Self::complete`] makes of a text, with any BOS token that the model wants.
    pub fn tokenize(&self, text: &str) -> Result<Vec<u32>> {
        self.tokenizer.encode(text).map_err(Error::of_input)
    }

    /// The tokens that [`Self::chat`] makes of a chat.
    pub fn tokenize_chat(
        &self,
        messages: &[Message],
        options: &GenerateOptions,
    ) -> Result<Vec<u32>> {
        Ok(self.chat_prompt(messages, options)?.ids)
    }

    /// The text of these tokens. Control tokens add none.
    pub fn detokenize(&self, ids: &[u32]) -> Result<String> {
        let (largest, count) = (ids.iter().copied().max().unwrap_or(0), self.vocabulary);
        Error::check_input((largest as usize) < count, || {
            format!("token {largest} is outside the model's {count} tokens")
        })?;
        Ok(self.tokenizer.decode(ids))
    }

    fn prompter(&self) -> MutexGuard<'_, Prompter> {
        self.prompter.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn chat_prompt(
        &self,
        messages: &[Message],
        options: &GenerateOptions,
    ) -> Result<PreparedPrompt> {
        let chat = message::chat(messages, options)?;
        let read = |picture: &crate::Picture| {
            let advice = "pictures need a model with a vision tower, loaded with `pictures` set";
            let reader = self.picture_reader.as_ref().ok_or_else(|| Error::of_input(advice))?;
            Ok(reader.read(picture.image())?)
        };
        let pictures = messages.iter().flat_map(|message| &message.pictures).map(read);
        let pictures = pictures.collect::<Result<Vec<_>>>()?;
        let pictures = self.picture_reader.as_ref().map(|reader| (reader, &pictures[..]));
        let reply = ReplyOptions {
            tool_choice: options.tool_choice.clone(),
            constraint: options.parsed_constraint()?,
            ..ReplyOptions::default()
        };
        let mut prompter = self.prompter();
        prompter.check_template().map_err(Error::of_model)?;
        prompter.reply_to(&chat, pictures, &reply).map_err(Error::of_input)
    }

    fn generate(
        &self,
        prompt: PreparedPrompt,
        options: &GenerateOptions,
    ) -> Result<Answer<'static>> {
        Error::check_input(options.logprobs.is_none_or(|top| top < TOP_LOG_PROBS_WIDTH), || {
            format!("logprobs lists at most {} tokens", TOP_LOG_PROBS_WIDTH - 1)
        })?;
        let mut generation = options.sampling().generation(&self.tokenizer);
        generation.max_tokens = options.max_tokens.unwrap_or(usize::MAX);
        generation.seed = options.seed.unwrap_or(generation.seed);
        generation.end_tokens.extend(&options.stop_token_ids);
        generation.processing.min_tokens = options.min_tokens;
        let adaptation =
            self.adaptations.find(options.skill.as_deref(), options.adapter.as_deref())?;
        self.thread.answer(prompt, generation, adaptation, &options.stop, options.logprobs)
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model").field("context", &self.context()).finish_non_exhaustive()
    }
}
