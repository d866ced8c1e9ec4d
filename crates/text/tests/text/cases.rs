//! Requests of real clients, each with the reply of a real model, through a published template.

use quantmill_text::{Constraint, ReplyOptions, Template, ToolChoice};
use serde_json::{Value, json};

use crate::harness::{
    BYTES, accepts, call, calling, chat, prepare, published_as, result, say, split_anywhere, tool,
};

const OSLO: &str = r#"weather{"city": "Oslo"}"#;
const HERMES: &str =
    "<tool_call>\n{\"name\": \"weather\", \"arguments\": {\"city\": \"Oslo\"}}\n</tool_call>";

fn weather() -> Value {
    tool(
        "weather",
        json!({ "type": "object", "properties": { "city": { "type": "string" } }, "required": ["city"] }),
        false,
    )
}

fn question() -> Value {
    say("user", "How warm is it in Oslo?")
}

#[test]
fn a_model_is_prompted_by_its_own_template_and_read_in_its_own_syntax() {
    let xml = "Checking.\n</think>\n\n<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>";
    let granite = r#"<|tool_call|>[{"name": "weather", "arguments": {"city": "Oslo"}}, {"name": "weather", "arguments": {"city": "Lima"}}]"#;
    for (name, text, reasoning, calls) in [
        ("Qwen3.5-4B", xml.into(), "Checking.", OSLO.into()),
        (
            "Qwen-Qwen3-0.6B",
            format!("<think>\nI need the tool.\n{HERMES}"),
            "I need the tool.",
            OSLO.into(),
        ),
        (
            "Qwen-Qwen2.5-7B-Instruct",
            HERMES.replace("Oslo", "Os\nlo"),
            "",
            OSLO.replace("Oslo", "Os\\nlo"),
        ),
        (
            "ibm-granite-granite-3.3-2B-Instruct",
            granite.into(),
            "",
            OSLO.to_owned() + &OSLO.replace("Oslo", "Lima"),
        ),
    ] {
        let Some(template) = published_as(name) else { return };
        let given =
            json!({ "messages": [say("system", "Be brief."), question()], "tools": [weather()] });
        let (prompt, spec) = prepare(&template, given.clone()).unwrap();
        assert_eq!(prompt, BYTES.encode_chat(&template, &given.to_string()).unwrap(), "{name}");
        assert_eq!(split_anywhere(&spec, &text).texts(), [reasoning, "", &calls]);
    }
}

#[test]
fn a_pattern_with_a_lookahead_is_passed_over_in_a_tool_that_is_not_strict() {
    let Some(template) = published_as("Qwen-Qwen2.5-7B-Instruct") else { return };
    let to = json!({ "type": "string", "pattern": r"^(?!\.)[a-z.]+@[a-z]+\.[a-z]+$" });
    let mail = tool(
        "mail",
        json!({ "type": "object", "properties": { "to": to }, "required": ["to"] }),
        false,
    );
    let chat = chat(json!({ "messages": [question()], "tools": [weather(), mail] }));
    for tool_choice in [ToolChoice::Auto, ToolChoice::Required] {
        let options =
            ReplyOptions { tool_choice, parallel_tool_calls: false, ..ReplyOptions::default() };
        let (_, spec) = BYTES.prepare_chat(&template, &chat, &options).unwrap();
        assert!(accepts(&spec, HERMES));
        assert_eq!(split_anywhere(&spec, HERMES).texts(), ["", "", OSLO]);
    }
}

#[test]
fn histories_that_a_template_refuses_are_rewritten() {
    let oslo = |id| call(id, "weather", r#"{"city": "Oslo"}"#);
    let llama = "assistant<|end_header_id|>\n\n{\"name\": \"weather\", \"parameters\": {\"city\": \"Oslo\"}}<|eot_id|><|start_header_id|>ipython<|end_header_id|>\n\n\"4 C\"<|eot_id|><|start_header_id|>";
    let (nemo, foreign) = ("mistralai-Mistral-Nemo-Instruct-2407", "call_0a1b2c3d4e50");
    for (name, messages, expected) in [
        (
            "meta-llama-Llama-3.3-70B-Instruct",
            json!([
                question(),
                calling(&[oslo("abcdefgh0"), oslo("abcdefgh1")]),
                result("abcdefgh0", "4 C"),
                result("abcdefgh1", "4 C")
            ]),
            &*llama.repeat(2),
        ),
        (
            nemo,
            json!([question(), calling(&[oslo(foreign)]), result(foreign, "4 C")]),
            r#""id": "c00000001"}]<|im_end|>[TOOL_RESULTS]{"content": 4 C, "call_id": "c00000001"}"#,
        ),
        (
            nemo,
            json!([question(), say("user", "And in Lima?")]),
            "[INST]How warm is it in Oslo?\n\nAnd in Lima?[/INST]",
        ),
    ] {
        let Some(template) = published_as(name) else { return };
        let (prompt, _) =
            prepare(&template, json!({ "messages": messages, "tools": [weather()] })).unwrap();
        assert!(prompt.text.contains(expected), "{}", prompt.text);
    }
}

#[test]
fn a_response_schema_that_is_not_strict_may_have_any_keyword() {
    let map = json!({ "type": "object", "propertyNames": { "type": "string" }, "additionalProperties": { "type": "string" } });
    let schema = json!({ "type": "object", "properties": { "v": map }, "required": ["v"] });
    let options = ReplyOptions {
        constraint: Some(Constraint::Json { schema, strict: false }),
        ..ReplyOptions::default()
    };
    let (template, chat) =
        (Template::new("Hello").unwrap(), chat(json!({ "messages": [question()] })));
    let (_, spec) = BYTES.prepare_chat(&template, &chat, &options).unwrap();
    assert!(accepts(&spec, r#"{"v": {"a": "b"}}"#) && !accepts(&spec, r#"{"v": {"a": 1}}"#));
}
