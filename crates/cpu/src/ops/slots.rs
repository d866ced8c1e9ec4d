//! Takes a recurrent op's state from the slot that a sequence reads to those that it writes.

use std::ops::Range;
use std::sync::Arc;

use quantmill_graph::{Result, Sequence, Tensor};

use crate::isa::Isa;
use crate::memory::Disjoint;
use crate::step::Step;

/// The slots of one layer.
pub struct Slots<'a> {
    floats: Disjoint<'a, f32>,
    slot_len: usize,
}

impl<'a> Slots<'a> {
    /// `state` must be that of the op that is running.
    pub fn of<I: Isa>(step: &Step<'a, I>, state: &'a Tensor, slot_len: usize) -> Result<Self> {
        let memory = Arc::as_ptr(&step.shared.memory(state)?);
        // SAFETY: the tensor keeps its memory alive, and compiling checked that the op uses it for
        // nothing else.
        Ok(Self { floats: Disjoint::new(unsafe { (*memory).as_mut_slice_unchecked() }), slot_len })
    }

    /// Has `walk` advance one part of a sequence's state over its rows. It gets them in runs, each
    /// of which ends where the state is wanted.
    ///
    /// # Safety
    /// No other thread may advance an overlapping part of this sequence.
    #[inline(always)]
    pub unsafe fn advance(
        &self,
        sequence: &Sequence,
        part: Range<usize>,
        mut walk: impl FnMut(Range<usize>, &mut [f32]),
    ) {
        let in_slot = |slot: u32| {
            let start = slot as usize * self.slot_len;
            start + part.start..start + part.end
        };
        // SAFETY: validation checked that no other sequence reads or writes this slot.
        let state = unsafe { self.floats.part(in_slot(sequence.slots.write)) };
        if sequence.position == 0 {
            state.fill(0.0);
        } else if sequence.slots.read != sequence.slots.write {
            // SAFETY: validation checked that no sequence writes this slot.
            state.copy_from_slice(unsafe { self.floats.shared_part(in_slot(sequence.slots.read)) });
        }
        let mut first = sequence.rows.start;
        let ends = sequence
            .row_slots
            .iter()
            .map(|(row, slot)| (sequence.rows.start + row + 1, Some(slot)));
        for (end, slot) in ends.chain([(sequence.rows.end, None)]) {
            walk(first..end, state);
            if let Some(slot) = slot {
                // SAFETY: validation checked that nothing else in the step uses this slot.
                unsafe { self.floats.part(in_slot(slot)) }.copy_from_slice(state);
            }
            first = end;
        }
    }
}
