//! Checks a part of a grammar alone, so that an error can name the part that is at fault.

use std::collections::HashSet;

use llguidance::api::{GrammarInit, ParserLimits, TopLevelGrammar};
use llguidance::panic_utils::catch_unwind;
use serde_json::{Value, json};

use super::rules::Rules;
use crate::schema::resolve;
use crate::{Error, Result};

/// How far the search for a faulty property goes down.
const MAX_DEPTH: usize = 64;

/// Keeps the first line of an llguidance error. The rest is a dump of the grammar and the parser.
pub fn refused(what: impl ToString, problem: impl ToString) -> Error {
    let problem = problem.to_string();
    // A regex's error ends with its cause.
    let cause = problem.lines().find_map(|line| line.strip_prefix("error: "));
    let line = cause.or(problem.lines().next()).unwrap_or("");
    // The place is one in our own grammar, which the user does not see.
    let line = line.split_once("failed to compile JSON schema: ").map_or(line, |(_, cause)| cause);
    Error::Grammar { what: what.to_string(), problem: line.into() }
}

/// What is wrong with a whole grammar in Lark.
pub fn problem_of_lark(lark: String) -> Option<String> {
    let compile = || {
        GrammarInit::Serialized(TopLevelGrammar::from_lark(lark))
            .to_internal(None, ParserLimits::default())
    };
    catch_unwind(std::panic::AssertUnwindSafe(compile)).err().map(|error| error.to_string())
}

/// What is wrong with the body of a rule.
pub fn problem_of(body: &str) -> Option<String> {
    problem_of_lark(Rules::default().finish(body))
}

/// The body of a rule for JSON on one line. If white space were unconstrained, a weak model could
/// write it forever. `space` is a regex for what follows a comma or a colon.
pub fn json_rule(schema: &Value, strict: bool, space: &str) -> String {
    let mut schema = match schema {
        Value::Object(_) => schema.clone(),
        _ => json!({ "allOf": [schema] }),
    };
    schema["x-guidance"] = json!({
        "whitespace_flexible": false,
        "item_separator": format!(",{space}"),
        "key_separator": format!(":{space}"),
        "json_allow_general_unicode_escapes": true,
        "lenient": !strict,
    });
    format!("%json {schema}")
}

/// Refuses a strict schema that cannot be enforced in full. `what` is whose it is.
pub fn check_strict(schema: &Value, what: &str) -> Result<()> {
    let Some(problem) = problem_of(&json_rule(schema, true, "")) else { return Ok(()) };
    let mut path = vec![];
    let local = culprit(schema, schema, &mut path, &mut HashSet::new(), 0);
    Err(refused(place(what, &path), local.unwrap_or(problem)))
}

/// Names a property in an error.
pub fn place(what: &str, path: &[String]) -> String {
    match path {
        [] => what.into(),
        _ => format!("the property `{}` in {what}", path.join(".")),
    }
}

/// The problem of the first subschema that fails by its own keywords. `path` then leads to it.
fn culprit<'a>(
    schema: &'a Value,
    root: &'a Value,
    path: &mut Vec<String>,
    seen: &mut HashSet<&'a Value>,
    depth: usize,
) -> Option<String> {
    let mut own = schema.as_object().filter(|_| depth < MAX_DEPTH && seen.insert(schema))?.clone();
    for (name, property) in schema["properties"].as_object().into_iter().flatten() {
        path.push(name.clone());
        if let Some(problem) = culprit(property, root, path, seen, depth + 1) {
            return Some(problem);
        }
        path.pop();
        own["properties"][name] = true.into();
    }
    let mut inner = vec![];
    for keyword in ["$ref", "items", "additionalProperties", "prefixItems", "anyOf", "allOf"] {
        match &schema[keyword] {
            Value::Array(members) => inner.extend(members),
            member @ Value::Object(_) => inner.push(member),
            reference => match resolve(reference, root) {
                Some(target) => inner.push(target),
                None => continue,
            },
        }
        own.remove(keyword);
    }
    let within = inner.into_iter().find_map(|it| culprit(it, root, path, seen, depth + 1));
    within.or_else(|| {
        own.extend(
            ["$defs", "definitions"]
                .into_iter()
                .filter_map(|key| Some((key.into(), root.get(key)?.clone()))),
        );
        problem_of(&json_rule(&own.into(), true, ""))
    })
}
