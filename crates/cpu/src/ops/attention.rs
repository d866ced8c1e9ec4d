//! Flash attention over the paged cache.
//!
//! A line is one query head of one row. The lines that share a key head go through the float kernel
//! together, against one fixed span of positions at a time. Each span gets a softmax of its own,
//! and spans are merged in order, so it makes no difference to the bits whether one thread takes
//! them all or, in a step with few rows, each is an item.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use half::f16;
use quantmill_graph::{
    Attention, AttentionLayer, Batch, Heads, Limits, PAGE_TOKENS, Precision, Result,
};

use super::cache::{self, Cached, head_start};
use super::product::Run;
use crate::isa::{Floats, Isa, LANES, Lanes};
use crate::kernels::floats::{Strided, TILE_ROWS, multiply};
use crate::kernels::vector::{exp, softcapped, softmax};
use crate::memory::{Disjoint, Memory};
use crate::step::{Step, row_of};
use crate::workspace::{Needs, Workspace, size};

/// Positions in a span.
const SPAN: usize = 4 * PAGE_TOKENS;

/// The most lines in a run.
const RUN_LINES: usize = 4 * TILE_ROWS;

/// Steps of up to this many rows have too few runs to go round, and share out spans instead.
const FEW_ROWS: usize = 8;

/// Vectors in one line's partial result: its weighted sum of values, then a vector that starts with
/// the highest score and the sum of the weights, which are relative to that score.
fn partial_vectors(heads: Heads) -> usize {
    heads.dim / LANES + 1
}

pub fn needs(layer: &AttentionLayer, limits: Limits) -> Needs {
    let heads = layer.heads;
    let seen = layer.window.map_or(limits.context, |window| window.min(limits.context));
    let spans = seen.div_ceil(SPAN) + 2;
    let lines = size([limits.tokens.min(FEW_ROWS), heads.query]);
    let queries = size([limits.tokens, heads.query, heads.dim]);
    Needs {
        stage_floats: size([lines, spans, partial_vectors(heads), LANES]).saturating_add(queries),
        rotation_floats: size([limits.tokens, heads.dim]),
        runs: size([limits.tokens, heads.group()]) / RUN_LINES
            + limits.sequences.min(limits.tokens),
        ..Needs::default()
    }
}

pub fn attend<'a, I: Isa>(
    step: &Step<'a, I>,
    workspace: &mut Workspace,
    op: &'a Attention,
    out: &mut [f32],
) -> Result<()> {
    match step.program.precision() {
        Precision::Fast => attend_with::<I, f16>(step, workspace, op, out),
        Precision::Exact => attend_with::<I, f32>(step, workspace, op, out),
    }
}

fn attend_with<'a, I: Isa, E: Cached>(
    step: &Step<'a, I>,
    workspace: &mut Workspace,
    op: &'a Attention,
    out: &mut [f32],
) -> Result<()> {
    let (layer, batch, rows) = (&op.layer, step.batch, step.batch.tokens.len());
    let frequencies = step.floats(&layer.rope.frequencies)?;
    let [rotations] = workspace.rotations.carve([rows * 2 * frequencies.len()]);
    let address = frequencies.as_ptr().addr();
    if workspace.rotated_by.replace(address) != Some(address) {
        cache::rotations(step, frequencies, rotations);
    }
    let (queries, partials) = workspace.stages.as_mut_slice().split_at_mut(out.len());
    let keys = step.machine.memory(&layer.cache.keys)?;
    let values = step.machine.memory(&layer.cache.values)?;
    // SAFETY: compiling checked that the op uses these two tensors for nothing else.
    let cached = unsafe { [keys.as_mut_slice_unchecked(), values.as_mut_slice_unchecked()] };
    cache::write::<I, E>(step, op, rotations, cached, queries)?;

    workspace.runs.clear();
    for (index, sequence) in batch.sequences.iter().enumerate() {
        let group = layer.heads.group();
        let lines = sequence.rows.start * group..sequence.rows.end * group;
        workspace.runs.extend(Run::of_length(RUN_LINES, index, lines));
    }
    let context = Context::<I, E> {
        isa: step.isa,
        layer,
        state_group: op.group,
        batch,
        runs: &workspace.runs,
        queries,
        keys: keys.as_slice(),
        values: values.as_slice(),
    };
    let spans = context.runs.iter().map(|run| context.spans(run).len()).max().unwrap_or(0);
    if rows <= FEW_ROWS && spans > 1 {
        context.by_spans(step, spans, cast_slice_mut(partials), out);
    } else {
        context.by_runs(step, out);
    }
    Ok(())
}

struct Context<'a, I, E> {
    isa: I,
    layer: &'a AttentionLayer,
    state_group: usize,
    batch: &'a Batch,
    /// Runs of lines, the same for every key head.
    runs: &'a [Run],
    queries: &'a [f32],
    keys: &'a [[E; LANES]],
    values: &'a [[E; LANES]],
}

impl<I: Isa, E: Cached> Context<'_, I, E> {
    /// An item is one run of one key head.
    fn by_runs(&self, step: &Step<I>, out: &mut [f32]) {
        let (heads, out) = (self.layer.heads, Disjoint::new(out));
        step.for_each(
            heads.key_value * self.runs.len(),
            SPAN * heads.dim,
            #[inline(always)]
            |item, scratch| {
                let (head, run) = (item / self.runs.len(), &self.runs[item % self.runs.len()]);
                let (totals, partials, scratch) = self.carve(run, scratch);
                for (index, span) in self.spans(run).enumerate() {
                    self.span(head, run, span, scratch, partials);
                    self.merge(index == 0, totals, partials);
                }
                self.finish(head, run, totals, &out);
            },
        );
    }

    /// An item is one of up to `spans` spans of one run of one key head. A second job merges them.
    fn by_spans(&self, step: &Step<I>, spans: usize, partials: &mut [Lanes], out: &mut [f32]) {
        let (heads, runs, out) = (self.layer.heads, self.runs.len(), Disjoint::new(out));
        let place = |head: usize, run: &Run, index: usize| {
            let line = (head * self.lines() + run.rows.start) * spans + index * run.rows.len();
            line * partial_vectors(heads)..(line + run.rows.len()) * partial_vectors(heads)
        };
        let parts = Disjoint::new(partials);
        step.for_each(heads.key_value * runs * spans, SPAN * heads.dim, |item, scratch| {
            let (head, run) = (item / spans / runs, &self.runs[item / spans % runs]);
            if let Some(span) = self.spans(run).nth(item % spans) {
                // SAFETY: each item has a place of its own.
                let partials = unsafe { parts.part(place(head, run, item % spans)) };
                self.span(head, run, span, scratch.as_mut_slice(), partials);
            }
        });
        step.for_each(
            heads.key_value * runs,
            spans * heads.group() * heads.dim,
            #[inline(always)]
            |item, scratch| {
                let (head, run) = (item / runs, &self.runs[item % runs]);
                let (totals, ..) = self.carve(run, scratch);
                for index in 0..self.spans(run).len() {
                    self.merge(index == 0, totals, &partials[place(head, run, index)]);
                }
                self.finish(head, run, totals, &out);
            },
        );
    }

    /// Room for two partial results of a run, and the rest.
    fn carve<'s>(
        &self,
        run: &Run,
        scratch: &'s mut Memory,
    ) -> (&'s mut [Lanes], &'s mut [Lanes], &'s mut [Lanes]) {
        let length = run.rows.len() * partial_vectors(self.layer.heads);
        let (first, rest) = scratch.as_mut_slice().split_at_mut(length);
        let (second, rest) = rest.split_at_mut(length);
        (first, second, rest)
    }

    /// Lines for each key head.
    fn lines(&self) -> usize {
        self.batch.tokens.len() * self.layer.heads.group()
    }

    /// The positions that a line sees.
    fn visible(&self, run: &Run, line: usize) -> Range<usize> {
        let sequence = &self.batch.sequences[run.owner];
        let position = sequence.position + line / self.layer.heads.group() - sequence.rows.start;
        self.layer.first_visible(position)..position + 1
    }

    /// The positions that any line of a run sees. The cache holds all of them.
    fn reach(&self, run: &Run) -> Range<usize> {
        self.visible(run, run.rows.start).start..self.visible(run, run.rows.end - 1).end
    }

    fn spans(&self, run: &Run) -> Range<usize> {
        let reach = self.reach(run);
        reach.start / SPAN..reach.end.div_ceil(SPAN)
    }

    /// Writes each line's partial result for one span.
    fn span(&self, head: usize, run: &Run, span: usize, scratch: &mut [Lanes], out: &mut [Lanes]) {
        let (isa, heads, lines) = (self.isa, self.layer.heads, run.rows.len());
        let (scores, rest) = scratch.split_at_mut(SPAN / LANES * lines);
        let (weights, rest) = rest.split_at_mut(SPAN / LANES * lines);
        let sums = &mut rest[..heads.dim / LANES * lines];

        let (origin, reach) = (span * SPAN, self.reach(run));
        let positions = reach.start.max(origin)..reach.end.min(origin + SPAN);
        let table = self.batch.table(&self.batch.sequences[run.owner], self.state_group);
        let pages = positions.start / PAGE_TOKENS..positions.end.div_ceil(PAGE_TOKENS);
        let start = |page: usize| head_start::<E>(heads, table[page], head);
        let next_span = start(pages.end.min((reach.end - 1) / PAGE_TOKENS));

        let queries = &self.queries[(head * self.lines() + run.rows.start) * heads.dim..];
        let queries = Strided { values: queries, stride: heads.dim };
        let panels = positions.start / LANES..positions.end.div_ceil(LANES);
        let [mut key_scales, mut value_scales] = [[[1.0; LANES]; SPAN / LANES]; 2];
        for page in pages.clone() {
            for cache in [self.keys, self.values] {
                for scales in cache::scales(heads, &cache[start(page)..]) {
                    isa.prefetch(scales.as_ptr().cast());
                }
            }
        }
        scores.fill([0.0; LANES]);
        for panel in panels.clone() {
            let (page, within) = (panel * LANES / PAGE_TOKENS, panel % 2 * heads.dim);
            let ahead = match page + 1 < pages.end {
                true => &self.keys[start(page + 1) + within..],
                false => &self.values[start(pages.start) + within..],
            };
            let keys = &self.keys[start(page) + within..][..heads.dim];
            let scores = &mut scores[(panel - origin / LANES) * lines..][..lines];
            multiply(isa, keys, ahead.as_ptr().cast(), queries, scores);
        }

        for page in pages.clone() {
            for (all, cache) in [(&mut key_scales, self.keys), (&mut value_scales, self.values)] {
                let scales = cache::scales(heads, &cache[start(page)..]);
                all[(page * PAGE_TOKENS - origin) / LANES..][..scales.len()]
                    .copy_from_slice(scales);
            }
        }
        let panels = panels.start - origin / LANES..panels.end - origin / LANES;
        isa.enter(
            #[inline(always)]
            || {
                // Ordinary values have a scale of 1, which saves each line a pass over its weights.
                let all_scales = value_scales.as_flattened().iter();
                let any_scaled = all_scales.fold(false, |any, &scale| any | (scale != 1.0));
                let scaled_panels = if any_scaled { panels.clone() } else { 0..0 };
                let outs = out.chunks_mut(partial_vectors(heads));
                for ((line, weights), out) in weights.chunks_mut(SPAN / LANES).enumerate().zip(outs)
                {
                    for panel in panels.clone() {
                        let own =
                            isa.load(&scores[panel * lines + line]) * isa.load(&key_scales[panel]);
                        weights[panel] = match self.layer.softcap {
                            Some(softcap) => softcapped(isa, own, softcap),
                            None => own,
                        }
                        .to_array();
                    }
                    let seen = self.visible(run, run.rows.start + line);
                    let first = origin + panels.start * LANES;
                    let seen = seen.start.saturating_sub(first)..seen.end.saturating_sub(first);
                    let totals = softmax(isa, &mut weights[panels.clone()], seen, f32::MIN);
                    out[heads.dim / LANES][..2].copy_from_slice(&totals);
                    // A scale that no step has written may be NaN, but its weight is never read.
                    for panel in scaled_panels.clone() {
                        let scaled = isa.load(&weights[panel]) * isa.load(&value_scales[panel]);
                        weights[panel] = scaled.to_array();
                    }
                }
            },
        );

        let weights = Strided { values: cast_slice(weights), stride: SPAN };
        sums.fill([0.0; LANES]);
        for page in pages.clone() {
            let first = positions.start.max(page * PAGE_TOKENS);
            let count = positions.end.min((page + 1) * PAGE_TOKENS) - first;
            let ahead = match page + 1 < pages.end {
                true => &self.values[start(page + 1)..],
                false => &self.keys[next_span..],
            };
            for (panel, sums) in sums.chunks_mut(lines).enumerate() {
                let within = panel * PAGE_TOKENS;
                let values = &self.values[start(page) + within + first % PAGE_TOKENS..][..count];
                let ahead = ahead[within..].as_ptr().cast();
                multiply(isa, values, ahead, weights.skip(first - origin), sums);
            }
        }
        for (line, out) in out.chunks_mut(partial_vectors(heads)).enumerate() {
            for (panel, out) in out[..heads.dim / LANES].iter_mut().enumerate() {
                *out = sums[panel * lines + line];
            }
        }
    }

    /// Adds each line's partial result to its total, or starts the total with it.
    #[inline(always)]
    fn merge(&self, first: bool, totals: &mut [Lanes], partials: &[Lanes]) {
        if first {
            return totals.copy_from_slice(partials);
        }
        let (isa, length) = (self.isa, partial_vectors(self.layer.heads));
        for (total, partial) in totals.chunks_mut(length).zip(partials.chunks(length)) {
            let (old, new) = (total[length - 1][0], partial[length - 1][0]);
            let highest = old.max(new);
            let kept = exp(isa, isa.splat(old - highest));
            let added = exp(isa, isa.splat(new - highest));
            for (total, partial) in total.iter_mut().zip(partial) {
                *total = isa.load(total).mul_add(kept, isa.load(partial) * added).to_array();
            }
            total[length - 1][0] = highest;
        }
    }

    #[inline(always)]
    fn finish(&self, head: usize, run: &Run, totals: &[Lanes], out: &Disjoint<f32>) {
        let (isa, heads, group) = (self.isa, self.layer.heads, self.layer.heads.group());
        for (index, line) in run.rows.clone().enumerate() {
            let total = row_of(totals, partial_vectors(heads), index);
            let factor = isa.splat(total[heads.dim / LANES][1].recip());
            let at = (line / group * heads.query + head * group + line % group) * heads.dim;
            // SAFETY: each line of each key head is in one item only.
            let out = unsafe { out.part(at..at + heads.dim) };
            for (out, sum) in out.as_chunks_mut().0.iter_mut().zip(total) {
                *out = (isa.load(sum) * factor).to_array();
            }
        }
    }
}
