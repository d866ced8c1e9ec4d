//! How the running requests share a step.
//!
//! Every request that is decoding gets its row. Of the tokens that are left, the prompt whose turn
//! came first is sure of half, so it ends however many others arrive. The rest goes to the groups
//! that have the least left to compute, so a short prompt never waits for a long one. Prompts of equal
//! length thus run one after another, which gives each the earliest first token.
//!
//! On a device that has kernels for each phase, steps of prompts take turns with steps of generated
//! tokens instead.

use std::collections::HashMap;

use quantmill_graph::{Caps, NO_ADAPTER, Phase};

use super::{Chunk, Scheduler};
use crate::RequestGroup;
use crate::task::Task;

/// While any request is decoding, a step takes at most 1/4 of the token budget, so that a long
/// prefill cannot stall it.
const MIXED_BUDGET_DIVISOR: usize = 4;

/// How far the rows of prompts and those of generated tokens are kept apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phases {
    /// They share steps.
    Mixed,
    /// No step has both.
    Apart,
    /// Nor does one stand in for the other in the prefix cache, since their bits differ.
    ApartInCache,
}

impl Phases {
    /// What a device needs.
    pub fn of(caps: &Caps) -> Self {
        match (caps.kernels_by_phase, caps.batch_invariant) {
            (false, _) => Self::Mixed,
            (true, false) => Self::Apart,
            (true, true) => Self::ApartInCache,
        }
    }
}

/// Rows of a step, and how many of them may want a result.
#[derive(Clone, Copy, Default)]
struct Room {
    tokens: usize,
    outputs: usize,
}

impl Scheduler {
    /// Fills the batch with rows of the current variant.
    pub(super) fn fill_batch(&mut self) -> Vec<Chunk> {
        if self.phases == Phases::Mixed {
            return self.fill_with(None);
        }
        let order = match self.prefilled.contains(&self.variant) {
            true => [Phase::Decode, Phase::Prefill],
            false => [Phase::Prefill, Phase::Decode],
        };
        for phase in order {
            let chunks = self.fill_with(Some(phase));
            if !chunks.is_empty() {
                match phase {
                    Phase::Prefill => self.prefilled.insert(self.variant),
                    Phase::Decode => self.prefilled.remove(&self.variant),
                };
                return chunks;
            }
        }
        vec![]
    }

    /// The same with the rows of one phase, or of both.
    fn fill_with(&mut self, phase: Option<Phase>) -> Vec<Chunk> {
        let budget = self.token_budget().max(self.budget_for_pictures());
        let is_ready = |task: &Task| {
            task.adaptation.variant == self.variant
                && phase.is_none_or(|phase| phase == task.phase())
                && !task.awaits_mask()
                && task.pending() > 0
        };
        let ready =
            Vec::from_iter((0..self.running.len()).filter(|&index| is_ready(&self.running[index])));
        self.trim_drafts(&ready, budget);
        let (decoding, mut prefilling): (Vec<_>, Vec<_>) =
            ready.into_iter().partition(|&index| self.running[index].pending() == 1);
        self.batch.clear();
        self.batch.phase = phase;
        let decode = |index| self.schedule(index, self.room(budget, Room::default()));
        let mut chunks = Vec::from_iter(decoding.into_iter().filter_map(decode));

        let first = prefilling.iter().copied().min_by_key(|&index| self.running[index].turn);
        let Some(first) = first else { return chunks };
        let (task, left) = (&self.running[first], self.room(budget, Room::default()));
        let mut reserved = Room {
            tokens: task.pending().min(left.tokens.div_ceil(2)),
            outputs: task.pending_outputs().min(left.outputs.div_ceil(2)),
        };
        self.sort_by_work_left(&mut prefilling);
        for index in prefilling {
            if index == first {
                reserved = Room::default();
            }
            chunks.extend(self.schedule(index, self.room(budget, reserved)));
        }
        chunks
    }

    /// Steps are kept short while requests are decoding, unless more wait for their first token. So
    /// is one that gives all requests but a long prompt their next token.
    pub(super) fn token_budget(&self) -> usize {
        let (most, pending) = (self.limits.tokens, self.running.iter().map(Task::pending));
        let short = most.div_ceil(MIXED_BUDGET_DIVISOR);
        let decoding = pending.clone().filter(|&rows| rows == 1).count();
        let present = (self.running.len() + self.waiting.len()).min(self.limits.sequences);
        let longest = pending.clone().max().unwrap_or(0);
        let others = pending.sum::<usize>() - longest;
        let is_beside_long_prompt = longest > most && (1..=short / 2).contains(&others);
        if 2 * decoding < present && !is_beside_long_prompt {
            return most;
        }
        // The decode rows count, so that the step is a whole number of a GPU's tiles.
        short.max(2 * decoding).min(most)
    }

    /// What the batch has room for, beside what is `reserved`.
    fn room(&self, budget: usize, reserved: Room) -> Room {
        Room {
            tokens: budget - self.batch.tokens.len() - reserved.tokens,
            outputs: self.limits.outputs - self.batch.outputs.len() - reserved.outputs,
        }
    }

    /// Orders running requests by the rows that their groups have yet to compute. One that computes
    /// the start of another's prompt is as urgent as that other.
    fn sort_by_work_left(&self, indices: &mut [usize]) {
        let mut rows = HashMap::<RequestGroup, usize>::new();
        for task in self.running.iter().chain(&self.waiting) {
            *rows.entry(task.group).or_default() += task.pending();
        }
        indices.sort_by_key(|&index| {
            let task = &self.running[index];
            rows[&task.group].min(task.awaited_by.unwrap_or(usize::MAX))
        });
    }

    /// Adds to the batch as many of a task's tokens as there is room for, and then its drafts.
    fn schedule(&mut self, index: usize, room: Room) -> Option<Chunk> {
        let (batch, task) = (&mut self.batch, &mut self.running[index]);
        let (start, first_output) = (task.scheduled, task.next_output.max(task.scheduled));
        let end = (start + task.pending().min(room.tokens)).min(first_output + room.outputs);
        let end = if batch.phase == Some(Phase::Prefill) { end.min(task.decode_from) } else { end };
        let Some((end, slots)) = self.cache.schedule(task, end) else {
            task.drafts.clear();
            return None;
        };
        let ids = task.ids(start..end).chain(task.drafts.iter().copied());
        let rows = batch.push(ids, start, task.pages.iter());
        task.pictures.describe(batch);
        batch.set_slots(slots);
        batch.set_row_slots(task.slot.row_slots());
        batch.adapters.resize(rows.end, task.adaptation.adapter.map_or(NO_ADAPTER, |(id, _)| id));
        for position in first_output..end {
            task.request_output(batch, rows.start + position - start, position);
        }
        task.request_draft_outputs(batch, rows.end - task.drafts.len());
        task.scheduled = end;
        let outputs = end.saturating_sub(first_output) + task.drafts.len();
        Some(Chunk { request: task.id, end, outputs, next_token: task.tokens.get(end).copied() })
    }
}
