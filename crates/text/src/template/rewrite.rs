//! Rewrites a template's source where custom filters and tests cannot make minijinja follow Python,
//! and adds the checks that the sandbox needs.

use super::sandbox::Nesting;
use crate::{Error, Result};

/// The most lexical tokens in one tag. The compiler recurses along a chain of operators.
const MAX_TAG_TOKENS: usize = 1000;

/// The most `elif` branches in one template. The compiler recurses along these too.
const MAX_ELIFS: usize = 256;

/// Words that end an operand of `~`, which binds tighter than all of them.
const KEYWORDS: &[&str] = &["and", "or", "not", "in", "if", "else", "recursive"];

/// The source that makes minijinja do what Python's Jinja does with `source`, and how deep it
/// can nest values.
pub fn rewrite(source: &str) -> Result<(String, Nesting)> {
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    if source.matches("elif").count() > MAX_ELIFS {
        return Err(Error::Template(format!("it has over {MAX_ELIFS} `elif` branches")));
    }
    let (mut done, mut rest, mut raw) = (String::new(), source.as_str(), false);
    let mut nesting = Nesting::default();
    while let Some(start) = rest.find('{') {
        let (text, tag) = rest.split_at(start);
        done += text;
        let length = match tag.get(..2) {
            Some("{%") if raw && tag[2..].trim_start_matches(is_padding).starts_with("endraw") => {
                raw = false;
                2
            }
            Some("{#") if !raw => tag.find("#}").unwrap_or(tag.len()),
            Some(opening @ ("{%" | "{{")) if !raw => {
                let is_statement = opening == "{%";
                let (before, inside) = inside(tag, if is_statement { "%}" } else { "}}" });
                if tokens(inside).count() > MAX_TAG_TOKENS {
                    let limit = format!("a tag has over {MAX_TAG_TOKENS} words and signs");
                    return Err(Error::Template(limit));
                }
                raw = is_statement && inside == "raw";
                measure(inside, is_statement, &mut nesting);
                done += before;
                done += &if is_statement { statement(inside) } else { expression(inside) };
                rest = &tag[before.len() + inside.len()..];
                continue;
            }
            _ => 1,
        };
        done += &tag[..length];
        rest = &tag[length..];
    }
    Ok((done + rest, nesting))
}

/// Adds a tag to `nesting`. Each bracket or filter may wrap a value in one more level.
fn measure(code: &str, is_statement: bool, nesting: &mut Nesting) {
    let levels = tokens(code).filter(|token| "([{|".contains(token.text)).count();
    match tokens(code).next().map(|keyword| keyword.text) {
        Some("set" | "with" | "for" | "macro" | "call") if is_statement => {
            nesting.bound += 1 + levels
        }
        _ => nesting.passed = nesting.passed.max(levels),
    }
    nesting.has_recursive_loop |= tokens(code).any(|token| token.text == "recursive");
}

fn is_padding(char: char) -> bool {
    char.is_whitespace() || char == '-' || char == '+'
}

/// Splits a tag into its opening, with any whitespace control, and its code.
fn inside<'a>(tag: &'a str, closing: &str) -> (&'a str, &'a str) {
    let code = tag[2..].strip_prefix(['-', '+']).unwrap_or(&tag[2..]).trim_start();
    let mut outer = tokens(code).filter(|token| token.depth == 0);
    let end = outer.find(|token| code[token.start..].starts_with(closing));
    let end = end.map_or(code.len(), |token| token.start);
    (&tag[..tag.len() - code.len()], code[..end].trim_end_matches(is_padding))
}

#[derive(Clone, Copy)]
struct Token<'a> {
    text: &'a str,
    start: usize,
    /// The brackets that are open before it.
    depth: usize,
}

/// Lexes code into strings, words, numbers and single punctuation characters.
fn tokens(code: &str) -> impl Iterator<Item = Token<'_>> {
    let (mut end, mut depth) = (0, 0_usize);
    std::iter::from_fn(move || {
        let rest = code[end..].trim_start();
        let (first, start) = (rest.chars().next()?, code.len() - rest.len());
        let (mut previous, mut escaped, mut closed) = (first, false, false);
        let goes_on = |&char: &char| match first {
            '"' | '\'' => {
                let open = !closed;
                (closed, escaped) = (char == first && !escaped, char == '\\' && !escaped);
                open
            }
            '0'..='9' => {
                let after_exponent = matches!(std::mem::replace(&mut previous, char), 'e' | 'E');
                is_word(char) || after_exponent && matches!(char, '-' | '+')
            }
            _ => is_word(first) && is_word(char),
        };
        let more: usize = rest.chars().skip(1).take_while(goes_on).map(char::len_utf8).sum();
        end = start + first.len_utf8() + more;
        let token = Token { text: &code[start..end], start, depth };
        match first {
            '(' | '[' | '{' => depth += 1,
            ')' | ']' | '}' => depth = depth.saturating_sub(1),
            _ => {}
        }
        Some(token)
    })
}

fn is_word(char: char) -> bool {
    char.is_alphanumeric() || char == '_'
}

/// Only loops and macros can run for long, so each turn of one checks the time.
fn statement(code: &str) -> String {
    match tokens(code).next().map(|keyword| keyword.text) {
        Some("for" | "macro") => pythonic_statement(code) + " %}{% if check_time() %}{% endif",
        _ => pythonic_statement(code),
    }
}

fn pythonic_statement(code: &str) -> String {
    let is_name = |name: &str| name.chars().all(|char| is_word(char) || char == '.');
    match code.split_whitespace().collect::<Vec<_>>()[..] {
        // These only mark text for training, so they become a block that does nothing.
        ["generation"] => "with".into(),
        ["endgeneration"] => "endwith".into(),
        // Python refuses to loop over `None`.
        ["for", _, "in", name] if is_name(name) => format!("{code}|looped"),
        _ => {
            let (keyword, rest) = code.split_at(code.find(|char| !is_word(char)).unwrap_or(0));
            let rest = concatenations(rest);
            match rest.split_once('=').filter(|_| keyword == "set") {
                // What goes into a namespace passes a filter, so that its depth can be bounded.
                Some((target, value)) if target.contains('.') && !target.contains('|') => {
                    format!("set{target}= ({value})|stored")
                }
                _ => keyword.to_owned() + &rest,
            }
        }
    }
}

/// In Python, adding text to `safe` text escapes it for HTML.
fn expression(code: &str) -> String {
    let code = concatenations(code);
    let pluses = tokens(&code).filter(|token| token.depth == 0 && token.text == "+");
    let (mut terms, mut start) = (vec![], 0);
    for end in pluses.map(|plus| plus.start).chain([code.len()]) {
        terms.push(&code[start..end]);
        start = end + 1;
    }
    let is_safe =
        |term: &&str| term.rsplit_once('|').is_some_and(|(_, name)| name.trim() == "safe");
    if !terms.iter().any(is_safe) {
        return code;
    }
    terms.iter().map(|term| format!("{term}|escape")).collect::<Vec<_>>().join("+")
}

/// Passes each operand of `~` through `string`, which writes values as Python does.
fn concatenations(code: &str) -> String {
    // For each open bracket, where the present operand starts, and whether a `~` is before it.
    let mut operands = vec![(0, false)];
    let (mut insertions, mut previous, mut after_value) = (vec![], "", false);
    let end = Token { text: ",", start: code.len(), depth: 0 };
    for Token { text, start, .. } in tokens(code).chain([end]) {
        let is_keyword = KEYWORDS.contains(&text) && !matches!(previous, "." | "|" | "is");
        let ends_operand = match text {
            "+" | "-" => after_value,
            _ => is_keyword || "~,:=<>!)]}".contains(text),
        };
        if ends_operand && let Some((from, after_tilde)) = operands.last_mut() {
            if *after_tilde || text == "~" {
                insertions.extend([(*from, " ("), (start, ")|string ")]);
            }
            (*from, *after_tilde) = (start + text.len(), text == "~");
        }
        match text {
            "(" | "[" | "{" => operands.push((start + 1, false)),
            ")" | "]" | "}" => drop(operands.pop()),
            _ => {}
        }
        after_value =
            !is_keyword && text.ends_with(|char| is_word(char) || "\"')]}".contains(char));
        previous = text;
    }
    insertions.sort_by_key(|&(at, _)| at);
    let (mut changed, mut copied) = (String::new(), 0);
    for (at, insertion) in insertions {
        changed.extend([&code[copied..at], insertion]);
        copied = at;
    }
    changed + &code[copied..]
}
