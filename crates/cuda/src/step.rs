//! A batch as kernels read it, and the bucket whose graph serves it.

use bytemuck::{Pod, Zeroable};
use quantmill_graph::{
    Batch, Bias, Limits, PAGE_TOKENS, Precision, Program, Rows, Sequence, Steering,
};

/// The most rows of one sequence that a block of prefill attention takes.
pub const SPAN_ROWS: usize = 128;

const BIAS_WORDS: usize = size_of::<Bias>() / 4;

/// Upper bounds on what a step has. Grids are sized by these; kernels read the true counts.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct Bucket {
    pub tokens: u32,
    pub outputs: u32,
    /// Sequences that decode attention takes.
    pub decodes: u32,
    /// Runs of up to [`SPAN_ROWS`] rows of the other sequences.
    pub spans: u32,
    /// 1 if any row has an adapter.
    pub adapted: u32,
}

/// Mirrors `Span` in kernels/step.cuh.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Span {
    row: u32,
    rows: u32,
    position: u32,
    tables: [u32; 2],
}

/// Mirrors `Output` in kernels/step.cuh.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Output {
    row: u32,
    target: u32,
    temperature: f32,
    top_k: u32,
    top_p: f32,
    min_p: f32,
    seed: u32,
    biases_at: u32,
    bias_count: u32,
    mask_at: u32,
    ranked: u32,
}

/// Where each part of a step's record starts, in words. Word 0 is the record's length, and the
/// true counts follow it in the shape of a [`Bucket`]. Biases and then masks follow the pages.
#[derive(Clone, Copy, Debug)]
pub struct Record {
    pub tokens: usize,
    pub outputs: usize,
    pub decodes: usize,
    pub spans: usize,
    pub token_adapters: usize,
    pub output_adapters: usize,
    pub pages: usize,
}

impl Record {
    pub const TOKEN_COUNT: usize = 1;
    pub const OUTPUT_COUNT: usize = 2;
    pub const DECODE_COUNT: usize = 3;
    pub const SPAN_COUNT: usize = 4;

    pub fn of(bucket: Bucket) -> Self {
        let tokens = 1 + size_of::<Bucket>() / 4;
        let outputs = tokens + bucket.tokens as usize;
        let decodes = outputs + bucket.outputs as usize * size_of::<Output>() / 4;
        let spans = decodes + bucket.decodes as usize * size_of::<Span>() / 4;
        let token_adapters = spans + bucket.spans as usize * size_of::<Span>() / 4;
        let output_adapters = token_adapters + (bucket.adapted * bucket.tokens) as usize;
        let pages = output_adapters + (bucket.adapted * bucket.outputs) as usize;
        Self { tokens, outputs, decodes, spans, token_adapters, output_adapters, pages }
    }

    /// The words that the longest record within `limits` takes.
    pub fn most_words(program: &Program, limits: Limits) -> usize {
        let (biases, masks) = program.steering_room(limits);
        let pages = 2 * limits.sequences * limits.context.div_ceil(PAGE_TOKENS);
        Self::of(Bucket::largest(limits)).pages + pages + BIAS_WORDS * biases + masks
    }

    /// Writes an admitted batch, and returns its bucket.
    pub fn write(batch: &Batch, precision: Precision, limits: Limits, words: &mut [u32]) -> Bucket {
        let decodes =
            |sequence: &&Sequence| sequence.rows.len() == 1 && precision == Precision::Fast;
        let single = batch.sequences.iter().filter(decodes).flat_map(spans_of);
        let longer =
            batch.sequences.iter().filter(|sequence| !decodes(sequence)).flat_map(spans_of);
        let counts = Bucket {
            tokens: batch.tokens.len() as u32,
            outputs: batch.outputs.len() as u32,
            decodes: single.clone().count() as u32,
            spans: longer.clone().count() as u32,
            adapted: batch.is_adapted().into(),
        };
        let bucket = counts.rounded(Bucket::largest(limits));
        let record = Self::of(bucket);
        let biases = record.pages + batch.pages.len();
        let masks = biases + BIAS_WORDS * batch.biases.len();

        words[0] = (masks + batch.masks.len()) as u32;
        put(&mut words[Self::TOKEN_COUNT..], [counts].into_iter());
        put(&mut words[record.tokens..], batch.tokens.iter().copied());
        put(
            &mut words[record.outputs..],
            batch.outputs.iter().map(|it| output_of(it, biases, masks)),
        );
        put(&mut words[record.decodes..], single);
        put(&mut words[record.spans..], longer);
        put(&mut words[record.pages..], batch.pages.iter().copied());
        put(&mut words[biases..], batch.biases.iter().copied());
        put(&mut words[masks..], batch.masks.iter().copied());
        if bucket.adapted != 0 {
            let of_outputs = batch.outputs.iter().map(|output| batch.adapters[output.row]);
            put(&mut words[record.token_adapters..], batch.adapters.iter().copied());
            put(&mut words[record.output_adapters..], of_outputs);
        }
        bucket
    }
}

impl Bucket {
    /// A bound on every bucket within `limits`.
    pub fn largest(limits: Limits) -> Self {
        let Limits { tokens, sequences, outputs, .. } = limits;
        let spans = if sequences > 0 { sequences + tokens / SPAN_ROWS } else { 0 };
        let [tokens, outputs, decodes, spans] =
            [tokens, outputs, sequences.min(tokens), spans].map(|count| count as u32);
        Self { tokens, outputs, decodes, spans, adapted: 1 }
    }

    pub fn rows(self, rows: Rows) -> usize {
        match rows {
            Rows::Tokens => self.tokens as usize,
            Rows::Outputs => self.outputs as usize,
        }
    }

    /// A count of 0 stays, so its launches are left out. A step with a prompt is long, and hardly
    /// notices spare rows; its small counts share a bucket, so that a server records fewer graphs.
    fn rounded(self, largest: Self) -> Self {
        let round = |count: u32, least_with_prompt: u32| {
            let least = if count > 0 && self.spans > 0 { least_with_prompt } else { 0 };
            Batch::bucket(count.max(least) as usize) as u32
        };
        Self {
            tokens: round(self.tokens, 0).min(largest.tokens),
            outputs: round(self.outputs, 32).min(largest.outputs),
            decodes: round(self.decodes, 8).min(largest.decodes),
            spans: round(self.spans, 4).min(largest.spans),
            adapted: self.adapted,
        }
    }
}

/// Last first: they see the most keys, and the longest blocks should start first.
fn spans_of(sequence: &Sequence) -> impl Iterator<Item = Span> + Clone {
    (0..sequence.rows.len()).step_by(SPAN_ROWS).rev().map(|offset| Span {
        row: (sequence.rows.start + offset) as u32,
        rows: SPAN_ROWS.min(sequence.rows.len() - offset) as u32,
        position: (sequence.position + offset) as u32,
        tables: [sequence.full_table as u32, sequence.sliding_table as u32],
    })
}

/// `biases` and `masks` say where the batch's start in the record.
fn output_of(output: &quantmill_graph::Output, biases: usize, masks: usize) -> Output {
    let quantmill_graph::Sampling { temperature, top_k, top_p, min_p, seed } = output.sampling;
    let Steering { first_bias, bias_count, mask } = output.steering;
    Output {
        row: output.row as u32,
        target: output.target,
        temperature,
        top_k,
        top_p,
        min_p,
        seed,
        biases_at: (biases + BIAS_WORDS * first_bias) as u32,
        bias_count: bias_count as u32,
        mask_at: mask.map_or(0, |start| masks + start) as u32,
        ranked: output.ranked.into(),
    }
}

fn put<T: Pod>(words: &mut [u32], items: impl Iterator<Item = T>) {
    for (item, place) in items.zip(words.chunks_exact_mut(size_of::<T>() / 4)) {
        place.copy_from_slice(bytemuck::cast_slice(&[item]));
    }
}
