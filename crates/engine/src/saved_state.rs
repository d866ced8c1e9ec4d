//! Undoes a step's effect on recurrent state, so that a profile can run the step more than once.

use quantmill_graph::{Batch, Device, Program, Result, Tensor};

/// A copy on the host of the slots that a step updates in place.
pub struct SavedState<'a> {
    /// A layer's state, a byte offset in it, and what was there.
    parts: Vec<(&'a Tensor, usize, Vec<u8>)>,
}

impl<'a> SavedState<'a> {
    /// Saves the state before `batch`. No step may be in flight.
    pub fn save(device: &dyn Device, program: &'a Program, batch: &Batch) -> Result<Self> {
        let in_place =
            batch.sequences.iter().filter(|it| it.position > 0 && it.slots.read == it.slots.write);
        let mut parts = vec![];
        for state in program.recurrent_states() {
            let slot_bytes = state.spec(1).bytes();
            for sequence in in_place.clone() {
                let (offset, mut bytes) =
                    (sequence.slots.read as usize * slot_bytes, vec![0; slot_bytes]);
                device.read(state.tensor, offset, &mut bytes)?;
                parts.push((state.tensor, offset, bytes));
            }
        }
        Ok(Self { parts })
    }

    pub fn restore(self, device: &dyn Device) -> Result<()> {
        self.parts.iter().try_for_each(|(state, offset, bytes)| device.write(state, *offset, bytes))
    }
}
