//! Published vocabularies, with the ids that their models' own tokenizers give.

use std::io::Write;
use std::path::Path;
use std::process::Command;

use quantmill_files::{Gguf, Metadata, Value};
use quantmill_text::Tokenizer;

fn check(folder: &Path, name: &str, tokenizer: &Tokenizer) {
    let read = |ending| {
        std::fs::read_to_string(folder.join(format!("ggml-vocab-{name}.gguf.{ending}"))).unwrap()
    };
    let (inputs, outputs) = (read("inp"), read("out"));
    let inputs = inputs.split_terminator("\n__ggml_vocab_test__\n").collect::<Vec<_>>();
    assert_eq!(inputs.len(), outputs.lines().count(), "{name}");
    for (text, ids) in inputs.into_iter().zip(outputs.lines()) {
        let ids = ids.split_whitespace().map(|id| id.parse().unwrap()).collect::<Vec<u32>>();
        assert_eq!(tokenizer.encode_plain(text).unwrap(), ids, "{name}: {text:?}");
        assert_eq!(tokenizer.decode(&ids), text, "{name}");
    }
}

#[test]
fn gguf_vocabularies_give_the_expected_ids_and_the_text_back() {
    let Some(folder) = crate::corpus("vocab") else { return };
    let mut checked = 0;
    for name in
        "command-r deepseek-coder deepseek-llm falcon gemma-4 gpt-2 llama-spm mpt phi-3 qwen2 \
                 qwen35 refact starcoder"
            .split(' ')
    {
        let path = folder.join(format!("ggml-vocab-{name}.gguf"));
        if !path.exists() {
            let _ = writeln!(std::io::stderr(), "SKIPPED: the corpus lacks the vocabulary {name}");
            continue;
        }
        checked += 1;
        let file = Gguf::open(&path).unwrap();
        let mut metadata = file.metadata().clone();
        if name == "qwen35" {
            // Its cases of combining marks expect no NFC, which transformers' class does apply.
            metadata.insert("tokenizer.ggml.normalizer.nfc", Value::Bool(false));
        }
        check(&folder, name, &Tokenizer::from_gguf(&metadata).unwrap());
    }
    assert!(checked >= 5, "the corpus has only {checked} of the vocabularies");
}

#[test]
fn phi_3_s_added_tokens_swallow_the_space_after_them() {
    let Some(folder) = crate::corpus("vocab") else { return };
    let file = Gguf::open(&folder.join("ggml-vocab-phi-3.gguf")).unwrap();
    let tokenizer = Tokenizer::from_gguf(file.metadata()).unwrap();
    let ids = |text| tokenizer.encode(text).unwrap();
    assert_eq!(ids("<|user|>\nHi<|end|>\n<|assistant|>"), ids("<|user|>Hi<|end|><|assistant|>"));
    assert_ne!(ids("<|endoftext|>\nHi"), ids("<|endoftext|>Hi"));
}

#[test]
fn llama_3_gives_the_expected_ids_and_the_text_back() {
    let Some(folder) = crate::corpus("vocab") else { return };
    let unpack = |name: &str| {
        let archive = folder.join("llama3.2.tar.xz");
        let file = Command::new("tar").arg("-xOf").arg(archive).arg(name).output().unwrap();
        String::from_utf8(file.stdout).unwrap()
    };
    let ids: serde_json::Map<_, _> =
        serde_json::from_str(&unpack("llama3.2/encoder.json")).unwrap();
    let mut tokens = ids.keys().cloned().collect::<Vec<_>>();
    tokens.sort_by_cached_key(|token| ids[token].as_u64());
    let merges = unpack("llama3.2/vocab.bpe");
    let merges = merges.lines().filter(|line| !line.starts_with("#version")).map(String::from);

    let mut metadata = Metadata::default();
    metadata.insert("tokenizer.ggml.model", Value::Text("gpt2".into()));
    metadata.insert("tokenizer.ggml.pre", Value::Text("llama-bpe".into()));
    metadata.insert("tokenizer.ggml.tokens", Value::Texts(tokens));
    metadata.insert("tokenizer.ggml.merges", Value::Texts(merges.collect()));
    check(&folder, "llama-bpe", &Tokenizer::from_gguf(&metadata).unwrap());
}
