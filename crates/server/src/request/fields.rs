//! A request's JSON, read a field at a time so that each error names its field.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use crate::error::{Error, Result};

/// Fields that are accepted because they cannot change the completion.
const IGNORED: &[&str] = &[
    "cache_prompt",
    "cache_salt",
    "keep_alive",
    "metadata",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
];

/// The value at which an option that is not supported would change nothing.
fn neutral(name: &str) -> Option<Value> {
    Some(match name {
        "best_of" | "repeat_penalty" | "repetition_penalty" | "typical_p" => json!(1),
        "min_tokens" | "mirostat" => json!(0),
        "echo" => json!(false),
        "modalities" => json!(["text"]),
        "suffix" => json!(""),
        "verbosity" => json!("medium"),
        _ => return None,
    })
}

/// The fields that have not been read yet. One that is null counts as absent.
pub struct Fields(Map<String, Value>);

impl Fields {
    pub fn parse(body: &[u8]) -> Result<Self> {
        let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
        let mut fields: Map<_, Value> = serde_json::from_slice(body)
            .map_err(|error| Error::invalid(format!("the body is not a JSON object: {error}")))?;
        fields.retain(|_, value| !value.is_null());
        Ok(Self(fields))
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        let value = self.0.remove(name).map(serde_json::from_value);
        value.transpose().map_err(|error| Error::in_field(name, error))
    }

    pub fn require<T: DeserializeOwned>(&mut self, name: &str) -> Result<T> {
        self.take(name)?.ok_or_else(|| Error::in_field(name, "it is required"))
    }

    pub fn count(&mut self, name: &str, least: usize, most: usize) -> Result<Option<usize>> {
        match self.take(name)? {
            Some(count) if count < least => {
                Err(Error::in_field(name, format!("it must be at least {least}")))
            }
            Some(count) if count > most => {
                Err(Error::in_field(name, format!("it must be at most {most}")))
            }
            count => Ok(count),
        }
    }

    /// Refuses any field that is left, unless it is known to change nothing.
    pub fn finish(self) -> Result<()> {
        for (name, value) in self.0.iter().filter(|(name, _)| !IGNORED.contains(&name.as_str())) {
            let problem = match neutral(name) {
                Some(neutral) if neutral == *value => continue,
                Some(neutral) if neutral.is_number() && neutral.as_f64() == value.as_f64() => {
                    continue;
                }
                Some(neutral) => format!("only {neutral} is supported"),
                None => "it is not supported".into(),
            };
            return Err(Error::in_field(name, problem).with_code("unsupported_parameter"));
        }
        Ok(())
    }
}
