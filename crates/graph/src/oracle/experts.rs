//! Routing and experts, one row at a time.

use super::TensorData;
use super::rows::permuted;
use super::step::{Evaluator, project, rms_norm, sigmoid, softmax};
use crate::{ExpertGroups, Experts, Result, Route, Scoring};

/// The selected expert ids and their routing weights.
pub fn route(evaluator: &Evaluator, op: &Route) -> Result<Vec<Vec<f64>>> {
    let (routing, count) = (&op.routing, op.router.shape().rows);
    let input = rms_norm(evaluator.data(op.input), op.norm.as_ref())?;
    let bias = routing.selection_bias.as_ref().map_or(Ok(vec![0.0; count]), TensorData::copy_of)?;
    let scales =
        routing.expert_scales.as_ref().map_or(Ok(vec![1.0; count]), TensorData::copy_of)?;
    let (mut ids, mut weights) = (vec![], vec![]);
    for logits in evaluator.project_rows(op.input, &input, &op.router)?.chunks(count) {
        let scores = match routing.scoring {
            Scoring::Softmax => softmax(logits),
            Scoring::Sigmoid => logits.iter().copied().map(sigmoid).collect(),
        };
        let mut selected: Vec<usize> = (0..count).collect();
        selected.sort_by(|&a, &b| (scores[b] + bias[b]).total_cmp(&(scores[a] + bias[a])));
        if let Some(ExpertGroups { count: groups, kept, ranked_by }) = routing.groups {
            let merit = |group: usize| -> f64 {
                let members = selected.iter().filter(|&&expert| expert * groups / count == group);
                members.take(ranked_by).map(|&expert| scores[expert] + bias[expert]).sum()
            };
            let mut ranked = Vec::from_iter(0..groups);
            ranked.sort_by(|&a, &b| merit(b).total_cmp(&merit(a)));
            selected.retain(|expert| ranked[..kept].contains(&(expert * groups / count)));
        }
        selected.truncate(routing.top_k);
        let total = selected.iter().map(|&expert| scores[expert]).sum();
        let divisor = if routing.renormalise { total } else { 1.0 };
        ids.extend(selected.iter().map(|&expert| expert as f64));
        weights.extend(
            selected.iter().map(|&id| scores[id] / divisor * f64::from(routing.scale) * scales[id]),
        );
    }
    Ok(vec![ids, weights])
}

pub fn run_experts(evaluator: &Evaluator, op: &Experts) -> Result<Vec<f64>> {
    let width = op.up.shape().columns;
    let input = rms_norm(evaluator.data(op.input), op.norm.as_ref())?;
    let mut output = vec![0.0; input.len()];
    let [first, second] =
        op.column_orders.each_ref().map(|it| it.as_ref().map(TensorData::copy_of));
    let orders = [first.transpose()?, second.transpose()?];
    let selections = evaluator.rows(op.selection.experts).zip(evaluator.rows(op.selection.weights));
    let rows = input.chunks(width).zip(output.chunks_mut(width)).zip(selections);
    for (index, ((row, sums), (ids, weights))) in rows.enumerate() {
        let adapter = evaluator.adapter(op.input, index);
        for (&id, weight) in ids.iter().zip(weights) {
            let expert = id as usize;
            let in_order = |stage: usize, row: &[f64]| match &orders[stage] {
                Some(orders) => permuted(row, &orders[expert * row.len()..][..row.len()]),
                None => row.to_vec(),
            };
            let row = &in_order(0, row);
            let (activated, multiplier) = op.first_stage();
            let gate = project(row, activated, expert, adapter)?;
            let up = multiplier
                .map_or(Ok(vec![1.0; gate.len()]), |up| project(row, up, expert, adapter))?;
            let hidden = in_order(1, &Evaluator::gated(op.activation, &gate, &up));
            for (sum, term) in sums.iter_mut().zip(project(&hidden, &op.down, expert, adapter)?) {
                *sum += weight * term;
            }
        }
    }
    Ok(match op.residual {
        Some(residual) => evaluator.add(residual, &output),
        None => output,
    })
}
