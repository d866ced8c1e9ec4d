//! Builds the messages that templates read, from protocols in which a turn is a list of items.

use serde_json::{Value, json};

use super::Fields;
use super::policy::Leftovers;
use crate::error::{Error, Result};
use crate::pictures;

#[derive(Default)]
pub struct History(pub Vec<Value>);

/// A part of a message or of a tool's result.
pub enum Part {
    Text(String),
    /// In the shape of Chat Completions.
    Picture(Value),
}

/// The parts of a field that is a string or a list.
pub fn parts(
    fields: &mut Fields,
    name: &str,
    mut part_of: impl FnMut(Fields) -> Result<Part>,
) -> Result<Vec<Part>> {
    if fields.is_string(name) {
        return Ok(vec![Part::Text(fields.require(name)?)]);
    }
    fields.objects(name)?.map(|part| part_of(part?)).collect()
}

/// The texts among some parts, each on a line.
pub fn text_among(parts: Vec<Part>) -> String {
    let text = |part| if let Part::Text(text) = part { Some(text) } else { None };
    Vec::from_iter(parts.into_iter().filter_map(text)).join("\n")
}

/// A message's content: a string, unless it has pictures.
fn content(parts: Vec<Part>) -> Value {
    if parts.iter().all(|part| matches!(part, Part::Text(_))) {
        return text_among(parts).into();
    }
    Value::from_iter(parts.into_iter().map(|part| match part {
        Part::Text(text) => json!({ "type": "text", "text": text }),
        Part::Picture(picture) => picture,
    }))
}

impl History {
    /// Adds a message. The items of one assistant turn join into one.
    pub fn say(&mut self, role: &str, text: String) {
        match role {
            "assistant" => self.add_to_turn("content", &text),
            _ => self.0.push(json!({ "role": role, "content": text })),
        }
    }

    /// The same for a message in parts. Only the user's may have pictures.
    pub fn say_parts(&mut self, role: &str, parts: Vec<Part>) {
        match role {
            "user" => self.0.push(json!({ "role": role, "content": content(parts) })),
            _ => self.say(role, text_among(parts)),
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

    pub fn result(&mut self, id: String, parts: Vec<Part>) {
        self.0.push(json!({ "role": "tool", "tool_call_id": id, "content": content(parts) }));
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

/// A picture for a model that reads them, if `url` is a data URL.
pub fn picture(
    part: &Fields,
    kind: &str,
    url: Option<String>,
    within: Within,
    leftovers: &mut Leftovers,
) -> Result<Part> {
    match url.and_then(pictures::part_for) {
        Some(picture) => Ok(Part::Picture(picture)),
        None if within == Within::Message => {
            let problem =
                "a picture must come as base64: this server fetches no URL and opens no file";
            Err(Error::in_field(&part.path_of("type"), problem))
        }
        None => not_text(part, kind, within, leftovers).map(Part::Text),
    }
}

/// What stands for a part that the model cannot read. A user can leave it out of a message,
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
