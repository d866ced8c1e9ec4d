//! The turns of a chat, and the tools that go with it.

use quantmill_text::Chat;
use serde_json::{Value, json};

use crate::{Error, GenerateOptions, Picture, Reasoning, Result};

/// One turn of a chat. Spellings of control tokens within it stay text.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    role: &'static str,
    content: String,
    pub(super) pictures: Vec<Picture>,
    reasoning: Option<String>,
    calls: Vec<ToolCall>,
    /// The id of the call whose result this is.
    call_id: Option<String>,
}

/// A function that the model may call.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tool {
    name: String,
    description: String,
    parameters: String,
}

/// The model's call of a [`Tool`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ToolCall {
    /// What [`Message::tool`] refers to it by.
    pub id: String,
    /// The name of the function.
    pub name: String,
    /// A JSON object, unless the answer was cut off within it.
    pub arguments: String,
}

impl Message {
    /// Instructions for the whole chat.
    pub fn system(content: impl Into<String>) -> Self {
        Self::new("system", content.into())
    }

    /// What the user says.
    pub fn user(content: impl Into<String>) -> Self {
        Self::new("user", content.into())
    }

    /// What the model said earlier. [`crate::Answer::message`] gives all of an answer.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self::new("assistant", content.into())
    }

    /// The result of the call with this id.
    pub fn tool(call_id: impl Into<String>, result: impl Into<String>) -> Self {
        Self { call_id: Some(call_id.into()), ..Self::new("tool", result.into()) }
    }

    /// Adds a picture before the text, after any that the message has.
    pub fn with_picture(mut self, picture: Picture) -> Self {
        self.pictures.push(picture);
        self
    }

    /// Sets what the model reasoned before it said this.
    pub fn with_reasoning(self, reasoning: impl Into<String>) -> Self {
        Self { reasoning: Some(reasoning.into()).filter(|it| !it.is_empty()), ..self }
    }

    /// Adds a call that the model made.
    pub fn with_call(mut self, call: ToolCall) -> Self {
        self.calls.push(call);
        self
    }

    fn new(role: &'static str, content: String) -> Self {
        Self { role, content, pictures: vec![], reasoning: None, calls: vec![], call_id: None }
    }

    /// In the shape of OpenAI's Chat Completions, which templates are written for.
    fn to_json(&self) -> Value {
        let mut json = json!({ "role": self.role, "content": self.content });
        if !self.pictures.is_empty() {
            let pictures = self.pictures.iter().map(|_| json!({ "type": "image_url" }));
            json["content"] =
                pictures.chain([json!({ "type": "text", "text": self.content })]).collect();
        }
        if !self.calls.is_empty() {
            json["tool_calls"] = self.calls.iter().map(ToolCall::to_json).collect();
        }
        for (key, text) in [("reasoning_content", &self.reasoning), ("tool_call_id", &self.call_id)]
        {
            text.iter().for_each(|text| json[key] = text.as_str().into());
        }
        json
    }
}

impl Tool {
    /// `parameters` is the JSON schema of its arguments.
    pub fn new(
        name: impl Into<String>,
        description: impl Into<String>,
        parameters: impl Into<String>,
    ) -> Self {
        Self { name: name.into(), description: description.into(), parameters: parameters.into() }
    }

    fn to_json(&self) -> Result<Value> {
        let Self { name, description, parameters } = self;
        let parameters: Value = parameters.parse().map_err(|error| {
            Error::of_input(format!("the schema of the tool `{name}` is not JSON: {error}"))
        })?;
        let function =
            json!({ "name": name, "description": description, "parameters": parameters });
        Ok(json!({ "type": "function", "function": function }))
    }
}

impl ToolCall {
    /// A call from an earlier chat.
    pub fn new(
        id: impl Into<String>,
        name: impl Into<String>,
        arguments: impl Into<String>,
    ) -> Self {
        Self { id: id.into(), name: name.into(), arguments: arguments.into() }
    }

    fn to_json(&self) -> Value {
        let function = json!({ "name": self.name, "arguments": self.arguments });
        json!({ "id": self.id, "type": "function", "function": function })
    }
}

/// All that a chat template is given.
pub(super) fn chat(messages: &[Message], options: &GenerateOptions) -> Result<Chat> {
    let mut chat = Chat {
        messages: messages.iter().map(Message::to_json).collect(),
        tools: options.tools.iter().map(Tool::to_json).collect::<Result<_>>()?,
        ..Chat::default()
    };
    if let Some(reasoning) = &options.reasoning {
        chat.variables.insert("enable_thinking".into(), (*reasoning != Reasoning::Off).into());
    }
    if let Some(Reasoning::Effort(effort)) = &options.reasoning {
        chat.variables.insert("reasoning_effort".into(), effort.as_str().into());
    }
    Ok(chat)
}
