//! Where later requests are likely to part from a sequence.
//!
//! Full attention can go on from any cached page. A recurrent layer needs a snapshot of its state
//! at that very position, and a sliding layer the whole window before it. Both are too large to keep
//! everywhere, so they are kept at these points.

use quantmill_graph::PAGE_TOKENS;

/// A chat template may rewrite this many tokens at the end of a prompt in the next turn. Qwen3.5's
/// drops the `<think>` that opens the reply.
const REWRITTEN_TOKENS: usize = 16;

/// A snapshot splits a prefill, which costs a step. It is not worth that if an earlier snapshot
/// leaves at most this many tokens to compute again.
const CHEAP_TOKENS: usize = 2 * PAGE_TOKENS;

/// Two page boundaries of a sequence. One that is 0 stands for none.
#[derive(Clone, Copy, Debug, Default)]
pub struct BranchPoints {
    /// The end of the pages that it shares with earlier requests, such as a system prompt.
    shared: usize,
    /// A little before the end of its prompt, where the next turn of a chat goes on.
    next_turn: usize,
    prompt_tokens: usize,
}

impl BranchPoints {
    /// For a prompt of which the prefix cache has seen the first `matched` tokens.
    pub fn new(matched: usize, prompt_tokens: usize) -> Self {
        let boundary = |position: usize| position / PAGE_TOKENS * PAGE_TOKENS;
        let next_turn = boundary(prompt_tokens.saturating_sub(REWRITTEN_TOKENS));
        Self { shared: boundary(matched).min(next_turn), next_turn, prompt_tokens }
    }

    /// The points, in order.
    pub fn iter(self) -> impl Iterator<Item = usize> {
        [self.shared, self.next_turn].into_iter().filter(|&point| point > 0)
    }

    /// The points that deserve a snapshot, in order, given one at the position `latest`.
    pub fn worth_snapshots(self, mut latest: usize) -> Vec<usize> {
        let mut points = vec![];
        if self.shared >= latest + CHEAP_TOKENS {
            points.push(self.shared);
            latest = self.shared;
        }
        if self.prompt_tokens > latest + CHEAP_TOKENS {
            points.push(self.next_turn);
        }
        points
    }
}
