//! Sequences that go on from the prefix cache or after a preemption, in the models whose state is
//! more than a KV cache of full attention.

use quantmill_engine::{
    Adaptation, Engine, EngineConfig, Event, GenerationConfig, LogitProcessing, Request,
    RequestKind,
};
use quantmill_graph::LogitEdits;
use quantmill_models::Head;

use crate::architectures::{assert_matches, config, load, precisions, prompt};
use crate::{DEVICES, assert_close, fixture, scores};

const MODELS: [&str; 10] = [
    "gemma3",
    "gemma4-small",
    "gemma4-moe",
    "gpt-oss",
    "qwen3.5",
    "qwen3.5-moe",
    "qwen3-next",
    "deepseek-v3",
    "lfm3",
    "nemotron-moe",
];

/// Scores a prompt from a position on. Also returns how many of its tokens were cached.
fn score(engine: &mut Engine, prompt: &[u32], from: usize) -> (Vec<f32>, usize) {
    let request = Request::new(prompt.into(), RequestKind::Score { from }, Adaptation::BASE);
    engine.submit(request).unwrap();
    let (mut logits, mut cached) = (vec![], 0);
    while !engine.scheduler().is_idle() {
        cached = engine.step().unwrap().last().map_or(cached, |event| event.cached_tokens);
        logits.extend(engine.scores());
    }
    (logits, cached)
}

#[test]
fn a_cached_prefix_gives_the_logits_of_transformers() {
    let (prompt, first) = (prompt(), 45);
    for (id, device) in DEVICES.iter() {
        for model in MODELS {
            let loaded = load(&fixture(model), device);
            for (precision, tolerance) in precisions(model, device) {
                let what = format!("from a cached prefix on {id}, {precision:?}");
                let mut engine = Engine::new(&loaded, &config(precision)).unwrap();
                let (start, _) = score(&mut engine, &prompt[..=first], 0);
                let (rest, cached) = score(&mut engine, &prompt, first);
                assert!(cached >= 32, "{model} {what}: {cached} tokens were cached");
                assert_matches(model, &[start, rest].concat(), tolerance, &what);
            }
        }
    }
}

/// Makes the engine generate each of `texts` from its first token. Returns the ranking at each
/// position of the last, which is the one that a lack of pages preempts.
fn guided_rankings(engine: &mut Engine, texts: &[Vec<u32>]) -> Vec<Vec<(u32, f32)>> {
    let words = LogitEdits::mask_words(engine.vocabulary());
    let only = |token: u32| {
        Vec::from_iter((0..words as u32).map(|word| u32::from(word == token / 32) << (token % 32)))
    };
    let submit = |text: &Vec<u32>| {
        let generation = GenerationConfig {
            max_tokens: text.len() - 1,
            sampling: GenerationConfig::DEFAULT_SAMPLING,
            seed: 0,
            end_tokens: vec![],
            processing: LogitProcessing {
                mask: Some(only(text[1])),
                ranked: true,
                ..Default::default()
            },
        };
        let kind = RequestKind::Generate(generation);
        engine.submit(Request::new(text[..1].into(), kind, Adaptation::BASE)).unwrap()
    };
    let ids: Vec<_> = texts.iter().map(submit).collect();
    let mut rankings = vec![vec![]; texts.len()];
    while !engine.scheduler().is_idle() {
        let events: Vec<Event> = engine.step().unwrap().to_vec();
        for event in events {
            let index = ids.iter().position(|&id| id == event.request).unwrap();
            rankings[index].push(engine.ranking(&event).collect());
            if let Some(&next) = texts[index].get(rankings[index].len() + 1) {
                engine.scheduler().guide(event.request, vec![only(next)]);
            }
        }
    }
    rankings.pop().unwrap()
}

#[test]
fn a_preempted_sequence_keeps_the_logits_of_transformers() {
    let texts = [vec![5; 60], prompt()];
    for (id, device) in DEVICES.iter() {
        for model in MODELS {
            let loaded = load(&fixture(model), device);
            let vocabulary = loaded.architecture().vocabulary();
            for (precision, tolerance) in precisions(model, device) {
                let what = format!("{model} after a preemption on {id}, {precision:?}");
                let whole = scores(&loaded, &config(precision), &[&texts[1]]).remove(0);
                assert_matches(model, &whole, tolerance, &what);

                let tight =
                    EngineConfig { head: Head::SampleProcessed, sequences: 2, ..config(precision) };
                let mut engine =
                    Engine::new(&loaded, &tight.with_cache_tokens(tight.context)).unwrap();
                let rankings = guided_rankings(&mut engine, &texts);
                assert!(engine.scheduler().stats().preemptions > 0, "{what}");
                assert_eq!(rankings.len() * vocabulary, whole.len(), "{what}");
                let (mut found, mut expected) = (vec![], vec![]);
                for (ranking, logits) in rankings.iter().zip(whole.chunks(vocabulary)) {
                    let log_sum = logits.iter().map(|logit| logit.exp()).sum::<f32>().ln();
                    found.extend(ranking.iter().map(|(_, log_prob)| log_prob + log_sum));
                    expected.extend(ranking.iter().map(|&(token, _)| logits[token as usize]));
                }
                assert_close(&found, &expected, tolerance, &what);
            }
        }
    }
}
