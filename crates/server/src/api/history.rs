//! Builds the messages that templates read, from protocols in which a turn is a list of items.

use serde_json::{Value, json};

use super::Fields;
use super::policy::Leftovers;
use crate::error::{Error, Result};

#[derive(Default)]
pub struct History(pub Vec<Value>);

impl History {
    /// Adds a message. The items of one assistant turn join into one.
    pub fn say(&mut self, role: &str, text: String) {
        match role {
            "assistant" => self.add_to_turn("content", &text),
            _ => self.0.push(json!({ "role": role, "content": text })),
        }
    }

    pub fn reason(&mut self, text: &str) {
        if !text.is_empty() {
            self.add_to_turn("reasoning_content", text);
        }
    }

    /// `arguments` is a JSON object, as text.
    pub fn call(&mut self, id: String, name: String, arguments: String) {
        let function = json!({ "name": name, "arguments": arguments });
        let call = json!({ "id": id, "type": "function", "function": function });
        match &mut self.assistant_turn()["tool_calls"] {
            Value::Array(calls) => calls.push(call),
            none => *none = json!([call]),
        }
    }

    pub fn result(&mut self, id: String, text: String) {
        self.0.push(json!({ "role": "tool", "tool_call_id": id, "content": text }));
    }

    fn add_to_turn(&mut self, key: &str, text: &str) {
        match &mut self.assistant_turn()[key] {
            Value::String(earlier) if !earlier.is_empty() => earlier.extend(["\n", text]),
            empty => *empty = text.into(),
        }
    }

    fn assistant_turn(&mut self) -> &mut Value {
        if self.0.last().is_none_or(|last| last["role"] != "assistant") {
            self.0.push(json!({ "role": "assistant", "content": "" }));
        }
        let last = self.0.len() - 1;
        &mut self.0[last]
    }
}

/// Where a part of some content is.
#[derive(Clone, Copy, PartialEq)]
pub enum Within {
    Message,
    ToolResult,
}

/// What stands for a part that is not text, such as an image. A user can leave it out of a message,
/// so there it is an error. But an agent sends a tool's result again with every request, and would
/// be stuck, so there the model is told what it is missing.
pub fn not_text(
    part: &Fields,
    kind: &str,
    within: Within,
    leftovers: &mut Leftovers,
) -> Result<String> {
    if within == Within::Message {
        let problem = format!("it is {kind:?}, but only text is supported");
        return Err(Error::in_field(&part.path_of("type"), problem));
    }
    leftovers.ignore(format!("tool_result.{kind}"));
    Ok(format!("[The result has a part of type {kind}, which this model cannot read.]"))
}
