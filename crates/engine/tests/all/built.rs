//! Engines over tiny real models with recurrent or sliding layers, on the CPU.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use quantmill_cpu::Cpu;
use quantmill_engine::{
    BuiltEngine, Engine, EngineBuilder, EngineConfig, Event, Head, Precision, Request,
};

use crate::mock::request;

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../quantmill/tests/fixtures").join(name)
}

pub fn config(sequences: usize) -> EngineConfig {
    EngineConfig { sequences, ..EngineConfig::new(Head::Sample, Precision::Exact, 256) }
}

pub fn build(model: &str, config: EngineConfig, memory_limit: Option<usize>) -> BuiltEngine {
    let builder = EngineBuilder::open(&fixture(model), None).unwrap();
    let device = Arc::new(Cpu::new(Some(NonZeroUsize::MIN)).unwrap());
    EngineBuilder { memory_limit, ..builder }.build(&config, device, |_| {}).unwrap()
}

/// A prompt of 150 tokens, which differs from those of other names from the first on.
fn prompt(name: u32) -> Request {
    let tokens = Vec::from_iter((0..150).map(|at| (name + at * at) % 47));
    request(&tokens, 30, |how| how.sampling.temperature = 1.0)
}

/// The completion, and how much of the prompt was cached.
pub fn complete(engine: &mut Engine, request: Request, is_profiled: bool) -> (Vec<u32>, usize) {
    engine.submit(request).unwrap();
    let mut events: Vec<Event> = vec![];
    while !engine.scheduler().is_idle() {
        let step = if is_profiled { engine.profiled_step(&mut vec![]) } else { engine.step() };
        events.extend(step.unwrap());
    }
    (events.iter().map(|event| event.token).collect(), events[0].cached_tokens)
}

#[test]
fn neither_a_snapshot_nor_a_profile_changes_a_recurrent_completion() {
    let without_snapshots = EngineConfig { branch_points: Some(0), ..config(1) };
    let (expected, _) =
        complete(&mut build("qwen3.5", without_snapshots, None).engine, prompt(0), false);
    for is_profiled in [false, true] {
        let mut engine = build("qwen3.5", config(1), None).engine;
        for cached in [0, 128, 128] {
            assert_eq!(complete(&mut engine, prompt(0), is_profiled), (expected.clone(), cached));
        }
    }
}

#[test]
fn a_server_keeps_a_prompt_cached_through_many_other_requests() {
    for model in ["mellum", "qwen3.5"] {
        let mut engine = build(model, config(16), None).engine;
        let (expected, _) = complete(&mut engine, prompt(0), false);
        (1..16).for_each(|name| _ = complete(&mut engine, prompt(name), false));
        assert_eq!(complete(&mut engine, prompt(0), false), (expected, 128), "{model}");
    }
}

#[test]
fn the_estimate_counts_exactly_the_state_that_is_allocated() {
    for model in ["gemma4-small", "qwen3.5"] {
        let BuiltEngine { engine, memory, .. } = build(model, config(3), None);
        let caches = engine.program().kv_cache_owners().map(|op| &op.layer.cache);
        let kv_cache = caches.map(|it| it.keys.spec().bytes() + it.values.spec().bytes()).sum();
        let state = engine.program().recurrent_states().map(|it| it.tensor.spec().bytes()).sum();
        assert_eq!((memory.kv_cache.0, memory.state.0), (kv_cache, state), "{model}");
    }
}

#[test]
fn fewer_sequences_run_at_once_if_their_slots_do_not_fit() {
    let limit = 2 * build("qwen3.5", config(1), None).memory.total().0;
    let BuiltEngine { engine, memory, .. } = build("qwen3.5", config(1000), Some(limit));
    assert!(memory.total().0 <= limit && (2..1000).contains(&engine.limits().sequences));
}
