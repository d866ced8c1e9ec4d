//! Gives sequences their pages of the KV cache, and finds the prefixes that are cached already.
//!
//! Each [`StateGroup`] has a pool of pages, so a sequence has a page table for each. A whole page can
//! be shared by any number of sequences. The partial page at the end of a finished sequence can be
//! taken over by one, which writes on.
//!
//! Only the first pool, that of full attention, can run dry. A sliding group's has room for every
//! sequence's window and one step, or else a page for each page of the first; and sequences that
//! share a page of the first never hold two sliding ones in its place. Its other pages cache
//! what windows have left behind, the windows of [`BranchPoints`] before all else.

use std::hash::{BuildHasher, RandomState};

use quantmill_graph::{NO_PAGE, PAGE_TOKENS, StateGroup};

use crate::branches::BranchPoints;
use crate::pool::{Key, PagePool};
use crate::vision::PromptPictures;
use crate::{Adaptation, CacheScope};

/// Where a sequence's rows come from, which decides what its pages hold as much as its tokens do.
#[derive(Clone, Debug, Default)]
pub struct Origins {
    /// The position from which tokens count as generated, and not as part of a prompt.
    pub decode_from: usize,
    pub pictures: PromptPictures,
}

/// One sequence's pages. The default holds none.
#[derive(Debug, Default)]
pub struct PageTables {
    /// One for each group.
    tables: Vec<Table>,
    /// How many tokens are in the KV cache.
    pub cached: usize,
    /// Of the last whole page that is cached, or of the adaptation before there is one.
    key: Key,
    branches: BranchPoints,
    origins: Origins,
}

/// The start of a prompt that the prefix cache has.
#[derive(Debug)]
pub struct Prefix {
    /// The key of the adaptation, which the first page's is chained to.
    root: Key,
    /// The key and end of each page, as far as every layer can go on from there.
    pages: Vec<(Key, usize)>,
    /// The tokens that full attention has, which may be more.
    pub matched: usize,
    origins: Origins,
}

impl Prefix {
    /// How many tokens need not be computed.
    pub fn tokens(&self) -> usize {
        self.pages.last().map_or(0, |&(_, end)| end)
    }

    /// The key of its last page, unless it is empty.
    pub fn key(&self) -> Option<Key> {
        self.pages.last().map(|&(key, _)| key)
    }
}

/// The page of each run of [`PAGE_TOKENS`] positions.
#[derive(Debug, Default)]
struct Table {
    /// Starts with `released` entries of [`NO_PAGE`], which a window has left behind.
    pages: Vec<u32>,
    released: usize,
}

impl PageTables {
    /// Each group's table.
    pub fn iter(&self) -> impl Iterator<Item = &[u32]> {
        self.tables.iter().map(|table| &table.pages[..])
    }
}

#[derive(Debug)]
pub struct Pages {
    groups: Vec<(StateGroup, PagePool)>,
    /// Its secret seed keeps a client from making two prompts collide.
    hasher: RandomState,
}

impl Pages {
    /// Empty pools for these groups, with these page counts.
    pub fn new(groups: &[(StateGroup, usize)]) -> Self {
        let groups = groups.iter().map(|&(group, count)| (group, PagePool::new(count)));
        Self { groups: groups.collect(), hasher: RandomState::new() }
    }

    /// Each group's pool.
    pub fn pools(&self) -> impl Iterator<Item = &PagePool> {
        self.groups.iter().map(|(_, pool)| pool)
    }

    /// How many positions the free pages of full attention hold.
    pub fn free_tokens(&self) -> usize {
        self.groups[0].1.free() * PAGE_TOKENS
    }

    /// Whether full attention has the page with this key.
    pub fn has(&self, key: Key) -> bool {
        self.groups[0].1.has(key)
    }

    /// The longest start of `tokens` that `scope` has in the prefix cache, and that a row can follow
    /// on from. `can_resume` must also allow the key of its last page. The tokens from `decode_from` on match
    /// only generated ones, and the others only a prompt's.
    pub fn find(
        &self,
        scope: CacheScope,
        adaptation: Adaptation,
        tokens: &[u32],
        origins: Origins,
        can_resume: impl Fn(Key) -> bool,
    ) -> Prefix {
        let root = Key { scope, hash: self.hasher.hash_one(adaptation.identity()) };
        let mut pages = self.matching_pages(root, tokens, &origins);
        let matched = pages.last().map_or(0, |&(_, end)| end);
        while let Some(&(key, end)) = pages.last()
            && !(can_resume(key) && self.has_windows(&pages, end))
        {
            pages.pop();
        }
        Prefix { root, pages, matched, origins }
    }

    /// Tables that hold a prefix which has just been found.
    pub fn open(&mut self, prefix: &Prefix, branches: BranchPoints) -> PageTables {
        let (root, found, cached) = (prefix.root, &prefix.pages, prefix.tokens());
        let key = found[..cached / PAGE_TOKENS].last().map_or(root, |&(key, _)| key);
        let table = |(group, pool): &mut (StateGroup, PagePool)| {
            let released = first_visible_page(*group, cached);
            let visible = found[released..].iter().filter_map(|&(key, _)| pool.share(key));
            Table {
                pages: std::iter::repeat_n(NO_PAGE, released).chain(visible).collect(),
                released,
            }
        };
        let tables = PageTables {
            tables: self.groups.iter_mut().map(table).collect(),
            cached,
            key,
            branches,
            origins: prefix.origins.clone(),
        };
        if !cached.is_multiple_of(PAGE_TOKENS) {
            self.at_page(&tables, cached / PAGE_TOKENS, PagePool::withdraw);
        }
        tables
    }

    /// Gives every position before `end` a page of full attention, unless there are too few.
    pub fn reserve(&mut self, tables: &mut PageTables, end: usize) -> bool {
        let (pages, pool) = (&mut tables.tables[0].pages, &mut self.groups[0].1);
        let missing = end.div_ceil(PAGE_TOKENS).saturating_sub(pages.len());
        let enough = missing <= pool.free();
        if enough {
            pages.extend((0..missing).filter_map(|_| pool.take()));
        }
        enough
    }

    /// The furthest position up to `end` before which a step can end: while another step is in
    /// flight, sliding pages can run short.
    pub fn reach(&self, tables: &PageTables, end: usize) -> usize {
        let reach =
            |(table, pool): (&Table, &PagePool)| (table.pages.len() + pool.free()) * PAGE_TOKENS;
        tables.tables.iter().zip(self.pools()).map(reach).fold(end, usize::min)
    }

    /// Gives the rows of a step their pages in every group, and returns its [`Self::reach`].
    pub fn reserve_step(&mut self, tables: &mut PageTables, end: usize) -> usize {
        let end = self.reach(tables, end);
        for (Table { pages, .. }, (_, pool)) in tables.tables.iter_mut().zip(&mut self.groups) {
            pages.extend((pages.len()..end.div_ceil(PAGE_TOKENS)).filter_map(|_| pool.take()));
        }
        end
    }

    /// Releases the pages that no position before `end` has, such as those of rejected drafts.
    pub fn truncate(&mut self, tables: &mut PageTables, end: usize) {
        for (table, (_, pool)) in tables.tables.iter_mut().zip(&mut self.groups) {
            table.pages.drain(end.div_ceil(PAGE_TOKENS)..).for_each(|page| pool.release(page));
        }
    }

    /// Records that all of `tokens` are now cached. Pages that this fills can be shared, and
    /// sliding pages that no later row can see are released.
    pub fn advance(&mut self, tables: &mut PageTables, tokens: &[u32]) {
        let pages = tokens.chunks_exact(PAGE_TOKENS).enumerate();
        for (index, page) in pages.skip(tables.cached / PAGE_TOKENS) {
            tables.key = self.chain(tables.key, index * PAGE_TOKENS, page, &tables.origins);
            self.at_page(tables, index, |pool, page| pool.publish(page, tables.key));
        }
        tables.cached = tokens.len();
        for (table, (group, pool)) in tables.tables.iter_mut().zip(&mut self.groups) {
            while table.released < first_visible_page(*group, tokens.len()) {
                let page = std::mem::replace(&mut table.pages[table.released], NO_PAGE);
                // A branch point keeps its window and the next page, where two prompts may still agree.
                let window = |point| first_visible_page(*group, point)..=point / PAGE_TOKENS;
                if tables.branches.iter().any(|point| window(point).contains(&table.released)) {
                    pool.mark_branch(page);
                }
                pool.release(page);
                table.released += 1;
            }
        }
    }

    /// The key of the page in which `tokens` end. They start with all that `tables` have cached.
    pub fn key_of(&self, tables: &PageTables, tokens: &[u32]) -> Key {
        let pages = (0..).step_by(PAGE_TOKENS).zip(tokens.chunks(PAGE_TOKENS));
        let chain = |key, (start, page)| self.chain(key, start, page, &tables.origins);
        pages.skip(tables.cached / PAGE_TOKENS).fold(tables.key, chain)
    }

    /// Releases a sequence's pages. What they hold can be found until their room is needed.
    ///
    /// A step in flight may still write positions from `tables.cached` on. That is harmless: they
    /// are not published, and whoever gets the pages writes them in a later step.
    pub fn close(&mut self, tables: PageTables, tokens: &[u32]) {
        if !tables.cached.is_multiple_of(PAGE_TOKENS) {
            let key = self.key_of(&tables, &tokens[..tables.cached]);
            self.at_page(&tables, tables.cached / PAGE_TOKENS, |pool, page| {
                pool.publish(page, key)
            });
        }
        // The end of a sequence is a branch point too, since a chat goes on from its reply.
        for (table, (_, pool)) in tables.tables.iter().zip(&mut self.groups).skip(1) {
            let written = &table.pages[table.released..tables.cached.div_ceil(PAGE_TOKENS)];
            written.iter().for_each(|&page| pool.mark_branch(page));
        }
        // Last first, since a page is of no use once one before it has been evicted.
        for index in (0..tables.iter().map(<[u32]>::len).max().unwrap_or(0)).rev() {
            self.at_page(&tables, index, PagePool::release);
        }
    }

    /// The key and end of each page of the longest start of `tokens` that full attention has.
    fn matching_pages(&self, mut key: Key, tokens: &[u32], origins: &Origins) -> Vec<(Key, usize)> {
        let mut found = vec![];
        for (start, page) in (0..).step_by(PAGE_TOKENS).zip(tokens.chunks(PAGE_TOKENS)) {
            let key_of = |len| self.chain(key, start, &page[..len], origins);
            let mut starts = (1..=page.len()).rev().map(|len| (key_of(len), len));
            let Some((next, len)) = starts.find(|&(key, _)| self.has(key)) else { break };
            key = next;
            found.push((key, start + len));
            if len < PAGE_TOKENS {
                break;
            }
        }
        found
    }

    /// Whether the sliding groups still have each of these pages that a row at `position` sees.
    fn has_windows(&self, pages: &[(Key, usize)], position: usize) -> bool {
        self.groups[1..].iter().all(|(group, pool)| {
            pages[first_visible_page(*group, position)..].iter().all(|&(key, _)| pool.has(key))
        })
    }

    /// Acts on the page at one place of a sequence, in every group that has one there.
    fn at_page(&mut self, tables: &PageTables, index: usize, act: impl Fn(&mut PagePool, u32)) {
        for (table, (_, pool)) in tables.iter().zip(&mut self.groups) {
            if let Some(&page) = table.get(index).filter(|&&page| page != NO_PAGE) {
                act(pool, page);
            }
        }
    }

    /// The key of a page whose `tokens` are those from position `start` on.
    fn chain(&self, before: Key, start: usize, tokens: &[u32], origins: &Origins) -> Key {
        let prompt_tokens = origins.decode_from.saturating_sub(start).min(tokens.len());
        let pictures = origins.pictures.digests(start..start + tokens.len());
        Key { hash: self.hasher.hash_one((before.hash, tokens, prompt_tokens, pictures)), ..before }
    }
}

fn first_visible_page(group: StateGroup, position: usize) -> usize {
    group.first_visible(position) / PAGE_TOKENS
}
