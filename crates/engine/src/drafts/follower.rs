//! Fills a drafting model's KV cache, by running it without its head on the rows of every step.
//!
//! It takes the target's pages and slots, in tensors of its own. So the prefix cache, preemption
//! and the release of rejected drafts serve it too. Nobody waits for its steps, since a device runs
//! them in order with the target's.

use quantmill_graph::{Batch, Executable, PREVIOUS_OUTPUT, Program, Sequence};
use quantmill_models::DraftKind;

use crate::{Result, Scheduler};

pub struct Follower {
    kind: DraftKind,
    executable: Box<dyn Executable>,
    shape: DraftShape,
    batch: Batch,
    /// How many of its steps have not been waited for, and how many the device takes.
    in_flight: usize,
    steps_in_flight: usize,
}

/// What a batch for a drafting model must fit.
#[derive(Clone, Copy, Debug)]
pub struct DraftShape {
    vocabulary: usize,
    /// Its groups of state.
    pub groups: usize,
}

impl DraftShape {
    /// `vocabulary` is that of the embedding that `program` reads.
    pub fn new(program: &Program, vocabulary: usize) -> Self {
        Self { vocabulary, groups: program.state_groups().len() }
    }

    /// Appends a sequence whose groups all use `pages`.
    pub fn push(self, batch: &mut Batch, tokens: &[u32], position: usize, pages: &[u32]) {
        let known = |&token: &u32| if token < PREVIOUS_OUTPUT { self.known(token) } else { token };
        batch.push(tokens.iter().map(known), position, std::iter::repeat_n(pages, self.groups));
    }

    /// A token that the drafter lacks is padding, or stands for a failed row, so any other will do.
    pub fn known(self, token: u32) -> u32 {
        token.min(self.vocabulary as u32 - 1)
    }
}

impl Follower {
    pub fn new(
        kind: DraftKind,
        executable: Box<dyn Executable>,
        shape: DraftShape,
        steps_in_flight: usize,
    ) -> Self {
        Self { kind, executable, shape, batch: Batch::default(), in_flight: 0, steps_in_flight }
    }

    /// Has `target` run the step that was planned last, and runs the drafter on the same rows.
    /// `inputs` are the target's.
    pub fn submit_with(
        &mut self,
        target: &mut dyn Executable,
        inputs: &[&[f32]],
        plan: &Scheduler,
    ) -> Result<()> {
        let step = plan.last_planned();
        if self.kind == DraftKind::Mtp {
            // An MTP block reads the step's hidden states and sampled tokens, so it goes second.
            target.submit(step, inputs)?;
            // After an error the caller assumes that no step is in flight, so wait for the target's.
            self.submit(step, &plan.following_tokens()).inspect_err(|_| _ = target.wait())
        } else {
            // A smaller model goes first: it may read the previous step's sampled tokens, which this
            // step overwrites.
            self.submit(step, &step.tokens)?;
            Ok(target.submit(step, inputs)?)
        }
    }

    pub fn warm_up(&mut self) -> Result<()> {
        Ok(self.executable.warm_up()?)
    }

    fn submit(&mut self, step: &Batch, tokens: &[u32]) -> Result<()> {
        if self.in_flight == self.steps_in_flight {
            self.in_flight -= 1;
            self.executable.wait()?;
        }
        self.batch.clear();
        self.batch.phase = step.phase;
        for sequence @ Sequence { rows, position, slots, row_slots, .. } in &step.sequences {
            let pages = step.table(sequence, 0);
            self.shape.push(&mut self.batch, &tokens[rows.clone()], *position, pages);
            self.batch.set_slots(*slots);
            self.batch.set_row_slots(*row_slots);
        }
        self.executable.submit(&self.batch, &[])?;
        self.in_flight += 1;
        Ok(())
    }
}
