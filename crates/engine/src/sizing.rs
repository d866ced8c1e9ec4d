//! Divides a memory budget between the sizes that an [`EngineConfig`] leaves open.
//!
//! Of the headroom above the smallest engine, the slots of running sequences may take a half, and
//! branch points a quarter. The KV cache takes the rest, up to a context for every sequence. What it
//! leaves goes to more branch points.

use std::ops::RangeInclusive;

use quantmill_graph::{PAGE_TOKENS, Program};

use crate::EngineConfig;

/// Without a budget, the caches are sized as if there were at most this many sequences.
const SEQUENCES_IF_MEMORY_IS_UNKNOWN: usize = 4;

/// Branch points that come before a larger KV cache, however tight the budget: those of one chat
/// and its system prompt.
const ESSENTIAL_BRANCH_POINTS: usize = 2;

impl EngineConfig {
    /// The least that [`Self::sized`] can make of this configuration.
    pub(crate) fn smallest(self, body: &Program) -> Self {
        let may_run_fewer = self.branch_points.is_none() && body.slot_bytes() > 0;
        Self {
            sequences: if may_run_fewer { self.sequences.min(1) } else { self.sequences },
            cache_tokens: self.cache_tokens.or(Some(self.context)),
            branch_points: self.branch_points.or(Some(0)),
            ..self
        }
    }

    /// This configuration with no size left open. `headroom` is the budget less the memory of
    /// [`Self::smallest`], if there is a budget, and `fits` says whether a candidate is within it.
    pub(crate) fn sized(
        self,
        body: &Program,
        headroom: Option<usize>,
        fits: impl Fn(&Self) -> bool,
    ) -> Self {
        let share = |divisor: usize, bytes: usize| {
            headroom.and_then(|all| (all / divisor).checked_div(bytes)).unwrap_or(usize::MAX)
        };
        let mut config = self.smallest(body);
        let sequences = self.sequences.min(share(2, body.slot_bytes()).saturating_add(1));
        let with_sequences = |sequences| Self { sequences, ..config };
        config = largest(config.sequences..=sequences, with_sequences, &fits);

        let sequences = match headroom {
            Some(_) => config.sequences,
            None => config.sequences.min(SEQUENCES_IF_MEMORY_IS_UNKNOWN),
        };
        let most_points = Self { sequences, ..self }.branch_point_count(body);
        let raise_points = |config: Self, most: usize| {
            let with_points = |points| Self { branch_points: Some(points), ..config };
            largest(config.branch_point_count(body)..=most, with_points, &fits)
        };
        let reserved = share(4, self.branch_point_bytes(body)).max(ESSENTIAL_BRANCH_POINTS);
        config = raise_points(config, reserved.min(most_points));
        if self.cache_tokens.is_none() {
            let context = self.context.div_ceil(PAGE_TOKENS);
            let with_pages = |pages: usize| config.with_cache_tokens(pages * PAGE_TOKENS);
            config = largest(context..=context.saturating_mul(sequences), with_pages, &fits);
        }
        raise_points(config, most_points)
    }
}

/// The candidate of the largest size that fits, by binary search, or else that of the first size.
fn largest(
    sizes: RangeInclusive<usize>,
    candidate: impl Fn(usize) -> EngineConfig,
    fits: impl Fn(&EngineConfig) -> bool,
) -> EngineConfig {
    let (mut best, mut too_large) = (*sizes.start(), sizes.end().saturating_add(1));
    while best + 1 < too_large {
        let middle = best.midpoint(too_large);
        *(if fits(&candidate(middle)) { &mut best } else { &mut too_large }) = middle;
    }
    candidate(best)
}
