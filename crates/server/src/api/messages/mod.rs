//! Anthropic's Messages: `/v1/messages`.

mod writer;

use axum::http::{HeaderMap, Uri};
use quantmill_text::{Chat, ReplyOptions, ToolChoice};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use self::writer::MessageWriter;
pub use self::writer::error;
use super::history::{self, History, Part, Within, not_text};
use super::policy::Leftovers;
use super::{Context, Fields, MAX_TOOLS_BYTES, Parsed, options};
use crate::error::{Error, Result};
use crate::request::{Input, Request};

/// Whether a request expects Anthropic's shapes. Its clients say so on every route.
pub fn is_spoken(uri: &Uri, headers: &HeaderMap) -> bool {
    uri.path().starts_with("/v1/messages") || headers.contains_key("anthropic-version")
}

pub fn parse(fields: &mut Fields, context: &mut Context) -> Result<Parsed> {
    let mut request = read(fields, context)?;
    let max_tokens = fields.limit("max_tokens", 0)?;
    request.max_tokens = max_tokens.ok_or_else(|| fields.error("max_tokens", "it is required"))?;
    Ok((request, Box::new(MessageWriter::default())))
}

/// Reads all that a request to count tokens has too.
pub fn read(fields: &mut Fields, context: &mut Context) -> Result<Request> {
    let (sees, leftovers) = (context.served.picture_reader.is_some(), &mut context.leftovers);
    let mut chat = Chat {
        messages: messages(fields, sees, leftovers)?,
        tools: tools(fields, leftovers)?,
        variables: fields.take("chat_template_kwargs")?.unwrap_or_default(),
        ..Chat::default()
    };
    // A last message of the assistant's is the start of its reply.
    let is_prefill = |last: &Value| last["role"] == "assistant" && last["tool_calls"].is_null();
    chat.messages.pop_if(|last| is_prefill(last) && last["content"] == "");
    let continue_final_message = chat.messages.last().is_some_and(is_prefill);

    let mut thinking = fields.object("thinking")?;
    if let Some(kind) = thinking.take::<String>("type")? {
        chat.variables.entry("enable_thinking").or_insert((kind != "disabled").into());
    }
    let mut output = fields.object("output_config")?;
    options::set_effort(&mut chat, output.take("effort")?);

    let mut request = options::read(fields, context, Input::Chat(chat))?;
    options::accept_hosted_model(&mut request, context);
    options::format(&mut output, "format", &mut request)?;
    options::format(fields, "output_format", &mut request)?;
    request.sampling.stop.extend(options::stop(fields, "stop_sequences")?);
    if let Some(user) = fields.object("metadata")?.take::<String>("user_id")? {
        request.scope = request.scope.child(user);
    }
    let mut choice = fields.object("tool_choice")?;
    request.reply = ReplyOptions {
        tool_choice: match &*choice.kind("auto")? {
            "none" => ToolChoice::None,
            "auto" => ToolChoice::Auto,
            "any" => ToolChoice::Required,
            "tool" => ToolChoice::Function(choice.require("name")?),
            _ => return Err(choice.error("type", "it must be auto, any, tool or none")),
        },
        parallel_tool_calls: !choice.flag("disable_parallel_tool_use")?,
        continue_final_message,
        ..request.reply
    };
    [thinking, output].iter().for_each(|nested| context.leftovers.add(nested));
    Ok(request)
}

/// `sees` says whether the model reads pictures.
fn messages(fields: &mut Fields, sees: bool, leftovers: &mut Leftovers) -> Result<Vec<Value>> {
    let mut history = History::default();
    let system = fields.text("system", |mut block| {
        let kind = block.kind("text")?;
        let text = text_of(block, &kind, Within::Message, leftovers)?;
        Ok(Some(text).filter(|text| !is_billing_stamp(text)))
    })?;
    if !system.is_empty() {
        history.say("system", system);
    }
    let mut messages = fields.objects("messages")?.peekable();
    if messages.peek().is_none() {
        return Err(Error::in_field("messages", "there must be at least one"));
    }
    for message in messages {
        add_message(message?, &mut history, sees, leftovers)?;
    }
    Ok(history.0)
}

/// Claude Code starts its system prompt with a block for Anthropic's accounts. It differs in every
/// request, so nothing after it could be found in the prefix cache.
fn is_billing_stamp(text: &str) -> bool {
    text.starts_with("x-anthropic-billing-header:") && text.ends_with(';') && !text.contains('\n')
}

fn add_message(
    mut message: Fields,
    history: &mut History,
    sees: bool,
    leftovers: &mut Leftovers,
) -> Result<()> {
    let role: String = message.require("role")?;
    if !["user", "assistant", "system"].contains(&&*role) {
        return Err(message.error("role", "it must be user, assistant or system"));
    }
    if message.peek("content").is_none_or(|json| json.starts_with('"')) {
        history.say(&role, message.require("content")?);
        return Ok(());
    }
    // Templates want results right after their calls, so the text of a message comes last.
    let mut parts = vec![];
    for block in message.objects("content")? {
        let mut block = block?;
        match &*block.kind("text")? {
            "thinking" => history.reason(&block.require::<String>("thinking")?),
            "tool_use" => {
                let input = block.take::<&RawValue>("input")?.map_or("{}", RawValue::get);
                history.call(block.require("id")?, block.require("name")?, input.into());
            }
            "tool_result" => {
                let mut result = history::parts(&mut block, "content", |mut part| {
                    let kind = part.kind("text")?;
                    part_of(part, &kind, Within::ToolResult, sees, leftovers)
                })?;
                // Templates have no field for this.
                match (block.flag("is_error")?, result.first_mut()) {
                    (true, Some(Part::Text(text))) => text.insert_str(0, "Error: "),
                    (true, _) => result.insert(0, Part::Text("Error: ".into())),
                    (false, _) => {}
                }
                history.result(block.require("tool_use_id")?, result);
            }
            // What only Anthropic's servers can read, and the traces of their tools.
            kind if kind == "redacted_thinking" || kind.contains("_tool_") => {
                leftovers.ignore(format!("content.{kind}"));
            }
            kind => parts.push(part_of(
                block,
                kind,
                Within::Message,
                sees && role == "user",
                leftovers,
            )?),
        }
    }
    if !parts.is_empty() {
        history.say_parts(&role, parts);
    }
    Ok(())
}

fn part_of(
    mut block: Fields,
    kind: &str,
    within: Within,
    sees: bool,
    leftovers: &mut Leftovers,
) -> Result<Part> {
    if !(sees && kind == "image") {
        return text_of(block, kind, within, leftovers).map(Part::Text);
    }
    let mut source = block.object("source")?;
    let url = match &*source.kind("")? {
        "base64" => Some(format!("data:;base64,{}", source.require::<String>("data")?)),
        _ => source.take("url")?,
    };
    history::picture(&block, kind, url, within, leftovers)
}

fn text_of(
    mut block: Fields,
    kind: &str,
    within: Within,
    leftovers: &mut Leftovers,
) -> Result<String> {
    let plain = |mut part: Fields| part.require("text").map(Some);
    let body = match kind {
        "text" => return block.require("text"),
        "tool_reference" => return block.require("tool_name"),
        "search_result" => block.text("content", plain)?,
        "document" => {
            let mut source = block.object("source")?;
            match &*source.kind("")? {
                "text" => source.require("data")?,
                "content" => source.text("content", plain)?,
                _ => return not_text(&block, kind, within, leftovers),
            }
        }
        _ => return not_text(&block, kind, within, leftovers),
    };
    let mut lines = vec![];
    for heading in ["title", "source", "context"] {
        lines.extend(block.take::<String>(heading)?);
    }
    lines.push(body);
    Ok(lines.join("\n"))
}

/// The client's own tools, as functions. Those that Anthropic defines have a `type` and no schema.
fn tools(fields: &mut Fields, leftovers: &mut Leftovers) -> Result<Vec<Value>> {
    fields.bound("tools", MAX_TOOLS_BYTES)?;
    let mut tools = vec![];
    for tool in fields.objects("tools")? {
        let mut tool = tool?;
        let kind = tool.kind("custom")?;
        if kind != "custom" {
            leftovers.ignore(format!("tools.{kind}"));
            continue;
        }
        let mut function = json!({ "name": tool.require::<String>("name")? });
        for (theirs, ours) in
            [("description", "description"), ("input_schema", "parameters"), ("strict", "strict")]
        {
            if let Some(value) = tool.take(theirs)? {
                function[ours] = value;
            }
        }
        tools.push(json!({ "type": "function", "function": function }));
    }
    Ok(tools)
}
