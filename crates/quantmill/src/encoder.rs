//! Embedders and rerankers.

use std::fmt;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use quantmill_engine::encoder::{self, EncoderBuilder, EncoderInput, EncoderSpec, InputOptions};
use quantmill_files::ModelFiles;

use crate::source::{self, Need};
use crate::{Device, Error, Observer, Precision, Progress, Recipe, Result};

/// Texts are run in parts of about so many times the tokens that keep the device busy. Between
/// parts, the observer is told and other threads get their turn.
const BUSY_TIMES: usize = 4;

/// An embedder or a reranker on a device. Threads may share it, and take turns.
pub struct Encoder {
    encoder: Mutex<encoder::Encoder>,
    spec: Arc<EncoderSpec>,
    part_tokens: usize,
    warnings: Vec<String>,
}

/// Settings for [`Encoder::load_with`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct EncoderOptions {
    /// The most tokens of one text. The default is what the model's files state, up to 8,192.
    pub context: Option<usize>,
    /// What to quantise the weights to while loading.
    pub recipe: Option<Recipe>,
    /// The precision of the arithmetic.
    pub precision: Precision,
    /// The most memory to use on the device, in bytes.
    pub memory: Option<usize>,
    /// Is told of downloads.
    pub observer: Observer,
}

/// Settings for [`Encoder::embed`] and [`Encoder::rerank`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct EncodeOptions {
    /// One of the model's own prompts to put before each text, such as `query`.
    pub prompt_name: Option<String>,
    /// Keeps only the first so many dimensions of an embedding.
    pub dimensions: Option<usize>,
    /// Cuts a text that is too long, which is otherwise an error.
    pub truncate: bool,
    /// Is told how many texts are done.
    pub observer: Observer,
}

impl Encoder {
    /// Loads a sentence-transformers folder, a checkpoint, a GGUF file or a hub id.
    pub fn load(device: &Device, path: impl AsRef<Path>) -> Result<Self> {
        Self::load_with(device, path, &EncoderOptions::default())
    }

    /// Like [`Self::load`], with settings.
    pub fn load_with(
        device: &Device,
        path: impl AsRef<Path>,
        options: &EncoderOptions,
    ) -> Result<Self> {
        let EncoderOptions { context, recipe, precision, memory, ref observer } = *options;
        let files = ModelFiles::open(&source::resolve(path.as_ref(), Need::Model, observer)?)?;
        let builder = EncoderBuilder::new(&files, recipe.map(|it| it.0), precision, context)?;
        builder.check_fits(device.backend().as_ref(), memory)?;
        let encoder = builder.build(device.backend())?;
        Ok(Self {
            part_tokens: BUSY_TIMES * encoder.busy_tokens(),
            encoder: Mutex::new(encoder),
            spec: builder.spec,
            warnings: Vec::from_iter(builder.warning),
        })
    }

    /// The length of an embedding, or nothing for a reranker.
    pub fn dimensions(&self) -> Option<usize> {
        (!self.spec.is_reranker()).then_some(self.spec.width)
    }

    /// Warnings from loading the model, which should be shown to the user.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// The embedding of each text, pooled and normalised as the model's files say.
    pub fn embed(
        &self,
        texts: &[impl AsRef<str>],
        options: &EncodeOptions,
    ) -> Result<Vec<Vec<f32>>> {
        let width = self.dimensions().ok_or_else(|| Error::of_input("a reranker cannot embed"))?;
        Error::check_input(
            options.dimensions.is_none_or(|count| (1..=width).contains(&count)),
            || format!("the dimensions must be from 1 to the model's {width}"),
        )?;
        let rows = self.run(&self.spec.texts(&owned(texts), &options.input())?, options)?;
        rows.into_iter().map(|row| Ok(self.spec.embedding(row, options.dimensions)?)).collect()
    }

    /// A reranker's score of each document for `query`, in the documents' order.
    pub fn rerank(
        &self,
        query: &str,
        documents: &[impl AsRef<str>],
        options: &EncodeOptions,
    ) -> Result<Vec<f32>> {
        Error::check_input(self.spec.is_reranker(), || "an embedder cannot rerank".into())?;
        Error::check_input(options.dimensions.is_none(), || "a score has no dimensions".into())?;
        let rows =
            self.run(&self.spec.pairs(query, &owned(documents), &options.input())?, options)?;
        rows.iter().map(|row| Ok(self.spec.score(row)?)).collect()
    }

    fn run(&self, inputs: &[EncoderInput], options: &EncodeOptions) -> Result<Vec<Vec<f32>>> {
        let (mut rows, mut part, mut tokens) = (vec![], vec![], 0);
        for input in inputs {
            part.push(input);
            tokens += input.tokens();
            if tokens >= self.part_tokens || rows.len() + part.len() == inputs.len() {
                rows.extend(
                    self.encoder.lock().unwrap_or_else(PoisonError::into_inner).run(&part)?,
                );
                options.observer.tell(Progress::Encoding(rows.len(), inputs.len()))?;
                (part, tokens) = (vec![], 0);
            }
        }
        Ok(rows)
    }
}

impl EncodeOptions {
    fn input(&self) -> InputOptions {
        let truncate_to = self.truncate.then_some(usize::MAX);
        InputOptions { prompt_name: self.prompt_name.clone(), truncate_to }
    }
}

impl fmt::Debug for Encoder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Encoder").field("dimensions", &self.dimensions()).finish_non_exhaustive()
    }
}

fn owned(texts: &[impl AsRef<str>]) -> Vec<String> {
    texts.iter().map(|text| text.as_ref().into()).collect()
}
