//! Turns requests into batches: decode rows first, then chunks of prompts, up to a token budget.
//!
//! Requests start in the order of their arrival, each once there are pages for all of its tokens.
//! When an answer outgrows the pages that are left, the youngest request gives up its own and waits
//! again. The oldest is never preempted, and fits on its own, so every request comes to an end.

use std::collections::VecDeque;

use quantmill_graph::{Batch, Limits, NO_ADAPTER, PAGE_TOKENS};
use quantmill_models::PageCounts;

use crate::pages::{self, PageTables, Pages};
use crate::task::Task;
use crate::{Event, Request, RequestId};

/// While answers wait for a step, it has only one part in this many of the most tokens.
const MIXED_SHARE: usize = 4;

/// Requests and their pages. Steps alternate between [`Scheduler::plan`] and
/// [`Scheduler::complete`] or [`Scheduler::fail`], with no other call between the two.
#[derive(Debug)]
pub struct Scheduler {
    limits: Limits,
    window: Option<usize>,
    counts: PageCounts,
    pages: Pages,
    /// Oldest first, and all older than those that wait.
    running: Vec<Task>,
    waiting: VecDeque<Task>,
    submitted: u64,
    preemptions: u64,
    /// Whose step it is: 0 for the base model, or else a skill.
    skill: usize,
    batch: Batch,
    /// Where in `running` each sequence of the batch is.
    planned: Vec<usize>,
    events: Vec<Event>,
}

/// How busy a scheduler is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Load {
    /// Requests that have pages.
    pub running: usize,
    /// Requests that have none.
    pub waiting: usize,
    /// The pages that requests hold.
    pub held: PageCounts,
    /// All pages.
    pub pages: PageCounts,
    /// How often a request has had to give up its pages.
    pub preemptions: u64,
}

impl Scheduler {
    /// For a program with these limits, whose sliding layers see `window` positions, and a cache as
    /// [`crate::Job::cache_tokens`] describes it.
    pub fn new(limits: Limits, window: Option<usize>, cache_tokens: Option<usize>) -> Self {
        let counts = pages::counts(limits, window, cache_tokens);
        Self {
            limits,
            window,
            counts,
            pages: Pages::new(counts, window),
            running: vec![],
            waiting: VecDeque::new(),
            submitted: 0,
            preemptions: 0,
            skill: 0,
            batch: Batch::default(),
            planned: vec![],
            events: vec![],
        }
    }

    /// Queues a request that has passed [`Request::check`].
    pub fn submit(&mut self, request: Request) -> RequestId {
        let id = RequestId(self.submitted);
        self.submitted += 1;
        self.waiting.push_back(Task::new(id, request));
        id
    }

    /// Gives a guided request the mask for its next token.
    pub fn guide(&mut self, id: RequestId, mask: Vec<u32>) {
        let mut tasks = self.running.iter_mut().chain(&mut self.waiting);
        if let Some(task) = tasks.find(|task| task.id == id) {
            task.mask = Some(mask);
        }
    }

    /// Ends a request, if it is not over. What it has cached stays for others.
    pub fn cancel(&mut self, id: RequestId) {
        self.waiting.retain(|task| task.id != id);
        self.retire(|task| task.id == id);
    }

    /// Drops every request and empties the cache.
    pub fn reset(&mut self) {
        self.running.clear();
        self.waiting.clear();
        self.pages = Pages::new(self.counts, self.window);
    }

    /// Whether every request is over.
    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty()
    }

    /// Whether the last plan was empty, as the next will be until a request or a mask comes or goes.
    pub fn is_stalled(&self) -> bool {
        self.batch.tokens.is_empty()
    }

    /// Whether a running request would have to sit out a step for want of its mask.
    pub fn awaits_masks(&self) -> bool {
        self.running.iter().any(Task::awaits_mask)
    }

    /// How busy it is.
    pub fn load(&self) -> Load {
        Load {
            running: self.running.len(),
            waiting: self.waiting.len(),
            held: self.pages.held(),
            pages: self.counts,
            preemptions: self.preemptions,
        }
    }

    /// The next step, and the skill that is to run it. It is empty if no request can go on.
    pub fn plan(&mut self) -> (usize, &Batch) {
        self.make_room();
        self.admit();
        self.batch.clear();
        self.planned.clear();
        let skills = self.running.iter().filter(|task| !task.awaits_mask());
        let skills = skills.map(|task| task.overlay.skill);
        self.skill = skills.min_by_key(|&skill| (skill <= self.skill, skill)).unwrap_or(0);
        let budget = self.token_budget();
        for decoding in [true, false] {
            for index in 0..self.running.len() {
                let task = &self.running[index];
                let ready = task.overlay.skill == self.skill && !task.awaits_mask();
                if ready && (task.pending() == 1) == decoding {
                    self.schedule(index, budget);
                }
            }
        }
        (self.skill, &self.batch)
    }

    /// Records that the planned step has run. `results` has a token for each of its output rows, or
    /// [`quantmill_graph::NO_TOKEN`] where the logits were not finite. There is an event for each.
    pub fn complete(&mut self, results: &[u32]) -> &[Event] {
        self.events.clear();
        let mut results = results.iter();
        for (sequence, index) in self.batch.sequences.iter().zip(self.planned.drain(..)) {
            let task = &mut self.running[index];
            self.pages.advance(&mut task.pages, &task.tokens[..sequence.end()]);
            let own = results.by_ref().take(sequence.end().saturating_sub(task.next_output));
            self.events.extend(own.map(|&result| task.record(result, self.limits.context)));
        }
        self.retire(|task| task.over);
        &self.events
    }

    /// Records that the planned step has failed, and returns its requests, which are over. The step
    /// may have left anything in the cache, so that is emptied, and other requests wait again.
    pub fn fail(&mut self) -> Vec<RequestId> {
        let failed: Vec<_> = self.planned.drain(..).map(|index| self.running[index].id).collect();
        for mut task in self.running.drain(..).rev().filter(|task| !failed.contains(&task.id)) {
            task.pages = PageTables::default();
            self.waiting.push_front(task);
        }
        self.pages = Pages::new(self.counts, self.window);
        failed
    }

    /// A scheduler for the same program and cache, with no requests.
    pub(crate) fn empty_copy(&self) -> Self {
        Self::new(self.limits, self.window, Some(self.counts.full * PAGE_TOKENS))
    }

    /// Finds pages for the newest token of every running request, at the cost of the youngest.
    fn make_room(&mut self) {
        let mut index = 0;
        while let Some(task) = self.running.get_mut(index) {
            let rows = task.rows();
            if self.pages.reserve(&mut task.pages, rows) {
                index += 1;
            } else if let Some(mut youngest) = self.running.pop() {
                self.pages.close(std::mem::take(&mut youngest.pages), &youngest.tokens);
                self.waiting.push_front(youngest);
                self.preemptions += 1;
            }
        }
    }

    /// Starts requests, but only until a step is full: the later one starts, the more of its prompt
    /// others may have computed.
    fn admit(&mut self) {
        while !self.waiting.is_empty()
            && self.running.len() < self.limits.sequences
            && self.running.iter().map(Task::pending).sum::<usize>() < self.token_budget()
            && let Some(mut task) = self.waiting.pop_front()
        {
            let mut pages =
                self.pages.open(task.scope, task.overlay, &task.tokens[..task.next_output]);
            if !self.pages.reserve(&mut pages, task.rows()) {
                self.pages.close(pages, &task.tokens);
                self.waiting.push_front(task);
                return;
            }
            task.reused.get_or_insert(pages.cached);
            task.pages = pages;
            self.running.push(task);
        }
    }

    /// Steps are kept short for the sake of answers, unless more requests wait for a first token.
    fn token_budget(&self) -> usize {
        let most = self.limits.tokens;
        let decoding = self.running.iter().filter(|task| task.pending() == 1).count();
        let present = (self.running.len() + self.waiting.len()).min(self.limits.sequences);
        if 2 * decoding < present {
            return most;
        }
        // The answers' rows count, so that the step is a whole number of a GPU's tiles.
        most.div_ceil(MIXED_SHARE).max(2 * decoding).min(most)
    }

    /// Adds to the batch as many of a task's tokens as there is room for.
    fn schedule(&mut self, index: usize, budget: usize) {
        let (batch, task) = (&mut self.batch, &mut self.running[index]);
        let start = task.pages.cached;
        let end = (start + task.pending().min(budget - batch.tokens.len()))
            .min(task.next_output + self.limits.outputs - batch.outputs.len());
        if end == start {
            return;
        }
        self.pages.reserve_sliding(&mut task.pages, end);
        let rows =
            batch.push(&task.tokens[start..end], start, &task.pages.full, &task.pages.sliding);
        batch.adapters.resize(rows.end, task.overlay.adapter.map_or(NO_ADAPTER, |(id, _)| id));
        for position in task.next_output..end {
            task.ask(batch, rows.start + position - start, position);
        }
        self.planned.push(index);
    }

    fn retire(&mut self, is_over: impl Fn(&Task) -> bool) {
        for task in self.running.extract_if(.., |task| is_over(task)) {
            self.pages.close(task.pages, &task.tokens);
        }
    }
}
