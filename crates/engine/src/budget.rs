//! Sizes a config, and holds it against a device's memory before anything is loaded.

use std::fmt;

use quantmill_graph::{Attention, Caps, Device, KvCache, Limits, PAGE_TOKENS, Precision, Rows};
use quantmill_models::{Architecture, Blueprint, Head};

use crate::{Error, Result, pages};

/// Rows of logits in one step while scoring. A row can be half a megabyte.
const SCORED_ROWS: usize = 256;

/// How much an engine must be able to do.
#[derive(Clone, Copy, Debug)]
pub struct EngineConfig {
    /// What it computes for an output row.
    pub head: Head,
    /// The arithmetic.
    pub precision: Precision,
    /// Sequences that run at once.
    pub sequences: usize,
    /// Positions in each.
    pub context: usize,
    /// The most tokens in one step, if that is to be fewer than suits the device.
    pub step_tokens: Option<usize>,
    /// The tokens in the cache, if that is to be fewer than every sequence's whole context. It has
    /// room for one context in any case.
    pub cache_tokens: Option<usize>,
}

impl EngineConfig {
    /// The most sequences that can run at once.
    pub const MAX_SEQUENCES: usize = 4096;

    /// The context for a user who has chosen none. A model's whole context can take more memory
    /// than its weights.
    pub const DEFAULT_CONTEXT: usize = 4096;

    /// One sequence.
    pub fn new(head: Head, precision: Precision, context: usize) -> Self {
        Self { head, precision, sequences: 1, context, step_tokens: None, cache_tokens: None }
    }

    /// Checks what does not depend on a device.
    pub fn check(&self, architecture: &Architecture) -> Result<()> {
        if self.context > architecture.context {
            return Err(Error::ContextTooLong { asked: self.context, most: architecture.context });
        }
        if self.context == 0 || !(1..=Self::MAX_SEQUENCES).contains(&self.sequences) {
            let most = Self::MAX_SEQUENCES;
            return Err(Error::Request(format!(
                "an engine needs a context, and 1 to {most} sequences"
            )));
        }
        Ok(())
    }

    /// The largest step, in which no value outgrows a tensor of the device.
    pub fn limits(&self, architecture: &Architecture, caps: &Caps) -> Result<Limits> {
        self.check(architecture)?;
        let Self { sequences, context, .. } = *self;
        let row_bytes = |rows| size_of::<f32>() * architecture.body().widest_row(rows);
        let rows_of = |rows| caps.max_tensor_bytes / row_bytes(rows);
        let wanted = self.step_tokens.unwrap_or(caps.step_tokens.max(sequences));
        let tokens = wanted.min(sequences * context).min(rows_of(Rows::Tokens)).max(1);
        let outputs = match self.head {
            Head::Sample | Head::SampleWithRoutes | Head::SampleProcessed => sequences,
            Head::LogProb | Head::Logits => SCORED_ROWS,
        };
        let outputs = outputs.min(tokens).min(rows_of(Rows::Outputs)).max(1);
        Ok(Limits { tokens, sequences, outputs, images: 0, context })
    }

    /// The memory that it takes on a device like this.
    pub fn budget(&self, blueprint: &Blueprint, caps: &Caps) -> Result<MemoryEstimate> {
        let architecture = &blueprint.architecture;
        let limits = self.limits(architecture, caps)?;
        let pages = pages::counts(limits, architecture.body().state_groups(), self.cache_tokens);
        let bytes =
            |op: &Attention| KvCache::spec(op.layer.heads, pages[op.group], self.precision).bytes();
        let tensors = || architecture.body().attention_ops().map(bytes);
        let (size, limit) = (tensors().max().unwrap_or(0), caps.max_tensor_bytes);
        if size > limit {
            let what = format!("at this context, the bytes of one layer's keys on {}", caps.id);
            return Err(quantmill_graph::Error::TooLarge { what, size, limit }.into());
        }
        let scratch = architecture.program(self.head)?.scratch_bytes(limits)?;
        Ok(MemoryEstimate {
            weights: Bytes(blueprint.weight_bytes()),
            cache: Bytes(tensors().fold(0, usize::saturating_add).saturating_mul(2)),
            scratch: Bytes(scratch.saturating_mul(blueprint.variants().len())),
        })
    }

    /// Its budget, if that is within the device's free memory and within `allowed`.
    pub fn admit(
        &self,
        blueprint: &Blueprint,
        device: &dyn Device,
        allowed: Option<usize>,
    ) -> Result<MemoryEstimate> {
        let caps = device.caps();
        let budget = self.budget(blueprint, caps)?;
        let bounds = [
            (allowed, "under the memory limit"),
            (device.free_memory(), "free"),
            (caps.memory_bytes, "in all"),
        ];
        for (bound, why) in bounds {
            if let Some(available) = bound.map(Bytes).filter(|&bound| bound < budget.total()) {
                return Err(Error::DoesNotFit { budget, device: caps.id.clone(), available, why });
            }
        }
        Ok(budget)
    }

    /// The same config with the largest cache that [`EngineConfig::admit`] allows, or else with the smallest.
    pub fn filling(self, blueprint: &Blueprint, device: &dyn Device, allowed: usize) -> Self {
        let with = |pages: usize| Self { cache_tokens: Some(pages * PAGE_TOKENS), ..self };
        let mut fits = self.context.div_ceil(PAGE_TOKENS);
        let mut too_many = fits.saturating_mul(self.sequences).saturating_add(1);
        while fits + 1 < too_many {
            let middle = fits.midpoint(too_many);
            match with(middle).admit(blueprint, device, Some(allowed)) {
                Ok(_) => fits = middle,
                Err(_) => too_many = middle,
            }
        }
        with(fits)
    }
}

/// The device memory of a config.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemoryEstimate {
    /// Of the model.
    pub weights: Bytes,
    /// Of keys and values.
    pub cache: Bytes,
    /// Of the values within a step; an estimate.
    pub scratch: Bytes,
}

impl MemoryEstimate {
    /// All three.
    pub fn total(self) -> Bytes {
        Bytes(self.weights.0.saturating_add(self.cache.0).saturating_add(self.scratch.0))
    }
}

impl fmt::Display for MemoryEstimate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { weights, cache, scratch } = self;
        write!(f, "{} (weights {weights}, cache {cache}, scratch {scratch})", self.total())
    }
}

/// A size that prints in binary units.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Bytes(pub usize);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let in_units = |shift: u32| self.0 as f64 / f64::from(1 << shift);
        f.pad(&match self.0 {
            bytes if bytes < 1 << 10 => format!("{bytes} B"),
            bytes if bytes < 1 << 20 => format!("{:.0} KiB", in_units(10)),
            bytes if bytes < 1 << 30 => format!("{:.1} MiB", in_units(20)),
            _ => format!("{:.2} GiB", in_units(30)),
        })
    }
}
