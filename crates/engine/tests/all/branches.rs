//! What the prefix cache keeps for recurrent and sliding layers.

use quantmill_engine::{Adaptation, CacheScope, Request};
use quantmill_graph::Limits;

use crate::mock::{LONG, MockEngine, Model, alone, generate, request, score, shape, text};

fn recurrent(branch_points: usize) -> Model {
    Model { window: None, is_recurrent: true, branch_points, drafting: 0 }
}

fn sliding(branch_points: usize) -> Model {
    Model { window: Some(64), is_recurrent: false, branch_points, drafting: 0 }
}

fn shapes(engine: &MockEngine) -> Vec<Vec<usize>> {
    engine.batches.iter().map(shape).collect()
}

#[test]
fn a_chat_computes_only_the_last_reply_and_the_new_message_though_reasoning_is_dropped() {
    const THINK: [u32; 4] = [1001, 1002, 1003, 1002];
    let mut rng = fastrand::Rng::with_seed(3);
    let both = Model { window: Some(64), ..recurrent(3) };
    for model in [recurrent(1), recurrent(3), sliding(1), both] {
        for most_in_flight in [1, 2] {
            let mut engine = MockEngine::of(model, Limits { tokens: 64, ..LONG }, None);
            engine.most_in_flight = most_in_flight;
            let mut history = text(0, 100);
            for turn in 0..10 {
                let seen = if turn == 0 { 0 } else { history.len() };
                let longest = if rng.bool() { 8 } else { 150 };
                history.extend(text(turn, rng.usize(2..longest)));
                let (_, cached) = engine.complete(generate(&[&history[..], &THINK].concat(), 100));
                assert!(cached + 64 >= seen, "{model:?}, turn {turn}: {cached} of {seen}");
            }
        }
    }
}

#[test]
fn a_shared_system_prompt_gets_a_snapshot_from_the_second_request() {
    let mut engine = MockEngine::of(recurrent(3), LONG, None);
    let prompt = |user| [text(0, 300), text(user, 200)].concat();
    let cached = [1, 2, 3, 4, 5, 6].map(|user| engine.complete(generate(&prompt(user), 5)).1);
    assert_eq!(cached, [0, 0, 288, 288, 288, 288]);
}

#[test]
fn a_prefill_is_split_only_with_a_spare_slot_and_for_more_than_two_pages() {
    for (branch_points, tokens, expected) in
        [(0, 500, &[500][..]), (1, 500, &[480, 20]), (1, 490, &[448, 42]), (1, 64, &[64])]
    {
        let mut engine = MockEngine::of(recurrent(branch_points), LONG, None);
        engine.complete(generate(&text(0, tokens), 1));
        assert_eq!(shapes(&engine).concat(), expected);
    }
}

#[test]
fn without_spare_slots_each_finished_sequence_can_still_be_continued() {
    for tokens in [64, 70] {
        let limits = Limits { sequences: 3, outputs: 3, ..LONG };
        let mut engine = MockEngine::of(recurrent(0), limits, None).overlapping();
        let [_, continued] = [tokens, tokens + 1].map(|tokens| {
            let ids = [0, 1, 2].map(|name| engine.submit(generate(&text(name, tokens), 1)));
            engine.finish();
            ids
        });
        assert_eq!(continued.map(|id| engine.events[&id][0].cached_tokens), [tokens; 3]);
    }
}

#[test]
fn a_wasted_row_moves_the_last_snapshot_past_the_end_token() {
    let prompt = text(0, 40);
    let end = alone(&generate(&prompt, 5), None)[4];
    for (most_in_flight, expected) in [(1, 44), (2, 45)] {
        let mut engine = MockEngine::of(recurrent(0), LONG, None);
        engine.most_in_flight = most_in_flight;
        let (reply, _) = engine.complete(request(&prompt, 50, |how| how.end_tokens = vec![end]));
        let next_turn = [&prompt[..], &reply, &[1, 2]].concat();
        assert_eq!(engine.complete(generate(&next_turn, 5)).1, expected);
    }
}

#[test]
fn requests_that_share_a_snapshot_each_get_a_slot_to_write() {
    let limits = Limits { sequences: 4, outputs: 4, ..LONG };
    let mut engine = MockEngine::of(recurrent(1), limits, None).overlapping();
    let request = |last| generate(&[&text(0, 200)[..], &[last]].concat(), 20);
    engine.complete(request(0));
    let ids = [1, 2, 3, 4].map(|last| (last, engine.submit(request(last))));
    engine.finish();
    for (last, id) in ids {
        assert_eq!(engine.tokens(id), alone(&request(last), None));
        assert_eq!(engine.events[&id][0].cached_tokens, 160);
    }
}

#[test]
fn equal_prompts_that_arrive_together_are_computed_once_up_to_the_snapshot() {
    let limits = Limits { sequences: 3, outputs: 3, ..LONG };
    let mut engine = MockEngine::of(recurrent(3), limits, None).overlapping();
    let ids = [0; 3].map(|_| engine.submit(generate(&text(0, 700), 2)));
    engine.finish();
    assert_eq!(ids.map(|id| engine.events[&id][0].cached_tokens), [0, 672, 672]);
}

#[test]
fn snapshots_stay_within_their_scope_and_their_adaptation() {
    let (base, scope) = (Adaptation::BASE, CacheScope::default());
    for (adaptation, scope, expected) in [
        (base, scope, 160),
        (base, scope.child("other"), 0),
        (base.with_adapter(0, 7), scope, 0),
        (Adaptation::variant(1), scope, 0),
    ] {
        let mut engine = MockEngine::of(recurrent(4), LONG, None);
        engine.complete(generate(&text(0, 200), 3));
        let again = Request { adaptation, scope, ..generate(&text(0, 200), 3) };
        assert_eq!(engine.complete(again).1, expected);
    }
}

#[test]
fn scoring_resumes_from_a_snapshot_before_its_first_position() {
    let mut engine = MockEngine::of(recurrent(2), LONG, None);
    let rows = [1, 2].map(|ending| {
        engine.submit(score([text(0, 200), text(ending, 10)].concat(), 199));
        engine.finish()
    });
    assert_eq!(rows, [209, 209 - 160]);
}

#[test]
fn snapshots_are_evicted_least_recently_used_first() {
    // Each request leaves two snapshots in the five slots, of which it needs the first again.
    for (names, expected) in [([0, 1, 2, 3], 0), ([0, 1, 0, 2], 64)] {
        let mut engine = MockEngine::of(recurrent(4), LONG, None);
        names.into_iter().for_each(|name| _ = engine.complete(generate(&text(name, 100), 1)));
        assert_eq!(engine.complete(generate(&text(0, 100), 1)).1, expected);
    }
}

#[test]
fn the_windows_of_branch_points_outlast_other_sliding_pages() {
    // Each request passes through 16 sliding pages, and leaves 4 that a branch point needs.
    let limits = Limits { tokens: 64, sequences: 4, context: 4096, ..LONG };
    for (branch_points, expected) in [(0, 0), (9, 480)] {
        let mut engine = MockEngine::of(sliding(branch_points), limits, None);
        (0..10).for_each(|name| _ = engine.complete(generate(&text(name, 500), 5)));
        assert_eq!(engine.complete(generate(&text(0, 500), 5)).1, expected);
    }
}

#[test]
fn any_sliding_page_can_be_resumed_from_while_there_is_room() {
    let mut engine = MockEngine::of(sliding(8), Limits { tokens: 64, ..LONG }, None);
    engine.complete(generate(&text(0, 500), 5));
    engine.complete(generate(&text(1, 500), 5));
    assert_eq!(engine.complete(generate(&[text(0, 200), text(2, 9)].concat(), 5)).1, 192);
}
