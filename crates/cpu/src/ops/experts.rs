//! Routing, and experts as products over the rows that picked them.

use bytemuck::cast_slice_mut;
use quantmill_graph::{Experts, Precision, Result, Route, Routing, Scoring};

use super::product::{self, Factor, Finish, Product, Run};
use crate::isa::{Floats, Isa};
use crate::kernels::vector::{load, starts, store};
use crate::memory::Disjoint;
use crate::step::{Step, row_of};
use crate::workspace::{Needs, Workspace, size};

pub fn route_needs(op: &Route, rows: usize, rank: usize) -> Needs {
    let shape = op.router.shape();
    Needs { stage_floats: size([rows, shape.rows]), ..product::needs(rows, shape.columns, rank) }
}

pub fn mix_needs(op: &Experts, picks: usize, rank: usize) -> Needs {
    let shape = op.gate.shape();
    let needs = product::needs(picks, shape.columns.max(shape.rows), rank);
    let stage_floats = size([picks, shape.rows + shape.columns + 2]);
    Needs { stage_floats, runs: needs.runs + shape.stack, ..needs }
}

pub fn route<'a, I: Isa>(
    step: &Step<'a, I>,
    workspace: &mut Workspace,
    op: &'a Route,
    ids: &mut [u32],
    shares: &mut [f32],
) -> Result<()> {
    let (count, top_k) = (op.router.shape().rows, op.routing.top_k);
    let [logits] = workspace.stages.carve([ids.len() / top_k * count]);
    workspace.runs.clear();
    workspace.runs.extend(Run::divide(0, 0..ids.len() / top_k));
    let product = Product {
        input: step.read(op.input),
        sources: None,
        norm: step.norm(op.norm.as_ref())?,
        adapter: &|row| step.adapter(op.input, row),
        runs: &workspace.runs,
        factors: &[Factor::new(step, &op.router, logits)?],
        finish: Finish::Store,
        // A router is small, and rounding its input would change picks.
        precision: Precision::Exact,
    };
    product.run(step, &mut workspace.operands);

    let bias = step.optional(op.routing.selection_bias.as_ref())?;
    let (ids, shares) = (Disjoint::new(ids), Disjoint::new(shares));
    step.for_costly_rows(logits, count, count * top_k, |row, logits| {
        let picks = row * top_k..(row + 1) * top_k;
        // SAFETY: each row has picks of its own.
        let (ids, shares) = unsafe { (ids.part(picks.clone()), shares.part(picks)) };
        pick(&op.routing, bias, logits, ids, shares);
    });
    Ok(())
}

/// Gives distinct ids whatever the logits are, NaN included.
fn pick(
    routing: &Routing,
    bias: Option<&[f32]>,
    logits: &[f32],
    ids: &mut [u32],
    shares: &mut [f32],
) {
    let (highest, total) = match routing.scoring {
        Scoring::Softmax => {
            let highest = logits.iter().copied().fold(f32::MIN, f32::max);
            (highest, logits.iter().map(|logit| (logit - highest).exp()).sum())
        }
        Scoring::Sigmoid => (0.0, 1.0),
    };
    let score = |logit: f32| match routing.scoring {
        Scoring::Softmax => (logit - highest).exp() / total,
        Scoring::Sigmoid => 1.0 / (1.0 + (-logit).exp()),
    };
    // Logits rank as scores do, and do not round to ties where the scores saturate.
    let mut ranks = [0.0; Routing::MAX_TOP_K];
    for (expert, &logit) in logits.iter().enumerate() {
        let rank = bias.map_or(logit, |bias| score(logit) + bias[expert]);
        let mut place = expert.min(ids.len());
        while place > 0 && rank > ranks[place - 1] {
            if place < ids.len() {
                (ranks[place], ids[place]) = (ranks[place - 1], ids[place - 1]);
            }
            place -= 1;
        }
        if place < ids.len() {
            (ranks[place], ids[place]) = (rank, expert as u32);
        }
    }
    shares.iter_mut().zip(&*ids).for_each(|(share, &id)| *share = score(logits[id as usize]));
    let divisor = if routing.renormalise { shares.iter().sum() } else { 1.0 };
    shares.iter_mut().for_each(|share| *share = *share / divisor * routing.scale);
}

pub fn mix<'a, I: Isa>(
    step: &Step<'a, I>,
    workspace: &mut Workspace,
    op: &'a Experts,
    out: &mut [f32],
) -> Result<()> {
    let (ids, shares) = (step.read::<u32>(op.selection.experts), step.read(op.selection.weights));
    let (top_k, width) = (step.width(op.selection.experts), step.width(op.input));
    let lengths = [op.gate.shape().rows, width, 1, 1].map(|each| ids.len() * each);
    let [hidden, results, sources, places] = workspace.stages.carve::<f32, 4>(lengths);
    let (sources, places) = (cast_slice_mut(sources), cast_slice_mut(places));
    sort(ids, top_k, sources, places, &mut workspace.runs);

    let (runs, precision) = (&workspace.runs, step.program.precision());
    let adapter = &|place: usize| step.adapter(op.input, sources[place] as usize);
    let gate_and_up = Product {
        input: step.read(op.input),
        sources: Some(sources),
        norm: step.norm(op.norm.as_ref())?,
        adapter,
        runs,
        factors: &[Factor::new(step, &op.gate, hidden)?, Factor::new(step, &op.up, &mut [])?],
        finish: Finish::Gate(op.activation),
        precision,
    };
    gate_and_up.run(step, &mut workspace.operands);
    let down = Product {
        input: hidden,
        sources: None,
        norm: None,
        adapter,
        runs,
        factors: &[Factor::new(step, &op.down, results)?],
        finish: Finish::Store,
        precision,
    };
    down.run(step, &mut workspace.operands);

    let isa = step.isa;
    let residual = op.residual.map(|residual| (step.read(residual.base), residual.scale));
    step.for_costly_rows(
        out,
        width,
        top_k * width,
        #[inline(always)]
        |row, out| {
            let (places, shares) = (row_of(places, top_k, row), row_of(shares, top_k, row));
            for at in starts(width) {
                let mut sum = isa.splat(0.0);
                for (&place, &share) in places.iter().zip(shares) {
                    let result = load(isa, row_of(results, width, place as usize), at);
                    sum = result.mul_add(isa.splat(share), sum);
                }
                if let Some((base, scale)) = residual {
                    sum = sum.mul_add(isa.splat(scale), load(isa, row_of(base, width, row), at));
                }
                store(sum, out, at);
            }
        },
    );
    Ok(())
}

/// Orders the picks by expert. Gives the row that each place holds, the place of each pick, and
/// the runs of places.
fn sort(ids: &[u32], top_k: usize, sources: &mut [u32], places: &mut [u32], runs: &mut Vec<Run>) {
    let mut counts = [0; Routing::MAX_EXPERTS];
    ids.iter().for_each(|&id| counts[id as usize] += 1);
    let (mut next, mut start) = ([0; Routing::MAX_EXPERTS], 0);
    runs.clear();
    for (expert, &count) in counts.iter().enumerate().filter(|&(_, &count)| count > 0) {
        runs.extend(Run::divide(expert, start..start + count));
        next[expert] = start;
        start += count;
    }
    for (pick, &id) in ids.iter().enumerate() {
        let place = &mut next[id as usize];
        (sources[*place], places[pick]) = ((pick / top_k) as u32, *place as u32);
        *place += 1;
    }
}
