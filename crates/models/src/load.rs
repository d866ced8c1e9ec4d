//! Moves a model's tensors from its files to a device.

use std::collections::HashMap;
use std::sync::Arc;

use quantmill_graph::{Device, Rope, Tensor, Weight};

use crate::{Blueprint, Decoder, Error, Result, Rotary, Usage};

/// Resident tensors by their names in GGUF.
#[derive(Clone, Default)]
pub struct Resident {
    matrices: HashMap<String, Weight>,
    vectors: HashMap<String, Tensor>,
}

impl Resident {
    pub fn matrix(&self, module: &str) -> Result<&Weight> {
        let name = format!("{module}.weight");
        self.matrices.get(&name).ok_or(Error::MissingTensor(name))
    }

    pub fn gain(&self, module: &str) -> Result<&Tensor> {
        let name = format!("{module}.weight");
        self.vectors.get(&name).ok_or(Error::MissingTensor(name))
    }

    pub fn bias(&self, module: &str) -> Option<&Tensor> {
        self.vectors.get(&format!("{module}.bias"))
    }
}

impl Blueprint {
    /// Makes every tensor resident, and tells `progress` the size of each that is done. File pages
    /// are released on the way, so that only one tensor at a time is in memory twice.
    pub fn load(&self, device: Arc<dyn Device>, progress: impl FnMut(usize)) -> Result<Decoder> {
        self.load_into(Resident::default(), device, progress)
    }

    /// Loads [`Blueprint::changes_from`] a base model, and shares all else with that.
    pub fn load_over(&self, base: &Decoder) -> Result<Decoder> {
        self.load_into(base.resident.clone(), Arc::clone(&base.device), |_| {})
    }

    fn load_into(
        &self,
        mut resident: Resident,
        device: Arc<dyn Device>,
        mut progress: impl FnMut(usize),
    ) -> Result<Decoder> {
        let config = self.config.clone();
        for part in &self.parts {
            let (name, packed) = (part.name.clone(), part.stored.read()?);
            if part.usage == Usage::Vector {
                // The head is linear, so the norm before it can carry the logits' multiplier.
                let last = name == "output_norm.weight";
                let factor = if last { config.multipliers.logits } else { 1.0 };
                let values: Vec<_> = packed.decode().iter().map(|value| factor * value).collect();
                resident.vectors.insert(name, device.upload(&values)?);
            } else if part.format == packed.format() {
                resident.matrices.insert(name, device.load(&packed)?);
            } else {
                resident.matrices.insert(name, device.load(&packed.quantise(part.format)?)?);
            }
            part.stored.release();
            progress(part.bytes());
        }
        let upload = |rotary: &Rotary| -> Result<Rope> {
            let frequencies = device.upload(&rotary.frequencies(config.heads.dim))?;
            Ok(Rope { frequencies, magnitude: rotary.magnitude as f32 })
        };
        let (rope, sliding_rope) = (upload(&config.rotary)?, upload(&config.sliding_rotary)?);
        Ok(Decoder { config, device, resident, rope, sliding_rope })
    }
}
