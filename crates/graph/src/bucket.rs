//! Rounds batches up to a few sizes.
//!
//! A GPU back end picks its kernels and sizes its grids once for each bucket. The kernels then read
//! the true counts from the [encoded batch](crate::encoding), and spare blocks return at once.

use std::collections::BTreeSet;

use crate::{Batch, Limits, Rows, Sequence};

/// Row counts are rounded up to a power of two or to a multiple of this, whichever is smaller.
const TILE_ROWS: usize = 128;

/// Upper bounds on the counts of a batch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Bucket {
    /// Rows of [`Rows::Tokens`].
    pub tokens: usize,
    /// Rows of [`Rows::Outputs`].
    pub outputs: usize,
    /// Rows of [`Rows::Images`].
    pub images: usize,
    /// Rows of [`Rows::Text`].
    pub text: usize,
    /// Rows of [`Rows::Patches`].
    pub patches: usize,
    /// Causal sequences with so few rows that they take the decode kernels.
    pub decodes: usize,
    /// The rows of the longest of those: more than 1 if it brings drafts.
    pub decode_rows: usize,
    /// Query tiles: the runs of rows into which the other sequences are cut for prefill attention.
    pub query_tiles: usize,
    /// Positions in the longest sequence.
    pub context: usize,
    /// Whether any row has an adapter.
    pub has_adapters: bool,
}

impl Bucket {
    /// The true row counts of a batch, and nothing else.
    pub fn rows_of(batch: &Batch) -> Self {
        let [tokens, outputs, images, text, patches] = Rows::ALL.map(|rows| rows.count(batch));
        Self { tokens, outputs, images, text, patches, ..Self::default() }
    }

    /// The bound on one row space.
    pub fn rows(self, rows: Rows) -> usize {
        match rows {
            Rows::Tokens => self.tokens,
            Rows::Outputs => self.outputs,
            Rows::Images => self.images,
            Rows::Text => self.text,
            Rows::Patches => self.patches,
        }
    }
}

/// One back end's rule for the bucket of a batch.
#[derive(Clone, Copy, Debug)]
pub struct Bucketing {
    /// The limits that the executable was compiled for.
    pub limits: Limits,
    /// The most rows in a query tile.
    pub tile_rows: usize,
    /// The most rows of a sequence that takes the decode kernels, up to [`crate::MAX_DECODE_ROWS`].
    /// With 0, every sequence is cut into query tiles.
    pub decode_rows: usize,
    /// Counts of tokens and of outputs up to this are not rounded.
    pub exact_rows: usize,
    /// The minimum counts of outputs, decodes and query tiles in a bucket that has any prefill. A
    /// prefill step is long enough that idle blocks cost little, so sharing buckets is worth it.
    pub min_with_prefill: [usize; 3],
    /// The shortest context that has a bucket of its own.
    pub min_context: usize,
}

impl Bucketing {
    /// The true counts of a batch.
    pub fn counts(&self, batch: &Batch) -> Bucket {
        let tiles = |sequence: &Sequence| sequence.rows.len().div_ceil(self.tile_rows);
        let decodes = batch.sequences.iter().filter(|it| self.is_decode(batch, it));
        let prefills = batch.sequences.iter().filter(|it| !self.is_decode(batch, it));
        Bucket {
            decodes: decodes.clone().count(),
            decode_rows: decodes.map(|it| it.rows.len()).max().unwrap_or(0),
            query_tiles: prefills.map(tiles).sum(),
            context: batch.sequences.iter().map(Sequence::end).max().unwrap_or(0),
            has_adapters: batch.has_adapters(),
            ..Bucket::rows_of(batch)
        }
    }

    /// The bucket for these true counts. A count of 0 stays 0, so that its launches are skipped.
    /// The image count is not rounded, because a padding image costs as much as a real one.
    pub fn round(&self, counts: Bucket) -> Bucket {
        let largest = self.largest();
        let [outputs, decodes, query_tiles] =
            if counts.query_tiles > 0 { self.min_with_prefill } else { [0; 3] };
        let round = |count: usize, min: usize| match count {
            0 => 0,
            _ if count.max(min) <= self.exact_rows => count.max(min),
            _ => count.max(min).next_power_of_two().min(count.next_multiple_of(TILE_ROWS)),
        };
        Bucket {
            tokens: round(counts.tokens, 0).min(largest.tokens),
            outputs: round(counts.outputs, outputs).min(largest.outputs),
            text: round(counts.text, 0).min(largest.text),
            patches: round(counts.patches, 0).min(largest.patches),
            decodes: round(counts.decodes, decodes).min(largest.decodes),
            decode_rows: match counts.decodes {
                0 => 0,
                _ => counts.decode_rows.next_power_of_two().min(largest.decode_rows),
            },
            query_tiles: round(counts.query_tiles, query_tiles).min(largest.query_tiles),
            context: counts.context.next_power_of_two().max(self.min_context).min(largest.context),
            ..counts
        }
    }

    /// An upper bound on every bucket.
    pub fn largest(&self) -> Bucket {
        let Limits { tokens, sequences, outputs, images, context } = self.limits;
        let query_tiles =
            if sequences > 0 { (sequences + tokens / self.tile_rows).min(tokens) } else { 0 };
        let decode_rows = self.decode_rows.min(tokens);
        let decodes = if decode_rows > 0 { sequences.min(tokens) } else { 0 };
        let (text, patches, has_adapters) = (tokens, tokens, true);
        Bucket {
            tokens,
            outputs,
            images,
            text,
            patches,
            decodes,
            decode_rows,
            query_tiles,
            context,
            has_adapters,
        }
    }

    /// A set of buckets that together use every kernel that any batch of text can need.
    ///
    /// An op's kernels depend on its row count. Attention's also depend on the context length and
    /// on the number of sequences. So for each row count and context, the set has pure decode, a
    /// single prefill, and a mix of both with as many sequences as possible. Those with decodes come
    /// once for each length that a decode can have.
    pub fn covering(&self, has_adapters: bool) -> Vec<Bucket> {
        let Limits { tokens: max_tokens, sequences, outputs: max_outputs, context, .. } =
            self.limits;
        let contexts = (0..usize::BITS).map(|power| 1 << power).take_while(|&it| it < context);
        let mut buckets = BTreeSet::new();
        for context in contexts.chain([context]) {
            for tokens in 1..=max_tokens {
                let (outputs, max_sequences) = (tokens.min(max_outputs), sequences.min(tokens));
                let alone = Bucket { tokens, text: tokens, outputs, context, ..Bucket::default() };
                let tiles = tokens.div_ceil(self.tile_rows);
                let query_tiles = tiles + max_sequences - 1;
                buckets.insert(self.round(Bucket { query_tiles: tiles, ..alone }));
                if self.decode_rows == 0 {
                    buckets.insert(self.round(Bucket { query_tiles, ..alone }));
                }
                for decode_rows in 1..=self.decode_rows.min(tokens) {
                    let decoding = Bucket { decodes: max_sequences, decode_rows, ..alone };
                    buckets.insert(self.round(Bucket { query_tiles, ..decoding }));
                    let decodes = tokens.div_ceil(decode_rows);
                    if decodes <= max_sequences {
                        buckets.insert(self.round(Bucket { decodes, ..decoding }));
                    }
                }
            }
        }
        let adapted =
            buckets.iter().filter(|_| has_adapters).map(|&it| Bucket { has_adapters: true, ..it });
        buckets.iter().copied().chain(adapted).collect()
    }

    pub(crate) fn is_decode(&self, batch: &Batch, sequence: &Sequence) -> bool {
        sequence.rows.len() <= self.decode_rows && batch.is_causal(sequence)
    }
}
