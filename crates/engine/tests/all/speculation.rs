//! Drafts never change a completion: on the mock model, and on tiny real ones.

use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex};

use quantmill_cpu::Cpu;
use quantmill_engine::{
    Adaptation, Draft, DraftCounts, DraftRequest, Drafter, Engine, EngineBuilder, EngineConfig,
    Head, NgramDrafter, Request, RequestId, RequestKind, Result, SamplingOptions, Scheduler,
    Speculation, StepCosts,
};
use quantmill_graph::{Batch, Limits};
use quantmill_text::Tokenizer;

use crate::built::{build, config, fixture};
use crate::mock::{LIMITS, MockEngine, Model, alone, generate, request, shape, text};

const CPU: StepCosts = StepCosts { row: 1.0 / 3.0, draft: 0.0, stall: 0.0 };
const GPU: StepCosts = StepCosts { row: 0.08, draft: 0.0, stall: 0.06 };

/// Knows each request's whole sequence, and drafts from it with a share of mistakes.
#[derive(Clone, Debug)]
struct Script {
    sequences: Arc<Mutex<HashMap<RequestId, Vec<u32>>>>,
    mistakes: f32,
    rng: fastrand::Rng,
}

impl Script {
    fn install(scheduler: &mut Scheduler, mistakes: f32, tokens: usize) -> Self {
        let script = Self { sequences: Arc::default(), mistakes, rng: fastrand::Rng::with_seed(2) };
        let drafter = Box::new(script.clone());
        scheduler.speculate(Speculation { drafter, tokens, costs: None });
        script
    }

    fn expect(&self, id: RequestId, prompt: &[u32], completion: &[u32]) {
        self.sequences.lock().unwrap().insert(id, [prompt, completion].concat());
    }

    /// Checks that drafts had the fates that the mistakes call for, and that no request is remembered.
    fn assert_verified(&self, scheduler: &Scheduler) {
        let DraftCounts { drafted, accepted } = scheduler.stats().drafts;
        assert_eq!((accepted > 0, accepted < drafted), (self.mistakes < 1.0, self.mistakes > 0.0));
        assert!(self.sequences.lock().unwrap().is_empty());
    }
}

impl Drafter for Script {
    fn draft(&mut self, _: &Batch, _: &[u32], requests: &mut [DraftRequest]) -> Result<()> {
        for request in requests {
            let rest = &self.sequences.lock().unwrap()[&request.id][request.tokens.len()..];
            let draft = |&token: &u32| token ^ u32::from(self.rng.f32() < self.mistakes);
            request.drafts.extend(rest.iter().take(request.count).map(draft));
        }
        Ok(())
    }

    fn forget(&mut self, request: RequestId) {
        self.sequences.lock().unwrap().remove(&request);
    }
}

#[test]
fn requests_get_their_own_answers_whatever_is_drafted() {
    let mut rng = fastrand::Rng::with_seed(1);
    let adaptations = [Adaptation::BASE, Adaptation::variant(1).with_adapter(0, 10)];
    for (window, is_recurrent, branch_points) in [
        (None, false, 0),
        (Some(1), false, 0),
        (Some(33), false, 2),
        (None, true, 0),
        (Some(32), true, 3),
    ] {
        let model = Model { window, is_recurrent, branch_points, drafting: 9 };
        let (mut preemptions, mut reused) = (0, 0);
        for (mistakes, tokens, cache, most_in_flight) in
            [(0.0, 40, Some(0), 1), (1.0, 3, None, 1), (0.2, 5, Some(0), 2), (0.03, 40, None, 1)]
        {
            let limits = Limits { tokens: 200, outputs: 45, ..LIMITS };
            let mut engine = MockEngine::of(model, limits, cache);
            engine.most_in_flight = most_in_flight;
            let script = Script::install(&mut engine.scheduler, mistakes, tokens);
            let (mut prompt, mut expected) = (vec![], vec![]);
            for round in 0..30 {
                if prompt.len() > 230 || rng.bool() {
                    prompt.truncate(rng.usize(..200));
                }
                prompt.extend((0..rng.usize(1..60)).map(|_| rng.u32(..1000)));
                let request = Request {
                    adaptation: adaptations[usize::from(round % 7 > 4)],
                    ..request(&prompt, rng.usize(1..120), |how| how.end_tokens = (0..5).collect())
                };
                let (completion, id) = (alone(&request, window), engine.submit(request));
                script.expect(id, &prompt, &completion);
                prompt.extend(&completion);
                (0..rng.usize(..8)).for_each(|_| engine.step());
                expected.push((id, completion));
                if round % 5 == 0 {
                    // This one is cancelled while its drafts are in flight.
                    engine.fill_queue();
                    let (oldest, _) = expected.remove(expected.len().saturating_sub(3));
                    engine.scheduler.cancel(oldest);
                    engine.step();
                }
                if round == 22 {
                    let failed = engine.fail();
                    expected.retain(|(id, _)| !failed.contains(id));
                }
            }
            engine.finish();
            for (id, completion) in expected {
                assert_eq!(engine.tokens(id), completion, "{model:?}, {mistakes} wrong");
                reused += engine.events[&id][0].cached_tokens;
            }
            script.assert_verified(&engine.scheduler);
            preemptions += engine.scheduler.stats().preemptions;
        }
        assert!(preemptions > 0 && reused > 0, "{model:?}");
    }
}

/// A request's tokens, each with its ranking.
pub type Ranked = Vec<(u32, Vec<(u32, f32)>)>;

pub fn finish(engine: &mut Engine, ids: &[RequestId]) -> Vec<Ranked> {
    let mut found = vec![vec![]; ids.len()];
    while !engine.scheduler().is_idle() {
        for event in engine.step().unwrap().to_vec() {
            let index = ids.iter().position(|&id| id == event.request).unwrap();
            found[index].push((event.token, engine.ranking(&event).collect()));
        }
    }
    found
}

#[test]
fn real_models_give_the_same_tokens_and_log_probabilities_with_drafts() {
    let tokenizer = Arc::new(Tokenizer::from_folder(&fixture("llama")).unwrap());
    let greedy = SamplingOptions { temperature: Some(0.0), ..SamplingOptions::default() };
    let seeded = SamplingOptions { temperature: Some(1.0), ..SamplingOptions::default() };
    let penalised = SamplingOptions {
        frequency_penalty: Some(0.3),
        repetition_penalty: Some(1.3),
        repetition_window: Some(5),
        dry_multiplier: Some(2.0),
        dry_allowed_length: Some(1),
        ..greedy.clone()
    };
    for (model, adapter) in [
        ("llama", Some("llama-patterns")),
        ("gemma3", None),
        ("gemma4-small", None),
        ("qwen3.5", Some("qwen3.5-delta-net")),
    ] {
        let mut builder = EngineBuilder::open(&fixture(model), None).unwrap();
        if let Some(name) = adapter {
            builder.add_adapter(name, &fixture("adapters").join(name), 1.0).unwrap();
        }
        let device = Arc::new(Cpu::new(Some(NonZeroUsize::MIN)).unwrap());
        let loaded = builder.load_weights(device, |_| {}).unwrap();
        let plain = EngineConfig { head: Head::SampleProcessed, context: 96, ..config(3) };
        let mut engine = Engine::new(&loaded, &plain).unwrap();
        // These end at the context, at `max_tokens`, and at an end token soon after `min_tokens`.
        let cases = [(&greedy, 500, 0), (&seeded, 45, 0), (&penalised, 50, 0), (&seeded, 60, 21)];
        let requests = Vec::from_iter(cases.into_iter().zip(0..).map(|(case, name)| {
            let (options, max_tokens, min_tokens) = case;
            let mut how = options.generation(&tokenizer);
            (how.max_tokens, how.seed) = (max_tokens, 7);
            (how.processing.min_tokens, how.processing.ranked) = (min_tokens, true);
            how.end_tokens = (0..if min_tokens > 0 { 40 } else { 0 }).collect();
            let prompt = Vec::from_iter((0..25).map(|at| (name + at * at) % 47));
            let adaptation = engine.adaptation(None, adapter.filter(|_| name == 1)).unwrap();
            Request::new(prompt, RequestKind::Generate(how), adaptation)
        }));
        let submit = |engine: &mut Engine| {
            Vec::from_iter(requests.iter().map(|it| engine.submit(it.clone()).unwrap()))
        };
        let ids = submit(&mut engine);
        let expected = finish(&mut engine, &ids);

        for mistakes in [0.0, 0.25, 1.0] {
            let tight = EngineConfig { draft: Draft::Ngram, ..plain }.with_cache_tokens(128);
            let mut engine = Engine::new(&loaded, &tight).unwrap();
            let script = Script::install(engine.scheduler(), mistakes, 4);
            let ids = submit(&mut engine);
            for ((&id, request), ranked) in ids.iter().zip(&requests).zip(&expected) {
                script.expect(id, &request.prompt, &Vec::from_iter(ranked.iter().map(|it| it.0)));
            }
            assert!(finish(&mut engine, &ids) == expected, "{model}, {mistakes} wrong");
            script.assert_verified(engine.scheduler());
            assert!(engine.scheduler().stats().preemptions > 0, "{model}");
        }
    }
}

#[test]
fn no_token_is_computed_again_after_a_rejection() {
    for is_recurrent in [false, true] {
        let model = Model { is_recurrent, drafting: 4, ..Model::default() };
        let mut engine = MockEngine::of(model, Limits { outputs: 8, ..LIMITS }, None);
        let script = Script::install(&mut engine.scheduler, 0.0, 4);
        let request = generate(&text(0, 10), 7);
        let (mut drafts, id) = (alone(&request, None), engine.submit(request));
        drafts[3] ^= 1;
        script.expect(id, &text(0, 10), &drafts);
        (0..3).for_each(|_| engine.step());
        assert_eq!(Vec::from_iter(engine.batches.iter().flat_map(shape)), [10, 5, 3]);
        assert_eq!(engine.events[&id][3].drafts, DraftCounts { drafted: 4, accepted: 2 });
    }
}

/// The rows of each step, if every one of these many requests is made to write `completion`.
fn rows_with_ngrams(prompt: &[u32], completion: &[u32], requests: usize, auto: bool) -> Vec<usize> {
    let limits = Limits { tokens: 4096, sequences: 32, outputs: 96, ..LIMITS };
    let mut scheduler = MockEngine::new(limits, None, None).scheduler;
    let drafter = Box::new(NgramDrafter::default());
    scheduler.speculate(Speculation { drafter, tokens: 8, costs: auto.then_some(CPU) });
    (0..requests).for_each(|_| _ = scheduler.submit(generate(prompt, completion.len())));
    let mut rows = vec![];
    while let Some((_, batch)) = scheduler.plan() {
        let next = |it: quantmill_graph::Sequence| completion[it.position + 1 - prompt.len()];
        let results = Vec::from_iter(batch.output_sequences().map(next));
        rows.push(batch.tokens.len());
        scheduler.complete(&results);
    }
    rows.split_off(1)
}

#[test]
fn ngrams_follow_a_copied_passage_and_a_loop() {
    let passage = text(0, 30);
    assert_eq!(rows_with_ngrams(&passage, &passage, 1, false), [1, 9, 9, 9, 1]);
    assert_eq!(rows_with_ngrams(&[1, 2, 3, 1], &[2, 3, 1].repeat(6), 1, false), [9, 8]);
}

#[test]
fn auto_drafts_by_acceptance_and_by_load() {
    let passage = text(0, 30);
    let alone = rows_with_ngrams(&passage, &passage, 1, true);
    assert!(alone.len() < 15 && alone.iter().any(|&rows| rows > 4), "{alone:?}");
    assert_eq!(rows_with_ngrams(&passage, &passage[..20], 32, true), [32; 19]);

    // Four tokens keep coming back, and never go on in the same way.
    let misleading = Vec::from_iter((100..140).flat_map(|other| [1, 2, 3, 4, other, other + 100]));
    let wasted = |auto| {
        rows_with_ngrams(&[9], &misleading, 1, auto).iter().sum::<usize>() + 1 - misleading.len()
    };
    assert!(wasted(true) <= 8 && wasted(false) > 200, "{} {}", wasted(true), wasted(false));
}

/// Says that its drafts have a chance, which a test can change, and gets each of them wrong.
#[derive(Debug)]
struct Hopeful(Arc<Mutex<f32>>);

impl Drafter for Hopeful {
    fn chances(&mut self, _: RequestId, _: &[u32], most: usize) -> Vec<f32> {
        vec![*self.0.lock().unwrap(); most]
    }

    fn draft(&mut self, _: &Batch, _: &[u32], requests: &mut [DraftRequest]) -> Result<()> {
        requests.iter_mut().for_each(|request| request.drafts = vec![1500; request.count]);
        Ok(())
    }
}

#[test]
fn auto_keeps_two_steps_in_flight_unless_drafts_pay() {
    let model = Model { is_recurrent: true, drafting: 3, ..Model::default() };
    let mut engine = MockEngine::of(model, Limits { outputs: 8, ..LIMITS }, None).overlapping();
    let chance = Arc::new(Mutex::new(0.0));
    let drafter = Box::new(Hopeful(chance.clone()));
    engine.scheduler.speculate(Speculation { drafter, tokens: 3, costs: Some(GPU) });
    let request = generate(&text(0, 10), 40);
    let (expected, id) = (alone(&request, None), engine.submit(request));
    for (hope, rows, in_flight) in [(0.05, 1, 1), (0.9, 4, 0), (0.05, 1, 1), (0.9, 4, 0)] {
        *chance.lock().unwrap() = hope;
        (0..5).for_each(|_| engine.step());
        let last = engine.batches.last().unwrap();
        assert_eq!((last.tokens.len(), engine.scheduler.steps_in_flight()), (rows, in_flight));
    }
    engine.finish();
    assert_eq!(engine.tokens(id), expected);
}

#[test]
fn a_guided_request_verifies_the_drafts_that_it_gets_masks_for() {
    let mut engine = MockEngine::new(Limits { outputs: 8, ..LIMITS }, None, None);
    let script = Script::install(&mut engine.scheduler, 0.0, 4);
    let expected = alone(&generate(&[1], 20), None);
    let id = engine.submit(request(&[1], 20, |how| how.processing.mask = Some(vec![3])));
    script.expect(id, &[1], &expected);
    engine.step();
    engine.scheduler.guide(id, vec![vec![4], vec![5], vec![6]]);
    engine.step();
    assert_eq!(
        (&engine.batches[1].masks[..], &engine.tokens(id)[..]),
        (&[4, 5, 6][..], &expected[..4])
    );
    let asked = engine.events[&id].iter().map(|it| it.to_guide.as_ref().map(|it| it.tokens()));
    assert_eq!(Vec::from_iter(asked), [Some(&expected[1..5]), None, None, Some(&expected[4..8])]);
}

#[test]
fn drafts_take_a_slot_each_and_auto_never_stops_a_model_from_fitting() {
    let [off, auto] = [Draft::Off, Draft::Auto].map(|draft| EngineConfig { draft, ..config(1) });
    let least = |config| EngineConfig { branch_points: Some(0), ..config };
    let [without, with] = [off, auto].map(|config| build("qwen3.5", least(config), None).memory);
    assert_eq!(with.state.0, 5 * without.state.0);
    assert_eq!(build("qwen3.5", auto, Some(without.total().0)).memory, without);
}
