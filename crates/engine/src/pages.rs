//! Gives sequences their pages of the key-value cache, and finds those that are computed already.
//!
//! All full layers share one numbering of pages and all sliding layers another, so a sequence has
//! two tables. A whole page can be shared by any number of sequences. The part page at the end of a
//! finished sequence can be taken over by one, which writes on.
//!
//! Only the full pool can run dry. The sliding one has room for every window, or else a page for
//! each full page, and sequences that share a full page never hold two sliding ones in its place.

use std::hash::{BuildHasher, RandomState};

use quantmill_graph::{Limits, NO_PAGE, PAGE_TOKENS};
use quantmill_models::PageCounts;

use crate::pool::{Key, Pool};
use crate::{CacheScope, Overlay};

/// The page of each run of [`PAGE_TOKENS`] positions of one sequence.
#[derive(Debug, Default)]
pub struct PageTables {
    pub full: Vec<u32>,
    /// Starts with `released` entries of [`NO_PAGE`].
    pub sliding: Vec<u32>,
    /// How many tokens are in the cache.
    pub cached: usize,
    released: usize,
    /// Of the last whole page that is cached, or of the overlay before there is one.
    key: Key,
}

#[derive(Debug)]
pub struct Pages {
    full: Pool,
    sliding: Pool,
    window: Option<usize>,
    /// Its secret seed keeps a client from making two prompts collide.
    hasher: RandomState,
}

/// The pools for batches within `limits`. The full one has room for about `tokens`, for at least
/// one whole context, and for no more than all of them.
pub fn counts(limits: Limits, window: Option<usize>, tokens: Option<usize>) -> PageCounts {
    let context = limits.context.div_ceil(PAGE_TOKENS);
    let wanted = tokens.unwrap_or(usize::MAX).div_ceil(PAGE_TOKENS);
    let full = wanted.clamp(context, limits.sequences.saturating_mul(context));
    // A sequence holds its window and its share of a step, and either end may be a part page.
    let sliding = |window: usize| {
        let held = limits.sequences.saturating_mul(window.div_ceil(PAGE_TOKENS) + 2);
        held.saturating_add(limits.tokens.div_ceil(PAGE_TOKENS)).min(full)
    };
    PageCounts { full, sliding: window.map_or(0, sliding) }
}

impl Pages {
    pub fn new(counts: PageCounts, window: Option<usize>) -> Self {
        let (full, sliding) = (Pool::new(counts.full), Pool::new(counts.sliding));
        Self { full, sliding, window, hasher: RandomState::new() }
    }

    pub fn held(&self) -> PageCounts {
        PageCounts { full: self.full.held(), sliding: self.sliding.held() }
    }

    /// Tables that hold as much of the start of `tokens` as `scope` has in the cache.
    pub fn open(&mut self, scope: CacheScope, overlay: Overlay, tokens: &[u32]) -> PageTables {
        let root = Key { scope, hash: self.hasher.hash_one(overlay.identity()) };
        let found = self.longest_prefix(root, tokens);
        let cached = found.last().map_or(0, |&(_, end)| end);
        let key = found[..cached / PAGE_TOKENS].last().map_or(root, |&(key, _)| key);
        let released = self.first_visible_page(cached);
        let mut tables = PageTables { cached, released, key, ..PageTables::default() };
        tables.full.extend(found.iter().filter_map(|&(key, _)| self.full.share(key)));
        if self.window.is_some() {
            tables.sliding.resize(released, NO_PAGE);
            let visible = found[released..].iter();
            tables.sliding.extend(visible.filter_map(|&(key, _)| self.sliding.share(key)));
        }
        if !cached.is_multiple_of(PAGE_TOKENS) {
            self.at_page(&tables, cached / PAGE_TOKENS, Pool::withdraw);
        }
        tables
    }

    /// Gives every position before `end` a full page, unless there are too few.
    pub fn reserve(&mut self, tables: &mut PageTables, end: usize) -> bool {
        let missing = end.div_ceil(PAGE_TOKENS).saturating_sub(tables.full.len());
        let enough = missing <= self.full.free();
        if enough {
            tables.full.extend((0..missing).filter_map(|_| self.full.take()));
        }
        enough
    }

    /// Gives the rows of a step, which ends before position `end`, their sliding pages.
    pub fn reserve_sliding(&mut self, tables: &mut PageTables, end: usize) {
        let missing = tables.sliding.len()..end.div_ceil(PAGE_TOKENS);
        tables.sliding.extend(missing.filter_map(|_| self.sliding.take()));
    }

    /// Records that all of `tokens` are now cached. Pages that this fills can be shared, and
    /// sliding pages that no later row can see are released.
    pub fn advance(&mut self, tables: &mut PageTables, tokens: &[u32]) {
        let pages = tokens.chunks_exact(PAGE_TOKENS).enumerate();
        for (index, page) in pages.skip(tables.cached / PAGE_TOKENS) {
            tables.key = self.chain(tables.key, page);
            self.at_page(tables, index, |pool, page| pool.publish(page, tables.key));
        }
        tables.cached = tokens.len();
        while tables.released < self.first_visible_page(tables.cached) {
            self.sliding.release(std::mem::replace(&mut tables.sliding[tables.released], NO_PAGE));
            tables.released += 1;
        }
    }

    /// Releases a sequence's pages. What they hold can be found until their room is needed.
    pub fn close(&mut self, tables: PageTables, tokens: &[u32]) {
        let whole = tables.cached / PAGE_TOKENS;
        if let rest @ [_, ..] = &tokens[whole * PAGE_TOKENS..tables.cached] {
            let key = self.chain(tables.key, rest);
            self.at_page(&tables, whole, |pool, page| pool.publish(page, key));
        }
        // Last first, since a page is of no use once one before it has been evicted.
        for index in (0..tables.full.len()).rev() {
            self.at_page(&tables, index, Pool::release);
        }
    }

    /// The key and end of each page of the longest start of `tokens` that a row can follow on from.
    fn longest_prefix(&self, mut key: Key, tokens: &[u32]) -> Vec<(Key, usize)> {
        let mut found = vec![];
        for (start, page) in (0..).step_by(PAGE_TOKENS).zip(tokens.chunks(PAGE_TOKENS)) {
            let mut starts = (1..=page.len()).rev().map(|len| (self.chain(key, &page[..len]), len));
            let Some((next, len)) = starts.find(|&(key, _)| self.full.has(key)) else { break };
            key = next;
            found.push((key, start + len));
            if len < PAGE_TOKENS {
                break;
            }
        }
        while self.window.is_some()
            && let Some(&(_, end)) = found.last()
            && found[self.first_visible_page(end)..].iter().any(|&(key, _)| !self.sliding.has(key))
        {
            found.pop();
        }
        found
    }

    /// Acts on the full page at one place of a sequence, and on the sliding one if it has one.
    fn at_page(&mut self, tables: &PageTables, index: usize, act: impl Fn(&mut Pool, u32)) {
        act(&mut self.full, tables.full[index]);
        if let Some(&page) = tables.sliding.get(index).filter(|&&page| page != NO_PAGE) {
            act(&mut self.sliding, page);
        }
    }

    fn chain(&self, before: Key, tokens: &[u32]) -> Key {
        Key { hash: self.hasher.hash_one((before.hash, tokens)), ..before }
    }

    fn first_visible_page(&self, position: usize) -> usize {
        self.window.map_or(0, |window| (position + 1).saturating_sub(window) / PAGE_TOKENS)
    }
}
