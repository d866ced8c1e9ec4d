//! Turns requests into batches: decode rows first, then chunks of prompts, up to a token budget.
//!
//! A request runs in a slot, which keeps its tokens and pages afterwards. The next request takes
//! the idle slot that shares the longest prefix with it, and computes only the rest.

use std::collections::VecDeque;

use quantmill_graph::{Batch, Limits, Output, Sampling};

use crate::pages::{PageTables, Pools};
use crate::{Error, Event, Finish, Goal, Request, RequestId, Result};

/// One sequence's place in the cache.
#[derive(Debug, Default)]
struct Slot {
    tokens: Vec<u32>,
    /// How many of them are in the cache.
    cached: usize,
    pages: PageTables,
    task: Option<Task>,
}

/// A request that has a slot.
#[derive(Debug)]
struct Task {
    id: RequestId,
    goal: Goal,
    prompt_tokens: usize,
    draws: fastrand::Rng,
}

/// Requests and their pages. Steps alternate between [`Scheduler::plan`] and
/// [`Scheduler::complete`]; neither allocates once its buffers have grown.
#[derive(Debug)]
pub struct Scheduler {
    limits: Limits,
    pools: Pools,
    slots: Vec<Slot>,
    /// The slots that have a task, oldest first.
    running: Vec<usize>,
    waiting: VecDeque<(RequestId, Request)>,
    submitted: u64,
    batch: Batch,
    /// The slot of each sequence of the batch, and its count of output rows.
    planned: Vec<(usize, usize)>,
    events: Vec<Event>,
}

impl Scheduler {
    /// For a program with these limits, whose sliding layers see `window` positions.
    pub fn new(limits: Limits, window: Option<usize>) -> Self {
        Self {
            limits,
            pools: Pools::new(limits, window),
            slots: (0..limits.sequences).map(|_| Slot::default()).collect(),
            running: vec![],
            waiting: VecDeque::new(),
            submitted: 0,
            batch: Batch::default(),
            planned: vec![],
            events: vec![],
        }
    }

    /// Starts a request, or queues it until a slot is idle.
    pub fn submit(&mut self, request: Request) -> Result<RequestId> {
        let (tokens, context) = (request.prompt.len(), self.limits.context);
        let problem = match &request.goal {
            _ if tokens > context => return Err(Error::PromptTooLong { tokens, context }),
            _ if tokens == 0 => Some("the prompt has no tokens"),
            Goal::Generate(how) if how.max_tokens == 0 => Some("at least one token must be made"),
            Goal::Generate(how) => how.sampling.problem(),
            Goal::Score { from } => (*from >= tokens - 1).then_some("no token is left to score"),
        };
        if let Some(problem) = problem {
            return Err(Error::Request(problem.into()));
        }
        let id = RequestId(self.submitted);
        self.submitted += 1;
        self.waiting.push_back((id, request));
        self.admit();
        Ok(id)
    }

    /// Ends a request, if it is not over. What it has cached stays for the next.
    pub fn cancel(&mut self, id: RequestId) {
        self.waiting.retain(|(waiting, _)| *waiting != id);
        for slot in &mut self.slots {
            slot.task.take_if(|task| task.id == id);
        }
        self.admit();
    }

    /// Drops every request and empties the cache.
    pub fn reset(&mut self) {
        *self = Self { submitted: self.submitted, ..Self::new(self.limits, self.pools.window) };
    }

    /// Whether every request is over.
    pub fn is_idle(&self) -> bool {
        self.running.is_empty()
    }

    /// How many tokens of a running request are in the cache.
    pub fn cached_tokens(&self, id: RequestId) -> Option<usize> {
        let runs_it = |slot: &&Slot| slot.task.as_ref().is_some_and(|task| task.id == id);
        self.slots.iter().find(runs_it).map(|slot| slot.cached)
    }

    /// The next step, which is empty if it is idle.
    pub fn plan(&mut self) -> &Batch {
        self.batch.clear();
        self.planned.clear();
        for decoding in [true, false] {
            for at in 0..self.running.len() {
                let index = self.running[at];
                if (self.slots[index].pending() == 1) == decoding {
                    self.schedule(index);
                }
            }
        }
        &self.batch
    }

    /// Records that the planned step has run. `sampled` has a token for each of its output rows,
    /// and there is an event for each.
    pub fn complete(&mut self, sampled: &[u32]) -> &[Event] {
        self.events.clear();
        let mut results = self.batch.outputs.iter().zip(sampled);
        for (sequence, (index, outputs)) in self.batch.sequences.iter().zip(self.planned.drain(..))
        {
            let slot = &mut self.slots[index];
            slot.cached = sequence.end();
            self.pools.slide(&mut slot.pages, slot.cached);
            for (output, &sampled) in results.by_ref().take(outputs) {
                let last_row = output.row + 1 == sequence.rows.end;
                self.events.extend(slot.record(output, sampled, last_row, self.limits.context));
            }
        }
        self.admit();
        &self.events
    }

    /// Adds to the batch as many of a slot's tokens as the limits leave room for.
    fn schedule(&mut self, index: usize) {
        let (batch, slot) = (&mut self.batch, &mut self.slots[index]);
        let (start, pending) = (slot.cached, slot.pending());
        let Some(task) = &mut slot.task else { return };
        let first_output = task.goal.first_output(slot.tokens.len()).max(start);
        let end = (start + pending.min(self.limits.tokens - batch.tokens.len()))
            .min(first_output + self.limits.outputs - batch.outputs.len());
        if end == start {
            return;
        }
        self.pools.grow(&mut slot.pages, end);
        let rows =
            batch.push(&slot.tokens[start..end], start, &slot.pages.full, &slot.pages.sliding);
        for position in first_output..end {
            let mut output = Output { row: rows.start + position - start, ..Output::default() };
            match &task.goal {
                Goal::Generate(how) => {
                    output.sampling = Sampling { seed: task.draws.u32(..), ..how.sampling };
                }
                Goal::Score { .. } => output.target = slot.tokens[position + 1],
            }
            batch.outputs.push(output);
        }
        self.planned.push((index, end.saturating_sub(first_output)));
    }

    /// Gives idle slots to the requests that have waited longest.
    fn admit(&mut self) {
        self.running.retain(|&index| self.slots[index].task.is_some());
        while let Some((_, request)) = self.waiting.front()
            && let Some((index, reused)) = self.best_slot(request)
            && let Some((id, Request { prompt, goal })) = self.waiting.pop_front()
        {
            let slot = &mut self.slots[index];
            self.pools.truncate(&mut slot.pages, reused);
            let seed = if let Goal::Generate(how) = &goal { how.seed } else { 0 };
            let draws = fastrand::Rng::with_seed(seed);
            slot.task = Some(Task { id, goal, prompt_tokens: prompt.len(), draws });
            (slot.tokens, slot.cached) = (prompt, reused);
            self.running.push(index);
        }
    }

    /// The idle slot that has most of the prompt cached and least else, and how much it has.
    fn best_slot(&self, request: &Request) -> Option<(usize, usize)> {
        let reusable = &request.prompt[..request.goal.first_output(request.prompt.len())];
        let idle = self.slots.iter().enumerate().filter(|(_, slot)| slot.task.is_none());
        let offers = idle.map(|(index, slot)| {
            let pairs = slot.tokens[..slot.cached].iter().zip(reusable);
            let shared = pairs.take_while(|(cached, wanted)| cached == wanted).count();
            (index, if self.pools.can_resume(&slot.pages, shared) { shared } else { 0 })
        });
        offers.min_by_key(|&(index, reused)| (usize::MAX - reused, self.slots[index].cached))
    }
}

impl Goal {
    /// The first position whose row has a result, in a sequence of this length.
    fn first_output(&self, tokens: usize) -> usize {
        match self {
            Self::Generate(_) => tokens - 1,
            Self::Score { from } => *from,
        }
    }
}

impl Slot {
    /// How many of its tokens have yet to be computed. The last of a scored prompt never is.
    fn pending(&self) -> usize {
        let scoring = matches!(self.task, Some(Task { goal: Goal::Score { .. }, .. }));
        self.tokens.len() - usize::from(scoring) - self.cached
    }

    /// Takes the result of one output row, and ends the task if that was its last.
    fn record(
        &mut self,
        output: &Output,
        sampled: u32,
        last_row: bool,
        context: usize,
    ) -> Option<Event> {
        let task = self.task.as_ref()?;
        let (token, finish) = match &task.goal {
            Goal::Score { .. } => {
                (output.target, (last_row && self.pending() == 0).then_some(Finish::MaxTokens))
            }
            Goal::Generate(how) => {
                self.tokens.push(sampled);
                let reasons = [
                    (how.end_tokens.contains(&sampled), Finish::EndToken),
                    (self.tokens.len() - task.prompt_tokens == how.max_tokens, Finish::MaxTokens),
                    (self.tokens.len() >= context, Finish::ContextFull),
                ];
                (sampled, reasons.into_iter().find_map(|(holds, why)| holds.then_some(why)))
            }
        };
        let event = Event { request: task.id, token, finish };
        self.task.take_if(|_| finish.is_some());
        Some(event)
    }
}
