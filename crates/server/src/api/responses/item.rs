//! An item of a response's output, while it is being written.

use serde_json::{Value, json};

use super::store::item_id;
use super::tools::Target;
use crate::app::random_id;

pub enum Kind {
    Reasoning,
    Message,
    Call(Target),
}

pub struct Item {
    pub id: String,
    pub kind: Kind,
    call_id: String,
    /// The reasoning, the content or the arguments so far.
    text: String,
    /// For a custom tool: how much of `text` has been decoded, and the input that it gave.
    decoded: usize,
    input: String,
}

/// How the model's call of a custom tool starts.
const BEFORE_INPUT: &str = r#"{"input": ""#;

/// Decoding is given up when this much is waiting, since the input has then ended.
const MAX_UNDECODED_BYTES: usize = 4096;

impl Item {
    pub fn new(kind: Kind, request_id: &str, index: usize) -> Self {
        let prefix = match &kind {
            Kind::Reasoning => "rs",
            Kind::Message => "msg",
            Kind::Call(target) if target.is_custom => "ctc",
            Kind::Call(_) => "fc",
        };
        Self {
            id: item_id(prefix, request_id, index),
            kind,
            call_id: format!("call_{}", random_id(24)),
            text: String::new(),
            decoded: BEFORE_INPUT.len(),
            input: String::new(),
        }
    }

    /// The stem of the names of the events that carry its text, and the text's key in the last.
    pub fn event_names(&self) -> (&'static str, &'static str) {
        match &self.kind {
            Kind::Reasoning => ("reasoning_text", "text"),
            Kind::Message => ("output_text", "text"),
            Kind::Call(target) if target.is_custom => ("custom_tool_call_input", "input"),
            Kind::Call(_) => ("function_call_arguments", "arguments"),
        }
    }

    fn is_custom(&self) -> bool {
        matches!(&self.kind, Kind::Call(target) if target.is_custom)
    }

    /// Adds text from the model, and returns what the client is to get of it now.
    pub fn push(&mut self, text: String) -> String {
        self.text += &text;
        if !self.is_custom() {
            return text;
        }
        // This fails within an escape, and is tried again with the next piece. It also fails at the
        // closing quote, and then `finish` gives the rest.
        let rest = self.text.get(self.decoded..).filter(|_| self.text.starts_with(BEFORE_INPUT));
        let rest = rest.filter(|rest| rest.len() <= MAX_UNDECODED_BYTES);
        let decoded = rest.and_then(|rest| serde_json::from_str(&format!("\"{rest}\"")).ok());
        let Some::<String>(decoded) = decoded else { return String::new() };
        self.decoded = self.text.len();
        self.input += &decoded;
        decoded
    }

    /// Ends the item's text, and returns what the client has not got of it. The arguments of a custom
    /// tool that are not whole stay as they are, so that no client runs half an input.
    pub fn finish(&mut self) -> String {
        if !self.is_custom() {
            return String::new();
        }
        let arguments: Value = serde_json::from_str(&self.text).unwrap_or_default();
        if let Some(input) = arguments["input"].as_str() {
            self.text = input.into();
        }
        self.text.strip_prefix(&self.input).unwrap_or("").into()
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    /// The one part of its content, unless it is a call.
    pub fn part(&self) -> Option<Value> {
        match self.kind {
            Kind::Reasoning => Some(json!({ "type": "reasoning_text", "text": self.text })),
            Kind::Message => Some(
                json!({ "type": "output_text", "text": self.text, "annotations": [], "logprobs": [] }),
            ),
            Kind::Call(_) => None,
        }
    }

    pub fn json(&self, status: &str) -> Value {
        let content = Vec::from_iter(self.part().filter(|_| status != "in_progress"));
        let mut item = match &self.kind {
            Kind::Reasoning => json!({ "type": "reasoning", "summary": [], "content": content }),
            Kind::Message => json!({ "type": "message", "role": "assistant", "content": content }),
            Kind::Call(Target { name, namespace, is_custom }) => {
                let kind = if *is_custom { "custom_tool_call" } else { "function_call" };
                let (key, id) = (self.event_names().1, &self.call_id);
                let mut call = json!({ "type": kind, "call_id": id, "name": name, key: self.text });
                if let Some(namespace) = namespace {
                    call["namespace"] = namespace.as_str().into();
                }
                call
            }
        };
        (item["id"], item["status"]) = (self.id.as_str().into(), status.into());
        item
    }
}
