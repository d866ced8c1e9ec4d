//! A mock model for the scheduler. Its KV cache holds token ids tagged with their skill and
//! adapter, and its next token is a hash of all that a row attends to and of its sampling noise. A
//! page that is lost, wrongly shared or stale therefore changes the completion. Its recurrent
//! state is the list of all tokens so far, which every row checks against the KV cache.

use std::collections::{HashMap, VecDeque};

use quantmill_engine::{
    Adaptation, Capacity, Event, GenerationConfig, LogitProcessing, Phases, Request, RequestId,
    RequestKind, Scheduler,
};
use quantmill_graph::{
    Batch, Limits, NO_PAGE, NO_TOKEN, OutputRow, PAGE_TOKENS, PREVIOUS_OUTPUT, Sampling, Sequence,
    StateGroup, StateSlots,
};

/// A row that has this token gets logits that are not finite.
pub const POISON: u32 = 5000;

pub const LIMITS: Limits = Limits { tokens: 48, sequences: 3, outputs: 3, images: 0, context: 300 };

/// For chats of many turns.
pub const LONG: Limits = Limits { tokens: 512, sequences: 1, outputs: 1, context: 2048, ..LIMITS };

/// The layers that a model has beside those of full attention, and the room for their branch points.
#[derive(Clone, Copy, Debug, Default)]
pub struct Model {
    pub window: Option<usize>,
    pub is_recurrent: bool,
    pub branch_points: usize,
    /// How many drafts of a step have a slot.
    pub drafting: usize,
}

pub struct MockEngine {
    pub scheduler: Scheduler,
    window: Option<usize>,
    /// By whether the layer slides, page and place in it.
    pub cache: HashMap<(bool, u32, usize), u32>,
    /// The tokens that each slot has seen, if the model is recurrent.
    pub slots: Vec<Vec<u32>>,
    pub batches: Vec<Batch>,
    pub events: HashMap<RequestId, Vec<Event>>,
    pub most_in_flight: usize,
    /// The results of the steps in flight.
    in_flight: VecDeque<Vec<u32>>,
    /// Those of the last step that was submitted.
    sampled: Vec<u32>,
}

pub fn hash(tokens: impl Iterator<Item = u32>) -> u32 {
    tokens.fold(7, |hash, token| (hash * 31 + token % 100_000) % 1009)
}

/// What the mock model generates for a request that runs alone.
pub fn alone(request: &Request, window: Option<usize>) -> Vec<u32> {
    alone_within(LIMITS.context, request, window)
}

fn alone_within(context: usize, request: &Request, window: Option<usize>) -> Vec<u32> {
    let mut engine = MockEngine::new(Limits { tokens: 300, context, ..LIMITS }, window, None);
    let id = engine.submit(request.clone());
    engine.finish();
    engine.tokens(id)
}

pub fn request(
    prompt: &[u32],
    max_tokens: usize,
    change: impl FnOnce(&mut GenerationConfig),
) -> Request {
    let (sampling, processing) = (Sampling::default(), LogitProcessing::default());
    let mut how =
        GenerationConfig { max_tokens, sampling, seed: 5, end_tokens: vec![], processing };
    change(&mut how);
    Request::new(prompt.into(), RequestKind::Generate(how), Adaptation::BASE)
}

pub fn generate(prompt: &[u32], max_tokens: usize) -> Request {
    request(prompt, max_tokens, |_| {})
}

pub fn score(prompt: impl IntoIterator<Item = u32>, from: usize) -> Request {
    let (prompt, kind) = (prompt.into_iter().collect(), RequestKind::Score { from });
    Request::new(prompt, kind, Adaptation::BASE)
}

/// Tokens that differ from those of any other `name` from the first on.
pub fn text(name: u32, len: usize) -> Vec<u32> {
    (0..len as u32).map(|at| (name + 7 * at) % 1000).collect()
}

pub fn shape(batch: &Batch) -> Vec<usize> {
    batch.sequences.iter().map(|sequence| sequence.rows.len()).collect()
}

impl MockEngine {
    pub fn new(limits: Limits, window: Option<usize>, cache_tokens: Option<usize>) -> Self {
        Self::of(Model { window, ..Model::default() }, limits, cache_tokens)
    }

    pub fn of(model: Model, limits: Limits, cache_tokens: Option<usize>) -> Self {
        let Model { window, is_recurrent, branch_points, drafting } = model;
        let sliding = window.map(|_| StateGroup { window });
        let groups = Vec::from_iter([StateGroup::FULL].into_iter().chain(sliding));
        let capacity = Capacity::new(limits, &groups, is_recurrent, cache_tokens, branch_points)
            .with_drafts(drafting);
        let slots = vec![vec![]; capacity.slots];
        let scheduler = Scheduler::new(limits, capacity);
        let (cache, batches, events, in_flight, sampled) = Default::default();
        let most_in_flight = 1;
        Self {
            scheduler,
            window,
            cache,
            slots,
            batches,
            events,
            most_in_flight,
            in_flight,
            sampled,
        }
    }

    /// The same for a device that takes a step while it runs another.
    pub fn overlapping(self) -> Self {
        Self { most_in_flight: 2, ..self }
    }

    pub fn with_phases(self, phases: Phases) -> Self {
        Self { scheduler: self.scheduler.with_phases(phases), ..self }
    }

    pub fn submit(&mut self, request: Request) -> RequestId {
        self.scheduler.submit(request)
    }

    /// Submits as many steps as can be in flight.
    pub fn fill_queue(&mut self) {
        while self.in_flight.len() < self.most_in_flight
            && let Some((variant, batch)) = self.scheduler.plan()
        {
            let batch = batch.clone();
            self.run(variant, &batch);
            self.in_flight.push_back(self.sampled.clone());
            self.batches.push(batch);
        }
    }

    pub fn step(&mut self) {
        self.fill_queue();
        let Some(sampled) = self.in_flight.pop_front() else { return };
        for event in self.scheduler.complete(&sampled) {
            self.events.entry(event.request).or_default().push(*event);
        }
    }

    fn run(&mut self, variant: usize, batch: &Batch) {
        let place = |row: usize, sliding: bool, position: usize| {
            let sequence = batch.sequences.iter().find(|it| it.rows.contains(&row)).unwrap();
            let page = batch.table(sequence, sliding.into())[position / PAGE_TOKENS];
            assert_ne!(page, NO_PAGE);
            (sliding, page, position % PAGE_TOKENS)
        };
        let resolve = |&id: &u32| {
            id.checked_sub(PREVIOUS_OUTPUT).map_or(id, |row| self.sampled[row as usize].min(POISON))
        };
        let tokens: Vec<_> = batch.tokens.iter().map(resolve).collect();
        let positions: Vec<_> =
            batch.sequences.iter().flat_map(|it| it.position..it.end()).collect();
        for (row, &position) in positions.iter().enumerate() {
            for sliding in [false, self.window.is_some()] {
                let tag = 2000 * variant as u32 + 7000 * batch.adapters[row].wrapping_add(1);
                self.cache.insert(place(row, sliding, position), tokens[row] + tag);
            }
        }
        let is_recurrent = !self.slots.is_empty();
        for sequence in batch.sequences.iter().filter(|_| is_recurrent) {
            let StateSlots { read, write } = sequence.slots;
            for other in batch.sequences.iter().filter(|other| other.rows != sequence.rows) {
                let reads_it = other.position > 0 && other.slots.read == write;
                assert!(other.slots.write != write && !reads_it, "a step shares a written slot");
            }
            let token = |at| self.cache[&place(sequence.rows.start, false, at)];
            let state = Vec::from_iter((0..sequence.end()).map(token));
            if sequence.position > 0 {
                assert_eq!(self.slots[read as usize], state[..sequence.position], "a wrong slot");
            }
            for (row, slot) in sequence.row_slots.iter() {
                let uses = |it: &Sequence| {
                    let kept = it.row_slots.iter().filter(|kept| kept.1 == slot).count();
                    kept + usize::from(it.slots.write == slot || it.slots.read == slot)
                };
                assert_eq!(batch.sequences.iter().map(uses).sum::<usize>(), 1, "a shared row slot");
                self.slots[slot as usize] = state[..=sequence.position + row].into();
            }
            self.slots[write as usize] = state;
        }
        let sample = |&OutputRow { row, sampling, .. }: &OutputRow| {
            let end = positions[row] + 1;
            let recent = (end.saturating_sub(self.window.unwrap_or(0))..end).map(|at| (true, at));
            let seen = (0..end).map(|at| (false, at)).chain(recent);
            let seen = seen.map(|(sliding, at)| self.cache[&place(row, sliding, at)]);
            if tokens[row] == POISON { NO_TOKEN } else { hash(seen.chain([sampling.seed])) }
        };
        self.sampled = batch.outputs.iter().map(sample).collect();
    }

    /// How many steps took a token that the host had not seen.
    pub fn steps_planned_ahead(&self) -> usize {
        self.batches
            .iter()
            .filter(|batch| batch.tokens.iter().any(|&id| id >= PREVIOUS_OUTPUT))
            .count()
    }

    /// Runs everything to its end, and returns how many rows that took.
    pub fn finish(&mut self) -> usize {
        let earlier = self.batches.len();
        while !self.scheduler.is_idle() {
            self.step();
        }
        assert!(self.scheduler.page_counts().all(|(held, _)| held == 0), "pages have leaked");
        assert_eq!(self.scheduler.held_slots(), 0, "slots have leaked");
        self.batches[earlier..].iter().map(|batch| batch.tokens.len()).sum()
    }

    /// Runs one request to its end, checks its completion, and returns that with the count of
    /// tokens that came from the prefix cache.
    pub fn complete(&mut self, request: Request) -> (Vec<u32>, usize) {
        let (completion, id) =
            (alone_within(LONG.context, &request, self.window), self.submit(request));
        self.finish();
        assert_eq!(self.tokens(id), completion);
        (completion, self.events[&id][0].cached_tokens)
    }

    /// Makes the next step fail, and returns the requests that this ends.
    pub fn fail(&mut self) -> Vec<RequestId> {
        self.scheduler.plan();
        self.in_flight.clear();
        self.cache.clear();
        self.slots.fill(vec![]);
        self.scheduler.fail()
    }

    pub fn tokens(&self, id: RequestId) -> Vec<u32> {
        self.events.get(&id).into_iter().flatten().map(|event| event.token).collect()
    }
}
