//! How well a model predicts a text.

use crate::{Adaptation, Engine, Error, Request, RequestKind, Result};

/// The predictions scored so far.
#[derive(Clone, Copy, Debug, Default)]
pub struct Perplexity {
    /// How many there are.
    pub tokens: usize,
    surprise: f64,
}

impl Perplexity {
    /// Scores a chunk from an empty cache: the predictions at its positions from `warmup` on. The
    /// engine's head is [`quantmill_models::Head::LogProb`].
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
            self.surprise -= engine.scores().iter().copied().map(f64::from).sum::<f64>();
        }
        Ok(())
    }

    /// The exponential of the mean negative log-probability.
    pub fn value(self) -> f64 {
        (self.surprise / self.tokens as f64).exp()
    }
}
