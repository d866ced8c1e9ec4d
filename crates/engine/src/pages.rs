//! Hands out the pages of the key-value cache.
//!
//! All full layers share one numbering of pages and all sliding layers another, so a sequence has
//! two tables. The pools are large enough for any batch within the limits, and never run dry.

use quantmill_graph::{Limits, NO_PAGE, PAGE_TOKENS};
use quantmill_models::PageCounts;

/// The page of each run of [`PAGE_TOKENS`] positions of one sequence.
#[derive(Debug, Default)]
pub struct PageTables {
    pub full: Vec<u32>,
    /// Starts with `released` entries of [`NO_PAGE`].
    pub sliding: Vec<u32>,
    released: usize,
}

/// The free pages.
#[derive(Debug)]
pub struct Pools {
    full: Vec<u32>,
    sliding: Vec<u32>,
    pub window: Option<usize>,
}

impl Pools {
    /// The pages that batches within `limits` can need at once.
    pub fn counts(limits: Limits, window: Option<usize>) -> PageCounts {
        let full = limits.sequences.saturating_mul(limits.context.div_ceil(PAGE_TOKENS));
        // A sequence holds its window and its share of a step, and either end may be a part page.
        let sliding = |window: usize| {
            let held = limits.sequences.saturating_mul(window.div_ceil(PAGE_TOKENS) + 2);
            held.saturating_add(limits.tokens.div_ceil(PAGE_TOKENS)).min(full)
        };
        PageCounts { full, sliding: window.map_or(0, sliding) }
    }

    pub fn new(limits: Limits, window: Option<usize>) -> Self {
        // The lowest pages go first, so that a host commits only the memory that is in use.
        let stack = |count: usize| (0..count as u32).rev().collect();
        let PageCounts { full, sliding } = Self::counts(limits, window);
        Self { full: stack(full), sliding: stack(sliding), window }
    }

    /// Gives every position before `end` a page.
    pub fn grow(&mut self, tables: &mut PageTables, end: usize) {
        while tables.full.len() < end.div_ceil(PAGE_TOKENS) {
            tables.full.push(self.full.pop().unwrap_or(NO_PAGE));
            if self.window.is_some() {
                tables.sliding.push(self.sliding.pop().unwrap_or(NO_PAGE));
            }
        }
    }

    /// Releases the sliding pages that no row from `position` on can see.
    pub fn slide(&mut self, tables: &mut PageTables, position: usize) {
        while tables.released < self.first_visible_page(position) {
            self.sliding.push(std::mem::replace(&mut tables.sliding[tables.released], NO_PAGE));
            tables.released += 1;
        }
    }

    /// Whether a sequence still has all that a row at `position` sees.
    pub fn can_resume(&self, tables: &PageTables, position: usize) -> bool {
        tables.released <= self.first_visible_page(position)
    }

    /// Releases the pages past `position`, which is 0 or one that the sequence can resume at.
    pub fn truncate(&mut self, tables: &mut PageTables, position: usize) {
        let kept = position.div_ceil(PAGE_TOKENS);
        let pairs = [(&mut self.full, &mut tables.full), (&mut self.sliding, &mut tables.sliding)];
        for (pool, table) in pairs {
            pool.extend(table.drain(kept.min(table.len())..).rev().filter(|&page| page != NO_PAGE));
        }
        tables.released = tables.released.min(kept);
    }

    fn first_visible_page(&self, position: usize) -> usize {
        self.window.map_or(0, |window| (position + 1).saturating_sub(window) / PAGE_TOKENS)
    }
}
