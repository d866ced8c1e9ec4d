//! Finds out what a template can render, by giving it small chats and looking for their texts.
//!
//! A template that meets something unexpected often drops it without a word, so an error cannot be
//! waited for.

use serde_json::{Value, json};

use super::history::REASONING;
use super::pictures::in_parts;
use crate::reply::{ChatFormat, ReplyEvent, Splitter};
use crate::{Chat, Error, ReplyOptions, ReplySpec, Result, Template};

/// Each field is true if the template needs no help with it.
#[derive(Clone, Copy, Debug)]
pub struct Abilities {
    /// The template's format, without its call syntax if that is not the one that it seemed to be.
    pub format: ChatFormat,
    /// Content as a string. SmolVLM's published templates take only a list of parts.
    pub strings: bool,
    /// Content as a list of parts.
    pub parts: bool,
    pub system: bool,
    /// A system message in a chat that does not end with the user's message.
    pub system_before_results: bool,
    /// System messages after the first message.
    pub later_system: bool,
    pub tools: bool,
    /// What a `$ref` in a tool's schema points to.
    pub references: bool,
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
    pub fn of(template: &Template) -> Result<Self> {
        let say = |role: &str, content: &str| json!({ "role": role, "content": content });
        let (system, system_2) = (&say("system", "SYSTEM_1"), &say("system", "SYSTEM_2"));
        let (user, user_2) = (&say("user", "USER_1"), &say("user", "USER_2"));
        let reply = &say("assistant", "REPLY_1");
        let as_string = render(template, &[user], false, false)?;
        let as_parts = render(template, &[user], false, true)?;
        let is_read = as_parts.contains("USER_1") && !as_parts.contains("type");
        let strings = as_string.contains("USER_1") || !is_read;
        let render =
            |messages: &[&Value], has_tools: bool| render(template, messages, has_tools, !strings);

        // A template that does not even show a plain chat is given every chat as it is.
        let is_odd =
            !has(&render(&[user, reply, user_2], false)?, &["USER_1", "REPLY_1", "USER_2"]);
        let shows = |messages: &[&Value], has_tools: bool, texts: &[&str]| -> Result<bool> {
            Ok(is_odd || has(&render(messages, has_tools)?, texts))
        };
        let tools = shows(&[user], true, &["TOOL_1"])?;
        let references = shows_references(template, user, !strings)?;

        let (ids, foreign_id) = (["call00001", "call00002"], "call_0123456789");
        let (call, result) = (&calling(&ids[..1], ""), &answer(ids[0], "RESULT_1"));
        let with_call = render(&[user, call, result], tools)?;
        let mut format = template.chat_format();
        if !is_odd && has(&with_call, &["VALUE_1"]) && !is_read_back(format, &with_call) {
            format.calls = None;
        }
        let is_known = format.calls.is_some();
        let calls = is_known && (is_odd || has(&with_call, &["VALUE_1"]));
        let asking = if calls { call } else { reply };

        // Gemma 4's template puts the content after the results, and ends the turn there.
        let mut announced = calling(&ids[..1], "REPLY_1");
        let with_content = render(&[user, &announced, result], tools)?;
        let is_content_first =
            with_content.split_once("VALUE_1").is_some_and(|(_, after)| !after.contains("REPLY_1"));

        announced[REASONING] = "THOUGHT_1".into();
        let with_reasoning = [user, &announced, result];
        let mut in_parts = call.clone();
        in_parts["content"] = json!([{ "type": "thinking", "thinking": "THOUGHT_1" }]);
        let with_parts = render(&[user, &in_parts, result], tools)?;
        let shows_part = format
            .reasoning
            .is_some_and(|it| with_parts.contains(&format!("THOUGHT_1{}", it.closing)));

        let both = ["SYSTEM_1", "SYSTEM_2"];
        let parallel = [user, &calling(&ids, ""), result, &answer(ids[1], "RESULT_2")];
        let foreign = [user, &calling(&[foreign_id], ""), &answer(foreign_id, "RESULT_1")];
        Ok(Self {
            format,
            strings,
            parts: !strings || as_parts == as_string,
            system: shows(&[system, user], false, &["SYSTEM_1"])?,
            system_before_results: shows(&[system, user, asking, result], tools, &["SYSTEM_1"])?,
            later_system: shows(&[system, user, reply, system_2, user_2], false, &both)?
                && shows(&[system, system_2, user], false, &both)?,
            tools: is_known && tools,
            references,
            calls,
            parallel_calls: shows(&parallel, tools, &["VALUE_1", "VALUE_2"])?,
            any_id: shows(&foreign, tools, &["USER_1"])?,
            content_with_calls: is_odd || is_content_first,
            content_and_reasoning_with_calls: shows(&with_reasoning, tools, &["VALUE_1"])?,
            results: is_known && shows(&[user, asking, result], tools, &["RESULT_1"])?,
            reasoning_in_field: !shows_part || shows(&with_reasoning, tools, &["THOUGHT_1"])?,
        })
    }
}

/// The text of a chat, which is empty if the template fails on it. A failure that says nothing
/// about the template is an error, so that it is not remembered.
fn render(
    template: &Template,
    messages: &[&Value],
    has_tools: bool,
    as_parts: bool,
) -> Result<String> {
    let properties = json!({ "key": { "type": "string", "description": "Text" } });
    let parameters = json!({ "type": "object", "properties": properties, "required": ["key"] });
    render_with(template, messages, has_tools.then_some(parameters), as_parts)
}

fn shows_references(template: &Template, user: &Value, as_parts: bool) -> Result<bool> {
    let definitions = json!({ "Unit": { "type": "string", "enum": ["CHOICE_1"] } });
    let properties = json!({ "key": { "$ref": "#/$defs/Unit", "description": "Text" } });
    let parameters = json!({ "type": "object", "properties": properties, "$defs": definitions });
    Ok(render_with(template, &[user], Some(parameters), as_parts)?.contains("CHOICE_1"))
}

/// As [`render`], with a tool if there are `parameters` for one.
fn render_with(
    template: &Template,
    messages: &[&Value],
    parameters: Option<Value>,
    as_parts: bool,
) -> Result<String> {
    let tool = |parameters| {
        let function =
            json!({ "name": "probe", "description": "TOOL_1", "parameters": parameters });
        json!({ "type": "function", "function": function })
    };
    let variables =
        [("bos_token", json!("")), ("eos_token", json!("")), ("enable_thinking", json!(true))];
    let chat = Chat {
        messages: messages.iter().copied().cloned().collect(),
        tools: Vec::from_iter(parameters.map(tool)),
        variables: variables.into_iter().map(|(name, it)| (name.into(), it)).collect(),
        ..Chat::default()
    };
    match template.render(&in_parts(chat, &[], as_parts)) {
        Err(error @ (Error::TemplateTime { .. } | Error::Thread(_))) => Err(error),
        outcome => Ok(outcome.unwrap_or_default()),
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
