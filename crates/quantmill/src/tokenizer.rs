//! A model's tokenizer, without its weights.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use quantmill_files::{Checkpoint, ModelFiles};
use quantmill_text::{self as text, Template};

use crate::source::{self, Need};
use crate::{Error, Observer, Result};

/// Turns text into token ids. Clones share it.
#[derive(Clone)]
pub struct Tokenizer(pub(crate) Arc<text::Tokenizer>);

impl Tokenizer {
    /// Opens that of a model, by its path or its hub id. A checkpoint's weights are not downloaded.
    pub fn open(model: impl AsRef<Path>, observer: &Observer) -> Result<Self> {
        let path = source::resolve(model.as_ref(), Need::Tokenizer, observer)?;
        let tokenizer = match ModelFiles::is_checkpoint(&path) {
            true => text::Tokenizer::from_folder(Checkpoint::folder_of(&path)),
            false => text::Tokenizer::of(&ModelFiles::open(&path)?),
        };
        Ok(Self(tokenizer.map_err(Error::of_model)?.into()))
    }

    /// Warnings from reading it, which should be shown to the user.
    pub fn warnings(&self) -> &[String] {
        self.0.warnings()
    }

    /// The token that the model wants before a text, if it wants one.
    pub fn bos(&self) -> Option<u32> {
        self.0.bos()
    }

    /// The tokens of a text, after [`Self::bos`]. Spellings of control tokens become those tokens.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.0.encode(text).map_err(Error::of_input)
    }

    /// The tokens of a text alone, in which spellings of control tokens stay text.
    pub fn encode_plain(&self, text: &str) -> Result<Vec<u32>> {
        self.0.encode_plain(text).map_err(Error::of_input)
    }

    /// The text and the tokens that transformers makes of `{"messages": [...], "tools": [...]}`, with
    /// the model's chat template or with this one.
    pub fn render(&self, chat: &str, template: Option<&str>) -> Result<(String, Vec<u32>)> {
        let template = template.map_or_else(|| self.0.template(), Template::new);
        let prompt = self.0.encode_chat(&template.map_err(Error::of_model)?, chat);
        prompt.map(|it| (it.text, it.ids)).map_err(Error::of_input)
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tokenizer").field("tokens", &self.0.vocab_size()).finish_non_exhaustive()
    }
}
