//! The scheduler against a stand-in for a model, whose cache holds token ids and whose next token
//! is a hash of all that a row sees. A page that is lost, shared or stale changes the answer.

use std::collections::HashMap;

use quantmill_engine::{Error, Event, Finish, Generation, Goal, Request, RequestId, Scheduler};
use quantmill_graph::{Batch, Limits, NO_PAGE, PAGE_TOKENS, Sampling};

const LIMITS: Limits = Limits { tokens: 48, sequences: 3, outputs: 3, context: 300 };

struct Rig {
    scheduler: Scheduler,
    window: Option<usize>,
    /// By whether the layer slides, page and place in it.
    cache: HashMap<(bool, u32, usize), u32>,
    batches: Vec<Batch>,
    events: HashMap<RequestId, Vec<Event>>,
}

fn hash(tokens: impl Iterator<Item = u32>) -> u32 {
    tokens.fold(7, |hash, token| (hash * 31 + token) % 1009)
}

/// What the stand-in answers when nothing goes wrong.
fn continuation(prompt: &[u32], window: Option<usize>, count: usize) -> Vec<u32> {
    let mut tokens = prompt.to_vec();
    for _ in 0..count {
        let recent = &tokens[tokens.len().saturating_sub(window.unwrap_or(0))..];
        tokens.push(hash(tokens.iter().chain(recent).copied()));
    }
    tokens.split_off(prompt.len())
}

fn generate(prompt: &[u32], max_tokens: usize) -> Request {
    let how = Generation { max_tokens, sampling: Sampling::default(), seed: 5, end_tokens: vec![] };
    Request { prompt: prompt.into(), goal: Goal::Generate(how) }
}

impl Rig {
    fn new(limits: Limits, window: Option<usize>) -> Self {
        let scheduler = Scheduler::new(limits, window);
        Self { scheduler, window, cache: HashMap::new(), batches: vec![], events: HashMap::new() }
    }

    fn submit(&mut self, request: Request) -> RequestId {
        self.scheduler.submit(request).unwrap()
    }

    fn step(&mut self) {
        let batch = self.scheduler.plan().clone();
        let place = |row: usize, sliding: bool, position: usize| {
            let sequence = batch.sequences.iter().find(|it| it.rows.contains(&row)).unwrap();
            let table = if sliding { sequence.sliding_table } else { sequence.full_table };
            let page = batch.pages[table + position / PAGE_TOKENS];
            assert_ne!(page, NO_PAGE);
            (sliding, page, position % PAGE_TOKENS)
        };
        let positions: Vec<_> =
            batch.sequences.iter().flat_map(|it| it.position..it.end()).collect();
        for (row, &position) in positions.iter().enumerate() {
            for sliding in [false, self.window.is_some()] {
                self.cache.insert(place(row, sliding, position), batch.tokens[row]);
            }
        }
        let sample = |row: usize| {
            let end = positions[row] + 1;
            let recent = (end.saturating_sub(self.window.unwrap_or(0))..end).map(|at| (true, at));
            let seen = (0..end).map(|at| (false, at)).chain(recent);
            hash(seen.map(|(sliding, at)| self.cache[&place(row, sliding, at)]))
        };
        let sampled: Vec<_> = batch.outputs.iter().map(|output| sample(output.row)).collect();
        for event in self.scheduler.complete(&sampled) {
            self.events.entry(event.request).or_default().push(*event);
        }
        self.batches.push(batch);
    }

    /// Runs everything to its end, and returns how many rows that took.
    fn finish(&mut self) -> usize {
        let earlier = self.batches.len();
        while !self.scheduler.is_idle() {
            self.step();
        }
        self.batches[earlier..].iter().map(|batch| batch.tokens.len()).sum()
    }

    fn tokens(&self, id: RequestId) -> Vec<u32> {
        self.events.get(&id).into_iter().flatten().map(|event| event.token).collect()
    }
}

#[test]
fn requests_get_their_own_answers_whatever_else_comes_and_goes() {
    let mut rng = fastrand::Rng::with_seed(1);
    for window in [None, Some(1), Some(31), Some(32), Some(33), Some(70)] {
        for (tokens, outputs) in [(1, 1), (48, 3), (200, 2)] {
            let mut rig = Rig::new(Limits { tokens, outputs, ..LIMITS }, window);
            let (mut prompt, mut expected) = (vec![], vec![]);
            for round in 0..30 {
                prompt.truncate(rng.usize(..=prompt.len().min(150)));
                prompt.extend((0..rng.usize(1..100)).map(|_| rng.u32(..1000)));
                let count = rng.usize(1..40);
                let id = rig.submit(generate(&prompt, count));
                (0..rng.usize(..30)).for_each(|_| rig.step());
                match round % 5 {
                    0 => rig.scheduler.cancel(id),
                    _ => expected.push((id, continuation(&prompt, window, count))),
                }
            }
            rig.finish();
            for (id, answer) in expected {
                assert_eq!(rig.tokens(id), answer, "window {window:?}, steps of {tokens}");
            }
            let within =
                |batch: &Batch| batch.tokens.len() <= tokens && batch.outputs.len() <= outputs;
            assert!(rig.batches.iter().all(within));
        }
    }
}

#[test]
fn decode_rows_go_first_and_prompts_fill_the_rest_of_a_step() {
    let mut rig = Rig::new(LIMITS, None);
    rig.submit(generate(&[1; 100], 5));
    rig.submit(generate(&[2], 5));
    rig.finish();
    let shape = |batch: &Batch| Vec::from_iter(batch.sequences.iter().map(|it| it.rows.len()));
    let shapes: Vec<_> = rig.batches[..4].iter().map(shape).collect();
    assert_eq!(shapes, [[1, 47], [1, 47], [1, 6], [1, 1]]);
}

#[test]
fn sliding_layers_hold_only_the_pages_that_they_can_see() {
    let mut rig = Rig::new(LIMITS, Some(40));
    rig.submit(generate(&[1; 200], 90));
    rig.finish();
    let last = rig.batches.last().unwrap();
    let table = &last.pages[last.sequences[0].sliding_table..];
    let held: Vec<_> = (0..table.len()).filter(|&page| table[page] != NO_PAGE).collect();
    assert_eq!(held, [7, 8, 9], "position 288 sees from 249 on");
}

#[test]
fn a_prompt_computes_only_what_its_slot_has_not_cached() {
    let first: Vec<u32> = (0..100).collect();
    let next_turn = [&first[..], &continuation(&first, None, 10), &[1, 2, 3]].concat();
    let edited = |at: usize| [&first[..at], &[999; 5]].concat();
    for (window, prompt, rows) in [
        (None, next_turn, 4),
        (None, first.clone(), 1),
        (None, edited(40), 5),
        (Some(32), edited(95), 5),
        (Some(32), edited(94), 99),
    ] {
        let mut rig = Rig::new(LIMITS, window);
        rig.submit(generate(&first, 10));
        rig.finish();
        let id = rig.submit(generate(&prompt, 1));
        assert_eq!((rig.finish(), rig.tokens(id)), (rows, continuation(&prompt, window, 1)));
    }
}

#[test]
fn an_answer_ends_at_any_end_token_at_its_limit_or_with_the_context() {
    let answer = continuation(&[1; 290], None, 10);
    for (end_tokens, max_tokens, count, finish) in [
        (vec![5000, answer[2]], 8, 3, Finish::EndToken),
        (vec![], 8, 8, Finish::MaxTokens),
        (vec![], 80, 10, Finish::ContextFull),
    ] {
        let mut rig = Rig::new(LIMITS, None);
        let how = Generation { max_tokens, sampling: Sampling::default(), seed: 0, end_tokens };
        let id = rig.submit(Request { prompt: vec![1; 290], goal: Goal::Generate(how) });
        rig.finish();
        let finishes: Vec<_> = rig.events[&id].iter().filter_map(|event| event.finish).collect();
        assert_eq!((&rig.tokens(id)[..], finishes), (&answer[..count], vec![finish]));
    }
}

#[test]
fn each_draw_has_a_fresh_seed_that_only_its_request_decides() {
    let seeds = |company: usize| {
        let mut rig = Rig::new(LIMITS, None);
        (0..company).for_each(|_| _ = rig.submit(generate(&[9; 70], 2)));
        rig.submit(generate(&[1; 60], 6));
        rig.finish();
        let outputs =
            rig.batches.iter().flat_map(|batch| batch.sequences.iter().map(move |it| (batch, it)));
        let ours = outputs.filter(|(_, sequence)| (60..70).contains(&sequence.end()));
        let seed = |(batch, sequence): (&Batch, &quantmill_graph::Sequence)| {
            batch
                .outputs
                .iter()
                .find(|it| sequence.rows.contains(&it.row))
                .map(|it| it.sampling.seed)
        };
        ours.filter_map(seed).collect::<Vec<_>>()
    };
    let alone = seeds(0);
    assert_eq!(alone.iter().collect::<std::collections::HashSet<_>>().len(), 6);
    assert_eq!(seeds(2), alone);
}

#[test]
fn scoring_reports_each_target_from_its_first_position_on() {
    let mut rig = Rig::new(LIMITS, None);
    let id = rig.submit(Request { prompt: (0..70).collect(), goal: Goal::Score { from: 50 } });
    assert_eq!((rig.finish(), rig.tokens(id)), (69, (51..70).collect()));
}

#[test]
fn requests_that_cannot_be_done_are_refused() {
    let mut scheduler = Scheduler::new(LIMITS, None);
    let too_long = scheduler.submit(generate(&[1; 301], 1));
    assert!(matches!(too_long, Err(Error::PromptTooLong { tokens: 301, context: 300 })));
    let unscorable = Request { prompt: vec![1, 2], goal: Goal::Score { from: 1 } };
    for request in [generate(&[], 1), generate(&[1], 0), unscorable] {
        assert!(matches!(scheduler.submit(request), Err(Error::Request(_))));
    }
    assert!(scheduler.is_idle());
}
