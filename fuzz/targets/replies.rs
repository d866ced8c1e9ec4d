//! A model's reply. The first two bytes choose its style, its reasoning and where it is cut.

#![no_main]

use quantmill_text::reply::{Call, CallStyle, Dialect, Part, Splitter};

/// The reasoning, the content and the calls of a text that comes in pieces of `size` characters.
fn split(mut splitter: Splitter, text: &[char], size: usize) -> (String, String, Vec<Call>) {
    let pieces = text.chunks(size).map(String::from_iter);
    let mut parts: Vec<_> = pieces.flat_map(|piece| splitter.push(&piece)).collect();
    parts.extend(splitter.finish());
    let (mut reasoning, mut content, mut calls) = (String::new(), String::new(), vec![]);
    for part in parts {
        match part {
            Part::Reasoning(text) => reasoning += &text,
            Part::Content(text) => content += &text,
            Part::Call(call) => calls.push(call),
        }
    }
    (reasoning, content, calls)
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [kind, size, text @ ..] = input else { return };
    let (kind, text) = (usize::from(*kind), String::from_utf8_lossy(text));
    let thinking = Dialect::of("<think>").thinking_after(["", "<think>", "</think>"][kind / 4 % 3]);
    let splitter = Splitter::new(thinking, Some(CallStyle::ALL[kind % 4]));
    let characters: Vec<_> = text.chars().collect();
    let whole = split(splitter.clone(), &characters, usize::MAX);
    assert_eq!(split(splitter, &characters, 1 + usize::from(size % 16)), whole);

    let (_, content, calls) = whole;
    assert!(thinking.is_some() || !calls.is_empty() || content == text, "text was lost");
    for Call { name, arguments } in calls {
        let json = serde_json::from_str::<&serde_json::value::RawValue>(&arguments);
        assert!(!name.is_empty() && arguments.starts_with('{') && json.is_ok());
    }
});
