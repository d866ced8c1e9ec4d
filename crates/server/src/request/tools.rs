//! The fields that give a reply a structure: `tools`, `tool_choice` and `response_format`.

use quantmill_text::reply::{ReplySpec, Tool};
use serde::Deserialize;
use serde_json::{Value, json};

use super::fields::Fields;
use crate::error::{Error, Result};

/// The size limit of `response_format`, and of all `tools` together, as compact JSON.
const MAX_SCHEMA_BYTES: usize = 256 << 10;

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum ResponseFormat {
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
enum ToolDeclaration {
    Function { name: String, parameters: Option<Value>, strict: Option<bool> },
}

pub fn response_schema(fields: &mut Fields) -> Result<Option<Value>> {
    let schema = match fields.take("response_format")? {
        None | Some(ResponseFormat::Text) => return Ok(None),
        Some(ResponseFormat::JsonObject) => json!({ "type": "object" }),
        Some(ResponseFormat::JsonSchema { json_schema }) => json_schema.schema,
    };
    within_limit("response_format", std::slice::from_ref(&schema))?;
    Ok(Some(schema))
}

/// Records in `spec` which tools may be called, and returns the tools to show to the model.
pub fn read(fields: &mut Fields, spec: &mut ReplySpec) -> Result<Vec<Value>> {
    let mut shown: Vec<Value> = fields.take("tools")?.unwrap_or_default();
    within_limit("tools", &shown)?;
    spec.tools = shown.iter().map(tool).collect::<Result<_>>()?;
    spec.many_calls = fields.take("parallel_tool_calls")?.unwrap_or(true);
    let choice: Value = fields.take("tool_choice")?.unwrap_or("auto".into());
    match (choice.as_str(), choice["function"]["name"].as_str()) {
        (Some("auto"), _) => {}
        (Some("none"), _) => (shown, spec.tools) = (vec![], vec![]),
        (Some("required"), _) => spec.must_call = true,
        (_, Some(name)) => {
            spec.tools.retain(|tool| tool.name == name);
            (spec.must_call, spec.many_calls) = (true, false);
        }
        _ => {
            return Err(Error::in_field("tool_choice", "it is none, auto, required or a function"));
        }
    }
    if spec.must_call && spec.tools.is_empty() {
        return Err(Error::in_field(
            "tool_choice",
            "it asks for a function that is not in `tools`",
        ));
    }
    Ok(shown)
}

fn tool(declared: &Value) -> Result<Tool> {
    let ToolDeclaration::Function { name, parameters, strict } =
        ToolDeclaration::deserialize(declared).map_err(|error| Error::in_field("tools", error))?;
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
