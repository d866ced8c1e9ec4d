//! Moves a model's tensors from its files to a device.

use std::collections::HashMap;
use std::sync::Arc;

use quantmill_graph::{Device, LowRank, Rope, Tensor, Weight};

use crate::adapter::Pool;
use crate::{Blueprint, Decoder, Error, Part, Result, Rotary, Usage};

/// Resident tensors by their names in GGUF. Clones share them.
#[derive(Clone, Default)]
pub struct Resident {
    matrices: HashMap<String, Weight>,
    vectors: HashMap<String, Tensor>,
    low_ranks: HashMap<String, LowRank>,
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

    pub fn low_rank(&self, module: &str) -> Option<&LowRank> {
        self.low_ranks.get(&format!("{module}.weight"))
    }
}

impl Blueprint {
    /// Makes every tensor resident, those of skills and adapters included, and tells `progress` the
    /// size of each that is done. File pages are released on the way, so that only one tensor at a
    /// time is in memory twice.
    pub fn load(
        &self,
        device: Arc<dyn Device>,
        mut progress: impl FnMut(usize),
    ) -> Result<Decoder> {
        let mut resident = Resident::default();
        self.load_parts(&self.parts, &mut resident, device.as_ref(), &mut progress)?;
        for pool in Pool::all(&self.adapters) {
            resident.low_ranks.insert(pool.weight.into(), pool.load(device.as_ref())?);
            progress(pool.bytes());
        }
        let config = self.config.clone();
        let upload = |rotary: &Rotary| -> Result<Rope> {
            let frequencies = device.upload(&rotary.frequencies(config.heads.dim))?;
            Ok(Rope { frequencies, magnitude: rotary.magnitude as f32 })
        };
        let (rope, sliding_rope) = (upload(&config.rotary)?, upload(&config.sliding_rotary)?);
        let adapters = self.adapters.iter().map(|it| (it.name.clone(), it.digest)).collect();
        let base =
            Decoder { config, device, resident, rope, sliding_rope, adapters, skills: vec![] };

        let mut skills = vec![];
        for (id, parts) in &self.skills {
            let mut tuned = base.clone();
            self.load_parts(parts, &mut tuned.resident, base.device.as_ref(), &mut progress)?;
            skills.push((id.clone(), tuned));
        }
        Ok(Decoder { skills, ..base })
    }

    fn load_parts(
        &self,
        parts: &[Part],
        resident: &mut Resident,
        device: &dyn Device,
        progress: &mut impl FnMut(usize),
    ) -> Result<()> {
        for part in parts {
            let (name, packed) = (part.name.clone(), part.read()?);
            if part.usage == Usage::Vector {
                // The head is linear, so the norm before it can carry the logits' multiplier.
                let last = name == "output_norm.weight";
                let factor = if last { self.config.multipliers.logits } else { 1.0 };
                let values: Vec<_> = packed.decode().iter().map(|value| factor * value).collect();
                resident.vectors.insert(name, device.upload(&values)?);
            } else {
                resident.matrices.insert(name, device.load(&packed)?);
            }
            part.stored.release();
            progress(part.bytes());
        }
        Ok(())
    }
}
