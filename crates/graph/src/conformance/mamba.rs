//! Mamba-2 and the short convolution, over slots that start as NaN.

use super::harness::Harness;
use super::slots::{CHUNKS, LONG, RAGGED, Steps, compile_for};
use super::{CaseList, Rounding};
use crate::{Batch, Builder, CausalConvolution, Mamba, MambaHeads, MambaLayer, Result, TensorSpec};

#[derive(Clone, Copy)]
struct MambaCase {
    heads: MambaHeads,
    steps: Steps,
    /// The decay rate of head 0. Each further head forgets more slowly.
    rate: f32,
    /// The standard deviation of `ubc`.
    magnitude: f32,
    /// Whether each step writes the slot that it reads.
    in_place: bool,
}

pub fn cases(table: &mut CaseList) {
    let base = MambaCase {
        heads: MambaHeads { count: 2, dim: 64, groups: 1 },
        steps: Steps::Scheduled(RAGGED),
        rate: -0.3,
        magnitude: 1.0,
        in_place: false,
    };
    let heads = |count, dim, groups| MambaCase { heads: MambaHeads { count, dim, groups }, ..base };
    let scheduled = |schedule, case| MambaCase { steps: Steps::Scheduled(schedule), ..case };
    let in_place = |case| MambaCase { in_place: true, ..case };
    for (name, case) in [
        ("chunks", scheduled(CHUNKS, base)),
        ("grouped", heads(6, 32, 2)),
        ("heads-of-80", heads(2, 80, 2)),
        ("64-heads", scheduled(&[&[19, 1], &[1, 1]], heads(64, 64, 8))),
        ("one-wide-group", scheduled(&[&[10], &[1]], heads(10, 128, 1))),
        ("in-place/chunks", in_place(scheduled(CHUNKS, heads(2, 16, 1)))),
        ("in-place/ragged", in_place(heads(4, 64, 2))),
        ("long-memory", MambaCase { rate: -1e-3, ..scheduled(LONG, base) }),
        ("no-memory", MambaCase { rate: -90.0, ..base }),
        ("beyond-f16", MambaCase { magnitude: 1e3, ..base }),
        ("snapshot", MambaCase { steps: Steps::Snapshot, ..base }),
        ("row-slots/apart", MambaCase { steps: Steps::Drafts, ..heads(4, 32, 2) }),
        ("row-slots/in-place", MambaCase { steps: Steps::Drafts, ..in_place(base) }),
    ] {
        table.both(&format!("mamba/{name}"), Rounding::Half, move |harness| mamba(harness, case));
    }
    for (name, shape, steps, in_place) in [
        ("chunks", [48, 3], Steps::Scheduled(CHUNKS), false),
        ("in-place", [80, 7], Steps::Scheduled(CHUNKS), true),
        ("ragged", [1040, 3], Steps::Scheduled(RAGGED), true),
        ("snapshot", [16, 2], Steps::Snapshot, false),
        ("row-slots/apart", [32, 7], Steps::Drafts, false),
        ("row-slots/in-place", [32, 3], Steps::Drafts, true),
    ] {
        table.both(&format!("short-convolution/{name}"), Rounding::None, move |harness| {
            let (slots, batches) = steps.batches(harness, in_place);
            let convolution = convolution(harness, shape, !in_place)?;
            let state = harness.poisoned(TensorSpec::floats(slots * convolution.history_len()))?;
            let mut builder = harness.builder();
            let input = builder.input(3 * shape[0])?;
            let output = builder.short_convolution(input, &convolution, &state)?;
            builder.output(output)?;
            run(harness, builder, &batches, &[(3 * shape[0], 1.0)], in_place)
        });
    }
}

fn convolution(
    harness: &mut Harness,
    [channels, taps]: [usize; 2],
    biased: bool,
) -> Result<CausalConvolution> {
    let bias = biased.then(|| harness.tensor(channels, 0.5)).transpose()?;
    Ok(CausalConvolution { filters: harness.tensor(channels * taps, 0.5)?, bias, taps })
}

fn mamba(harness: &mut Harness, case: MambaCase) -> Result<()> {
    let ((slots, batches), heads) = (case.steps.batches(harness, case.in_place), case.heads);
    let rates = Vec::from_iter((1..=heads.count).map(|number| case.rate / number as f32));
    let layer = MambaLayer {
        heads,
        convolution: convolution(harness, [heads.channels(), Mamba::TAPS], heads.dim != 80)?,
        decay_rate: harness.device.upload(&rates)?,
        time_step_bias: harness.tensor(heads.count, 1.0)?,
        skip: harness.tensor(heads.count, 4.0)?,
        norm: harness.norm(heads.width())?,
        state: harness.poisoned(TensorSpec::floats(slots * heads.slot_len()))?,
    };
    let inputs = [(heads.width(), 1.0), (heads.channels(), case.magnitude), (heads.count, 1.0)];
    let mut builder = harness.builder();
    let [gate, ubc, time_step] = inputs.map(|(width, _)| builder.input(width));
    let output = builder.mamba([gate?, ubc?, time_step?], &layer)?;
    builder.output(output)?;
    run(harness, builder, &batches, &inputs, case.in_place)
}

/// `inputs` has the width and the standard deviation of each.
fn run(
    harness: &mut Harness,
    builder: Builder,
    batches: &[Batch],
    inputs: &[(usize, f32)],
    in_place: bool,
) -> Result<()> {
    let mut compiled = compile_for(harness, builder, batches)?;
    let step = if in_place { Harness::step_once } else { Harness::step };
    batches.iter().try_for_each(|batch| {
        let floats = |&(width, std_dev)| harness.floats(batch.tokens.len() * width, std_dev);
        let inputs = Vec::from_iter(inputs.iter().map(floats));
        step(harness, &mut compiled, batch, &Vec::from_iter(inputs.iter().map(Vec::as_slice)))
    })
}
