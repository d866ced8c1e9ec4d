//! The pages of one group of state: who holds them, and which can be found again.
//!
//! A page is held, or cached (free, but findable by its key until its room is needed), or blank.

use std::collections::{BTreeMap, HashMap};

use crate::CacheScope;

/// What a page is found by.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Key {
    /// Compared in full, so that not even a collision of `hash` finds a page of another scope.
    pub scope: CacheScope,
    /// Of the page's tokens, of all tokens before them, and of the adaptation that computed them.
    pub hash: u64,
}

#[derive(Clone, Debug, Default)]
struct Page {
    holders: usize,
    key: Option<Key>,
    released_at: u64,
}

#[derive(Debug)]
pub struct PagePool {
    pages: Vec<Page>,
    blank: Vec<u32>,
    /// By the time of their release.
    cached: BTreeMap<u64, u32>,
    by_key: HashMap<Key, u32>,
    clock: u64,
}

impl PagePool {
    pub fn new(count: usize) -> Self {
        Self {
            pages: vec![Page::default(); count],
            // The lowest pages go first, so that a host commits only the memory that is in use.
            blank: (0..count as u32).rev().collect(),
            cached: BTreeMap::new(),
            by_key: HashMap::new(),
            clock: 0,
        }
    }

    pub fn count(&self) -> usize {
        self.pages.len()
    }

    pub fn free(&self) -> usize {
        self.blank.len() + self.cached.len()
    }

    pub fn held(&self) -> usize {
        self.pages.len() - self.free()
    }

    /// A page to write on: a blank one, or else the one that was released longest ago.
    pub fn take(&mut self) -> Option<u32> {
        let page = self.blank.pop().or_else(|| Some(self.cached.pop_first()?.1))?;
        self.pages[page as usize].holders = 1;
        self.withdraw(page);
        Some(page)
    }

    pub fn has(&self, key: Key) -> bool {
        self.by_key.contains_key(&key)
    }

    /// Holds the page that has this key.
    pub fn share(&mut self, key: Key) -> Option<u32> {
        let page = *self.by_key.get(&key)?;
        let state = &mut self.pages[page as usize];
        if state.holders == 0 {
            self.cached.remove(&state.released_at);
        }
        state.holders += 1;
        Some(page)
    }

    pub fn release(&mut self, page: u32) {
        let state = &mut self.pages[page as usize];
        state.holders -= 1;
        match (state.holders, state.key) {
            (0, Some(_)) => {
                self.clock += 1;
                state.released_at = self.clock;
                self.cached.insert(self.clock, page);
            }
            (0, None) => self.blank.push(page),
            _ => {}
        }
    }

    /// Makes a held page findable, in place of any other copy of its contents.
    pub fn publish(&mut self, page: u32, key: Key) {
        if let Some(copy) = self.share(key) {
            self.withdraw(copy);
            self.release(copy);
        }
        self.pages[page as usize].key = Some(key);
        self.by_key.insert(key, page);
    }

    /// Makes a held page unfindable, as it must be before it is written on.
    pub fn withdraw(&mut self, page: u32) {
        if let Some(key) = self.pages[page as usize].key.take() {
            self.by_key.remove(&key);
        }
    }
}
