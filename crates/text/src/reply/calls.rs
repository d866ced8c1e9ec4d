//! Reads a reply's tool calls, from their trigger to their closing, as a [`CallSyntax`] lays out.
//!
//! A call is reported once its name and the start of its arguments have been read. Until then the
//! text may still turn out to be content. From then on its arguments stream as JSON. If they are
//! cut off, or malformed beyond repair, the rest is passed on as it was written: that loses
//! nothing, and no client takes half a command for a whole one.

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::ReplyEvent;
use super::event::Events;
use super::literal::LiteralReader;
use super::spec::ReplySpec;
use super::tagged::{self, TaggedReader};
use crate::syntax::{Arguments, CallSyntax, Cursor, Miss, Scan, first_of};

/// The start of a call.
pub struct Head {
    pub name: String,
    /// Its arguments, if they had to be read to find the name.
    pub arguments: Option<String>,
}

/// Matches a trigger, and the head of the first call.
pub fn first_head<'a>(syntax: &CallSyntax, at: Cursor<'a>) -> Scan<(Head, Cursor<'a>)> {
    first_of(syntax.triggers.iter().map(|trigger| match at.exact(trigger)? {
        _ if syntax.head_starts_with(trigger) => head_after(syntax, &[""], at),
        next => head_after(syntax, syntax.opening, next),
    }))
}

/// Matches one of `patterns`, and then a head.
pub fn head_after<'a>(
    syntax: &CallSyntax,
    patterns: &[&str],
    at: Cursor<'a>,
) -> Scan<(Head, Cursor<'a>)> {
    let usual = |at: Cursor<'a>| {
        let next = at.any(syntax.head)?;
        match syntax.arguments {
            Arguments::Json => next.pattern("{"),
            Arguments::Gemma => next.any(&["{", "("]),
            Arguments::Python => next.pattern("("),
            Arguments::Tagged(tags) => {
                first_of([tagged::key(tags, next).map(|(it, _)| it), next.any(syntax.tail)])
            }
        }?;
        Ok((Head { name: next.word.into(), arguments: None }, next))
    };
    first_of(patterns.iter().map(|pattern| {
        let at = at.pattern(pattern)?;
        match usual(at) {
            Err(Miss::No) if syntax.is_one_object() => whole_object(syntax, at),
            outcome => outcome,
        }
    }))
}

#[derive(Deserialize)]
struct CallObject<'a> {
    #[serde(alias = "tool_name")]
    name: String,
    #[serde(borrow, alias = "parameters")]
    arguments: Option<&'a RawValue>,
}

/// Matches a call whose object is not laid out as the head is: its fields are in another order, or
/// its arguments are missing or in a string.
fn whole_object<'a>(syntax: &CallSyntax, at: Cursor<'a>) -> Scan<(Head, Cursor<'a>)> {
    at.pattern("{")?;
    let (json, next) = LiteralReader::read_whole(at)?;
    let CallObject { name, arguments } = serde_json::from_str(&json).map_err(|_| Miss::No)?;
    // Without a marker or arguments, this could be any JSON object that has a `name`.
    let written =
        arguments.map(RawValue::get).or((!syntax.only_at_start).then_some("{}")).ok_or(Miss::No)?;
    let unquoted = serde_json::from_str::<String>(written).unwrap_or_else(|_| written.into());
    let (arguments, after) = LiteralReader::read_whole(Cursor::new(&unquoted, true))?;
    let is_call = arguments.starts_with('{') && after.end().is_ok() && !name.is_empty();
    is_call.then_some((Head { name, arguments: Some(arguments) }, next)).ok_or(Miss::No)
}

#[derive(Clone, Debug)]
enum State {
    Literal(LiteralReader),
    /// With the index of the tool, if there is one of that name.
    Tagged(TaggedReader, Option<usize>),
    /// In arguments that cannot be turned into JSON.
    Broken,
    /// The reply has ended within them.
    Unfinished,
    /// After the arguments.
    Tail,
    /// Before a separator or the closing.
    Between,
    Closed,
}

#[derive(Clone, Debug)]
pub struct CallReader(State);

impl CallReader {
    /// Reports the start of a call.
    pub fn start(Head { name, arguments }: Head, spec: &ReplySpec, events: &mut Events) -> Self {
        let syntax = spec.format.call_syntax();
        let tool = spec.tools.iter().position(|tool| tool.name == name);
        events.push(ReplyEvent::CallStart(name));
        let (state, json) = match (arguments, syntax.arguments) {
            (Some(json), _) => (State::Between, json),
            (None, Arguments::Tagged(tags)) => {
                let mut json = String::new();
                (State::Tagged(TaggedReader::new(syntax, tags, &mut json), tool), json)
            }
            (None, _) => (State::Literal(LiteralReader::default()), String::new()),
        };
        events.arguments(&json);
        Self(state)
    }

    /// Whether the arguments of the last call that was reported have ended.
    pub fn has_whole_call(&self) -> bool {
        matches!(self.0, State::Tail | State::Between | State::Closed)
    }

    /// Whether the reply has ended within a call's arguments, beyond repair.
    pub fn is_unfinished(&self) -> bool {
        matches!(self.0, State::Unfinished)
    }

    /// Whether the calls have ended, so that text follows.
    pub fn is_closed(&self) -> bool {
        matches!(self.0, State::Closed)
    }

    /// Reads a little more, or misses if it needs more text. `is_cut` says that the text ends where
    /// the model did not mean it to.
    pub fn step<'a>(
        &mut self,
        at: Cursor<'a>,
        spec: &ReplySpec,
        is_cut: bool,
        events: &mut Events,
    ) -> Scan<Cursor<'a>> {
        let syntax = spec.format.call_syntax();
        let (state, next) = match &self.0 {
            State::Tail => (State::Between, first_of([at.any(syntax.tail), Ok(at)])?),
            State::Between => match head_after(syntax, syntax.separator, at) {
                Ok((head, next)) => (Self::start(head, spec, events).0, next),
                Err(Miss::No) => (State::Closed, first_of([at.any(syntax.closing), Ok(at)])?),
                Err(Miss::NotYet) => return Err(Miss::NotYet),
            },
            State::Closed => return Ok(at),
            State::Unfinished => return Err(Miss::No),
            _ => {
                let mut json = String::new();
                let next = self.read_arguments(at, spec, is_cut, &mut json);
                events.arguments(&json);
                return next;
            }
        };
        self.0 = state;
        Ok(next)
    }

    fn read_arguments<'a>(
        &mut self,
        at: Cursor<'a>,
        spec: &ReplySpec,
        is_cut: bool,
        json: &mut String,
    ) -> Scan<Cursor<'a>> {
        let syntax = spec.format.call_syntax();
        let read = match &mut self.0 {
            State::Literal(reader) if reader.is_complete() => {
                self.0 = State::Tail;
                return Ok(at);
            }
            State::Literal(reader) => reader.step(at, json),
            State::Tagged(reader, tool) => {
                reader.step(at, tool.map_or(&Value::Null, |it| &spec.tools[it].parameters), json)
            }
            _ => Err(Miss::No),
        };
        if !matches!(read, Err(Miss::No)) {
            return read;
        }

        // The arguments cannot go on. Brackets may be part of them, but a tag is surely their end.
        let tags = syntax.tail.iter().chain(syntax.closing).filter(|it| it.contains('<'));
        let at_end = if is_cut { Err(Miss::No) } else { at.end() };
        let has_ended = match first_of(tags.map(|tag| at.pattern(tag)).chain([at_end])) {
            Err(Miss::NotYet) => return Err(Miss::NotYet),
            end => end.is_ok(),
        };
        self.0 = match &mut self.0 {
            State::Literal(reader) if has_ended && reader.lacks_only_brackets() => {
                reader.close(json);
                State::Tail
            }
            State::Tagged(reader, _) if has_ended && reader.is_between_values() => {
                json.push('}');
                State::Tail
            }
            State::Tagged(reader, _) => {
                json.push_str(reader.held());
                State::Broken
            }
            State::Broken if at_end.is_ok() => State::Unfinished,
            State::Broken if has_ended => State::Tail,
            State::Broken => {
                let (char, next) = at.char()?;
                json.push(char);
                return Ok(next);
            }
            _ => State::Broken,
        };
        Ok(at)
    }
}
