//! Gated DeltaNet over slots that start as NaN.

use super::harness::Harness;
use super::slots::{CHUNKS, LONG, RAGGED, Steps, compile_for};
use super::{CaseList, Rounding};
use crate::{DeltaHeads, DeltaNet, DeltaNetLayer, Result};

#[derive(Clone, Copy)]
struct DeltaCase {
    heads: DeltaHeads,
    steps: Steps,
    /// The decay rate of head 0. Each further head forgets more slowly.
    rate: f32,
    /// The standard deviation of `qkv`.
    magnitude: f32,
    /// How much of `qkv` is the same in every row. Nearly equal keys make each row undo the last,
    /// which is the hardest case for a chunked kernel.
    repetition: f32,
    /// Whether each step writes the slot that it reads.
    in_place: bool,
}

pub fn cases(table: &mut CaseList) {
    let base = DeltaCase {
        heads: DeltaHeads { key: 1, value: 2, tiled: false },
        steps: Steps::Scheduled(RAGGED),
        rate: -0.3,
        magnitude: 1.0,
        repetition: 0.0,
        in_place: false,
    };
    let heads = |key, value, tiled| DeltaCase { heads: DeltaHeads { key, value, tiled }, ..base };
    for (name, case) in [
        ("chunks", DeltaCase { steps: Steps::Scheduled(CHUNKS), ..base }),
        ("grouped", heads(2, 6, false)),
        ("tiled", heads(2, 6, true)),
        ("ungrouped", heads(3, 3, false)),
        ("in-place/chunks", DeltaCase { in_place: true, steps: Steps::Scheduled(CHUNKS), ..base }),
        ("in-place/ragged", DeltaCase { in_place: true, ..heads(2, 4, true) }),
        ("long-memory", DeltaCase { rate: -1e-3, steps: Steps::Scheduled(LONG), ..base }),
        ("no-memory", DeltaCase { rate: -90.0, ..base }),
        (
            "repeated-keys",
            DeltaCase { rate: -1e-2, repetition: 0.9, steps: Steps::Scheduled(LONG), ..base },
        ),
        ("beyond-f16", DeltaCase { magnitude: 3e5, ..base }),
        ("tiny", DeltaCase { magnitude: 1e-4, ..base }),
        ("snapshot", DeltaCase { steps: Steps::Snapshot, ..base }),
        ("row-slots/apart", DeltaCase { steps: Steps::Drafts, ..heads(2, 4, true) }),
        ("row-slots/in-place", DeltaCase { steps: Steps::Drafts, in_place: true, ..base }),
    ] {
        table.both(&format!("delta-net/{name}"), Rounding::Half, move |harness| run(harness, case));
    }
}

fn run(harness: &mut Harness, case: DeltaCase) -> Result<()> {
    let (slots, batches) = case.steps.batches(harness, case.in_place);
    let (layer, heads) = (layer(harness, case, slots)?, case.heads);
    let widths = [heads.channels(), heads.value * DeltaNet::DIM, heads.value, heads.value];
    let mut builder = harness.builder();
    let [qkv, gate, beta, alpha] = widths.map(|width| builder.input(width));
    let output = builder.delta_net([qkv?, gate?, beta?, alpha?], &layer)?;
    builder.output(output)?;
    let mut compiled = compile_for(harness, builder, &batches)?;

    let common = harness.floats(heads.channels(), case.repetition * case.magnitude);
    let std_devs = [(1.0 - case.repetition) * case.magnitude, 1.0, 2.0, 1.0];
    for batch in &batches {
        let [mut qkv, gate, beta, alpha] =
            std::array::from_fn(|at| harness.floats(batch.tokens.len() * widths[at], std_devs[at]));
        qkv.iter_mut().zip(common.iter().cycle()).for_each(|(element, common)| *element += common);
        let step = if case.in_place { Harness::step_once } else { Harness::step };
        step(harness, &mut compiled, batch, &[&qkv, &gate, &beta, &alpha])?;
    }
    Ok(())
}

fn layer(harness: &mut Harness, case: DeltaCase, slots: usize) -> Result<DeltaNetLayer> {
    let heads = case.heads;
    let rates = Vec::from_iter((1..=heads.value).map(|number| case.rate / number as f32));
    Ok(DeltaNetLayer {
        heads,
        convolution: harness.tensor(heads.channels() * DeltaNet::TAPS, 0.5)?,
        decay_rate: harness.device.upload(&rates)?,
        decay_bias: harness.tensor(heads.value, 1.0)?,
        norm: harness.norm(DeltaNet::DIM)?,
        state: harness.poisoned(heads.state_spec(slots))?,
    })
}
