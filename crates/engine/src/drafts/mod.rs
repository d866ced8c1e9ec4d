//! Drafts for speculative decoding: guesses at a request's next tokens, which one step verifies.
//!
//! Sampling noise depends only on the seed and the position, so a draft is accepted exactly when it
//! equals the token that is drawn. Drafts can change the speed, but not the completion.
//!
//! They come from [`ngram`]s or from a drafting [`model`], which [`find`] looks for and whose KV cache
//! a [`follower`] fills. [`costs`] decides how many are worth verifying.

mod acceptance;
mod costs;
mod find;
mod follower;
mod model;
mod ngram;
mod setup;

use std::fmt::Debug;

use quantmill_graph::{Batch, MAX_DECODE_ROWS, NO_TOKEN};

pub use self::costs::StepCosts;
pub(crate) use self::find::ranked_beside;
pub use self::find::{drafters_beside, rank_drafters};
pub(crate) use self::follower::Follower;
pub use self::ngram::NgramDrafter;
pub(crate) use self::setup::Drafting;
use crate::{GenerationConfig, RequestId, Result};

/// The most drafts with which a sequence still takes a GPU's decode kernels, and can be rolled back
/// in a recurrent model.
pub(crate) const DECODE_DRAFTS: usize = MAX_DECODE_ROWS - 1;

/// Where the drafts of speculative decoding come from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Draft {
    /// A drafting model if there is one, and else n-grams, as far as their acceptance and the load
    /// make drafts worth verifying. Where memory is too short, there are none.
    #[default]
    Auto,
    /// There are no drafts.
    Off,
    /// Whenever the last tokens have occurred before, those that followed them there.
    Ngram,
    /// A drafting model: an MTP block, Gemma 4's drafter, or a smaller model. It is an error if
    /// there is none. Given a count of draft tokens, it drafts that many whatever becomes of them.
    Model,
}

/// Guesses the next tokens of requests.
pub trait Drafter: Debug + Send {
    /// For each of up to `most` drafts that it could make after `tokens`, the chance that it and all
    /// before it are accepted. This must be cheap. A request's `tokens` only grow from one call to
    /// the next, and so show which earlier drafts were right.
    fn chances(&mut self, _request: RequestId, _tokens: &[u32], most: usize) -> Vec<f32> {
        vec![1.0; most]
    }

    /// Fills in the drafts of requests that have just had a token from `step`, which sampled
    /// `results`. They come together, so that a drafter which runs a model can batch them.
    fn draft(&mut self, step: &Batch, results: &[u32], requests: &mut [DraftRequest])
    -> Result<()>;

    /// Drops what it remembers of a request that is over.
    fn forget(&mut self, _request: RequestId) {}

    /// Compiles every kernel that it can need.
    fn warm_up(&mut self) -> Result<()> {
        Ok(())
    }
}

/// One request's part in [`Drafter::draft`].
#[derive(Debug)]
pub struct DraftRequest<'a> {
    /// Which request it is.
    pub id: RequestId,
    /// Its prompt and its completion so far.
    pub tokens: &'a [u32],
    /// Its sampling and its seed, with which a drafter can draw with the model's own noise.
    pub generation: &'a GenerationConfig,
    /// The output row of the step that gave its last token.
    pub output_row: usize,
    /// Its pages of full attention, which reach as far as its drafts will.
    pub pages: &'a [u32],
    /// In a recurrent model, the slot with its state before its last token.
    pub slot: u32,
    /// How many drafts are wanted. It is at least 1.
    pub count: usize,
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
    /// With these, drafts that are unlikely to repay their time are left out.
    pub costs: Option<StepCosts>,
}

/// The drafts of a guided request, which need masks before they can be verified.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GuidedDrafts([u32; DECODE_DRAFTS]);

impl GuidedDrafts {
    pub(crate) fn new(drafts: &[u32]) -> Self {
        Self(std::array::from_fn(|index| drafts.get(index).copied().unwrap_or(NO_TOKEN)))
    }

    /// The drafts. There may be none.
    pub fn tokens(&self) -> &[u32] {
        &self.0[..self.0.partition_point(|&token| token != NO_TOKEN)]
    }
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
