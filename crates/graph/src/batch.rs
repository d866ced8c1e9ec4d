//! The data of one step: a ragged batch of sequences.

use std::ops::Range;

use crate::{AXES, LogitBias, LogitEdits, RowSlots, Sampling, StateSlots};

/// The most rows of a sequence that is decoding: its newest token, and drafts after it.
pub const MAX_DECODE_ROWS: usize = 8;

/// Positions in one page of the KV cache.
pub const PAGE_TOKENS: usize = 32;

/// The page-table entry of a page that a sliding window has left behind. It is never read.
pub const NO_PAGE: u32 = u32::MAX;

/// In [`Batch::tokens`], `PREVIOUS_OUTPUT | i` stands for the token that output row `i` of the step
/// before sampled. With it, a step can be submitted before that token has reached the host. See
/// [`crate::Program::with_feedback`].
pub const PREVIOUS_OUTPUT: u32 = 1 << 31;

/// The two kinds of rows that a language model computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Phase {
    /// The rows of a prompt, however few.
    Prefill,
    /// Generated tokens and drafts, however many.
    Decode,
}

/// The tokens of one step. One prompt is a batch of one sequence.
#[derive(Clone, Debug, Default)]
pub struct Batch {
    /// Token ids, one sequence after another. There is one for each row of [`crate::Rows::Tokens`].
    pub tokens: Vec<u32>,
    /// The tokens that are in [`crate::Rows::Patches`], as ascending runs that do not overlap.
    pub patches: Vec<Range<usize>>,
    /// Each token's coordinates, for [`crate::Rope::axes`] and lookups by axis. The list may end
    /// early: a token without an entry has its position on every axis.
    pub coordinates: Vec<[u32; AXES]>,
    /// The last position that each token sees in layers with [`crate::Mask::ByRow`]. It may be before
    /// the token's own, and at most its sequence's last in this step. The list may end early: a token
    /// without an entry sees up to its own position.
    pub last_visible: Vec<usize>,
    /// The count of images.
    pub images: usize,
    /// The sequences, in row order. They cover every row if the program has attention.
    pub sequences: Vec<Sequence>,
    /// The page tables of all sequences.
    pub pages: Vec<u32>,
    /// The rows that get a result. There may be none.
    pub outputs: Vec<OutputRow>,
    /// Each row's adapter or [`crate::NO_ADAPTER`]. It may be empty if no row has one.
    pub adapters: Vec<u32>,
    /// The biases of all output rows.
    pub biases: Vec<LogitBias>,
    /// The masks of all output rows.
    pub masks: Vec<u32>,
    /// The phase of all its rows, if they share one. See [`crate::Caps::kernels_by_phase`].
    pub phase: Option<Phase>,
}

/// The part of one sequence that a step processes.
#[derive(Clone, Debug)]
pub struct Sequence {
    /// Its rows in the batch.
    pub rows: Range<usize>,
    /// The position of its first row. All earlier positions are already in the KV cache.
    pub position: usize,
    /// Where in [`Batch::pages`] its page tables start: one for each [`crate::StateGroup`]. A table
    /// has an entry for every [`PAGE_TOKENS`] positions, from 0 to its last row's.
    pub tables: usize,
    /// The length of each of those tables.
    pub table_len: usize,
    /// Only a program with recurrent layers reads these.
    pub slots: StateSlots,
    /// Likewise.
    pub row_slots: RowSlots,
}

/// A row whose result is wanted.
#[derive(Clone, Copy, Debug, Default)]
pub struct OutputRow {
    /// Its row in the batch.
    pub row: usize,
    /// How many rows [`crate::Op::Pool`] averages, from that one on.
    pub pooled: usize,
    /// How [`crate::Op::Sample`] samples its token.
    pub sampling: Sampling,
    /// The token that [`crate::Op::LogProb`] scores.
    pub target: u32,
    /// What [`crate::Op::ProcessLogits`] does to its logits.
    pub edits: LogitEdits,
    /// Whether [`crate::Op::TopLogProbs`] reports this row's likeliest tokens.
    pub top_log_probs: bool,
}

impl Batch {
    /// A batch for a program that only maps rows to rows.
    pub fn of_rows(rows: usize) -> Self {
        Self { tokens: vec![0; rows], ..Self::default() }
    }

    /// A batch for a program on images.
    pub fn of_images(images: usize) -> Self {
        Self { images, ..Self::default() }
    }

    /// Empties the batch, and keeps its allocations for reuse.
    pub fn clear(&mut self) {
        self.tokens.clear();
        self.patches.clear();
        self.coordinates.clear();
        self.last_visible.clear();
        self.images = 0;
        self.sequences.clear();
        self.pages.clear();
        self.outputs.clear();
        self.adapters.clear();
        self.biases.clear();
        self.masks.clear();
        self.phase = None;
    }

    /// Appends a sequence's next tokens, from `position` on, and returns their rows. It takes a
    /// page table for each state group. A group that has no layers may have an empty one.
    pub fn push<'a>(
        &mut self,
        tokens: impl IntoIterator<Item = u32>,
        position: usize,
        tables: impl IntoIterator<Item = &'a [u32]>,
    ) -> Range<usize> {
        let first_row = self.tokens.len();
        self.tokens.extend(tokens);
        let rows = first_row..self.tokens.len();
        let table_len = position.saturating_add(rows.len()).div_ceil(PAGE_TOKENS);
        let sequence = Sequence {
            rows: rows.clone(),
            position,
            tables: self.pages.len(),
            table_len,
            slots: StateSlots::default(),
            row_slots: RowSlots::default(),
        };
        for table in tables {
            let end = self.pages.len() + table_len;
            self.pages.extend(table);
            self.pages.resize(end, NO_PAGE);
        }
        self.sequences.push(sequence);
        rows
    }

    /// Sets the slots of the sequence that was pushed last.
    pub fn set_slots(&mut self, slots: StateSlots) {
        if let Some(sequence) = self.sequences.last_mut() {
            sequence.slots = slots;
        }
    }

    /// Sets the row slots of the sequence that was pushed last.
    pub fn set_row_slots(&mut self, row_slots: RowSlots) {
        if let Some(sequence) = self.sequences.last_mut() {
            sequence.row_slots = row_slots;
        }
    }

    /// Whether any row leaves its recurrent state in a slot of its own, as only those of
    /// [`Phase::Decode`] can.
    pub fn has_row_slots(&self) -> bool {
        self.sequences.iter().any(|sequence| sequence.row_slots.iter().next().is_some())
    }

    /// For each output row, a sequence of that row alone, whose `rows` count outputs and not tokens.
    /// There are none if the batch has no sequences.
    pub fn output_sequences(&self) -> impl Iterator<Item = Sequence> {
        self.outputs.iter().enumerate().filter_map(|(index, output)| {
            let owner = self.sequences.partition_point(|sequence| sequence.rows.end <= output.row);
            let whole = self.sequences.get(owner)?;
            let position = whole.position_of(output.row);
            Some(Sequence { rows: index..index + 1, position, ..*whole })
        })
    }

    /// A sequence's page table for one state group.
    pub fn table(&self, sequence: &Sequence, group: usize) -> &[u32] {
        &self.pages[sequence.tables + group * sequence.table_len..][..sequence.table_len]
    }
}

impl Sequence {
    /// The position of one of its rows in the batch.
    pub fn position_of(&self, row: usize) -> usize {
        self.position + row - self.rows.start
    }

    /// The position after its last row.
    pub fn end(&self) -> usize {
        self.position + self.rows.len()
    }

    /// The pages that its positions take.
    pub fn page_count(&self) -> usize {
        self.end().div_ceil(PAGE_TOKENS)
    }
}
