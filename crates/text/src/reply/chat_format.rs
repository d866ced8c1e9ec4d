//! How a model marks its reasoning and its tool calls, as read from its chat template.

use serde_json::{Value, json};

use crate::Chat;

/// A syntax for tool calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ToolCallFormat {
    /// `<tool_call>{"name": ..., "arguments": {...}}</tool_call>`, which Qwen writes too.
    Hermes,
    /// A reply that starts with `{"name": ..., "parameters": {...}}`.
    Llama3,
    /// `[TOOL_CALLS][{"name": ..., "arguments": {...}}, ...]`
    MistralList,
    /// `[TOOL_CALLS]name[ARGS]{...}`, perhaps with `[CALL_ID]id` after the name.
    MistralNamed,
}

impl ToolCallFormat {
    /// Every format.
    pub const ALL: [Self; 4] = [Self::Hermes, Self::Llama3, Self::MistralList, Self::MistralNamed];

    pub(crate) const HERMES_END: &str = "</tool_call>";
    pub(crate) const MISTRAL_ID: &str = "[CALL_ID]";
    pub(crate) const MISTRAL_ARGUMENTS: &str = "[ARGS]";

    pub(crate) fn opening(self) -> &'static str {
        match self {
            Self::Hermes => "<tool_call>",
            Self::Llama3 => "{",
            Self::MistralList | Self::MistralNamed => "[TOOL_CALLS]",
        }
    }
}

/// The tags around the reasoning that a reply may start with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReasoningTags {
    pub(crate) opening: &'static str,
    pub(crate) closing: &'static str,
    /// Whether the prompt ends with the opening tag, so that the reply starts inside the reasoning.
    pub(crate) is_open: bool,
}

/// The markers that one model uses for reasoning and tool calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ChatFormat {
    /// The template's own tool call format, if it is one that we know.
    calls: Option<ToolCallFormat>,
    tags: Option<ReasoningTags>,
}

impl ChatFormat {
    /// Detects the format from a template's source.
    pub fn of(source: &str) -> Self {
        let has = |text: &str| source.contains(text);
        let calls = if has(ToolCallFormat::MistralList.opening()) {
            let named = has(ToolCallFormat::MISTRAL_ARGUMENTS);
            Some(if named { ToolCallFormat::MistralNamed } else { ToolCallFormat::MistralList })
        } else if has("<|start_header_id|>") && has(r#""parameters": dictionary"#) {
            Some(ToolCallFormat::Llama3)
        } else {
            // Some models put XML inside the same tags, which is not supported.
            let json = !has("<function=") && !has("<arg_key>");
            (has(ToolCallFormat::HERMES_END) && json).then_some(ToolCallFormat::Hermes)
        };
        let tags = [("<think>", "</think>"), ("[THINK]", "[/THINK]")]
            .into_iter()
            .find(|(opening, closing)| has(opening) || has(closing))
            .map(|(opening, closing)| ReasoningTags { opening, closing, is_open: false });
        Self { calls, tags }
    }

    /// The format of the model's tool calls, provided the chat went through [`Self::inline_tools`].
    pub fn call_format(self) -> ToolCallFormat {
        self.calls.unwrap_or(ToolCallFormat::Hermes)
    }

    /// The reasoning tags for the reply to `prompt`, or `None` if the prompt has closed the
    /// reasoning.
    pub fn reasoning_after(self, prompt: &str) -> Option<ReasoningTags> {
        let (tags, prompt) = (self.tags?, prompt.trim_end());
        let is_open = prompt.ends_with(tags.opening);
        (!prompt.ends_with(tags.closing)).then_some(ReasoningTags { is_open, ..tags })
    }

    /// The markers that a vocabulary may have as control tokens.
    pub fn markers(self) -> Vec<&'static str> {
        let calls = match self.call_format() {
            ToolCallFormat::Llama3 => vec![],
            call_format @ ToolCallFormat::Hermes => {
                vec![call_format.opening(), ToolCallFormat::HERMES_END]
            }
            call_format => vec![
                call_format.opening(),
                ToolCallFormat::MISTRAL_ID,
                ToolCallFormat::MISTRAL_ARGUMENTS,
            ],
        };
        let tags = self.tags.iter().flat_map(|it| [it.opening, it.closing]);
        tags.chain(calls).collect()
    }

    /// For a template with no known tool call format, rewrites the chat's tools, calls and results
    /// as plain messages in Hermes's format. Message contents must be strings.
    pub fn inline_tools(self, chat: &mut Chat) {
        if self.calls.is_some() {
            return;
        }
        let mut tools = std::mem::take(&mut chat.tools);
        let mut messages: Vec<Value> = vec![];
        for mut message in std::mem::take(&mut chat.messages) {
            let mut text = message["content"].as_str().unwrap_or("").to_owned();
            let calls = message.as_object_mut().and_then(|fields| fields.remove("tool_calls"));
            for call in calls.iter().filter_map(Value::as_array).flatten() {
                append(&mut text, &hermes_call(&call["function"]));
            }
            if message["role"] == "tool" {
                message = json!({ "role": "user" });
                text = format!("<tool_response>\n{text}\n</tool_response>");
                // Many templates insist that the roles alternate.
                if let Some(earlier) = messages.pop_if(|earlier| earlier["role"] == "user") {
                    text = format!("{}\n{text}", earlier["content"].as_str().unwrap_or(""));
                }
            }
            if !tools.is_empty() {
                text = format!("{}\n\n{text}", instructions(&std::mem::take(&mut tools)));
            }
            if let Some(fields) = message.as_object_mut() {
                fields.insert("content".into(), text.into());
            }
            messages.push(message);
        }
        chat.messages = messages;
    }
}

fn append(text: &mut String, line: &str) {
    text.extend((!text.is_empty()).then_some('\n'));
    text.push_str(line);
}

fn hermes_call(function: &Value) -> String {
    let (name, arguments) = (&function["name"], &function["arguments"]);
    let arguments = arguments.as_str().map_or_else(|| arguments.to_string(), String::from);
    format!("<tool_call>\n{{\"name\": {name}, \"arguments\": {arguments}}}\n</tool_call>")
}

fn instructions(tools: &[Value]) -> String {
    let mut text = String::from("These functions are available:");
    tools.iter().for_each(|tool| append(&mut text, &tool["function"].to_string()));
    append(&mut text, "To call one, write its name and its arguments like this:");
    append(&mut text, &hermes_call(&json!({ "name": "...", "arguments": "{...}" })));
    text
}
