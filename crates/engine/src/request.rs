//! What the scheduler is asked for, and what it reports.

use std::collections::BTreeMap;

use quantmill_graph::Sampling;

use crate::{CacheScope, Error, Finish, Result};

/// Names a request for as long as its scheduler lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RequestId(pub(crate) u64);

/// Work on one sequence.
#[derive(Clone, Debug)]
pub struct Request {
    /// The tokens that are given.
    pub prompt: Vec<u32>,
    /// What to do with them.
    pub kind: RequestKind,
    /// The variant of the model that does it.
    pub adaptation: Adaptation,
    /// The requests with which it may share cached prefixes.
    pub scope: CacheScope,
}

impl Request {
    /// A request in the default scope.
    pub fn new(prompt: Vec<u32>, kind: RequestKind, adaptation: Adaptation) -> Self {
        Self { prompt, kind, adaptation, scope: CacheScope::default() }
    }

    /// Refuses what could fail a step that other requests share.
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

/// The base model or a skill, with or without a LoRA adapter: see [`crate::Engine::adaptation`].
/// Requests share cached pages only if their adaptations compute the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Adaptation {
    pub(crate) variant: usize,
    pub(crate) adapter: Option<(u32, u64)>,
}

impl Adaptation {
    /// The model as it is.
    pub const BASE: Self = Self::variant(0);

    /// The program that was compiled `index`th, the base model's being 0.
    pub const fn variant(index: usize) -> Self {
        Self { variant: index, adapter: None }
    }

    /// With the adapter that has `id` in the pools. `fingerprint` hashes its content and scale.
    pub fn with_adapter(self, id: u32, fingerprint: u64) -> Self {
        Self { adapter: Some((id, fingerprint)), ..self }
    }

    /// What decides its keys and values. A skill's index is never given to other weights.
    pub(crate) fn identity(self) -> (usize, Option<u64>) {
        (self.variant, self.adapter.map(|(_, fingerprint)| fingerprint))
    }
}

/// What a request wants to know.
#[derive(Clone, Debug)]
pub enum RequestKind {
    /// How the prompt goes on.
    Generate(GenerationConfig),
    /// What the model predicts at each position of the prompt that has a token after it.
    Score {
        /// The first of those positions.
        from: usize,
    },
}

/// How tokens are picked, and when to stop.
#[derive(Clone, Debug)]
pub struct GenerationConfig {
    /// The most tokens to generate: at least 1.
    pub max_tokens: usize,
    /// The settings of every draw. Its own seed is ignored.
    pub sampling: Sampling,
    /// With a token's position, this fixes its draw, whatever else is running.
    pub seed: u64,
    /// Any of these ends the answer.
    pub end_tokens: Vec<u32>,
    /// Any but the default needs [`quantmill_models::Head::SampleProcessed`].
    pub processing: LogitProcessing,
}

impl GenerationConfig {
    /// The settings for a user who has chosen none.
    pub const DEFAULT_SAMPLING: Sampling =
        Sampling { temperature: 0.8, top_k: 40, top_p: 0.95, min_p: 0.05, seed: 0 };

    fn problem(&self, vocabulary: usize) -> Option<&'static str> {
        let LogitProcessing { biases, presence_penalty, frequency_penalty, mask, .. } =
            &self.processing;
        let mask_words = quantmill_graph::LogitEdits::mask_words(vocabulary);
        if self.max_tokens == 0 {
            Some("at least one token must be made")
        } else if biases.len() > quantmill_graph::LogitEdits::MAX_REQUEST_BIASES {
            Some("at most 1024 tokens can have a logit bias")
        } else if !biases.values().all(|bias| bias.abs() <= 100.0) {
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

/// What is done to logits before they are sampled, and what is reported of them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct LogitProcessing {
    /// Added to these tokens' logits.
    pub biases: BTreeMap<u32, f32>,
    /// Taken from the logit of each token that the answer has had.
    pub presence_penalty: f32,
    /// Taken once for every time that it has had it.
    pub frequency_penalty: f32,
    /// A bit for each token that may come first. This makes the request guided: after each token
    /// it waits for [`crate::Scheduler::guide`].
    pub mask: Option<Vec<u32>>,
    /// Whether its tokens have an [`crate::Engine::ranking`].
    pub ranked: bool,
}

impl LogitProcessing {
    pub(crate) fn penalises(&self) -> bool {
        self.presence_penalty != 0.0 || self.frequency_penalty != 0.0
    }
}

/// The result of one output row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Event {
    /// Whose row it was.
    pub request: RequestId,
    /// Which output row of its step that was.
    pub row: usize,
    /// The token that was sampled or scored.
    pub token: u32,
    /// Set on the last event of a request that succeeds.
    pub finish: Option<Finish>,
    /// Whether the row's logits were not finite. That ends the request, and it has no token.
    pub failed: bool,
    /// How much of the request's prompt was in the cache already.
    pub cached_tokens: usize,
}
