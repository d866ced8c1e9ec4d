//! From texts and chats to prompts. It needs no device, so a model has it before it is loaded.

use std::sync::{Arc, Mutex, PoisonError};

use quantmill_engine::vision::{self, PictureReader};
use quantmill_engine::{GenerationConfig, PreparedPrompt, Prompter};
use quantmill_graph::TOP_LOG_PROBS_WIDTH;
use quantmill_text::ReplyOptions;

use super::message;
use crate::{Error, GenerateOptions, Message, Picture, Result, Tokenizer};

pub struct Prompts {
    pub tokenizer: Tokenizer,
    pub picture_reader: Option<PictureReader>,
    pub prompter: Prompter,
    /// The pictures of the last chat, resized. Its next turn has them again.
    resized: Mutex<Vec<(Picture, vision::Picture)>>,
}

impl Prompts {
    pub fn new(prompter: Prompter, picture_reader: Option<PictureReader>) -> Self {
        let tokenizer = Tokenizer(Arc::clone(prompter.tokenizer()));
        Self { tokenizer, picture_reader, prompter, resized: Mutex::default() }
    }

    pub fn of_tokens(&self, ids: &[u32], options: &GenerateOptions) -> Result<PreparedPrompt> {
        let is_plain = options.tools.is_empty() && options.reasoning.is_none();
        Error::check_input(is_plain, || "tools and reasoning need a chat".into())?;
        self.prompter.tokens(ids.into(), options.parsed_constraint()?).map_err(Error::of_input)
    }

    pub fn of_chat(
        &self,
        messages: &[Message],
        options: &GenerateOptions,
    ) -> Result<PreparedPrompt> {
        let chat = message::chat(messages, options)?;
        let pictures = self.resize(messages.iter().flat_map(|message| &message.pictures))?;
        let pictures = self.picture_reader.as_ref().map(|reader| (reader, &pictures[..]));
        let reply = ReplyOptions {
            tool_choice: options.tool_choice.clone(),
            constraint: options.parsed_constraint()?,
            ..ReplyOptions::default()
        };
        self.prompter.template().map_err(Error::of_model)?;
        self.prompter.chat(&chat, pictures, &reply).map_err(Error::of_input)
    }

    /// The engine's form of `options`, if they are valid.
    pub fn generation(&self, options: &GenerateOptions) -> Result<GenerationConfig> {
        Error::check_input(options.logprobs.is_none_or(|top| top < TOP_LOG_PROBS_WIDTH), || {
            format!("logprobs lists at most {} tokens", TOP_LOG_PROBS_WIDTH - 1)
        })?;
        let mut generation = options.sampling().generation(&self.tokenizer.0);
        generation.max_tokens = options.max_tokens.unwrap_or(usize::MAX);
        generation.seed = options.seed.unwrap_or(generation.seed);
        generation.end_tokens.extend(&options.stop_token_ids);
        generation.processing.min_tokens = options.min_tokens;
        generation.problem().map_or(Ok(generation), |problem| Err(Error::of_input(problem)))
    }

    fn resize<'a>(&self, given: impl Iterator<Item = &'a Picture>) -> Result<Vec<vision::Picture>> {
        let cache = || self.resized.lock().unwrap_or_else(PoisonError::into_inner);
        let known = cache().clone();
        let resize = |picture: &Picture| {
            let advice = "pictures need a model with a vision tower, loaded with `pictures` set";
            let reader = self.picture_reader.as_ref().ok_or_else(|| Error::of_input(advice))?;
            let found = known.iter().find(|it| it.0.is_clone_of(picture)).cloned();
            found.map_or_else(|| Ok((picture.clone(), reader.read(picture.image())?)), Ok)
        };
        let pictures = given.map(resize).collect::<Result<Vec<_>>>()?;
        cache().clone_from(&pictures);
        Ok(pictures.into_iter().map(|it| it.1).collect())
    }
}
