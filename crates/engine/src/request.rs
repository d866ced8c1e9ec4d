//! What the scheduler is asked for, and what it reports.

use std::sync::atomic::{AtomicU64, Ordering};

use quantmill_graph::{LogitEdits, Sampling};
use quantmill_text::reply::Guide;

use crate::vision::PromptPictures;
use crate::{CacheScope, DraftCounts, Error, Finish, GuidedDrafts, LogitProcessing, Result};

/// Identifies a request. A scheduler never gives the same id twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RequestId(pub(crate) u64);

/// Requests that count as one when places and steps are shared out, such as the choices of one
/// call to the server.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RequestGroup(u64);

impl RequestGroup {
    /// A group that no request is in yet.
    pub fn unique() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

/// One sequence for the engine to generate from or to score.
#[derive(Clone, Debug)]
pub struct Request {
    /// The prompt's tokens.
    pub prompt: Vec<u32>,
    /// The pictures whose rows take the place of some of those.
    pub pictures: PromptPictures,
    /// Whether to generate or to score.
    pub kind: RequestKind,
    /// The skill and the adapter to use.
    pub adaptation: Adaptation,
    /// It shares the prefix cache only with requests of the same scope.
    pub scope: CacheScope,
    /// It shares its places and its part of a step with the requests of this group.
    pub group: RequestGroup,
    /// How many tokens at the end of the prompt are computed as if they had been generated. With 1, a
    /// benchmark of decode has no prefill in it.
    pub generated: usize,
}

impl Request {
    /// A request in the default scope, and in a group of its own.
    pub fn new(prompt: Vec<u32>, kind: RequestKind, adaptation: Adaptation) -> Self {
        Self {
            prompt,
            pictures: PromptPictures::default(),
            kind,
            adaptation,
            scope: CacheScope::default(),
            group: RequestGroup::unique(),
            generated: 0,
        }
    }

    /// Validates the request up front, since an error within a step would fail the whole batch.
    pub fn check(&self, context: usize, vocabulary: usize) -> Result<()> {
        let tokens = self.prompt.len();
        let (problem, biased) = match &self.kind {
            _ if tokens > context => return Err(Error::PromptTooLong { tokens, context }),
            _ if tokens == 0 => (Some("the prompt has no tokens"), None),
            kind if kind.first_output(tokens) < self.pictures.end() => {
                (Some("only the tokens after a prompt's last picture can be scored"), None)
            }
            RequestKind::Generate(params) => {
                let mask = params.processing.mask.as_ref();
                let wrong_mask = mask.filter(|it| it.len() != LogitEdits::mask_words(vocabulary));
                let wrong_mask = wrong_mask.map(|_| "a mask must have a bit for each token");
                (params.problem().or(wrong_mask), params.biased_tokens().max())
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

impl RequestKind {
    /// The first position that wants a result, in a prompt of this many tokens.
    pub(crate) fn first_output(&self, prompt_tokens: usize) -> usize {
        match self {
            Self::Score { from } => *from,
            Self::Generate(params) if params.processing.ranks_prompt => 0,
            Self::Generate(_) => prompt_tokens - 1,
        }
    }
}

/// How tokens are sampled, and when to stop.
#[derive(Clone, Debug)]
pub struct GenerationConfig {
    /// The most tokens to generate. With 0, the prompt is computed, and the last event is
    /// [`EventKind::Empty`].
    pub max_tokens: usize,
    /// The sampling parameters. Their own `seed` is ignored in favour of the one below.
    pub sampling: Sampling,
    /// The sampling noise is a hash of this and the token's position, so it does not depend on what
    /// else is in the batch.
    pub seed: u64,
    /// Generation ends when one of these tokens is sampled: the model's own, and any that the
    /// request names as stop tokens.
    pub end_tokens: Vec<u32>,
    /// Anything but the default needs an engine with [`crate::Head::SampleProcessed`].
    pub processing: LogitProcessing,
}

impl GenerationConfig {
    /// What the library and the command line use where neither the user nor the model has chosen.
    pub const DEFAULT_SAMPLING: Sampling =
        Sampling { temperature: 0.8, top_k: 40, top_p: 0.95, min_p: 0.05, seed: 0 };

    /// Names the first setting that is out of range, whatever the model.
    pub fn problem(&self) -> Option<&'static str> {
        self.sampling.problem().or(self.processing.problem(&self.end_tokens))
    }

    /// The tokens that get a bias whether or not they occur.
    fn biased_tokens(&self) -> impl Iterator<Item = &u32> {
        let held_back = self.end_tokens.iter().filter(|_| self.processing.min_tokens > 0);
        self.processing.biases.keys().chain(held_back)
    }
}

/// What an event's token is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EventKind {
    /// The next token of the completion.
    Sampled,
    /// The next token of the prompt, which was scored.
    Prompt,
    /// There is none. This ends a request whose `max_tokens` is 0.
    Empty,
}

/// The result of one output row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Event {
    /// The request that the row belongs to.
    pub request: RequestId,
    /// The index of the row among its step's outputs.
    pub row: usize,
    /// What its token is.
    pub kind: EventKind,
    /// The token that was sampled or scored.
    pub token: u32,
    /// Set on the last event of a request that succeeds.
    pub finish: Option<Finish>,
    /// Whether the row's logits were not finite. That ends the request, and it has no token.
    pub failed: bool,
    /// How many of the prompt's tokens were found in the prefix cache.
    pub cached_tokens: usize,
    /// The request's drafts, up to this token.
    pub drafts: DraftCounts,
    /// Set on a guided request's last event of a step, after which it waits for its masks.
    pub to_guide: Option<GuidedDrafts>,
}

impl Event {
    /// Moves its request's guide past its token. If the request now waits for masks, returns them,
    /// for [`crate::Scheduler::guide`].
    pub fn advance(&self, guide: &mut Guide) -> quantmill_text::Result<Option<Vec<Vec<u32>>>> {
        guide.advance(self.token)?;
        self.to_guide.map(|drafts| guide.masks_along(drafts.tokens())).transpose()
    }
}
