//! Turns a value into JSON while it streams, whether it is written in JSON, in Python or in Gemma's
//! notation.
//!
//! It repairs only what has one reading: a raw newline or an unknown escape in a string, a quote
//! that cannot be the string's end, a key without quotes, a trailing comma, or a string of Gemma's
//! without its opening quote.

use serde_json::Value;
use serde_json::value::RawValue;

use crate::syntax::{Cursor, GEMMA_QUOTE, Miss, Scan, first_of};

/// Well within what JSON parsers take.
const MAX_DEPTH: usize = 100;

/// A longer quote comes before its prefix.
const QUOTES: [&str; 5] = [GEMMA_QUOTE, "\"\"\"", "'''", "\"", "'"];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Expects {
    #[default]
    Value,
    /// An item or a field, or the end of the container.
    Item {
        is_first: bool,
    },
    Key,
    Colon,
    /// A comma, or the end of the container.
    Comma,
}

#[derive(Clone, Copy, Debug)]
struct Container {
    closer: char,
    is_object: bool,
}

#[derive(Clone, Debug, Default)]
pub struct LiteralReader {
    open: Vec<Container>,
    /// What comes next, or after the present string.
    expects: Expects,
    /// The quote that ends the present string.
    quote: Option<&'static str>,
}

impl LiteralReader {
    /// The JSON of the whole value at `at`, and the place after it.
    pub fn read_whole(mut at: Cursor) -> Scan<(String, Cursor)> {
        let (mut reader, mut json) = (Self::default(), String::new());
        while !reader.is_complete() {
            at = reader.step(at, &mut json)?;
        }
        Ok((json, at))
    }

    pub fn is_complete(&self) -> bool {
        self.open.is_empty() && self.quote.is_none() && self.expects == Expects::Comma
    }

    /// Whether only closing brackets are missing.
    pub fn lacks_only_brackets(&self) -> bool {
        self.quote.is_none()
            && matches!(self.expects, Expects::Comma | Expects::Item { is_first: true })
    }

    /// Writes the missing brackets.
    pub fn close(&mut self, json: &mut String) {
        json.extend(self.open.drain(..).rev().map(Container::json_closer));
    }

    /// Reads a little more. [`Miss::No`] means that the text cannot continue the value.
    pub fn step<'a>(&mut self, at: Cursor<'a>, json: &mut String) -> Scan<Cursor<'a>> {
        if let Some(quote) = self.quote {
            return self.read_string(quote, at, json);
        }
        let at = at.skip_space();
        let (char, next) = at.char()?;
        match (self.expects, self.open.last().copied()) {
            (Expects::Item { .. } | Expects::Comma, Some(container))
                if char == container.closer =>
            {
                json.push(container.json_closer());
                self.open.pop();
                self.expects = Expects::Comma;
            }
            (Expects::Item { is_first }, Some(container)) => {
                json.push_str(if is_first { "" } else { ", " });
                self.expects = if container.is_object { Expects::Key } else { Expects::Value };
                return Ok(at);
            }
            (Expects::Comma, Some(_)) if char == ',' => {
                self.expects = Expects::Item { is_first: false }
            }
            (Expects::Colon, _) if char == ':' || char == '=' => {
                json.push_str(": ");
                self.expects = Expects::Value;
            }
            (Expects::Value, _) if "{[(".contains(char) && self.open.len() < MAX_DEPTH => {
                // The outermost parentheses hold keyword arguments, and any others a tuple.
                let is_object = char == '{' || char == '(' && self.open.is_empty();
                let closer = match char {
                    '{' => '}',
                    '[' => ']',
                    _ => ')',
                };
                json.push(if is_object { '{' } else { '[' });
                self.open.push(Container { closer, is_object });
                self.expects = Expects::Item { is_first: true };
            }
            (Expects::Key | Expects::Value, _) => return self.start_scalar(at, json),
            _ => return Err(Miss::No),
        }
        Ok(next)
    }

    fn start_scalar<'a>(&mut self, at: Cursor<'a>, json: &mut String) -> Scan<Cursor<'a>> {
        let is_key = self.expects == Expects::Key;
        let next = match first_of(QUOTES.map(|quote| Ok((quote, at.exact(quote)?)))) {
            Ok((quote, next)) => {
                self.quote = Some(quote);
                json.push('"');
                next
            }
            Err(Miss::NotYet) => return Err(Miss::NotYet),
            Err(Miss::No) if is_key => {
                let next = at.word_of(|char| !"\n:=,<>(){}[]\"".contains(char))?;
                json.push_str(&Value::from(next.word.trim_end()).to_string());
                next
            }
            Err(Miss::No) => {
                let (value, next) = match bare_value(at) {
                    Err(Miss::No) => unopened_string(at),
                    outcome => outcome,
                }?;
                json.push_str(&value);
                next
            }
        };
        self.expects = if is_key { Expects::Colon } else { Expects::Comma };
        Ok(next)
    }

    fn read_string<'a>(
        &mut self,
        quote: &str,
        at: Cursor<'a>,
        json: &mut String,
    ) -> Scan<Cursor<'a>> {
        let is_raw = quote == GEMMA_QUOTE;
        let is_argument = self.expects == Expects::Comma
            && matches!(self.open[..], [Container { closer: ')', .. }]);
        let ends = |after: Cursor<'a>| match after.skip_space().char() {
            _ if is_raw => Ok(after),
            _ if is_argument && quote == "'" => end_of_argument(after).and(Ok(after)),
            Ok((char, _)) if ",:}])<".contains(char) => Ok(after),
            _ => after.end(),
        };
        let (char, next) = match at.exact(quote).and_then(ends) {
            Ok(after) => {
                self.quote = None;
                json.push('"');
                return Ok(after);
            }
            Err(Miss::NotYet) => return Err(Miss::NotYet),
            Err(Miss::No) => match at.char()? {
                plain @ ('\\', next) if !is_raw => first_of([escape(next), Ok(plain)])?,
                plain => plain,
            },
        };
        push_escaped(json, char);
        Ok(next)
    }
}

impl Container {
    fn json_closer(self) -> char {
        if self.is_object { '}' } else { ']' }
    }
}

/// The JSON of a number, a Boolean or null.
fn bare_value(at: Cursor) -> Scan<(String, Cursor)> {
    let next = at.word_of(|char| char.is_ascii_alphanumeric() || "+-.".contains(char))?;
    let json = match next.word {
        "True" => "true",
        "False" => "false",
        "None" => "null",
        word => serde_json::from_str::<&RawValue>(word).map_err(|_| Miss::No)?.get(),
    };
    Ok((json.into(), next))
}

/// The JSON of a short string that has only the second of Gemma's quotes.
fn unopened_string(at: Cursor) -> Scan<(String, Cursor)> {
    let next = at.word_of(|char| char != '<')?.exact(GEMMA_QUOTE)?;
    next.any(&[",", "}", "]"])?;
    Ok((Value::from(next.word).to_string(), next))
}

/// Matches what may follow a keyword argument of Python. LFM2.5 escapes nothing within single
/// quotes, so the one before `)` in `f(code='print('hi')')` ends no string.
fn end_of_argument(at: Cursor) -> Scan<Cursor> {
    let after_call = |at| Cursor::any(at, &[", $name(", "] <", "<"]);
    let closed = at.any(&[")", ", )"]).and_then(|at| {
        first_of([after_call(at), first_of([at.pattern("]"), Ok(at)]).and_then(Cursor::end)])
    });
    first_of([at.any(&[", $name =", "] <|", "<|"]), closed, at.end()])
}

/// The character that the text after a backslash stands for.
fn escape(at: Cursor) -> Scan<(char, Cursor)> {
    let (letter, next) = at.char()?;
    let (code, next) = match letter {
        '"' | '\'' | '\\' | '/' => (letter.into(), next),
        'b' => (0x08, next),
        'f' => (0x0c, next),
        'n' => (0x0a, next),
        'r' => (0x0d, next),
        't' => (0x09, next),
        'x' => hexadecimal(next, 2)?,
        'u' => match hexadecimal(next, 4)? {
            (high @ 0xd800..0xdc00, next) => {
                match next.exact("\\u").and_then(|it| hexadecimal(it, 4)) {
                    Ok((low @ 0xdc00..0xe000, next)) => {
                        (0x10000 + ((high & 0x3ff) << 10 | low & 0x3ff), next)
                    }
                    Err(Miss::NotYet) => return Err(Miss::NotYet),
                    _ => (high, next),
                }
            }
            single => single,
        },
        _ => return Err(Miss::No),
    };
    Ok((char::from_u32(code).unwrap_or(char::REPLACEMENT_CHARACTER), next))
}

fn hexadecimal(at: Cursor, digits: usize) -> Scan<(u32, Cursor)> {
    (0..digits).try_fold((0, at), |(code, at), _| {
        let (digit, next) = at.char()?;
        Ok((code * 16 + digit.to_digit(16).ok_or(Miss::No)?, next))
    })
}

/// Appends a character as it stands within a JSON string.
pub fn push_escaped(json: &mut String, char: char) {
    match char {
        '"' | '\\' | ..' ' => {
            let quoted = Value::from(char.to_string()).to_string();
            json.push_str(&quoted[1..quoted.len() - 1]);
        }
        _ => json.push(char),
    }
}
