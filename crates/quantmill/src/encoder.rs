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
    /// The most tokens of one text. The default is what the model's files state, up to 8,192,
    /// and 0 is all of its positions.
    pub context: Option<usize>,
    /// What to quantise the weights to while loading.
    pub recipe: Option<Recipe>,
    /// The precision of the arithmetic.
    pub precision: Precision,
    /// The most memory to use on the device, in bytes.
    pub memory: Option<usize>,
    /// Is told of downloads, and of the device that is chosen.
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

/// The result for one text.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Encoded {
    /// Its embedding, or its score alone.
    pub values: Vec<f32>,
    /// How many tokens the model has read for it.
    pub tokens: usize,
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
        let EncoderOptions { memory, ref observer, .. } = *options;
        let files = ModelFiles::open(&source::resolve(path.as_ref(), Need::Model, observer)?)?;
        let builder = options.builder(&files)?;
        let device =
            device.choose_one(observer, |it| Ok(builder.check_fits(it.as_ref(), memory)?))?;
        let encoder = builder.build(&device)?;
        Ok(Self {
            part_tokens: BUSY_TIMES * encoder.busy_tokens(),
            encoder: Mutex::new(encoder),
            spec: builder.spec,
            warnings: builder.warnings,
        })
    }

    /// The length of an embedding, or nothing for a reranker.
    pub fn dimensions(&self) -> Option<usize> {
        (!self.spec.is_reranker()).then_some(self.spec.dimensions())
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
        self.each(None, texts, options)?.map(|result| Ok(result?.values)).collect()
    }

    /// A reranker's score of each document for `query`, in the documents' order.
    pub fn rerank(
        &self,
        query: &str,
        documents: &[impl AsRef<str>],
        options: &EncodeOptions,
    ) -> Result<Vec<f32>> {
        self.each(Some(query), documents, options)?.map(|result| Ok(result?.values[0])).collect()
    }

    /// [`Self::rerank`] with a query, or else [`Self::embed`], for more results than should be in
    /// memory at once. Every text is checked first, and they are run as the iterator is read.
    pub fn each<'a, T: AsRef<str>>(
        &'a self,
        query: Option<&str>,
        texts: &[T],
        options: &'a EncodeOptions,
    ) -> Result<impl Iterator<Item = Result<Encoded>> + use<'a, T>> {
        let texts = Vec::from_iter(texts.iter().map(|text| text.as_ref().to_owned()));
        let inputs = match (query, self.dimensions(), options.dimensions) {
            (None, None, _) => Err(Error::of_input("a reranker cannot embed")),
            (Some(_), Some(_), _) => Err(Error::of_input("an embedder cannot rerank")),
            (Some(_), None, Some(_)) => Err(Error::of_input("a score has no dimensions")),
            (Some(query), None, None) => Ok(self.spec.pairs(query, &texts, &options.input())?),
            (None, Some(width), Some(count)) if !(1..=width).contains(&count) => Err(
                Error::of_input(format!("the dimensions must be from 1 to the model's {width}")),
            ),
            (None, Some(_), _) => Ok(self.spec.texts(&texts, &options.input())?),
        }?;
        let mut done = 0;
        let parts = std::iter::from_fn(move || {
            let part = self.first_part(&inputs[done..]);
            done += part.len();
            let told = || options.observer.tell(Progress::Encoding(done, inputs.len()));
            (!part.is_empty()).then(|| self.run(&part, options).and_then(|it| told().map(|()| it)))
        });
        Ok(parts.flat_map(|part| match part {
            Ok(results) => results.into_iter().map(Ok).collect(),
            Err(error) => vec![Err(error)],
        }))
    }

    fn first_part<'a>(&self, inputs: &'a [EncoderInput]) -> Vec<&'a EncoderInput> {
        let mut tokens = 0;
        let has_room = |input: &&EncoderInput| {
            let before = tokens;
            tokens += input.tokens();
            before < self.part_tokens
        };
        inputs.iter().take_while(has_room).collect()
    }

    fn run(&self, part: &[&EncoderInput], options: &EncodeOptions) -> Result<Vec<Encoded>> {
        let rows = self.encoder.lock().unwrap_or_else(PoisonError::into_inner).run(part)?;
        let result = |(row, input): (Vec<f32>, &&EncoderInput)| {
            let values = match self.spec.is_reranker() {
                true => vec![self.spec.score(&row)?],
                false => self.spec.embedding(row, options.dimensions)?,
            };
            Ok(Encoded { values, tokens: input.tokens() })
        };
        rows.into_iter().zip(part).map(result).collect()
    }
}

impl EncoderOptions {
    pub(crate) fn builder(&self, files: &ModelFiles) -> Result<EncoderBuilder> {
        Ok(EncoderBuilder::new(files, self.recipe.map(|it| it.0), self.precision, self.context)?)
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
