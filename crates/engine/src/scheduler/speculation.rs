//! Which requests bring drafts to a step, and what becomes of them.
//!
//! Drafts follow a request's newest token as further rows of its sequence, and each row wants a
//! result. They get only the room that no other row wants, and never cause a preemption. Requests
//! with a grammar take none, since each row would need a mask.

use std::ops::Range;

use super::Scheduler;
use crate::{DraftCounts, DraftRequest};

/// Reading the weights takes about as long as computing this many rows. On a CPU, a step of `n` rows
/// takes a time in proportion to `n` plus this.
const STEP_OVERHEAD_ROWS: f32 = 2.0;

impl Scheduler {
    /// Gives drafts to those of the `ready` requests that are decoding, within a step's token budget.
    pub(super) fn draft(&mut self, ready: &[usize], budget: usize) {
        let Some(speculation) = &mut self.speculation else { return };
        let tasks = ready.iter().map(|&index| &self.running[index]);
        let rows: usize = tasks.clone().map(|task| task.pending()).sum();
        let outputs: usize = tasks.map(|task| task.pending_outputs()).sum();
        let mut spare =
            budget.saturating_sub(rows).min(self.limits.outputs.saturating_sub(outputs));
        let is_recurrent = self.cache.slots.is_some();
        let least_chance =
            if speculation.is_adaptive { break_even_chance(rows, is_recurrent) } else { 0.0 };
        let request = |&index: &usize| {
            let task = &self.running[index];
            let (generation, room) = task.room_for_drafts()?;
            let (id, tokens, most) =
                (task.id, &task.tokens, room.min(speculation.tokens).min(spare));
            let request =
                DraftRequest { id, tokens, generation, most, least_chance, drafts: vec![] };
            (most > 0).then_some((index, request))
        };
        let (indices, mut requests): (Vec<_>, Vec<_>) = ready.iter().filter_map(request).unzip();
        speculation.drafter.draft(&mut requests);

        let usable = |DraftRequest { mut drafts, most, generation, .. }| {
            // No row is needed after an end token.
            let end = drafts.iter().position(|token| generation.end_tokens.contains(token));
            drafts.truncate(end.unwrap_or(most).min(most).min(spare));
            spare -= drafts.len();
            drafts
        };
        let drafts = Vec::from_iter(requests.into_iter().map(usable));
        for (index, drafts) in indices.into_iter().zip(drafts) {
            self.running[index].drafts = drafts;
        }
    }

    /// Takes the results of a running request that brought drafts, up to the first that differs from
    /// its draft. That one is right too, since all that it followed was.
    pub(super) fn verify(&mut self, index: usize, rows: Range<usize>, results: &[u32]) {
        let task = &mut self.running[index];
        let drafts = std::mem::take(&mut task.drafts);
        let pairs = drafts.iter().zip(&results[rows.clone()]);
        let accepted = pairs.take_while(|(draft, result)| draft == result).count();
        let last = rows.start + accepted;
        for (row, &token) in (rows.start..).zip(&drafts[..accepted]) {
            task.draft_counts += DraftCounts { drafted: 1, accepted: 1 };
            self.events.push(task.record(row, token));
        }
        task.draft_counts.drafted += drafts.len() - accepted;
        self.events.push(task.record(last, results[last]));

        let counts = DraftCounts { drafted: drafts.len(), accepted };
        self.cache.settle_drafts(task, counts);
        self.verifications += 1;
        self.draft_counts += counts;
    }
}

/// The chance of acceptance at which one more row repays its time, in a step of this many. It nears
/// 1 under load, where the weights are read for many rows already.
fn break_even_chance(rows: usize, is_recurrent: bool) -> f32 {
    let rows = rows as f32 + 1.0;
    let chance = rows / (rows + STEP_OVERHEAD_ROWS);
    // There, a rejection also wastes the rows before it, so about half as many can be afforded.
    if is_recurrent { chance.sqrt() } else { chance }
}
