//! Routing and expert mixing, one row at a time.

use super::Cells;
use super::step::{Step, normalise, project, sigmoid, softmax};
use crate::{Experts, Result, Route, Scoring};

/// The picked ids and their shares.
pub fn route(step: &Step, op: &Route) -> Result<Vec<Vec<f64>>> {
    let (routing, count) = (&op.routing, op.router.shape().rows);
    let input = normalise(step.cells(op.input), op.norm.as_ref())?;
    let bias = routing.selection_bias.as_ref().map_or(Ok(vec![0.0; count]), Cells::copy_of)?;
    let (mut ids, mut shares) = (vec![], vec![]);
    for logits in step.project_rows(op.input, &input, &op.router)?.chunks(count) {
        let scores = match routing.scoring {
            Scoring::Softmax => softmax(logits),
            Scoring::Sigmoid => logits.iter().copied().map(sigmoid).collect(),
        };
        let mut picked: Vec<usize> = (0..count).collect();
        picked.sort_by(|&a, &b| (scores[b] + bias[b]).total_cmp(&(scores[a] + bias[a])));
        picked.truncate(routing.top_k);
        let total = picked.iter().map(|&expert| scores[expert]).sum();
        let divisor = if routing.renormalise { total } else { 1.0 };
        ids.extend(picked.iter().map(|&expert| expert as f64));
        shares.extend(picked.iter().map(|&id| scores[id] / divisor * f64::from(routing.scale)));
    }
    Ok(vec![ids, shares])
}

pub fn mix(step: &Step, op: &Experts) -> Result<Vec<f64>> {
    let width = op.gate.shape().columns;
    let input = normalise(step.cells(op.input), op.norm.as_ref())?;
    let mut output = vec![0.0; input.len()];
    let picks = step.rows(op.selection.experts).zip(step.rows(op.selection.weights));
    let rows = input.chunks(width).zip(output.chunks_mut(width)).zip(picks);
    for (index, ((row, sums), (ids, shares))) in rows.enumerate() {
        let adapter = step.adapter(op.input, index);
        for (&id, share) in ids.iter().zip(shares) {
            let expert = id as usize;
            let (gate, up) =
                (project(row, &op.gate, expert, adapter)?, project(row, &op.up, expert, adapter)?);
            let hidden = Step::gated(op.activation, &gate, &up);
            for (sum, term) in sums.iter_mut().zip(project(&hidden, &op.down, expert, adapter)?) {
                *sum += share * term;
            }
        }
    }
    Ok(match op.residual {
        Some(residual) => step.add(residual, &output),
        None => output,
    })
}
