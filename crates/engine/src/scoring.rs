//! How well a model predicts given tokens.

use crate::{Adaptation, Engine, Error, Request, RequestKind, Result};

impl Engine {
    /// The log-probability of each token of `ids` after position `from`, starting with an empty KV
    /// cache. The engine's head must be [`crate::Head::LogProb`].
    pub fn log_probs(&mut self, ids: &[u32], from: usize, how: Adaptation) -> Result<Vec<f32>> {
        self.scheduler().reset();
        self.submit(Request::new(ids.into(), RequestKind::Score { from }, how))?;
        let mut scores = vec![];
        while !self.scheduler().is_idle() {
            if self.step()?.iter().any(|event| event.failed) {
                return Err(Error::NotFinite);
            }
            scores.extend(self.scores());
        }
        Ok(scores)
    }
}
