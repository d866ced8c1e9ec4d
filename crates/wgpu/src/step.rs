//! A batch, divided into the shape that picks kernels and the words that those read.

use quantmill_graph::{Batch, Limits, NO_ADAPTER, PAGE_TOKENS, Rows, Sequence, Steering};

/// Words in one record of `batch.wgsl`.
const RECORD: usize = 4;

/// Records for each token, and for each output.
const TOKEN_RECORDS: usize = 2;
const OUTPUT_RECORDS: usize = 3;

/// Where the mask of a row that has none starts.
pub const NO_MASK: usize = u32::MAX as usize;

/// Up to here every row count has kernels of its own.
pub const FEW_ROWS: usize = 8;

/// The shortest context that a shape tells apart.
const MIN_CONTEXT: usize = 256;

/// Bounds that many batches share. Kernels read the true counts from the batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shape {
    pub tokens: usize,
    pub outputs: usize,
    pub sequences: usize,
    pub context: usize,
    /// Whether no sequence has more than one row.
    pub decoding: bool,
    /// Whether any row has an adapter.
    pub adapted: bool,
}

impl Shape {
    pub fn of(batch: &Batch, limits: Limits) -> Self {
        let context = batch.sequences.iter().map(|sequence| sequence.end()).max().unwrap_or(0);
        Self {
            tokens: round_up(batch.tokens.len()).min(limits.tokens),
            outputs: round_up(batch.outputs.len()).min(limits.outputs),
            sequences: round_up(batch.sequences.len()).min(limits.sequences),
            context: context.next_power_of_two().max(MIN_CONTEXT).min(limits.context),
            decoding: batch.sequences.len() == batch.tokens.len(),
            adapted: batch.is_adapted(),
        }
    }

    pub fn largest(limits: Limits) -> Self {
        let Limits { tokens, sequences, outputs, context } = limits;
        Self { tokens, outputs, sequences, context, decoding: false, adapted: true }
    }

    pub fn rows(self, rows: Rows) -> usize {
        match rows {
            Rows::Tokens => self.tokens,
            Rows::Outputs => self.outputs,
        }
    }

    /// The most that [`write_batch`] writes for a batch of this shape.
    pub fn batch_bytes(self) -> usize {
        let tables = self.sequences.saturating_mul(2 * self.context.div_ceil(PAGE_TOKENS));
        // Each token may be a run. One record holds the counts, and one the padding.
        let of_tokens = self.tokens.saturating_mul(TOKEN_RECORDS + 1).saturating_add(2);
        let records = of_tokens.saturating_add(self.outputs.saturating_mul(OUTPUT_RECORDS));
        records.saturating_mul(RECORD).saturating_add(tables).saturating_mul(4)
    }
}

fn round_up(rows: usize) -> usize {
    match rows {
        ..=FEW_ROWS => rows,
        _ => Batch::bucket(rows),
    }
}

/// Replaces `words` with the batch as `batch.wgsl` reads it.
pub fn write_batch(batch: &Batch, run_rows: usize, words: &mut Vec<u32>) {
    let (tokens, outputs) = (batch.tokens.len(), batch.outputs.len());
    let runs = batch.sequences.iter().flat_map(|Sequence { rows, .. }| {
        rows.clone().step_by(run_rows).map(|first| [first, run_rows.min(rows.end - first), 0, 0])
    });
    let run_count = runs.clone().count();
    let tables_at = RECORD * (TOKEN_RECORDS * tokens + OUTPUT_RECORDS * outputs + run_count);
    words.clear();
    words.extend([tokens, outputs, run_count, 0].map(|word| word as u32));
    for (row, &id) in batch.tokens.iter().enumerate() {
        words.extend([id, 0, 0, 0]);
        words.extend([batch.adapters.get(row).copied().unwrap_or(NO_ADAPTER), 0, 0, 0]);
    }
    for sequence in &batch.sequences {
        for (row, position) in sequence.rows.clone().zip(sequence.position..) {
            let place =
                [position, tables_at + sequence.full_table, tables_at + sequence.sliding_table];
            words[RECORD * (1 + TOKEN_RECORDS * row) + 1..][..3]
                .copy_from_slice(&place.map(|word| word as u32));
        }
    }
    for output in &batch.outputs {
        let sampling = output.sampling;
        words.extend([output.row as u32, output.target, sampling.top_k, sampling.seed]);
        words.extend([sampling.temperature, sampling.top_p, sampling.min_p, 0.0].map(f32::to_bits));
        let Steering { first_bias, bias_count, mask } = output.steering;
        let steering = [first_bias, bias_count, mask.unwrap_or(NO_MASK), output.ranked.into()];
        words.extend(steering.map(|word| word as u32));
    }
    words.extend(runs.flatten().map(|word| word as u32));
    words.extend(&batch.pages);
    words.resize(words.len().next_multiple_of(2), 0);
}
