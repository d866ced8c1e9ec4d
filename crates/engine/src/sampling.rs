//! Sampling settings in layers: a request's over the flags, and those over the model's own.

use std::sync::Arc;

use quantmill_files::{self as files, Metadata, ModelFiles, Value};
use quantmill_graph::Sampling;
use quantmill_text::Tokenizer;
use serde_json::{Value as Json, json};

use crate::{Dry, GenerationConfig, LogitProcessing, Repetition};

/// The settings that a model's files can state: the names in generation_config.json, and the keys
/// of GGUF.
const STATED: [(&str, &str); 6] = [
    ("temperature", "general.sampling.temp"),
    ("top_k", "general.sampling.top_k"),
    ("top_p", "general.sampling.top_p"),
    ("min_p", "general.sampling.min_p"),
    ("repetition_penalty", "general.sampling.penalty_repeat"),
    ("penalty_last_n", "general.sampling.penalty_last_n"),
];

/// The sampling settings that one source has chosen. What no source chooses is neutral: a temperature
/// of 1, no filter and no penalty. A window of `usize::MAX` is the whole context.
#[derive(Clone, Debug, Default, PartialEq)]
#[allow(missing_docs, reason = "`Sampling`, `LogitProcessing` and `Dry` describe them")]
pub struct SamplingOptions {
    pub temperature: Option<f32>,
    pub top_k: Option<u32>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub presence_penalty: Option<f32>,
    pub frequency_penalty: Option<f32>,
    pub repetition_penalty: Option<f32>,
    /// The default is the whole context, as in transformers and vLLM.
    pub repetition_window: Option<usize>,
    /// DRY is off unless this is above 0.
    pub dry_multiplier: Option<f32>,
    /// The default is [`Dry::DEFAULT_BASE`].
    pub dry_base: Option<f32>,
    /// The default is [`Dry::DEFAULT_ALLOWED_LENGTH`].
    pub dry_allowed_length: Option<usize>,
    /// The default is the whole context.
    pub dry_window: Option<usize>,
    /// The default is [`Dry::DEFAULT_BREAKERS`].
    pub dry_breakers: Option<Vec<String>>,
    /// The stop strings, which the reply's decoder applies. A source without any has chosen none.
    pub stop: Vec<String>,
}

impl SamplingOptions {
    /// The window that goes with llama.cpp's name for the repetition penalty, `repeat_penalty`.
    pub const REPEAT_PENALTY_WINDOW: usize = 64;

    /// A window as llama.cpp states it, where a negative count is the whole context.
    pub fn window(last_n: i64) -> usize {
        last_n.try_into().unwrap_or(usize::MAX)
    }

    /// These settings, with `fallback` for those that are not chosen.
    pub fn or(self, fallback: &Self) -> Self {
        Self {
            temperature: self.temperature.or(fallback.temperature),
            top_k: self.top_k.or(fallback.top_k),
            top_p: self.top_p.or(fallback.top_p),
            min_p: self.min_p.or(fallback.min_p),
            presence_penalty: self.presence_penalty.or(fallback.presence_penalty),
            frequency_penalty: self.frequency_penalty.or(fallback.frequency_penalty),
            repetition_penalty: self.repetition_penalty.or(fallback.repetition_penalty),
            repetition_window: self.repetition_window.or(fallback.repetition_window),
            dry_multiplier: self.dry_multiplier.or(fallback.dry_multiplier),
            dry_base: self.dry_base.or(fallback.dry_base),
            dry_allowed_length: self.dry_allowed_length.or(fallback.dry_allowed_length),
            dry_window: self.dry_window.or(fallback.dry_window),
            dry_breakers: self.dry_breakers.or_else(|| fallback.dry_breakers.clone()),
            stop: if self.stop.is_empty() { fallback.stop.clone() } else { self.stop },
        }
    }

    /// A generation with these settings, a fresh seed and no limit, which ends at the tokenizer's end
    /// tokens and never samples its suppressed ones.
    pub fn generation(&self, tokenizer: &Arc<Tokenizer>) -> GenerationConfig {
        let default_breakers = || Dry::DEFAULT_BREAKERS.map(String::from).into();
        let dry = self.dry_multiplier.map(|multiplier| Dry {
            multiplier,
            base: self.dry_base.unwrap_or(Dry::DEFAULT_BASE),
            allowed_length: self.dry_allowed_length.unwrap_or(Dry::DEFAULT_ALLOWED_LENGTH),
            window: self.dry_window.unwrap_or(usize::MAX),
            breakers: self.dry_breakers.clone().unwrap_or_else(default_breakers),
            tokenizer: tokenizer.clone(),
        });
        let mut generation = self.without_tokenizer();
        generation.end_tokens = tokenizer.end_tokens().into();
        generation.processing.dry =
            dry.filter(|dry| dry.multiplier != 0.0 && dry.window > 0).map(Box::new);
        generation.processing = generation.processing.suppressing(tokenizer.suppressed_tokens());
        generation
    }

    /// The same without DRY, end tokens and suppressed tokens.
    pub fn without_tokenizer(&self) -> GenerationConfig {
        let repetition = Repetition {
            penalty: self.repetition_penalty.unwrap_or(1.0),
            window: self.repetition_window.unwrap_or(usize::MAX),
        };
        GenerationConfig {
            max_tokens: usize::MAX,
            sampling: Sampling {
                temperature: self.temperature.unwrap_or(1.0),
                top_k: self.top_k.unwrap_or(0),
                top_p: self.top_p.unwrap_or(1.0),
                min_p: self.min_p.unwrap_or(0.0),
                seed: 0,
            },
            seed: fastrand::u64(..),
            end_tokens: vec![],
            processing: LogitProcessing {
                presence_penalty: self.presence_penalty.unwrap_or(0.0),
                frequency_penalty: self.frequency_penalty.unwrap_or(0.0),
                repetition: Some(repetition).filter(|it| it.penalty != 1.0 && it.window > 0),
                ..LogitProcessing::default()
            },
        }
    }

    /// Why no request can have these settings, if none can.
    pub fn problem(&self) -> Option<&'static str> {
        self.without_tokenizer().problem()
    }

    /// The defaults that a model's files state. One that is not valid is left out, with a warning.
    pub(crate) fn of_model(files: &ModelFiles, warnings: &mut Vec<String>) -> files::Result<Self> {
        let stated = match files {
            ModelFiles::Checkpoint(checkpoint) => {
                let path = checkpoint.folder().join("generation_config.json");
                if path.exists() { files::read_json(&path)? } else { Json::Null }
            }
            ModelFiles::Cmf(cmf) => cmf.header()["generation_config"].clone(),
            ModelFiles::Gguf(gguf) => {
                let value = |key| match gguf.metadata().get::<f32>(key) {
                    Ok(number) => json!(number),
                    Err(_) => json!("not a number"),
                };
                STATED.into_iter().map(|(name, key)| (name, value(key))).collect()
            }
        };
        Ok(Self::stated_in(&stated, warnings))
    }

    /// The same for an object with the names of generation_config.json.
    pub fn stated_in(stated: &Json, warnings: &mut Vec<String>) -> Self {
        let mut options = Self::default();
        for (name, _) in STATED.into_iter().filter(|(name, _)| !stated[name].is_null()) {
            let one = stated[name].as_f64().map(|number| Self::stating(name, number));
            match one.filter(|one| one.problem().is_none()) {
                Some(one) => options = options.or(&one),
                None => warnings.push(format!(
                    "the model's default `{name}`, {}, is not valid and is not used",
                    stated[name]
                )),
            }
        }
        options
    }

    /// Only the setting with this name in [`STATED`].
    fn stating(name: &str, number: f64) -> Self {
        let if_named = |own: &str| (own == name).then_some(number as f32);
        Self {
            temperature: if_named("temperature"),
            // A negative count becomes 0, and both mean no limit.
            top_k: if_named("top_k").map(|count| count as u32),
            top_p: if_named("top_p"),
            min_p: if_named("min_p"),
            repetition_penalty: if_named("repetition_penalty"),
            repetition_window: if_named("penalty_last_n").map(|count| Self::window(count as i64)),
            ..Self::default()
        }
    }

    /// The settings of [`STATED`] that are chosen, each with both its names.
    fn stated(&self) -> impl Iterator<Item = ((&'static str, &'static str), Value)> {
        let float = |number: Option<f32>| number.map(|it| Value::Float(it.into()));
        let values = [
            float(self.temperature),
            self.top_k.map(|count| Value::Integer(count.into())),
            float(self.top_p),
            float(self.min_p),
            float(self.repetition_penalty),
            // The whole context is the default, and is left unstated.
            self.repetition_window.and_then(|count| count.try_into().ok()).map(Value::Integer),
        ];
        STATED.into_iter().zip(values).filter_map(|(names, value)| Some((names, value?)))
    }

    /// States these as the model's defaults in a GGUF file.
    pub fn write_to_gguf(&self, metadata: &mut Metadata) {
        self.stated().for_each(|((_, key), value)| _ = metadata.insert(key, value));
    }

    /// The same as a generation_config.json would state them, for the header of a CMF file.
    pub fn to_json(&self) -> Json {
        let number = |value: Value| value.to_string().parse().unwrap_or(Json::Null);
        self.stated().map(|((name, _), value)| (name, number(value))).collect()
    }
}

impl From<Sampling> for SamplingOptions {
    fn from(Sampling { temperature, top_k, top_p, min_p, .. }: Sampling) -> Self {
        Self {
            temperature: Some(temperature),
            top_k: Some(top_k),
            top_p: Some(top_p),
            min_p: Some(min_p),
            ..Self::default()
        }
    }
}
