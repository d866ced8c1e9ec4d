//! The messages of a chat, from the API's forms to the one that templates read.

use quantmill_text::Chat;
use quantmill_text::reply::ReplySpec;
use serde_json::{Map, Value};

use super::fields::Fields;
use super::tools;
use crate::error::{Error, Result};
use crate::model::ServedModel;

/// Returns the prompt, and the spec of a reply whose content has this schema.
pub fn read(
    served: &ServedModel,
    fields: &mut Fields,
    schema: Option<Value>,
) -> Result<(Vec<u32>, ReplySpec)> {
    let template = served.template.as_ref().ok_or_else(|| {
        Error::invalid(
            "the model has no chat template; use /v1/completions, or serve with --template",
        )
    })?;
    let messages: Vec<_> = fields.require("messages")?;
    if messages.is_empty() {
        return Err(Error::in_field("messages", "there must be at least one"));
    }
    let messages = messages.into_iter().enumerate().map(|(index, fields)| {
        message(fields).map_err(|problem| Error::in_field(&format!("messages[{index}]"), problem))
    });
    let chat_format = template.chat_format();
    let mut spec = ReplySpec { call_format: chat_format.call_format(), ..ReplySpec::of(schema) };
    let mut chat = Chat {
        messages: messages.collect::<Result<_>>()?,
        tools: tools::read(fields, &mut spec)?,
        add_generation_prompt: fields.take("add_generation_prompt")?.unwrap_or(true),
        variables: fields.take("chat_template_kwargs")?.unwrap_or_default(),
    };
    if let Some(effort) = fields.take::<String>("reasoning_effort")? {
        chat.variables.entry("enable_thinking").or_insert((effort != "none").into());
        chat.variables.entry("reasoning_effort").or_insert(effort.into());
    }
    chat_format.inline_tools(&mut chat);
    let prompt = served.tokenizer.encode_chat(template, &chat)?;
    spec.reasoning_tags = chat_format.reasoning_after(&prompt.text);
    Ok((prompt.ids, spec))
}

fn message(mut fields: Map<String, Value>) -> std::result::Result<Value, String> {
    match fields.get("role").and_then(Value::as_str) {
        Some("system" | "user" | "assistant" | "tool") => {}
        Some("developer") => fields["role"] = "system".into(),
        _ => return Err("its role must be system, developer, user, assistant or tool".into()),
    }
    let content = match fields.get_mut("content").map(Value::take) {
        Some(Value::String(text)) => text,
        Some(Value::Array(parts)) => {
            parts.iter().map(text_of).collect::<std::result::Result<Vec<_>, _>>()?.join("\n")
        }
        None | Some(Value::Null) if fields["role"] == "assistant" => String::new(),
        _ => return Err("its content must be a string or a list of parts".into()),
    };
    fields.insert("content".into(), content.into());
    let is_call = |call: &Value| call["function"]["name"].is_string();
    match fields.get("tool_calls") {
        None | Some(Value::Null) => {}
        // Templates take the field's presence to mean a call.
        Some(Value::Array(calls)) if calls.is_empty() => _ = fields.shift_remove("tool_calls"),
        Some(Value::Array(calls)) if calls.iter().all(is_call) => {}
        _ => return Err("each of its tool_calls must name a function".into()),
    }
    Ok(fields.into())
}

fn text_of(part: &Value) -> std::result::Result<&str, String> {
    match part["type"].as_str() {
        Some(kind @ ("text" | "refusal")) => {
            part[kind].as_str().ok_or_else(|| format!("a part has no string `{kind}`"))
        }
        _ => Err(format!("a part has the type {}, but only text is supported", part["type"])),
    }
}
