//! OpenAI's Chat Completions: `/v1/chat/completions`.

use quantmill_text::reply::ReplyEvent;
use quantmill_text::{Chat, ReplyOptions, ToolChoice};
use serde::Serialize;
use serde_json::Value;

use super::logprobs::ChatLogprobs;
use super::openai::{self, ChoiceWriter, MAX_TOP_LOGPROBS};
use super::{Context, Fields, MAX_TOOLS_BYTES, Parsed, options};
use crate::app::random_id;
use crate::choice::Delta;
use crate::error::{Error, Result};
use crate::model::ServedModel;
use crate::request::{Input, Request};

pub fn parse(fields: &mut Fields, context: &mut Context) -> Result<Parsed> {
    let mut request = read(fields, context)?;
    request.max_tokens = options::max_tokens(fields, 1)?.unwrap_or(usize::MAX);
    let top = fields.count("top_logprobs", 0, MAX_TOP_LOGPROBS)?.unwrap_or(0);
    request.logprobs = match (fields.flag("logprobs")?, top) {
        (true, top) => Some(top),
        (false, 0) => None,
        _ => return Err(Error::in_field("top_logprobs", "it needs `logprobs` to be true")),
    };
    let choice = ChatChoice {
        streams: request.stream,
        has_logprobs: request.logprobs.is_some(),
        has_role: false,
        calls: 0,
    };
    let writer = openai::read(fields, &mut request, choice)?;
    Ok((request, writer))
}

/// Reads all that decides the prompt.
pub fn read(fields: &mut Fields, context: &mut Context) -> Result<Request> {
    fields.bound("tools", MAX_TOOLS_BYTES)?;
    let mut chat = Chat {
        messages: fields.require("messages")?,
        tools: fields.take("tools")?.unwrap_or_default(),
        add_generation_prompt: fields.take("add_generation_prompt")?.unwrap_or(true),
        variables: fields.take("chat_template_kwargs")?.unwrap_or_default(),
    };
    if chat.messages.is_empty() {
        return Err(Error::in_field("messages", "there must be at least one"));
    }
    chat.tools.retain(|tool| match tool["type"].as_str() {
        Some("function") | None => true,
        Some("custom") => {
            context.leftovers.refuse("tools".into(), "only /v1/responses takes custom tools");
            false
        }
        Some(kind) => {
            context.leftovers.ignore(format!("tools.{kind}"));
            false
        }
    });
    options::set_effort(&mut chat, fields.take("reasoning_effort")?);
    let tool_choice = tool_choice(fields, &mut chat.tools)?;
    let mut request = options::read(fields, context, Input::Chat(chat))?;
    request.reply = ReplyOptions {
        tool_choice,
        parallel_tool_calls: fields.take("parallel_tool_calls")?.unwrap_or(true),
        continue_final_message: fields.flag("continue_final_message")?,
        ..request.reply
    };
    Ok(request)
}

/// A choice of `allowed_tools` removes all others from `tools`.
fn tool_choice(fields: &mut Fields, tools: &mut Vec<Value>) -> Result<ToolChoice> {
    let choice: Value = fields.take("tool_choice")?.unwrap_or("auto".into());
    let mut mode = choice.as_str();
    if let Some(allowed) = choice["allowed_tools"]["tools"].as_array() {
        let name = |tool: &Value| tool["function"]["name"].clone();
        tools.retain(|tool| allowed.iter().any(|allowed| name(allowed) == name(tool)));
        mode = choice["allowed_tools"]["mode"].as_str();
    }
    match (mode, choice["function"]["name"].as_str()) {
        (Some("none"), _) => Ok(ToolChoice::None),
        (Some("auto"), _) => Ok(ToolChoice::Auto),
        (Some("required"), _) => Ok(ToolChoice::Required),
        (_, Some(name)) => Ok(ToolChoice::Function(name.into())),
        _ => Err(Error::in_field("tool_choice", "it is none, auto, required or a function")),
    }
}

#[derive(Clone)]
struct ChatChoice {
    streams: bool,
    has_logprobs: bool,
    has_role: bool,
    /// How many calls have started.
    calls: usize,
}

#[derive(Serialize)]
struct Choice<'a> {
    index: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    message: Option<Message>,
    #[serde(skip_serializing_if = "Option::is_none")]
    delta: Option<Message>,
    logprobs: Option<ChatLogprobs<'a>>,
    finish_reason: Option<&'static str>,
}

#[derive(Default, Serialize)]
struct Message {
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    /// It is null in a message that starts with a call, and absent from a later delta without text.
    #[serde(skip_serializing_if = "Option::is_none")]
    content: Option<Option<String>>,
    #[serde(skip_serializing_if = "String::is_empty")]
    reasoning_content: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<Call>,
}

/// A call, or more of its arguments. Clients join every string, so only the first has a name.
#[derive(Default, Serialize)]
struct Call {
    #[serde(skip_serializing_if = "Option::is_none")]
    index: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<String>,
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    kind: Option<&'static str>,
    function: Function,
}

#[derive(Default, Serialize)]
struct Function {
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    arguments: String,
}

impl ChatChoice {
    fn message(&mut self, events: Vec<ReplyEvent>) -> Message {
        let mut message = Message::default();
        for event in events {
            match event {
                ReplyEvent::Reasoning(text) => message.reasoning_content += &text,
                ReplyEvent::Content(text) => match &mut message.content {
                    Some(Some(content)) => *content += &text,
                    content => *content = Some(Some(text)),
                },
                ReplyEvent::CallStart(name) => {
                    message.tool_calls.push(Call {
                        index: self.streams.then_some(self.calls),
                        // Mistral's templates accept only ids of nine letters and digits.
                        id: Some(random_id(9)),
                        kind: Some("function"),
                        function: Function { name: Some(name), arguments: String::new() },
                    });
                    self.calls += 1;
                }
                ReplyEvent::CallArguments(arguments) => match message.tool_calls.last_mut() {
                    Some(call) => call.function.arguments += &arguments,
                    None => message.tool_calls.push(Call {
                        index: self.calls.checked_sub(1),
                        function: Function { name: None, arguments },
                        ..Call::default()
                    }),
                },
                ReplyEvent::End(_) => {}
            }
        }
        if !std::mem::replace(&mut self.has_role, true) {
            message.role = Some("assistant");
            message.content.get_or_insert(message.tool_calls.is_empty().then(String::new));
        }
        message
    }
}

impl ChoiceWriter for ChatChoice {
    const ID_PREFIX: &str = "chatcmpl-";
    const OBJECTS: [&str; 2] = ["chat.completion", "chat.completion.chunk"];

    fn write<'a>(&mut self, served: &'a ServedModel, mut delta: Delta) -> impl Serialize + use<'a> {
        let message = Some(self.message(std::mem::take(&mut delta.events)));
        let (message, chunk) = if self.streams { (None, message) } else { (message, None) };
        Choice {
            index: delta.choice,
            message,
            delta: chunk,
            finish_reason: openai::finish_reason(&delta, self.calls > 0),
            logprobs: self
                .has_logprobs
                .then_some(ChatLogprobs { served, rankings: delta.rankings }),
        }
    }
}
