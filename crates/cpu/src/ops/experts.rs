//! Mixture of experts: routing, then a grouped matmul over the rows that selected each expert.

use bytemuck::cast_slice_mut;
use quantmill_graph::{ExpertGroups, Experts, Precision, Result, Route, Routing, Scoring};

use super::gather::permute_row;
use super::matmul::{self, Matmul, MatmulEpilogue, MatmulWeight, RowChunk};
use crate::isa::{Floats, Isa};
use crate::kernels::vector::{load, store, vector_starts};
use crate::memory::Disjoint;
use crate::step::{Step, row_of};
use crate::workspace::{Workspace, WorkspaceSize, saturating_product};

/// The experts' results are summed in pieces of a row, so that threads can share a single token.
const SUMMED_COLUMNS: usize = 256;

pub fn route_workspace_size(op: &Route, rows: usize, rank: usize) -> WorkspaceSize {
    let shape = op.router.shape();
    WorkspaceSize {
        staging_floats: saturating_product([rows, shape.rows]),
        ..matmul::workspace_size(rows, shape.columns, rank)
    }
}

pub fn experts_workspace_size(op: &Experts, slots: usize, rank: usize) -> WorkspaceSize {
    let shape = op.up.shape();
    let size = matmul::workspace_size(slots, shape.columns.max(shape.rows), rank);
    let staging_floats =
        saturating_product([slots, shape.rows + shape.columns + permuted_width(op) + 2]);
    WorkspaceSize { staging_floats, chunks: size.chunks + shape.stack, ..size }
}

/// The room that each assignment needs for a row in its expert's order of columns.
fn permuted_width(op: &Experts) -> usize {
    let orders = op.column_orders.iter().flatten();
    orders.map(|orders| orders.spec().len / op.up.shape().stack).max().unwrap_or(0)
}

pub fn route<'a, I: Isa>(
    step: &Step<'a, I>,
    workspace: &mut Workspace,
    op: &'a Route,
    ids: &mut [u32],
    routing_weights: &mut [f32],
) -> Result<()> {
    let (count, top_k) = (op.router.shape().rows, op.routing.top_k);
    let [logits] = workspace.staging.split([ids.len() / top_k * count]);
    workspace.chunks.clear();
    workspace.chunks.extend(RowChunk::divide(0, 0..ids.len() / top_k));
    let matmul = Matmul {
        input: step.read(op.input),
        sources: None,
        norm: step.norm(op.norm.as_ref())?,
        adapter: &|row| step.adapter(op.input, row),
        chunks: &workspace.chunks,
        weights: &[MatmulWeight::new(step, &op.router, logits)?],
        epilogue: MatmulEpilogue::Store,
        // A router is small, and rounding its input could change which experts are selected.
        precision: Precision::Exact,
    };
    matmul.run(step, &mut workspace.operands);

    let bias = step.optional(op.routing.selection_bias.as_ref())?;
    let expert_scales = step.optional(op.routing.expert_scales.as_ref())?;
    let (ids, routing_weights) = (Disjoint::new(ids), Disjoint::new(routing_weights));
    step.for_rows_with_cost(logits, count, count * top_k, |row, logits| {
        let slots = row * top_k..(row + 1) * top_k;
        // SAFETY: each row writes its own `top_k` slots.
        let (ids, routing_weights) =
            unsafe { (ids.part(slots.clone()), routing_weights.part(slots)) };
        select_top_k(&op.routing, bias, logits, ids, routing_weights);
        if let Some(scales) = expert_scales {
            for (routing_weight, &id) in routing_weights.iter_mut().zip(&*ids) {
                *routing_weight *= scales[id as usize];
            }
        }
    });
    Ok(())
}

/// Selects a row's top-k experts and computes their routing weights. The ids are distinct whatever
/// the logits are, NaN included.
fn select_top_k(
    routing: &Routing,
    bias: Option<&[f32]>,
    logits: &[f32],
    ids: &mut [u32],
    routing_weights: &mut [f32],
) {
    let (max, total) = match routing.scoring {
        Scoring::Softmax => {
            let max = logits.iter().copied().fold(f32::MIN, f32::max);
            (max, logits.iter().map(|logit| (logit - max).exp()).sum())
        }
        Scoring::Sigmoid => (0.0, 1.0),
    };
    let score = |logit: f32| match routing.scoring {
        Scoring::Softmax => (logit - max).exp() / total,
        Scoring::Sigmoid => 1.0 / (1.0 + (-logit).exp()),
    };
    // Without a bias, compare logits: they order like the scores, but do not round to ties where
    // the scores saturate.
    let merit = |expert: usize| score(logits[expert]) + bias.map_or(0.0, |bias| bias[expert]);
    let key = |expert: usize| if bias.is_some() { merit(expert) } else { logits[expert] };
    match routing.groups {
        None => select_best(0..logits.len(), key, ids),
        Some(ExpertGroups { count, kept, ranked_by }) => {
            let size = logits.len() / count;
            let members = |group: usize| group * size..(group + 1) * size;
            let group_merit = |group: usize| {
                let best = &mut [0; 2][..ranked_by];
                select_best(members(group), key, best);
                best.iter().map(|&expert| merit(expert as usize)).sum()
            };
            let groups = &mut [0; Routing::MAX_GROUPS][..kept];
            select_best(0..count, group_merit, groups);
            groups.sort_unstable();
            select_best(groups.iter().flat_map(|&group| members(group as usize)), key, ids);
        }
    }
    routing_weights
        .iter_mut()
        .zip(&*ids)
        .for_each(|(routing_weight, &id)| *routing_weight = score(logits[id as usize]));
    let divisor = if routing.renormalise { routing_weights.iter().sum() } else { 1.0 };
    routing_weights
        .iter_mut()
        .for_each(|routing_weight| *routing_weight = *routing_weight / divisor * routing.scale);
}

/// Fills `best` with the candidates that have the highest keys, best first, the earliest on a tie.
fn select_best(
    candidates: impl Iterator<Item = usize>,
    key_of: impl Fn(usize) -> f32,
    best: &mut [u32],
) {
    let mut keys = [0.0; Routing::MAX_TOP_K];
    for (seen, candidate) in candidates.enumerate() {
        let (key, mut place) = (key_of(candidate), seen.min(best.len()));
        while place > 0 && key > keys[place - 1] {
            if place < best.len() {
                (keys[place], best[place]) = (keys[place - 1], best[place - 1]);
            }
            place -= 1;
        }
        if place < best.len() {
            (keys[place], best[place]) = (key, candidate as u32);
        }
    }
}

pub fn run<'a, I: Isa>(
    step: &Step<'a, I>,
    workspace: &mut Workspace,
    op: &'a Experts,
    out: &mut [f32],
) -> Result<()> {
    let (ids, routing_weights) =
        (step.read::<u32>(op.selection.experts), step.read(op.selection.weights));
    let (top_k, width) = (step.width(op.selection.experts), step.width(op.input));
    let lengths =
        [op.up.shape().rows, width, permuted_width(op), 1, 1].map(|each| ids.len() * each);
    let [hidden, results, permuted, sources, sorted_rows] =
        workspace.staging.split::<f32, 5>(lengths);
    let (sources, sorted_rows): (&mut [u32], &mut [u32]) =
        (cast_slice_mut(sources), cast_slice_mut(sorted_rows));
    sort_by_expert(ids, top_k, sources, sorted_rows, &mut workspace.chunks);

    let (chunks, precision) = (&workspace.chunks, step.program.precision());
    let adapter = &|place: usize| step.adapter(op.input, sources[place] as usize);
    // Writes each sorted row of the input of a stage, in its expert's order of columns.
    let permute = |input: &[f32], is_sorted: bool, orders: &[f32], out: &mut [f32]| {
        let columns = orders.len() / op.up.shape().stack;
        step.for_rows(&mut out[..ids.len() * columns], columns, |place, out| {
            let token = sources[place] as usize;
            let slot = (token * top_k..).find(|&slot| sorted_rows[slot] as usize == place);
            let expert = ids[slot.expect("each sorted row has a slot")] as usize;
            let row = row_of(input, columns, if is_sorted { place } else { token });
            permute_row(row, row_of(orders, columns, expert), out);
        });
    };
    let (input, input_rows) = match step.optional(op.column_orders[0].as_ref())? {
        Some(orders) => {
            permute(step.read(op.input), false, orders, permuted);
            (&permuted[..ids.len() * width], None)
        }
        None => (step.read(op.input), Some(&*sources)),
    };
    let (activated, multiplier) = op.first_stage();
    let weights =
        [MatmulWeight::new(step, activated, hidden)?, MatmulWeight::new(step, &op.up, &mut [])?];
    let (weights, epilogue) = match multiplier {
        Some(_) => (&weights[..], MatmulEpilogue::Gate(op.activation)),
        None => (&weights[..1], MatmulEpilogue::Activate(op.activation)),
    };
    let gate_and_up = Matmul {
        input,
        sources: input_rows,
        norm: step.norm(op.norm.as_ref())?,
        adapter,
        chunks,
        weights,
        epilogue,
        precision,
    };
    gate_and_up.run(step, &mut workspace.operands);
    let input = match step.optional(op.column_orders[1].as_ref())? {
        Some(orders) => {
            permute(hidden, true, orders, permuted);
            &permuted[..hidden.len()]
        }
        None => &*hidden,
    };
    let down = Matmul {
        input,
        sources: None,
        norm: None,
        adapter,
        chunks,
        weights: &[MatmulWeight::new(step, &op.down, results)?],
        epilogue: MatmulEpilogue::Store,
        precision,
    };
    down.run(step, &mut workspace.operands);

    let isa = step.isa;
    let residual = op.residual.map(|residual| (step.read(residual.base), residual.scale));
    let (pieces, out) = (width.div_ceil(SUMMED_COLUMNS), Disjoint::new(out));
    step.for_each(
        ids.len() / top_k * pieces,
        (top_k + 1) * SUMMED_COLUMNS,
        #[inline(always)]
        |item, _| {
            let (row, first) = (item / pieces, item % pieces * SUMMED_COLUMNS);
            let end = width.min(first + SUMMED_COLUMNS);
            // SAFETY: no other item has both this row and these columns.
            let out = unsafe { out.part(row * width + first..row * width + end) };
            let (sorted_rows, routing_weights) =
                (row_of(sorted_rows, top_k, row), row_of(routing_weights, top_k, row));
            for at in vector_starts(end - first).map(|at| first + at) {
                let mut sum = isa.splat(0.0);
                for (&place, &routing_weight) in sorted_rows.iter().zip(routing_weights) {
                    let result = load(isa, row_of(results, width, place as usize), at);
                    sum = result.mul_add(isa.splat(routing_weight), sum);
                }
                if let Some((base, scale)) = residual {
                    sum = sum.mul_add(isa.splat(scale), load(isa, row_of(base, width, row), at));
                }
                store(sum, out, at - first);
            }
        },
    );
    Ok(())
}

/// Sorts the (token, expert) pairs by expert, with a counting sort. `sources` gets the token of
/// each sorted row, `sorted_rows` the sorted row of each pair, and `chunks` each expert's rows.
fn sort_by_expert(
    ids: &[u32],
    top_k: usize,
    sources: &mut [u32],
    sorted_rows: &mut [u32],
    chunks: &mut Vec<RowChunk>,
) {
    let mut counts = [0; Routing::MAX_EXPERTS];
    ids.iter().for_each(|&id| counts[id as usize] += 1);
    let (mut next, mut start) = ([0; Routing::MAX_EXPERTS], 0);
    chunks.clear();
    for (expert, &count) in counts.iter().enumerate().filter(|&(_, &count)| count > 0) {
        chunks.extend(RowChunk::divide(expert, start..start + count));
        next[expert] = start;
        start += count;
    }
    for (slot, &id) in ids.iter().enumerate() {
        let place = &mut next[id as usize];
        (sources[*place], sorted_rows[slot]) = ((slot / top_k) as u32, *place as u32);
        *place += 1;
    }
}
