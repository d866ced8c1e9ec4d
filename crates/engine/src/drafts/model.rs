//! Drafts from a drafting model, which runs once for each draft of all requests together.
//!
//! Each run takes its tokens and its hidden state from the run before, on the device, so the runs
//! are submitted without waiting for each other. They sample with the target's own noise.

use std::cmp::Reverse;
use std::fmt;

use quantmill_graph::{Batch, Executable, OutputRow, PREVIOUS_OUTPUT, Phase, Sequence, StateSlots};
use quantmill_models::{DraftKind, Shortlist};

use super::acceptance::Acceptance;
use super::follower::DraftShape;
use super::{DraftRequest, Drafter};
use crate::{RequestId, Result};

/// The shortlist is judged on this many of a request's last tokens.
const RECENT_TOKENS: usize = 64;

pub struct ModelDrafter {
    pub(super) kind: DraftKind,
    /// With the whole head, then with the shortlist if there is one.
    pub(super) executables: Vec<Box<dyn Executable>>,
    pub(super) shortlist: Shortlist,
    pub(super) shape: DraftShape,
    /// That of the target.
    pub(super) vocabulary: usize,
    /// A recurrent drafter has further slots from this one on, for its state within the drafts.
    pub(super) first_own_slot: usize,
    pub(super) steps_in_flight: usize,
    pub(super) acceptance: Acceptance,
}

impl Drafter for ModelDrafter {
    fn chances(&mut self, request: RequestId, tokens: &[u32], most: usize) -> Vec<f32> {
        self.acceptance.chances(request, tokens, most)
    }

    fn draft(
        &mut self,
        step: &Batch,
        results: &[u32],
        requests: &mut [DraftRequest],
    ) -> Result<()> {
        // With the most drafts first, a request has the same row in every run that it is part of.
        requests.sort_by_key(|request| Reverse(request.count));
        let outputs = Vec::from_iter(step.output_sequences());
        let batches = (0..requests[0].count).map(|depth| {
            let drafting = &requests[..requests.partition_point(|it| it.count > depth)];
            self.batch(Origin { step, outputs: &outputs, results }, drafting, depth)
        });
        let batches = Vec::from_iter(batches);
        let is_short = requests.iter().all(|request| self.suits_shortlist(request.tokens));
        let head = if is_short { self.executables.len() - 1 } else { 0 };
        run_all(self.executables[head].as_mut(), &batches, self.steps_in_flight, |tokens| {
            requests.iter_mut().zip(tokens).for_each(|(it, &token)| it.drafts.push(token));
        })?;

        for DraftRequest { id, tokens, drafts, .. } in requests {
            self.acceptance.expect(*id, tokens.len(), drafts);
            let usable = drafts.iter().take_while(|&&token| (token as usize) < self.vocabulary);
            drafts.truncate(usable.count());
        }
        Ok(())
    }

    fn forget(&mut self, request: RequestId) {
        self.acceptance.forget(request);
    }

    fn warm_up(&mut self) -> Result<()> {
        Ok(self.executables.iter_mut().try_for_each(|executable| executable.warm_up())?)
    }
}

/// The target's step that drafts follow.
#[derive(Clone, Copy)]
struct Origin<'a> {
    step: &'a Batch,
    /// Its [`Batch::output_sequences`].
    outputs: &'a [Sequence],
    results: &'a [u32],
}

impl ModelDrafter {
    /// The run that gives each of `requests` the draft after `depth` others.
    fn batch(&self, origin: Origin, requests: &[DraftRequest], depth: usize) -> Batch {
        let mut batch = Batch { phase: Some(Phase::Decode), ..Batch::default() };
        // The first run reads the target's hidden states, one for each of its output rows. So it has
        // all those rows too, although it needs only one for each request.
        let reads_target = depth == 0 && self.kind != DraftKind::Model;
        if reads_target {
            for rows in origin.outputs.chunk_by(|first, second| first.tables == second.tables) {
                let results = &origin.results[rows[0].rows.start..][..rows.len()];
                let tokens = Vec::from_iter(results.iter().map(|&it| self.shape.known(it)));
                self.push_beside(&mut batch, &tokens, origin.step, &rows[0]);
            }
        }
        for (index, request) in requests.iter().enumerate() {
            if !reads_target {
                self.push_row(&mut batch, origin, request, index, depth);
            }
            let (generation, last) = (request.generation, request.tokens.len() - 1);
            batch.outputs.push(OutputRow {
                row: if reads_target { request.output_row } else { index },
                sampling: generation.sampling.at(generation.seed, last + depth),
                ..OutputRow::default()
            });
        }
        batch
    }

    /// Appends the row of the `index`th request, whose token is its last or its latest draft.
    fn push_row(
        &self,
        batch: &mut Batch,
        Origin { step, outputs, .. }: Origin,
        request: &DraftRequest,
        index: usize,
        depth: usize,
    ) {
        let last = request.tokens.len() - 1;
        let token =
            [if depth == 0 { request.tokens[last] } else { PREVIOUS_OUTPUT | index as u32 }];
        match self.kind {
            // An assistant has no KV cache of its own, so it attends from the target's last position.
            DraftKind::Assistant => {
                self.push_beside(batch, &token, step, &outputs[request.output_row])
            }
            // An MTP block's row at position p takes the token at p + 1.
            DraftKind::Mtp => self.shape.push(batch, &token, last + depth - 1, request.pages),
            DraftKind::Model => {
                self.shape.push(batch, &token, last + depth, request.pages);
                let write = (self.first_own_slot + index) as u32;
                let read = if depth == 0 { request.slot } else { write };
                batch.set_slots(StateSlots { read, write });
            }
        }
    }

    /// Appends rows from the position of an output row of `step` on, over the pages that it had.
    /// The host may have released those since, but no other step has written them.
    fn push_beside(&self, batch: &mut Batch, tokens: &[u32], step: &Batch, output: &Sequence) {
        let tables = (0..self.shape.groups).map(|group| step.table(output, group));
        batch.push(tokens.iter().copied(), output.position, tables);
    }

    fn suits_shortlist(&self, tokens: &[u32]) -> bool {
        let recent = &tokens[tokens.len().saturating_sub(RECENT_TOKENS)..];
        let listed = recent.iter().filter(|&&token| (token as usize) < self.shortlist.tokens);
        listed.count() as f32 >= self.shortlist.least_coverage * recent.len() as f32
    }
}

/// Runs the batches with as many in flight as the device takes, and gives `take` the tokens of each.
fn run_all(
    executable: &mut dyn Executable,
    batches: &[Batch],
    steps_in_flight: usize,
    mut take: impl FnMut(&[u32]),
) -> Result<()> {
    let (mut batches, mut in_flight) = (batches.iter(), 0);
    let mut run = || loop {
        while in_flight < steps_in_flight
            && let Some(batch) = batches.next()
        {
            executable.submit(batch, &[])?;
            in_flight += 1;
        }
        if in_flight == 0 {
            return Ok(());
        }
        in_flight -= 1;
        executable.wait()?;
        take(executable.output(0));
    };
    let outcome = run();
    (0..in_flight).for_each(|_| _ = executable.wait());
    outcome
}

impl fmt::Debug for ModelDrafter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ModelDrafter").field("kind", &self.kind).finish_non_exhaustive()
    }
}
