//! Continuous batching: turns requests into batches of decode rows first, then chunks of prefill, up
//! to a token budget.
//!
//! [`admission`] decides which requests run, [`batching`] how they share a step, and [`speculation`]
//! which of them bring drafts.
//!
//! A step can be planned while the one before is still in flight. A sequence then goes on from the
//! token that is being sampled, without knowing it. If that turns out to end it, one row is wasted.

mod admission;
mod batching;
mod pictures;
mod speculation;

use std::collections::{HashSet, VecDeque};

use quantmill_graph::{Batch, Limits, PREVIOUS_OUTPUT};

use self::admission::insert_by_age;
pub use self::batching::Phases;
use crate::cache::{Cache, Capacity};
use crate::pool::PagePool;
use crate::task::Task;
use crate::{DraftCounts, Error, Event, Request, RequestId, Result, Speculation};

/// Requests and their pages. Each [`Scheduler::plan`] that is not empty is followed by one
/// [`Scheduler::complete`], in the same order, unless [`Scheduler::fail`] ends all that are in flight.
#[derive(Debug)]
pub struct Scheduler {
    limits: Limits,
    capacity: Capacity,
    cache: Cache,
    /// Both are sorted by id, which is the order of arrival.
    running: Vec<Task>,
    waiting: Vec<Task>,
    clock: u64,
    preemptions: u64,
    speculation: Option<Speculation>,
    verifications: u64,
    draft_counts: DraftCounts,
    /// What a drafter has failed with, until the engine takes it.
    draft_error: Option<Error>,
    /// The variant of the model that runs the last step that was planned.
    variant: usize,
    phases: Phases,
    /// The variants whose last step was one of prompts alone.
    prefilled: HashSet<usize>,
    /// That step.
    batch: Batch,
    /// Keeps that step while the next is being planned, since there may turn out to be none.
    earlier_batch: Batch,
    /// The sequences of each step in flight, oldest step first.
    in_flight: VecDeque<Vec<Chunk>>,
    is_stalled: bool,
    events: Vec<Event>,
}

/// One request's share of a step.
#[derive(Debug)]
struct Chunk {
    request: RequestId,
    /// The position after its last row, drafts aside.
    end: usize,
    outputs: usize,
    /// The token at `end`, if the host knows it.
    next_token: Option<u32>,
}

/// How busy a scheduler is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SchedulerStats {
    /// Requests that have pages.
    pub running: usize,
    /// Requests that have none.
    pub waiting: usize,
    /// The pages of full attention that requests hold. Those of sliding groups follow from them.
    pub held_pages: usize,
    /// All pages of full attention.
    pub pages: usize,
    /// How often a request has had to give up its pages.
    pub preemptions: u64,
    /// How often a request has brought drafts to a step.
    pub verifications: u64,
    /// What became of those drafts.
    pub drafts: DraftCounts,
}

impl Scheduler {
    /// For a program with these limits, and state of this capacity.
    pub fn new(limits: Limits, capacity: Capacity) -> Self {
        Self {
            limits,
            cache: Cache::new(&capacity, limits.sequences),
            capacity,
            running: vec![],
            waiting: vec![],
            clock: 0,
            preemptions: 0,
            speculation: None,
            verifications: 0,
            draft_counts: DraftCounts::default(),
            draft_error: None,
            variant: 0,
            phases: Phases::Mixed,
            prefilled: HashSet::new(),
            batch: Batch::default(),
            earlier_batch: Batch::default(),
            in_flight: VecDeque::new(),
            is_stalled: true,
            events: vec![],
        }
    }

    /// The same, keeping prompts and generated tokens apart in this way.
    pub fn with_phases(self, phases: Phases) -> Self {
        Self { phases, ..self }
    }

    /// Lets requests bring drafts, as far as the limits and the capacity have room for them. A drafter
    /// needs each token on the host, so steps go one at a time while drafts are expected.
    pub fn speculate(&mut self, speculation: Speculation) {
        self.speculation = Some(speculation);
    }

    /// Compiles every kernel that its drafter can need.
    pub(crate) fn warm_up_drafter(&mut self) -> Result<()> {
        self.speculation.iter_mut().try_for_each(|it| it.drafter.warm_up())
    }

    /// Fails once for each time that the drafter has.
    pub(crate) fn check_drafter(&mut self) -> Result<()> {
        self.draft_error.take().map_or(Ok(()), Err)
    }

    /// A scheduler for the same program and KV cache, with no requests.
    pub(crate) fn empty_copy(&self) -> Self {
        Self::new(self.limits, self.capacity.clone()).with_phases(self.phases)
    }

    /// Queues a request that has passed [`Request::check`].
    pub fn submit(&mut self, request: Request) -> RequestId {
        let id = RequestId(self.tick());
        let mut task = Task::new(id, request, self.limits.context);
        task.caches_by_phase = self.phases == Phases::ApartInCache;
        task.expected_cached = self.cache.find(&task).tokens();
        self.waiting.push(task);
        id
    }

    /// Gives a guided request the mask for its next token, then that after each of its drafts. Drafts
    /// beyond those are dropped.
    pub fn guide(&mut self, id: RequestId, masks: Vec<Vec<u32>>) {
        let mut tasks = self.running.iter_mut().chain(&mut self.waiting);
        if let Some(task) = tasks.find(|task| task.id == id) {
            task.guide(masks);
        }
    }

    /// Ends a request, if it is not over. What it has cached stays for others.
    pub fn cancel(&mut self, id: RequestId) {
        self.waiting.retain(|task| task.id != id);
        self.retire(|task| task.id == id);
        self.forget(id);
    }

    /// Drops every request and empties the KV cache. Steps in flight must still be completed.
    pub fn reset(&mut self) {
        let tasks = self.running.drain(..).chain(self.waiting.drain(..));
        Vec::from_iter(tasks).iter().for_each(|task| self.forget(task.id));
        self.cache = Cache::new(&self.capacity, self.limits.sequences);
    }

    /// Whether every request is over.
    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty()
    }

    /// Whether the last plan found nothing to do and nothing in flight, as the next will until a
    /// request or a mask comes or goes.
    pub fn is_stalled(&self) -> bool {
        self.is_stalled
    }

    /// Whether a running request would have to sit out a step for want of its mask.
    pub fn awaits_masks(&self) -> bool {
        self.running.iter().any(Task::awaits_mask)
    }

    /// How many steps have been planned and not completed.
    pub fn steps_in_flight(&self) -> usize {
        self.in_flight.len()
    }

    /// How busy it is.
    pub fn stats(&self) -> SchedulerStats {
        let full = self.cache.pages.pools().next();
        SchedulerStats {
            running: self.running.len(),
            waiting: self.waiting.len(),
            held_pages: full.map_or(0, PagePool::held),
            pages: full.map_or(0, PagePool::count),
            preemptions: self.preemptions,
            verifications: self.verifications,
            drafts: self.draft_counts,
        }
    }

    /// For each group of state, the pages that requests hold, and all its pages.
    pub fn page_counts(&self) -> impl Iterator<Item = (usize, usize)> {
        self.cache.pages.pools().map(|pool| (pool.held(), pool.count()))
    }

    /// The slots of recurrent state that requests hold.
    pub fn held_slots(&self) -> usize {
        self.cache.slots.as_ref().map_or(0, |slots| slots.pool().held())
    }

    /// The next step, and the variant of the model that is to run it. There is none if no request
    /// can go on, or if it has to wait for the results of the step in flight.
    pub fn plan(&mut self) -> Option<(usize, &Batch)> {
        if self.in_flight.is_empty() {
            self.make_room();
        } else if !self.prepare_to_plan_ahead() {
            return None;
        }
        if !self.admit() {
            return None;
        }
        if self.in_flight.is_empty() {
            // Variants take turns.
            let ready = self.running.iter().filter(|task| !task.awaits_mask());
            let variants = ready.map(|task| task.adaptation.variant);
            self.variant = variants.min_by_key(|&it| (it <= self.variant, it)).unwrap_or(0);
        }
        std::mem::swap(&mut self.batch, &mut self.earlier_batch);
        let chunks = self.fill_batch();
        self.cache.end_step();
        self.is_stalled = chunks.is_empty() && self.in_flight.is_empty();
        if chunks.is_empty() {
            std::mem::swap(&mut self.batch, &mut self.earlier_batch);
            return None;
        }
        self.in_flight.push_back(chunks);
        Some((self.variant, &self.batch))
    }

    /// The step that [`Self::plan`] gave last.
    pub(crate) fn last_planned(&self) -> &Batch {
        &self.batch
    }

    /// For each row of that step, the token of the position after it: the prompt's, or else the one
    /// that the row is going to sample.
    pub(crate) fn following_tokens(&self) -> Vec<u32> {
        let mut tokens = self.batch.tokens.clone();
        tokens.rotate_left(1);
        let chunks = self.in_flight.back().into_iter().flatten();
        for (chunk, sequence) in chunks.zip(&self.batch.sequences) {
            tokens[sequence.rows.end - 1] = chunk.next_token.unwrap_or_default();
        }
        for (index, output) in (0..).zip(&self.batch.outputs) {
            tokens[output.row] = PREVIOUS_OUTPUT | index;
        }
        tokens
    }

    /// Records that the oldest step in flight has run. `results` has a token for each of its output
    /// rows, or [`quantmill_graph::NO_TOKEN`] where the logits were not finite. There is an event for
    /// each, unless its request has ended since the step was planned, or it follows a rejected draft.
    pub fn complete(&mut self, results: &[u32]) -> &[Event] {
        self.events.clear();
        let mut next_row = 0;
        for Chunk { request, end, outputs, .. } in self.in_flight.pop_front().unwrap_or_default() {
            let rows = next_row..next_row + outputs;
            next_row = rows.end;
            let Some(index) = self.index_of(request) else { continue };
            let task = &mut self.running[index];
            if !task.drafts.is_empty() {
                self.verify(index, rows, results);
                continue;
            }
            self.cache.pages.advance(&mut task.pages, &task.tokens[..end]);
            self.events
                .extend(rows.map_while(|row| (!task.over).then(|| task.record(row, results[row]))));
        }
        self.retire(|task| task.over);
        self.draft(results);
        self.ask_for_masks();
        &self.events
    }

    /// Records that the steps in flight have failed, and returns their requests, which are over. The
    /// steps may have left anything in the KV cache, so that is emptied, and other requests wait again.
    pub fn fail(&mut self) -> Vec<RequestId> {
        let involved: Vec<_> =
            self.in_flight.drain(..).flatten().map(|chunk| chunk.request).collect();
        let failed = self.running.extract_if(.., |task| involved.contains(&task.id));
        let failed = Vec::from_iter(failed.map(|task| task.id));
        failed.iter().for_each(|&id| self.forget(id));
        for mut task in self.running.drain(..) {
            task.take_pages();
            insert_by_age(&mut self.waiting, task);
        }
        self.cache = Cache::new(&self.capacity, self.limits.sequences);
        failed
    }

    /// Whether a step can follow the one in flight before its results are known. If so, every
    /// running request has pages for its next token.
    fn prepare_to_plan_ahead(&mut self) -> bool {
        // Planning ahead would starve some requests. One that needs its last token on the host would
        // get only every other step, and one of another variant would get none. One that waits for
        // a prefix can start only when the step in flight has published that.
        let can_follow = |task: &Task| {
            !task.needs_each_token()
                && task.drafts.is_empty()
                && task.adaptation.variant == self.variant
                && task.awaited_by.is_none()
        };
        self.in_flight.len() == 1
            && self.running.iter().all(can_follow)
            && !self.expects_drafts()
            && self.reserve_next_tokens()
    }

    /// Where a request is among those that run.
    fn index_of(&self, request: RequestId) -> Option<usize> {
        self.running.binary_search_by_key(&request.0, |task| task.id.0).ok()
    }

    /// Advances the clock that orders arrivals and turns.
    fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    fn retire(&mut self, is_over: impl Fn(&Task) -> bool) {
        for mut task in self.running.extract_if(.., |task| is_over(task)) {
            self.cache.close(&mut task);
            self.speculation.iter_mut().for_each(|it| it.drafter.forget(task.id));
        }
    }

    fn forget(&mut self, id: RequestId) {
        self.speculation.iter_mut().for_each(|it| it.drafter.forget(id));
    }
}
