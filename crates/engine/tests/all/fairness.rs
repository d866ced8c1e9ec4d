//! How groups of requests share places, pages and steps.

use quantmill_engine::{Request, RequestGroup, RequestId};
use quantmill_graph::Limits;

use crate::mock::{MockEngine, Model, alone, generate, request, shape, text};

const SERVER: Limits = Limits { tokens: 128, sequences: 32, outputs: 32, images: 0, context: 4096 };

/// An engine of each kind: with one and two steps in flight, and with and without recurrent state.
fn engines(limits: Limits, cache_tokens: Option<usize>) -> impl Iterator<Item = MockEngine> {
    let recurrent = Model { is_recurrent: true, branch_points: 8, window: None, drafting: 0 };
    [Model::default(), recurrent].into_iter().flat_map(move |model| {
        let engine = || MockEngine::of(model, limits, cache_tokens);
        [engine(), engine().overlapping()]
    })
}

fn steps_to_first_token(engine: &mut MockEngine, id: RequestId) -> usize {
    (1..).find(|_| (engine.step(), engine.events.contains_key(&id)).1).unwrap()
}

fn choices(prompt: &[u32], count: u64, max_tokens: usize) -> Vec<Request> {
    let group = RequestGroup::unique();
    let choice = |seed| Request { group, ..request(prompt, max_tokens, |how| how.seed = seed) };
    (0..count).map(choice).collect()
}

#[test]
fn a_short_chat_starts_at_once_behind_long_prompts_even_if_one_starts_like_it() {
    for chat in [text(9, 20), [text(2, 70), text(9, 20)].concat()] {
        for mut engine in engines(SERVER, None) {
            let long = [1, 2].map(|name| engine.submit(generate(&text(name, 3000), 1)));
            (0..2).for_each(|_| engine.step());
            let id = engine.submit(generate(&chat, 1));
            assert!(steps_to_first_token(&mut engine, id) <= 2 + chat.len() / 32);
            engine.finish();
            assert!(long.iter().all(|&id| engine.tokens(id).len() == 1));
        }
    }
}

#[test]
fn only_the_step_that_answers_a_short_chat_beside_a_long_prompt_is_short() {
    let mut engine = MockEngine::new(SERVER, None, None);
    engine.submit(generate(&text(0, 404), 1));
    engine.step();
    engine.submit(generate(&text(1, 12), 1));
    engine.finish();
    let shapes = Vec::from_iter(engine.batches.iter().map(shape));
    assert_eq!(shapes, [vec![128], vec![12, 20], vec![128], vec![128]]);
}

#[test]
fn the_next_turn_of_a_long_chat_counts_as_short() {
    for mut engine in engines(SERVER, None) {
        engine.submit(generate(&text(1, 3000), 1));
        engine.finish();
        engine.submit(generate(&text(2, 2000), 1));
        let id = engine.submit(generate(&[text(1, 3000), text(3, 5)].concat(), 1));
        assert_eq!(steps_to_first_token(&mut engine, id), 1);
    }
}

#[test]
fn a_long_prompt_keeps_half_of_each_step_under_a_flood_of_short_ones() {
    let mut engine = MockEngine::new(SERVER, None, None);
    let long = engine.submit(generate(&text(0, 1280), 1));
    for step in 0..20 {
        (1..=4).for_each(|name| _ = engine.submit(generate(&text(4 * step + name, 30), 1)));
        engine.step();
    }
    assert_eq!(engine.tokens(long).len(), 1);
}

#[test]
fn prompts_of_one_length_fill_whole_steps_one_after_another() {
    for (count, tokens, expected) in [
        (1, 1280, vec![vec![128]; 10]),
        (3, 256, vec![vec![128]; 6]),
        (32, 32, vec![vec![32; 4]; 8]),
    ] {
        let mut engine = MockEngine::new(SERVER, None, None).overlapping();
        (0..count).for_each(|name| _ = engine.submit(generate(&text(name, tokens), 1)));
        engine.finish();
        assert_eq!(Vec::from_iter(engine.batches.iter().map(shape)), expected);
    }
}

#[test]
fn a_short_chat_takes_a_place_from_128_choices_and_changes_none_of_them() {
    let requests = choices(&text(0, 100), 128, 20);
    let expected = Vec::from_iter(requests.iter().map(|request| alone(request, None)));
    // The smaller cache runs out of pages before the places run out.
    for (context, cache_tokens) in [(4096, None), (320, Some(0))] {
        for mut engine in engines(Limits { context, ..SERVER }, cache_tokens) {
            let ids = Vec::from_iter(requests.iter().map(|it| engine.submit(it.clone())));
            (0..12).for_each(|_| engine.step());
            let chat = engine.submit(generate(&text(9, 20), 1));
            assert!(steps_to_first_token(&mut engine, chat) <= 3);
            engine.finish();
            assert_eq!(Vec::from_iter(ids.iter().map(|&id| engine.tokens(id))), expected);
        }
    }
}

#[test]
fn choices_compute_their_prompt_once() {
    let mut engine = MockEngine::new(SERVER, None, None).overlapping();
    choices(&text(0, 100), 32, 1).into_iter().for_each(|choice| _ = engine.submit(choice));
    assert_eq!(engine.finish(), 96 + 32 * 4);
}

#[test]
fn two_groups_come_to_share_the_places_equally_and_then_leave_each_other_alone() {
    let mut engine = MockEngine::new(SERVER, None, None).overlapping();
    let groups = [0, 1].map(|name| {
        let ids = choices(&text(name, 5), 64, 100).into_iter().map(|it| engine.submit(it));
        let ids = Vec::from_iter(ids);
        (0..6).for_each(|_| engine.step());
        ids
    });
    engine.events.clear();
    (0..20).for_each(|_| engine.step());
    let active = |ids: Vec<_>| ids.iter().filter(|id| engine.events.contains_key(id)).count();
    assert_eq!((groups.map(active), engine.scheduler.stats().preemptions), ([16, 16], 16));
}

#[test]
fn with_one_place_a_chat_comes_before_the_second_choice_of_another_request() {
    let mut engine = MockEngine::new(Limits { sequences: 1, outputs: 1, ..SERVER }, None, None);
    choices(&text(0, 5), 128, 10).into_iter().for_each(|choice| _ = engine.submit(choice));
    let chat = engine.submit(generate(&text(9, 20), 1));
    assert_eq!(steps_to_first_token(&mut engine, chat), 11);
}

#[test]
fn short_chats_overtake_a_prompt_that_waits_for_pages_but_cannot_starve_it() {
    let mut engine = MockEngine::new(Limits { context: 1024, ..SERVER }, None, Some(0));
    engine.submit(generate(&text(0, 600), 30));
    let blocked = engine.submit(generate(&text(1, 1000), 1));
    let chat = engine.submit(generate(&text(2, 20), 1));
    assert_eq!(steps_to_first_token(&mut engine, chat), 1);
    for name in 3..100 {
        engine.submit(generate(&text(name, 20), 5));
        engine.step();
    }
    assert_eq!(engine.tokens(blocked).len(), 1);
}
