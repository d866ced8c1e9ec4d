//! JSON into templates, and out of them as Python's `json.dumps` writes it.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{State, Value};
use serde_json::Value as Json;

use super::python::{Generator, Result, invalid};
use super::text::{charge_for_writing, python_str};

const MAX_SPACING: usize = 16;

pub fn from_json(json: &Json) -> Value {
    match json {
        Json::Null => ().into(),
        Json::Bool(flag) => (*flag).into(),
        Json::Number(number) => number.as_i128().map_or(number.as_f64().into(), Value::from),
        Json::String(text) => text.into(),
        Json::Array(items) => items.iter().map(from_json).collect(),
        Json::Object(fields) => {
            Value::from_pairs(fields.iter().map(|(key, value)| (key, from_json(value))))
        }
    }
}

/// The `tojson` filter of transformers.
pub fn to_json(
    state: &State,
    value: &Value,
    ensure_ascii: Option<bool>,
    options: Kwargs,
) -> Result<String> {
    let indent = match options.get::<Option<Value>>("indent")? {
        Some(width) if width.is_number() => {
            Some(" ".repeat(width.as_usize().unwrap_or(0).min(MAX_SPACING + 1)))
        }
        text => text.map(|text| text.to_string()),
    };
    let (comma, colon) = match options.get::<Option<Value>>("separators")? {
        Some(pair) => {
            (pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string())
        }
        None => (if indent.is_some() { "," } else { ", " }.into(), ": ".into()),
    };
    let ascii = ensure_ascii.or(options.get("ensure_ascii")?).unwrap_or(false);
    let sort_keys = options.get::<Option<bool>>("sort_keys")?.unwrap_or(false);
    options.assert_all_used()?;
    if indent.iter().chain([&comma, &colon]).any(|text| text.len() > MAX_SPACING) {
        return Err(invalid(format!("an indent or a separator is over {MAX_SPACING} bytes")));
    }
    charge_for_writing(state, value, 0)?;
    Style { indent, comma, colon, ascii, sort_keys }.dump(value, 0)
}

struct Style {
    indent: Option<String>,
    comma: String,
    colon: String,
    ascii: bool,
    sort_keys: bool,
}

impl Style {
    fn dump(&self, value: &Value, depth: usize) -> Result<String> {
        let inner = |item: &Value| self.dump(item, depth + 1);
        match value.kind() {
            _ if value.downcast_object_ref::<Generator>().is_some() => {
                Err(invalid("the result of `map` has no JSON form until `list` is applied"))
            }
            ValueKind::None => Ok("null".into()),
            ValueKind::Bool => Ok(value.is_true().to_string()),
            ValueKind::Number => {
                Ok(python_str(value).replace("nan", "NaN").replace("inf", "Infinity"))
            }
            ValueKind::String => Ok(self.quote(&value.to_string())),
            ValueKind::Seq | ValueKind::Iterable => {
                let items = value.try_iter()?.map(|item| inner(&item));
                Ok(format!("[{}]", self.join(items.collect::<Result<_>>()?, depth)))
            }
            ValueKind::Map => {
                let mut keys = value.try_iter()?.collect::<Vec<_>>();
                if self.sort_keys {
                    keys.sort();
                }
                let field = |key: &Value| {
                    let name = key.as_str().map_or_else(|| inner(key), |name| Ok(name.into()))?;
                    Ok(self.quote(&name) + &self.colon + &inner(&value.get_item(key)?)?)
                };
                Ok(format!(
                    "{{{}}}",
                    self.join(keys.iter().map(field).collect::<Result<_>>()?, depth)
                ))
            }
            kind => Err(invalid(format!("a value that is {kind} has no JSON form"))),
        }
    }

    fn join(&self, items: Vec<String>, depth: usize) -> String {
        match &self.indent {
            Some(indent) if !items.is_empty() => {
                let [outer, inner] = [depth, depth + 1].map(|n| format!("\n{}", indent.repeat(n)));
                format!("{inner}{}{outer}", items.join(&format!("{}{inner}", self.comma)))
            }
            _ => items.join(&self.comma),
        }
    }

    fn quote(&self, text: &str) -> String {
        let quoted = Json::from(text).to_string();
        if !self.ascii {
            return quoted;
        }
        let escape = |unit: u16| match u8::try_from(unit) {
            Ok(byte @ ..0x7f) => char::from(byte).to_string(),
            _ => format!("\\u{unit:04x}"),
        };
        quoted.encode_utf16().map(escape).collect()
    }
}
