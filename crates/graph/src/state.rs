//! What a program remembers of each sequence between steps.
//!
//! Attention keeps pages, which grow with the sequence. Recurrent layers keep one slot of a fixed
//! size.

use crate::{Attention, DeltaNet, MAX_DECODE_ROWS, Op, Program, Tensor, TensorSpec};

/// Layers whose KV caches share one numbering of pages. A sequence has one page table for each
/// group of its program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StateGroup {
    /// How many positions its layers see. Pages that a window has left behind can be released.
    pub window: Option<usize>,
}

impl StateGroup {
    /// The group of full-attention layers. Every program has it, as its first, even if it has no
    /// such layer: the prefix cache is organised by its pages.
    pub const FULL: Self = Self { window: None };

    /// The first position that a row at `position` sees.
    pub fn first_visible(self, position: usize) -> usize {
        self.window.map_or(0, |window| (position + 1).saturating_sub(window))
    }
}

/// Where a sequence's recurrent state is before a step, and where the step leaves it. All recurrent
/// layers of a program share one numbering of slots.
///
/// The two are the same in an ordinary step. Otherwise the step leaves the slot that it reads as it
/// was, which makes that slot a snapshot that several sequences can go on from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StateSlots {
    /// Ignored at position 0, where the state is zero.
    pub read: u32,
    /// No other sequence of the step may read or write it.
    pub write: u32,
}

/// For each row of a sequence but its last, a slot that receives the recurrent state after that row,
/// or [`RowSlots::NONE`]. When a draft is rejected, the sequence goes on from the slot of the row
/// before it. Only a sequence of up to [`MAX_DECODE_ROWS`] may have any, and the step may use these
/// slots for nothing else.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RowSlots(pub [u32; MAX_DECODE_ROWS - 1]);

impl RowSlots {
    /// The state after this row is not kept.
    pub const NONE: u32 = u32::MAX;

    /// The slot of a row, counted from the sequence's first.
    pub fn after(&self, row: usize) -> Option<u32> {
        self.0.get(row).copied().filter(|&slot| slot != Self::NONE)
    }

    /// Each row that has a slot, with that slot.
    pub fn iter(&self) -> impl Iterator<Item = (usize, u32)> + Clone {
        self.0.into_iter().enumerate().filter(|&(_, slot)| slot != Self::NONE)
    }
}

impl Default for RowSlots {
    fn default() -> Self {
        Self([Self::NONE; MAX_DECODE_ROWS - 1])
    }
}

/// The slots of one recurrent layer.
#[derive(Clone, Copy, Debug)]
pub struct RecurrentState<'a> {
    /// All slots.
    pub tensor: &'a Tensor,
    /// The floats in one.
    pub slot_len: usize,
    /// The floating-point operations with which one row updates and reads a slot.
    pub row_flops: usize,
}

impl RecurrentState<'_> {
    /// The tensor that holds this many slots.
    pub fn spec(self, slots: usize) -> TensorSpec {
        TensorSpec::floats(slots.saturating_mul(self.slot_len))
    }

    /// The slots that it has.
    pub fn slots(self) -> usize {
        self.tensor.spec().len / self.slot_len
    }

    /// Whether it is one or more whole slots of floats.
    pub(crate) fn is_whole(self) -> bool {
        self.tensor.spec() == self.spec(self.slots().max(1))
    }
}

impl Op {
    /// Its recurrent state, if it has one.
    pub fn recurrent_state(&self) -> Option<RecurrentState<'_>> {
        let (tensor, slot_len, row_flops) = match self {
            // An element of `S` takes the decay and three FMAs.
            Self::DeltaNet(DeltaNet { layer, .. }) => {
                let flops = 7 * layer.heads.value * DeltaNet::DIM * DeltaNet::DIM;
                (&layer.state, layer.heads.state_spec(1).len, flops)
            }
            Self::Mamba(op) => {
                (&op.layer.state, op.layer.heads.slot_len(), op.layer.heads.row_flops())
            }
            Self::ShortConvolution(op) => {
                (&op.state, op.convolution.history_len(), 2 * op.convolution.filters.spec().len)
            }
            _ => return None,
        };
        Some(RecurrentState { tensor, slot_len, row_flops })
    }
}

impl Program {
    /// Its attention ops, in order.
    pub fn attention_ops(&self) -> impl Iterator<Item = &Attention> {
        self.ops.iter().filter_map(|op| match op {
            Op::Attention(op) => Some(op),
            _ => None,
        })
    }

    /// Whether consecutive layers write the same KV cache, as an encoder's do.
    pub fn overwrites_a_cache(&self) -> bool {
        let caches = || self.kv_cache_owners().map(|op| &op.layer.cache.keys);
        caches().zip(caches().skip(1)).any(|(first, second)| first.is(second))
    }

    /// The attention ops that write a KV cache.
    pub fn kv_cache_owners(&self) -> impl Iterator<Item = &Attention> {
        self.attention_ops().filter(|op| op.keys_values.is_some())
    }

    /// The states of its recurrent ops, in order.
    pub fn recurrent_states(&self) -> impl Iterator<Item = RecurrentState<'_>> {
        self.ops.iter().filter_map(Op::recurrent_state)
    }

    /// The size of one slot, over all recurrent layers. It is 0 if there are none.
    pub fn slot_bytes(&self) -> usize {
        self.recurrent_states().map(|state| state.spec(1).bytes()).sum()
    }

    /// Its groups of state. [`crate::Attention::group`] is an index into them.
    pub fn state_groups(&self) -> &[StateGroup] {
        &self.state_groups
    }

    /// Returns the index of a group, after adding the group if it is new.
    pub(crate) fn declare(&mut self, group: StateGroup) -> usize {
        self.state_groups.iter().position(|&known| known == group).unwrap_or_else(|| {
            self.state_groups.push(group);
            self.state_groups.len() - 1
        })
    }
}
