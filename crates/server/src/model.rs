//! The model that is served, and what the request handlers know of it.

use std::sync::{Arc, OnceLock};

use axum::http::StatusCode;
use quantmill_engine::vision::PictureReader;
use quantmill_engine::{Adaptation, Engine, SamplingOptions};
use quantmill_text::reply::{GrammarCompiler, Guide, MarkerTokens};
use quantmill_text::{ReplySpec, Template, Tokenizer};

use crate::error::{Error, Result};

/// A loaded model.
pub struct Model {
    /// An engine with [`quantmill_engine::Head::SampleProcessed`].
    pub engine: Engine,
    /// Its tokenizer.
    pub tokenizer: Arc<Tokenizer>,
    /// The chat template. Without one, only raw prompts work.
    pub template: Option<Template>,
    /// What requests call the base model. Skills and adapters go by their own names.
    pub name: String,
    /// The sampling settings of a request that chooses none.
    pub sampling: SamplingOptions,
}

/// A [`Model`] without its engine, which belongs to the worker's thread.
pub struct ServedModel {
    pub tokenizer: Arc<Tokenizer>,
    pub sampling: SamplingOptions,
    pub template: Option<Template>,
    pub names: Vec<(String, Adaptation)>,
    pub context: usize,
    pub vocabulary: usize,
    pub markers: MarkerTokens,
    /// It is there if the model reads pictures.
    pub picture_reader: Option<PictureReader>,
    /// Built on first use, since that takes about a second.
    grammars: OnceLock<Result<GrammarCompiler>>,
}

impl Model {
    /// Every name that a request's `model` field may have, with what it selects. The first is the
    /// default.
    pub fn names(&self) -> Vec<(String, Adaptation)> {
        let base = (self.name.clone(), Adaptation::BASE);
        [base].into_iter().chain(self.engine.adaptations().each()).collect()
    }

    pub(crate) fn split(self) -> (Engine, ServedModel) {
        let names = self.names();
        let Self { engine, tokenizer, template, sampling, .. } = self;
        let markers = template.as_ref().map(|template| MarkerTokens::new(&tokenizer, template));
        let markers = markers.unwrap_or_default();
        let (context, vocabulary) = (engine.limits().context, engine.vocabulary());
        let (picture_reader, grammars) = (engine.picture_reader().cloned(), OnceLock::new());
        (
            engine,
            ServedModel {
                tokenizer,
                sampling,
                template,
                names,
                context,
                vocabulary,
                markers,
                picture_reader,
                grammars,
            },
        )
    }
}

impl ServedModel {
    pub fn find(&self, name: Option<&str>) -> Result<&(String, Adaptation)> {
        let found = self.names.iter().find(|(known, _)| name.is_none_or(|name| name == known));
        found.ok_or_else(|| {
            let known: Vec<_> = self.names.iter().map(|(known, _)| &**known).collect();
            let (name, known) = (name.unwrap_or(""), known.join(", "));
            let message = format!("there is no model `{name}`; this server has {known}");
            Error::new(StatusCode::NOT_FOUND, message).with_code("model_not_found")
        })
    }

    /// The bytes that a token adds to a reply.
    pub fn bytes(&self, token: u32) -> &[u8] {
        self.markers.token_bytes(&self.tokenizer, token)
    }

    /// The bytes that stand for a token in a raw prompt, where control tokens are spelled out.
    pub fn spelling(&self, token: u32) -> &[u8] {
        self.tokenizer.control_spelling(token).map_or_else(|| self.bytes(token), str::as_bytes)
    }

    /// The spelling of each token of a raw prompt, less the space that SentencePiece adds before it.
    pub fn spellings(&self, prompt: &[u32]) -> impl Iterator<Item = &[u8]> {
        let first_word = prompt.iter().position(|&id| Some(id) != self.tokenizer.bos());
        prompt.iter().enumerate().map(move |(at, &id)| match self.spelling(id) {
            [b' ', ..] if Some(at) == first_word => self.tokenizer.first_token_bytes(id),
            spelling => spelling,
        })
    }

    /// The raw prompt that has these tokens.
    pub fn detokenize(&self, prompt: &[u32]) -> String {
        String::from_utf8_lossy(&Vec::from_iter(self.spellings(prompt).flatten().copied())).into()
    }

    pub fn guide(&self, spec: &ReplySpec) -> Result<Guide> {
        let grammars = self.grammars.get_or_init(|| {
            let tokens = (0..self.vocabulary as u32).map(|token| self.bytes(token));
            Ok(GrammarCompiler::new(tokens, self.tokenizer.end_tokens())?)
        });
        Ok(grammars.as_ref().map_err(Error::clone)?.guide(spec)?)
    }
}
