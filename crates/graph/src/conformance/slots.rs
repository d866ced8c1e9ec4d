//! The batches that take a recurrent op through its slots.

use super::harness::{CompiledProgram, Harness};
use crate::{Batch, Builder, Limits, MAX_DECODE_ROWS, Result, RowSlots, StateSlots};

/// For each step, how many tokens each sequence adds.
pub type Schedule = &'static [&'static [usize]];

/// Steps that are shorter than the convolution, and steps on both sides of every chunk size.
pub const CHUNKS: Schedule =
    &[&[1], &[2], &[1], &[3], &[16], &[17], &[64], &[1], &[65], &[130], &[1]];
pub const RAGGED: Schedule = &[&[70, 1, 33], &[1, 1, 1], &[1, 64, 0], &[0, 1, 2], &[1, 1, 1]];
pub const LONG: Schedule = &[&[600], &[1], &[40]];

/// The steps of a case.
#[derive(Clone, Copy)]
pub enum Steps {
    Scheduled(Schedule),
    Snapshot,
    Drafts,
}

impl Steps {
    /// The count of slots, and the batches. With `in_place`, a step writes the slot that it reads.
    pub fn batches(self, harness: &mut Harness, in_place: bool) -> (usize, Vec<Batch>) {
        match self {
            Self::Scheduled(schedule) => scheduled(harness, schedule, in_place),
            Self::Snapshot => snapshot(),
            Self::Drafts => row_slots(harness, in_place),
        }
    }
}

/// Compiles a program with limits that just hold these batches.
pub fn compile_for(
    harness: &Harness,
    builder: Builder,
    batches: &[Batch],
) -> Result<CompiledProgram> {
    let most = |count: fn(&Batch) -> usize| batches.iter().map(count).max().unwrap_or(0);
    let limits = Limits {
        tokens: most(|batch| batch.tokens.len()),
        sequences: most(|batch| batch.sequences.len()),
        context: most(|batch| batch.sequences.iter().map(|it| it.end()).max().unwrap_or(0)),
        ..Limits::rows(0)
    };
    harness.compile(builder, limits)
}

fn scheduled(harness: &mut Harness, schedule: Schedule, in_place: bool) -> (usize, Vec<Batch>) {
    let sequences = schedule[0].len();
    // Each sequence has two slots, and unless it works in place, each step moves it to the other.
    let mut slots = Vec::from_iter(0..2 * sequences as u32);
    harness.rng.shuffle(&mut slots);
    let (mut positions, mut batches) = (vec![0; sequences], vec![]);
    for step in schedule {
        let mut batch = Batch::default();
        for ((&count, position), own) in step.iter().zip(&mut positions).zip(slots.chunks_mut(2)) {
            if count > 0 {
                let read = own[0];
                own.rotate_left(usize::from(!in_place));
                push(&mut batch, count, *position, StateSlots { read, write: own[0] });
                *position += count;
            }
        }
        batches.push(batch);
    }
    (slots.len(), batches)
}

/// Three sequences go on from one slot, two of them in the same step.
fn snapshot() -> (usize, Vec<Batch>) {
    let mut batches = vec![Batch::default(); 3];
    for (step, count, position, read, write) in
        [(0, 32, 0, 0, 2), (1, 1, 32, 2, 0), (1, 20, 32, 2, 3), (2, 5, 32, 2, 1)]
    {
        push(&mut batches[step], count, position, StateSlots { read, write });
    }
    (4, batches)
}

/// Sequences bring drafts, and go on from the state after their last accepted row.
fn row_slots(harness: &mut Harness, in_place: bool) -> (usize, Vec<Batch>) {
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
            let written = if in_place { 0 } else { MAX_DECODE_ROWS };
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
    (slots.len(), batches)
}

fn push(batch: &mut Batch, count: usize, position: usize, slots: StateSlots) {
    batch.push(vec![0; count], position, [&[][..]]);
    batch.set_slots(slots);
}
