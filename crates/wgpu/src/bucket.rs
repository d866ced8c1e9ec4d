//! All that the launches of a step depend on: its rounded counts, and its phase.

use std::collections::HashSet;

use quantmill_graph::{Batch, Bucket, Bucketing, Limits, MAX_DECODE_ROWS, Phase, Program};

use crate::Wgpu;
use crate::ops::FEW_ROWS;

/// The shortest context that has a bucket of its own.
const MIN_CONTEXT: usize = 256;

/// Past this many rows in the decode phase, a longer context takes no kernel that fewer rows do not.
const SATURATED_ROWS: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PhasedBucket {
    pub counts: Bucket,
    /// Without one, each op takes the kernels that are fastest for its row count.
    pub phase: Option<Phase>,
}

/// One executable's rule for the bucket of a batch.
#[derive(Clone, Copy)]
pub struct Buckets {
    pub bucketing: Bucketing,
    is_invariant: bool,
}

impl Buckets {
    pub fn new(device: &Wgpu, limits: Limits) -> Self {
        let bucketing = Bucketing {
            limits,
            tile_rows: device.path.query_tile_rows(),
            decode_rows: MAX_DECODE_ROWS,
            exact_rows: FEW_ROWS,
            min_with_prefill: [0; 3],
            min_context: MIN_CONTEXT,
        };
        Self { bucketing, is_invariant: device.caps.batch_invariant }
    }

    /// Writes a validated batch to the start of `words`, and returns its bucket.
    pub fn encode(&self, batch: &Batch, words: &mut [u32]) -> PhasedBucket {
        let phase = self.phase_of(batch);
        PhasedBucket { counts: self.within(phase).encode(batch, words), phase }
    }

    #[cfg(test)]
    pub fn of(&self, batch: &Batch) -> PhasedBucket {
        let phase = self.phase_of(batch);
        let bucketing = self.within(phase);
        PhasedBucket { counts: bucketing.round(bucketing.counts(batch)), phase }
    }

    /// The bucket that needs the most scratch memory.
    pub fn largest(&self, program: &Program) -> PhasedBucket {
        let phase = self.phases(program)[0];
        PhasedBucket { counts: self.within(phase).largest(), phase }
    }

    /// Buckets that together take every kernel that a batch of sequences can need.
    pub fn covering(&self, program: &Program) -> HashSet<PhasedBucket> {
        let covering = |phase| {
            // Kernels depend on whether a decode brings drafts, but not on how many.
            let merged = |it: Bucket| Bucket { decode_rows: it.decode_rows.min(2), ..it };
            let buckets = self.within(phase).covering(program.has_adapters()).into_iter();
            let is_redundant = move |it: &Bucket| {
                phase == Some(Phase::Decode)
                    && it.tokens > SATURATED_ROWS
                    && it.context > MIN_CONTEXT
            };
            buckets
                .filter(move |it| !is_redundant(it))
                .map(move |it| PhasedBucket { counts: merged(it), phase })
        };
        self.phases(program).into_iter().flat_map(covering).collect()
    }

    fn phase_of(&self, batch: &Batch) -> Option<Phase> {
        match batch.phase.or(self.unnamed_phase()) {
            Some(_) if batch.has_row_slots() => Some(Phase::Decode),
            phase => phase,
        }
    }

    /// The phase of a batch that names none.
    fn unnamed_phase(&self) -> Option<Phase> {
        self.is_invariant.then_some(Phase::Prefill)
    }

    /// The phases that a program is expected to run in. Only a decoder's batches name theirs.
    fn phases(&self, program: &Program) -> Vec<Option<Phase>> {
        match self.bucketing.limits.sequences == 0 || program.overwrites_a_cache() {
            true => vec![self.unnamed_phase()],
            false => vec![Some(Phase::Prefill), Some(Phase::Decode)],
        }
    }

    /// In prefill, even a sequence of one row is a query tile.
    fn within(&self, phase: Option<Phase>) -> Bucketing {
        let decode_rows = if phase == Some(Phase::Prefill) { 0 } else { MAX_DECODE_ROWS };
        Bucketing { decode_rows, ..self.bucketing }
    }
}
