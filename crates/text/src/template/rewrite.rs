//! Changes to a template's source, for what filters and tests cannot reach.

/// The source that makes minijinja do what Python's Jinja does with `source`.
pub fn rewrite(source: &str) -> String {
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    within(&within(&source, "{%", "%}", statement), "{{", "}}", expression)
}

/// Offers `change` the inside of each tag, without its whitespace control.
fn within(source: &str, open: &str, close: &str, change: fn(&str) -> Option<String>) -> String {
    let changed = |rest: &str| {
        let inside = rest.split_once(close)?.0.trim_matches(['-', '+']).trim();
        Some(rest.replacen(inside, &change(inside)?, 1))
    };
    let parts = source.split(open).map(|rest| changed(rest).unwrap_or_else(|| rest.into()));
    parts.collect::<Vec<_>>().join(open)
}

fn statement(tag: &str) -> Option<String> {
    let is_name =
        |name: &str| name.chars().all(|char| char.is_alphanumeric() || "_.".contains(char));
    match tag.split_whitespace().collect::<Vec<_>>()[..] {
        // These only mark text for training, so they become a block that does nothing.
        ["generation"] => Some("with".into()),
        ["endgeneration"] => Some("endwith".into()),
        // Python refuses to loop over `None`.
        ["for", _, "in", name] if is_name(name) => Some(format!("{tag}|looped")),
        _ => None,
    }
}

/// In Python, adding text to `safe` text escapes it for HTML.
fn expression(tag: &str) -> Option<String> {
    let (mut quote, mut escaped, mut depth) = (None, false, 0);
    let is_outer_plus = |char| {
        match (quote, char) {
            _ if std::mem::take(&mut escaped) => {}
            (Some(_), '\\') => escaped = true,
            (Some(open), _) => quote = quote.filter(|_| char != open),
            (None, '"' | '\'') => quote = Some(char),
            (None, '(' | '[' | '{') => depth += 1,
            (None, ')' | ']' | '}') => depth -= 1,
            (None, _) => return char == '+' && depth == 0,
        }
        false
    };
    let terms = tag.split(is_outer_plus).collect::<Vec<_>>();
    let is_safe =
        |term: &&str| term.rsplit_once('|').is_some_and(|(_, name)| name.trim() == "safe");
    let escaped = terms.iter().map(|term| format!("{term}|escape"));
    terms.iter().any(is_safe).then(|| escaped.collect::<Vec<_>>().join("+"))
}
