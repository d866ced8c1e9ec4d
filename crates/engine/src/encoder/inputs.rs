//! The host's work before and after an encoder's program: from texts to inputs, and from rows to
//! embeddings and scores.

use std::borrow::Cow;
use std::ops::Range;

use quantmill_models::encoder::{Pooling, Stages};
use quantmill_text::{EncoderTokenizer, LengthLimit, Truncation, TypedIds};
use rayon::prelude::*;

use crate::{Error, Result};

/// An encoder without its weights.
pub struct EncoderSpec {
    pub(super) tokenizer: EncoderTokenizer,
    pub(super) stages: Stages,
    pub(super) vocabulary: usize,
    /// The most tokens of one input.
    pub context: usize,
    /// The width of its rows.
    pub width: usize,
}

/// One text or pair that is known to fit the model.
#[derive(Clone, Debug)]
pub struct EncoderInput {
    pub(super) tokens: TypedIds,
    /// The tokens whose hidden states are averaged.
    pub(super) pooled: Range<usize>,
}

/// How texts become inputs.
#[derive(Clone, Debug, Default)]
pub struct InputOptions {
    /// Which of the model's prompts goes before each text, in place of its default.
    pub prompt_name: Option<String>,
    /// An input is cut to this many tokens, or to the context if that is less. Without it, one that
    /// is too long is an error.
    pub truncate_to: Option<usize>,
}

impl EncoderInput {
    /// Its length, special tokens included.
    pub fn tokens(&self) -> usize {
        self.tokens.ids.len()
    }
}

impl EncoderSpec {
    /// Whether it scores pairs, and does not embed.
    pub fn is_reranker(&self) -> bool {
        self.stages.scoring.is_some()
    }

    /// The length of an embedding, unless a request asks for a shorter one.
    pub fn dimensions(&self) -> usize {
        self.stages.dimensions.map_or(self.width, |kept| kept.get().min(self.width))
    }

    /// An embedder's input for each text.
    pub fn texts(&self, texts: &[String], options: &InputOptions) -> Result<Vec<EncoderInput>> {
        let (prompt, limit) = (self.prompt(options)?, self.limit(options));
        let has_prompt = self.stages.pooling == Pooling::MeanAfterPrompt && !prompt.is_empty();
        let skipped =
            if has_prompt { self.tokenizer.prompt_tokens(&self.cased(prompt))? } else { 0 };
        each(texts, |text| {
            let tokens = self.tokenizer.encode(&self.cased(&format!("{prompt}{text}")), limit)?;
            self.input(tokens, skipped)
        })
    }

    /// A reranker's input for each document.
    pub fn pairs(
        &self,
        query: &str,
        documents: &[String],
        options: &InputOptions,
    ) -> Result<Vec<EncoderInput>> {
        let (query, limit) = (format!("{}{query}", self.prompt(options)?), self.limit(options));
        let query = self.cased(&query);
        each(documents, |document| {
            self.input(self.tokenizer.encode_pair(&query, &self.cased(document), limit)?, 0)
        })
    }

    /// An input for each list of ids, which gets no prompt and no special tokens.
    pub fn ids(&self, lists: &[Vec<u32>], options: &InputOptions) -> Result<Vec<EncoderInput>> {
        let limit = self.limit(options);
        each(lists, |ids| {
            if ids.len() > limit.tokens && limit.truncation.is_none() {
                return Err(Error::PromptTooLong { tokens: ids.len(), context: limit.tokens });
            }
            let ids = limit.keep(ids, limit.tokens).to_vec();
            self.input(TypedIds { types: vec![0; ids.len()], ids }, 0)
        })
    }

    /// The first `dimensions` of an embedder's row, normalised if the model does that.
    pub fn embedding(&self, mut row: Vec<f32>, dimensions: Option<usize>) -> Result<Vec<f32>> {
        row.truncate(dimensions.unwrap_or(self.width));
        let length = row.iter().map(|&it| f64::from(it).powi(2)).sum::<f64>().sqrt();
        if !length.is_finite() {
            return Err(Error::EmbeddingNotFinite);
        }
        if self.stages.normalises {
            let scale = length.max(1e-12).recip() as f32;
            row.iter_mut().for_each(|element| *element *= scale);
        }
        // sentence-transformers does not normalise again after its own `truncate_dim`.
        row.truncate(self.dimensions());
        Ok(row)
    }

    /// The relevance that a reranker's row stands for.
    pub fn score(&self, row: &[f32]) -> Result<f32> {
        let logit = row[0] - row.get(1).unwrap_or(&0.0);
        if !logit.is_finite() {
            return Err(Error::NotFinite);
        }
        let sigmoid = self.stages.scoring.as_ref().is_some_and(|scoring| scoring.sigmoid);
        Ok(if sigmoid { (1.0 + (-logit).exp()).recip() } else { logit })
    }

    fn prompt(&self, options: &InputOptions) -> Result<&str> {
        let Some(name) = &options.prompt_name else { return Ok(&self.stages.default_prompt) };
        let prompts = &self.stages.prompts;
        prompts.get(name).map(String::as_str).ok_or_else(|| {
            let known = Vec::from_iter(prompts.keys().map(String::as_str)).join(", ");
            let known = if known.is_empty() { "none" } else { &known };
            Error::Request(format!("the model has no prompt `{name}`; it has {known}"))
        })
    }

    fn limit(&self, options: &InputOptions) -> LengthLimit {
        let tokens = options.truncate_to.unwrap_or(self.context).min(self.context);
        let side = if self.stages.truncates_start { Truncation::Start } else { Truncation::End };
        LengthLimit { tokens, truncation: options.truncate_to.map(|_| side) }
    }

    fn cased<'a>(&self, text: &'a str) -> Cow<'a, str> {
        if self.stages.lowercase { text.to_lowercase().into() } else { text.into() }
    }

    /// A mean leaves out the first `skipped` tokens.
    fn input(&self, tokens: TypedIds, skipped: usize) -> Result<EncoderInput> {
        let (length, vocabulary) = (tokens.ids.len(), self.vocabulary);
        let last =
            length.checked_sub(1).ok_or_else(|| Error::Request("it has no tokens".into()))?;
        if let Some(id) = tokens.ids.iter().find(|&&id| id as usize >= vocabulary) {
            return Err(Error::Request(format!(
                "token {id} is outside the model's {vocabulary} tokens"
            )));
        }
        let pooled = match self.stages.pooling {
            Pooling::Mean | Pooling::MeanAfterPrompt => skipped.min(last)..length,
            Pooling::First => 0..1,
            Pooling::Last => last..length,
        };
        Ok(EncoderInput { tokens, pooled })
    }
}

/// Makes the inputs on all cores. An error names the first item that fails.
fn each<T: Sync>(
    items: &[T],
    input: impl Fn(&T) -> Result<EncoderInput> + Sync + Send,
) -> Result<Vec<EncoderInput>> {
    let inputs: Vec<_> = items.par_iter().map(input).collect();
    let named = |(index, input): (usize, Result<_>)| {
        input.map_err(|error| Error::EncoderInput { index, error: Box::new(error) })
    };
    inputs.into_iter().enumerate().map(named).collect()
}
