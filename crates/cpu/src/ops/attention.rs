//! Flash attention over the paged KV cache.
//!
//! A query here is one query head of one token. Queries that share a KV head are processed in
//! chunks, against one block of [`KV_BLOCK`] positions at a time. Each block gets its own softmax,
//! and the partial results are merged in position order. So the result has the same bits whether
//! one thread handles all blocks or, in a step with few rows, threads split them (split-KV, or
//! flash decoding).

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use half::f16;
use quantmill_graph::{
    Attention, AttentionLayer, Batch, Element, Heads, Limits, Mask, PAGE_TOKENS, Result, Rows,
    Sequence,
};

use super::kv_cache::{self, KvElement, head_start};
use super::matmul::RowChunk;
use crate::isa::{Floats, Isa, LANES, Lanes};
use crate::kernels::floats::{Strided, TILE_ROWS, multiply};
use crate::kernels::latent;
use crate::kernels::vector::{exp, exp_scores, load, softcapped, times_sigmoid};
use crate::memory::{Disjoint, HostBuffer};
use crate::step::{Step, row_of};
use crate::workspace::{Workspace, WorkspaceSize, saturating_product};

/// Positions in a KV block.
const KV_BLOCK: usize = 4 * PAGE_TOKENS;

/// The most queries in a chunk.
const CHUNK_QUERIES: usize = 4 * TILE_ROWS;

/// Steps of up to this many rows have too few chunks to occupy every thread, so they use split-KV.
const MAX_SPLIT_KV_ROWS: usize = 8;

/// Vectors in one query's partial result. First comes its P·V accumulator. The last vector starts
/// with the maximum score and the sum of `exp(score - max)`.
fn partial_vectors(heads: Heads) -> usize {
    heads.dim / LANES + 1
}

pub fn workspace_size(layer: &AttentionLayer, row_space: Rows, limits: Limits) -> WorkspaceSize {
    let (heads, rows) = (layer.heads, row_space.limit(limits));
    let output_sequences = if row_space == Rows::Outputs { rows } else { 0 };
    let seen = layer.window.map_or(limits.context, |window| window.min(limits.context));
    let blocks = seen.div_ceil(KV_BLOCK) + 2;
    let query_count = saturating_product([rows.min(MAX_SPLIT_KV_ROWS), heads.query]);
    let queries = saturating_product([rows, heads.query, heads.dim]);
    WorkspaceSize {
        staging_floats: saturating_product([
            query_count,
            blocks,
            partial_vectors(layer.value_heads()),
            LANES,
        ])
        .saturating_add(queries),
        rope_floats: saturating_product([rows, heads.dim]),
        output_sequences,
        chunks: saturating_product([rows, heads.group()]) / CHUNK_QUERIES
            + limits.sequences.min(rows).max(output_sequences),
        ..WorkspaceSize::default()
    }
}

pub fn attend<'a, I: Isa>(
    step: &Step<'a, I>,
    workspace: &mut Workspace,
    op: &'a Attention,
    out: &mut [f32],
) -> Result<()> {
    match op.layer.cache.element() {
        Element::I8 => attend_with::<I, i8>(step, workspace, op, out),
        Element::F16 => attend_with::<I, f16>(step, workspace, op, out),
        _ => attend_with::<I, f32>(step, workspace, op, out),
    }
}

fn attend_with<'a, I: Isa, E: KvElement>(
    step: &Step<'a, I>,
    workspace: &mut Workspace,
    op: &'a Attention,
    out: &mut [f32],
) -> Result<()> {
    let (layer, batch, row_space) = (&op.layer, step.batch, step.program[op.queries].rows);
    let rows = row_space.count(batch);
    let sequences = if row_space == Rows::Outputs {
        workspace.output_sequences.clear();
        workspace.output_sequences.extend(batch.output_sequences());
        &workspace.output_sequences
    } else {
        &batch.sequences
    };
    let frequencies = step.floats(&layer.rope.frequencies)?;
    let [rope_table] = workspace.rope_table.split([rows * 2 * frequencies.len()]);
    let axes = step.optional(layer.rope.axes.as_ref())?;
    let source = (frequencies.as_ptr().addr(), axes.map(|it| it.as_ptr().addr()), row_space);
    if workspace.rope_source.replace(source) != Some(source) {
        kv_cache::rope_table(step, sequences, frequencies, axes, rope_table);
    }
    let (queries, partials) =
        workspace.staging.as_mut_slice().split_at_mut(rows * layer.heads.query * layer.heads.dim);
    let keys = step.shared.memory(&layer.cache.keys)?;
    let values = step.shared.memory(&layer.cache.values)?;
    // SAFETY: compiling checked that the op uses these two tensors for nothing else.
    let cached = unsafe { [keys.as_mut_slice_unchecked(), values.as_mut_slice_unchecked()] };
    kv_cache::write::<I, E>(step, op, sequences, rope_table, cached, queries)?;

    workspace.chunks.clear();
    for (index, sequence) in sequences.iter().enumerate() {
        let group = layer.heads.group();
        let query_range = sequence.rows.start * group..sequence.rows.end * group;
        workspace.chunks.extend(RowChunk::of_length(CHUNK_QUERIES, index, query_range));
    }
    let attention = FlashAttention::<I, E> {
        isa: step.isa,
        layer,
        heads: layer.value_heads(),
        latent_queries: op.latent_queries.map(|value| step.read(value)),
        state_group: op.group,
        batch,
        sequences,
        rows,
        sinks: step.optional(layer.sinks.as_ref())?,
        gates: layer.output_gate.then(|| &step.read(op.queries)[layer.heads.dim..]),
        chunks: &workspace.chunks,
        queries,
        keys: keys.as_slice(),
        values: values.as_slice(),
    };
    let blocks =
        attention.chunks.iter().map(|chunk| attention.blocks(chunk).len()).max().unwrap_or(0);
    if rows <= MAX_SPLIT_KV_ROWS && blocks > 1 {
        attention.split_kv(step, blocks, cast_slice_mut(partials), out);
    } else {
        attention.by_chunks(step, out);
    }
    Ok(())
}

struct FlashAttention<'a, I, E> {
    isa: I,
    layer: &'a AttentionLayer,
    /// The layer's heads, with the width of a value.
    heads: Heads,
    latent_queries: Option<&'a [Lanes]>,
    state_group: usize,
    batch: &'a Batch,
    /// The sequences that the rows of queries belong to.
    sequences: &'a [Sequence],
    rows: usize,
    sinks: Option<&'a [f32]>,
    /// The op's queries from the first output gate on, if there are any.
    gates: Option<&'a [f32]>,
    /// Chunks of queries. Every KV head has the same ones.
    chunks: &'a [RowChunk],
    queries: &'a [f32],
    keys: &'a [[E; LANES]],
    values: &'a [[E; LANES]],
}

impl<I: Isa, E: KvElement> FlashAttention<'_, I, E> {
    /// Makes a work item of each chunk of each KV head.
    fn by_chunks(&self, step: &Step<I>, out: &mut [f32]) {
        let (heads, out) = (self.heads, Disjoint::new(out));
        step.for_each(
            heads.key_value * self.chunks.len(),
            KV_BLOCK * heads.dim,
            #[inline(always)]
            |item, scratch| {
                let (head, chunk) =
                    (item / self.chunks.len(), &self.chunks[item % self.chunks.len()]);
                let (totals, partials, scratch) = self.split_scratch(chunk, scratch);
                for (index, block) in self.blocks(chunk).enumerate() {
                    self.attend_block(head, chunk, block, scratch, partials);
                    self.merge(index == 0, totals, partials);
                }
                self.finish(head, chunk, totals, &out);
            },
        );
    }

    /// Split-KV: makes a work item of each block of each chunk of each KV head, with up to `blocks`
    /// blocks for a chunk. A second job merges their partial results.
    fn split_kv(&self, step: &Step<I>, blocks: usize, partials: &mut [Lanes], out: &mut [f32]) {
        let (heads, chunks, out) = (self.heads, self.chunks.len(), Disjoint::new(out));
        let place = |head: usize, chunk: &RowChunk, index: usize| {
            let query =
                (head * self.query_count() + chunk.rows.start) * blocks + index * chunk.rows.len();
            query * partial_vectors(heads)..(query + chunk.rows.len()) * partial_vectors(heads)
        };
        let parts = Disjoint::new(partials);
        step.for_each(heads.key_value * chunks * blocks, KV_BLOCK * heads.dim, |item, scratch| {
            let (head, chunk) = (item / blocks / chunks, &self.chunks[item / blocks % chunks]);
            if let Some(block) = self.blocks(chunk).nth(item % blocks) {
                // SAFETY: each item writes its own range.
                let partials = unsafe { parts.part(place(head, chunk, item % blocks)) };
                self.attend_block(head, chunk, block, scratch.as_mut_slice(), partials);
            }
        });
        step.for_each(
            heads.key_value * chunks,
            blocks * heads.group() * heads.dim,
            #[inline(always)]
            |item, scratch| {
                let (head, chunk) = (item / chunks, &self.chunks[item % chunks]);
                let (totals, ..) = self.split_scratch(chunk, scratch);
                for index in 0..self.blocks(chunk).len() {
                    self.merge(index == 0, totals, &partials[place(head, chunk, index)]);
                }
                self.finish(head, chunk, totals, &out);
            },
        );
    }

    /// Splits scratch memory into two partial results for a chunk, and the rest.
    fn split_scratch<'s>(
        &self,
        chunk: &RowChunk,
        scratch: &'s mut HostBuffer,
    ) -> (&'s mut [Lanes], &'s mut [Lanes], &'s mut [Lanes]) {
        let length = chunk.rows.len() * partial_vectors(self.heads);
        let (first, rest) = scratch.as_mut_slice().split_at_mut(length);
        let (second, rest) = rest.split_at_mut(length);
        (first, second, rest)
    }

    /// The number of queries for each KV head.
    fn query_count(&self) -> usize {
        self.rows * self.layer.heads.group()
    }

    /// The positions that a query attends to.
    fn visible(&self, chunk: &RowChunk, query: usize) -> Range<usize> {
        let row = query / self.layer.heads.group();
        self.layer.visible(self.batch, &self.sequences[chunk.owner], row)
    }

    /// The positions that any query of a chunk attends to. The KV cache holds all of them.
    fn visible_to_chunk(&self, chunk: &RowChunk) -> Range<usize> {
        let end = match self.layer.mask {
            Mask::Causal => self.visible(chunk, chunk.rows.end - 1).end,
            Mask::ByRow => {
                chunk.rows.clone().map(|it| self.visible(chunk, it).end).fold(0, usize::max)
            }
        };
        self.visible(chunk, chunk.rows.start).start..end
    }

    fn blocks(&self, chunk: &RowChunk) -> Range<usize> {
        let reachable = self.visible_to_chunk(chunk);
        reachable.start / KV_BLOCK..reachable.end.div_ceil(KV_BLOCK)
    }

    /// Writes each query's partial result for one KV block.
    fn attend_block(
        &self,
        head: usize,
        chunk: &RowChunk,
        block: usize,
        scratch: &mut [Lanes],
        out: &mut [Lanes],
    ) {
        let (isa, heads, query_count) = (self.isa, self.heads, chunk.rows.len());
        let (scores, rest) = scratch.split_at_mut(KV_BLOCK / LANES * query_count);
        let (probabilities, rest) = rest.split_at_mut(KV_BLOCK / LANES * query_count);
        let sums = &mut rest[..heads.dim / LANES * query_count];

        let (origin, reachable) = (block * KV_BLOCK, self.visible_to_chunk(chunk));
        let positions = reachable.start.max(origin)..reachable.end.min(origin + KV_BLOCK);
        let table = self.batch.table(&self.sequences[chunk.owner], self.state_group);
        let pages = positions.start / PAGE_TOKENS..positions.end.div_ceil(PAGE_TOKENS);
        let start = |page: usize| head_start::<E>(heads, table[page], head);
        let key_heads = self.layer.heads;
        let key_start = |page: usize| head_start::<E>(key_heads, table[page], head);
        let scales_of = |page: usize| {
            [
                kv_cache::scales(key_heads, &self.keys[key_start(page)..]),
                kv_cache::scales(heads, &self.values[start(page)..]),
            ]
        };
        let next_block = key_start(pages.end.min((reachable.end - 1) / PAGE_TOKENS));

        let queries =
            &self.queries[(head * self.query_count() + chunk.rows.start) * key_heads.dim..];
        let queries = Strided { values: queries, stride: key_heads.dim };
        let panels = positions.start / LANES..positions.end.div_ceil(LANES);
        let [mut key_scales, mut value_scales] = [[[1.0; LANES]; KV_BLOCK / LANES]; 2];
        for scales in pages.clone().flat_map(scales_of).flatten() {
            isa.prefetch(scales.as_ptr().cast());
        }
        scores.fill([0.0; LANES]);
        for panel in panels.clone() {
            let (page, within) = (panel * LANES / PAGE_TOKENS, panel % 2 * key_heads.dim);
            let ahead = match page + 1 < pages.end {
                true => &self.keys[key_start(page + 1) + within..],
                false => &self.values[start(pages.start) + within..],
            };
            let keys = &self.keys[key_start(page) + within..][..key_heads.dim];
            let scores = &mut scores[(panel - origin / LANES) * query_count..][..query_count];
            multiply(isa, keys, ahead.as_ptr().cast(), queries, scores);
        }

        for page in pages.clone() {
            for (all, scales) in
                [&mut key_scales, &mut value_scales].into_iter().zip(scales_of(page))
            {
                all[(page * PAGE_TOKENS - origin) / LANES..][..scales.len()]
                    .copy_from_slice(scales);
            }
        }
        if let Some(queries) = self.latent_queries {
            let (width, products) = (heads.dim / LANES, &mut probabilities[..query_count]);
            let queries = &queries[chunk.rows.start * width..chunk.rows.end * width];
            for panel in panels.clone() {
                let (at, first) = (panel - origin / LANES, panel * LANES);
                let latents = &self.values[start(first / PAGE_TOKENS) + first % PAGE_TOKENS..];
                latent::multiply(isa, latents, queries, products);
                // The two parts of a score have different scales, so both are applied here.
                let key_scales = std::mem::replace(&mut key_scales[at], [1.0; LANES]);
                let scales = [key_scales, value_scales[at].map(|it| it * self.layer.scale)];
                latent::add_scaled(isa, &mut scores[at * query_count..], products, scales);
            }
        }
        let panels = panels.start - origin / LANES..panels.end - origin / LANES;
        isa.enter(
            #[inline(always)]
            || {
                // In f16, typical values have a scale of 1, which saves a pass over each query's
                // probabilities.
                let all_scales = value_scales.as_flattened().iter();
                let any_scaled = all_scales.fold(false, |any, &scale| any | (scale != 1.0));
                let scaled_panels = if any_scaled { panels.clone() } else { 0..0 };
                let outs = out.chunks_mut(partial_vectors(heads));
                for ((query, probabilities), out) in
                    probabilities.chunks_mut(KV_BLOCK / LANES).enumerate().zip(outs)
                {
                    for panel in panels.clone() {
                        let score = isa.load(&scores[panel * query_count + query])
                            * isa.load(&key_scales[panel]);
                        probabilities[panel] = match self.layer.softcap {
                            Some(softcap) => softcapped(isa, score, softcap),
                            None => score,
                        }
                        .to_array();
                    }
                    let seen = self.visible(chunk, chunk.rows.start + query);
                    let first = origin + panels.start * LANES;
                    let seen = seen.start.saturating_sub(first)..seen.end.saturating_sub(first);
                    let totals =
                        exp_scores(isa, &mut probabilities[panels.clone()], seen, f32::MIN);
                    out[heads.dim / LANES][..2].copy_from_slice(&totals);
                    // The scale of an unwritten position may be NaN, but that position's
                    // probability is never read.
                    for panel in scaled_panels.clone() {
                        let scaled =
                            isa.load(&probabilities[panel]) * isa.load(&value_scales[panel]);
                        probabilities[panel] = scaled.to_array();
                    }
                }
            },
        );

        let probabilities = Strided { values: cast_slice(probabilities), stride: KV_BLOCK };
        sums.fill([0.0; LANES]);
        for page in pages.clone() {
            let first = positions.start.max(page * PAGE_TOKENS);
            let count = positions.end.min((page + 1) * PAGE_TOKENS) - first;
            let ahead = match page + 1 < pages.end {
                true => &self.values[start(page + 1)..],
                false => &self.keys[next_block..],
            };
            for (panel, sums) in sums.chunks_mut(query_count).enumerate() {
                let within = panel * PAGE_TOKENS;
                let values = &self.values[start(page) + within + first % PAGE_TOKENS..][..count];
                let ahead = ahead.as_ptr().wrapping_add(within).cast();
                multiply(isa, values, ahead, probabilities.skip(first - origin), sums);
            }
        }
        for (query, out) in out.chunks_mut(partial_vectors(heads)).enumerate() {
            for (panel, out) in out[..heads.dim / LANES].iter_mut().enumerate() {
                *out = sums[panel * query_count + query];
            }
        }
    }

    /// Online softmax: rescales each query's total and its new partial result to their common
    /// maximum, and adds them. The first partial result is copied instead.
    #[inline(always)]
    fn merge(&self, first: bool, totals: &mut [Lanes], partials: &[Lanes]) {
        if first {
            return totals.copy_from_slice(partials);
        }
        let (isa, length) = (self.isa, partial_vectors(self.heads));
        for (total, partial) in totals.chunks_mut(length).zip(partials.chunks(length)) {
            let (old, new) = (total[length - 1][0], partial[length - 1][0]);
            let max = old.max(new);
            let old_rescale = exp(isa, isa.splat(old - max));
            let new_rescale = exp(isa, isa.splat(new - max));
            for (total, partial) in total.iter_mut().zip(partial) {
                *total = isa
                    .load(total)
                    .mul_add(old_rescale, isa.load(partial) * new_rescale)
                    .to_array();
            }
            total[length - 1][0] = max;
        }
    }

    /// Divides each accumulator by its softmax denominator, and applies the output gate.
    #[inline(always)]
    fn finish(&self, head: usize, chunk: &RowChunk, totals: &[Lanes], out: &Disjoint<f32>) {
        let (isa, heads, group) = (self.isa, self.heads, self.layer.heads.group());
        for (index, query) in chunk.rows.clone().enumerate() {
            let total = row_of(totals, partial_vectors(heads), index);
            let query_head = head * group + query % group;
            let [max, sum, ..] = total[heads.dim / LANES];
            let sink = self.sinks.map_or(0.0, |sinks| (sinks[query_head] - max).exp());
            let factor = isa.splat((sum + sink).recip());
            let place = query / group * heads.query + query_head;
            let gate = self.gates.map(|gates| &gates[place * self.layer.query_stride()..]);
            // SAFETY: each query of each KV head belongs to one item only.
            let out = unsafe { out.part(place * heads.dim..(place + 1) * heads.dim) };
            for (vector, (out, sum)) in out.as_chunks_mut().0.iter_mut().zip(total).enumerate() {
                let result = isa.load(sum) * factor;
                *out = match gate {
                    Some(gate) => times_sigmoid(isa, result, load(isa, gate, vector * LANES)),
                    None => result,
                }
                .to_array();
            }
        }
    }
}
