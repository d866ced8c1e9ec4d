//! A language model that scores given tokens, as for perplexity.

use std::fmt;

use quantmill_engine::{BuiltEngine, Engine, Head};

use crate::{Device, Result, UnloadedModel};

/// A language model on a device that scores whole texts, and generates none.
pub struct Scorer {
    engine: Engine,
    device: String,
}

impl UnloadedModel {
    /// Loads the weights for scoring texts of up to its context.
    pub fn load_scorer(mut self, device: &Device) -> Result<Scorer> {
        (self.options.parallel, self.options.draft) = (Some(1), crate::Draft::Off);
        let (BuiltEngine { engine, device, .. }, _) = self.build(device, Head::LogProb)?;
        Ok(Scorer { engine, device: device.caps().id.clone() })
    }
}

impl Scorer {
    /// The id of the device that it runs on, or the list of several.
    pub fn device(&self) -> &str {
        &self.device
    }

    /// The natural logarithm of the probability of each of `ids[from + 1..]`, given those before it.
    /// `adapter` names one of [`crate::ModelOptions::adapters`].
    pub fn score(&mut self, ids: &[u32], from: usize, adapter: Option<&str>) -> Result<Vec<f32>> {
        let adaptation = self.engine.adaptation(None, adapter)?;
        Ok(self.engine.log_probs(ids, from, adaptation)?)
    }
}

impl fmt::Debug for Scorer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scorer").field("device", &self.device).finish_non_exhaustive()
    }
}
