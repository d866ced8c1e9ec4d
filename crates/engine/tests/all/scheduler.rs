//! The scheduler against a mock model.

use std::collections::HashSet;

use quantmill_engine::{
    Adaptation, Error, Event, Finish, GenerationConfig, LogitProcessing, Repetition, Request,
    RequestGroup,
};
use quantmill_graph::{Batch, Limits, NO_ADAPTER, NO_PAGE};

use crate::mock::{
    LIMITS, MockEngine, Model, POISON, alone, generate, hash, request, score, shape,
};

#[test]
fn a_request_alone_sees_its_own_tokens_and_a_fresh_draw_each_time() {
    for window in [None, Some(40)] {
        let mut engine = MockEngine::new(LIMITS, window, None);
        let mut tokens: Vec<u32> = (0..100).collect();
        let id = engine.submit(generate(&tokens, 50));
        engine.finish();
        let outputs = engine.batches.iter().flat_map(|batch| &batch.outputs);
        let seeds: Vec<_> = outputs.map(|output| output.sampling.seed).collect();
        for seed in &seeds {
            let recent = &tokens[tokens.len() - window.unwrap_or(0)..];
            tokens.push(hash(tokens.iter().chain(recent).chain([seed]).copied()));
        }
        assert_eq!(engine.tokens(id), tokens[100..]);
        assert_eq!(HashSet::<&u32>::from_iter(&seeds).len(), 50);
    }
}

#[test]
fn requests_get_their_own_answers_whatever_else_comes_and_goes() {
    let mut rng = fastrand::Rng::with_seed(1);
    let (base, skill) = (Adaptation::BASE, Adaptation::variant(1));
    let adaptations =
        [base, base, base, skill, base.with_adapter(0, 10), skill.with_adapter(1, 11)];
    let groups = [0; 3].map(|_| RequestGroup::unique());
    let windows = [None, Some(1), Some(31), Some(32), Some(33), Some(70)];
    let paged = windows.map(|window| (window, false, 0));
    let branching = [
        (None, true, 0),
        (None, true, 1),
        (None, true, 6),
        (Some(33), true, 3),
        (Some(70), false, 2),
    ];
    let models = paged.into_iter().chain(branching).map(|(window, is_recurrent, branch_points)| {
        Model { window, is_recurrent, branch_points, drafting: 0 }
    });
    for (model, most_in_flight) in models.flat_map(|model| [(model, 1), (model, 2)]) {
        let window = model.window;
        let (mut preemptions, mut reused, mut ahead) = (0, 0, 0);
        for (tokens, outputs, cache) in
            [(1, 1, None), (48, 3, None), (48, 3, Some(0)), (200, 2, Some(400))]
        {
            let mut engine = MockEngine::of(model, Limits { tokens, outputs, ..LIMITS }, cache);
            engine.most_in_flight = most_in_flight;
            let (mut prompt, mut expected) = (vec![], vec![]);
            for round in 0..60 {
                // A short sequence is often continued whole, as a chat is.
                if prompt.len() > 200 || rng.bool() {
                    prompt.truncate(if rng.bool() { 150 } else { rng.usize(..150) });
                }
                prompt.extend((0..rng.usize(1..60)).map(|_| rng.u32(..1000)));
                let adaptation = adaptations[rng.usize(..adaptations.len())];
                // About one token in a hundred is an end token.
                let ending = |how: &mut GenerationConfig| how.end_tokens = (0..10).collect();
                let group = groups[rng.usize(..groups.len())];
                let request =
                    Request { adaptation, group, ..request(&prompt, rng.usize(1..80), ending) };
                let (completion, id) = (alone(&request, window), engine.submit(request));
                prompt.extend(&completion);
                (0..rng.usize(..50)).for_each(|_| engine.step());
                match round % 5 {
                    0 => engine.scheduler.cancel(id),
                    _ => expected.push((id, completion)),
                }
                if round == 40 {
                    let failed = engine.fail();
                    expected.retain(|(id, _)| !failed.contains(id));
                }
            }
            engine.finish();
            for (id, completion) in expected {
                assert_eq!(engine.tokens(id), completion, "{model:?}, steps of {tokens}");
                reused += engine.events[&id][0].cached_tokens;
            }
            let within =
                |batch: &Batch| batch.tokens.len() <= tokens && batch.outputs.len() <= outputs;
            assert!(engine.batches.iter().all(within));
            ahead += engine.steps_planned_ahead();
            preemptions += engine.scheduler.stats().preemptions;
        }
        // Without spare slots, a recurrent model resumes only where a finished sequence ended.
        let least = if model.is_recurrent && model.branch_points == 0 { 0 } else { 500 };
        assert!(
            preemptions > 5 && reused > least,
            "{model:?}: {preemptions} preemptions, {reused} reused"
        );
        assert_eq!(ahead > 100, most_in_flight == 2, "{ahead} steps were planned ahead");
    }
}

#[test]
fn a_draw_depends_on_the_seed_and_the_position_alone() {
    let prompt: Vec<u32> = (0..20).collect();
    let whole = alone(&generate(&prompt, 30), None);
    let resumed = alone(&generate(&[&prompt, &whole[..12]].concat(), 18), None);
    assert_eq!(resumed, whole[12..]);
    for seed in [6, 5 | 1 << 32] {
        assert_ne!(alone(&request(&prompt, 30, |how| how.seed = seed), None), whole);
    }
}

#[test]
fn planning_ahead_wastes_a_row_after_an_end_token_and_none_at_a_limit() {
    let completion = alone(&generate(&[1; 290], 10), None);
    for (end_tokens, max_tokens, count, wasted) in
        [(vec![completion[2]], 8, 3, 1), (vec![], 8, 8, 0), (vec![], 80, 10, 0)]
    {
        let mut engine = MockEngine::new(LIMITS, None, None).overlapping();
        let id = engine.submit(request(&[1; 290], max_tokens, |how| how.end_tokens = end_tokens));
        assert_eq!(engine.finish(), 290 + count - 1 + wasted);
        assert_eq!(
            (&engine.tokens(id)[..], engine.steps_planned_ahead()),
            (&completion[..count], count - 1 + wasted)
        );
    }
}

#[test]
fn nothing_is_planned_ahead_of_a_token_that_a_penalty_needs() {
    let mut engine = MockEngine::new(LIMITS, None, None).overlapping();
    engine.submit(request(&[1], 9, |how| how.processing.presence_penalty = 1.0));
    engine.submit(generate(&[2], 9));
    engine.finish();
    assert_eq!((engine.steps_planned_ahead(), engine.batches.len()), (0, 9));
}

#[test]
fn a_request_waits_for_a_long_prefill_in_flight_that_it_may_share() {
    let mut engine = MockEngine::new(Limits { tokens: 200, ..LIMITS }, None, None).overlapping();
    let [_, second] = [0; 2].map(|_| engine.submit(generate(&[1; 200], 2)));
    engine.finish();
    assert_eq!(engine.events[&second][0].cached_tokens, 192);
}

#[test]
fn a_failure_ends_the_requests_of_both_steps_in_flight_and_no_other() {
    let mut engine = MockEngine::new(Limits { sequences: 2, ..LIMITS }, None, None).overlapping();
    let first = engine.submit(generate(&[1], 1));
    engine.scheduler.plan().unwrap();
    let [second, third] = [2, 3].map(|token| engine.submit(generate(&[token], 4)));
    engine.scheduler.plan().unwrap();
    assert_eq!(engine.scheduler.fail(), [first, second]);
    engine.finish();
    assert_eq!(engine.tokens(third), alone(&generate(&[3], 4), None));
}

#[test]
fn a_long_prompt_takes_a_quarter_of_a_step_beside_answers_and_all_of_it_alone() {
    let mut engine = MockEngine::new(LIMITS, None, None);
    engine.submit(generate(&[2], 2));
    engine.submit(generate(&[1; 100], 1));
    engine.finish();
    let shapes: Vec<_> = engine.batches.iter().map(shape).collect();
    assert_eq!(shapes, [vec![1, 11], vec![1, 11], vec![48], vec![30]]);
}

#[test]
fn prompts_that_outnumber_the_answers_get_whole_steps() {
    let mut engine = MockEngine::new(LIMITS, None, None);
    for request in [generate(&[2], 2), generate(&[1; 20], 1), generate(&[3; 20], 1)] {
        engine.submit(request);
    }
    engine.finish();
    let shapes: Vec<_> = engine.batches.iter().map(shape).collect();
    assert_eq!(shapes, [vec![1, 20, 20], vec![1]]);
}

#[test]
fn a_request_can_be_cancelled_while_queued_prefilling_or_decoding() {
    for steps in [0, 1, 5] {
        let mut engine = MockEngine::new(Limits { sequences: 1, ..LIMITS }, Some(40), None);
        let id = engine.submit(generate(&[1; 100], 50));
        (0..steps).for_each(|_| engine.step());
        engine.scheduler.cancel(id);
        assert_eq!(engine.finish(), 0);
    }
}

#[test]
fn sliding_layers_hold_only_the_pages_that_they_can_see() {
    let mut engine = MockEngine::new(LIMITS, Some(40), None);
    engine.submit(generate(&[1; 200], 90));
    engine.finish();
    let last = engine.batches.last().unwrap();
    let table = last.table(&last.sequences[0], 1);
    let held: Vec<_> = (0..table.len()).filter(|&page| table[page] != NO_PAGE).collect();
    assert_eq!(held, [7, 8, 9], "position 288 sees from 249 on");
}

#[test]
fn a_prompt_computes_only_what_is_not_cached() {
    let first: Vec<u32> = (0..200).collect();
    let edited = |at: usize| [&first[..at], &[999; 5]].concat();
    let next_turn = |window| [&first[..], &alone(&generate(&first, 10), window), &[1, 2]].concat();
    for (window, prompt, cached) in [
        (None, next_turn(None), 209),
        (Some(32), next_turn(Some(32)), 209),
        (None, first.clone(), 192),
        (None, edited(31), 0),
        (None, edited(40), 32),
        (Some(32), edited(170), 160),
        // The five sliding pages have been used again since.
        (Some(32), edited(40), 0),
    ] {
        let mut engine = MockEngine::new(Limits { sequences: 1, ..LIMITS }, window, None);
        engine.submit(generate(&first, 10));
        engine.finish();
        let request = generate(&prompt, 1);
        let (completion, id) = (alone(&request, window), engine.submit(request));
        assert_eq!((engine.finish(), engine.tokens(id)), (prompt.len() - cached, completion));
        assert_eq!(engine.events[&id][0].cached_tokens, cached);
    }
}

#[test]
fn running_requests_hold_one_copy_of_what_they_share() {
    let mut engine = MockEngine::new(LIMITS, None, Some(0));
    (0..3).for_each(|last| _ = engine.submit(generate(&[&[1; 192][..], &[last]].concat(), 20)));
    (0..10).for_each(|_| engine.step());
    let stats = engine.scheduler.stats();
    assert_eq!((stats.running, stats.held_pages, stats.pages), (3, 6 + 3, 10));
}

#[test]
fn pages_are_shared_by_an_adaptations_content_and_not_by_its_place() {
    let (base, adapted) = (Adaptation::BASE, Adaptation::BASE.with_adapter(0, 77));
    for (first, second, cached) in [
        (base, Adaptation::variant(1), 0),
        (base, adapted, 0),
        (adapted, base.with_adapter(0, 78), 0),
        (adapted, Adaptation::variant(1).with_adapter(0, 77), 0),
        (adapted, base.with_adapter(1, 77), 64),
    ] {
        let mut engine = MockEngine::new(LIMITS, None, None);
        let [_, id] = [first, second].map(|adaptation| {
            let id = engine.submit(Request { adaptation, ..generate(&[1; 70], 1) });
            engine.finish();
            id
        });
        assert_eq!(engine.events[&id][0].cached_tokens, cached, "{first:?}, then {second:?}");
    }
}

#[test]
fn adapters_share_a_step_and_skills_take_turns() {
    let mut engine = MockEngine::new(LIMITS, None, None);
    for adaptation in
        [Adaptation::variant(1), Adaptation::BASE, Adaptation::BASE.with_adapter(4, 9)]
    {
        engine.submit(Request { adaptation, ..generate(&[1], 2) });
    }
    engine.finish();
    let adapters: Vec<_> = engine.batches.iter().map(|batch| &batch.adapters[..]).collect();
    assert_eq!(adapters, [&[NO_ADAPTER][..], &[NO_ADAPTER, 4]].repeat(2));
}

#[test]
fn an_answer_ends_at_any_end_token_at_its_limit_or_with_the_context() {
    let completion = alone(&generate(&[1; 290], 10), None);
    for (end_tokens, max_tokens, count, finish) in [
        (vec![4000, completion[2]], 8, 3, Finish::EndToken),
        (vec![], 8, 8, Finish::MaxTokens),
        (vec![], 80, 10, Finish::ContextFull),
    ] {
        let mut engine = MockEngine::new(LIMITS, None, None);
        let id = engine.submit(request(&[1; 290], max_tokens, |how| how.end_tokens = end_tokens));
        engine.finish();
        let finishes: Vec<_> = engine.events[&id].iter().filter_map(|event| event.finish).collect();
        assert_eq!((&engine.tokens(id)[..], finishes), (&completion[..count], vec![finish]));
    }
}

#[test]
fn logits_that_are_not_finite_fail_only_their_own_request() {
    let mut engine = MockEngine::new(LIMITS, None, None);
    let [sound, poisoned] = [1, POISON].map(|token| engine.submit(generate(&[token], 5)));
    engine.finish();
    assert_eq!(engine.tokens(sound), alone(&generate(&[1], 5), None));
    assert!(matches!(engine.events[&poisoned][..], [Event { failed: true, .. }]));
}

#[test]
fn a_guided_request_waits_for_each_mask_while_others_go_on() {
    let mut engine = MockEngine::new(LIMITS, None, None);
    let guided = engine.submit(request(&[1], 5, |how| how.processing.mask = Some(vec![3])));
    engine.submit(generate(&[2], 5));
    (0..2).for_each(|_| engine.step());
    assert!(engine.scheduler.awaits_masks());
    engine.scheduler.guide(guided, vec![vec![12]]);
    engine.step();
    let steps = engine.batches.iter().map(|batch| (batch.outputs.len(), &batch.masks[..]));
    assert_eq!(Vec::from_iter(steps), [(2, &[3][..]), (1, &[]), (2, &[12])]);
}

#[test]
fn penalties_count_the_answer_alone_and_add_to_the_chosen_biases() {
    let mut engine = MockEngine::new(LIMITS, None, None);
    engine.submit(request(&[1, 8], 9, |how| {
        how.processing.biases = [(7, 10.0), (9, -1.0)].into();
        (how.processing.presence_penalty, how.processing.frequency_penalty) = (2.0, 0.5);
    }));
    for token in [7, 3, 7] {
        engine.scheduler.plan();
        engine.scheduler.complete(&[token]);
    }
    let biases =
        engine.scheduler.plan().unwrap().1.biases.iter().map(|bias| (bias.token, bias.amount));
    assert_eq!(Vec::from_iter(biases), [(3, -2.5), (7, 7.0), (9, -1.0)]);
}

#[test]
fn scoring_reports_each_target_from_its_first_position_on() {
    let mut engine = MockEngine::new(LIMITS, None, None);
    let id = engine.submit(score(0..70, 50));
    assert_eq!((engine.finish(), engine.tokens(id)), (69, (51..70).collect()));
}

#[test]
fn requests_that_cannot_be_done_are_refused() {
    let too_long = generate(&[1; 301], 1).check(300, 2000);
    assert!(matches!(too_long, Err(Error::PromptTooLong { tokens: 301, context: 300 })));
    let processed =
        |change: fn(&mut LogitProcessing)| request(&[1], 1, |how| change(&mut how.processing));
    for (request, expected) in [
        (generate(&[], 1), "no tokens"),
        (generate(&[2000], 1), "token 2000"),
        (score([1, 2], 1), "left to score"),
        (processed(|it| it.biases = [(2001, 1.0)].into()), "token 2001"),
        (processed(|it| it.biases = [(1, f32::NAN)].into()), "-100 to 100"),
        (processed(|it| it.biases = (0..1025).map(|id| (id, 1.0)).collect()), "1024"),
        (processed(|it| it.presence_penalty = 2.5), "-2 to 2"),
        (processed(|it| it.repetition = Some(Repetition { penalty: 0.0, window: 1 })), "0.01 to"),
        (
            request(&[1], 1, |how| (how.end_tokens, how.processing.min_tokens) = (vec![2002], 1)),
            "token 2002",
        ),
        (processed(|it| it.mask = Some(vec![1])), "a bit for each"),
    ] {
        let error = request.check(300, 2000).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn a_request_that_sat_out_a_failed_step_goes_on_as_if_there_had_been_none() {
    let mut engine = MockEngine::new(LIMITS, Some(40), None);
    let requests = [0, 1]
        .map(|skill| Request { adaptation: Adaptation::variant(skill), ..generate(&[3; 20], 30) });
    let ids = requests.clone().map(|request| engine.submit(request));
    (0..9).for_each(|_| engine.step());
    let (failing, _) = engine.scheduler.plan().unwrap();
    assert_eq!(engine.scheduler.fail(), [ids[failing]]);
    engine.cache.clear();
    engine.finish();
    assert!(engine.tokens(ids[failing]).len() < 30);
    assert_eq!(engine.tokens(ids[1 - failing]), alone(&requests[1 - failing], Some(40)));
}
