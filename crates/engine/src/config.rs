//! The sizes of an engine, and the device memory that they need.

use std::fmt;

use quantmill_graph::{Attention, Caps, KvCache, Limits, Precision, Rows};
use quantmill_models::{Architecture, Blueprint, Head};

use crate::{Error, Result, pages};

/// The most rows of logits in one step while scoring. A row can take half a megabyte.
const SCORED_ROWS: usize = 256;

/// What an engine computes, and how large its batches and its KV cache are.
#[derive(Clone, Copy, Debug)]
pub struct EngineConfig {
    /// What is computed for each output row: a sampled token, a log-probability or all logits.
    pub head: Head,
    /// The precision of the arithmetic.
    pub precision: Precision,
    /// The most sequences that run at once.
    pub sequences: usize,
    /// The most tokens in a sequence.
    pub context: usize,
    /// The token budget of a step. The default is the one that suits the device.
    pub step_tokens: Option<usize>,
    /// The capacity of the KV cache, which is clamped to between one context and a context for
    /// every sequence. The default is the latter, which [`crate::EngineBuilder::build`] lowers to
    /// what fits in memory.
    pub cache_tokens: Option<usize>,
}

impl EngineConfig {
    /// The upper limit of [`Self::sequences`].
    pub const MAX_SEQUENCES: usize = 4096;

    /// The context if the user has chosen none. The KV cache of a model's maximum context can be
    /// larger than its weights.
    pub const DEFAULT_CONTEXT: usize = 4096;

    /// An engine that runs one sequence at a time.
    pub fn new(head: Head, precision: Precision, context: usize) -> Self {
        Self { head, precision, sequences: 1, context, step_tokens: None, cache_tokens: None }
    }

    /// The same engine with a KV cache of this many tokens.
    pub fn with_cache_tokens(self, tokens: usize) -> Self {
        Self { cache_tokens: Some(tokens), ..self }
    }

    /// Makes the checks that do not depend on a device.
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

    /// The limits of a batch, lowered so that no activation exceeds the device's largest tensor.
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

    /// The memory that such an engine needs on a device with these capabilities.
    pub fn estimate_memory(&self, blueprint: &Blueprint, caps: &Caps) -> Result<MemoryEstimate> {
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
            kv_cache: Bytes(tensors().fold(0, usize::saturating_add).saturating_mul(2)),
            scratch: Bytes(scratch.saturating_mul(blueprint.variants().len())),
        })
    }
}

/// The device memory that an engine needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemoryEstimate {
    /// For the model, its skills and its adapters.
    pub weights: Bytes,
    /// For the KV cache.
    pub kv_cache: Bytes,
    /// For the activations of a step. This one is approximate.
    pub scratch: Bytes,
}

impl MemoryEstimate {
    /// The sum of all three.
    pub fn total(self) -> Bytes {
        Bytes(self.weights.0.saturating_add(self.kv_cache.0).saturating_add(self.scratch.0))
    }
}

impl fmt::Display for MemoryEstimate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { weights, kv_cache, scratch } = self;
        write!(f, "{} (weights {weights}, cache {kv_cache}, scratch {scratch})", self.total())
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
