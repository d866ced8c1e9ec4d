//! Drafting models on tiny real targets: their drafts are PyTorch's, and change no completion.

use std::collections::BTreeMap;
use std::error::Error;
use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::Arc;

use quantmill_cpu::Cpu;
use quantmill_engine::{
    Draft, DraftCounts, Engine, EngineBuilder, EngineConfig, Head, Request, RequestId,
    drafters_beside, rank_drafters,
};
use quantmill_files::{Metadata, ModelFiles};
use quantmill_graph::{Device, LogitEdits, Oracle};
use quantmill_models::{LoadedModel, Shortlist};
use serde_json::Value;

use crate::built::{complete, config, fixture};
use crate::mock::request;
use crate::speculation::finish;

const TRAINED: &str = "drafters/qwen3.5";

/// A target with the drafter that is named, or else with the one that is found for it.
fn open(target: &str, drafter: Option<&str>) -> EngineBuilder {
    let mut builder = EngineBuilder::open(&fixture(target), None).unwrap();
    drafter.into_iter().for_each(|name| builder.add_drafter(&fixture(name)).unwrap());
    builder.find_drafter(Draft::Model, || drafters_beside(&fixture(target))).unwrap();
    builder
}

fn cpu() -> Arc<dyn Device> {
    Arc::new(Cpu::new(Some(NonZeroUsize::MIN)).unwrap())
}

fn on_cpu(builder: &EngineBuilder) -> LoadedModel {
    builder.load_weights(cpu(), |_| {}).unwrap()
}

fn three_drafts(config: EngineConfig) -> EngineConfig {
    EngineConfig { draft: Draft::Model, draft_tokens: Some(3), ..config }
}

/// What `tools/fixtures/drafter_fixtures.py` found.
struct Reference {
    prompt: Vec<u32>,
    completion: Vec<u32>,
    /// After each token of the completion.
    drafts: Vec<Vec<u32>>,
}

impl Reference {
    fn of(name: &str) -> Self {
        let path = fixture("drafters").join(name).join("drafts.json");
        let json: Value = quantmill_files::read_json(&path).unwrap();
        let ids = |list: &Value| serde_json::from_value(list.clone()).unwrap();
        let drafts = json["drafts"].as_array().unwrap().iter().map(ids).collect();
        Self { prompt: ids(&json["prompt"]), completion: ids(&json["completion"]), drafts }
    }

    /// Runs it beside another request. It is guided by masks that allow only its completion, and so
    /// shows its drafts.
    fn check(&self, engine: &mut Engine, what: &str) {
        let (length, words) = (self.completion.len(), LogitEdits::mask_words(engine.vocabulary()));
        let mask = |at: usize| {
            let token = self.completion[at.min(length - 1)] as usize;
            Vec::from_iter((0..words).map(|word| u32::from(word == token / 32) << (token % 32)))
        };
        let guided = request(&self.prompt, length + 4, |it| it.processing.mask = Some(mask(0)));
        engine.submit(request(&self.prompt[5..], 25, |_| {})).unwrap();
        let (id, mut tokens, mut compared) = (engine.submit(guided).unwrap(), vec![], 0);
        while tokens.len() < length {
            for event in engine.step().unwrap().to_vec().into_iter().filter(|it| it.request == id) {
                tokens.push(event.token);
                let Some(drafts) = event.to_guide else { continue };
                if let Some(expected) = self.drafts.get(tokens.len() - 1) {
                    let (found, at) = (drafts.tokens(), tokens.len());
                    assert_eq!(found, &expected[..found.len()], "{what}, after token {at}");
                    compared += usize::from(found.len() == expected.len());
                }
                engine.scheduler().guide(id, (tokens.len()..).take(4).map(mask).collect());
            }
        }
        engine.scheduler().cancel(id);
        assert!(tokens.starts_with(&self.completion) && compared >= length / 5, "{what}");
    }
}

#[test]
fn drafts_are_those_of_pytorch_from_every_kind_of_file() {
    for (name, target, drafter) in [
        ("qwen3.5", TRAINED, None),
        ("qwen3.5-moe", "drafters/qwen3.5-moe", None),
        ("qwen3.5-moe", "drafters/qwen3.5-moe/model.gguf", None),
        ("qwen3.5-moe", "drafters/qwen3.5-moe/apart/tiny-BF16.gguf", None),
        ("glm4-moe", "drafters/glm4-moe", None),
        ("glm4-moe", "drafters/glm4-moe/model.gguf", None),
        ("glm4-moe-lite", "drafters/glm4-moe-lite", None),
        ("glm4-moe-lite", "drafters/glm4-moe-lite/model.gguf", None),
        ("nemotron", "drafters/nemotron", None),
        ("nemotron", "drafters/nemotron/model.gguf", None),
        ("gemma4-small", "gemma4-small", Some("drafters/gemma4-small")),
        ("gemma4-unified", "gemma4-unified", Some("drafters/gemma4-unified")),
        ("gemma4-unified", "gemma4-unified", Some("drafters/gemma4-unified/mtp-model.gguf")),
    ] {
        // The prompt takes several steps, and the second time comes from the prefix cache.
        let config =
            EngineConfig { head: Head::SampleProcessed, step_tokens: Some(40), ..config(8) };
        let mut engine =
            Engine::new(&on_cpu(&open(target, drafter)), &three_drafts(config)).unwrap();
        (0..2).for_each(|_| Reference::of(name).check(&mut engine, target));
    }
}

#[test]
fn a_converted_hybrid_lists_the_sizes_of_its_mtp_block_as_llama_cpp_does() {
    let (source, file) = (open("drafters/nemotron", None), tempfile::NamedTempFile::new().unwrap());
    (source.blueprint.write_gguf::<Box<dyn Error>>(&mut &file, &Metadata::default(), |_| {}))
        .unwrap();
    let [ours, theirs] = [file.path(), &fixture("drafters/nemotron/model.gguf")].map(|path| {
        let Ok(ModelFiles::Gguf(gguf)) = ModelFiles::open(path) else { panic!("{path:?}") };
        let keys = ["block_count", "attention.head_count_kv", "feed_forward_length"];
        let is_wanted = |key: &str| keys.iter().any(|it| key == format!("nemotron_h_moe.{it}"));
        let lists = gguf.metadata().iter().filter(|(key, _)| is_wanted(key));
        BTreeMap::from_iter(lists.map(|(key, value)| (key.to_owned(), format!("{value:?}"))))
    });
    assert_eq!((ours.len(), ours), (3, theirs));
}

#[test]
fn drafts_are_the_same_wherever_the_layers_are() {
    for (name, target, drafter) in [
        ("qwen3.5-moe", "drafters/qwen3.5-moe", None),
        ("gemma4-small", "gemma4-small", Some("drafters/gemma4-small")),
    ] {
        for spread in quantmill_placement::trials(&[cpu(), cpu()]) {
            let (what, config) = (format!("{target}, {}", spread.caps().path), config(8));
            let config = EngineConfig { head: Head::SampleProcessed, ..three_drafts(config) };
            let model = open(target, drafter).load_weights(spread, |_| {}).unwrap();
            Reference::of(name).check(&mut Engine::new(&model, &config).unwrap(), &what);
        }
    }
}

/// What becomes of the drafts of a completion of the trained model's prompt.
fn acceptance(model: &LoadedModel, config: EngineConfig, temperature: f32) -> DraftCounts {
    let request =
        request(&Reference::of("qwen3.5").prompt, 100, |it| it.sampling.temperature = temperature);
    let plain = EngineConfig { draft: Draft::Off, ..config };
    let expected = complete(&mut Engine::new(model, &plain).unwrap(), request.clone(), false);
    let mut engine = Engine::new(model, &config).unwrap();
    assert_eq!(complete(&mut engine, request, false), expected);
    engine.scheduler().stats().drafts
}

#[test]
fn a_trained_mtp_block_has_most_of_its_drafts_accepted() {
    // The oracle keeps two steps in flight, as a GPU does.
    for device in [cpu(), Arc::new(Oracle::default())] {
        let model = open(TRAINED, None).load_weights(device, |_| {}).unwrap();
        for temperature in [0.0, 1.0] {
            let DraftCounts { drafted, accepted } =
                acceptance(&model, three_drafts(config(1)), temperature);
            assert!(2 * accepted >= drafted && accepted >= 30, "{accepted} of {drafted}");
        }
    }
}

#[test]
fn auto_soon_stops_asking_a_drafter_that_is_wrong_and_overlaps_its_steps_again() {
    let builder = open("gemma4-small", Some("qwen3"));
    let auto = EngineConfig { draft: Draft::Auto, ..config(1) };
    let mut engine = builder.build(&auto, Arc::new(Oracle::default()), |_| {}).unwrap().engine;
    engine.submit(request(&[1, 2, 3], 60, |_| {})).unwrap();
    let mut overlapped = 0;
    while !engine.scheduler().is_idle() {
        engine.step().unwrap();
        overlapped += engine.scheduler().steps_in_flight();
    }
    let verifications = engine.scheduler().stats().verifications;
    assert!((1..8).contains(&verifications) && overlapped > 45, "{verifications}, {overlapped}");
}

#[test]
fn a_shortlist_serves_only_a_request_whose_tokens_are_on_it() {
    let accepted = |tokens, least_coverage| {
        let mut builder = open(TRAINED, None);
        builder.blueprint.drafter.as_mut().unwrap().shortlist =
            Shortlist { tokens, least_coverage };
        acceptance(&on_cpu(&builder), three_drafts(config(1)), 1.0).accepted
    };
    // The first 96 tokens have the letters, but not the space.
    let (whole, short) = (accepted(1000, 0.0), accepted(96, 0.0));
    assert!((whole / 2..whole).contains(&short), "{short} and {whole}");
    assert_eq!(accepted(96, 0.95), whole);
}

/// Requests with a shared start, of which more run than the KV cache holds.
fn submit_mixed(engine: &mut Engine, adapter: Option<&str>) -> Vec<RequestId> {
    let submit = |name: u32| {
        let prompt = (0..40 + name).map(|at| (at * at + name * u32::from(at > 35)) % 47);
        let generate = request(&Vec::from_iter(prompt), 45, |it| {
            (it.seed, it.sampling.temperature) = (name.into(), (name % 2) as f32);
            it.processing.ranked = true;
            it.processing.frequency_penalty =
                if name == 3 && adapter.is_some() { 0.5 } else { 0.0 };
        });
        let adaptation = engine.adaptation(None, adapter.filter(|_| name == 1)).unwrap();
        engine.submit(Request { adaptation, ..generate }).unwrap()
    };
    (0..4).map(submit).collect()
}

/// Checks the tokens and log-probabilities of a mixed load against those without drafts.
fn mixed_load(model: &LoadedModel, adapter: Option<&str>, what: &str) -> DraftCounts {
    let plain = EngineConfig { head: Head::SampleProcessed, context: 96, ..config(3) };
    let [(expected, _), (found, stats)] =
        [plain, three_drafts(plain).with_cache_tokens(128)].map(|config| {
            let mut engine = Engine::new(model, &config).unwrap();
            let ids = submit_mixed(&mut engine, adapter);
            (finish(&mut engine, &ids), engine.scheduler().stats())
        });
    assert!(found == expected && stats.preemptions > 0 && stats.drafts.drafted > 50, "{what}");
    stats.drafts
}

#[test]
fn no_drafter_changes_a_token_or_a_log_probability() {
    for (target, drafter, adapter) in [
        (TRAINED, None, None),
        ("drafters/qwen3.5-moe", None, None),
        ("gemma4-small", Some("drafters/gemma4-small"), None),
        ("qwen3.5", Some("qwen3-next"), Some("qwen3.5-delta-net")),
        ("llama", Some("gemma3"), Some("llama-patterns")),
    ] {
        let mut builder = open(target, drafter);
        if let Some(name) = adapter {
            builder.add_adapter(name, &fixture("adapters").join(name), 1.0).unwrap();
        }
        mixed_load(&on_cpu(&builder), adapter, target);
    }
}

#[test]
fn a_model_that_drafts_for_itself_is_always_right() {
    let oracle: Arc<dyn Device> = Arc::new(Oracle::default());
    for (name, device) in [("mellum", oracle), ("qwen3.5", cpu()), ("gemma4-small", cpu())] {
        let model = open(name, Some(name)).load_weights(device, |_| {}).unwrap();
        let DraftCounts { drafted, accepted } = mixed_load(&model, None, name);
        assert_eq!(accepted, drafted, "{name}");
    }
}

#[test]
fn a_drafter_counts_in_the_memory_and_auto_goes_without_one_that_does_not_fit() {
    let least = EngineConfig { branch_points: Some(0), ..config(1) };
    let memory = |draft, memory_limit| {
        let builder = EngineBuilder { memory_limit, ..open(TRAINED, None) };
        builder.build(&EngineConfig { draft, ..least }, cpu(), |_| {}).map(|built| built.memory)
    };
    let [off, auto] = [Draft::Off, Draft::Auto].map(|draft| memory(draft, None).unwrap());
    // The decoder has one attention layer, and so has the block.
    assert!(auto.weights > off.weights && auto.kv_cache.0 == 2 * off.kv_cache.0);
    assert_eq!(memory(Draft::Auto, Some(off.total().0)).unwrap(), off);
    assert!(memory(Draft::Model, Some(off.total().0)).is_err());
}

#[test]
fn a_drafter_for_another_model_is_refused_by_name() {
    let block = "drafters/qwen3.5-moe/apart/mtp-tiny-BF16.gguf";
    for (target, drafter, words) in [
        ("qwen3.5/model.gguf", block, "another architecture"),
        ("llama", "drafters/gemma4-small", "another architecture"),
        ("gemma4-unified", "drafters/gemma4-small", "do not fit the model's KV caches"),
        ("llama", "gemma4-unified", "tokens differ"),
        ("llama", "qwen3.5", "recurrent"),
    ] {
        let mut builder = EngineBuilder::open(&fixture(target), None).unwrap();
        let error = builder.add_drafter(&fixture(drafter)).unwrap_err().to_string();
        assert!(error.contains(words) && error.contains(drafter), "{error}");
    }
    for drafter in [block, "drafters/gemma4-small"] {
        let error = EngineBuilder::open(&fixture(drafter), None).err().unwrap();
        assert!(error.to_string().contains("this is a drafter"), "{error}");
    }
}

#[test]
fn auto_passes_over_the_drafters_of_other_models_and_warns_of_a_broken_one() {
    let find = |target: &str, draft, other: &Path| {
        let mut builder = EngineBuilder::open(&fixture(target), None).unwrap();
        builder.find_drafter(draft, || vec![other.into()]).map_err(|error| error.to_string())
    };
    let other = fixture("drafters/gemma4-unified/mtp-model.gguf");
    assert_eq!(find("qwen3-next/model.gguf", Draft::Auto, &other), Ok(None));
    assert!(find("qwen3-next/model.gguf", Draft::Model, &other).is_err());
    assert!(find("llama", Draft::Model, &other).unwrap_err().contains("no MTP block"));
    // This one has only some tensors of its block.
    assert!(find("qwen3.5", Draft::Auto, &other).unwrap().unwrap().contains("lacks tensor"));
}

#[test]
fn the_drafter_whose_name_is_most_like_its_models_comes_first() {
    let files =
        ["m-9B-Q6_K.gguf", "mtp-m-4B-Q6_K.gguf", "x/MTP-m-9B-Q4_0.gguf", "mtp-m-9B-Q8_0.gguf"];
    let files = files.map(String::from);
    assert_eq!(rank_drafters("m-9B-Q6_K.gguf", &files), [&files[3], &files[2], &files[1]]);
    assert_eq!(rank_drafters("Q4/m-9B-Q4_K_M.gguf", &files)[0], files[2]);
}
