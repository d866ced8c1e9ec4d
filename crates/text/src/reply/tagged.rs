//! Turns arguments in tags into a JSON object while they stream.
//!
//! Strings have no quotes there, so the tool's schema says whether `1` is a number. A value is held
//! back only while it could be something other than a string.

use serde_json::Value;

use super::calls::head_after;
use super::literal::{LiteralReader, push_escaped};
use crate::schema::{Type, argument_types};
use crate::syntax::{CallSyntax, Cursor, Miss, Scan, Tags, first_of};

#[derive(Clone, Debug)]
enum State {
    /// Before the first key.
    Start,
    /// After a value.
    Between,
    /// In a value, which may have any of these types.
    Undecided {
        types: Vec<Type>,
        text: String,
    },
    String,
    /// In an array or an object.
    Nested(LiteralReader),
}

#[derive(Clone, Debug)]
pub struct TaggedReader {
    syntax: &'static CallSyntax,
    tags: Tags,
    state: State,
    /// Those of the arguments so far.
    keys: Vec<String>,
}

impl TaggedReader {
    /// Starts the object.
    pub fn new(syntax: &'static CallSyntax, tags: Tags, json: &mut String) -> Self {
        json.push('{');
        Self { syntax, tags, state: State::Start, keys: vec![] }
    }

    pub fn is_between_values(&self) -> bool {
        matches!(self.state, State::Start | State::Between)
    }

    /// The text that is held back, for a call that cannot be finished.
    pub fn held(&self) -> &str {
        if let State::Undecided { text, .. } = &self.state { text } else { "" }
    }

    /// Reads a little more. [`Miss::No`] means that the text cannot continue the arguments.
    pub fn step<'a>(
        &mut self,
        at: Cursor<'a>,
        parameters: &Value,
        json: &mut String,
    ) -> Scan<Cursor<'a>> {
        if self.is_between_values() {
            return self.start_value(at, parameters, json);
        }
        if let State::Nested(reader) = &mut self.state {
            if !reader.is_complete() {
                return reader.step(at, json);
            }
            let next = self.end_of_value(at.skip_space(), parameters)?;
            self.state = State::Between;
            return Ok(next);
        }
        match self.end_of_value(at, parameters) {
            Ok(next) => {
                match std::mem::replace(&mut self.state, State::Between) {
                    State::Undecided { types, text } => json.push_str(&typed(&text, &types)),
                    _ => json.push('"'),
                }
                Ok(next)
            }
            Err(Miss::No) => self.read_char(at, json),
            Err(Miss::NotYet) => Err(Miss::NotYet),
        }
    }

    fn start_value<'a>(
        &mut self,
        at: Cursor<'a>,
        parameters: &Value,
        json: &mut String,
    ) -> Scan<Cursor<'a>> {
        let (next, is_string) = key(self.tags, at)?;
        let (key, next) = (next.word.trim(), next.optional(self.tags.padding)?);
        json.push_str(if matches!(self.state, State::Start) { "" } else { ", " });
        json.push_str(&format!("{}: ", Value::from(key)));
        let types = match is_string {
            Some(true) => vec![Type::String],
            Some(false) => Type::ALL.into_iter().filter(|&kind| kind != Type::String).collect(),
            None => argument_types(parameters, key),
        };
        self.keys.push(key.into());
        self.state = State::Undecided { types, text: String::new() };
        Ok(next)
    }

    fn read_char<'a>(&mut self, at: Cursor<'a>, json: &mut String) -> Scan<Cursor<'a>> {
        let (char, next) = at.char()?;
        let State::Undecided { types, text } = &mut self.state else {
            push_escaped(json, char);
            return Ok(next);
        };
        let may_be_string = types.contains(&Type::String);
        if !may_be_string && "[{".contains(char) && text.trim().is_empty() {
            self.state = State::Nested(LiteralReader::default());
            return Ok(at);
        }
        text.push(char);
        if may_be_string && !types.iter().any(|&kind| may_become(kind, text.trim())) {
            json.push('"');
            text.chars().for_each(|char| push_escaped(json, char));
            self.state = State::String;
        }
        Ok(next)
    }

    /// Nothing is escaped in a string, so the end tag counts only before what may follow a value.
    /// A value may lack it before an argument that the call still needs, before the next call, and at
    /// the end of the reply.
    fn end_of_value<'a>(&self, at: Cursor<'a>, parameters: &Value) -> Scan<Cursor<'a>> {
        let CallSyntax { tail, separator, closing, .. } = self.syntax;
        let tagged = || {
            let next = at.optional(self.tags.padding)?.exact(self.tags.end)?;
            let closed = closing.iter().filter(|it| !it.is_empty()).map(|it| next.pattern(it));
            let others = [key(self.tags, next).map(|(it, _)| it), next.any(tail), next.end()];
            first_of(others.into_iter().chain(closed)).and(Ok(next))
        };
        let next_key = || {
            let name = key(self.tags, at)?.0.word.trim();
            let is_new = !self.keys.iter().any(|earlier| earlier == name);
            (is_new && parameters["properties"].get(name).is_some()).then_some(at).ok_or(Miss::No)
        };
        let end_of_call = || {
            let next = at.any(tail)?;
            let next_call = head_after(self.syntax, separator, next).map(|(_, after)| after);
            first_of([next.any(closing).and_then(Cursor::end), next_call]).and(Ok(at))
        };
        first_of([tagged(), next_key(), end_of_call()])
    }
}

/// Matches the tag before a value, which may say whether that is a string.
pub fn key(tags: Tags, at: Cursor) -> Scan<(Cursor, Option<bool>)> {
    match tags.string_key {
        None => {
            let patterns = [tags.key].into_iter().chain(tags.loose_key);
            Ok((first_of(patterns.map(|key| at.pattern(key)))?, None))
        }
        Some(string_key) => first_of(
            [(string_key, true), (tags.key, false)]
                .map(|(key, is_string)| Ok((at.pattern(key)?, Some(is_string)))),
        ),
    }
}

/// Whether `text` may be the start of a value of this type, other than a string.
fn may_become(kind: Type, text: &str) -> bool {
    let starts = |words: &[&str]| words.iter().any(|word| word.starts_with(text));
    match kind {
        Type::String => false,
        _ if text.is_empty() => true,
        Type::Number => text.chars().all(|char| "+-.0123456789eE".contains(char)),
        Type::Boolean => starts(&["true", "false", "True", "False"]),
        Type::Null => starts(&["null", "None"]),
        Type::Array => text.starts_with('['),
        Type::Object => text.starts_with('{'),
    }
}

/// The JSON of a bare value. What does not parse is a string, whatever the schema says.
fn typed(text: &str, types: &[Type]) -> String {
    let whole = LiteralReader::read_whole(Cursor::new(text, true)).ok();
    match whole.filter(|(_, after)| after.end().is_ok()) {
        Some((json, _)) => json,
        None if text.trim().is_empty()
            && types.contains(&Type::Null)
            && !types.contains(&Type::String) =>
        {
            "null".into()
        }
        None => Value::from(text).to_string(),
    }
}
