//! The allocator of one state group's KV cache pages, with reference counts and LRU eviction.
//!
//! A page is in one of three states: held by at least one sequence; cached, which means free but
//! still in the prefix cache until it is evicted; or unused.

use std::collections::{BTreeMap, HashMap};

use crate::CacheScope;

/// A page's key in the prefix cache.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Key {
    /// This is not folded into `hash`, so that a collision cannot find a page of another scope.
    pub scope: CacheScope,
    /// A hash of the page's tokens, of all tokens before them, and of the skill and adapter.
    pub hash: u64,
}

#[derive(Clone, Debug, Default)]
struct Page {
    ref_count: usize,
    key: Option<Key>,
    released_at: u64,
}

#[derive(Debug)]
pub struct PagePool {
    pages: Vec<Page>,
    unused: Vec<u32>,
    /// The cached pages by the time of their release, which is the order of eviction.
    cached: BTreeMap<u64, u32>,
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

    /// Allocates a page: an unused one, or else the least recently used cached one.
    pub fn take(&mut self) -> Option<u32> {
        let page = self.unused.pop().or_else(|| Some(self.cached.pop_first()?.1))?;
        self.pages[page as usize].ref_count = 1;
        self.withdraw(page);
        Some(page)
    }

    pub fn has(&self, key: Key) -> bool {
        self.by_key.contains_key(&key)
    }

    /// Takes a reference to the page that has this key.
    pub fn share(&mut self, key: Key) -> Option<u32> {
        let page = *self.by_key.get(&key)?;
        let state = &mut self.pages[page as usize];
        if state.ref_count == 0 {
            self.cached.remove(&state.released_at);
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
                self.cached.insert(self.clock, page);
            }
            (0, None) => self.unused.push(page),
            _ => {}
        }
    }

    /// Enters a held page into the prefix cache, in place of any other page with the same key.
    pub fn publish(&mut self, page: u32, key: Key) {
        if let Some(copy) = self.share(key) {
            self.withdraw(copy);
            self.release(copy);
        }
        self.pages[page as usize].key = Some(key);
        self.by_key.insert(key, page);
    }

    /// Removes a held page from the prefix cache. This must happen before it is written to.
    pub fn withdraw(&mut self, page: u32) {
        if let Some(key) = self.pages[page as usize].key.take() {
            self.by_key.remove(&key);
        }
    }
}
