//! Runs an embedder or a reranker. Texts of any length share a step, with no padding.

mod builder;
mod inputs;

use std::cmp::Reverse;
use std::sync::Arc;

use quantmill_graph::{AXES, Batch, Device, Executable, Limits, OutputRow};
use quantmill_models::encoder::{POSITION_AXIS, TYPE_AXIS};

pub use self::builder::EncoderBuilder;
pub use self::inputs::{EncoderInput, EncoderSpec, InputOptions};
use crate::{Error, Result};

/// A loaded embedder or reranker.
pub struct Encoder {
    /// What makes its inputs, and reads its rows. That needs no device, so any thread can do it.
    pub spec: Arc<EncoderSpec>,
    /// Where it runs.
    pub device: Arc<dyn Device>,
    executable: Box<dyn Executable>,
    limits: Limits,
    /// A step takes no further text that would bring it past this. One text may be longer.
    step_tokens: usize,
    steps_in_flight: usize,
}

impl Encoder {
    /// How many tokens a call of [`Self::run`] needs to keep the device busy.
    pub fn busy_tokens(&self) -> usize {
        self.step_tokens * self.steps_in_flight.pow(2)
    }

    /// Compiles every kernel that a step can need.
    pub fn warm_up(&mut self) -> Result<()> {
        Ok(self.executable.warm_up()?)
    }

    /// The row of each input, for [`EncoderSpec::embedding`] or [`EncoderSpec::score`].
    pub fn run(&mut self, inputs: &[&EncoderInput]) -> Result<Vec<Vec<f32>>> {
        let (steps, mut rows) = (self.plan(inputs), vec![vec![]; inputs.len()]);
        let (mut submitted, mut outcome) = (0, Ok(()));
        for (index, step) in steps.iter().enumerate() {
            while outcome.is_ok() && submitted < steps.len().min(index + self.steps_in_flight) {
                let batch = batch(steps[submitted].iter().map(|&input| inputs[input]));
                outcome = self.executable.submit(&batch, &[]);
                submitted += usize::from(outcome.is_ok());
            }
            // After a failure, the steps in flight are still waited for, so that the next call finds none.
            if index == submitted {
                break;
            }
            outcome = outcome.and(self.executable.wait());
            if outcome.is_ok() {
                let results = self.executable.floats(0).chunks(self.spec.width);
                step.iter().zip(results).for_each(|(&input, row)| rows[input] = row.to_vec());
            }
        }
        outcome.map(|()| rows).map_err(Error::from)
    }

    /// The indices of each step's inputs. Texts of like length go together, which evens out the work
    /// of attention.
    fn plan(&self, inputs: &[&EncoderInput]) -> Vec<Vec<usize>> {
        let mut order = Vec::from_iter(0..inputs.len());
        order.sort_by_key(|&input| Reverse(inputs[input].tokens()));
        let (mut steps, mut tokens) = (Vec::<Vec<usize>>::new(), 0);
        for input in order {
            tokens += inputs[input].tokens();
            match steps.last_mut() {
                Some(step) if tokens <= self.step_tokens && step.len() < self.limits.sequences => {
                    step.push(input);
                }
                _ => {
                    tokens = inputs[input].tokens();
                    steps.push(vec![input]);
                }
            }
        }
        steps
    }
}

fn batch<'a>(inputs: impl Iterator<Item = &'a EncoderInput>) -> Batch {
    let mut batch = Batch::default();
    for EncoderInput { tokens, pooled } in inputs {
        // A causal trunk's layers ignore how far the batch lets a token see.
        let row = batch.push_bidirectional(tokens.ids.iter().copied()).start + pooled.start;
        batch.set_coordinates((0..).zip(&tokens.types).map(|(position, &kind)| {
            let mut coordinates = [0; AXES];
            (coordinates[POSITION_AXIS], coordinates[TYPE_AXIS]) = (position, kind);
            coordinates
        }));
        batch.outputs.push(OutputRow { row, pooled: pooled.len(), ..OutputRow::default() });
    }
    batch
}
