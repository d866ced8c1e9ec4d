//! Logit processing: the biases and the token mask that are applied to a row before sampling.

use bytemuck::{Pod, Zeroable};

use crate::{Batch, Limits, Op, Program};

/// Tokens in a row of [`Op::TopLogProbs`]: the sampled one, then the twenty likeliest.
pub const TOP_LOG_PROBS_WIDTH: usize = 21;

/// A change to one token's logit: `amount + if logit > 0 { logit / penalty } else { logit * penalty }`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
pub struct LogitBias {
    /// The token's id.
    pub token: u32,
    /// A finite amount.
    pub amount: f32,
    /// The repetition penalty: positive and finite. 1 is none.
    pub penalty: f32,
}

impl LogitBias {
    /// A bias with no repetition penalty.
    pub fn adding(token: u32, amount: f32) -> Self {
        Self { token, amount, penalty: 1.0 }
    }
}

/// Where one output row's biases and mask are in its batch. [`Batch::push_edits`] makes one, and
/// the default changes nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LogitEdits {
    /// The index of its first bias in [`Batch::biases`]. Its biases are sorted by token, with no
    /// token twice.
    pub first_bias: usize,
    /// How many it has: up to [`LogitEdits::max_biases`].
    pub bias_count: usize,
    /// Where in [`Batch::masks`] its mask starts. Bit `t % 32` of word `t / 32` allows token `t`.
    pub mask: Option<usize>,
}

impl LogitEdits {
    /// What is added to the logit of a token that a mask forbids. No sampling noise can overcome
    /// it. It is finite, so a masked row is not mistaken for one with an infinite logit.
    pub const FORBIDDEN: f32 = -1e30;

    /// How many biases a request may set. Penalties add up to one more for each token of its
    /// context.
    pub const MAX_REQUEST_BIASES: usize = 1024;

    /// The most biases of one row.
    pub fn max_biases(limits: Limits, vocabulary: usize) -> usize {
        limits.context.saturating_add(Self::MAX_REQUEST_BIASES).min(vocabulary)
    }

    /// The length of a mask, in 32-bit words.
    pub fn mask_words(vocabulary: usize) -> usize {
        vocabulary.div_ceil(32)
    }
}

impl Batch {
    /// Appends one row's biases and mask, for its [`crate::OutputRow::edits`].
    pub fn push_edits(
        &mut self,
        biases: impl IntoIterator<Item = LogitBias>,
        mask: Option<&[u32]>,
    ) -> LogitEdits {
        let (first_bias, mask_start) = (self.biases.len(), self.masks.len());
        self.biases.extend(biases);
        self.masks.extend(mask.unwrap_or_default());
        let bias_count = self.biases.len() - first_bias;
        LogitEdits { first_bias, bias_count, mask: mask.map(|_| mask_start) }
    }

    /// One row's biases.
    pub fn biases_of(&self, edits: LogitEdits) -> &[LogitBias] {
        &self.biases[edits.first_bias..][..edits.bias_count]
    }
}

impl Program {
    /// The maximum lengths of [`Batch::biases`] and [`Batch::masks`] within `limits`. Both are 0
    /// for a program without [`Op::ProcessLogits`].
    pub fn logit_edit_capacity(&self, limits: Limits) -> (usize, usize) {
        let processed = self.ops.iter().filter_map(|op| match op {
            Op::ProcessLogits { logits, .. } => Some(self[*logits].width),
            _ => None,
        });
        let vocabulary = processed.max().unwrap_or(0);
        let each = (LogitEdits::max_biases(limits, vocabulary), LogitEdits::mask_words(vocabulary));
        (limits.outputs * each.0, limits.outputs * each.1)
    }
}
