//! The biases that penalties give a row, the defaults of a model's files, and ranked prompts.

use std::collections::BTreeMap;
use std::sync::Arc;

use quantmill_engine::{
    Adaptation, EngineBuilder, EngineConfig, EventKind, Finish, GenerationConfig, Head, Request,
    RequestKind, SamplingOptions,
};
use quantmill_graph::{Limits, LogitBias, LogitEdits};
use quantmill_text::Tokenizer;

use crate::built::{build, config, fixture};
use crate::mock::{LIMITS, MockEngine, alone, generate, request, score, text};

/// Its tokens are bytes.
fn tokenizer() -> Arc<Tokenizer> {
    Arc::new(Tokenizer::from_folder(&fixture("llama")).unwrap())
}

/// The biases of the row after `prompt` and `generated`.
fn biases(generation: GenerationConfig, prompt: &[u32], generated: &[u32]) -> Vec<LogitBias> {
    let mut scheduler = MockEngine::new(Limits { tokens: 300, ..LIMITS }, None, None).scheduler;
    let kind = RequestKind::Generate(generation);
    scheduler.submit(Request::new(prompt.into(), kind, Adaptation::BASE));
    for &token in generated {
        scheduler.plan();
        scheduler.complete(&[token]);
    }
    scheduler.plan().unwrap().1.biases.clone()
}

#[test]
fn a_repetition_penalty_falls_once_on_each_token_of_its_window_the_prompt_included() {
    for (repetition_window, expected) in [
        (None, &[(1, 0.0, 1.5), (3, -1.0, 1.5), (7, -1.0, 1.5), (8, 0.0, 1.5)][..]),
        (Some(4), &[(3, -1.0, 1.5), (7, -1.0, 1.5), (8, 0.0, 1.5)]),
        (Some(1), &[(3, -1.0, 1.0), (7, -1.0, 1.5)]),
    ] {
        let options = SamplingOptions {
            repetition_penalty: Some(1.5),
            repetition_window,
            presence_penalty: Some(1.0),
            ..SamplingOptions::default()
        };
        let found = biases(options.generation(&tokenizer()), &[1, 8, 8], &[7, 3, 7]);
        let found = Vec::from_iter(found.iter().map(|it| (it.token, it.amount, it.penalty)));
        assert_eq!(found, expected);
    }
}

fn dry(options: SamplingOptions, text: &str, generated: usize) -> BTreeMap<String, f32> {
    let tokenizer = tokenizer();
    let tokens = tokenizer.encode_plain(text).unwrap();
    let (prompt, generated) = tokens.split_at(tokens.len() - generated);
    let options = SamplingOptions { dry_multiplier: Some(1.0), dry_base: Some(2.0), ..options };
    let found = biases(options.generation(&tokenizer), prompt, generated);
    found.iter().map(|bias| (tokenizer.decode(&[bias.token]), -bias.amount)).collect()
}

#[test]
fn dry_penalises_what_followed_the_last_tokens_before() {
    let long = "a".repeat(250);
    for (text, breaker, dry_window, expected) in [
        ("abcab", None, None, &[("c", 1.0)][..]),
        ("abcxb", None, None, &[]),
        ("abcdeabcd", None, None, &[("e", 4.0)]),
        ("abcxbcyabc", None, None, &[("x", 2.0), ("y", 1.0)]),
        ("abcxbcyabc", None, Some(9), &[("x", 1.0), ("y", 1.0)]),
        ("a:bcdea:bcd", None, None, &[("e", 2.0)]),
        ("ab:cab:", None, None, &[]),
        ("ab*ab", None, None, &[]),
        ("abcdeabcd", Some("ab"), None, &[("e", 1.0)]),
        ("abcdeabcd", Some("ba"), None, &[("e", 4.0)]),
        (&long, None, None, &[("a", 1e4)]),
    ] {
        let dry_breakers = breaker.map(|text: &str| vec![text.into()]);
        let options = SamplingOptions { dry_breakers, dry_window, ..SamplingOptions::default() };
        let expected = BTreeMap::from_iter(expected.iter().map(|&(it, by)| (it.into(), by)));
        for generated in [0, 4] {
            assert_eq!(dry(options.clone(), text, generated), expected, "{text}");
        }
    }
}

#[test]
fn dry_finds_the_runs_that_a_plain_search_finds() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..50 {
        let text = String::from_iter((0..rng.usize(3..60)).map(|_| rng.char('a'..='b')));
        let mut expected = BTreeMap::<String, f32>::new();
        for end in 1..text.len() {
            let pairs = text[..end].bytes().rev().zip(text.bytes().rev());
            if let Some(excess) = pairs.take_while(|(a, b)| a == b).count().checked_sub(2) {
                let penalty = expected.entry(text[end..=end].into()).or_default();
                *penalty = penalty.max(2_f32.powi(excess as i32)).min(1e4);
            }
        }
        assert_eq!(dry(SamplingOptions::default(), &text, 2), expected, "{text}");
    }
}

#[test]
fn min_tokens_forbids_end_tokens_with_two_steps_in_flight() {
    let mut engine = MockEngine::new(LIMITS, None, None).overlapping();
    engine.submit(request(&[1], 6, |how| {
        (how.end_tokens, how.processing.min_tokens) = (vec![2001, 2000], 3);
    }));
    engine.finish();
    let forbidden = [2000, 2001].map(|token| LogitBias::adding(token, LogitEdits::FORBIDDEN));
    for (step, batch) in engine.batches.iter().enumerate() {
        assert_eq!(batch.biases, if step < 3 { &forbidden[..] } else { &[] });
    }
    assert_eq!(engine.steps_planned_ahead(), 5);
}

#[test]
fn min_tokens_gives_way_to_a_grammar_that_has_ended() {
    for (mask, forbidden) in [(0b110, 1), (0b100, 0)] {
        let mut generation = SamplingOptions::default().generation(&tokenizer());
        generation.end_tokens = vec![2];
        (generation.processing.min_tokens, generation.processing.mask) = (5, Some(vec![mask]));
        assert_eq!(biases(generation, &[1], &[]).len(), forbidden);
    }
}

#[test]
fn a_ranked_prompt_has_an_event_for_each_token_and_then_its_own_completion() {
    for (tokens, max_tokens) in [(70, 5), (70, 0), (1, 2), (1, 0)] {
        let (mut engine, prompt) =
            (MockEngine::new(LIMITS, None, None).overlapping(), text(0, tokens));
        engine.complete(generate(&prompt, max_tokens));
        let id =
            engine.submit(request(&prompt, max_tokens, |how| how.processing.ranks_prompt = true));
        engine.finish();
        let last = if max_tokens == 0 { EventKind::Empty } else { EventKind::Sampled };
        let kinds = [vec![EventKind::Prompt; tokens - 1], vec![last; max_tokens.max(1)]].concat();
        let events = &engine.events[&id];
        assert_eq!(Vec::from_iter(events.iter().map(|event| event.kind)), kinds);
        assert_eq!(events.iter().position(|event| event.finish.is_some()), Some(kinds.len() - 1));
        assert_eq!(events[kinds.len() - 1].finish, Some(Finish::MaxTokens));
        let completion = alone(&generate(&prompt, max_tokens), None);
        assert_eq!(engine.tokens(id), [&prompt[1..], &completion].concat());
    }
}

#[test]
fn a_ranked_prompt_has_the_log_probabilities_that_scoring_gives() {
    let prompt = Vec::from_iter((0..100).map(|at| at * at % 47));
    let engine = |head| build("qwen3.5", EngineConfig { head, ..config(8) }, None).engine;
    let (mut scoring, mut expected) = (engine(Head::LogProb), vec![]);
    scoring.submit(score(prompt.clone(), 0)).unwrap();
    while !scoring.scheduler().is_idle() {
        scoring.step().unwrap();
        expected.extend_from_slice(scoring.scores());
    }
    let (mut ranking, mut found) = (engine(Head::SampleProcessed), vec![]);
    ranking.submit(request(&prompt, 0, |how| how.processing.ranks_prompt = true)).unwrap();
    while !ranking.scheduler().is_idle() {
        let events = ranking.step().unwrap().to_vec();
        let events = events.iter().filter(|event| event.kind == EventKind::Prompt);
        found.extend(events.map(|event| Vec::from_iter(ranking.ranking(event))));
    }
    assert_eq!(found.len(), 99);
    for ((ranks, &token), expected) in found.iter().zip(&prompt[1..]).zip(expected) {
        assert!(ranks[0].0 == token && (ranks[0].1 - expected).abs() < 1e-3, "{ranks:?}");
        assert!(ranks.len() == 21 && ranks[1].1 >= ranks[0].1);
    }
}

#[test]
fn a_models_valid_defaults_lie_beneath_the_users() {
    let folder = tempfile::tempdir().unwrap();
    for name in ["config.json", "model.safetensors"] {
        std::fs::copy(fixture("llama").join(name), folder.path().join(name)).unwrap();
    }
    let stated = r#"{"temperature": 0.5, "top_k": -1, "top_p": 7, "min_p": null,
                     "repetition_penalty": 1.25}"#;
    std::fs::write(folder.path().join("generation_config.json"), stated).unwrap();
    let builder = EngineBuilder::open(folder.path(), None).unwrap();
    assert_eq!(builder.warnings, ["the model's default `top_p`, 7, is not valid and is not used"]);
    let user = SamplingOptions { temperature: Some(0.0), min_p: Some(0.1), ..Default::default() };
    assert_eq!(
        user.clone().or(&builder.sampling),
        SamplingOptions { top_k: Some(0), repetition_penalty: Some(1.25), ..user }
    );
    assert_eq!(builder.sampling.temperature, Some(0.5));
}
