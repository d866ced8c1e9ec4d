//! The data of one step: a ragged batch of sequences.

use std::ops::Range;

use crate::{Bias, Sampling, Steering};

/// Positions in one page of the key-value cache.
pub const PAGE_TOKENS: usize = 32;

/// The page-table entry of a page that a sliding window has left behind. It is never read.
pub const NO_PAGE: u32 = u32::MAX;

/// The tokens of one step. One prompt is a batch of one sequence.
#[derive(Clone, Debug, Default)]
pub struct Batch {
    /// Token ids, one sequence after another. Their count is the row count of the step.
    pub tokens: Vec<u32>,
    /// The sequences, in row order. They cover every row if the program has attention.
    pub sequences: Vec<Sequence>,
    /// The page tables of all sequences.
    pub pages: Vec<u32>,
    /// The rows that get a result. There may be none.
    pub outputs: Vec<Output>,
    /// Each row's adapter or [`crate::NO_ADAPTER`]. It may be empty if no row has one.
    pub adapters: Vec<u32>,
    /// The biases of all output rows.
    pub biases: Vec<Bias>,
    /// The masks of all output rows.
    pub masks: Vec<u32>,
}

/// One sequence's share of a step.
#[derive(Clone, Debug)]
pub struct Sequence {
    /// Its rows in the batch.
    pub rows: Range<usize>,
    /// The position of its first row. Everything before is in the cache.
    pub position: usize,
    /// Where in [`Batch::pages`] its table for full-attention layers starts. A table has one entry
    /// for every [`PAGE_TOKENS`] positions, from 0 to its last row's.
    pub full_table: usize,
    /// The same for sliding-window layers.
    pub sliding_table: usize,
}

/// A row whose result is wanted.
#[derive(Clone, Copy, Debug, Default)]
pub struct Output {
    /// Its row in the batch.
    pub row: usize,
    /// How [`crate::Op::Sample`] picks its token.
    pub sampling: Sampling,
    /// The token that [`crate::Op::LogProb`] scores.
    pub target: u32,
    /// What [`crate::Op::Steer`] does to its logits.
    pub steering: Steering,
    /// Whether [`crate::Op::Rank`] ranks its tokens.
    pub ranked: bool,
}

impl Batch {
    /// A batch for a program that only maps rows to rows.
    pub fn of_rows(rows: usize) -> Self {
        Self { tokens: vec![0; rows], ..Self::default() }
    }

    /// Rounds a count up to one of few sizes that a back end prepares steps for: powers of two,
    /// then whole tiles of 128. A count of 0 stays.
    pub fn bucket(count: usize) -> usize {
        count.next_power_of_two().min(count.next_multiple_of(128))
    }

    /// Empties it and keeps its memory.
    pub fn clear(&mut self) {
        self.tokens.clear();
        self.sequences.clear();
        self.pages.clear();
        self.outputs.clear();
        self.adapters.clear();
        self.biases.clear();
        self.masks.clear();
    }

    /// Appends a sequence's next tokens, from `position` on, and returns their rows. A model with
    /// only one kind of layer may leave the other table empty.
    pub fn push(
        &mut self,
        tokens: &[u32],
        position: usize,
        full_pages: &[u32],
        sliding_pages: &[u32],
    ) -> Range<usize> {
        let rows = self.tokens.len()..self.tokens.len() + tokens.len();
        self.tokens.extend(tokens);
        let page_count = (position + tokens.len()).div_ceil(PAGE_TOKENS);
        let [full_table, sliding_table] = [full_pages, sliding_pages].map(|pages| {
            let start = self.pages.len();
            self.pages.extend(pages);
            self.pages.resize(start + page_count, NO_PAGE);
            start
        });
        self.sequences.push(Sequence { rows: rows.clone(), position, full_table, sliding_table });
        rows
    }
}

impl Sequence {
    /// The position after its last row.
    pub fn end(&self) -> usize {
        self.position + self.rows.len()
    }

    /// Where in [`Batch::pages`] its table for a layer with this window starts.
    pub fn table(&self, window: Option<usize>) -> usize {
        if window.is_some() { self.sliding_table } else { self.full_table }
    }
}
