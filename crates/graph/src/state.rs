//! What a program remembers of each sequence between steps.

use crate::Program;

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

impl Program {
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
