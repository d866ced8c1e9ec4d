//! Embedders and rerankers, beside what sentence-transformers makes of the same texts.

use serde_json::Value;

use crate::draw_inputs::{copy, edit_json};
use crate::{Outcome, fixtures, quantmill};

pub fn expected(model: &str) -> Value {
    let folder = fixtures().join("encoders").join(model.trim_end_matches("/model.gguf"));
    serde_json::from_slice(&std::fs::read(folder.join("expected.json")).unwrap()).unwrap()
}

/// All numbers within nested lists.
pub fn numbers(value: &Value) -> Vec<f64> {
    match value {
        Value::Array(list) => list.iter().flat_map(numbers).collect(),
        number => vec![number.as_f64().unwrap_or_else(|| panic!("{number} is no number"))],
    }
}

#[track_caller]
pub fn assert_close(ours: &Value, theirs: &Value, tolerance: f64, what: &str) {
    let (ours, theirs) = (numbers(ours), numbers(theirs));
    assert_eq!(ours.len(), theirs.len(), "{what}");
    let is_close = ours.iter().zip(&theirs).all(|(a, b)| (a - b).abs() <= tolerance);
    assert!(is_close, "{what}: {ours:?} should be {theirs:?}");
}

fn embed(model: &str, flags: &[&str]) -> Outcome {
    let texts: Vec<String> = serde_json::from_value(expected(model)["texts"].take()).unwrap();
    let file = crate::temp_file(&texts.join("\r\n"));
    let flags = [flags, &["-f", file.to_str().unwrap()]].concat();
    quantmill(&format!("embed encoders/{model} --json"), &flags, b"")
}

fn column(model: &str, name: &str, flags: &[&str]) -> Value {
    let lines = embed(model, &[flags, &["--truncate"]].concat()).objects();
    lines.iter().map(|line| line[name].clone()).collect()
}

#[test]
fn embeddings_are_those_of_sentence_transformers() {
    let converted = ["bert/model.gguf", "xlm-roberta/model.gguf", "qwen3/model.gguf"];
    for model in ["bert", "bert-dense", "xlm-roberta", "qwen3"].into_iter().chain(converted) {
        for (precision, tolerance) in [("exact", 2e-5), ("fast", 1e-2)] {
            let ours = column(model, "embedding", &["--precision", precision]);
            assert_close(&ours, &expected(model)["embeddings"], tolerance, model);
        }
        if !converted.contains(&model) {
            let ours = column(model, "embedding", &["--precision=exact", "--prompt-name=query"]);
            assert_close(&ours, &expected(model)["as_queries"], 2e-5, model);
        }
    }
}

#[test]
fn saved_truncation_settings_are_obeyed_and_missing_stages_are_reported() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    copy(&fixtures().join("encoders/bert"), folder);
    let run = |model: &str, text: &str| {
        quantmill("embed --json --truncate --ctx 4", &[model], text.as_bytes())
    };
    let row = |model: &str, text: &str| numbers(&run(model, text).objects()[0]["embedding"]);
    edit_json(&folder.join("tokenizer_config.json"), |it| it["truncation_side"] = "left".into());
    edit_json(&folder.join("config_sentence_transformers.json"), |it| {
        it["truncate_dim"] = 5.into()
    });
    // The second text is too long to be tokenised whole.
    for start in ["c ".into(), "c ".repeat(100_000)] {
        let found = row(folder.to_str().unwrap(), &(start + "a b"));
        assert_eq!(found, row("encoders/bert", "a b")[..5]);
    }

    assert!(!run(folder.to_str().unwrap(), "a").stderr.contains("modules.json"));
    std::fs::remove_file(folder.join("modules.json")).unwrap();
    assert!(run(folder.to_str().unwrap(), "a").stderr.contains("there is no modules.json"));
}

#[test]
fn every_kind_of_line_end_ends_a_text() {
    let rows = |text: &str| quantmill("embed encoders/bert --json", &[], text.as_bytes()).objects();
    let expected = rows("a\n\nb c\n");
    assert_eq!(expected.len(), 3);
    for text in ["a\n\nb c", "a\r\n\r\nb c\r\n", "\u{feff}a\r\rb c\r"] {
        assert_eq!(rows(text), expected, "{text:?}");
    }
}

#[test]
fn scores_are_those_of_the_references() {
    for model in [
        "bert-reranker",
        "xlm-roberta-reranker",
        "xlm-roberta-reranker/model.gguf",
        "qwen3-reranker",
        "qwen3-reranker/model.gguf",
    ] {
        let expected = expected(model);
        let flags = ["--precision=exact", "--query", expected["query"].as_str().unwrap()];
        assert_close(&column(model, "score", &flags), &expected["scores"], 2e-5, model);
    }
}

#[test]
fn what_an_encoder_cannot_do_is_refused_with_its_cause() {
    for (outcome, cause) in [
        (embed("bert", &[]), "line 5: the prompt has at least"),
        (embed("bert", &["--dimensions=33"]), "from 1 to the model's 32"),
        (embed("bert", &["--ctx=81"]), "more than the 80"),
        (embed("xlm-roberta", &["--ctx=81"]), "more than the 80"),
        (embed("bert", &["--prompt-name=other"]), "it has document, query"),
        (embed("bert", &["--truncate", "--memory=1k"]), "the model needs"),
        (embed("bert-reranker", &[]), "needs --query"),
        (embed("bert-reranker/model.gguf", &["--query=a"]), "dropped this reranker's pooler"),
        (quantmill("embed llama", &[], b""), "is a language model"),
        (quantmill("run encoders/bert -p a", &[], b""), "is an embedder or a reranker"),
        (quantmill("tokenize encoders/bert -p a", &[], b""), "is an embedder or a reranker"),
    ] {
        assert!(outcome.code != 0 && outcome.stdout.is_empty(), "{cause}");
        assert!(outcome.stderr.contains(cause), "{cause}: {}", outcome.stderr);
    }
}

#[test]
fn inspect_describes_embedders_and_rerankers() {
    for (model, kind) in [("bert/model.gguf", "embedder"), ("qwen3-reranker", "reranker")] {
        let facts = &crate::objects(&format!("inspect encoders/{model} --verify"), &[])[0];
        let width = expected(model)["embeddings"][0].as_array().map(Vec::len);
        assert_eq!((&facts["kind"], &facts["dimensions"]), (&kind.into(), &width.into()));
    }
}
