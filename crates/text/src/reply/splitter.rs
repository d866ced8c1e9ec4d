//! Takes a reply apart while it arrives.
//!
//! It reads one character at a time, so where the text is cut cannot matter. Only white space next
//! to a mark is dropped: a call that is malformed or cut short comes out as the text that it was.

use std::vec::Drain;

use serde::Deserialize;
use serde_json::value::RawValue;

use super::{CallStyle, ReplyEvent, Thinking};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    /// Reasoning may yet open.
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
    thinking: Option<Thinking>,
    calls: Option<CallStyle>,
    state: State,
    /// White space that is dropped if a mark follows.
    space: String,
    /// What may be the start of a mark, or else the call so far.
    held: String,
    /// Whether only white space has come since the last mark.
    after_mark: bool,
    has_content: bool,
    events: Vec<ReplyEvent>,
}

impl Splitter {
    /// For a reply that may have this reasoning, and calls in this style. With neither, all is
    /// content.
    pub fn new(thinking: Option<Thinking>, calls: Option<CallStyle>) -> Self {
        let state = match thinking {
            Some(Thinking { begun: true, .. }) => State::Reasoning,
            Some(_) => State::Start,
            None => State::Content,
        };
        let (space, held, after_mark) = (String::new(), String::new(), state == State::Reasoning);
        Self { thinking, calls, state, space, held, after_mark, has_content: false, events: vec![] }
    }

    /// Takes more text, and returns the events that are now certain.
    pub fn push(&mut self, text: &str) -> Drain<'_, ReplyEvent> {
        if self.state == State::Content && self.awaited().is_none() && !self.after_mark {
            // No mark can follow, so the rest of the reply is content.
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

    /// The mark that would end the present state.
    fn awaited(&self) -> Option<&'static str> {
        match (self.state, self.calls) {
            (State::Start, _) => self.thinking.map(|thinking| thinking.opening),
            (State::Reasoning, _) => self.thinking.map(|thinking| thinking.closing),
            (State::Called, Some(CallStyle::Llama3)) => Some(";"),
            (State::Called, _) => Some(CallStyle::HERMES_END),
            (_, Some(CallStyle::Llama3)) if self.has_content => None,
            (_, calls) => calls.map(CallStyle::opening),
        }
    }

    fn read(&mut self, char: char) {
        if let State::Call(nesting) = self.state {
            return self.read_call(nesting, char);
        }
        let mark = self.awaited();
        if char.is_whitespace() && self.held.is_empty() && (mark.is_some() || self.after_mark) {
            return self.space.extend((!self.after_mark).then_some(char));
        }
        self.held.push(char);
        match mark {
            Some(mark) if mark == self.held => self.pass_mark(),
            Some(mark) if mark.starts_with(&self.held) => {}
            _ if matches!(self.state, State::Start | State::Called) => {
                self.state = State::Content;
                std::mem::take(&mut self.held).chars().for_each(|char| self.read(char));
            }
            _ if self.held.len() == char.len_utf8() => self.release(),
            // No mark has its first character twice, so only this one can start another.
            _ => {
                self.held.pop();
                self.release();
                self.read(char);
            }
        }
    }

    fn pass_mark(&mut self) {
        match self.state {
            State::Content => {
                // Llama 3's mark is the first brace of the JSON itself.
                let depth = usize::from(self.calls == Some(CallStyle::Llama3));
                self.state = State::Call(Nesting { depth, ..Nesting::default() });
            }
            State::Start => self.enter(State::Reasoning),
            _ => self.enter(State::Content),
        }
    }

    fn enter(&mut self, state: State) {
        self.space.clear();
        self.held.clear();
        (self.state, self.after_mark) = (state, true);
    }

    fn read_call(&mut self, mut nesting: Nesting, char: char) {
        let Some(style) = self.calls else { return };
        self.held.push(char);
        let opener = if style == CallStyle::MistralList { '[' } else { '{' };
        let before_json = nesting.depth == 0 && char != opener;
        let in_name = || char.is_alphanumeric() || "_-.[]".contains(char);
        if before_json && (char.is_whitespace() || style == CallStyle::MistralNamed && in_name()) {
            return;
        }
        if !before_json && nesting.goes_on_after(char) {
            self.state = State::Call(nesting);
        } else if let Some(calls) = parse(style, &self.held) {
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

    /// Gives out all that is held, as text.
    fn release(&mut self) {
        let pieces = [self.space.as_str(), self.held.as_str()];
        let reasoning = self.state == State::Reasoning;
        self.after_mark = false;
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
    fn goes_on_after(&mut self, char: char) -> bool {
        match (self.quoted, char) {
            _ if std::mem::take(&mut self.escaped) => {}
            (true, '\\') => self.escaped = true,
            (_, '"') => self.quoted = !self.quoted,
            (false, '{' | '[') => self.depth += 1,
            (false, '}' | ']') => self.depth -= 1,
            // No JSON has this outside a string. It is a tag, after too few closing braces.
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
struct Written<'a> {
    name: String,
    #[serde(borrow, alias = "parameters")]
    arguments: Option<&'a RawValue>,
}

/// The calls in `text`, which runs from an opening mark to the end of the JSON.
fn parse(style: CallStyle, text: &str) -> Option<Vec<Call>> {
    let body = &text[style.opening().len()..];
    let written: Vec<Written> = match style {
        CallStyle::Hermes => vec![serde_json::from_str(body).ok()?],
        // Without arguments it may be any object that has a name.
        CallStyle::Llama3 => {
            vec![serde_json::from_str(text).ok().filter(|it: &Written| it.arguments.is_some())?]
        }
        CallStyle::MistralList => serde_json::from_str(body).ok()?,
        CallStyle::MistralNamed => {
            let (head, arguments) = body.split_once(CallStyle::MISTRAL_ARGUMENTS)?;
            let name = head.split(CallStyle::MISTRAL_ID).next()?.trim().into();
            vec![Written { name, arguments: Some(serde_json::from_str(arguments).ok()?) }]
        }
    };
    let call = |Written { name, arguments }: Written| {
        let raw = arguments.map_or("{}", RawValue::get);
        // Some models put the object in a string, as the API does.
        let arguments = serde_json::from_str(raw).unwrap_or_else(|_| raw.to_owned());
        let is_object =
            arguments.starts_with('{') && serde_json::from_str::<&RawValue>(&arguments).is_ok();
        (is_object && !name.is_empty()).then_some(Call { name, arguments })
    };
    written.into_iter().map(call).collect::<Option<Vec<_>>>().filter(|calls| !calls.is_empty())
}
