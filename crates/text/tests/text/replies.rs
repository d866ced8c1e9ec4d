//! A reply is split the same way however its text is chunked.

use quantmill_text::Chat;
use quantmill_text::reply::ToolCallFormat::{self, Hermes, Llama3, MistralList, MistralNamed};
use quantmill_text::reply::{ChatFormat, ReasoningTags, ReplyEvent, Splitter};
use serde_json::json;

pub fn reasoning_tags(prompt: &str) -> Option<ReasoningTags> {
    ChatFormat::of("<think>").reasoning_after(prompt)
}

/// The reasoning, the content, and each call as `name(arguments)`.
pub fn split<'a>(mut splitter: Splitter, pieces: impl IntoIterator<Item = &'a str>) -> [String; 3] {
    let mut events = vec![];
    pieces.into_iter().for_each(|piece| events.extend(splitter.push(piece)));
    events.extend(splitter.finish());
    let [mut reasoning, mut content, mut calls] = [const { String::new() }; 3];
    for event in events {
        match event {
            ReplyEvent::Reasoning(text) => reasoning += &text,
            ReplyEvent::Content(text) => content += &text,
            ReplyEvent::CallStart(name) => calls += &name,
            ReplyEvent::CallArguments(arguments) => calls += &format!("({arguments})"),
            ReplyEvent::End(_) => panic!("only the decoder ends a reply"),
        }
    }
    [reasoning, content, calls]
}

#[track_caller]
fn assert_splits(splitter: &Splitter, text: &str, expected: [&str; 3]) {
    for (cut, _) in text.char_indices() {
        assert_eq!(split(splitter.clone(), [&text[..cut], &text[cut..]]), expected, "at {cut}");
    }
    assert_eq!(split(splitter.clone(), text.split("")), expected);
}

#[test]
fn reasoning_is_what_the_tags_at_the_start_enclose() {
    for (prompt, text, reasoning, content) in [
        ("", "\n<think>\nOne < two.\n</think>\n\nYes ", "One < two.", "Yes "),
        ("", "<think>a</thin k><</think>b</think>", "a</thin k><", "b</think>"),
        ("", " No <think>é</think>", "", " No <think>é</think>"),
        ("", "<think>cut </thi", "cut </thi", ""),
        ("", " <thi", "", " <thi"),
        ("<think>\n", "begun</think>done", "begun", "done"),
        ("<think>\n\n</think>\n\n", "<think>a</think>", "", "<think>a</think>"),
    ] {
        assert_splits(&Splitter::new(reasoning_tags(prompt), None), text, [reasoning, content, ""]);
    }
}

#[test]
fn calls_are_found_in_every_style() {
    let (f, both) = (r#"f({"x": "}\"</tool_call>é"})"#, r#"f({"x": "}\"</tool_call>é"})g({})"#);
    for (style, text, content, calls) in [
        (
            Hermes,
            "Wait.\n<tool_call>\n{F}\n</tool_call>\n<tool_call>{G}</tool_call>\n",
            "Wait.",
            both,
        ),
        (Hermes, "<<tool_call>{F}", "<", f),
        (Hermes, "<tool_call>{F}</tool_call> Done.", "Done.", f),
        (Hermes, r#"<tool_call>{"arguments": "{}", "name": "g"}"#, "", "g({})"),
        (Hermes, r#"<tool_call>{"name": "g"}"#, "", "g({})"),
        (Llama3, r#" {"name": "f", "parameters": {X}}; {G}"#, "", both),
        (MistralList, "Wait.[TOOL_CALLS] [{F}, {G}]", "Wait.", both),
        (MistralNamed, "[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{X}[TOOL_CALLS]g[ARGS]{}", "", both),
    ] {
        let text = text
            .replace("{F}", r#"{"name": "f", "arguments": {X}}"#)
            .replace("{G}", r#"{"name": "g", "arguments": {}}"#)
            .replace("{X}", r#"{"x": "}\"</tool_call>é"}"#);
        let splitter = Splitter::new(reasoning_tags(""), Some(style));
        assert_splits(&splitter, &text, ["", content, calls]);
        let thought = format!("<think>{text}.</think>\n{text}");
        assert_splits(&splitter, &thought, [&format!("{}.", text.trim_start()), content, calls]);
    }
}

#[test]
fn what_only_looks_like_a_call_stays_text() {
    for (style, text) in [
        (Hermes, "The <tool_call> tag, or <tool_"),
        (Hermes, r#"a <tool_call>{"name": "f", "arguments": {"x": 1}</tool_call> b"#),
        (Hermes, r#"<tool_call>{"name": "f", "arguments": [1]}</tool_call>"#),
        (Hermes, r#"<tool_call>{"name": "f", "argu"#),
        (Llama3, r#"{"name": "Ada", "born": 1815} "#),
        (Llama3, r#"Say {"name": "f", "parameters": {}}"#),
        (MistralList, "[TOOL_CALLS][] [1]"),
        (MistralNamed, "[TOOL_CALLS][ARGS]{}"),
    ] {
        assert_splits(&Splitter::new(None, Some(style)), text, ["", text, ""]);
    }
}

#[test]
fn any_mix_of_markers_splits_alike_in_any_pieces_and_loses_no_text() {
    let words = r#"<think> </think> <tool_call> </tool_call> [TOOL_CALLS] [ARGS] [CALL_ID] < [ ] { } " \ ; : , f é 🦙 "name" {"name":"f","arguments":{}} {}"#;
    let words: Vec<_> = words.split(' ').chain([" ", "\n"]).collect();
    let mut rng = fastrand::Rng::with_seed(3);
    for round in 0..20_000 {
        let pieces: Vec<_> =
            (0..rng.usize(..14)).map(|_| words[rng.usize(..words.len())]).collect();
        let (text, style) = (pieces.concat(), Some(ToolCallFormat::ALL[round % 4]));
        let splitter = Splitter::new(reasoning_tags(["", "<think>", "</think>"][round % 3]), style);
        assert_eq!(split(splitter.clone(), pieces), split(splitter, text.split("")), "{text}");
        let [_, content, calls] = split(Splitter::new(None, style), [&*text]);
        assert!(content == text || !calls.is_empty(), "{text} became {content}");
    }
}

#[test]
fn published_templates_tell_their_style() {
    let Some(folder) = crate::corpus("templates") else { return };
    for (name, own_style, thinks) in [
        ("Qwen-Qwen2.5-7B-Instruct", Some(Hermes), false),
        ("Qwen-Qwen3-0.6B", Some(Hermes), true),
        ("NousResearch-Hermes-3-Llama-3.1-8B-tool_use", Some(Hermes), false),
        ("meta-llama-Llama-3.2-3B-Instruct", Some(Llama3), false),
        ("meta-llama-Llama-3.3-70B-Instruct", Some(Llama3), false),
        ("mistralai-Mistral-Nemo-Instruct-2407", Some(MistralList), false),
        ("Mistral-Small-3.2-24B-Instruct-2506", Some(MistralNamed), false),
        ("mistralai-Ministral-3-14B-Reasoning-2512", Some(MistralNamed), true),
        ("deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", None, true),
        ("Qwen3.5-4B", None, true),
        ("google-gemma-2-2b-it", None, false),
    ] {
        let source = std::fs::read_to_string(folder.join(format!("{name}.jinja"))).unwrap();
        let chat_format = ChatFormat::of(&source);
        let mut chat = Chat { tools: vec![json!({})], ..Chat::default() };
        chat_format.inline_tools(&mut chat);
        let style = (!chat.tools.is_empty()).then(|| chat_format.call_format());
        assert_eq!(
            (style, chat_format.reasoning_after("").is_some()),
            (own_style, thinks),
            "{name}"
        );
    }
}

#[test]
fn a_template_without_tools_gets_them_as_plain_messages() {
    let call = json!({ "function": { "name": "now", "arguments": "{}" } });
    let mut chat: Chat = serde_json::from_value(json!({
        "tools": [{ "function": { "name": "now" } }],
        "messages": [
            { "role": "user", "content": "Time?" },
            { "role": "assistant", "tool_calls": [call] },
            { "role": "tool", "content": "9" },
            { "role": "tool", "content": "10" },
        ],
    }))
    .unwrap();
    ChatFormat::of("").inline_tools(&mut chat);
    let first = chat.messages[0]["content"].as_str().unwrap();
    assert!(first.contains(r#"{"name":"now"}"#) && first.ends_with("\n\nTime?"));
    let call = "<tool_call>\n{\"name\": \"now\", \"arguments\": {}}\n</tool_call>";
    let results = "<tool_response>\n9\n</tool_response>\n<tool_response>\n10\n</tool_response>";
    let rest = [("assistant", call), ("user", results)];
    assert_eq!(
        chat.messages[1..],
        rest.map(|(role, text)| json!({ "role": role, "content": text }))
    );
}
