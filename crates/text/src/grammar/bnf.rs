//! Reads grammars in GBNF and in Lark.

use std::collections::HashMap;

use regex_syntax::hir::{ClassUnicode, ClassUnicodeRange};

/// How deep brackets may nest.
const MAX_NESTING: usize = 64;

#[derive(Clone, Debug)]
pub enum Expression {
    /// One character of a set.
    Class(ClassUnicode),
    Regex(String),
    Rule(String),
    Sequence(Vec<Expression>),
    Choice(Vec<Expression>),
    /// With the least and the most times.
    Repeat(Box<Expression>, u32, Option<u32>),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Dialect {
    Gbnf,
    Lark,
}

pub struct Grammar {
    pub rules: HashMap<String, Expression>,
}

type Parsed<T> = Result<T, String>;

impl Grammar {
    pub fn parse(source: &str, dialect: Dialect) -> Parsed<Self> {
        let mut parser = Parser { rest: source, dialect };
        parser.rules().map(|rules| Self { rules }).map_err(|problem| {
            let line = 1 + source[..source.len() - parser.rest.len()].matches('\n').count();
            format!("line {line}: {problem}")
        })
    }
}

fn range(first: char, last: char) -> ClassUnicode {
    ClassUnicode::new([ClassUnicodeRange::new(first, last)])
}

#[derive(Clone, Copy)]
pub struct Parser<'a> {
    pub rest: &'a str,
    pub dialect: Dialect,
}

impl<'a> Parser<'a> {
    fn rules(&mut self) -> Parsed<HashMap<String, Expression>> {
        let mut rules = HashMap::new();
        while !self.skip_space().is_empty() {
            if self.dialect == Dialect::Lark && self.eat("%import") {
                self.take_while(|char| char != '\n');
            } else {
                let name = self.rule_head().ok_or("expected the start of a rule")?;
                rules.insert(name.into(), self.choice(0)?);
            }
        }
        Ok(rules)
    }

    /// Reads a rule's name and the sign after it.
    pub fn rule_head(&mut self) -> Option<&'a str> {
        let mut ahead = *self;
        ahead.skip_space();
        let is_lark = self.dialect == Dialect::Lark;
        // These marks and a priority only shape Lark's parse tree.
        ahead.take_while(|char| is_lark && "?!".contains(char));
        let name = ahead.name();
        ahead.take_while(|char| is_lark && (char == '.' || char.is_ascii_digit()));
        ahead.skip_space();
        (!name.is_empty() && ahead.eat(if is_lark { ":" } else { "::=" }))
            .then(|| *self = ahead)?;
        Some(name)
    }

    fn choice(&mut self, nesting: usize) -> Parsed<Expression> {
        if nesting > MAX_NESTING {
            return Err(format!("brackets are nested more than {MAX_NESTING} deep"));
        }
        let mut alternatives = vec![self.sequence(nesting)?];
        while self.eat("|") {
            alternatives.push(self.sequence(nesting)?);
        }
        Ok(if alternatives.len() == 1 {
            alternatives.remove(0)
        } else {
            Expression::Choice(alternatives)
        })
    }

    fn sequence(&mut self, nesting: usize) -> Parsed<Expression> {
        let mut items = vec![];
        while !self.skip_space().is_empty() && !self.is_at_end_of_sequence() {
            if self.dialect == Dialect::Lark && self.eat("->") {
                self.skip_space();
                self.name();
                continue;
            }
            let mut item = self.atom(nesting)?;
            for _ in 0..MAX_NESTING {
                let Some((least, most)) = self.repetition()? else { break };
                item = Expression::Repeat(item.into(), least, most);
            }
            match item {
                Expression::Sequence(inner) => items.extend(inner),
                item => items.push(item),
            }
        }
        Ok(Expression::Sequence(items))
    }

    /// A sequence ends at another alternative, a closing bracket, a directive or the next rule.
    fn is_at_end_of_sequence(mut self) -> bool {
        self.rest.starts_with(['|', ')', ']', '%']) || self.rule_head().is_some()
    }

    fn atom(&mut self, nesting: usize) -> Parsed<Expression> {
        let name = self.name();
        if !name.is_empty() {
            return Ok(Expression::Rule(name.into()));
        }
        let group = |parser: &mut Self, closer: &str| {
            let inner = parser.choice(nesting + 1)?;
            parser.eat(closer).then_some(inner).ok_or_else(|| format!("expected `{closer}`"))
        };
        match (self.char()?, self.dialect) {
            ('(', _) => group(self, ")"),
            ('"', _) => self.string(),
            ('[', Dialect::Lark) => Ok(Expression::Repeat(group(self, "]")?.into(), 0, Some(1))),
            ('/', Dialect::Lark) => self.regex(),
            ('[', Dialect::Gbnf) => self.class(),
            ('.', Dialect::Gbnf) => Ok(Expression::Class(range('\0', char::MAX))),
            ('<' | '!', Dialect::Gbnf) => {
                Err("rules for tokens are not supported; spell their text in quotes".into())
            }
            (other, _) => Err(format!("unexpected {other:?}")),
        }
    }

    fn repetition(&mut self) -> Parsed<Option<(u32, Option<u32>)>> {
        self.take_while(|char| char == ' ' || char == '\t');
        let sign = self.rest.chars().next().filter(|&char| "*+?{~".contains(char));
        let (between, closer) = match sign.map(|_| self.char()).transpose()? {
            None => return Ok(None),
            Some('*') => return Ok(Some((0, None))),
            Some('+') => return Ok(Some((1, None))),
            Some('?') => return Ok(Some((0, Some(1)))),
            Some('{') => (",", "}"),
            Some(_) => ("..", ""),
        };
        let least = self.number();
        let most = if self.eat(between) { self.number() } else { least };
        match least.or(most.and(Some(0))) {
            Some(least) if most.is_none_or(|most| most >= least) && self.eat(closer) => {
                Ok(Some((least, most)))
            }
            _ => Err("a count of repetitions is not valid".into()),
        }
    }

    /// After the opening quote.
    fn string(&mut self) -> Parsed<Expression> {
        let mut text = String::new();
        while !self.eat("\"") {
            text.push(self.escaped_char()?);
        }
        if self.dialect == Dialect::Lark && self.eat("i") {
            return Ok(Expression::Regex(format!("(?i:{})", regex_syntax::escape(&text))));
        }
        if let Some(first) =
            text.chars().next().filter(|_| self.dialect == Dialect::Lark && self.eat("..\""))
        {
            let last = self.escaped_char()?;
            return self
                .eat("\"")
                .then(|| Expression::Class(range(first, last)))
                .ok_or("a range is not valid".into());
        }
        Ok(Expression::Sequence(
            text.chars().map(|char| Expression::Class(range(char, char))).collect(),
        ))
    }

    /// After the opening bracket.
    fn class(&mut self) -> Parsed<Expression> {
        let (is_negated, mut ranges) = (self.eat("^"), vec![]);
        while !self.eat("]") {
            let first = self.escaped_char()?;
            let last = if !self.rest.starts_with("-]") && self.eat("-") {
                self.escaped_char()?
            } else {
                first
            };
            ranges.push(ClassUnicodeRange::new(first, last));
        }
        let mut class = ClassUnicode::new(ranges);
        if is_negated {
            class.negate();
        }
        Ok(Expression::Class(class))
    }

    /// After the opening slash.
    fn regex(&mut self) -> Parsed<Expression> {
        let mut regex = String::new();
        while !self.eat("/") {
            regex.extend(self.eat("\\").then_some('\\'));
            regex.push(self.char()?);
        }
        Ok(Expression::Regex(format!(
            "(?{}:{regex})",
            self.take_while(|char| "imsux".contains(char))
        )))
    }

    fn escaped_char(&mut self) -> Parsed<char> {
        if !self.eat("\\") {
            return self.char();
        }
        let digits = match self.char()? {
            'n' => return Ok('\n'),
            'r' => return Ok('\r'),
            't' => return Ok('\t'),
            'x' => 2,
            'u' => 4,
            'U' => 8,
            char if char.is_ascii_punctuation() => return Ok(char),
            char => return Err(format!("unknown escape \\{char}")),
        };
        let code = self.rest.get(..digits).and_then(|code| u32::from_str_radix(code, 16).ok());
        let char = code.and_then(char::from_u32).ok_or("an escape is no character")?;
        self.rest = &self.rest[digits..];
        Ok(char)
    }

    fn name(&mut self) -> &'a str {
        let has_dashes = self.dialect == Dialect::Gbnf;
        self.take_while(|char| {
            char.is_ascii_alphanumeric() || char == '_' || has_dashes && char == '-'
        })
    }

    fn number(&mut self) -> Option<u32> {
        self.take_while(|char| char == ' ');
        let number = self.take_while(|char| char.is_ascii_digit()).parse().ok();
        self.take_while(|char| char == ' ');
        number
    }

    /// Skips white space and comments, and returns the rest.
    fn skip_space(&mut self) -> &'a str {
        loop {
            self.take_while(|char| char.is_whitespace() || char == '\u{feff}');
            if !(self.eat("#") || self.dialect == Dialect::Lark && self.eat("//")) {
                return self.rest;
            }
            self.take_while(|char| char != '\n' && char != '\r');
        }
    }

    fn char(&mut self) -> Parsed<char> {
        let char = self.rest.chars().next().ok_or("it ends too early")?;
        self.rest = &self.rest[char.len_utf8()..];
        Ok(char)
    }

    fn eat(&mut self, text: &str) -> bool {
        self.rest.strip_prefix(text).map(|rest| self.rest = rest).is_some()
    }

    fn take_while(&mut self, belongs: impl Fn(char) -> bool) -> &'a str {
        let (taken, rest) =
            self.rest.split_at(self.rest.find(|char| !belongs(char)).unwrap_or(self.rest.len()));
        self.rest = rest;
        taken
    }
}
