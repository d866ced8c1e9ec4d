//! Turns a grammar without recursion into one regex, which llguidance matches far faster.

use regex_syntax::hir::ClassUnicode;

use super::bnf::{Dialect, Expression, Grammar};

/// How deep expressions may nest, through the rules that they name too.
const MAX_DEPTH: usize = 200;

const MAX_REGEX_BYTES: usize = 256 << 10;

/// The terminals of Lark's `common` module that grammars import most.
const COMMON: &str = r#"
DIGIT: /[0-9]/
HEXDIGIT: /[0-9a-fA-F]/
INT: /[0-9]+/
SIGNED_INT: /[+-]?[0-9]+/
NUMBER: /([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?/
SIGNED_NUMBER: /[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?/
ESCAPED_STRING: /"([^"\\\n]|\\.)*"/
LETTER: /[a-zA-Z]/
WORD: /[a-zA-Z]+/
CNAME: /[a-zA-Z_][a-zA-Z0-9_]*/
WS_INLINE: /[ \t]+/
WS: /[ \t\f\r\n]+/
CR: /\r/
LF: /\n/
NEWLINE: /(\r?\n)+/
"#;

/// A regex for a Lark grammar, unless that is recursive, ignores white space or is not valid.
pub fn lark_as_regex(source: &str) -> Option<String> {
    let mut grammar = Grammar::parse(COMMON, Dialect::Lark).ok()?;
    grammar.rules.extend(Grammar::parse(source, Dialect::Lark).ok()?.rules);
    grammar.regex(&Expression::Rule("start".into()))
}

impl Grammar {
    /// The regex for an expression, unless it reaches a recursive rule or would be too long.
    pub fn regex(&self, expression: &Expression) -> Option<String> {
        let mut regex = String::new();
        self.write_regex(expression, &mut regex, 0).map(|()| regex)
    }

    fn write_regex(&self, expression: &Expression, regex: &mut String, depth: usize) -> Option<()> {
        (depth < MAX_DEPTH && regex.len() < MAX_REGEX_BYTES).then_some(())?;
        match expression {
            Expression::Class(class) => *regex += &class_regex(class),
            Expression::Regex(inner) => *regex += inner,
            Expression::Rule(name) => self.write_regex(self.rules.get(name)?, regex, depth + 1)?,
            // The regex's length bounds the work, so even an empty sequence must add to it.
            Expression::Sequence(items) if items.is_empty() => *regex += "(?:)",
            Expression::Sequence(items) => {
                items.iter().try_for_each(|it| self.write_regex(it, regex, depth + 1))?
            }
            Expression::Choice(alternatives) => {
                for (index, alternative) in alternatives.iter().enumerate() {
                    *regex += if index == 0 { "(?:" } else { "|" };
                    self.write_regex(alternative, regex, depth + 1)?;
                }
                *regex += ")";
            }
            Expression::Repeat(item, least, most) => {
                *regex += "(?:";
                self.write_regex(item, regex, depth + 1)?;
                *regex += &format!("){}", times(*least, *most));
            }
        }
        Some(())
    }
}

pub fn class_regex(class: &ClassUnicode) -> String {
    let escaped = |char: char| {
        if char.is_ascii_alphanumeric() {
            char.into()
        } else {
            format!("\\x{{{:x}}}", u32::from(char))
        }
    };
    match class.ranges() {
        [] => "[^\\s\\S]".into(),
        [one] if one.start() == one.end() => escaped(one.start()),
        ranges => {
            let ranges =
                ranges.iter().map(|it| format!("{}-{}", escaped(it.start()), escaped(it.end())));
            format!("[{}]", String::from_iter(ranges))
        }
    }
}

/// A count of repetitions, as regexes and Lark both write it.
pub fn times(least: u32, most: Option<u32>) -> String {
    format!("{{{least},{}}}", most.map(|most| most.to_string()).unwrap_or_default())
}
