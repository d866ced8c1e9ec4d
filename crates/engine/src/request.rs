//! What the scheduler is asked for, and what it reports.

use quantmill_graph::Sampling;

/// Names a request for as long as its scheduler lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RequestId(pub(crate) u64);

/// Work on one sequence.
#[derive(Clone, Debug)]
pub struct Request {
    /// The tokens that are given.
    pub prompt: Vec<u32>,
    /// What to do with them.
    pub goal: Goal,
}

/// What a request wants to know.
#[derive(Clone, Debug)]
pub enum Goal {
    /// How the prompt goes on.
    Generate(Generation),
    /// What the model predicts at each position of the prompt that has a token after it.
    Score {
        /// The first of those positions.
        from: usize,
    },
}

/// How tokens are picked, and when to stop.
#[derive(Clone, Debug)]
pub struct Generation {
    /// The most tokens to generate: at least 1.
    pub max_tokens: usize,
    /// The settings of every draw. Its own seed is ignored.
    pub sampling: Sampling,
    /// Fixes this request's draws, whatever else is running.
    pub seed: u64,
    /// Any of these ends the answer.
    pub end_tokens: Vec<u32>,
}

impl Generation {
    /// The settings for a user who has chosen none.
    pub const USUAL_SAMPLING: Sampling =
        Sampling { temperature: 0.8, top_k: 40, top_p: 0.95, min_p: 0.05, seed: 0 };
}

/// Why a request is over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Finish {
    /// The model wrote one of its end tokens.
    EndToken,
    /// The text reached a stop string.
    StopString,
    /// It has as many tokens as were asked for.
    MaxTokens,
    /// The context has no room for another token.
    ContextFull,
}

/// The result of one output row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Event {
    /// Whose row it was.
    pub request: RequestId,
    /// The token that was sampled or scored.
    pub token: u32,
    /// Set on a request's last event.
    pub finish: Option<Finish>,
}
