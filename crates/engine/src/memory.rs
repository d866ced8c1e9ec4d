//! The device memory that an engine needs.

use std::fmt;

use quantmill_graph::{Attention, Caps};
use quantmill_models::Blueprint;

use crate::{EngineConfig, Result};

impl EngineConfig {
    /// The memory that such an engine needs on a device with these capabilities.
    pub fn estimate_memory(&self, blueprint: &Blueprint, caps: &Caps) -> Result<MemoryEstimate> {
        let (architecture, body) = (&blueprint.architecture, blueprint.architecture.body());
        let limits = self.limits(architecture, caps)?;
        let capacity = self.capacity(body, limits);
        let pages = |op: &Attention| capacity.pages[op.group].1;
        let bytes = |op: &Attention| self.cache_bytes(op, pages(op));
        let (size, limit) =
            (body.kv_cache_owners().flat_map(bytes).max().unwrap_or(0), caps.max_cache_bytes);
        if size > limit {
            let what = format!("at this context, the bytes of one layer's keys on {}", caps.id);
            return Err(quantmill_graph::Error::TooLarge { what, size, limit }.into());
        }
        let scratch = architecture.program(self.head)?.scratch_bytes(limits)?;
        let of_tower = match &blueprint.tower {
            Some(tower) => tower.working_bytes(tower.largest_limits(caps), self.precision)?,
            None => 0,
        };
        let own = MemoryEstimate {
            weights: Bytes(blueprint.weight_bytes()),
            kv_cache: Bytes(self.kv_bytes(body, pages)),
            state: Bytes(body.slot_bytes().saturating_mul(capacity.slots)),
            scratch: Bytes(
                scratch.saturating_mul(blueprint.variants().len()).saturating_add(of_tower),
            ),
        };
        match blueprint.drafter.as_ref().filter(|_| self.drafts_with_model()) {
            Some(it) => {
                Ok(own + self.drafter_memory(it, architecture.hidden(), limits, &capacity)?)
            }
            None => Ok(own),
        }
    }
}

/// The device memory that an engine needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemoryEstimate {
    /// For the model, its skills, its adapters, its drafter and its vision tower.
    pub weights: Bytes,
    /// For the KV cache.
    pub kv_cache: Bytes,
    /// For the slots of recurrent state, those of snapshots and drafts included.
    pub state: Bytes,
    /// For the activations of a step. This one is approximate.
    pub scratch: Bytes,
}

impl MemoryEstimate {
    /// The sum of all parts.
    pub fn total(self) -> Bytes {
        let parts = [self.weights, self.kv_cache, self.state, self.scratch];
        Bytes(parts.into_iter().fold(0, |sum, part| sum.saturating_add(part.0)))
    }
}

impl std::ops::Add for MemoryEstimate {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        let sum = |first: Bytes, second: Bytes| Bytes(first.0.saturating_add(second.0));
        Self {
            weights: sum(self.weights, other.weights),
            kv_cache: sum(self.kv_cache, other.kv_cache),
            state: sum(self.state, other.state),
            scratch: sum(self.scratch, other.scratch),
        }
    }
}

impl fmt::Display for MemoryEstimate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { weights, kv_cache, state, scratch } = self;
        write!(f, "{} (weights {weights}, cache {kv_cache}, ", self.total())?;
        if state.0 > 0 {
            write!(f, "state {state}, ")?;
        }
        write!(f, "scratch {scratch})")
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
