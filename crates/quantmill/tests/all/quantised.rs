//! The fixtures of tools/fixtures/quantised_fixtures.py against transformers on their dequantised
//! weights.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use quantmill::{Format, Precision};
use quantmill_files::{Metadata, ModelFiles};
use quantmill_graph::Op;
use quantmill_models::{Blueprint, Head, ParameterKind, Variant};
use serde_json::{Value, json};

use crate::architectures::{assert_matches, config, load, prompt};
use crate::{ALL_DEVICES, DEVICES, adapted_scores, assert_close, blueprint, fixture, scores};

/// Each checkpoint, and the formats of the matrices in its layers.
const MODELS: [(&str, &str); 15] = [
    ("fp8-block", "F8_E4M3 F8_B128"),
    ("compressed-floats", "NVFP4 F8_E4M3 F8_B128"),
    ("compressed-integers", "S4_G32 S4_G64 S4_G128 Z4_G32 Z4_G64 Z8_G64"),
    ("compressed-f32", "S4F_G32 S4F_G64 S8F_G32 A4F_G128 Z4_G64 F8_B32 F8_B64"),
    ("compressed-small-groups", "S4_G16 S4F_G16 S8F_G32 Z4F_G16 Z4F_G32 Z8F_G16"),
    ("modelopt", "NVFP4 F8_E4M3"),
    ("awq", "Z4_G64 Z4_G128"),
    ("gptq", "S4_G128 Z4_G32 Z4_G64 Z8_G64"),
    ("gptq-experts", "S4_G32"),
    ("gptq-2-bit", "S2_G32 S2_G128 S4_G64 Z4_G64"),
    ("gptq-3-bit", "S3_G32 Z2_G64 Z3_G32 Z3_G128 Z8_G64"),
    ("gptq-small-groups", "S2_G16 Z2_G16 Z3_G16 Z4_G16 Z8_G16"),
    ("mlx", "A2_G128 A3_G64 A4_G32 A4_G64 A5_G32 A6_G64 A8_G64"),
    ("mlx-f32", "A2F_G64 A3F_G64 A4F_G32 A4F_G64 A5F_G64 A6F_G64 A8F_G32"),
    ("mlx-qwen3.5-moe", "BF16 A4_G32 A8_G64"),
];

fn path(model: &str) -> PathBuf {
    fixture("quantised").join(model)
}

fn assert_exact(model: &str, blueprint: &Blueprint, what: &str) {
    let loaded = blueprint.load(Arc::clone(&DEVICES[0].1), |_| {}).unwrap();
    let logits = &scores(&loaded, &config(Precision::Exact), &[&prompt()])[0];
    assert_matches(&format!("quantised/{model}"), logits, 1e-4, what);
}

#[test]
fn quantised_checkpoints_stay_quantised_and_give_the_logits_of_transformers() {
    for (model, formats) in MODELS {
        let mut blueprint = blueprint(&path(model));
        assert_eq!(blueprint.set_formats(None), None, "{model}");
        let list = blueprint.parameters.list.iter();
        let matrices = list
            .filter(|it| matches!(it.kind(), ParameterKind::Projection | ParameterKind::Experts));
        let expected = formats.split(' ').map(|name| name.parse::<Format>().unwrap());
        assert_eq!(
            BTreeSet::from_iter(matrices.map(|it| it.format)),
            expected.collect(),
            "{model}"
        );

        // A software adapter is slow, so it gets only the model with an op of its own.
        for (id, device) in if model == "gptq" { ALL_DEVICES.iter() } else { DEVICES.iter() } {
            let loaded = load(&path(model), device);
            let fast = if device.caps().rounds_to_int8 { 3e-2 } else { 5e-3 };
            for (precision, tolerance) in [(Precision::Exact, 1e-4), (Precision::Fast, fast)] {
                // The reference does not round activations to FP8, and nor does a step this small.
                let mut config = config(precision);
                config.step_tokens = device.caps().rounds_to_fp8.then_some(64);
                let logits = &scores(&loaded, &config, &[&prompt()])[0];
                let what = format!("on {id}, {precision:?}");
                assert_matches(&format!("quantised/{model}"), logits, tolerance, &what);
            }
        }
    }
}

#[test]
fn llama_cpps_gguf_of_fp8_and_nvfp4_gives_the_same_logits() {
    let blueprint = blueprint(&path("modelopt").join("model.gguf"));
    assert!(blueprint.parameters.list.iter().any(|it| it.format == Format::F8_E4M3));
    assert_exact("modelopt", &blueprint, "from GGUF");
}

#[test]
fn early_checkpoints_that_name_no_method_give_the_same_logits() {
    for model in ["awq", "gptq"] {
        let changes = json!({ "quantization_config": null });
        let folder = crate::refusals::edited(&format!("quantised/{model}"), &changes);
        assert_exact(model, &blueprint(folder.path()), "without settings");
    }
}

#[test]
fn converting_a_quantised_checkpoint_keeps_its_weights() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let write = |source: &Blueprint| -> Result<(), Box<dyn std::error::Error>> {
        source.write_gguf(&mut File::create(&file)?, &Metadata::default(), |_| {})
    };
    for (model, _) in MODELS {
        let mut source = blueprint(&path(model));
        assert!(write(&source).unwrap_err().to_string().contains("cannot"), "{model}");
        source.quantise(Format::F32);
        write(&source).unwrap();
        assert_exact(model, &blueprint(file.path()), "converted");
    }
}

#[test]
fn an_adapter_follows_the_column_order_of_act_order() {
    for model in ["gptq", "gptq-experts"] {
        let [sorted, unpacked] = [None, Some(Format::F32.into())].map(|recipe| {
            let mut blueprint = blueprint(&path(model));
            blueprint.set_formats(recipe);
            blueprint.add_adapter("a", &path(model).join("adapter"), 1.0).unwrap();
            let loaded = blueprint.load(Arc::clone(&DEVICES[0].1), |_| {}).unwrap();
            adapted_scores(&loaded, &config(Precision::Exact), &[(&prompt(), Some("a"))]).remove(0)
        });
        assert_close(&sorted, &unpacked, 1e-4, model);
    }
}

fn fused_ops(model: &str) -> Vec<Op> {
    let loaded = load(&path(model), &DEVICES[0].1);
    let cache = loaded.kv_cache(&[1], 1, Precision::Fast, Default::default()).unwrap();
    loaded.program(Head::Sample, Variant::default(), &cache).unwrap().fused().ops().into()
}

#[test]
fn projections_of_one_input_share_a_permutation() {
    assert_eq!(fused_ops("gptq").iter().filter(|op| matches!(op, Op::Permute { .. })).count(), 3);
}

#[test]
fn the_graph_knows_which_weights_were_made_for_fp8_activations() {
    // The fourth projection of `fp8-block` ends in a partial block.
    for (model, expected) in
        [("fp8-block", 3), ("modelopt", 4), ("compressed-floats", 6), ("awq", 0)]
    {
        let weights = fused_ops(model).into_iter().flat_map(|op| match op {
            Op::Linear(op) => op.projections,
            _ => vec![],
        });
        assert_eq!(
            weights.filter(|it| it.weight.allows_fp8_activations()).count(),
            expected,
            "{model}"
        );
    }
}

/// The error for a copy of a fixture with another `quantization_config` or another header.
fn refusal(model: &str, settings: Option<Value>, [from, to]: [&str; 2]) -> String {
    let folder = tempfile::tempdir().unwrap();
    let read = |name: &str| fs::read(path(model).join(name)).unwrap();
    let (mut config, mut weights): (Value, _) =
        (serde_json::from_slice(&read("config.json")).unwrap(), read("model.safetensors"));
    settings.into_iter().for_each(|settings| config["quantization_config"] = settings);
    let at = (0..).find(|&at| weights[at..].starts_with(from.as_bytes())).unwrap();
    weights[at..][..to.len()].copy_from_slice(to.as_bytes());
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    fs::write(folder.path().join("model.safetensors"), weights).unwrap();
    let open = |path: &Path| -> Result<_, Box<dyn std::error::Error>> {
        Ok(Blueprint::read(&ModelFiles::open(path)?, None)?)
    };
    open(folder.path()).unwrap_err().to_string()
}

#[test]
fn other_methods_and_incomplete_weights_are_refused_by_name() {
    let compressed =
        |key: &str, value: Value| json!({ "quant_method": "compressed-tensors", key: value });
    let rotation = json!({ "config_groups": { "u": { "apply": [{ "location": "input" }] } } });
    for (settings, word) in [
        (json!({ "quant_method": "bitsandbytes" }), "bitsandbytes"),
        (json!({ "load_in_4bit": true }), "bitsandbytes"),
        (json!({ "quant_method": "awq", "version": "GEMV" }), "GEMV"),
        (json!({ "quant_method": "gptq", "checkpoint_format": "marlin" }), "marlin"),
        (json!({ "quant_method": "modelopt", "quant_algo": "W4A8_AWQ" }), "W4A8_AWQ"),
        (compressed("format", json!("int-quantized")), "int-quantized"),
        (compressed("transform_config", rotation), "`location` input"),
        (json!({ "quant_method": "gptq" }), "does not fit its scales as GPTQ"),
    ] {
        let error = refusal("awq", Some(settings), ["", ""]);
        assert!(error.contains(word), "{error}");
    }
    for (model, edit, words) in [
        ("awq", [".qzeros", ".qzeroz"], ".qzeros`"),
        ("modelopt", ["weight_scale_2", "weight_scale_3"], ".weight_scale_2`"),
        ("fp8-block", ["weight_scale_inv", "weight_scale_inx"], ".weight_scale_inv`"),
        ("mlx", [".biases", ".biasez"], ".biases`"),
    ] {
        let error = refusal(model, None, edit);
        assert!(error.contains(words), "{error}");
    }
}
