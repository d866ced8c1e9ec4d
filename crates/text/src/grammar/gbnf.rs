//! Translates GBNF, llama.cpp's grammars, into Lark.
//!
//! GBNF has no lexer, while llguidance's takes the longest match. A translation with a lexeme for
//! each rule would therefore change the language: `[a-z]+ "s"` could never end. So a grammar
//! without recursion becomes one regex, and any other has a lexeme for each character. That is slow
//! where almost any character may come, so quoted strings stay one lexeme where it provably changes
//! nothing.

use std::collections::HashMap;

use regex_syntax::hir::ClassUnicode;

use super::bnf::{Dialect, Expression, Grammar, Parser};
use super::regex::{class_regex, times};
use super::rules::either;

const ROOT: &str = "root";

/// llguidance's compiler recurses along the rules that name each other.
const MAX_RULES: usize = 500;

pub fn is_gbnf(source: &str) -> bool {
    Parser { rest: source, dialect: Dialect::Gbnf }.rule_head().is_some()
}

pub fn to_lark(source: &str) -> Result<String, String> {
    let grammar = Grammar::parse(source, Dialect::Gbnf)?;
    if let Some(regex) = grammar.regex(&Expression::Rule(ROOT.into())) {
        return Ok(format!("start: /{regex}/"));
    }
    let (lark, is_exact) = Translator::new(&grammar, true).run()?;
    if is_exact { Ok(lark) } else { Ok(Translator::new(&grammar, false).run()?.0) }
}

struct Translator<'a> {
    grammar: &'a Grammar,
    joins_strings: bool,
    /// The rules that the root leads to, by their numbers in Lark.
    names: Vec<&'a str>,
    /// The characters that are lexemes of their own.
    single: ClassUnicode,
    /// The regex of each string that is one lexeme, and the characters with which it starts.
    strings: HashMap<String, ClassUnicode>,
}

impl<'a> Translator<'a> {
    fn new(grammar: &'a Grammar, joins_strings: bool) -> Self {
        Self {
            grammar,
            joins_strings,
            names: vec![ROOT],
            single: ClassUnicode::empty(),
            strings: HashMap::new(),
        }
    }

    /// The grammar in Lark, and whether no other lexeme starts as one of the strings does.
    fn run(mut self) -> Result<(String, bool), String> {
        let (mut lark, mut number) = (String::from("start: r0\n"), 0);
        while let Some(&name) = self.names.get(number) {
            if number == MAX_RULES {
                return Err(format!("it is recursive, and has over {MAX_RULES} rules"));
            }
            let rule =
                self.grammar.rules.get(name).ok_or_else(|| format!("it has no rule `{name}`"))?;
            lark += &format!("r{number}: {}\n", self.expression(rule));
            number += 1;
        }
        let is_exact = self.strings.values().all(|first| add_disjoint(&mut self.single, first));
        Ok((lark, is_exact))
    }

    fn expression(&mut self, expression: &'a Expression) -> String {
        match expression {
            Expression::Class(class) => {
                self.single.union(class);
                format!("/{}/", class_regex(class))
            }
            Expression::Regex(regex) => format!("/{regex}/"),
            Expression::Rule(name) => {
                let number =
                    self.names.iter().position(|known| known == name).unwrap_or_else(|| {
                        self.names.push(name);
                        self.names.len() - 1
                    });
                format!("r{number}")
            }
            Expression::Sequence(items) => {
                let (mut parts, mut rest) = (vec![String::from(r#""""#)], &items[..]);
                while let [item, later @ ..] = rest {
                    let string = rest.first_chunk().and_then(|three| self.string(three));
                    rest = if string.is_some() { &rest[3..] } else { later };
                    parts.push(string.unwrap_or_else(|| self.expression(item)));
                }
                parts.join(" ")
            }
            Expression::Choice(alternatives) => {
                either(alternatives.iter().map(|it| self.expression(it)))
            }
            Expression::Repeat(item, least, most) => {
                format!("({}){}", self.expression(item), times(*least, *most))
            }
        }
    }

    /// One lexeme for an opening quote, a repetition and a closing quote, if no match of them is
    /// the start of another.
    fn string(&mut self, items: &[Expression; 3]) -> Option<String> {
        let [Expression::Class(opening), Expression::Repeat(body, ..), Expression::Class(closing)] =
            items
        else {
            return None;
        };
        let regex = self
            .joins_strings
            .then(|| self.grammar.regex(&Expression::Sequence(items.into())))??;
        add_disjoint(&mut self.first_of_prefix_code(body)?, closing).then_some(())?;
        self.strings.insert(regex.clone(), opening.clone());
        Some(format!("/{regex}/"))
    }

    /// The first characters of an expression without recursion, if no match of it is empty or the
    /// start of another.
    fn first_of_prefix_code(&self, expression: &Expression) -> Option<ClassUnicode> {
        let of_each = |items: &[Expression]| {
            items.iter().map(|it| self.first_of_prefix_code(it)).collect::<Option<Vec<_>>>()
        };
        match expression {
            Expression::Class(class) => Some(class.clone()),
            Expression::Rule(name) => self.first_of_prefix_code(self.grammar.rules.get(name)?),
            Expression::Sequence(items) => of_each(items)?.into_iter().next(),
            Expression::Choice(alternatives) => {
                let mut all = ClassUnicode::empty();
                of_each(alternatives)?
                    .iter()
                    .all(|first| add_disjoint(&mut all, first))
                    .then_some(all)
            }
            Expression::Repeat(item, least @ 1.., most) if *most == Some(*least) => {
                self.first_of_prefix_code(item)
            }
            Expression::Repeat(..) | Expression::Regex(_) => None,
        }
    }
}

/// Adds `more` to `all`, and returns whether they had no character in common.
fn add_disjoint(all: &mut ClassUnicode, more: &ClassUnicode) -> bool {
    let mut common = all.clone();
    common.intersect(more);
    all.union(more);
    common.ranges().is_empty()
}
