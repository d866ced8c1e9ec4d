//! Language models, from a path to a stream of text.

mod answer;
mod decoding;
mod load;
mod message;
mod options;
mod prompts;
mod scorer;

use std::fmt;
use std::sync::Arc;

use quantmill_engine::{Adaptations, PreparedPrompt, SamplingOptions};

pub use self::answer::{Answer, AnswerStats, LogProbs};
use self::decoding::EngineThread;
pub use self::load::{UnloadedModel, load_progress};
pub use self::message::{Message, Tool, ToolCall};
pub use self::options::{Adapter, ModelOptions};
use self::prompts::Prompts;
pub use self::scorer::Scorer;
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
    prompts: Prompts,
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
        self.generate(self.prompts.of_chat(messages, options)?, options)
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
        self.generate(self.prompts.of_tokens(ids, options)?, options)
    }

    /// The tokens that [`Self::complete`] makes of a text, with any BOS token that the model wants.
    pub fn tokenize(&self, text: &str) -> Result<Vec<u32>> {
        self.prompts.tokenizer.encode(text)
    }

    /// The tokens that [`Self::chat`] makes of a chat.
    pub fn tokenize_chat(
        &self,
        messages: &[Message],
        options: &GenerateOptions,
    ) -> Result<Vec<u32>> {
        Ok(self.prompts.of_chat(messages, options)?.ids)
    }

    /// The text of these tokens. Control tokens add none.
    pub fn detokenize(&self, ids: &[u32]) -> Result<String> {
        let (largest, count) = (ids.iter().copied().max().unwrap_or(0), self.vocabulary);
        Error::check_input((largest as usize) < count, || {
            format!("token {largest} is outside the model's {count} tokens")
        })?;
        Ok(self.prompts.tokenizer.0.decode(ids))
    }

    fn generate(
        &self,
        prompt: PreparedPrompt,
        options: &GenerateOptions,
    ) -> Result<Answer<'static>> {
        let generation = self.prompts.generation(options)?;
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
