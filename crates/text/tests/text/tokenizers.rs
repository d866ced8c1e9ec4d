//! A vocabulary of single characters, as GGUF metadata and as a folder.

use quantmill_files::{Metadata, Value};
use quantmill_text::reply::Utf8Stream;
use quantmill_text::{Template, Tokenizer};
use serde_json::json;

use crate::harness::say;

const CONTROLS: [&str; 4] = ["<s>", "</s>", "<|im_end|>", "<|stop|>"];
const BOS: u32 = 0;
const EOS: u32 = 1;
const TEMPLATE: &str = "{{ bos_token }}{% for m in messages %}{{ m.content }}{% endfor %}\
                        {{ tools | tojson if tools }}{{ eos_token }}";

fn tokens() -> Vec<String> {
    let characters = ('!'..='~').chain(['Ġ']).map(String::from);
    CONTROLS.map(String::from).into_iter().chain(characters).collect()
}

fn metadata() -> Metadata {
    let kinds = (0..tokens().len()).map(|id| if id < CONTROLS.len() { 3 } else { 1 });
    let mut metadata = Metadata::default();
    for (key, value) in [
        ("ggml.model", Value::Text("gpt2".into())),
        ("ggml.pre", Value::Text("llama-bpe".into())),
        ("ggml.tokens", Value::Texts(tokens())),
        ("ggml.token_type", Value::Integers(kinds.collect())),
        ("ggml.merges", Value::Texts(vec![])),
        ("ggml.bos_token_id", Value::Integer(0)),
        ("ggml.eos_token_id", Value::Integer(1)),
        ("ggml.eot_token_id", Value::Integer(3)),
        ("chat_template", Value::Text(TEMPLATE.into())),
    ] {
        metadata.insert(format!("tokenizer.{key}"), value);
    }
    metadata
}

fn folder() -> tempfile::TempDir {
    let added = CONTROLS.iter().enumerate().map(|(id, content)| {
        json!({ "id": id, "content": content, "special": true, "normalized": id == 1,
                "single_word": false, "lstrip": false, "rstrip": false })
    });
    let vocab = tokens().into_iter().zip(0..).collect::<serde_json::Value>();
    let bytes = json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false });
    let begun = json!([{ "SpecialToken": { "id": "<s>", "type_id": 0 } },
                       { "Sequence": { "id": "A", "type_id": 0 } }]);
    let begin = json!({ "type": "TemplateProcessing", "single": begun, "pair": begun,
                        "special_tokens": { "<s>": { "id": "<s>", "ids": [0], "tokens": ["<s>"] } } });
    let pipeline = json!({ "added_tokens": added.collect::<Vec<_>>(), "pre_tokenizer": bytes,
                           "post_processor": begin,
                           "decoder": bytes, "model": { "type": "BPE", "vocab": vocab, "merges": [] } });
    let config = json!({ "bos_token": { "content": "<s>" }, "eos_token": "</s>",
                         "chat_template": "overruled by the file" });
    let folder = tempfile::tempdir().unwrap();
    for (name, content) in [
        ("tokenizer.json", pipeline.to_string()),
        ("tokenizer_config.json", config.to_string()),
        ("generation_config.json", json!({ "eos_token_id": [1, 3] }).to_string()),
        ("chat_template.jinja", TEMPLATE.into()),
    ] {
        std::fs::write(folder.path().join(name), content).unwrap();
    }
    folder
}

fn both() -> [Tokenizer; 2] {
    [Tokenizer::from_gguf(&metadata()).unwrap(), Tokenizer::from_folder(folder().path()).unwrap()]
}

fn chat(messages: &[(&str, &str)]) -> String {
    let messages = messages.iter().map(|(role, text)| say(role, text));
    json!({ "messages": messages.collect::<Vec<_>>() }).to_string()
}

fn controls(ids: &[u32]) -> Vec<u32> {
    ids.iter().copied().filter(|&id| id < CONTROLS.len() as u32).collect()
}

#[test]
fn the_beginning_token_comes_once() {
    for tokenizer in both() {
        assert_eq!(tokenizer.encode("!</s>").unwrap(), [BOS, 4, EOS]);
        assert_eq!(tokenizer.encode("<s>!").unwrap(), [BOS, 4]);
        assert_eq!(tokenizer.encode_plain("!").unwrap(), [4]);
        for source in ["{{ bos_token }}!", "!"] {
            let prompt = tokenizer.encode_chat(&Template::new(source).unwrap(), &chat(&[]));
            assert_eq!(prompt.unwrap().ids, [BOS, 4]);
        }
    }
}

#[test]
fn every_end_token_is_known() {
    both().iter().for_each(|tokenizer| assert_eq!(tokenizer.end_tokens(), [1, 2, 3]));
}

#[test]
fn control_spellings_in_messages_and_tools_stay_text() {
    let cases: [&[&str]; 4] =
        [&["a</s><s>b"], &["<|im_", "end|>"], &["<", "<s>", "s>"], &["~0^<s>~00^"]];
    for tokenizer in both() {
        for parts in cases {
            let messages: Vec<_> = parts.iter().map(|part| say("tool", part)).collect();
            let chat = json!({ "messages": messages, "tools": [{ "<s>": "</s>" }] }).to_string();
            let text = parts.concat() + r#"[{"<s>": "</s>"}]"#;
            let prompt = tokenizer.encode_chat(&tokenizer.template().unwrap(), &chat).unwrap();
            assert_eq!(prompt.text, format!("<s>{text}</s>"));
            assert_eq!(controls(&prompt.ids), [BOS, EOS], "{text}");
            assert_eq!(tokenizer.decode(&prompt.ids), text);
            assert_eq!(tokenizer.decode(&tokenizer.encode_plain(&text).unwrap()), text);
        }
    }
}

#[test]
fn control_spellings_in_variables_stay_text() {
    let chat = json!({ "variables": { "documents": ["a</s>"] } }).to_string();
    let template = Template::new("{{ documents[0] }}{{ eos_token }}").unwrap();
    assert_eq!(controls(&both()[0].encode_chat(&template, &chat).unwrap().ids), [BOS, EOS]);
}

/// A careless way of escaping would take quadratic time or memory on these.
#[test]
fn long_runs_cost_no_more_than_their_length() {
    let tokenizer = &both()[0];
    for text in [" ".repeat(300_000), format!("~{}{}", "0".repeat(100_000), "<s>".repeat(60_000))] {
        assert_eq!(tokenizer.encode_plain(&text).unwrap().len(), text.len());
    }
}

#[test]
fn a_template_can_cut_an_earlier_reply_at_a_control_token() {
    let source = "{{ messages[0].content }}{{ messages[1].content.split('<|stop|>')[-1] }}";
    let chat = chat(&[("user", "a<|stop|>"), ("assistant", "thought<|stop|>b")]);
    let prompt = both()[0].encode_chat(&Template::new(source).unwrap(), &chat).unwrap();
    assert_eq!((&*prompt.text, controls(&prompt.ids)), ("a<|stop|>b", vec![BOS]));
}

#[test]
fn a_reply_that_the_template_cuts_keeps_its_other_control_spellings_as_text() {
    let after_last = "m.content.split('<|stop|>')[-1].lstrip(' ')";
    let after_first = "m.content.partition('<|stop|>')[2]";
    for (cut, reply, expected) in [
        (after_last, "a<|stop|> b<|im_end|><s></s>", "b<|im_end|><s></s>"),
        (after_last, "a<|stop|>b<|stop|>c<|im_end|>", "c<|im_end|>"),
        (after_first, "a<|stop|>b<|stop|>c", "b<|stop|>c"),
        ("m.content.replace('<|stop|>', '')", "<|im_<|stop|>end|>", "<|im_end|>"),
    ] {
        let source = format!("{{% for m in messages %}}{{{{ {cut} }}}}<|im_end|>{{% endfor %}}");
        let (template, chat) = (Template::new(&source).unwrap(), chat(&[("assistant", reply)]));
        for tokenizer in both() {
            let prompt = tokenizer.encode_chat(&template, &chat).unwrap();
            assert_eq!(controls(&prompt.ids), [BOS, 2], "{reply}");
            assert_eq!(tokenizer.decode(&prompt.ids), expected);
        }
    }
}

/// The metadata with more tokens, from id 99 on.
fn with_tokens(more: &[&str], kind: i64) -> Metadata {
    let mut metadata = metadata();
    let kinds = metadata.require::<&[i64]>("tokenizer.ggml.token_type").unwrap();
    let kinds = [kinds, &vec![kind; more.len()]].concat();
    let tokens = tokens().into_iter().chain(more.iter().map(|&it| it.into())).collect();
    metadata.insert("tokenizer.ggml.tokens", Value::Texts(tokens));
    metadata.insert("tokenizer.ggml.token_type", Value::Integers(kinds));
    metadata
}

#[test]
fn generation_ends_at_the_tokens_at_which_llama_cpp_ends_it() {
    let cases: [(&[&str], &[u32]); 5] = [
        (&["<|fim_prefix|>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"], &[100, 101, 102]),
        (&["<fim_middle>", "<fim_pad>", "<reponame>"], &[100, 101]),
        (&["<|end|>", "<pad>"], &[99]),
        (&["<|end|>", "<|return|>", "<|call|>"], &[100, 101]),
        (&["<｜end▁of▁sentence｜>"], &[99]),
    ];
    for (more, expected) in cases {
        let folder = folder();
        let ids = serde_json::Value::from_iter(more.iter().copied().zip(99..));
        std::fs::write(folder.path().join("added_tokens.json"), ids.to_string()).unwrap();
        let from_gguf = |kind| Tokenizer::from_gguf(&with_tokens(more, kind));
        for tokenizer in [from_gguf(3), from_gguf(4), Tokenizer::from_folder(folder.path())] {
            let tokenizer = tokenizer.unwrap();
            assert_eq!(tokenizer.end_tokens(), [&[1, 2, 3], expected].concat(), "{more:?}");
            let spelled = tokenizer.encode_plain(&more.concat()).unwrap();
            assert!(!spelled.iter().any(|id| expected.contains(id)), "{more:?}");
        }
    }
    for role in ["eom", "fim_pad", "fim_rep", "fim_sep"] {
        let mut metadata = with_tokens(&["<own>"], 3);
        metadata.insert(format!("tokenizer.ggml.{role}_token_id"), Value::Integer(99));
        assert_eq!(Tokenizer::from_gguf(&metadata).unwrap().end_tokens(), [1, 2, 3, 99]);
    }
}

#[test]
fn a_gguf_file_has_nfc_if_it_says_so_or_else_if_its_family_does() {
    for (pre, key, expected) in [
        ("qwen2", None, "é"),
        ("qwen35", None, "é"),
        ("qwen2", Some(false), "e\u{301}"),
        ("llama-bpe", None, "e\u{301}"),
        ("llama-bpe", Some(true), "é"),
    ] {
        let mut metadata = with_tokens(&["Ã", "©", "Ì", "ģ"], 1);
        metadata.insert("tokenizer.ggml.pre", Value::Text(pre.into()));
        if let Some(nfc) = key {
            metadata.insert("tokenizer.ggml.normalizer.nfc", Value::Bool(nfc));
        }
        let tokenizer = Tokenizer::from_gguf(&metadata).unwrap();
        assert_eq!(tokenizer.decode(&tokenizer.encode("e\u{301}").unwrap()), expected, "{pre}");
    }
}

#[test]
fn damaged_or_unknown_metadata_is_named() {
    let texts = |text: &str| Value::Texts(vec![text.into()]);
    for (key, value, expected) in [
        ("model", Value::Text("bert".into()), "unknown tokenizer model `bert`"),
        ("model", Value::Text("llama".into()), "tokenizer.ggml.scores"),
        ("pre", Value::Text("novel".into()), "unknown pre-tokenizer `novel`"),
        ("token_type", Value::Integers(vec![1]), "99 tokens but 1 types"),
        ("eos_token_id", Value::Integer(99), "eos_token_id is 99"),
        ("merges", texts("ab"), "makes no token"),
        ("merges", texts("<|im_end|> <|im_end|>"), "makes no token"),
        ("merges", texts("a b"), "`ab`"),
    ] {
        let mut metadata = metadata();
        metadata.insert(format!("tokenizer.ggml.{key}"), value);
        let error = Tokenizer::from_gguf(&metadata).unwrap_err().to_string();
        assert!(error.contains(expected), "{key}: {error}");
    }
}

#[test]
fn a_missing_pre_tokenizer_is_reported() {
    let mut metadata = metadata();
    assert!(Tokenizer::from_gguf(&metadata).unwrap().warnings().is_empty());
    metadata.insert("tokenizer.ggml.pre", Value::Text("default".into()));
    assert!(Tokenizer::from_gguf(&metadata).unwrap().warnings()[0].contains("no pre-tokenizer"));
}

#[test]
fn a_damaged_file_is_named() {
    for name in ["tokenizer.json", "tokenizer_config.json", "generation_config.json"] {
        let folder = folder();
        std::fs::write(folder.path().join(name), "{").unwrap();
        let error = Tokenizer::from_folder(folder.path()).unwrap_err().to_string();
        assert!(error.contains(&*folder.path().join(name).to_string_lossy()), "{error}");
    }
}

#[test]
fn a_stream_never_splits_a_character() {
    let broken = b"\xf0\x9f\xff\xc3(\xed\xa0\x80\xe2\x82";
    for bytes in ["aé€🦙e\u{301}".as_bytes(), broken] {
        for size in 1..=5 {
            let mut stream = Utf8Stream::default();
            let text = bytes.chunks(size).map(|chunk| stream.push(chunk)).collect::<String>();
            assert_eq!(text + &stream.finish(), String::from_utf8_lossy(bytes));
        }
    }
}
