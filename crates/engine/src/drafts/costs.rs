//! How many drafts repay their time.
//!
//! The costs are estimated from the programs, and never timed. The size of a step decides which
//! kernels a GPU runs, so a clock would let one seed give different answers.

use quantmill_graph::{Caps, Program};

/// A fast GPU could read this many bytes while it waits for the host to plan a step.
const STALL_BYTES: f32 = 3e8;

/// The bounds of a stall. A small model's step is bound by latency, and not by its bytes.
const STALL: [f32; 2] = [0.03, 0.2];

/// Times, as fractions of a step of one row.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct StepCosts {
    /// What each further row adds to a step.
    pub row: f32,
    /// One run of the drafter, which gives every request one more draft.
    pub draft: f32,
    /// What a step with any drafts loses, since it cannot be planned while another runs.
    pub stall: f32,
}

impl StepCosts {
    /// Those of a bound `step` that selects `top_k` experts, with a `drafter` if that is a model.
    pub(crate) fn of(step: &Program, top_k: usize, drafter: Option<&Program>, caps: &Caps) -> Self {
        let bytes = |program: &Program, rows| program.weight_traffic((rows * top_k) as f64) as f32;
        let (weights, is_gpu) = (bytes(step, 1), caps.steps_in_flight > 1);
        // A further row brings experts of its own, and leaves its recurrent state in a slot.
        let traffic = ((bytes(step, 2) + step.slot_bytes() as f32) / weights - 1.0).min(1.0);
        let draft = drafter.map_or(0.0, |drafter| {
            let by_bytes = bytes(drafter, 1) / weights;
            let by_launches = drafter.ops().len() as f32 / step.ops().len() as f32;
            if is_gpu { by_bytes.midpoint(by_launches) } else { by_bytes }
        });
        // The host waits for the step, and then for a drafting model.
        let stalls = f32::from(is_gpu) * if drafter.is_some() { 2.0 } else { 1.0 };
        let stall = stalls * (STALL_BYTES / weights).clamp(STALL[0], STALL[1]);
        Self { row: caps.row_cost + (1.0 - caps.row_cost) * traffic, draft, stall }
    }

    /// The count of drafts for each request that gives a step the most tokens for its time.
    /// `chances` are those of [`super::Drafter::chances`]. The step has `rows` without drafts, and
    /// room for `spare` more.
    pub(crate) fn best_counts(self, chances: &[Vec<f32>], rows: usize, spare: usize) -> Vec<usize> {
        let mut drafts = vec![];
        for (request, chances) in chances.iter().enumerate() {
            drafts.extend(chances.iter().zip(1..).map(|(&chance, depth)| (chance, depth, request)));
        }
        // A request's chances fall with depth, so after sorting its drafts are still in order.
        drafts.sort_by(|a, b| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1)));

        let time = |rows: usize| 1.0 + self.row * (rows as f32 - 1.0);
        let (mut tokens, mut runs) = (rows as f32, 0);
        let (mut best_rate, mut best_count) = (tokens / time(rows), 0);
        for (count, &(chance, depth, _)) in (1..=spare).zip(&drafts) {
            (tokens, runs) = (tokens + chance, runs.max(depth));
            let rate = tokens / (time(rows + count) + self.draft * runs as f32 + self.stall);
            if rate >= best_rate {
                (best_rate, best_count) = (rate, count);
            }
        }
        let mut counts = vec![0; chances.len()];
        drafts[..best_count].iter().for_each(|&(.., request)| counts[request] += 1);
        counts
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn drafts_grow_with_acceptance_and_shrink_with_load() {
        let cpu = StepCosts { row: 1.0 / 3.0, ..StepCosts::default() };
        let gpu = StepCosts { row: 0.08, draft: 0.03, stall: 0.06 };
        let chances = |rate: f32| Vec::from_iter((1..8).map(|depth| rate.powi(depth)));
        for (costs, rates, rows, spare, expected) in [
            (cpu, &[0.3][..], 1, 64, &[0][..]),
            (cpu, &[0.8], 1, 64, &[3]),
            (cpu, &[0.8], 32, 64, &[0]),
            (gpu, &[0.1], 1, 64, &[0]),
            (gpu, &[0.8], 1, 64, &[6]),
            (gpu, &[0.8], 32, 64, &[0]),
            (gpu, &[0.9, 0.1, 0.8], 3, 3, &[2, 0, 1]),
            (StepCosts::default(), &[1e-5, 1.0], 2, 64, &[7, 7]),
        ] {
            let chances = Vec::from_iter(rates.iter().copied().map(chances));
            assert_eq!(costs.best_counts(&chances, rows, spare), expected, "{costs:?} {rates:?}");
        }
    }
}
