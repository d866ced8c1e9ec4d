//! Edited configurations, against what transformers makes of them
//! (tools/fixtures/setting_fixtures.py).

use std::error::Error;
use std::fs::{self, File};
use std::path::Path;

use quantmill::{Format, Precision};
use quantmill_files::{Metadata, Value as GgufValue};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::architectures::{assert_matches, config, load, prompt};
use crate::refusals::{decoder_settings, edited, replace_bytes};
use crate::{DEVICES, assert_close, blueprint, fixture, scores};

fn cases() -> Vec<Value> {
    serde_json::from_slice(&fs::read(fixture("settings.json")).unwrap()).unwrap()
}

fn without(folder: TempDir, absent: &[&str]) -> TempDir {
    let path = folder.path().join("config.json");
    let mut config: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    decoder_settings(&mut config).retain(|key, _| !absent.contains(&key.as_str()));
    fs::write(path, config.to_string()).unwrap();
    folder
}

fn checkpoint_of(case: &Value) -> TempDir {
    let absent: Vec<_> =
        case["absent"].as_array().unwrap().iter().flat_map(Value::as_str).collect();
    without(edited(case["model"].as_str().unwrap(), &case["changes"]), &absent)
}

fn logits(path: &Path) -> Vec<f32> {
    scores(&load(path, &DEVICES[0].1), &config(Precision::Exact), &[&prompt()]).remove(0)
}

#[track_caller]
fn assert_gives(path: &Path, case: &Value) {
    let expected: Vec<f32> = serde_json::from_value(case["logits"].clone()).unwrap();
    let (all, vocabulary) = (logits(path), blueprint(path).architecture.vocabulary());
    let what = format!("{} without {}, with {}", case["model"], case["absent"], case["changes"]);
    assert_close(&all[all.len() - vocabulary..][..expected.len()], &expected, 1e-4, &what);
}

fn write_gguf(source: &Path, added: &Metadata, path: &Path) -> Result<(), Box<dyn Error>> {
    let mut model = blueprint(source);
    model.parameters.list.iter_mut().for_each(|parameter| parameter.format = Format::F32);
    if source.is_dir() {
        model.drop_unread_tensors();
    }
    model.write_gguf(&mut File::create(path)?, added, |_| {})
}

#[test]
fn settings_and_their_defaults_mean_what_they_do_in_transformers_and_survive_conversion() {
    for case in cases() {
        let folder = checkpoint_of(&case);
        assert_gives(folder.path(), &case);
        let converted = folder.path().join("converted.gguf");
        let written = write_gguf(folder.path(), &Metadata::default(), &converted);
        match case["lost_in_gguf"].as_str() {
            Some(key) => assert!(written.unwrap_err().to_string().contains(key), "{key}"),
            None => written.map(|()| assert_gives(&converted, &case)).unwrap(),
        }
    }
}

#[test]
fn the_keys_that_llama_cpps_converter_writes_for_yarn_mean_what_their_sources_do() {
    let cases = Vec::from_iter(cases().into_iter().filter(|case| case["gguf"].is_object()));
    assert_eq!(cases.len(), 4);
    for case in cases {
        let mut added = Metadata::default();
        for (key, value) in case["gguf"].as_object().unwrap() {
            added.insert(
                key,
                value.as_f64().map_or(GgufValue::Bool(*value == true), GgufValue::Float),
            );
        }
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("model.gguf");
        write_gguf(&fixture("qwen3"), &added, &path).unwrap();
        assert_gives(&path, &case);
    }
}

#[test]
fn mistral_has_a_window_of_4096_unless_it_says_otherwise() {
    let folder = without(edited("mistral-sharded", &json!({})), &["sliding_window"]);
    assert_eq!(blueprint(folder.path()).architecture.window(), Some(4096));
}

#[test]
fn a_tied_checkpoint_may_have_its_one_matrix_under_the_name_of_the_head() {
    let folder = edited("llama", &json!({}));
    let path = folder.path().join("model.safetensors");
    let (from, to) = (r#""model.embed_tokens.weight""#, r#""lm_head.weight"           "#);
    fs::write(&path, replace_bytes(&path, from, to, 1)).unwrap();
    assert!(blueprint(folder.path()).parameters.tied);
    assert_matches("llama", &logits(folder.path()), 1e-4, "with a head and no embedding");
}

#[test]
fn layers_for_multi_token_prediction_are_passed_over_but_not_lost_in_conversion() {
    let folder = tempfile::tempdir().unwrap();
    let (path, mut added) = (folder.path().join("model.gguf"), Metadata::default());
    added.insert("mellum.nextn_predict_layers", GgufValue::Integer(1));
    write_gguf(&fixture("mellum"), &added, &path).unwrap();
    assert_eq!(blueprint(&path).architecture.layers(), 1);
    let error = write_gguf(&path, &added, &folder.path().join("copy.gguf")).unwrap_err();
    assert!(
        error.to_string().contains("`blk.1.attn_k.weight`, which quantmill does not read"),
        "{error}"
    );
}
