//! Gated DeltaNet over slots that start as NaN.

use super::harness::Harness;
use super::{CaseList, Rounding};
use crate::{
    Batch, DeltaHeads, DeltaNet, DeltaNetLayer, Limits, MAX_DECODE_ROWS, Result, RowSlots,
    StateSlots,
};

/// For each step, how many tokens each sequence adds.
type Schedule = &'static [&'static [usize]];

/// Steps that are shorter than the convolution, and steps on both sides of every chunk size.
const CHUNKS: Schedule = &[&[1], &[2], &[1], &[3], &[16], &[17], &[64], &[1], &[65], &[130], &[1]];
const RAGGED: Schedule = &[&[70, 1, 33], &[1, 1, 1], &[1, 64, 0], &[0, 1, 2], &[1, 1, 1]];
const LONG: Schedule = &[&[600], &[1], &[40]];

#[derive(Clone, Copy)]
struct DeltaCase {
    heads: DeltaHeads,
    schedule: Schedule,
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
        schedule: RAGGED,
        rate: -0.3,
        magnitude: 1.0,
        repetition: 0.0,
        in_place: false,
    };
    let heads = |key, value, tiled| DeltaCase { heads: DeltaHeads { key, value, tiled }, ..base };
    for (name, case) in [
        ("chunks", DeltaCase { schedule: CHUNKS, ..base }),
        ("grouped", heads(2, 6, false)),
        ("tiled", heads(2, 6, true)),
        ("ungrouped", heads(3, 3, false)),
        ("in-place/chunks", DeltaCase { in_place: true, schedule: CHUNKS, ..base }),
        ("in-place/ragged", DeltaCase { in_place: true, ..heads(2, 4, true) }),
        ("long-memory", DeltaCase { rate: -1e-3, schedule: LONG, ..base }),
        ("no-memory", DeltaCase { rate: -90.0, ..base }),
        ("repeated-keys", DeltaCase { rate: -1e-2, repetition: 0.9, schedule: LONG, ..base }),
        ("beyond-f16", DeltaCase { magnitude: 3e5, ..base }),
        ("tiny", DeltaCase { magnitude: 1e-4, ..base }),
    ] {
        table.both(&format!("delta-net/{name}"), Rounding::Half, move |harness| run(harness, case));
    }
    table.both("delta-net/snapshot", Rounding::Half, move |harness| snapshot(harness, base));
    for (name, case) in
        [("apart", heads(2, 4, true)), ("in-place", DeltaCase { in_place: true, ..base })]
    {
        let name = format!("delta-net/row-slots/{name}");
        table.both(&name, Rounding::Half, move |harness| row_slots(harness, case));
    }
}

fn run(harness: &mut Harness, case: DeltaCase) -> Result<()> {
    let sequences = case.schedule[0].len();
    // Each sequence has two slots, and unless it works in place, each step moves it to the other.
    let mut slots = Vec::from_iter(0..2 * sequences as u32);
    harness.rng.shuffle(&mut slots);
    let (mut positions, mut batches) = (vec![0; sequences], vec![]);
    for step in case.schedule {
        let mut batch = Batch::default();
        for ((&count, position), own) in step.iter().zip(&mut positions).zip(slots.chunks_mut(2)) {
            if count > 0 {
                let read = own[0];
                own.rotate_left(usize::from(!case.in_place));
                push(&mut batch, count, *position, StateSlots { read, write: own[0] });
                *position += count;
            }
        }
        batches.push(batch);
    }
    run_batches(harness, case, slots.len(), &batches)
}

/// Three sequences go on from one slot, two of them in the same step.
fn snapshot(harness: &mut Harness, case: DeltaCase) -> Result<()> {
    let mut batches = vec![Batch::default(); 3];
    for (step, count, position, read, write) in
        [(0, 32, 0, 0, 2), (1, 1, 32, 2, 0), (1, 20, 32, 2, 3), (2, 5, 32, 2, 1)]
    {
        push(&mut batches[step], count, position, StateSlots { read, write });
    }
    run_batches(harness, case, 4, &batches)
}

/// Sequences bring drafts, and go on from the state after their last accepted row.
fn row_slots(harness: &mut Harness, case: DeltaCase) -> Result<()> {
    // For each step and sequence: its rows, and how many of them are accepted.
    const STEPS: &[[(usize, usize); 3]] = &[
        [(20, 20), (4, 2), (1, 1)],
        [(8, 7), (2, 1), (3, 3)],
        [(4, 1), (12, 12), (5, 3)],
        [(4, 3), (0, 0), (0, 0)],
        [(6, 4), (7, 5), (8, 6)],
        [(1, 1), (3, 3), (1, 1)],
    ];
    // A sequence has a slot to read, and one for each row.
    let each = MAX_DECODE_ROWS + 1;
    let mut slots = Vec::from_iter(0..3 * each as u32);
    harness.rng.shuffle(&mut slots);
    let (mut positions, mut batches) = ([0; 3], vec![]);
    for step in STEPS {
        let mut batch = Batch::default();
        let sequences = step.iter().zip(&mut positions).zip(slots.chunks_mut(each));
        for ((&(count, accepted), position), own) in sequences.filter(|((it, _), _)| it.0 > 0) {
            let written = if case.in_place { 0 } else { MAX_DECODE_ROWS };
            push(&mut batch, count, *position, StateSlots { read: own[0], write: own[written] });
            let mut row_slots = RowSlots::default();
            // Some rows keep no state.
            let is_kept = |rows: &usize| {
                count <= MAX_DECODE_ROWS && (*rows == accepted || !rows.is_multiple_of(3))
            };
            (1..count).filter(is_kept).for_each(|rows| row_slots.0[rows - 1] = own[rows]);
            batch.set_row_slots(row_slots);
            own.swap(0, if accepted == count { written } else { accepted });
            *position += accepted;
        }
        batches.push(batch);
    }
    run_batches(harness, case, slots.len(), &batches)
}

fn push(batch: &mut Batch, count: usize, position: usize, slots: StateSlots) {
    batch.push(vec![0; count], position, [&[][..]]);
    batch.set_slots(slots);
}

fn run_batches(
    harness: &mut Harness,
    case: DeltaCase,
    slots: usize,
    batches: &[Batch],
) -> Result<()> {
    let (layer, heads) = (layer(harness, case, slots)?, case.heads);
    let widths = [heads.channels(), heads.value * DeltaNet::DIM, heads.value, heads.value];
    let mut builder = harness.builder();
    let [qkv, gate, beta, alpha] = widths.map(|width| builder.input(width));
    let output = builder.delta_net([qkv?, gate?, beta?, alpha?], &layer)?;
    builder.output(output)?;
    let most = |count: fn(&Batch) -> usize| batches.iter().map(count).max().unwrap_or(0);
    let limits = Limits {
        tokens: most(|batch| batch.tokens.len()),
        sequences: most(|batch| batch.sequences.len()),
        context: most(|batch| batch.sequences.iter().map(|it| it.end()).max().unwrap_or(0)),
        ..Limits::rows(0)
    };
    let mut compiled = harness.compile(builder, limits)?;

    let common = harness.floats(heads.channels(), case.repetition * case.magnitude);
    let std_devs = [(1.0 - case.repetition) * case.magnitude, 1.0, 2.0, 1.0];
    for batch in batches {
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
