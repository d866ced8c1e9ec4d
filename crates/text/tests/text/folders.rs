//! Checkpoints' tokenizers. The goldens come from transformers, through
//! tools/fixtures/tokenizer_goldens.py.

use quantmill_files::Value as GgufValue;
use quantmill_text::Tokenizer;
use serde_json::{Value, json};

fn goldens() -> Value {
    serde_json::from_str(include_str!("../data/folders.json")).unwrap()
}

fn open(base: &Value, files: &Value) -> Tokenizer {
    try_open(base, files).unwrap()
}

fn try_open(base: &Value, files: &Value) -> quantmill_text::Result<Tokenizer> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("tokenizer.json"), base.to_string()).unwrap();
    for (name, content) in files.as_object().unwrap() {
        std::fs::write(folder.path().join(name), content.to_string()).unwrap();
    }
    Tokenizer::from_folder(folder.path())
}

#[test]
fn a_folder_gives_the_ids_of_transformers_and_keeps_them_when_converted() {
    let goldens = goldens();
    for (name, case) in goldens["cases"].as_object().unwrap() {
        let original = open(&goldens["bases"][case["base"].as_str().unwrap()], &case["files"]);
        let gguf = original.to_gguf(original.vocab_size() + 3).expect(name);
        let copy = Tokenizer::from_gguf(&gguf).unwrap();
        for tokenizer in [original, copy] {
            tokenizer.to_cmf().expect(name);
            let texts = goldens["texts"].as_array().unwrap().iter();
            for (text, ids) in texts.zip(case["ids"].as_array().unwrap()) {
                let mut ids: Vec<u32> = serde_json::from_value(ids.clone()).unwrap();
                // transformers repeats a beginning token that the text spells out.
                if ids.starts_with(&[0, 0]) {
                    ids.remove(0);
                }
                let found = tokenizer.encode(text.as_str().unwrap()).unwrap();
                assert_eq!(found, ids, "{name}: {text}");
            }
        }
    }
}

#[test]
fn a_token_for_which_the_model_has_no_row_stays_text() {
    let base = &goldens()["bases"]["bytes"];
    let rows = open(base, &json!({})).vocab_size() + 1;
    let config = json!({ "sep_token": "<x>", "pad_token": "<y>" });
    let files = json!({ "config.json": { "vocab_size": rows }, "tokenizer_config.json": config });
    let tokenizer = open(base, &files);
    assert_eq!(tokenizer.vocab_size(), rows);
    assert_eq!(tokenizer.decode(&tokenizer.encode("<x><y>").unwrap()), "<y>");
}

#[test]
fn a_processors_template_serves_where_the_tokenizer_has_none() {
    let base = &goldens()["bases"]["bytes"];
    for (own, expected) in [(json!(null), "processor"), (json!("tokenizer"), "tokenizer")] {
        let files = json!({
            "tokenizer_config.json": { "chat_template": own },
            "chat_template.json": { "chat_template": "processor" },
        });
        let gguf = open(base, &files).to_gguf(999).unwrap();
        assert_eq!(gguf.require::<&str>("tokenizer.chat_template").unwrap(), expected);
    }
}

#[test]
fn a_file_that_names_no_pre_tokenizer_has_that_of_its_architecture() {
    let original = open(&goldens()["bases"]["bytes"], &json!({}));
    let mut gguf = original.to_gguf(original.vocab_size()).unwrap();
    gguf.insert("tokenizer.ggml.pre", GgufValue::Text("default".into()));
    // A tokenizer is written under the first name that splits text as it does.
    for (architecture, expected, warnings) in [
        ("gptoss", "gpt-4o", 0),
        ("mistral3", "tekken", 0),
        ("lfm2", "llama-bpe", 0),
        ("glm4moelite", "llama-bpe", 0),
        ("llama", "gpt-2", 1),
    ] {
        gguf.insert("general.architecture", GgufValue::Text(architecture.into()));
        let tokenizer = Tokenizer::from_gguf(&gguf).unwrap();
        let written = tokenizer.to_gguf(tokenizer.vocab_size()).unwrap();
        assert_eq!(written.require::<&str>("tokenizer.ggml.pre").unwrap(), expected);
        assert_eq!(tokenizer.warnings().len(), warnings, "{architecture}");
    }
}

#[test]
fn gemma_3_has_no_space_before_a_text_even_if_its_file_does_not_say_so() {
    for (architecture, id) in [("llama", 2), ("gemma3", 1)] {
        assert_eq!(crate::harness::of_bare_gguf(architecture).encode("a").unwrap(), [id]);
    }
}

#[test]
fn an_end_token_is_read_or_refused_but_never_dropped() {
    let base = &goldens()["bases"]["bytes"];
    let with = |ids| try_open(base, &json!({ "generation_config.json": { "eos_token_id": ids } }));
    let ends = |ids| with(ids).unwrap().end_tokens().to_vec();
    assert!(!ends(json!(null)).contains(&7) && ends(json!(7)).contains(&7));
    assert_eq!(ends(json!([7.0, -1, null])), ends(json!(7)));
    for wrong in [json!("7"), json!(7.5), json!(1_u64 << 32)] {
        let error = with(json!([wrong])).unwrap_err().to_string();
        assert!(error.contains(&format!("`eos_token_id` has {wrong},")), "{error}");
    }
}

#[test]
fn what_gguf_cannot_keep_is_refused_by_name() {
    let replace = json!({ "type": "Replace", "pattern": { "String": "rare" }, "content": "a" });
    for (part, value, expected) in [
        ("normalizer", json!({ "type": "NFKC" }), "normaliser, NFKC"),
        ("normalizer", replace, "normaliser, Replace"),
        ("pre_tokenizer", json!({ "type": "Whitespace" }), "pre-tokenizer"),
    ] {
        let mut base = goldens()["bases"]["bytes"].take();
        base[part] = value;
        let tokenizer = open(&base, &json!({}));
        let error = tokenizer.to_gguf(99).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
        tokenizer.to_cmf().unwrap();
    }
}
