//! The fields that give a reply a structure: `tools`, `tool_choice` and `response_format`.

use quantmill_text::reply::{Form, Tool};
use serde::Deserialize;
use serde_json::{Value, json};

use super::fields::Fields;
use crate::error::{Error, Result};

/// Of `response_format`, and of all `tools` together, as compact JSON.
const MAX_SCHEMA_BYTES: usize = 256 << 10;

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Format {
    Text,
    JsonObject,
    JsonSchema { json_schema: NamedSchema },
}

#[derive(Deserialize)]
struct NamedSchema {
    schema: Value,
}

#[derive(Deserialize)]
#[serde(tag = "type", content = "function", rename_all = "snake_case")]
enum Declared {
    Function { name: String, parameters: Option<Value>, strict: Option<bool> },
}

pub fn response_schema(fields: &mut Fields) -> Result<Option<Value>> {
    let schema = match fields.take("response_format")? {
        None | Some(Format::Text) => return Ok(None),
        Some(Format::JsonObject) => json!({ "type": "object" }),
        Some(Format::JsonSchema { json_schema }) => json_schema.schema,
    };
    within_limit("response_format", std::slice::from_ref(&schema))?;
    Ok(Some(schema))
}

/// Puts in `form` what may be called, and returns the tools that the model is shown.
pub fn read(fields: &mut Fields, form: &mut Form) -> Result<Vec<Value>> {
    let mut shown: Vec<Value> = fields.take("tools")?.unwrap_or_default();
    within_limit("tools", &shown)?;
    form.tools = shown.iter().map(tool).collect::<Result<_>>()?;
    form.many_calls = fields.take("parallel_tool_calls")?.unwrap_or(true);
    let choice: Value = fields.take("tool_choice")?.unwrap_or("auto".into());
    match (choice.as_str(), choice["function"]["name"].as_str()) {
        (Some("auto"), _) => {}
        (Some("none"), _) => (shown, form.tools) = (vec![], vec![]),
        (Some("required"), _) => form.must_call = true,
        (_, Some(name)) => {
            form.tools.retain(|tool| tool.name == name);
            (form.must_call, form.many_calls) = (true, false);
        }
        _ => {
            return Err(Error::in_field("tool_choice", "it is none, auto, required or a function"));
        }
    }
    if form.must_call && form.tools.is_empty() {
        return Err(Error::in_field(
            "tool_choice",
            "it asks for a function that is not in `tools`",
        ));
    }
    Ok(shown)
}

fn tool(declared: &Value) -> Result<Tool> {
    let Declared::Function { name, parameters, strict } =
        Declared::deserialize(declared).map_err(|error| Error::in_field("tools", error))?;
    let plain = |char: char| char.is_ascii_alphanumeric() || "_-.".contains(char);
    if name.is_empty() || !name.chars().all(plain) {
        let problem = format!("the name {name:?} must be of ASCII letters, digits, _, - and .");
        return Err(Error::in_field("tools", problem));
    }
    Ok(Tool { name, parameters: parameters.unwrap_or_default(), strict: strict.unwrap_or(false) })
}

fn within_limit(field: &str, schemas: &[Value]) -> Result<()> {
    match schemas.iter().map(|schema| schema.to_string().len()).sum() {
        ..=MAX_SCHEMA_BYTES => Ok(()),
        bytes => Err(Error::in_field(
            field,
            format!("it has {bytes} bytes, above the limit of {MAX_SCHEMA_BYTES}"),
        )),
    }
}
