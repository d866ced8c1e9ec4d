//! How a model marks its reasoning and its tool calls, as read from its chat template.

use serde_json::{Value, json};

use crate::Chat;

/// A way to write tool calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallStyle {
    /// `<tool_call>{"name": ..., "arguments": {...}}</tool_call>`, which Qwen writes too.
    Hermes,
    /// A reply that starts with `{"name": ..., "parameters": {...}}`.
    Llama3,
    /// `[TOOL_CALLS][{"name": ..., "arguments": {...}}, ...]`
    MistralList,
    /// `[TOOL_CALLS]name[ARGS]{...}`, perhaps with `[CALL_ID]id` after the name.
    MistralNamed,
}

impl CallStyle {
    /// Every style.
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

/// The reasoning that a reply may start with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Thinking {
    pub(crate) opening: &'static str,
    pub(crate) closing: &'static str,
    /// Whether the prompt has opened it.
    pub(crate) begun: bool,
}

/// The marks of one model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dialect {
    /// The template's own style, if it has one that is known.
    calls: Option<CallStyle>,
    thinking: Option<Thinking>,
}

impl Dialect {
    /// That of a template with this source.
    pub fn of(source: &str) -> Self {
        let has = |text: &str| source.contains(text);
        let calls = if has(CallStyle::MistralList.opening()) {
            let named = has(CallStyle::MISTRAL_ARGUMENTS);
            Some(if named { CallStyle::MistralNamed } else { CallStyle::MistralList })
        } else if has("<|start_header_id|>") && has(r#""parameters": dictionary"#) {
            Some(CallStyle::Llama3)
        } else {
            // Others use the same tags around XML.
            let json = !has("<function=") && !has("<arg_key>");
            (has(CallStyle::HERMES_END) && json).then_some(CallStyle::Hermes)
        };
        let thinking = [("<think>", "</think>"), ("[THINK]", "[/THINK]")]
            .into_iter()
            .find(|(opening, closing)| has(opening) || has(closing))
            .map(|(opening, closing)| Thinking { opening, closing, begun: false });
        Self { calls, thinking }
    }

    /// How the model writes calls, once [`Dialect::explain_tools`] has had its chat.
    pub fn call_style(self) -> CallStyle {
        self.calls.unwrap_or(CallStyle::Hermes)
    }

    /// The reasoning that may follow a prompt. There is none if the prompt has closed it.
    pub fn thinking_after(self, prompt: &str) -> Option<Thinking> {
        let (thinking, prompt) = (self.thinking?, prompt.trim_end());
        let begun = prompt.ends_with(thinking.opening);
        (!prompt.ends_with(thinking.closing)).then_some(Thinking { begun, ..thinking })
    }

    /// Its marks that may be control tokens, which otherwise add nothing to a text.
    pub fn markers(self) -> Vec<&'static str> {
        let calls = match self.call_style() {
            CallStyle::Llama3 => vec![],
            style @ CallStyle::Hermes => vec![style.opening(), CallStyle::HERMES_END],
            style => vec![style.opening(), CallStyle::MISTRAL_ID, CallStyle::MISTRAL_ARGUMENTS],
        };
        let thinking = self.thinking.iter().flat_map(|it| [it.opening, it.closing]);
        thinking.chain(calls).collect()
    }

    /// If the template has no known style, writes a chat's tools, calls and results into its plain
    /// messages, in Hermes's. Contents must be strings.
    pub fn explain_tools(self, chat: &mut Chat) {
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
