//! Tiny real models under ever less memory, with processors standing in for GPUs.

use std::num::NonZeroUsize;
use std::sync::Arc;

use quantmill_cpu::Cpu;
use quantmill_engine::{Draft, Engine, EngineBuilder, EngineConfig, Error, Head, Request};
use quantmill_graph::Device;

use crate::built::{config, fixture};
use crate::mock::request;

/// The last of several is the host.
fn devices(count: usize) -> Vec<Arc<dyn Device>> {
    (0..count).map(|_| Arc::new(Cpu::new(Some(NonZeroUsize::MIN)).unwrap()) as _).collect()
}

fn small_config() -> EngineConfig {
    let config = EngineConfig { head: Head::SampleProcessed, context: 96, ..config(2) };
    EngineConfig { step_tokens: Some(16), branch_points: Some(5), draft: Draft::Ngram, ..config }
        .with_cache_tokens(288)
}

/// Runs two requests at once, one with a penalty and any adapter, and then both again from the prefix
/// cache. Gives each token with its request and the count of cached tokens, and its log-probability.
fn exercise(engine: &mut Engine, adapter: Option<&str>) -> Vec<((usize, u32, usize), f32)> {
    let mut results = vec![];
    for _ in 0..2 {
        let ids = [0, 1].map(|name| {
            let prompt = Vec::from_iter((0..75).map(|at| (name + at * at) % 7));
            let request = request(&prompt, 10, |how| {
                (how.sampling.temperature, how.processing.ranked) = (1.0, true);
                how.processing.frequency_penalty = name as f32;
            });
            let adaptation = engine.adaptation(None, adapter.filter(|_| name == 1)).unwrap();
            engine.submit(Request { adaptation, ..request }).unwrap()
        });
        while !engine.scheduler().is_idle() {
            for event in engine.step().unwrap().to_vec() {
                let (token, log_prob) = engine.ranking(&event).next().unwrap();
                let name = usize::from(event.request == ids[1]);
                results.push(((name, token, event.cached_tokens), log_prob));
            }
        }
    }
    results
}

#[test]
fn every_placement_gives_the_results_of_one_device_and_stays_within_the_limit() {
    for (model, adapter, count, kinds) in [
        ("llama", Some("llama-own-head"), 2, &["the weights of 1", "the caches of 1"][..]),
        ("granite-moe", Some("granite-stacks"), 2, &["the experts of 1", "the other weights"]),
        (
            "qwen3.5-moe",
            None,
            3,
            &["; cpu holds 1 layer and the head", "the experts of", "the caches of 1"],
        ),
        ("gemma4-small", Some("gemma4-linear"), 3, &["the lookup tables", "the weights of"]),
    ] {
        let mut builder = EngineBuilder::open(&fixture(model), None).unwrap();
        if let Some(name) = adapter {
            builder.add_adapter(name, &fixture("adapters").join(name), 1.0).unwrap();
        }
        let (devices, config) = (devices(count), small_config());
        let mut alone = builder.build(&config, Arc::clone(&devices[0]), |_| {}).unwrap();
        let expected = exercise(&mut alone.engine, adapter);
        assert!(expected.iter().any(|((.., cached), _)| *cached > 0), "{model}");

        let (mut limit, mut seen) = (alone.memory.total().0 - 1, Vec::<String>::new());
        let refusal = loop {
            builder.memory_limit = Some(limit);
            let placement = match builder.place(&[config], &devices) {
                Ok(placement) => placement,
                Err(refusal) => break refusal,
            };
            let line = placement.to_string();
            let is_gpu = |contents: &str| {
                !contents.contains("the weights of") && !contents.contains("experts")
            };
            let gpus = placement.shares.iter().take(count - 1).filter(|it| is_gpu(&it.contents));
            let largest = gpus.map(|share| share.bytes).max().unwrap();
            assert!(largest <= limit, "{line}");
            // The next limit is the highest that this placement does not fit in.
            limit = (largest + largest / 64 - 1).min(limit - 1);

            let mut engine = builder.build_placed(placement, |_| {}).unwrap().engine;
            let found = exercise(&mut engine, adapter);
            assert_eq!(found.len(), expected.len(), "{model}: {line}");
            for (found, expected) in found.iter().zip(&expected) {
                assert!(
                    found.0 == expected.0 && (found.1 - expected.1).abs() < 1e-4,
                    "{model}: {line}"
                );
            }
            seen.push(line);
        };
        assert!(matches!(refusal, Error::DoesNotFit { .. }), "{refusal}");
        for kind in kinds {
            assert!(seen.iter().any(|line| line.contains(kind)), "no `{kind}` in {seen:#?}");
        }
    }
}

#[test]
fn a_model_that_fits_on_the_one_gpu_is_not_spread() {
    let (builder, devices) = (EngineBuilder::open(&fixture("llama"), None).unwrap(), devices(2));
    let placement = builder.place(&[small_config()], &devices).unwrap();
    assert!(Arc::ptr_eq(&placement.device, &devices[0]));
    assert_eq!(placement.to_string(), "cpu holds everything");
}
