//! A conversation, in the JSON form that templates read, and its way to a prompt.

mod abilities;
mod history;
mod long_integers;
mod pictures;
mod prepare;
mod references;
mod repair;
mod stand_ins;
mod tools;

use serde::Deserialize;
use serde_json::{Map, Value, json};

pub use self::abilities::Abilities;
pub(crate) use self::long_integers::LongIntegers;
pub use self::pictures::{PictureRun, PictureText};
pub use self::tools::Tool;

/// Everything that a template is given.
#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct Chat {
    /// Objects with a `role`, a `content`, and whatever else the template knows.
    pub messages: Vec<Value>,
    /// The JSON schemas of the functions that the model may call.
    pub tools: Vec<Value>,
    /// Whether to end with the opening of an assistant turn.
    pub add_generation_prompt: bool,
    /// Further variables, such as `enable_thinking`.
    pub variables: Map<String, Value>,
}

impl Default for Chat {
    fn default() -> Self {
        Self { messages: vec![], tools: vec![], add_generation_prompt: true, variables: Map::new() }
    }
}

impl Chat {
    /// Appends a plain message.
    pub fn push(&mut self, role: &str, content: &str) {
        self.messages.push(json!({ "role": role, "content": content }));
    }

    /// All that the chat gives a template, as JSON.
    pub(crate) fn given_text(&self) -> String {
        let given = self.messages.iter().chain(&self.tools).chain(self.variables.values());
        given.map(Value::to_string).collect()
    }

    /// The same chat in the form that templates are written for.
    pub(crate) fn normalised(&self) -> Self {
        let mut chat = self.clone();
        for message in chat.messages.iter_mut().filter_map(Value::as_object_mut) {
            message.retain(|_, field| !field.is_null());
            alias_reasoning(message);
            let calls = message.get_mut("tool_calls").and_then(Value::as_array_mut);
            calls.into_iter().flatten().for_each(parse_arguments);
        }
        chat
    }
}

/// Templates disagree on the name of this field, so transformers offers it under two.
fn alias_reasoning(message: &mut Map<String, Value>) {
    let names = ["reasoning_content", "thinking", "reasoning"];
    if let Some(reasoning) = names.iter().find_map(|&name| message.get(name)).cloned() {
        let thinking = message.get("thinking").unwrap_or(&reasoning).clone();
        message.shift_insert(0, "thinking".into(), thinking);
        message.insert("reasoning_content".into(), reasoning);
    }
}

/// Clients send a tool call's arguments as a JSON string, but templates expect an object.
fn parse_arguments(call: &mut Value) {
    if let Some(arguments) = call.pointer_mut("/function/arguments")
        && let Some(Ok(object @ Value::Object(_))) = arguments.as_str().map(serde_json::from_str)
    {
        *arguments = object;
    }
}

/// A rendered chat.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Prompt {
    /// What the template wrote.
    pub text: String,
    /// What the model reads.
    pub ids: Vec<u32>,
    /// Where the rows of pictures are, in order.
    pub pictures: Vec<PictureRun>,
}
