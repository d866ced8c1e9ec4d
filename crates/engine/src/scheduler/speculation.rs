//! Which requests bring drafts to a step, and what becomes of them.
//!
//! Drafts are made as soon as a step has ended, unless the next is in flight already. They follow a
//! request's newest token as further rows of its sequence, and each row wants a result. They get
//! only the room that no other row wants, and never cause a preemption.

use std::ops::Range;

use super::Scheduler;
use crate::drafts::GuidedDrafts;
use crate::task::Task;
use crate::{DraftCounts, DraftRequest, Event, EventKind};

impl Scheduler {
    /// Whether the step after the one in flight should wait for it, so that it can have drafts.
    pub(super) fn expects_drafts(&mut self) -> bool {
        let all = 0..self.running.len();
        self.speculation.is_some()
            && self.draft_counts_for(&Vec::from_iter(all)).iter().any(|&count| count > 0)
    }

    /// Gives drafts to the requests that the step which has just ended gave a token.
    pub(super) fn draft(&mut self, results: &[u32]) {
        if self.speculation.is_none() || !self.in_flight.is_empty() || !self.reserve_next_tokens() {
            return;
        }
        let (indices, events): (Vec<_>, Vec<_>) = self.last_events().into_iter().unzip();
        let mut counts = self.draft_counts_for(&indices);
        for (&index, count) in indices.iter().zip(&mut counts).filter(|it| *it.1 > 0) {
            let task = &mut self.running[index];
            if !self.cache.pages.reserve(&mut task.pages, task.tokens.len() + *count) {
                *count = 0;
            }
        }
        let request = |((&index, event), count): ((&usize, usize), usize)| {
            let task = &self.running[index];
            Some(DraftRequest {
                id: task.id,
                tokens: &task.tokens,
                generation: task.generation().filter(|_| count > 0)?,
                output_row: self.events[event].row,
                pages: task.pages.iter().next()?,
                slot: task.slot.current(),
                count,
                drafts: vec![],
            })
        };
        let mut requests =
            Vec::from_iter(indices.iter().zip(events).zip(counts).filter_map(request));
        let Some(speculation) = self.speculation.as_mut().filter(|_| !requests.is_empty()) else {
            return;
        };
        if let Err(error) = speculation.drafter.draft(&self.batch, results, &mut requests) {
            self.draft_error = Some(error);
            return;
        }
        let usable = |DraftRequest { id, mut drafts, count, generation, .. }| {
            // No row is needed after an end token.
            let end = drafts.iter().position(|token| generation.end_tokens.contains(token));
            drafts.truncate(end.unwrap_or(count).min(count));
            (id, drafts)
        };
        for (id, drafts) in Vec::from_iter(requests.into_iter().map(usable)) {
            if let Some(index) = self.index_of(id) {
                self.running[index].drafts = drafts;
            }
        }
    }

    /// Marks the last event of each guided request with the drafts that its masks are to cover.
    pub(super) fn ask_for_masks(&mut self) {
        if self.awaits_masks() {
            for (index, event) in self.last_events() {
                let task = &self.running[index];
                self.events[event].to_guide =
                    task.awaits_mask().then(|| GuidedDrafts::new(&task.drafts));
            }
        }
    }

    /// Cuts the drafts of the `ready` requests to the room that a step with this budget has left.
    pub(super) fn trim_drafts(&mut self, ready: &[usize], budget: usize) {
        let (_, mut spare) = self.rows_and_spare(ready.iter().map(|&it| &self.running[it]), budget);
        for &index in ready {
            let drafts = &mut self.running[index].drafts;
            drafts.truncate(spare);
            spare -= drafts.len();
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

        self.cache.settle_drafts(task, accepted);
        self.verifications += 1;
        self.draft_counts += DraftCounts { drafted: drafts.len(), accepted };
    }

    /// How many drafts each of these running requests should bring to the next step.
    fn draft_counts_for(&mut self, indices: &[usize]) -> Vec<usize> {
        let (rows, mut spare) = self.rows_and_spare(self.running.iter(), self.token_budget());
        if self.cache.slots.is_some() {
            spare = spare.min(self.capacity.draft_slots);
        }
        let Some(speculation) = &mut self.speculation else { return vec![] };
        let chances = |&index: &usize| {
            let task = &self.running[index];
            match task.room_for_drafts().min(speculation.tokens).min(spare) {
                0 => vec![],
                most => speculation.drafter.chances(task.id, &task.tokens, most),
            }
        };
        let chances = Vec::from_iter(indices.iter().map(chances));
        speculation.costs.unwrap_or_default().best_counts(&chances, rows, spare)
    }

    /// The rows that these tasks have pending, and the room for drafts that they leave in a step.
    fn rows_and_spare<'a>(
        &self,
        tasks: impl Iterator<Item = &'a Task> + Clone,
        budget: usize,
    ) -> (usize, usize) {
        let rows: usize = tasks.clone().map(Task::pending).sum();
        let outputs: usize = tasks.map(Task::pending_outputs).sum();
        (rows, budget.saturating_sub(rows).min(self.limits.outputs.saturating_sub(outputs)))
    }

    /// Each request that has just sampled a token and goes on: its index, and that of its last event.
    fn last_events(&self) -> Vec<(usize, usize)> {
        let last = |(at, event): (usize, &Event)| {
            let is_last = self.events.get(at + 1).is_none_or(|next| next.request != event.request);
            let index = self.index_of(event.request)?;
            (is_last && event.kind == EventKind::Sampled).then_some((index, at))
        };
        self.events.iter().enumerate().filter_map(last).collect()
    }
}
