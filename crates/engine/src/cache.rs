//! All that the device remembers of sequences: their pages and, in a recurrent model, their slots.
//! This keeps the two in step, so that a sequence starts only where it has both.

use quantmill_graph::{Limits, PAGE_TOKENS, StateGroup, StateSlots};

use crate::branches::BranchPoints;
use crate::pages::{Origins, Pages, Prefix};
use crate::slots::Slots;
use crate::task::Task;

/// How many pages and slots there are.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Capacity {
    /// Each group of state, with its page count.
    pub pages: Vec<(StateGroup, usize)>,
    /// Slots of recurrent state: 0 if the model has none, and otherwise one for each sequence at
    /// least.
    pub slots: usize,
    /// How many of those are for the drafts of a step, which need one each.
    pub draft_slots: usize,
}

impl Capacity {
    /// For batches within `limits`. [`crate::EngineConfig`] describes `cache_tokens` and
    /// `branch_points`.
    pub fn new(
        limits: Limits,
        groups: &[StateGroup],
        is_recurrent: bool,
        cache_tokens: Option<usize>,
        branch_points: usize,
    ) -> Self {
        let context = limits.context.div_ceil(PAGE_TOKENS);
        let wanted = cache_tokens.unwrap_or(usize::MAX).div_ceil(PAGE_TOKENS);
        let full = wanted.clamp(context, limits.sequences.saturating_mul(context));
        let holders = limits.sequences.saturating_add(branch_points);
        let sliding = |window: usize| {
            let windows = holders.saturating_mul(window_pages(window));
            windows.saturating_add(limits.tokens.div_ceil(PAGE_TOKENS)).min(full)
        };
        Self {
            pages: groups.iter().map(|&it| (it, it.window.map_or(full, sliding))).collect(),
            slots: if is_recurrent { holders } else { 0 },
            draft_slots: 0,
        }
    }

    /// The same, with room for this many drafts in a step.
    pub fn with_drafts(self, drafts: usize) -> Self {
        let draft_slots = if self.slots > 0 { drafts } else { 0 };
        Self { slots: self.slots.saturating_add(draft_slots), draft_slots, ..self }
    }
}

/// The pages that a sequence needs for a sliding window, either end of which may be a partial page.
pub fn window_pages(window: usize) -> usize {
    window.div_ceil(PAGE_TOKENS) + 2
}

#[derive(Debug)]
pub struct Cache {
    pub pages: Pages,
    pub slots: Option<Slots>,
}

impl Cache {
    /// An empty cache for up to this many sequences at once.
    pub fn new(capacity: &Capacity, sequences: usize) -> Self {
        let slots = (capacity.slots > 0)
            .then(|| Slots::new(capacity.slots, sequences, capacity.draft_slots));
        Self { pages: Pages::new(&capacity.pages), slots }
    }

    /// The longest cached prefix that a task can go on from.
    pub fn find(&self, task: &Task) -> Prefix {
        let has_snapshot = |key| self.slots.as_ref().is_none_or(|slots| slots.pool().has(key));
        let tokens = &task.tokens[..task.next_output];
        let decode_from = if task.caches_by_phase { task.decode_from } else { usize::MAX };
        let origins = Origins { decode_from, pictures: task.pictures.clone() };
        self.pages.find(task.scope, task.adaptation, tokens, origins, has_snapshot)
    }

    /// Starts a task from that prefix, unless there are too few pages.
    pub fn start(&mut self, task: &mut Task) -> bool {
        let prefix = self.find(task);
        let branches = BranchPoints::new(prefix.matched, task.prompt_tokens());
        let mut tables = self.pages.open(&prefix, branches);
        let mut has_room = self.pages.reserve(&mut tables, task.rows());
        if has_room && let Some(slots) = &mut self.slots {
            // Evict the snapshots whose pages are gone. This prefix's own stays, although `open` has
            // just taken its partial page out of the cache.
            slots.evict_orphans(|key| self.pages.has(key) || Some(key) == prefix.key());
            match slots.open(prefix.key(), tables.cached, branches) {
                Some(slot) => task.slot = slot,
                None => has_room = false,
            }
        }
        match has_room {
            true => task.start(tables),
            false => self.pages.close(tables, &task.tokens),
        }
        has_room
    }

    /// Gives a task the state for a step that is to end before position `end`. Returns where the
    /// step does end, and its slots, or nothing if the task must sit the step out. The task's drafts
    /// follow `end`, and are cut to those that there is state for.
    pub fn schedule(&mut self, task: &mut Task, end: usize) -> Option<(usize, StateSlots)> {
        if self.slots.as_ref().is_some_and(|slots| !slots.can_advance(&task.slot)) {
            return None;
        }
        let snapshot = task.slot.next_snapshot(task.scheduled);
        let end = self.pages.reach(&task.pages, end.min(snapshot.unwrap_or(end)));
        let end = task.pictures.step_end(task.scheduled, end);
        self.pages.reserve_step(&mut task.pages, end);
        if end == task.scheduled {
            return None;
        }
        let mut step_slots = StateSlots::default();
        if let Some(slots) = &mut self.slots {
            step_slots = slots.advance(&mut task.slot);
            if snapshot == Some(end) {
                slots.publish(&task.slot, self.pages.key_of(&task.pages, &task.tokens[..end]));
            }
            task.drafts.truncate(slots.room_for_drafts());
        }
        if !task.drafts.is_empty() {
            let reach = self.pages.reserve_step(&mut task.pages, end + task.drafts.len());
            task.drafts.truncate(reach - end);
            self.slots.iter_mut().for_each(|it| it.add_drafts(&mut task.slot, task.drafts.len()));
        }
        Some((end, step_slots))
    }

    /// Keeps the state of a task's accepted drafts, which have joined its tokens, and frees the rest.
    pub fn settle_drafts(&mut self, task: &mut Task, accepted: usize) {
        self.slots.iter_mut().for_each(|slots| slots.settle_drafts(&mut task.slot, accepted));
        task.scheduled += accepted;
        self.pages.advance(&mut task.pages, &task.tokens[..task.scheduled]);
        self.pages.truncate(&mut task.pages, task.scheduled);
    }

    /// Records that the step being planned has all its sequences.
    pub fn end_step(&mut self) {
        self.slots.iter_mut().for_each(Slots::end_step);
    }

    /// Takes a task's pages and its slot. What they hold can be found until their room is needed.
    pub fn close(&mut self, task: &mut Task) {
        if let Some(slots) = &mut self.slots {
            // Nobody will learn whether any drafts in flight are right.
            slots.settle_drafts(&mut task.slot, 0);
            // A step in flight still advances the slot, so the snapshot is of the state after that
            // step. It gets no key if the step has a token that the host never saw.
            let tokens = task.tokens.get(..task.scheduled).filter(|tokens| !tokens.is_empty());
            let key = tokens.map(|tokens| {
                self.pages.advance(&mut task.pages, tokens);
                self.pages.key_of(&task.pages, tokens)
            });
            slots.close(std::mem::take(&mut task.slot), key);
        }
        self.pages.close(task.take_pages(), &task.tokens);
    }
}
