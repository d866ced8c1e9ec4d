//! Drafts for speculative decoding: guesses at a request's next tokens, which one step verifies.
//!
//! Sampling noise depends only on the seed and the position, so a draft is accepted exactly when it
//! equals the token that is drawn. Drafts can change the speed, but not the completion.

mod ngram;

use std::fmt::Debug;

pub use self::ngram::NgramDrafter;
use crate::{GenerationConfig, RequestId};

/// Where the drafts of speculative decoding come from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Draft {
    /// On the CPU, n-grams, as far as their acceptance and the load make them worth verifying. On a
    /// GPU, or where memory is too short, there are no drafts.
    #[default]
    Auto,
    /// There are no drafts.
    Off,
    /// Whenever the last tokens have occurred before, those that followed them there.
    Ngram,
}

/// Guesses the next tokens of requests.
pub trait Drafter: Debug + Send {
    /// Fills in the drafts of a step's requests. They come together, so that a drafter which runs
    /// a model can batch them.
    fn draft(&mut self, requests: &mut [DraftRequest]);

    /// Drops what it remembers of a request that is over.
    fn forget(&mut self, request: RequestId);
}

/// One request's part in [`Drafter::draft`].
#[derive(Debug)]
pub struct DraftRequest<'a> {
    /// Which request it is.
    pub id: RequestId,
    /// Its prompt and its completion so far. They only grow from one call to the next, and so show
    /// which earlier drafts were right.
    pub tokens: &'a [u32],
    /// Its sampling and its seed, with which a drafter can draw with the model's own noise.
    pub generation: &'a GenerationConfig,
    /// The most drafts that can be verified.
    pub most: usize,
    /// A draft is wanted only if it has this chance of being accepted, along with all before it.
    pub least_chance: f32,
    /// The result, which starts empty: tokens of the model's vocabulary.
    pub drafts: Vec<u32>,
}

/// A scheduler's drafter, and how much it is asked for.
#[derive(Debug)]
pub struct Speculation {
    /// The source of drafts.
    pub drafter: Box<dyn Drafter>,
    /// The most drafts of one request in one step.
    pub tokens: usize,
    /// Whether drafts that are unlikely to repay their rows are left out.
    pub is_adaptive: bool,
}

/// What has become of drafts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DraftCounts {
    /// The tokens that were verified.
    pub drafted: usize,
    /// Those of them that joined a completion.
    pub accepted: usize,
}

impl std::ops::AddAssign for DraftCounts {
    fn add_assign(&mut self, other: Self) {
        self.drafted += other.drafted;
        self.accepted += other.accepted;
    }
}
