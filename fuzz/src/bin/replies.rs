//! A model's reply. The first three bytes choose its syntax, its start and end, and its chunks.

#![no_main]

use std::sync::LazyLock;

use quantmill_text::reply::{ChatFormat, ReplyEvent, Splitter};
use quantmill_text::{ReplyOptions, ReplySpec};
use serde_json::json;

static FORMATS: LazyLock<Vec<ChatFormat>> = LazyLock::new(|| ChatFormat::all().collect());

/// A function's name and its arguments.
type Call = (String, String);

/// The reasoning, the content and the calls of a text that comes in pieces of `size` characters.
fn split(
    spec: &ReplySpec,
    text: &[char],
    size: usize,
    is_cut: bool,
) -> (String, String, Vec<Call>) {
    let (mut splitter, mut events) = (Splitter::new(spec), vec![]);
    text.chunks(size).for_each(|piece| events.extend(splitter.push(&String::from_iter(piece))));
    events.extend(splitter.finish(is_cut));
    let (mut reasoning, mut content) = (String::new(), String::new());
    let mut calls: Vec<Call> = vec![];
    for event in events {
        match event {
            ReplyEvent::Reasoning(text) => reasoning += &text,
            ReplyEvent::Content(text) => content += &text,
            ReplyEvent::CallStart(name) => calls.push((name, String::new())),
            ReplyEvent::CallArguments(text) => calls.last_mut().unwrap().1 += &text,
            ReplyEvent::End(_) => panic!("only the decoder ends a reply"),
        }
    }
    (reasoning, content, calls)
}

fn check(format: ChatFormat, kind: u8, size: u8, text: &str) {
    let (prompt, is_cut) = (["</think>", "", "<think>"][usize::from(kind % 3)], kind / 3 % 2 == 1);
    let parameters =
        json!({ "properties": { "s": { "type": "string" }, "a": { "type": "array" } } });
    let tool = json!({ "type": "function", "function": { "name": "f", "parameters": parameters } });
    let spec = ReplySpec::message(format, prompt, &[tool], &ReplyOptions::default()).unwrap();

    let characters: Vec<_> = text.chars().collect();
    let whole = split(&spec, &characters, usize::MAX, is_cut);
    assert_eq!(split(&spec, &characters, 1 + usize::from(size % 16), is_cut), whole);

    let (_, content, calls) = whole;
    let has_headers = ["Harmony", "Muse"].contains(&format.call_syntax_name());
    let is_all_content = prompt == "</think>" && calls.is_empty() && !has_headers;
    assert!(!is_all_content || content == text, "text was lost");
    assert!(calls.iter().all(|(name, arguments)| !name.is_empty() && arguments.starts_with('{')));
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [format, kind, size, text @ ..] = input else { return };
    let format = FORMATS[usize::from(*format) % FORMATS.len()];
    check(format, *kind, *size, &String::from_utf8_lossy(text));
});
