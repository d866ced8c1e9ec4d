//! Splits a reply's text into reasoning, content and tool calls while it streams.
//!
//! The state machine reads one character at a time, so the result does not depend on how the text
//! is chunked. The only text that is dropped is markers and the white space next to them: a tool
//! call that is malformed or truncated comes out as content.

use std::vec::Drain;

use serde::Deserialize;
use serde_json::value::RawValue;

use super::{ReasoningTags, ReplyEvent, ToolCallFormat};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    /// At the start of the reply, where an opening reasoning tag may still come.
    Start,
    Reasoning,
    Content,
    /// Within a call, before the end of its JSON.
    Call(Nesting),
    /// After a call, where a closing tag may follow.
    Called,
}

/// Text goes in, in pieces of any size, and [`ReplyEvent`]s come out.
#[derive(Clone, Debug)]
pub struct Splitter {
    tags: Option<ReasoningTags>,
    calls: Option<ToolCallFormat>,
    state: State,
    /// White space that is dropped if a marker follows.
    space: String,
    /// Text that may be the start of a marker, or the tool call so far.
    held: String,
    /// Whether only white space has come since the last marker.
    after_marker: bool,
    has_content: bool,
    events: Vec<ReplyEvent>,
}

impl Splitter {
    /// A splitter for a reply that may have reasoning in these tags, and tool calls in this format.
    /// With neither, all text is content.
    pub fn new(tags: Option<ReasoningTags>, calls: Option<ToolCallFormat>) -> Self {
        let state = match tags {
            Some(ReasoningTags { is_open: true, .. }) => State::Reasoning,
            Some(_) => State::Start,
            None => State::Content,
        };
        let (space, held, after_marker) = (String::new(), String::new(), state == State::Reasoning);
        Self { tags, calls, state, space, held, after_marker, has_content: false, events: vec![] }
    }

    /// Takes more text, and returns the events that are now certain.
    pub fn push(&mut self, text: &str) -> Drain<'_, ReplyEvent> {
        if self.state == State::Content && self.next_marker().is_none() && !self.after_marker {
            // No marker can follow, so the rest of the reply is content.
            self.held += text;
            self.release();
        } else {
            text.chars().for_each(|char| self.read(char));
        }
        self.events.drain(..)
    }

    /// Ends the reply, and returns what was held back.
    pub fn finish(&mut self) -> Drain<'_, ReplyEvent> {
        self.release();
        self.events.drain(..)
    }

    /// The marker that would end the current state.
    fn next_marker(&self) -> Option<&'static str> {
        match (self.state, self.calls) {
            (State::Start, _) => self.tags.map(|tags| tags.opening),
            (State::Reasoning, _) => self.tags.map(|tags| tags.closing),
            (State::Called, Some(ToolCallFormat::Llama3)) => Some(";"),
            (State::Called, _) => Some(ToolCallFormat::HERMES_END),
            (_, Some(ToolCallFormat::Llama3)) if self.has_content => None,
            (_, calls) => calls.map(ToolCallFormat::opening),
        }
    }

    fn read(&mut self, char: char) {
        if let State::Call(nesting) = self.state {
            return self.read_call(nesting, char);
        }
        let marker = self.next_marker();
        if char.is_whitespace() && self.held.is_empty() && (marker.is_some() || self.after_marker) {
            return self.space.extend((!self.after_marker).then_some(char));
        }
        self.held.push(char);
        match marker {
            Some(marker) if marker == self.held => self.pass_marker(),
            Some(marker) if marker.starts_with(&self.held) => {}
            _ if matches!(self.state, State::Start | State::Called) => {
                self.state = State::Content;
                std::mem::take(&mut self.held).chars().for_each(|char| self.read(char));
            }
            _ if self.held.len() == char.len_utf8() => self.release(),
            // No marker contains its first character twice, so only this character can start a new
            // match.
            _ => {
                self.held.pop();
                self.release();
                self.read(char);
            }
        }
    }

    fn pass_marker(&mut self) {
        match self.state {
            State::Content => {
                // Llama 3's marker is the first brace of the JSON itself.
                let depth = usize::from(self.calls == Some(ToolCallFormat::Llama3));
                self.state = State::Call(Nesting { depth, ..Nesting::default() });
            }
            State::Start => self.enter(State::Reasoning),
            _ => self.enter(State::Content),
        }
    }

    fn enter(&mut self, state: State) {
        self.space.clear();
        self.held.clear();
        (self.state, self.after_marker) = (state, true);
    }

    fn read_call(&mut self, mut nesting: Nesting, char: char) {
        let Some(call_format) = self.calls else { return };
        self.held.push(char);
        let opener = if call_format == ToolCallFormat::MistralList { '[' } else { '{' };
        let before_json = nesting.depth == 0 && char != opener;
        let in_name = || char.is_alphanumeric() || "_-.[]".contains(char);
        if before_json
            && (char.is_whitespace() || call_format == ToolCallFormat::MistralNamed && in_name())
        {
            return;
        }
        if !before_json && nesting.continues_after(char) {
            self.state = State::Call(nesting);
        } else if let Some(calls) = parse(call_format, &self.held) {
            for Call { name, arguments } in calls {
                self.events.push(ReplyEvent::CallStart(name));
                self.events.push(ReplyEvent::CallArguments(arguments));
            }
            self.enter(State::Called);
        } else {
            self.state = State::Content;
            self.release();
        }
    }

    /// Emits everything that is held back, as reasoning or content.
    fn release(&mut self) {
        let pieces = [self.space.as_str(), self.held.as_str()];
        let reasoning = self.state == State::Reasoning;
        self.after_marker = false;
        self.has_content |= !reasoning;
        match (self.events.last_mut(), reasoning) {
            _ if pieces == ["", ""] => {}
            (Some(ReplyEvent::Reasoning(last)), true)
            | (Some(ReplyEvent::Content(last)), false) => {
                last.extend(pieces);
            }
            (_, true) => self.events.push(ReplyEvent::Reasoning(pieces.concat())),
            (_, false) => self.events.push(ReplyEvent::Content(pieces.concat())),
        }
        self.space.clear();
        self.held.clear();
    }
}

/// Finds the end of a JSON object or array without parsing it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Nesting {
    depth: usize,
    quoted: bool,
    escaped: bool,
}

impl Nesting {
    fn continues_after(&mut self, char: char) -> bool {
        match (self.quoted, char) {
            _ if std::mem::take(&mut self.escaped) => {}
            (true, '\\') => self.escaped = true,
            (_, '"') => self.quoted = !self.quoted,
            (false, '{' | '[') => self.depth += 1,
            (false, '}' | ']') => self.depth -= 1,
            // JSON has no `<` outside a string, so this is a closing tag after too few braces.
            (false, '<') => return false,
            _ => {}
        }
        self.depth > 0
    }
}

struct Call {
    name: String,
    arguments: String,
}

#[derive(Deserialize)]
struct RawCall<'a> {
    name: String,
    #[serde(borrow, alias = "parameters")]
    arguments: Option<&'a RawValue>,
}

/// The calls in `text`, which runs from an opening marker to the end of the JSON.
fn parse(call_format: ToolCallFormat, text: &str) -> Option<Vec<Call>> {
    let body = &text[call_format.opening().len()..];
    let written: Vec<RawCall> = match call_format {
        ToolCallFormat::Hermes => vec![serde_json::from_str(body).ok()?],
        // Without arguments, this could be any JSON object that has a `name`.
        ToolCallFormat::Llama3 => {
            vec![serde_json::from_str(text).ok().filter(|it: &RawCall| it.arguments.is_some())?]
        }
        ToolCallFormat::MistralList => serde_json::from_str(body).ok()?,
        ToolCallFormat::MistralNamed => {
            let (head, arguments) = body.split_once(ToolCallFormat::MISTRAL_ARGUMENTS)?;
            let name = head.split(ToolCallFormat::MISTRAL_ID).next()?.trim().into();
            vec![RawCall { name, arguments: Some(serde_json::from_str(arguments).ok()?) }]
        }
    };
    let call = |RawCall { name, arguments }: RawCall| {
        let raw = arguments.map_or("{}", RawValue::get);
        // Some models put the object in a string, as the API does.
        let arguments = serde_json::from_str(raw).unwrap_or_else(|_| raw.to_owned());
        let is_object =
            arguments.starts_with('{') && serde_json::from_str::<&RawValue>(&arguments).is_ok();
        (is_object && !name.is_empty()).then_some(Call { name, arguments })
    };
    written.into_iter().map(call).collect::<Option<Vec<_>>>().filter(|calls| !calls.is_empty())
}
