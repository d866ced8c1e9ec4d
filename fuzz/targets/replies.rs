//! A model's reply. The first two bytes choose its style, its reasoning and where it is cut.

#![no_main]

use quantmill_text::reply::{ChatFormat, ReplyEvent, Splitter, ToolCallFormat};

/// A function's name and its arguments.
type Call = (String, String);

/// The reasoning, the content and the calls of a text that comes in pieces of `size` characters.
fn split(mut splitter: Splitter, text: &[char], size: usize) -> (String, String, Vec<Call>) {
    let mut events = vec![];
    text.chunks(size).for_each(|piece| events.extend(splitter.push(&String::from_iter(piece))));
    events.extend(splitter.finish());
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

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [kind, size, text @ ..] = input else { return };
    let (kind, text) = (usize::from(*kind), String::from_utf8_lossy(text));
    let reasoning_tags =
        ChatFormat::of("<think>").reasoning_after(["", "<think>", "</think>"][kind / 4 % 3]);
    let splitter = Splitter::new(reasoning_tags, Some(ToolCallFormat::ALL[kind % 4]));
    let characters: Vec<_> = text.chars().collect();
    let whole = split(splitter.clone(), &characters, usize::MAX);
    assert_eq!(split(splitter, &characters, 1 + usize::from(size % 16)), whole);

    let (_, content, calls) = whole;
    assert!(reasoning_tags.is_some() || !calls.is_empty() || content == text, "text was lost");
    for (name, arguments) in calls {
        let json = serde_json::from_str::<&serde_json::value::RawValue>(&arguments);
        assert!(!name.is_empty() && arguments.starts_with('{') && json.is_ok());
    }
});
