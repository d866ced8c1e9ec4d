//! A reply is split the same way however its text is chunked.

use quantmill_text::reply::{ChatFormat, Finish, ReplyEvent, Splitter};
use quantmill_text::{ReplyOptions, ReplySpec, Template};
use serde_json::{Value, json};

use crate::harness::{BYTES, Reply, chat, format, say, split, split_anywhere, tokenizer, tool};

fn tools() -> [Value; 2] {
    let properties = json!({
        "s": { "type": "string" },
        "n": { "type": "integer" },
        "b": { "type": "boolean" },
        "list": { "$ref": "#/$defs/list" },
        "maybe": { "anyOf": [{ "type": "string" }, { "type": "null" }] },
        "digits": { "enum": ["1", "2"] },
    });
    let f = json!({ "properties": properties, "$defs": { "list": { "type": "array" } } });
    [tool("f", f, false), tool("g", Value::Null, false)]
}

fn spec(format: ChatFormat, prompt: &str) -> ReplySpec {
    ReplySpec::message(format, prompt, &tools(), &ReplyOptions::default()).unwrap()
}

#[test]
fn reasoning_is_what_the_tags_at_the_start_enclose() {
    let (think, gemma, command) = ("<think>", "<channel|>", "<|END_THINKING|>");
    for (source, prompt, text, reasoning, content) in [
        (think, "", "\n<think>\nOne < two.\n</think>\n\nYes ", "One < two.", "Yes "),
        (think, "", "<think>a</thin k><</think>b</think>", "a</thin k><", "b</think>"),
        (think, "", " No <think>é</think>", "", " No <think>é</think>"),
        (think, "", "<think>cut </thi", "cut </thi", ""),
        (think, "", " <thi", "", " <thi"),
        (think, "<think>\n", "begun</think>done", "begun", "done"),
        (think, "<think>\n\n</think>\n\n", "<think>a</think>", "", "<think>a</think>"),
        ("[/THINK]", "", "[THINK]a[/THINK][b]", "a", "[b]"),
        (gemma, "", "<|channel>thought\na\n<channel|>b", "a", "b"),
        (gemma, "<|channel>thought\n", "a<channel|>b", "a", "b"),
        (gemma, "<|channel>thought\n<channel|>", "<|channel>thought\n<channel|>b", "", "b"),
        (command, "<|START_THINKING|>", "a<|END_THINKING|><|START_TEXT|>b<|END_TEXT|>", "a", "b"),
        ("<response></response>", "", "<think>a</think><response>b</response>", "a", "b"),
        (
            "<response></response>",
            "",
            "XML: <response>b</response>",
            "",
            "XML: <response>b</response>",
        ),
        (
            "[BEGIN FINAL RESPONSE]",
            "",
            "Here are my reasoning steps:\na\n[BEGIN FINAL RESPONSE]\nb\n[END FINAL RESPONSE]",
            "a",
            "b",
        ),
    ] {
        let spec =
            ReplySpec::message(ChatFormat::of(source), prompt, &[], &ReplyOptions::default());
        assert_eq!(split_anywhere(&spec.unwrap(), text).texts(), [reasoning, content, ""]);
    }
}

#[test]
fn muse_s_messages_are_reasoning_content_and_calls_by_their_recipients() {
    let next = "<|eom|><|start|>assistant";
    let call = |name, arguments| {
        let invoke = format!("<atem:invoke name=\"{name}\">\n{arguments}</atem:invoke>");
        format!(" to={name}<|message|><atem:function_calls>\n{invoke}\n</atem:function_calls>")
    };
    let (f, g) = (call("f", "<atem:parameter name=\"n\">1</atem:parameter>\n"), call("g", ""));
    for (text, content, calls) in [
        (" to=user<|message|>Yes, to=you.".into(), "Yes, to=you.", ""),
        ("<|message|>{}".into(), "{}", ""),
        (format!("{f}{next}{g}"), "", r#"f{"n": 1}g{}"#),
        (format!(" to=commentary<|message|>Wait.{next}{g}"), "Wait.", "g{}"),
    ] {
        let (spec, thought) = (spec(format("Muse"), ""), format!(" to=self<|message|>Hm.{next}"));
        assert_eq!(split_anywhere(&spec, &text).texts(), ["", content, calls]);
        assert_eq!(split_anywhere(&spec, &(thought + &text)).texts(), ["Hm.", content, calls]);
    }
}

#[test]
fn harmony_s_channels_are_reasoning_content_and_calls() {
    let thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant";
    for (text, content, calls) in [
        ("<|channel|>final<|message|>Yes, to=you.", "Yes, to=you.", ""),
        ("<|channel|>final <|constrain|>json<|message|>{}", "{}", ""),
        (
            r#"<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"n":1}"#,
            "",
            r#"f{"n": 1}"#,
        ),
        (r#" to=functions.f<|channel|>commentary json<|message|>{"n":1}"#, "", r#"f{"n": 1}"#),
        ("<|channel|>analysis to=functions.g<|message|>{}", "", "g{}"),
        (
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant<|channel|>commentary to=functions.g<|message|>{}",
            "Wait.",
            "g{}",
        ),
        (
            "<|channel|>commentary<|message|>One.<|end|><|start|>assistant<|channel|>final<|message|>Two.",
            "One.\n\nTwo.",
            "",
        ),
        ("<|channel|>commentary to=assistant<|channel|>final<|message|>Yes.", "Yes.", ""),
        ("<|channel|>fin", "", ""),
    ] {
        let spec = spec(format("Harmony"), "");
        assert_eq!(split_anywhere(&spec, text).texts(), ["", content, calls]);
        assert_eq!(
            split_anywhere(&spec, &format!("{thought}{text}")).texts(),
            ["Hm.", content, calls]
        );
    }
    assert_eq!(split_anywhere(&spec(format("Harmony"), ""), "to=day").content, "to=day");
}

#[test]
fn calls_are_found_in_the_forms_that_models_write() {
    let (f, both) = (r#"f{"s": "}\"</tool_call>é"}"#, r#"f{"s": "}\"</tool_call>é"}g{}"#);
    for (syntax, text, content, calls) in [
        (
            "Hermes",
            "Wait.\n<tool_call>\n{F}\n</tool_call>\n<tool_call>{G}</tool_call>\n",
            "Wait.",
            both,
        ),
        ("Hermes", "<<tool_call>{F}", "<", f),
        ("Hermes", "One.<tool_call>{F}</tool_call> Two.", "One.\n\nTwo.", f),
        ("Hermes", "<tool_call>[{F}, {G}]</tool_call>", "", both),
        ("Hermes", r#"<tool_call>{"arguments": {X}, "name": "f"}</tool_call>"#, "", f),
        ("Hermes", r#"<tool_call>{"name": "g", "arguments": "{}"}"#, "", "g{}"),
        ("Hermes", r#"<tool_call>{"name": "g"}"#, "", "g{}"),
        (
            "Hermes",
            "<tool_call>{\n  \"name\" : \"g\",\n  \"arguments\":{ }\n}</tool_call>",
            "",
            "g{}",
        ),
        ("Llama 3", r#" {"name": "f", "parameters": {X}}; {G}"#, "", both),
        ("Llama 3", r#"{"type": "function", "name": "f", "parameters": {X}}"#, "", f),
        ("Mistral Nemo", "Wait.[TOOL_CALLS] [{F}, {G}]", "Wait.", both),
        ("Mistral 3", "[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{X}[TOOL_CALLS]g[ARGS]{}", "", both),
        ("Granite 3", "<|tool_call|>[{F}, {G}]", "", both),
        (
            "Qwen XML",
            "<function=f>\n<parameter=s>\n}\"</tool_call>é\n</parameter>\n</function>\n</tool_call>",
            "",
            f,
        ),
        (
            "Qwen XML",
            "<tool_call>\n<function=f>\n<parameter=s>\n}\"</tool_call>é\n</function>\n</tool_call>",
            "",
            f,
        ),
        (
            "GLM",
            "<tool_call>f\n<arg_key>s</arg_key>\n<arg_value>}\"</tool_call>é</arg_value>\n</tool_call><tool_call>g</tool_call>",
            "",
            both,
        ),
        (
            "Gemma 4",
            "<|tool_call>call:f{s:<|\"|>}\"</tool_call>é<|\"|>}<tool_call|><|tool_call>call:g{}<tool_call|>",
            "",
            both,
        ),
        (
            "LFM2",
            "<|tool_call_start|>[f(s='}\"</tool_call>é'), g()]<|tool_call_end|>See(it)",
            "See(it)",
            both,
        ),
        (
            "DeepSeek V3.1",
            "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>f<｜tool▁sep｜>{X}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
            "",
            f,
        ),
    ] {
        let text = text
            .replace("{F}", r#"{"name": "f", "arguments": {X}}"#)
            .replace("{G}", r#"{"name": "g", "arguments": {}}"#)
            .replace("{X}", r#"{"s": "}\"</tool_call>é"}"#);
        let spec = spec(format(syntax), "");
        assert_eq!(split_anywhere(&spec, &text).texts(), ["", content, calls]);
        assert_eq!(
            split_anywhere(&spec, &format!("<think>Hm.</think>\n{text}")).texts(),
            ["Hm.", content, calls]
        );
    }
}

#[test]
fn a_call_ends_reasoning_but_a_mention_of_its_tag_does_not() {
    let call = r#"<tool_call>{"name": "g", "arguments": {}}</tool_call>"#;
    for (text, expected) in [
        (format!("Use it.\n{call}"), ["Use it.", "", "g{}"]),
        (format!("Use it.\n{call}\n</think>\nDone."), ["Use it.", "Done.", "g{}"]),
        ("No <tool_call> tag.</think>Yes.".into(), ["No <tool_call> tag.", "Yes.", ""]),
    ] {
        assert_eq!(split_anywhere(&spec(format("Hermes"), "<think>"), &text).texts(), expected);
    }
}

#[test]
fn bare_values_are_typed_by_the_schema() {
    for (key, written, expected) in [
        ("s", "1", json!("1")),
        ("s", "\"quoted\"", json!("\"quoted\"")),
        ("s", "{\"a\": null}", json!("{\"a\": null}")),
        ("s", "\n  two\n\n", json!("\n  two\n\n")),
        ("s", "", json!("")),
        ("s", "a </parameter> tag", json!("a </parameter> tag")),
        ("digits", "1", json!("1")),
        ("n", " 12 ", json!(12)),
        ("n", "twelve", json!("twelve")),
        ("b", "True", json!(true)),
        (
            "list",
            "['a', None, {\"b\": \"</parameter>\"}]",
            json!(["a", null, { "b": "</parameter>" }]),
        ),
        ("maybe", "null", json!(null)),
        ("maybe", "nullify", json!("nullify")),
        ("maybe", "7", json!("7")),
        ("unlisted", "7", json!(7)),
        ("unlisted", "007", json!("007")),
        ("unlisted", "[link](url)", json!("[link](url)")),
    ] {
        let text = format!(
            "<tool_call>\n<function=f>\n<parameter={key}>\n{written}\n</parameter>\n</function>\n</tool_call>"
        );
        let calls = split_anywhere(&spec(format("Qwen XML"), ""), &text).parsed_calls();
        assert_eq!(calls, [("f".into(), json!({ key: expected }))], "{written}");
    }
}

#[test]
fn arguments_with_one_reading_are_repaired_and_others_stay_as_written() {
    for (written, expected) in [
        ("{\"s\": \"a\nb\"}}", r#"{"s": "a\nb"}"#),
        (r#"{"s": "\d \ud83e\udd99 \ud83e \u00e9"}}"#, "{\"s\": \"\\\\d 🦙 \u{fffd} é\"}"),
        (r#"{"s": "say "hi" now"}}"#, r#"{"s": "say \"hi\" now"}"#),
        ("{'s': 'it\\'s', n: 1e-05, 'b': False,}}", r#"{"s": "it's", "n": 1e-05, "b": false}"#),
        (r#"{"list": [1, {"n": 2"#, r#"{"list": [1, {"n": 2}]}"#),
        (r#"{"n": 1 + 2}}"#, r#"{"n": 1 + 2}}"#),
        (r#"{"list": [1}, "n": 2}}"#, r#"{"list": [1}, "n": 2}}"#),
    ] {
        let text =
            format!("<tool_call>{{\"name\": \"f\", \"arguments\": {written}</tool_call>Next");
        assert_eq!(
            split_anywhere(&spec(format("Hermes"), ""), &text).texts(),
            ["", "Next", &format!("f{expected}")]
        );
    }
}

#[test]
fn a_missing_tag_or_a_bare_quote_neither_merges_nor_cuts_arguments() {
    let (xml, glm, gemma, lfm) = ("Qwen XML", "GLM", "Gemma 4", "LFM2");
    for (syntax, text, calls) in [
        (
            xml,
            "<function=f>\n<parameter=s>\na\n<parameter=n>\n1\n</parameter>\n</function>",
            r#"f{"s": "a", "n": 1}"#,
        ),
        (
            xml,
            "<tool_call><function=f><parameter=s>\na\n</function>\n</tool_call>\n<tool_call><function=g></function></tool_call>",
            r#"f{"s": "a"}g{}"#,
        ),
        (
            xml,
            "<function=f><parameter=s><parameter=s> <parameter=other></parameter></function>",
            r#"f{"s": "<parameter=s> <parameter=other>"}"#,
        ),
        (
            glm,
            "<tool_call>f<arg_key>n</arg_key><arg_value>1</arg_value><arg_key>s</arg_key>a</arg_value></tool_call>",
            r#"f{"n": 1, "s": "a"}"#,
        ),
        (gemma, "<|tool_call>call:f(s:<|\"|>a<|\"|>)<tool_call|>", r#"f{"s": "a"}"#),
        (gemma, "<|tool_call>:f{s:a b<|\"|>,n:1}<tool_call|>", r#"f{"s": "a b", "n": 1}"#),
        (
            lfm,
            "<|tool_call_start|>[f(s='print('a', d['b'])\n[g('c')]', n=1)]<|tool_call_end|>",
            r#"f{"s": "print('a', d['b'])\n[g('c')]", "n": 1}"#,
        ),
        (lfm, "<|tool_call_start|>[f(s='open('a')'), g()]", r#"f{"s": "open('a')"}g{}"#),
    ] {
        assert_eq!(split_anywhere(&spec(format(syntax), ""), text).texts(), ["", "", calls]);
    }
}

#[test]
fn arguments_stream_as_they_are_written_and_a_cut_call_is_never_completed() {
    for (syntax, text) in [
        ("Hermes", r#"<tool_call>{"name": "f", "arguments": {"n": 1, "s": "rm -r /tmp"#),
        ("Harmony", r#"<|channel|>commentary to=functions.f<|message|>{"n": 1, "s": "rm -r /tmp"#),
        ("Qwen XML", "<tool_call><function=f><parameter=n>1</parameter><parameter=s>\nrm -r /tmp"),
        (
            "GLM",
            "<tool_call>f<arg_key>n</arg_key><arg_value>1</arg_value><arg_key>s</arg_key><arg_value>rm -r /tmp",
        ),
        ("Gemma 4", "<|tool_call>call:f{n:1,s:<|\"|>rm -r /tmp"),
        ("LFM2", "<|tool_call_start|>[f(n=1, s='rm -r /tmp"),
    ] {
        let spec = spec(format(syntax), "");
        let so_far = Reply::of(Splitter::new(&spec).push(text).collect());
        assert_eq!(so_far.texts(), ["", "", r#"f{"n": 1, "s": "rm -r /tmp"#]);
        let (mut decoder, mut events) = (spec.decoder(&[]), vec![]);
        text.bytes().for_each(|byte| decoder.push(&BYTES, byte.into(), None, &mut events));
        decoder.push(&BYTES, BYTES.end_tokens()[0], Some(Finish::EndToken), &mut events);
        assert_eq!(events.last(), Some(&ReplyEvent::End(Finish::UnfinishedCall)), "{syntax}");
        for (cut, _) in text.char_indices() {
            let calls = split(&spec, [&text[..cut]], true).parsed_calls();
            assert!(calls.iter().all(|(_, arguments)| !arguments.is_object()), "{}", &text[..cut]);
        }
    }
}

#[test]
fn what_only_looks_like_a_call_stays_text() {
    for (syntax, text) in [
        ("Hermes", "The <tool_call> tag, or <tool_"),
        ("Hermes", r#"<tool_call>{"name": "f", "arguments": [1]}</tool_call>"#),
        ("Hermes", r#"<tool_call>{"name": "f", "argu"#),
        ("Llama 3", r#"{"name": "Ada", "born": 1815} "#),
        ("Llama 3", r#"Say {"name": "f", "parameters": {}}"#),
        ("Mistral Nemo", "[TOOL_CALLS][] [1]"),
        ("Mistral 3", "[TOOL_CALLS][ARGS]{}"),
        ("GLM", "<tool_call>is a tag"),
        ("Qwen XML", "Write <function=name> there."),
    ] {
        assert_eq!(split_anywhere(&spec(format(syntax), ""), text).texts(), ["", text, ""]);
    }
}

#[test]
fn any_mix_of_markers_splits_alike_in_any_pieces_and_loses_no_text() {
    let words = r#"<think> </think> <tool_call> </tool_call> [TOOL_CALLS] [ARGS] [CALL_ID] < [ ] { } ( ) " ' \ \u d83e ; : , = f s n 1 null é 🦙 "name" {"name":"f","arguments": {} <function=f> </function> <parameter=s> <parameter=list> </parameter> <arg_key>n</arg_key><arg_value> </arg_value> <|tool_call>call:f <|"|> <|tool_call_start|>[f( <|channel|> analysis to=f <|message|> <|end|>"#;
    let words: Vec<_> = words.split(' ').chain([" ", "\n"]).collect();
    let (formats, mut rng) = (Vec::from_iter(ChatFormat::all()), fastrand::Rng::with_seed(3));
    for format in formats {
        let specs = ["</think>", "", "<think>"].map(|prompt| spec(format, prompt));
        for round in 0..6000 {
            let pieces: Vec<_> =
                (0..rng.usize(..14)).map(|_| words[rng.usize(..words.len())]).collect();
            let (text, spec, is_cut) = (pieces.concat(), &specs[round % 3], rng.bool());
            let reply = split(spec, pieces, is_cut);
            assert_eq!(reply, split(spec, text.split(""), is_cut), "{text}");
            let is_all_content = round % 3 == 0
                && reply.calls.is_empty()
                && !["Harmony", "Muse"].contains(&format.call_syntax_name());
            assert!(!is_all_content || reply.content == text, "{text} became {reply:?}");
        }
    }
}

#[test]
fn markers_may_be_control_tokens() {
    for (source, controls, text, calls) in [
        (
            "<|channel|><|message|>",
            &[
                "<|channel|>",
                "<|message|>",
                "<|start|>",
                "<|end|>",
                "<|constrain|>",
                "<|call|>",
                "<|return|>",
            ][..],
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>{\"s\":\"a\"}<|call|>",
            r#"f{"s": "a"}"#,
        ),
        (
            "<|tool_call><channel|>",
            &[
                "<|channel>",
                "<channel|>",
                "<|tool_call>",
                "<tool_call|>",
                "<|\"|>",
                "<|tool_response>",
            ],
            "<|channel>thought\nHm.<channel|><|tool_call>call:f{s:<|\"|>a<|\"|>}<tool_call|><|tool_response>",
            r#"f{"s": "a"}"#,
        ),
    ] {
        let (tokenizer, template) =
            (tokenizer(controls), Template::new(&format!("{{# {source} #}}")).unwrap());
        let chat = chat(json!({ "messages": [say("user", "Hi")], "tools": tools() }));
        let (_, spec) = tokenizer.prepare_chat(&template, &chat, &ReplyOptions::default()).unwrap();
        let (mut decoder, mut events) = (spec.decoder(&[]), vec![]);
        for token in tokenizer.encode(text).unwrap() {
            let finish = tokenizer.end_tokens().contains(&token).then_some(Finish::EndToken);
            decoder.push(&tokenizer, token, finish, &mut events);
        }
        assert_eq!(events.last(), Some(&ReplyEvent::End(Finish::EndToken)));
        assert_eq!(Reply::of(events).texts(), ["Hm.", "", calls]);
    }
}

#[test]
fn a_reply_that_may_call_once_ends_after_its_call_with_no_grammar() {
    let options = ReplyOptions { parallel_tool_calls: false, ..ReplyOptions::default() };
    let spec = ReplySpec::message(format("Mistral 3"), "", &tools(), &options).unwrap();
    let (mut decoder, mut events) = (spec.decoder(&["it. [".into()]), vec![]);
    b"Do it.[TOOL_CALLS]g[ARGS]{}"
        .iter()
        .for_each(|&byte| decoder.push(&BYTES, byte.into(), None, &mut events));
    assert!(!spec.needs_guide() && events.pop() == Some(ReplyEvent::End(Finish::EndToken)));
    assert!(matches!(events.last(), Some(ReplyEvent::CallArguments(_))));
    assert_eq!(Reply::of(events).texts(), ["", "Do it.", "g{}"]);
}
