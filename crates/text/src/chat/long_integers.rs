//! Keeps every digit of the integers in a chat's JSON, such as the arguments of past tool calls.
//!
//! Templates take objects, and parsing those would round an integer beyond 64 bits to a float. So a
//! random integer that fits stands in for it until the chat is rendered.

use std::collections::HashMap;
use std::hash::BuildHasher;
use std::sync::LazyLock;

use regex::{Captures, Regex};
use serde_json::Value;

/// A string or a number of JSON. Matching the strings too keeps the digits within them as they are.
/// A string matches even if it is cut off, or else each of its quotes would start a search to the end.
static LITERAL: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r#""(?:[^"\\]|\\.)*"?|-?[0-9][-+.0-9eE]*"#).expect("it is valid"));

/// Each stand-in has 19 digits, so that nothing else in a chat equals it by chance.
static STAND_IN: LazyLock<Regex> = LazyLock::new(|| Regex::new("[0-9]{19}").expect("it is valid"));
const LEAST_STAND_IN: u64 = 10u64.pow(18);

/// Each integer as it was written, by its stand-in.
#[derive(Default)]
pub struct LongIntegers(HashMap<String, String>);

impl LongIntegers {
    /// `json` with stand-ins for its long integers.
    pub fn take_from_json(&mut self, json: &str) -> String {
        LITERAL.replace_all(json, |found: &Captures| self.hold(&found[0])).into()
    }

    /// Replaces the long integers in the calls of `messages` whose arguments are still text.
    pub fn take_from_calls(&mut self, messages: &mut [Value]) {
        let calls = messages.iter_mut().filter_map(|it| it.get_mut("tool_calls")?.as_array_mut());
        for call in calls.flatten() {
            if let Some(Value::String(json)) = call.pointer_mut("/function/arguments") {
                *json = self.take_from_json(json);
            }
        }
    }

    /// What to write for a literal.
    fn hold(&mut self, literal: &str) -> String {
        let is_integer = !literal.contains(['"', '.', 'e', 'E']);
        if !is_integer || literal.parse::<i64>().is_ok() || literal.parse::<u64>().is_ok() {
            return literal.into();
        }
        let random = self.0.hasher().hash_one(literal);
        let stand_in = (LEAST_STAND_IN + random % (9 * LEAST_STAND_IN)).to_string();
        self.0.insert(stand_in.clone(), literal.into());
        stand_in
    }

    pub fn restore(&self, rendering: String) -> String {
        if self.0.is_empty() {
            return rendering;
        }
        let written =
            |found: &Captures| self.0.get(&found[0]).map_or(&found[0], |it| it).to_owned();
        STAND_IN.replace_all(&rendering, written).into()
    }
}
