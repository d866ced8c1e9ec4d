//! Terminals for strings that are written without escapes, which llguidance's JSON cannot express.

use serde_json::Value;

use super::rules::{either, quote, regex};

const MAX_SHORT_COUNT: u64 = 100;

const DATE: &str = r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)|\d\d(0[48]|[2468][048]|[13579][26])-02-29|2000-02-29";
const TIME: &str = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)";
const HOST: &str =
    r"[a-zA-Z\d]([a-zA-Z\d-]{0,61}[a-zA-Z\d])?(\.[a-zA-Z\d]([a-zA-Z\d-]{0,61}[a-zA-Z\d])?)*";
const OCTET: &str = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)";

/// The usual forms of each `format` that OpenAI's strict schemas may have.
fn format(name: &str) -> Option<String> {
    let hex = |count: &str| format!("[a-fA-F0-9]{{{count}}}");
    Some(match name {
        "date" => DATE.into(),
        "time" => TIME.into(),
        "date-time" => format!("({DATE})T{TIME}"),
        "duration" => {
            let time = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)";
            format!(r"P(\d+W|{time}|(\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({time})?)")
        }
        "email" => format!(r"[\w%+'-]+(\.[\w%+'-]+)*@{HOST}"),
        "hostname" => HOST.into(),
        "ipv4" => format!(r"{OCTET}(\.{OCTET}){{3}}"),
        "ipv6" => {
            let groups = |most: usize| format!("({0}(:{0}){{0,{most}}})?", hex("1,4"));
            let shortened = (0..6).map(|left| format!("|{}::{}", groups(left), groups(5 - left)));
            format!("{0}(:{0}){{7}}{1}", hex("1,4"), String::from_iter(shortened))
        }
        "uri" => r"[a-zA-Z][a-zA-Z\d+.-]*:([\w.~:/?#@!$&'()*+,;=-]|%[a-fA-F\d]{2})*".into(),
        "uuid" => ["8", "4", "4", "4", "12"].map(hex).join("-"),
        _ => return None,
    })
}

/// The terminals that a string of this schema must all match, each or the reason why it has none.
pub fn conditions(schema: &Value) -> Vec<Result<String, String>> {
    let mut conditions = vec![];
    if let Some(values) = schema["enum"].as_array() {
        conditions.push(Ok(either(values.iter().filter_map(Value::as_str).map(quote))));
    }
    if let Some(pattern) = schema["pattern"].as_str() {
        // A pattern is searched for, so other text may stand on a side where it has no anchor.
        let has = |anchor: char| {
            pattern.match_indices(anchor).any(|(at, _)| !pattern[..at].ends_with(['[', '\\']))
        };
        let [before, after] = ['^', '$'].map(|anchor| if has(anchor) { "" } else { "TEXT" });
        conditions.push(Ok(format!("({before} {} {after})", regex(pattern))));
    }
    if let Some(name) = schema["format"].as_str() {
        conditions.push(
            format(name).map(|it| regex(&it)).ok_or_else(|| format!("Unknown format: {name}")),
        );
    }
    if let [least, most] = ["minLength", "maxLength"].map(|keyword| schema[keyword].as_u64())
        && least.or(most).is_some()
    {
        let most = most.map(|it| it.to_string()).unwrap_or_default();
        conditions.push(Ok(format!("/(?s:.{{{},{most}}})/", least.unwrap_or(0))));
    }
    conditions
}

/// Whether a regex within `terms` has a count such as `{0,2000}`.
pub fn has_long_count(terms: &str) -> bool {
    let braces = terms.match_indices('{').filter(|&(at, _)| !terms[..at].ends_with("\\x"));
    let counts =
        braces.filter_map(|(at, _)| terms[at + 1..].split('}').next()).flat_map(|it| it.split(','));
    counts.filter_map(|count| count.parse::<u64>().ok()).any(|count| count > MAX_SHORT_COUNT)
}
