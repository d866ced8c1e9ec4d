//! Rewrites a history so that a template shows all of it. A template that can render the history as
//! it is gets it unchanged.

use std::mem::take as take_all;

use serde_json::{Value, json};

use super::Abilities;
use super::history::{REASONING, calls, join, merge, result_as_user, take, text};
use super::references::spelled_out;
use super::stand_ins::StandIns;
use crate::Chat;
use crate::syntax::CallSyntax;

/// The reply that stands between a tool's result and a user's message, where roles must alternate.
const FILLER: &str = "OK.";

/// Makes up for what the template is known to lack.
pub fn fit(chat: &mut Chat, abilities: &Abilities, stand_ins: &mut StandIns) {
    let (messages, syntax) = (&mut chat.messages, abilities.format.call_syntax());
    // Some templates show the tools beside the user's message.
    if !chat.tools.is_empty() {
        ensure_user_message(messages);
    }
    if !abilities.later_system {
        keep_one_system_message(messages);
    }
    if abilities.calls {
        fit_calls(messages, abilities);
    } else {
        write_calls(messages, syntax, stand_ins);
    }
    if !abilities.results {
        write_results(messages);
    }
    let mut users = (0..messages.len()).filter(|&index| messages[index]["role"] == "user");
    if !abilities.system {
        let first = users.next();
        fold_system_message(messages, first);
    } else if !abilities.system_before_results {
        let last = users.next_back();
        if last != Some(messages.len() - 1) {
            fold_system_message(messages, last);
        }
    }
    if !abilities.tools {
        describe_tools(chat, syntax, stand_ins);
    } else if !abilities.references {
        let schemas = chat.tools.iter_mut().filter_map(|it| it.pointer_mut("/function/parameters"));
        schemas.for_each(|schema| *schema = spelled_out(schema));
    }
}

/// Joins the system messages at the start. Later ones become the user's, since moving them to the
/// start would change what came before, and so miss the prefix cache.
fn keep_one_system_message(messages: &mut Vec<Value>) {
    for mut message in take_all(messages) {
        match &mut messages[..] {
            [first] if first["role"] == "system" && message["role"] == "system" => {
                merge(first, &message)
            }
            [_, ..] if message["role"] == "system" => {
                message["role"] = "user".into();
                messages.push(message);
            }
            _ => messages.push(message),
        }
    }
}

/// Moves the system message to the start of the user's message at this index.
fn fold_system_message(messages: &mut Vec<Value>, user: Option<usize>) {
    match user {
        _ if messages[0]["role"] != "system" => {}
        Some(user) => {
            messages[user]["content"] =
                join(text(&messages[0], "content"), "\n\n", text(&messages[user], "content"));
            messages.remove(0);
        }
        None => messages[0]["role"] = "user".into(),
    }
}

/// Fits messages with calls to a template that can write calls.
fn fit_calls(messages: &mut Vec<Value>, abilities: &Abilities) {
    let (mut given, mut count) = (take_all(messages).into_iter().peekable(), 0);
    while let Some(mut message) = given.next() {
        let mut calls = calls(&message).to_vec();
        if calls.is_empty() {
            messages.push(message);
            continue;
        }
        // The results are in the order of the calls, but some may be missing.
        let answer = |call: &Value| {
            given.next_if(|it| it["role"] == "tool" && it["tool_call_id"] == call["id"])
        };
        let mut results: Vec<_> = calls.iter().map(answer).collect();
        if !abilities.any_id {
            for (call, result) in calls.iter_mut().zip(&mut results) {
                count += 1;
                call["id"] = format!("c{count:08}").into();
                result.iter_mut().for_each(|result| result["tool_call_id"] = call["id"].clone());
            }
        }

        let blank = json!({ "role": "assistant", "content": "" });
        let (content, reasoning) = (text(&message, "content"), text(&message, REASONING));
        if !abilities.content_with_calls && !content.is_empty() {
            take(&mut message, "tool_calls");
            messages.push(std::mem::replace(&mut message, blank.clone()));
        } else if !abilities.content_and_reasoning_with_calls && !reasoning.is_empty() {
            (message[REASONING], message["content"]) =
                (join(reasoning, "\n\n", content), "".into());
        }
        let per_message = if abilities.parallel_calls { calls.len() } else { 1 };
        for (calls, results) in calls.chunks(per_message).zip(results.chunks(per_message)) {
            message["tool_calls"] = calls.into();
            messages.push(std::mem::replace(&mut message, blank.clone()));
            messages.extend(results.iter().flatten().cloned());
        }
    }
}

/// Writes each message's calls at the end of its content.
fn write_calls(messages: &mut [Value], syntax: &CallSyntax, stand_ins: &mut StandIns) {
    for message in messages {
        if let Value::Array(calls) = take(message, "tool_calls") {
            let functions: Vec<_> = calls.iter().map(|call| &call["function"]).collect();
            let written = syntax.write(&functions, &mut |piece| stand_ins.hold(piece));
            message["content"] = join(text(message, "content"), "\n", &written);
        }
    }
}

/// Turns each run of results into one message of the user.
fn write_results(messages: &mut Vec<Value>) {
    let mut follows_result = false;
    for message in take_all(messages) {
        let is_result = message["role"] == "tool";
        let message = if is_result { result_as_user(&message) } else { message };
        match messages.last_mut().filter(|_| is_result && follows_result) {
            Some(earlier) => {
                earlier["content"] = join(text(earlier, "content"), "\n", text(&message, "content"))
            }
            None => messages.push(message),
        }
        follows_result = is_result;
    }
}

/// Lists the tools at the start of the first message, in place of giving them to the template.
pub fn describe_tools(chat: &mut Chat, syntax: &CallSyntax, stand_ins: &mut StandIns) {
    if chat.tools.is_empty() {
        return;
    }
    let functions: Vec<_> =
        take_all(&mut chat.tools).iter().map(|tool| tool["function"].to_string()).collect();
    let example = json!({ "name": "...", "arguments": { "...": "..." } });
    let description = format!(
        "These functions are available:\n{}\nTo call one, write its name and its arguments like this:\n{}",
        functions.join("\n"),
        syntax.write(&[&example], &mut |piece| stand_ins.hold(piece)),
    );
    match &mut chat.messages[0] {
        first if first["role"] != "assistant" => {
            first["content"] = join(&description, "\n\n", text(first, "content"))
        }
        _ => chat.messages.insert(0, json!({ "role": "user", "content": description })),
    }
}

/// Gives each tool the fields that the API lets clients leave out, and that some templates assume.
/// A property with several types is shown with the first.
pub fn complete_tools(tools: &mut [Value]) {
    let default = |object: &mut Value, field: &str, value: Value| {
        if object.is_object() && object[field].is_null() {
            object[field] = value;
        }
    };
    for function in tools.iter_mut().map(|tool| &mut tool["function"]) {
        default(function, "description", "".into());
        default(function, "parameters", json!({ "type": "object" }));
        default(&mut function["parameters"], "properties", json!({}));
        let properties =
            function.pointer_mut("/parameters/properties").and_then(Value::as_object_mut);
        for (_, property) in properties.into_iter().flatten() {
            default(property, "description", "".into());
            if let Some(first) =
                property["type"].as_array().and_then(|types| types.iter().find(|it| *it != "null"))
            {
                property["type"] = first.clone();
            }
        }
    }
}

/// Makes the user speak first, and then take turns with the assistant.
pub fn alternate(messages: &mut Vec<Value>) {
    keep_one_system_message(messages);
    let say = |role: &str, content: &str| json!({ "role": role, "content": content });
    let is_blank =
        |it: &Value| it["role"] == "assistant" && it["content"] == "" && calls(it).is_empty();
    for message in take_all(messages).into_iter().filter(|it| !is_blank(it)) {
        let earlier = messages.last_mut().filter(|earlier| earlier["role"] != "system");
        match (earlier, text(&message, "role")) {
            (None, "assistant") => messages.push(say("user", "")),
            (Some(earlier), "user") if earlier["role"] == "tool" || !calls(earlier).is_empty() => {
                messages.push(say("assistant", FILLER));
            }
            (Some(earlier), role @ ("user" | "assistant")) if earlier["role"] == role => {
                merge(earlier, &message);
                continue;
            }
            _ => {}
        }
        messages.push(message);
    }
    ensure_user_message(messages);
}

fn ensure_user_message(messages: &mut Vec<Value>) {
    if !messages.iter().any(|message| message["role"] == "user") {
        let after_system = messages.iter().take_while(|it| it["role"] == "system").count();
        messages.insert(after_system, json!({ "role": "user", "content": "" }));
    }
}

/// The chat with each message's reasoning as the first part of its content.
pub fn with_reasoning_in_parts(chat: &Chat) -> Chat {
    let mut chat = chat.clone();
    for message in chat
        .messages
        .iter_mut()
        .filter(|it| it["role"] == "assistant" && it.get(REASONING).is_some())
    {
        let thinking = json!({ "type": "thinking", "thinking": take(message, REASONING) });
        message["content"] = json!([thinking, { "type": "text", "text": message["content"] }]);
    }
    chat
}
