//! The tools of a chat, in the forms of OpenAI's API.

use serde_json::{Value, json};

use crate::grammar::lark_as_regex;
use crate::{Error, Result};

/// The one argument of a custom tool, which holds its free-form text.
pub const CUSTOM_INPUT: &str = "input";

/// A function that a reply may call.
#[derive(Clone, Debug)]
pub struct Tool {
    pub name: String,
    /// The JSON schema of its arguments, which is an object's.
    pub parameters: Value,
    /// Whether a schema that cannot be enforced in full is an error.
    pub strict: bool,
    /// Whether it is a custom tool whose schema holds the grammar of its text.
    has_grammar: bool,
    /// What the template is given.
    pub shown: Value,
}

impl Tool {
    pub fn read(declared: &Value) -> Result<Self> {
        let refused = |problem: String| Error::request("tools", problem);
        let kind = declared["type"].as_str().filter(|kind| ["function", "custom"].contains(kind));
        let kind = kind.ok_or_else(|| {
            refused(format!(
                "a tool has the type {}, but must be a function or custom",
                declared["type"]
            ))
        })?;
        let (tool, name) = (&declared[kind], &declared[kind]["name"]);
        let is_plain = |char: char| char.is_ascii_alphanumeric() || "_-.".contains(char);
        let is_name = |name: &&str| (1..=256).contains(&name.len()) && name.chars().all(is_plain);
        let name = name.as_str().filter(is_name).ok_or_else(|| {
            refused(format!(
                "the name {name} must be of 1 to 256 ASCII letters, digits, _, - and ."
            ))
        })?;
        if kind == "custom" {
            return Self::custom(name, tool).ok_or_else(|| {
                refused(format!(
                    "the format of `{name}` must be text, or a grammar in lark or regex"
                ))
            });
        }

        let strict = tool["strict"] == true;
        let mut parameters = match &tool["parameters"] {
            Value::Null => json!({ "additionalProperties": false }),
            parameters @ Value::Object(_) => parameters.clone(),
            _ if strict => {
                return Err(refused(format!("the parameters of `{name}` must be an object")));
            }
            _ => json!({}),
        };
        parameters["type"] = "object".into();
        // A strict tool takes no arguments but those that it lists, unless it says otherwise.
        let has = |keyword: &str| parameters.get(keyword).is_some();
        let is_open =
            ["additionalProperties", "$ref", "allOf", "anyOf", "oneOf"].into_iter().any(has);
        if strict && has("properties") && !is_open {
            parameters["additionalProperties"] = false.into();
        }
        Ok(Self {
            name: name.into(),
            parameters,
            strict,
            has_grammar: false,
            shown: declared.clone(),
        })
    }

    /// Open models know only functions, so a custom tool becomes one with a single string argument.
    fn custom(name: &str, tool: &Value) -> Option<Self> {
        let format = &tool["format"];
        // Chat Completions nests the grammar in the format, and Responses does not.
        let grammar = format.get("grammar").unwrap_or(format);
        let mut about = String::from("The tool's whole input, as plain text.");
        let mut regex = None;
        if !format.is_null() && format["type"] != "text" {
            let (syntax, definition) =
                (grammar["syntax"].as_str()?, grammar["definition"].as_str()?);
            about += &format!(" It must match this {syntax} grammar:\n{definition}");
            regex = match syntax {
                "lark" => lark_as_regex(definition),
                "regex" => Some(definition.into()),
                _ => return None,
            };
        }
        let input = json!({ "type": "string", "description": about });
        let mut parameters = json!({ "type": "object", "properties": { CUSTOM_INPUT: input }, "required": [CUSTOM_INPUT] });
        let description = tool["description"].as_str().unwrap_or("");
        let function =
            json!({ "name": name, "description": description, "parameters": parameters });

        parameters["additionalProperties"] = false.into();
        if let Some(regex) = &regex {
            parameters["properties"][CUSTOM_INPUT]["pattern"] = format!("^(?:{regex})$").into();
        }
        let shown = json!({ "type": "function", "function": function });
        Some(Self {
            name: name.into(),
            parameters,
            strict: false,
            has_grammar: regex.is_some(),
            shown,
        })
    }

    /// Whether its calls are constrained even where the model is free not to call.
    pub fn needs_guide(&self) -> bool {
        self.strict || self.has_grammar
    }
}
