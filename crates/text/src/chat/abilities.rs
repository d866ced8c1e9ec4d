//! Finds out what a template can render, by giving it small chats and looking for their texts.
//!
//! A template that meets something unexpected often drops it without a word, so an error cannot be
//! waited for.

use serde_json::{Value, json};

use super::history::REASONING;
use crate::reply::{ChatFormat, ReplyEvent, Splitter};
use crate::{Chat, ReplyOptions, ReplySpec, Template};

/// Each field is true if the template needs no help with it.
#[derive(Clone, Copy, Debug)]
pub struct Abilities {
    /// The template's format, without its call syntax if that is not the one that it seemed to be.
    pub format: ChatFormat,
    pub system: bool,
    /// A system message in a chat that does not end with the user's message.
    pub system_before_results: bool,
    /// System messages after the first message.
    pub later_system: bool,
    pub tools: bool,
    pub calls: bool,
    pub parallel_calls: bool,
    /// Ids that are not nine letters and digits.
    pub any_id: bool,
    pub content_with_calls: bool,
    pub content_and_reasoning_with_calls: bool,
    pub results: bool,
    /// Reasoning in a field, or nowhere. Mistral's templates want it as a part of the content.
    pub reasoning_in_field: bool,
}

impl Abilities {
    pub fn of(template: &Template) -> Self {
        let parameters = json!({ "type": "object", "properties": { "key": { "type": "string", "description": "Text" } }, "required": ["key"] });
        let function =
            json!({ "name": "probe", "description": "TOOL_1", "parameters": parameters });
        let tools = [json!({ "type": "function", "function": function })];
        let render = |messages: &[&Value], tools: &[Value]| {
            let variables = [
                ("bos_token", json!("")),
                ("eos_token", json!("")),
                ("enable_thinking", json!(true)),
            ];
            let chat = Chat {
                messages: messages.iter().copied().cloned().collect(),
                tools: tools.into(),
                variables: variables.into_iter().map(|(name, it)| (name.into(), it)).collect(),
                ..Chat::default()
            };
            template.render(&chat).unwrap_or_default()
        };
        let say = |role: &str, content: &str| json!({ "role": role, "content": content });
        let (system, system_2) = (&say("system", "SYSTEM_1"), &say("system", "SYSTEM_2"));
        let (user, user_2, reply) =
            (&say("user", "USER_1"), &say("user", "USER_2"), &say("assistant", "REPLY_1"));

        // A template that does not even show a plain chat is given every chat as it is.
        let is_odd = !has(&render(&[user, reply, user_2], &[]), &["USER_1", "REPLY_1", "USER_2"]);
        let shows = |messages: &[&Value], tools: &[Value], texts: &[&str]| {
            is_odd || has(&render(messages, tools), texts)
        };
        let shows_tools = shows(&[user], &tools, &["TOOL_1"]);
        let tools = if shows_tools { &tools[..] } else { &[] };

        let (ids, foreign_id) = (["call00001", "call00002"], "call_0123456789");
        let (call, result) = (&calling(&ids[..1], ""), &answer(ids[0], "RESULT_1"));
        let with_call = if is_odd { String::new() } else { render(&[user, call, result], tools) };
        let shows_calls = is_odd || has(&with_call, &["VALUE_1"]);
        let mut format = template.chat_format();
        if !is_odd && shows_calls && !is_read_back(format, &with_call) {
            format.calls = None;
        }
        let calls = shows_calls && format.calls.is_some();
        let asking = if calls { call } else { reply };

        let mut announced = calling(&ids[..1], "REPLY_1");
        // Gemma 4's template puts the content after the results, and ends the turn there.
        let content_with_calls = is_odd || {
            let text = render(&[user, &announced, result], tools);
            text.find("VALUE_1").is_some_and(|call| !text[call..].contains("REPLY_1"))
        };
        announced[REASONING] = "THOUGHT_1".into();
        let mut in_parts = call.clone();
        in_parts["content"] = json!([{ "type": "thinking", "thinking": "THOUGHT_1" }]);
        let is_part_shown = || {
            let text = render(&[user, &in_parts, result], tools);
            format.reasoning.is_some_and(|it| text.contains(&format!("THOUGHT_1{}", it.closing)))
        };
        let both = ["SYSTEM_1", "SYSTEM_2"];
        Self {
            format,
            system: shows(&[system, user], &[], &["SYSTEM_1"]),
            system_before_results: shows(&[system, user, asking, result], tools, &["SYSTEM_1"]),
            later_system: shows(&[system, user, reply, system_2, user_2], &[], &both)
                && shows(&[system, system_2, user], &[], &both),
            tools: shows_tools && format.calls.is_some(),
            calls,
            parallel_calls: shows(
                &[user, &calling(&ids, ""), result, &answer(ids[1], "RESULT_2")],
                tools,
                &["VALUE_1", "VALUE_2"],
            ),
            any_id: shows(
                &[user, &calling(&[foreign_id], ""), &answer(foreign_id, "RESULT_1")],
                tools,
                &["USER_1"],
            ),
            content_with_calls,
            content_and_reasoning_with_calls: shows(
                &[user, &announced, result],
                tools,
                &["VALUE_1"],
            ),
            results: format.calls.is_some() && shows(&[user, asking, result], tools, &["RESULT_1"]),
            reasoning_in_field: shows(&[user, &announced, result], tools, &["THOUGHT_1"])
                || !is_part_shown(),
        }
    }
}

fn has(rendering: &str, texts: &[&str]) -> bool {
    texts.iter().all(|text| rendering.contains(text))
}

/// A message with a call for each id.
fn calling(ids: &[&str], content: &str) -> Value {
    let call = |(id, number)| {
        let function =
            json!({ "name": "probe", "arguments": { "key": format!("VALUE_{number}") } });
        json!({ "id": id, "type": "function", "function": function })
    };
    json!({ "role": "assistant", "content": content, "tool_calls": Value::from_iter(ids.iter().zip(1..).map(call)) })
}

fn answer(id: &str, content: &str) -> Value {
    json!({ "role": "tool", "tool_call_id": id, "name": "probe", "content": content })
}

/// Whether the call in `rendering` is in the format's syntax.
fn is_read_back(format: ChatFormat, rendering: &str) -> bool {
    let tools = [json!({ "type": "function", "function": { "name": "probe" } })];
    let Ok(spec) = ReplySpec::message(format, "", &tools, &ReplyOptions::default()) else {
        return false;
    };
    // Each template has its own text before a reply, so every start near the call is tried.
    let call = rendering.find("VALUE_1").unwrap_or(0);
    (call.saturating_sub(256)..call).filter_map(|start| rendering.get(start..)).any(|reply| {
        let mut splitter = Splitter::new(&spec);
        splitter
            .push(reply)
            .any(|event| event == ReplyEvent::CallArguments(r#"{"key": "VALUE_1"}"#.into()))
    })
}
