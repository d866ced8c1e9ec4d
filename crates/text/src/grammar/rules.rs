//! Builds a grammar in llguidance's variant of Lark.
//!
//! Its lexer takes the longest match and never goes back. So where two lexemes may start at one
//! place, and one is the start of the other, the text after the shorter must not look like the
//! longer.

use std::collections::HashMap;

use serde_json::Value;

use super::refusal::problem_of;

/// The terminals that every grammar may use.
const COMMON: &str = r#"
TEXT: /(?s:.*)/
SPACE: /[ \n]{1,2}/
BREAK: /\n{1,2} {0,4}/
ID: /[a-zA-Z0-9]{1,9}/
COMMA: /, ?/
COLON: /: ?/
"#;

/// Each method defines a symbol, unless there is an equal one, and returns its name.
#[derive(Default)]
pub struct Rules {
    text: String,
    names: HashMap<(&'static str, String), String>,
    count: usize,
    problems: HashMap<String, Option<String>>,
}

impl Rules {
    pub fn rule(&mut self, body: impl Into<String>) -> String {
        self.symbol("r", "", body.into())
    }

    /// One lexeme, whose body has only strings, regexes and other terminals.
    pub fn terminal(&mut self, body: impl Into<String>) -> String {
        self.symbol("T", "", body.into())
    }

    /// A lexeme that ends at its first match, and then wins over all others.
    pub fn lazy(&mut self, body: impl Into<String>) -> String {
        self.symbol("lazy", "[lazy]", body.into())
    }

    /// Any text, up to and with the first `marker`.
    pub fn until(&mut self, marker: &str) -> String {
        self.lazy(format!("TEXT {}", quote(marker)))
    }

    /// A name for a rule that is defined later, because it refers to itself.
    pub fn reserve(&mut self) -> String {
        self.count += 1;
        format!("r{}", self.count)
    }

    pub fn define(&mut self, name: &str, body: &str) {
        self.text += &format!("{name}: {body}\n");
    }

    /// What is wrong with the body of a rule. Tools share many, so each is checked once.
    pub fn problem_of(&mut self, body: String) -> Option<String> {
        self.problems.entry(body).or_insert_with_key(|body| problem_of(body)).clone()
    }

    /// The whole grammar.
    pub fn finish(self, start: &str) -> String {
        format!("start: {start}\n{}{COMMON}", self.text)
    }

    fn symbol(&mut self, prefix: &'static str, attribute: &str, body: String) -> String {
        let key = (prefix, body);
        if let Some(name) = self.names.get(&key) {
            return name.clone();
        }
        self.count += 1;
        let name = format!("{prefix}{}", self.count);
        self.define(&format!("{name}{attribute}"), &key.1);
        self.names.insert(key, name.clone());
        name
    }
}

/// A string literal.
pub fn quote(text: &str) -> String {
    Value::from(text).to_string().replace('\x7f', "\\u007f")
}

/// A regex literal, in which `\d` and `\w` are ASCII as they are in JSON Schema.
pub fn regex(pattern: &str) -> String {
    format!("/(?:{})/", llguidance::regex_to_lark(pattern, "dw"))
}

/// Any one of these.
pub fn either(alternatives: impl IntoIterator<Item = String>) -> String {
    format!("({})", Vec::from_iter(alternatives).join(" | "))
}

/// A syntax's pattern, with the symbol `word` as its `$name` or `$key`. Its line breaks are
/// optional, since templates of one syntax differ in them.
pub fn pattern(pattern: &str, word: &str) -> String {
    let mut parts = vec![];
    for (index, line) in pattern.split('\n').enumerate() {
        parts.extend((index > 0).then(|| "BREAK?".into()));
        let mut pieces = if index > 0 { line.trim_start() } else { line }.split('$');
        parts.extend(pieces.next().map(quote));
        for piece in pieces {
            match piece.strip_prefix("name").or(piece.strip_prefix("key")) {
                Some(rest) => parts.extend([word.into(), quote(rest)]),
                None => parts.extend(["ID".into(), quote(piece.trim_start_matches("id"))]),
            }
        }
    }
    parts.join(" ")
}
