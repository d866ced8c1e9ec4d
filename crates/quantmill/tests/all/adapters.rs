//! The fixtures of tools/fixtures/lora_fixtures.py against the logits of PEFT, and adapters that
//! are refused.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use quantmill::{Adapter, ErrorKind, Format, GenerateOptions, Model, ModelOptions, Precision};
use quantmill_engine::EngineConfig;
use quantmill_graph::Oracle;
use quantmill_models::Blueprint;
use serde_json::json;

use crate::architectures::{PRECISIONS, assert_matches, config, gguf, prompt};
use crate::refusals::{assert_refused, copy_with, replace_bytes};
use crate::{DEVICES, adapted_scores, assert_close, blueprint, fixture, open};

/// Each adapter and its model.
const ADAPTERS: [(&str, &str); 14] = [
    ("adapters/llama-patterns", "llama"),
    ("adapters/llama-stabilised", "llama"),
    ("adapters/granite-stacks", "granite-moe"),
    ("adapters/qwen2-moe-shared", "qwen2-moe"),
    ("adapters/mixtral-modules", "mixtral"),
    ("adapters/llama-own-embedding", "llama"),
    ("adapters/llama-own-head", "llama"),
    ("adapters/llama-tied-copies", "llama"),
    ("adapters/llama-changed-base", "llama"),
    ("adapters/llama-biases", "llama-biased"),
    ("adapters/gemma4-linear", "gemma4-small"),
    ("adapters/gpt-oss-stacks", "gpt-oss-floats"),
    ("adapters/qwen3.5-delta-net", "qwen3.5"),
    ("adapters/qwen3-next-joined", "qwen3-next"),
];
const PATTERNS: &str = ADAPTERS[0].0;
const STABILISED: &str = ADAPTERS[1].0;
const STACKS: &str = ADAPTERS[2].0;
const OWN_HEAD: &str = ADAPTERS[6].0;

fn with(model: &Path, adapters: &[(&str, PathBuf, f32)]) -> Blueprint {
    let mut blueprint = blueprint(model);
    for (name, path, scale) in adapters {
        blueprint.add_adapter(name, path, *scale).unwrap();
    }
    blueprint
}

fn load(model: &str, adapter: &Path) -> quantmill::Result<Model> {
    let mut options = ModelOptions::default();
    options.adapters.push(Adapter::new("a", adapter));
    Model::load_with(&open("cpu"), fixture(model), &options)
}

#[test]
fn either_kind_of_adapter_on_either_kind_of_base_gives_the_logits_of_peft() {
    let oracle: (_, Arc<dyn quantmill_graph::Device>) = ("the oracle", Arc::new(Oracle::default()));
    for (id, device) in DEVICES.iter().chain([&oracle]) {
        for (adapter, model) in ADAPTERS {
            let kinds = [fixture(adapter), fixture(adapter).join("adapter.gguf")];
            for path in kinds.into_iter().filter(|path| path.exists()) {
                for base in [fixture(model), gguf(model)] {
                    let blueprint = with(&base, &[("a", path.clone(), 1.0)]);
                    let loaded = blueprint.load(Arc::clone(device), |_| {}).unwrap();
                    for (precision, tolerance) in PRECISIONS {
                        let logits =
                            adapted_scores(&loaded, &config(precision), &[(&prompt(), Some("a"))]);
                        let what = format!("{path:?} on {base:?}, {id}, {precision:?}");
                        assert_matches(adapter, &logits[0], tolerance, &what);
                    }
                }
            }
        }
    }
}

#[test]
fn an_adapter_works_on_a_quantised_base() {
    let mut blueprint = with(&gguf("llama"), &[("a", fixture(PATTERNS), 1.0)]);
    blueprint.quantise(Format::Q8_0);
    for (id, device) in DEVICES.iter() {
        let loaded = blueprint.load(Arc::clone(device), |_| {}).unwrap();
        let logits = adapted_scores(&loaded, &config(Precision::Exact), &[(&prompt(), Some("a"))]);
        assert_matches(PATTERNS, &logits[0], 3e-2, &format!("in Q8_0 on {id}"));
    }
}

#[test]
fn in_a_mixed_batch_each_sequence_has_its_own_adapter_and_scale_zero_is_the_base() {
    let (prompt, path) = (prompt(), fixture);
    let dense = [
        ("a", path(PATTERNS), 1.0),
        ("b", path(STABILISED), 1.0),
        ("off", path(PATTERNS), 0.0),
        ("saved", path(OWN_HEAD), 1.0),
        ("saved-off", path(OWN_HEAD), 0.0),
    ];
    let sparse = [("off", path(STACKS), 0.0), ("a", path(STACKS), 1.0)];
    let [dense_rows, sparse_rows] = [
        vec![
            (Some("b"), STABILISED),
            (None, "llama"),
            (Some("off"), "llama"),
            (Some("saved"), OWN_HEAD),
            (Some("saved-off"), "llama"),
            (Some("a"), PATTERNS),
        ],
        vec![(Some("a"), STACKS), (None, "granite-moe"), (Some("off"), "granite-moe")],
    ];
    for (id, device) in DEVICES.iter() {
        for (model, pool, rows) in
            [("llama", &dense[..], &dense_rows), ("granite-moe", &sparse, &sparse_rows)]
        {
            let loaded = with(&fixture(model), pool).load(Arc::clone(device), |_| {}).unwrap();
            let requests: Vec<_> = rows.iter().map(|row| (&prompt[..], row.0)).collect();
            for (precision, tolerance) in PRECISIONS {
                let batched = EngineConfig {
                    sequences: rows.len(),
                    step_tokens: Some(150),
                    ..config(precision)
                };
                let together = adapted_scores(&loaded, &batched, &requests);
                for (logits, &(adapter, reference)) in together.iter().zip(rows) {
                    let what = format!("{adapter:?} in a batch on {id}, {precision:?}");
                    assert_matches(reference, logits, tolerance, &what);
                    let alone = adapted_scores(&loaded, &config(precision), &[(&prompt, adapter)]);
                    assert_close(logits, &alone[0], tolerance, &what);
                }
            }
        }
    }
}

#[test]
fn a_scale_multiplies_alpha_and_the_digest_follows_content_and_scale_but_not_the_name() {
    let doubled = copy_with(STABILISED, "adapter_config.json", &json!({ "lora_alpha": 12 }));
    let changed = copy_with(STABILISED, "adapter_config.json", &json!({}));
    let weights = changed.path().join("adapter_model.safetensors");
    let mut bytes = fs::read(&weights).unwrap();
    bytes.last_chunk_mut::<2>().unwrap()[0] ^= 1;
    fs::write(weights, bytes).unwrap();
    let pool = [
        ("a", fixture(STABILISED), 1.0),
        ("b", doubled.path().into(), 0.5),
        ("c", fixture(STABILISED), 0.5),
        ("d", changed.path().into(), 1.0),
    ];
    let blueprint = with(&fixture("llama"), &pool);
    let same: Vec<_> =
        blueprint.adapters.iter().map(|it| it.digest == blueprint.adapters[0].digest).collect();
    assert_eq!(same, [true, true, false, false]);
}

#[test]
fn the_budget_counts_the_pool_at_the_highest_rank_for_every_adapter() {
    let pool = [("a", fixture(STABILISED), 1.0), ("b", fixture(STABILISED), 2.0)];
    let added =
        with(&gguf("llama"), &pool).weight_bytes() - blueprint(&gguf("llama")).weight_bytes();
    let (adapters, weights, rank, columns, rows) = (2, 4, 16, 32, 32);
    assert_eq!(added, size_of::<f32>() * adapters * weights * rank * (columns + rows));
}

#[test]
fn saved_tensors_take_memory_and_a_program_only_where_they_differ_from_the_base() {
    // This adapter has an unchanged copy of the head.
    assert_eq!(with(&gguf("llama"), &[("a", fixture(PATTERNS), 1.0)]).variants().len(), 1);
    let [on, off] =
        [1.0, 0.0].map(|scale| with(&gguf("llama"), &[("a", fixture(OWN_HEAD), scale)]));
    assert_eq!((on.variants().len(), off.variants().len()), (2, 1));
    let (head, up) = (259 * 32, 32 * 32);
    assert_eq!(on.weight_bytes() - off.weight_bytes(), size_of::<u16>() * (head + 2 * up));
}

#[test]
fn completions_switch_adapters_without_a_trace_in_the_prefix_cache() {
    let completion = |model: &mut Model, adapter: Option<&str>| -> quantmill::Result<String> {
        let mut options = GenerateOptions::default();
        (options.temperature, options.max_tokens) = (0.0, Some(20));
        options.adapter = adapter.map(String::from);
        model.complete(&"A prompt that fills more than one page. ".repeat(2), &options)?.collect()
    };
    let mut model = load("llama", &fixture(PATTERNS)).unwrap();
    let [plain, adapted, again] =
        [None, Some("a"), None].map(|it| completion(&mut model, it).unwrap());
    assert!(plain == again && plain != adapted);
    assert_eq!(
        completion(&mut Model::load(&open("cpu"), fixture("llama")).unwrap(), None).unwrap(),
        plain
    );
    assert_eq!(
        completion(&mut load("llama", &fixture(PATTERNS)).unwrap(), Some("a")).unwrap(),
        adapted
    );
    assert_refused(
        completion(&mut model, Some("b")),
        ErrorKind::Input,
        "`b` is loaded; these are: a",
    );
}

#[test]
fn every_unsupported_option_is_named() {
    for (changes, words) in [
        (
            json!({ "use_dora": true, "trainable_token_indices": [1] }),
            "`trainable_token_indices` = [1]",
        ),
        (json!({ "use_dora": true, "trainable_token_indices": [1] }), "`use_dora` = true"),
        (json!({ "lora_bias": true }), "`lora_bias`"),
        (json!({ "peft_type": "IA3" }), "IA3"),
        (json!({ "lora_parameters": { "rank": 8 } }), "mlx-lm"),
        (json!({ "init_lora_weights": "pissa_niter_4" }), "pissa"),
        (json!({ "alora_invocation_tokens": [1] }), "`alora_invocation_tokens`"),
        (json!({ "layer_replication": [[0, 1]] }), "`layer_replication`"),
        (json!({ "use_tomorrows_variant": true }), "`use_tomorrows_variant`"),
        (json!({ "r": 8 }), "[16, 32], but should be [8, 32]"),
        (json!({ "r": 0 }), "has rank 0"),
        (json!({ "r": 1_u64 << 62 }), "not 1 to 512"),
        (json!({ "lora_alpha": null }), "lacks `lora_alpha`"),
        (json!({ "lora_alpha": 1e300 }), "is inf"),
        (json!({ "rank_pattern": { "(": 1 } }), "`rank_pattern`"),
    ] {
        let folder = copy_with(STABILISED, "adapter_config.json", &changes);
        assert_refused(load("llama", folder.path()), ErrorKind::Model, words);
    }
    let old = copy_with(STACKS, "adapter_config.json", &json!({ "peft_version": "0.18.1" }));
    let error = blueprint(&fixture("granite-moe")).add_adapter("a", old.path(), 1.0).unwrap_err();
    assert!(error.to_string().contains("before 0.19"), "{error}");
}

#[test]
fn every_tensor_without_a_place_is_named() {
    let module = "base_model.model.model.layers";
    for (from, to, names) in [
        ("layers.1.", "layers.7.", &["7.self_attn.k_proj.lora_A", "7.self_attn.v_proj.lora_B"][..]),
        (
            "0.self_attn.k_proj.lora_B.weight",
            "0.self_attn.k_proj.lora_B.bias__",
            &["0.self_attn.k_proj.lora_A.weight", "0.self_attn.k_proj.lora_B.bias"],
        ),
        ("v_proj.lora_A.weight", "lora_magnitude_vecto", &["0.self_attn.lora_magnitude"]),
    ] {
        let folder = copy_with(STABILISED, "adapter_config.json", &json!({}));
        let path = folder.path().join("adapter_model.safetensors");
        fs::write(&path, replace_bytes(&path, from, to, usize::MAX)).unwrap();
        for name in names {
            assert_refused(load("llama", &path), ErrorKind::Model, &format!("{module}.{name}"));
        }
    }
}

#[test]
fn an_adapter_for_another_model_and_a_model_in_place_of_an_adapter_are_refused() {
    for (adapter, words) in [
        (fixture(STACKS).join("adapter.gguf"), "it is for granitemoe, but the model is llama"),
        (fixture(STACKS), "but should be [4, 32] for this model"),
        (fixture("adapters/mixtral-modules"), "layers.1.block_sparse_moe.experts.2.w3.lora_B"),
        (gguf("llama"), "no LoRA adapter"),
        (fixture("llama"), "no LoRA adapter"),
    ] {
        assert_refused(load("llama", &adapter), ErrorKind::Model, words);
    }
    let mut twice = with(&gguf("llama"), &[("a", fixture(STABILISED), 1.0)]);
    let error = twice.add_adapter("a", &fixture(PATTERNS), 1.0).unwrap_err();
    assert!(error.to_string().contains("are called `a`"), "{error}");
}
