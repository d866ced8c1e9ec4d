//! What is served, and all that the request handlers know of it.

use std::sync::OnceLock;

use axum::http::StatusCode;
use quantmill_engine::{Adaptation, Engine};
use quantmill_text::reply::{Form, Grammars, Guide};
use quantmill_text::{Template, Tokenizer};

use crate::error::{Error, Result};

/// A loaded model.
pub struct Model {
    /// Built with the processed head.
    pub engine: Engine,
    /// Its tokenizer.
    pub tokenizer: Tokenizer,
    /// Without one it only continues texts.
    pub template: Option<Template>,
    /// What a request's `model` can name. The first is the default.
    pub names: Vec<(String, Adaptation)>,
}

/// A model but for its engine, which belongs to the worker's thread.
pub struct Served {
    pub tokenizer: Tokenizer,
    pub template: Option<Template>,
    pub names: Vec<(String, Adaptation)>,
    pub context: usize,
    pub vocabulary: usize,
    /// The control tokens that mark reasoning and calls, with their spellings.
    marks: Vec<(u32, &'static str)>,
    /// Made on first use, since that takes a second.
    grammars: OnceLock<Result<Grammars>>,
}

impl Model {
    pub(crate) fn divide(self) -> (Engine, Served) {
        let Self { engine, tokenizer, template, names } = self;
        let marks = template.iter().flat_map(|template| template.dialect().marks());
        let marks = marks.filter_map(|mark| Some((tokenizer.control_token(mark)?, mark))).collect();
        let (context, vocabulary) = (engine.limits().context, engine.vocabulary());
        let grammars = OnceLock::new();
        (engine, Served { tokenizer, template, names, context, vocabulary, marks, grammars })
    }
}

impl Served {
    pub fn find(&self, name: Option<&str>) -> Result<&(String, Adaptation)> {
        let found = self.names.iter().find(|(known, _)| name.is_none_or(|name| name == known));
        found.ok_or_else(|| {
            let known: Vec<_> = self.names.iter().map(|(known, _)| &**known).collect();
            let (name, known) = (name.unwrap_or(""), known.join(", "));
            let message = format!("there is no model `{name}`; this server has {known}");
            Error::new(StatusCode::NOT_FOUND, message).with_code("model_not_found")
        })
    }

    /// What a token adds to a reply.
    pub fn bytes(&self, token: u32) -> &[u8] {
        match self.marks.iter().find(|&&(mark, _)| mark == token) {
            Some((_, spelling)) => spelling.as_bytes(),
            None => self.tokenizer.token_bytes(token),
        }
    }

    pub fn guide(&self, form: &Form) -> Result<Guide> {
        let grammars = self.grammars.get_or_init(|| {
            let tokens = (0..self.vocabulary as u32).map(|token| self.bytes(token));
            Ok(Grammars::new(tokens, self.tokenizer.end_tokens())?)
        });
        Ok(grammars.as_ref().map_err(Error::clone)?.compile(form)?)
    }
}
