//! How a completion is sampled and constrained.

use quantmill_engine::{Dry, GenerationConfig, Sampling, SamplingOptions};

use crate::{Error, ErrorKind, Result, Tool, ToolChoice};

/// How a completion is sampled. Logits are penalised, divided by the temperature, then cut by top-k,
/// top-p and min-p. [`crate::Model::default_options`] gives a model's own defaults.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GenerateOptions {
    /// The most tokens in the completion. By default only the context limits it.
    pub max_tokens: Option<usize>,
    /// 0 always takes the likeliest token. The default is 0.8.
    pub temperature: f32,
    /// Keep this many of the likeliest tokens, or all if it is 0. The default is 40.
    pub top_k: u32,
    /// Keep the fewest tokens that have this much probability. The default is 0.95.
    pub top_p: f32,
    /// Keep tokens with this fraction of the likeliest one's probability. The default is 0.05.
    pub min_p: f32,
    /// The sampling seed. By default each completion has a new one.
    pub seed: Option<u64>,
    /// The completion ends before the first of these strings.
    pub stop: Vec<String>,
    /// Which of [`crate::ModelOptions::skills`] to use. Switching loads nothing.
    pub skill: Option<String>,
    /// Which of [`crate::ModelOptions::adapters`] to use. Switching loads nothing.
    pub adapter: Option<String>,
    /// No end token or stop token is sampled before this many others.
    pub min_tokens: usize,
    /// The completion also ends at these tokens, which add no text.
    pub stop_token_ids: Vec<u32>,
    /// Subtracted from the logit of each token that has been generated.
    pub presence_penalty: f32,
    /// Subtracted from a token's logit once for each time that it has been generated.
    pub frequency_penalty: f32,
    /// Divides the positive logits of recent tokens, and multiplies the negative ones. The default
    /// is 1.
    pub repetition_penalty: f32,
    /// How many of the last tokens are recent. By default all are, the prompt included.
    pub repetition_window: Option<usize>,
    /// The DRY penalty on a token that would continue a repeated run of tokens. The default is 0.
    pub dry_multiplier: f32,
    /// The factor on that penalty for each further token of the run. The default is 1.75.
    pub dry_base: f32,
    /// The longest run that DRY lets repeat. The default is 2.
    pub dry_allowed_length: usize,
    /// How many of the last tokens DRY searches. By default it searches all.
    pub dry_window: Option<usize>,
    /// Strings that end a run. The default is a line break, `:`, `"` and `*`.
    pub dry_breakers: Vec<String>,
    /// What the text must match. Reasoning is never constrained.
    pub constraint: Option<Constraint>,
    /// Gives [`crate::Answer::logprobs`], with this many of the likeliest tokens, up to 20.
    pub logprobs: Option<usize>,
    /// The functions that the model may call in a chat.
    pub tools: Vec<Tool>,
    /// Which of them it may or must call.
    pub tool_choice: ToolChoice,
    /// Whether the model reasons first in a chat. By default its template decides.
    pub reasoning: Option<Reasoning>,
}

/// What a chat template is told about reasoning.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reasoning {
    /// The model answers at once.
    Off,
    /// It reasons first.
    On,
    /// It does so with an effort that its template knows, such as `low` or `high`.
    Effort(String),
}

/// What the text of a completion must match.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Constraint {
    /// JSON that matches this schema. `{}` allows any.
    JsonSchema(String),
    /// A regular expression, in the syntax of the `regex` crate.
    Regex(String),
    /// One of these texts.
    Choice(Vec<String>),
    /// A grammar in GBNF or Lark.
    Grammar(String),
}

impl Default for GenerateOptions {
    fn default() -> Self {
        Self::with_defaults_of(&SamplingOptions::default())
    }
}

impl GenerateOptions {
    /// The defaults, with those that a model's files state in their place.
    pub(crate) fn with_defaults_of(model: &SamplingOptions) -> Self {
        let Sampling { temperature, top_k, top_p, min_p, .. } = GenerationConfig::DEFAULT_SAMPLING;
        Self {
            max_tokens: None,
            temperature: model.temperature.unwrap_or(temperature),
            top_k: model.top_k.unwrap_or(top_k),
            top_p: model.top_p.unwrap_or(top_p),
            min_p: model.min_p.unwrap_or(min_p),
            seed: None,
            stop: model.stop.clone(),
            skill: None,
            adapter: None,
            min_tokens: 0,
            stop_token_ids: vec![],
            presence_penalty: model.presence_penalty.unwrap_or(0.0),
            frequency_penalty: model.frequency_penalty.unwrap_or(0.0),
            repetition_penalty: model.repetition_penalty.unwrap_or(1.0),
            repetition_window: model.repetition_window,
            dry_multiplier: 0.0,
            dry_base: Dry::DEFAULT_BASE,
            dry_allowed_length: Dry::DEFAULT_ALLOWED_LENGTH,
            dry_window: None,
            dry_breakers: Dry::DEFAULT_BREAKERS.map(String::from).into(),
            constraint: None,
            logprobs: None,
            tools: vec![],
            tool_choice: ToolChoice::Auto,
            reasoning: None,
        }
    }

    pub(crate) fn sampling(&self) -> SamplingOptions {
        SamplingOptions {
            temperature: Some(self.temperature),
            top_k: Some(self.top_k),
            top_p: Some(self.top_p),
            min_p: Some(self.min_p),
            presence_penalty: Some(self.presence_penalty),
            frequency_penalty: Some(self.frequency_penalty),
            repetition_penalty: Some(self.repetition_penalty),
            repetition_window: self.repetition_window,
            dry_multiplier: Some(self.dry_multiplier),
            dry_base: Some(self.dry_base),
            dry_allowed_length: Some(self.dry_allowed_length),
            dry_window: self.dry_window,
            dry_breakers: Some(self.dry_breakers.clone()),
            stop: self.stop.clone(),
        }
    }

    pub(crate) fn parsed_constraint(&self) -> Result<Option<quantmill_text::Constraint>> {
        use quantmill_text::Constraint as Parsed;
        let not_json =
            |error| Error::new(ErrorKind::Input, format!("the schema is not JSON: {error}"));
        Ok(match self.constraint.clone() {
            None => None,
            Some(Constraint::JsonSchema(text)) => {
                Some(Parsed::Json { schema: text.parse().map_err(not_json)?, strict: true })
            }
            Some(Constraint::Regex(pattern)) => Some(Parsed::Regex(pattern)),
            Some(Constraint::Choice(texts)) => Some(Parsed::Choice(texts)),
            Some(Constraint::Grammar(grammar)) => Some(Parsed::Grammar(grammar)),
        })
    }
}
