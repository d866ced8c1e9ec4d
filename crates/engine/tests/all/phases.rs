//! Scheduling for a device that has other kernels for prompts than for generated tokens.

use quantmill_engine::{Adaptation, Phases, Request};
use quantmill_graph::Phase;

use crate::mock::{LIMITS, LONG, MockEngine, Model, alone, generate, text};

#[test]
fn a_row_keeps_its_phase_under_load_and_after_a_preemption() {
    // A whole number of pages would hide a chunk that runs past the prompt's end.
    const PROMPT: usize = 49;
    for (window, is_recurrent) in [(None, false), (Some(40), false), (None, true)] {
        for phases in [Phases::Apart, Phases::ApartInCache] {
            let model = Model { window, is_recurrent, ..Model::default() };
            let mut engine = MockEngine::of(model, LIMITS, Some(LIMITS.context))
                .overlapping()
                .with_phases(phases);
            let requests = Vec::from_iter((1..6).map(|name| generate(&text(name, PROMPT), 200)));
            let ids = Vec::from_iter(requests.iter().map(|it| engine.submit(it.clone())));
            engine.finish();
            for (request, id) in requests.iter().zip(ids) {
                assert_eq!(engine.tokens(id), alone(request, window));
            }
            let mut has_replayed = false;
            for batch in &engine.batches {
                for sequence in &batch.sequences {
                    let is_prompt = batch.phase.unwrap() == Phase::Prefill;
                    assert_eq!(
                        [sequence.position < PROMPT, sequence.end() <= PROMPT],
                        [is_prompt; 2]
                    );
                    has_replayed |= !is_prompt && sequence.rows.len() > 1;
                }
            }
            assert!(has_replayed && engine.steps_planned_ahead() > 0, "{model:?}");
        }
    }
}

#[test]
fn prompts_and_generated_tokens_take_turns_in_each_variant() {
    let mut engine = MockEngine::new(LIMITS, None, None).with_phases(Phases::Apart);
    engine.submit(generate(&text(1, 2), 50));
    engine.submit(Request { adaptation: Adaptation::variant(1), ..generate(&text(2, 2), 50) });
    (0..4).for_each(|_| engine.step());
    engine.submit(generate(&text(3, 200), 1));
    (0..12).for_each(|_| engine.step());
    // Every other step is the second variant's.
    let phases = engine.batches[5..].iter().step_by(2).map(|batch| batch.phase.unwrap());
    assert_eq!(Vec::from_iter(phases), [Phase::Prefill, Phase::Decode].repeat(3));
}

#[test]
fn a_reply_serves_as_a_prompt_unless_its_bits_must_be_a_prompts() {
    for (phases, cached) in [(Phases::Apart, 139), (Phases::ApartInCache, 64)] {
        let mut engine = MockEngine::new(LONG, None, None).with_phases(phases);
        let (reply, _) = engine.complete(generate(&text(1, 70), 70));
        let chat = [text(1, 70), reply, text(2, 9)].concat();
        assert_eq!(engine.complete(generate(&chat, 1)).1, cached, "{phases:?}");
    }
}
