//! What pictures ask of a step.

use std::ops::Range;

use super::Scheduler;
use crate::CacheScope;
use crate::task::Task;
use crate::vision::Tile;

impl Scheduler {
    /// The token budget with which a prompt that has come to an indivisible picture can go on, or 0 if
    /// none has. The oldest prompt is sure of only half of what decoding leaves.
    pub(super) fn budget_for_pictures(&self) -> usize {
        let rows = |task: &Task| task.pictures.indivisible_rows(task.scheduled);
        let most = self.running.iter().map(rows).max().filter(|&rows| rows > 0);
        most.map_or(0, |rows| (2 * rows + self.running.len()).min(self.limits.tokens))
    }

    /// For each run of patches in the step that was planned last: the scope of its request, its tile,
    /// and which of the tile's rows it has.
    pub(crate) fn planned_picture_rows(
        &self,
    ) -> impl Iterator<Item = (CacheScope, &Tile, Range<usize>)> {
        let chunks = self.in_flight.back().into_iter().flatten();
        let tasks = chunks.filter_map(|chunk| Some(&self.running[self.index_of(chunk.request)?]));
        tasks.zip(&self.batch.sequences).flat_map(|(task, sequence)| {
            let rows = task.pictures.rows_among(sequence.position..sequence.end());
            rows.map(|(tile, rows)| (task.scope, tile, rows))
        })
    }
}
