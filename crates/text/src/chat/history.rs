//! Checks the messages of a chat, and brings all the forms that OpenAI's API allows to one.
//!
//! Afterwards every role is `system`, `user`, `assistant` or `tool`, and every content is a string.
//! Reasoning is under [`REASONING`]. Each call has an id, a name and an object of arguments. A
//! message's results follow it in the order of its calls, each with its call's id and name.

use std::slice::Iter;

use serde_json::{Map, Value, json};

use super::tools::CUSTOM_INPUT;
use crate::{Error, Result};

pub const REASONING: &str = "reasoning_content";

/// Each part of the type `image_url` becomes the next of `marks`.
pub fn read(messages: Vec<Value>, marks: &[char]) -> Result<Vec<Value>> {
    if messages.is_empty() {
        return Err(Error::request("messages", "there must be at least one"));
    }
    let (mut history, mut marks) = (Vec::<Value>::new(), marks.iter());
    for (index, given) in messages.into_iter().enumerate() {
        let message = message(given, index, &mut marks)
            .map_err(|problem| Error::request(format!("messages[{index}]"), problem))?;
        match history.last_mut() {
            // Some clients send each of several parallel calls as a message of its own.
            Some(earlier) if !calls(earlier).is_empty() && !calls(&message).is_empty() => {
                merge(earlier, &message)
            }
            _ => history.push(message),
        }
    }
    Ok(link_results(history))
}

pub fn calls(message: &Value) -> &[Value] {
    message["tool_calls"].as_array().map_or(&[], Vec::as_slice)
}

pub fn text<'a>(message: &'a Value, field: &str) -> &'a str {
    message[field].as_str().unwrap_or("")
}

/// Removes a field, and returns its value.
pub fn take(message: &mut Value, field: &str) -> Value {
    message.as_object_mut().and_then(|fields| fields.shift_remove(field)).unwrap_or_default()
}

/// Both texts, with `between` if neither is empty.
pub fn join(first: &str, between: &str, second: &str) -> Value {
    let between = if first.is_empty() || second.is_empty() { "" } else { between };
    [first, between, second].concat().into()
}

/// Appends a message's content, reasoning and calls to those of an earlier one.
pub fn merge(earlier: &mut Value, later: &Value) {
    for field in ["content", REASONING].into_iter().filter(|field| later.get(field).is_some()) {
        earlier[field] = join(text(earlier, field), "\n\n", text(later, field));
    }
    if !calls(later).is_empty() {
        earlier["tool_calls"] = [calls(earlier), calls(later)].concat().into();
    }
}

/// A tool's result as a user's message, in Hermes's form.
pub fn result_as_user(result: &Value) -> Value {
    let content = format!("<tool_response>\n{}\n</tool_response>", text(result, "content"));
    json!({ "role": "user", "content": content })
}

type Checked<T> = std::result::Result<T, String>;

fn message(mut message: Value, index: usize, marks: &mut Iter<char>) -> Checked<Value> {
    let role = match text(&message, "role") {
        "developer" => "system",
        role @ ("system" | "user" | "assistant" | "tool") => role,
        _ => return Err("its role must be system, developer, user, assistant or tool".into()),
    };
    let content = match &message["content"] {
        Value::String(text) => text.as_str().into(),
        Value::Array(parts) => join_parts(parts, marks)?.into(),
        Value::Null if matches!(role, "assistant" | "tool") => text(&message, "refusal").into(),
        _ => return Err("its content must be a string or a list of parts".into()),
    };
    (message["role"], message["content"]) = (role.into(), content);
    let reasoning = [REASONING, "thinking", "reasoning"].map(|field| take(&mut message, field));
    if let Some(reasoning) =
        reasoning.into_iter().find(|it| it.as_str().is_some_and(|it| !it.is_empty()))
    {
        message[REASONING] = reasoning;
    }
    // Templates take the field's presence to mean a call.
    let calls: Vec<_> = match take(&mut message, "tool_calls") {
        Value::Null => vec![],
        Value::Array(calls) => {
            let call = |(place, given)| call(given, format!("call_{index}_{place}"));
            calls.iter().enumerate().map(call).collect::<Checked<_>>()?
        }
        _ => return Err("its tool_calls must be a list".into()),
    };
    if !calls.is_empty() {
        message["tool_calls"] = calls.into();
    }
    Ok(message)
}

/// Texts that follow one another get a line each. Nothing is put around a picture.
fn join_parts(parts: &[Value], marks: &mut Iter<char>) -> Checked<String> {
    let (mut joined, mut separator) = (String::new(), "");
    for part in parts {
        if part["type"] == "image_url"
            && let Some(&mark) = marks.next()
        {
            joined.push(mark);
            separator = "";
        } else {
            joined.extend([std::mem::replace(&mut separator, "\n"), text_of(part)?]);
        }
    }
    Ok(joined)
}

fn text_of(part: &Value) -> Checked<&str> {
    match part["type"].as_str() {
        Some(kind @ ("text" | "refusal")) => {
            part[kind].as_str().ok_or_else(|| format!("a part has no string `{kind}`"))
        }
        _ => Err(format!("a part has the type {}, but only text is supported", part["type"])),
    }
}

fn call(given: &Value, default_id: String) -> Checked<Value> {
    let (name, arguments) = match given.get("custom") {
        Some(custom) => (&custom["name"], json!({ CUSTOM_INPUT: text(custom, "input") })),
        None => (&given["function"]["name"], arguments(&given["function"]["arguments"])),
    };
    let name = name.as_str().ok_or("each of its tool_calls must name a function")?;
    let id = given["id"].as_str().filter(|id| !id.is_empty()).unwrap_or(&default_id);
    Ok(
        json!({ "id": id, "type": "function", "function": { "name": name, "arguments": arguments } }),
    )
}

/// Templates take the arguments apart, so they must be an object, even those of a call that was cut
/// off.
fn arguments(given: &Value) -> Value {
    let parsed = match given {
        Value::String(text) if text.trim().is_empty() => Value::Null,
        Value::String(text) => serde_json::from_str(text).unwrap_or_else(|_| given.clone()),
        _ => given.clone(),
    };
    match parsed {
        Value::Object(_) => parsed,
        Value::Null => Map::new().into(),
        _ => json!({ "arguments": parsed }),
    }
}

/// Most templates write no ids, so only its place tells the model which call a result answers.
fn link_results(history: Vec<Value>) -> Vec<Value> {
    let (mut linked, mut messages) = (vec![], history.into_iter().peekable());
    while let Some(message) = messages.next() {
        if message["role"] == "tool" {
            // Its call is gone, as when a client has dropped the start of a long chat.
            linked.push(result_as_user(&message));
            continue;
        }
        let mut results: Vec<_> =
            std::iter::from_fn(|| messages.next_if(|it| it["role"] == "tool")).map(Some).collect();
        let mut find = |fits: &dyn Fn(&Value) -> bool| {
            results.iter_mut().find_map(|it| it.take_if(|it| fits(it)))
        };
        let by_id: Vec<_> = calls(&message)
            .iter()
            .map(|call| find(&|it| it["tool_call_id"] == call["id"]))
            .collect();
        let answer = |(call, by_id): (&Value, Option<Value>)| {
            let mut result = by_id.or_else(|| find(&|_| true))?;
            result["tool_call_id"] = call["id"].clone();
            result["name"] = call["function"]["name"].clone();
            Some(result)
        };
        let answers: Vec<_> = calls(&message).iter().zip(by_id).filter_map(answer).collect();
        linked.push(message);
        linked.extend(answers);
        linked.extend(results.iter().flatten().map(result_as_user));
    }
    linked
}
