//! The allocator of one state group's KV cache pages, with reference counts and LRU eviction.
//!
//! A page is in one of three states: held by at least one sequence; cached, which means free but
//! still in the prefix cache until it is evicted; or unused. Pages that a branch point needs are
//! evicted only when no other cached page is left.

use std::collections::{BTreeMap, HashMap};

use crate::CacheScope;

/// A page's key in the prefix cache.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Key {
    /// This is not folded into `hash`, so that a collision cannot find a page of another scope.
    pub scope: CacheScope,
    /// A hash of the page's tokens and pictures, of all before them, and of the skill and adapter.
    pub hash: u64,
}

#[derive(Clone, Debug, Default)]
struct Page {
    ref_count: usize,
    key: Option<Key>,
    is_at_branch: bool,
    released_at: u64,
}

impl Page {
    fn eviction_order(&self) -> (bool, u64) {
        (self.is_at_branch, self.released_at)
    }
}

#[derive(Debug)]
pub struct PagePool {
    pages: Vec<Page>,
    unused: Vec<u32>,
    /// The cached pages, in the order of eviction.
    cached: BTreeMap<(bool, u64), u32>,
    by_key: HashMap<Key, u32>,
    clock: u64,
}

impl PagePool {
    pub fn new(count: usize) -> Self {
        Self {
            pages: vec![Page::default(); count],
            // The lowest pages go first, so that a host commits only the memory that is in use.
            unused: (0..count as u32).rev().collect(),
            cached: BTreeMap::new(),
            by_key: HashMap::new(),
            clock: 0,
        }
    }

    pub fn count(&self) -> usize {
        self.pages.len()
    }

    pub fn free(&self) -> usize {
        self.unused.len() + self.cached.len()
    }

    pub fn held(&self) -> usize {
        self.pages.len() - self.free()
    }

    /// Allocates a page: an unused one, or else the cached one that is first to be evicted.
    pub fn take(&mut self) -> Option<u32> {
        let page = self.unused.pop().or_else(|| Some(self.cached.pop_first()?.1))?;
        self.pages[page as usize].ref_count = 1;
        self.withdraw(page);
        Some(page)
    }

    pub fn has(&self, key: Key) -> bool {
        self.by_key.contains_key(&key)
    }

    pub fn is_published(&self, page: u32) -> bool {
        self.pages[page as usize].key.is_some()
    }

    /// Whether a page has more than one reference.
    pub fn is_shared(&self, page: u32) -> bool {
        self.pages[page as usize].ref_count > 1
    }

    /// Records that a branch point needs a held page, until it leaves the prefix cache.
    pub fn mark_branch(&mut self, page: u32) {
        self.pages[page as usize].is_at_branch = true;
    }

    /// Takes a reference to the page that has this key.
    pub fn share(&mut self, key: Key) -> Option<u32> {
        let page = *self.by_key.get(&key)?;
        let state = &mut self.pages[page as usize];
        if state.ref_count == 0 {
            self.cached.remove(&state.eviction_order());
        }
        state.ref_count += 1;
        Some(page)
    }

    pub fn release(&mut self, page: u32) {
        let state = &mut self.pages[page as usize];
        state.ref_count -= 1;
        match (state.ref_count, state.key) {
            (0, Some(_)) => {
                self.clock += 1;
                state.released_at = self.clock;
                self.cached.insert(state.eviction_order(), page);
            }
            (0, None) => self.unused.push(page),
            _ => {}
        }
    }

    /// Enters a held page into the prefix cache, in place of any other page with the same key.
    pub fn publish(&mut self, page: u32, key: Key) {
        if self.evict(key) {
            self.mark_branch(page);
        }
        self.pages[page as usize].key = Some(key);
        self.by_key.insert(key, page);
    }

    /// Removes a held page from the prefix cache. This must happen before it is written to.
    pub fn withdraw(&mut self, page: u32) {
        let state = &mut self.pages[page as usize];
        state.is_at_branch = false;
        if let Some(key) = state.key.take() {
            self.by_key.remove(&key);
        }
    }

    /// Evicts every cached page whose key is not wanted.
    pub fn evict_unless(&mut self, is_wanted: impl Fn(Key) -> bool) {
        let keys = self.cached.values().filter_map(|&page| self.pages[page as usize].key);
        for key in Vec::from_iter(keys.filter(|&key| !is_wanted(key))) {
            self.evict(key);
        }
    }

    /// Removes a key from the prefix cache, and returns whether a branch point needed its page.
    fn evict(&mut self, key: Key) -> bool {
        let Some(page) = self.share(key) else { return false };
        let was_at_branch = self.pages[page as usize].is_at_branch;
        self.withdraw(page);
        self.release(page);
        was_at_branch
    }
}
