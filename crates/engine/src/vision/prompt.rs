//! Where the tiles of a prompt are, and what follows for its steps and for the prefix cache.

use std::ops::Range;
use std::sync::Arc;

use quantmill_graph::{AXES, Batch};

use super::Tile;

/// The pictures of one prompt. The default has none. Clones share the pixels.
#[derive(Clone, Debug, Default)]
pub struct PromptPictures {
    /// In the order of their positions.
    spans: Arc<[Span]>,
    has_mrope: bool,
    /// Whether the rows of a tile see each other both ways, so that no step may end among them.
    sees_both_ways: bool,
}

#[derive(Debug)]
struct Span {
    positions: Range<usize>,
    /// The coordinate of its first row under M-RoPE, where a tile takes up only its longer side.
    origin: usize,
    tile: Arc<Tile>,
}

impl Span {
    /// The coordinates of a position within this span, or of text after it.
    fn coordinates(&self, position: usize) -> [usize; AXES] {
        let (origin, [down, across]) = (self.origin, self.tile.grid);
        match position.checked_sub(self.positions.end) {
            Some(after) => [origin + down.max(across) + after; AXES],
            None => {
                let index = position - self.positions.start;
                [origin, origin + index / across, origin + index % across, 0]
            }
        }
    }
}

impl PromptPictures {
    /// Takes each tile with the position of its first row, in order.
    pub(super) fn new(
        tiles: impl Iterator<Item = (usize, Arc<Tile>)>,
        has_mrope: bool,
        sees_both_ways: bool,
    ) -> Self {
        let mut spans: Vec<Span> = vec![];
        for (start, tile) in tiles {
            let origin = spans.last().map_or(start, |before| before.coordinates(start)[0]);
            spans.push(Span { positions: start..start + tile.rows(), origin, tile });
        }
        Self { spans: spans.into(), has_mrope, sees_both_ways }
    }

    /// The position after the last row of its last tile, or 0 if it has none.
    pub(crate) fn end(&self) -> usize {
        self.spans.last().map_or(0, |span| span.positions.end)
    }

    /// The most rows that must share a step.
    pub(crate) fn most_indivisible_rows(&self) -> usize {
        self.spans.iter().map(|span| self.indivisible_rows(span.positions.start)).max().unwrap_or(0)
    }

    /// How many rows from `position` on must share a step: 0, or the rest of a tile.
    pub(crate) fn indivisible_rows(&self, position: usize) -> usize {
        self.indivisible_span(position).map_or(0, |span| span.positions.end - position)
    }

    /// The last position up to `end` before which a step from `start` may end.
    pub(crate) fn step_end(&self, start: usize, end: usize) -> usize {
        self.indivisible_span(end).map_or(end, |span| span.positions.start.max(start))
    }

    /// What the prefix cache must know of these positions, beyond their tokens: the digest of each
    /// tile that starts among them. A page's key includes those of the pages before it.
    pub(crate) fn digests(&self, positions: Range<usize>) -> Vec<(usize, [u8; 32])> {
        let spans = self.overlapping(positions.clone()).iter();
        let starting = spans.filter(|span| positions.contains(&span.positions.start));
        starting.map(|span| (span.positions.start, span.tile.digest)).collect()
    }

    /// The tiles among these positions, each with the range of its rows that they cover.
    pub(crate) fn rows_among(
        &self,
        positions: Range<usize>,
    ) -> impl Iterator<Item = (&Tile, Range<usize>)> {
        self.overlapping(positions.clone()).iter().map(
            move |Span { positions: own, tile, .. }| {
                let [first, end] = [own.start.max(positions.start), own.end.min(positions.end)];
                (&**tile, first - own.start..end - own.start)
            },
        )
    }

    /// Says which rows of the sequence that was pushed last are patches, where they are, and how far
    /// they see.
    pub(crate) fn describe(&self, batch: &mut Batch) {
        let Some(sequence) = batch.sequences.last().filter(|_| !self.spans.is_empty()) else {
            return;
        };
        let (positions, first_row) = (sequence.position..sequence.end(), sequence.rows.start);
        let row = |position: usize| {
            first_row + position.clamp(positions.start, positions.end) - positions.start
        };
        let spans = self.overlapping(positions.clone());
        for span in spans {
            let rows = row(span.positions.start)..row(span.positions.end);
            // Gemma 4's per-layer inputs look these up as padding. No other model reads them.
            batch.tokens[rows.clone()].fill(0);
            batch.patches.push(rows);
        }
        if self.has_mrope {
            batch.set_coordinates(positions.clone().map(|at| {
                self.span_from(at).map_or([at; AXES], |it| it.coordinates(at)).map(|it| it as u32)
            }));
        }
        if self.sees_both_ways && !spans.is_empty() {
            let last_visible = |at| at + self.indivisible_rows(at).saturating_sub(1);
            batch.set_last_visible(positions.map(last_visible));
        }
    }

    /// The last span that starts at or before a position.
    fn span_from(&self, position: usize) -> Option<&Span> {
        self.spans[..self.spans.partition_point(|span| span.positions.start <= position)].last()
    }

    fn indivisible_span(&self, position: usize) -> Option<&Span> {
        self.span_from(position).filter(|span| self.sees_both_ways && position < span.positions.end)
    }

    fn overlapping(&self, positions: Range<usize>) -> &[Span] {
        let later =
            &self.spans[self.spans.partition_point(|it| it.positions.end <= positions.start)..];
        &later[..later.partition_point(|span| span.positions.start < positions.end)]
    }
}
