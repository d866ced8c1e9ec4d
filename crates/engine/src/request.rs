//! What the scheduler is asked for, and what it reports.

use std::collections::BTreeMap;

use quantmill_graph::{LogitEdits, Sampling};
use quantmill_models::Head;

use crate::{CacheScope, Error, Finish, Result};

/// Identifies a request. A scheduler never gives the same id twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RequestId(pub(crate) u64);

/// One sequence for the engine to generate from or to score.
#[derive(Clone, Debug)]
pub struct Request {
    /// The prompt's tokens.
    pub prompt: Vec<u32>,
    /// Whether to generate or to score.
    pub kind: RequestKind,
    /// The skill and the adapter to use.
    pub adaptation: Adaptation,
    /// It shares the prefix cache only with requests of the same scope.
    pub scope: CacheScope,
}

impl Request {
    /// A request in the default scope.
    pub fn new(prompt: Vec<u32>, kind: RequestKind, adaptation: Adaptation) -> Self {
        Self { prompt, kind, adaptation, scope: CacheScope::default() }
    }

    /// Validates the request up front, since an error within a step would fail the whole batch.
    pub fn check(&self, context: usize, vocabulary: usize) -> Result<()> {
        let tokens = self.prompt.len();
        let (problem, biased) = match &self.kind {
            _ if tokens > context => return Err(Error::PromptTooLong { tokens, context }),
            _ if tokens == 0 => (Some("the prompt has no tokens"), None),
            RequestKind::Generate(params) => {
                (params.problem(vocabulary), params.processing.biases.keys().last())
            }
            RequestKind::Score { from } => {
                ((*from >= tokens - 1).then_some("no token is left to score"), None)
            }
        };
        let unknown = self.prompt.iter().chain(biased).find(|&&id| id as usize >= vocabulary);
        let unknown =
            unknown.map(|id| format!("token {id} is outside the model's {vocabulary} tokens"));
        problem.map(String::from).or(unknown).map_or(Ok(()), |problem| Err(Error::Request(problem)))
    }
}

/// Which skill and which LoRA adapter a request uses, if any: see [`crate::Engine::adaptation`].
/// Requests share the prefix cache only if their adaptations have the same weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Adaptation {
    pub(crate) variant: usize,
    pub(crate) adapter: Option<(u32, u64)>,
}

impl Adaptation {
    /// The base model, with no skill and no adapter.
    pub const BASE: Self = Self::variant(0);

    /// Selects the engine's `index`th compiled variant of the model. The base model is 0.
    pub const fn variant(index: usize) -> Self {
        Self { variant: index, adapter: None }
    }

    /// Adds the adapter whose index among the loaded ones is `id`. `fingerprint` is a hash of its
    /// weights and its scale.
    pub fn with_adapter(self, id: u32, fingerprint: u64) -> Self {
        Self { adapter: Some((id, fingerprint)), ..self }
    }

    /// What the prefix cache is keyed by: all that affects the KV cache's contents. A variant's
    /// index is enough, since it is never reused for other weights.
    pub(crate) fn identity(self) -> (usize, Option<u64>) {
        (self.variant, self.adapter.map(|(_, fingerprint)| fingerprint))
    }
}

/// What is computed for a request.
#[derive(Clone, Debug)]
pub enum RequestKind {
    /// Sample tokens that continue the prompt.
    Generate(GenerationConfig),
    /// Report the model's prediction at each position of the prompt but the last.
    Score {
        /// The first position to score.
        from: usize,
    },
}

/// How tokens are sampled, and when to stop.
#[derive(Clone, Debug)]
pub struct GenerationConfig {
    /// The most tokens to generate: at least 1.
    pub max_tokens: usize,
    /// The sampling parameters. Their own `seed` is ignored in favour of the one below.
    pub sampling: Sampling,
    /// The sampling noise is a hash of this and the token's position, so it does not depend on what
    /// else is in the batch.
    pub seed: u64,
    /// Generation ends when one of these tokens is sampled.
    pub end_tokens: Vec<u32>,
    /// Anything but the default needs an engine with [`crate::Head::SampleProcessed`].
    pub processing: LogitProcessing,
}

impl GenerationConfig {
    /// The sampling parameters if the user has chosen none.
    pub const DEFAULT_SAMPLING: Sampling =
        Sampling { temperature: 0.8, top_k: 40, top_p: 0.95, min_p: 0.05, seed: 0 };

    fn problem(&self, vocabulary: usize) -> Option<&'static str> {
        let LogitProcessing { biases, presence_penalty, frequency_penalty, mask, .. } =
            &self.processing;
        let mask_words = LogitEdits::mask_words(vocabulary);
        if self.max_tokens == 0 {
            Some("at least one token must be made")
        } else if biases.len() > LogitEdits::MAX_REQUEST_BIASES {
            Some("at most 1024 tokens can have a logit bias")
        } else if !biases.values().all(|&bias| bias.abs() <= 100.0 || bias == LogitEdits::FORBIDDEN)
        {
            Some("a logit bias must be from -100 to 100")
        } else if ![presence_penalty, frequency_penalty].iter().all(|it| it.abs() <= 2.0) {
            Some("a penalty must be from -2 to 2")
        } else if mask.as_ref().is_some_and(|mask| mask.len() != mask_words) {
            Some("a mask must have a bit for each token")
        } else {
            self.sampling.problem()
        }
    }
}

/// How logits are changed before sampling, and whether log-probabilities are reported.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct LogitProcessing {
    /// Added to these tokens' logits.
    pub biases: BTreeMap<u32, f32>,
    /// Subtracted from the logit of each token that has been generated at least once.
    pub presence_penalty: f32,
    /// Subtracted from a token's logit once for each time that it has been generated.
    pub frequency_penalty: f32,
    /// For guided decoding: a bit mask of the tokens that are allowed first. After each token, such
    /// a request waits for its next mask from [`crate::Scheduler::guide`].
    pub mask: Option<Vec<u32>>,
    /// Whether to compute log-probabilities, which [`crate::Engine::ranking`] returns.
    pub ranked: bool,
}

impl LogitProcessing {
    /// The same processing, except that these tokens are never sampled.
    pub fn suppressing(mut self, tokens: &[u32]) -> Self {
        self.biases.extend(tokens.iter().map(|&token| (token, LogitEdits::FORBIDDEN)));
        self
    }

    /// The cheapest head that can sample with it.
    pub fn head(&self) -> Head {
        if *self == Self::default() { Head::Sample } else { Head::SampleProcessed }
    }

    pub(crate) fn penalises(&self) -> bool {
        self.presence_penalty != 0.0 || self.frequency_penalty != 0.0
    }
}

/// The result of one output row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Event {
    /// The request that the row belongs to.
    pub request: RequestId,
    /// The index of the row among its step's outputs.
    pub row: usize,
    /// The token that was sampled or scored.
    pub token: u32,
    /// Set on the last event of a request that succeeds.
    pub finish: Option<Finish>,
    /// Whether the row's logits were not finite. That ends the request, and it has no token.
    pub failed: bool,
    /// How many of the prompt's tokens were found in the prefix cache.
    pub cached_tokens: usize,
}
