//! How well a model predicts a text.

use crate::{Adaptation, Engine, Error, Request, RequestKind, Result};

/// The predictions scored so far.
#[derive(Clone, Copy, Debug, Default)]
pub struct Perplexity {
    /// The number of predictions.
    pub tokens: usize,
    negative_log_likelihood: f64,
}

impl Perplexity {
    /// Scores the predictions of a chunk from position `warmup` on, starting with an empty KV
    /// cache. The engine's head must be [`crate::Head::LogProb`].
    pub fn add_chunk(
        &mut self,
        engine: &mut Engine,
        chunk: Vec<u32>,
        warmup: usize,
        adaptation: Adaptation,
    ) -> Result<()> {
        engine.scheduler().reset();
        engine.submit(Request::new(chunk, RequestKind::Score { from: warmup }, adaptation))?;
        while !engine.scheduler().is_idle() {
            if engine.step()?.iter().any(|event| event.failed) {
                return Err(Error::NotFinite);
            }
            self.tokens += engine.scores().len();
            self.negative_log_likelihood -=
                engine.scores().iter().copied().map(f64::from).sum::<f64>();
        }
        Ok(())
    }

    /// The exponential of the mean negative log-probability.
    pub fn value(self) -> f64 {
        (self.negative_log_likelihood / self.tokens as f64).exp()
    }
}
