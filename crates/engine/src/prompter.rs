//! Turns a chat or a text into a prompt, with what decodes and constrains its reply.

use std::sync::{Arc, OnceLock};

use quantmill_text::reply::{GrammarCompiler, Guide, MarkerTokens};
use quantmill_text::{Chat, Constraint, ReplyOptions, ReplySpec, Result, Template, Tokenizer};

use crate::vision::{Picture, PictureReader, PromptPictures};

/// Prepares the prompts of one model. It keeps what is slow to build from one to the next, and
/// threads may share it.
pub struct Prompter {
    tokenizer: Arc<Tokenizer>,
    /// The model's, which may be larger than the tokenizer's.
    vocabulary: usize,
    template: OnceLock<Template>,
    /// For raw prompts and for chats, whose replies spell different tokens.
    raw_grammars: OnceLock<GrammarCompiler>,
    chat_grammars: OnceLock<GrammarCompiler>,
}

/// A prompt that is ready for a request.
pub struct PreparedPrompt {
    /// Its tokens.
    pub ids: Vec<u32>,
    /// Where its pictures are.
    pub pictures: PromptPictures,
    /// What decodes its reply.
    pub spec: ReplySpec,
    /// What constrains its reply.
    pub guide: Option<Guide>,
}

impl Prompter {
    /// For a model with this tokenizer and this many logits.
    pub fn new(tokenizer: Tokenizer, vocabulary: usize) -> Self {
        let (template, raw_grammars, chat_grammars) = Default::default();
        Self { tokenizer: Arc::new(tokenizer), vocabulary, template, raw_grammars, chat_grammars }
    }

    /// The model's tokenizer.
    pub fn tokenizer(&self) -> &Arc<Tokenizer> {
        &self.tokenizer
    }

    /// Uses this chat template in place of the model's own.
    pub fn with_template(self, template: Template) -> Self {
        Self { template: template.into(), chat_grammars: OnceLock::new(), ..self }
    }

    /// The chat template. The model's own is compiled on first use.
    pub fn template(&self) -> Result<&Template> {
        get_or_make(&self.template, || self.tokenizer.template())
    }

    /// The prompt for the assistant's next message. The chat has a picture for each of its parts of
    /// the type `image_url`.
    pub fn chat(
        &self,
        chat: &Chat,
        pictures: Option<(&PictureReader, &[Picture])>,
        options: &ReplyOptions,
    ) -> Result<PreparedPrompt> {
        let texts = Vec::from_iter(pictures.iter().flat_map(|it| it.1).map(|it| it.text.clone()));
        let template = self.template()?;
        let (prompt, spec) = self.tokenizer.prepare_chat_with(template, chat, &texts, options)?;
        let markers = MarkerTokens::new(&self.tokenizer, template);
        let placed = pictures.map(|(reader, pictures)| reader.place(pictures, &prompt.pictures));
        let prepared = self.prepared(prompt.ids, spec, Some(markers))?;
        Ok(PreparedPrompt { pictures: placed.unwrap_or_default(), ..prepared })
    }

    /// The prompt that continues these tokens.
    pub fn tokens(&self, ids: Vec<u32>, constraint: Option<Constraint>) -> Result<PreparedPrompt> {
        self.prepared(ids, ReplySpec::completion(constraint, MarkerTokens::default()), None)
    }

    /// Only a chat has `markers`.
    fn prepared(
        &self,
        ids: Vec<u32>,
        spec: ReplySpec,
        markers: Option<MarkerTokens>,
    ) -> Result<PreparedPrompt> {
        let pictures = PromptPictures::default();
        if !spec.needs_guide() {
            return Ok(PreparedPrompt { ids, pictures, spec, guide: None });
        }
        let grammars = if markers.is_some() { &self.chat_grammars } else { &self.raw_grammars };
        let (tokenizer, markers) = (&*self.tokenizer, markers.unwrap_or_default());
        let tokens = (0..self.vocabulary as u32).map(|token| markers.token_bytes(tokenizer, token));
        let grammars =
            get_or_make(grammars, || GrammarCompiler::new(tokens, tokenizer.end_tokens()))?;
        Ok(PreparedPrompt { ids, pictures, guide: Some(grammars.guide(&spec)?), spec })
    }
}

/// A failure is not kept, so each caller gets its own error.
fn get_or_make<T>(slot: &OnceLock<T>, make: impl FnOnce() -> Result<T>) -> Result<&T> {
    match slot.get() {
        Some(made) => Ok(made),
        None => make().map(|made| slot.get_or_init(|| made)),
    }
}
