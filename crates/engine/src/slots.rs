//! Gives sequences their slots of recurrent state, and keeps snapshots in the slots that are left.
//!
//! A running sequence holds exactly one slot, so one is always free for a request that may start. A
//! snapshot is a slot in the prefix cache, under the key of the page at which its state stands. It
//! is copied on write at no cost: the next step reads it and writes another slot.
//!
//! A step with drafts is the exception. It leaves the state before each draft in a further slot, and
//! the sequence holds them all until the results say which has its state. No request starts in that
//! time.
//!
//! All else is recorded when a step is planned, not when it ends. That is sound because steps
//! run in order, and a failed step empties the cache.

use quantmill_graph::{RowSlots, StateSlots};

use crate::branches::BranchPoints;
use crate::drafts::DECODE_DRAFTS;
use crate::pool::{Key, PagePool};

/// One sequence's recurrent state.
#[derive(Debug, Default)]
pub struct SequenceSlot {
    /// Has the state after the last row that was scheduled.
    slot: u32,
    /// While drafts are being verified, these have the state before each.
    row_slots: RowSlots,
    /// The positions at which it is to leave snapshots, in order.
    snapshots: Vec<usize>,
}

impl SequenceSlot {
    pub fn current(&self) -> u32 {
        self.slot
    }

    pub fn row_slots(&self) -> RowSlots {
        self.row_slots
    }

    /// The first position after `start` at which a step must end, to leave a snapshot.
    pub fn next_snapshot(&self, start: usize) -> Option<usize> {
        self.snapshots.iter().copied().find(|&point| point > start)
    }
}

#[derive(Debug)]
pub struct Slots {
    /// Slots are counted, keyed and evicted just as pages are.
    pool: PagePool,
    /// How many drafts a step may have, and how many the one being planned has.
    draft_slots: usize,
    drafting: usize,
    /// Whether there are slots beyond those of sequences and drafts. If not, no prefill is split for
    /// a snapshot.
    has_spares: bool,
    /// For each slot, whether its snapshot is the last state of a finished sequence. Like the
    /// partial page there, that is taken over by the one request that goes on from it.
    is_final: Vec<bool>,
    /// The slots that the step being planned reads and leaves. No sequence of it may write them.
    left_behind: Vec<u32>,
}

impl Slots {
    pub fn new(count: usize, sequences: usize, draft_slots: usize) -> Self {
        Self {
            pool: PagePool::new(count),
            draft_slots,
            drafting: 0,
            has_spares: count > sequences + draft_slots,
            is_final: vec![false; count],
            left_behind: vec![],
        }
    }

    pub fn pool(&self) -> &PagePool {
        &self.pool
    }

    /// Frees the slots of the snapshots whose pages have been evicted.
    pub fn evict_orphans(&mut self, has_page: impl Fn(Key) -> bool) {
        self.pool.evict_unless(has_page);
    }

    /// A slot for a sequence that starts at `position`, from the snapshot with this key if any.
    pub fn open(
        &mut self,
        snapshot: Option<Key>,
        position: usize,
        branches: BranchPoints,
    ) -> Option<SequenceSlot> {
        let slot = match snapshot {
            Some(key) => self.pool.share(key)?,
            None => self.pool.take()?,
        };
        let stays = snapshot.is_some() && !self.is_final[slot as usize];
        if !stays {
            self.pool.withdraw(slot);
        }
        let latest = if stays { position } else { 0 };
        let snapshots = if self.has_spares { branches.worth_snapshots(latest) } else { vec![] };
        Some(SequenceSlot { slot, row_slots: RowSlots::default(), snapshots })
    }

    /// Whether the step being planned has a slot for the sequence to write. If not, a later one has.
    pub fn can_advance(&self, sequence: &SequenceSlot) -> bool {
        self.pool.free() > 0 || !self.pool.is_shared(sequence.slot)
    }

    /// The slots of a sequence's next step, which [`Self::can_advance`] must have allowed. If its
    /// slot is a snapshot and no other is free, the snapshot is given up.
    pub fn advance(&mut self, sequence: &mut SequenceSlot) -> StateSlots {
        let read = sequence.slot;
        let is_wanted = self.pool.is_shared(read) || self.pool.is_published(read);
        if is_wanted && let Some(write) = self.pool.take() {
            self.left_behind.push(read);
            sequence.slot = write;
        } else {
            self.pool.withdraw(read);
        }
        StateSlots { read, write: sequence.slot }
    }

    /// How many drafts of one more sequence the step being planned has slots for.
    pub fn room_for_drafts(&self) -> usize {
        (self.draft_slots - self.drafting).min(self.pool.free()).min(DECODE_DRAFTS)
    }

    /// Gives a sequence a slot for each of its drafts, which must be within that room.
    pub fn add_drafts(&mut self, sequence: &mut SequenceSlot, count: usize) {
        self.drafting += count;
        sequence.row_slots.0[..count].fill_with(|| self.pool.take().unwrap_or(RowSlots::NONE));
    }

    /// Keeps the state after this many of a sequence's drafts, if it has any, and frees the others.
    pub fn settle_drafts(&mut self, sequence: &mut SequenceSlot, accepted: usize) {
        for (row, mut slot) in std::mem::take(&mut sequence.row_slots).iter() {
            if row == accepted {
                std::mem::swap(&mut slot, &mut sequence.slot);
            }
            self.pool.release(slot);
        }
    }

    /// Makes a snapshot of the state that the sequence has after the step being planned.
    pub fn publish(&mut self, sequence: &SequenceSlot, key: Key) {
        self.pool.publish(sequence.slot, key);
        self.is_final[sequence.slot as usize] = false;
    }

    /// Records that the step being planned has all its sequences.
    pub fn end_step(&mut self) {
        self.drafting = 0;
        self.left_behind.drain(..).for_each(|slot| self.pool.release(slot));
    }

    /// Releases a sequence's slot. If `key` says where its state stands, it stays as a snapshot.
    pub fn close(&mut self, sequence: SequenceSlot, key: Option<Key>) {
        if let Some(key) = key.filter(|&key| !self.pool.has(key)) {
            self.pool.publish(sequence.slot, key);
            self.is_final[sequence.slot as usize] = true;
        }
        self.pool.release(sequence.slot);
    }
}
