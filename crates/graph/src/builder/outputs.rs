//! The ops that end a step: they have a row for each wanted output.

use super::Builder;
use crate::{Element, Error, Op, Result, Rows, TOP_LOG_PROBS_WIDTH, Value};

impl Builder {
    /// Keeps the rows that the batch wants results for.
    pub fn select_outputs(&mut self, input: Value) -> Result<Value> {
        self.gather(input, Rows::Outputs)
    }

    /// Applies each output row's biases and mask.
    pub fn process_logits(&mut self, logits: Value) -> Result<Value> {
        let output = self.floats(Rows::Outputs, self.vocabulary("process_logits", logits)?);
        self.push(Op::ProcessLogits { logits, output }, output)
    }

    /// Picks a token id for each output row.
    pub fn sample(&mut self, logits: Value) -> Result<Value> {
        self.vocabulary("sample", logits)?;
        let output = self.value(Rows::Outputs, 1, Element::U32);
        self.push(Op::Sample { logits, output }, output)
    }

    /// The log-probability of each output row's target.
    pub fn log_prob(&mut self, logits: Value) -> Result<Value> {
        self.vocabulary("log-probability", logits)?;
        let output = self.floats(Rows::Outputs, 1);
        self.push(Op::LogProb { logits, output }, output)
    }

    /// The ids and log-probabilities of a [`Builder::sample`]'s token and of the likeliest ones.
    pub fn top_log_probs(&mut self, logits: Value, sampled: Value) -> Result<(Value, Value)> {
        let vocabulary = self.vocabulary("top log-probabilities", logits)?;
        let drawn = self.program.ops.iter().any(|op| {
            matches!(*op, Op::Sample { logits, output }
                if output == sampled && self.program[logits].width == vocabulary)
        });
        ensure!(drawn, "top log-probabilities", "the tokens were not sampled from this vocabulary");
        let ids = self.value(Rows::Outputs, TOP_LOG_PROBS_WIDTH, Element::U32);
        let log_probs = self.floats(Rows::Outputs, TOP_LOG_PROBS_WIDTH);
        self.push(Op::TopLogProbs { logits, sampled, ids, log_probs }, (ids, log_probs))
    }

    /// The vocabulary size, which is the width of `logits`. They must be in [`Rows::Outputs`].
    fn vocabulary(&self, op: &'static str, logits: Value) -> Result<usize> {
        let (rows, width) = self.shape(op, logits)?;
        ensure!(rows == Rows::Outputs, op, "select the output rows first");
        Ok(width)
    }
}
