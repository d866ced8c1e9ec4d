//! The fixtures of tools/fixtures/{model,published,family}_fixtures.py against the logits of
//! transformers.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use quantmill::{CacheType, Format, Precision};
use quantmill_engine::EngineConfig;
use quantmill_graph::{Device, Op, Oracle};
use quantmill_models::{Head, LoadedModel, Variant};
use serde_json::{Value, json};

use crate::{DEVICES, assert_close, blueprint, fixture, scores};

pub const MODELS: [&str; 40] = [
    "llama",
    "llama-biased",
    "mistral-sharded",
    "qwen2",
    "qwen2-moe",
    "qwen3",
    "qwen3-moe",
    "qwen3-moe-fused",
    "mixtral",
    "granite",
    "granite-moe",
    "mellum",
    "smollm3",
    "mistral-small",
    "gemma3",
    "gemma4-small",
    "gemma4-moe",
    "gemma4-unified",
    "gpt-oss",
    "gpt-oss-floats",
    "qwen3.5",
    "qwen3.5-moe",
    "qwen3-next",
    "ministral3",
    "phi3",
    "phi4-mini",
    "muse-glimmer",
    "glm4-moe",
    "glm4-moe-lite",
    "deepseek-v2",
    "deepseek-v3",
    "lfm2",
    "lfm2-moe",
    "lfm3",
    "nemotron-h",
    "nemotron-moe",
    "nemotron-latent",
    "granite4-h",
    "granite4-h-moe",
    "granite4-micro",
];
const TOKENS: u32 = 70;
const COLUMNS: usize = 32;
pub const PRECISIONS: [(Precision, f64); 2] = [(Precision::Exact, 1e-4), (Precision::Fast, 5e-3)];

/// [`PRECISIONS`], but for a model with quantised weights on a device that then rounds activations
/// to int8.
pub fn precisions(model: &str, device: &Arc<dyn Device>) -> [(Precision, f64); 2] {
    let is_int8 = model == "gpt-oss" && device.caps().rounds_to_int8;
    if is_int8 { [PRECISIONS[0], (Precision::Fast, 3e-2)] } else { PRECISIONS }
}

/// The script's prompt, and one more token, so that all of its positions are scored.
pub fn prompt() -> Vec<u32> {
    (0..=TOKENS).map(|at| (7 * at * at + 3 * at + at / 5) % 47).collect()
}

pub fn config(precision: Precision) -> EngineConfig {
    EngineConfig::new(Head::Logits, precision, prompt().len())
}

pub fn gguf(model: &str) -> PathBuf {
    let sharded = model.ends_with("-sharded");
    fixture(model).join(if sharded { "model-00002-of-00003.gguf" } else { "model.gguf" })
}

pub fn load(path: &Path, device: &Arc<dyn Device>) -> LoadedModel {
    blueprint(path).load(Arc::clone(device), |_| {}).unwrap()
}

#[track_caller]
pub fn assert_matches(model: &str, logits: &[f32], tolerance: f64, what: &str) {
    let bytes = fs::read(fixture(model).join("logits.f32")).unwrap();
    let expected: Vec<_> =
        bytes.as_chunks().0.iter().map(|&word| f32::from_le_bytes(word)).collect();
    let rows = logits.chunks(logits.len() / TOKENS as usize);
    let found: Vec<_> = rows.flat_map(|row| &row[..COLUMNS]).copied().collect();
    assert_close(&found, &expected, tolerance, &format!("{model}, {what}"));
}

#[test]
fn checkpoints_and_gguf_files_give_the_logits_of_transformers() {
    let oracle: (_, Arc<dyn Device>) = ("the oracle", Arc::new(Oracle::default()));
    for (id, device) in DEVICES.iter().chain([&oracle]) {
        for model in MODELS {
            for path in [fixture(model), gguf(model)] {
                let loaded = load(&path, device);
                for (precision, tolerance) in precisions(model, device) {
                    let logits = &scores(&loaded, &config(precision), &[&prompt()])[0];
                    let what = format!("{} on {id}, {precision:?}", path.display());
                    assert_matches(model, logits, tolerance, &what);
                }
            }
        }
    }
}

#[test]
fn a_q8_0_cache_is_smaller_and_gives_nearly_the_same_logits() {
    let [f16, q8_0] = [CacheType::F16, CacheType::Q8_0]
        .map(|cache_type| EngineConfig { cache_type, ..config(Precision::Fast) });
    for (id, device) in DEVICES.iter() {
        for model in ["llama", "gemma4-small", "gpt-oss-floats", "qwen3.5"] {
            let loaded = load(&fixture(model), device);
            let [fine, coarse] =
                [&f16, &q8_0].map(|it| scores(&loaded, it, &[&prompt()]).remove(0));
            assert_ne!(fine, coarse, "{model} on {id}");
            assert_matches(model, &coarse, 3e-2, &format!("with a q8_0 cache on {id}"));
        }
    }

    let (blueprint, caps) = (blueprint(&fixture("llama")), DEVICES[0].1.caps());
    let [large, small] = [&f16, &q8_0].map(|it| it.estimate_memory(&blueprint, caps).unwrap());
    assert!(small.kv_cache.0 < large.kv_cache.0 * 6 / 10, "{small:?} beside {large:?}");
    let exact = EngineConfig { precision: Precision::Exact, ..q8_0 };
    let error = exact.estimate_memory(&blueprint, caps).unwrap_err().to_string();
    assert!(error.contains("q8_0 needs fast precision"), "{error}");
    let error = q8_0.estimate_memory(&crate::blueprint(&fixture("deepseek-v3")), caps).unwrap_err();
    assert!(error.to_string().contains("takes no q8_0 cache"), "{error}");
}

#[test]
fn the_tiny_models_of_the_check_command_cover_every_family_and_agree_with_the_oracle() {
    let cases = quantmill_models::conformance::cases();
    // Each decoder and BERT, in both precisions.
    let models = cases.iter().filter(|case| !case.name.starts_with("tower/"));
    assert_eq!(models.count(), 2 * (quantmill_models::architectures().count() + 1));
    let mut diffusion = quantmill_models::diffusion::conformance::cases();
    diffusion.retain(|case| case.name.ends_with("beyond-f16/fast"));
    for case in cases.into_iter().chain(diffusion) {
        let expected = case.expected().unwrap();
        for (id, device) in DEVICES.iter() {
            let verdict = case.check(device, &expected).unwrap();
            assert!(verdict.passed() && verdict.error > 0.0, "{} on {id}: {verdict}", case.name);
        }
    }
}

#[test]
fn whole_chunked_stepped_and_batched_runs_agree() {
    let (prompt, other) = (prompt(), [5; 41]);
    for (id, device) in DEVICES.iter() {
        for model in MODELS {
            let loaded = load(&fixture(model), device);
            for (precision, tolerance) in precisions(model, device) {
                let whole = &scores(&loaded, &config(precision), &[&prompt])[0];
                for (step, prompts) in [
                    (1, &[&prompt[..]][..]),
                    (13, &[&prompt]),
                    (50, &[&other, &prompt[..2], &prompt]),
                ] {
                    let config = EngineConfig {
                        sequences: prompts.len(),
                        step_tokens: Some(step),
                        ..config(precision)
                    };
                    let found = scores(&loaded, &config, prompts).pop().unwrap();
                    let what = format!("{model} on {id}, {precision:?}, in steps of {step}");
                    assert_close(&found, whole, tolerance, &what);
                }
            }
        }
    }
}

/// Two layers with a window of 20 see 39 tokens, and RoPE is relative. Angles in 16 bits would be
/// noise this far in; in f32 they are off by about 1e-3.
#[test]
fn far_beyond_a_window_the_same_tokens_give_the_same_logits() {
    let (model, far, seen) = ("mistral-sharded", 20_000, 39);
    let folder = crate::refusals::edited(model, &json!({ "max_position_embeddings": 2 * far }));
    let long = [vec![3; far], prompt()].concat();
    for (id, device) in DEVICES.iter() {
        let (loaded, config) = (
            load(folder.path(), device),
            EngineConfig::new(Head::Logits, Precision::Exact, long.len()),
        );
        let (near, far) =
            (&scores(&loaded, &config, &[&prompt()])[0], &scores(&loaded, &config, &[&long])[0]);
        let compared = near.len() / TOKENS as usize * (TOKENS as usize - seen);
        assert_close(&far[far.len() - compared..], &near[near.len() - compared..], 5e-3, id);
    }
}

#[test]
fn the_spellings_of_transformers_4_mean_the_same() {
    let llama3 = json!({
        "rope_type": "llama3", "factor": 4, "original_max_position_embeddings": 64,
        "low_freq_factor": 1, "high_freq_factor": 4,
    });
    let yarn = json!({ "type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64 });
    for (model, scaling) in [("llama", llama3), ("qwen3", yarn), ("qwen2", Value::Null)] {
        let changes = json!({
            "rope_parameters": null, "layer_types": null, "rope_theta": 1000, "rope_scaling": scaling,
        });
        let folder = crate::refusals::edited(model, &changes);
        let loaded = load(folder.path(), &DEVICES[0].1);
        let logits = &scores(&loaded, &config(Precision::Exact), &[&prompt()])[0];
        assert_matches(model, logits, 1e-4, "with older spellings");
    }
}

#[test]
fn quantising_while_loading_reaches_every_matrix_but_routers() {
    let (pages, precision) = (&[1, 1], Precision::Exact);
    for (model, format) in [("qwen3", Format::Q8_0), ("mellum", Format::Q8_2F)] {
        let mut blueprint = blueprint(&fixture(model));
        assert_eq!(blueprint.quantise(format), None);
        let loaded = blueprint.load(Arc::clone(&DEVICES[0].1), |_| {}).unwrap();
        for op in loaded
            .program(
                Head::Logits,
                Variant::default(),
                &loaded.kv_cache(pages, 1, precision, Default::default()).unwrap(),
            )
            .unwrap()
            .ops()
        {
            match op {
                Op::Embed { table, .. } => assert_eq!(table.format(), format),
                Op::Linear(linear) => assert_eq!(linear.projections[0].weight.format(), format),
                Op::Experts(experts) => assert_eq!(experts.down.weight.format(), format),
                Op::Route(route) => assert_eq!(route.router.weight.format(), Format::BF16),
                _ => {}
            }
        }
        assert_matches(
            model,
            &scores(&loaded, &config(precision), &[&prompt()])[0],
            3e-2,
            "in 8 bits",
        );
    }
    let warning = blueprint(&fixture("qwen3")).quantise(Format::Q4_K).unwrap();
    assert!(warning.starts_with("16 matrices get Q5_0 instead of Q4_K"), "{warning}");
}

#[test]
fn the_budget_counts_a_widened_format_at_its_resident_size() {
    let mut part = blueprint(&fixture("llama")).parameters.list.remove(0);
    part.stored.shape = quantmill::Shape::matrix(64, 1024);
    for &format in Format::ALL {
        part.format = format;
        let packed = quantmill_quant::Packed::random(format, part.stored.shape, 1).unwrap();
        let resident = DEVICES[0].1.load(&packed).unwrap().resident_bytes();
        let ratio = part.bytes() as f64 / resident as f64;
        assert!((0.9..1.1).contains(&ratio), "{format}: {} against {resident}", part.bytes());
    }
}

#[test]
fn a_layer_fuses_to_five_ops_and_a_tied_head_is_the_embedding() {
    for model in ["llama", "granite-moe"] {
        let loaded = load(&fixture(model), &DEVICES[0].1);
        let pages = &[1];
        let program = loaded
            .program(
                Head::Sample,
                Variant::default(),
                &loaded.kv_cache(pages, 1, Precision::Fast, Default::default()).unwrap(),
            )
            .unwrap()
            .fused();
        let [Op::Embed { table, .. }, layers @ .., _, Op::Linear(head), _] = program.ops() else {
            panic!("{program:?}");
        };
        assert_eq!(layers.len(), 2 * 5);
        assert_eq!(head.projections[0].weight.name(), table.name());
    }
}
