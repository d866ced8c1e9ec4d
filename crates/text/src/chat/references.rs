//! Spells out a tool's schema for a template that shows only plain types. pydantic writes a nested
//! model or an enum as a `$ref`, and an optional field as an `anyOf` with null.

use serde_json::{Map, Value};

use crate::schema::resolve;

/// References may multiply a schema's size, so only this many are followed.
const MAX_REFERENCES: usize = 256;
/// Nor are any followed within this many others.
const MAX_DEPTH: usize = 8;

/// The schema with each `$ref` replaced by its target, and each optional type by that type.
pub fn spelled_out(schema: &Value) -> Value {
    Speller { root: schema, within: vec![], references_left: MAX_REFERENCES }.schema(schema)
}

struct Speller<'a> {
    root: &'a Value,
    /// The references that are being followed. One that recurs among them stays as it is.
    within: Vec<&'a Value>,
    references_left: usize,
}

impl<'a> Speller<'a> {
    fn schema(&mut self, schema: &'a Value) -> Value {
        let Some(keywords) = schema.as_object() else { return schema.clone() };
        let mut spelled = Map::new();
        for (keyword, value) in keywords {
            if let Some(Value::Object(inner)) = self.stands_for(keyword, value) {
                // The schema's own keywords, such as its description, count for more.
                spelled.extend(inner.into_iter().filter(|(key, _)| !keywords.contains_key(key)));
                continue;
            }
            let value = match (keyword.as_str(), value) {
                ("properties", Value::Object(all)) => {
                    all.iter().map(|(name, it)| (name.clone(), self.schema(it))).collect()
                }
                ("anyOf" | "oneOf", Value::Array(all)) => {
                    all.iter().map(|it| self.schema(it)).collect()
                }
                ("items", _) => self.schema(value),
                _ => value.clone(),
            };
            spelled.insert(keyword.clone(), value);
        }
        spelled.into()
    }

    /// The one schema that a keyword amounts to, if it does.
    fn stands_for(&mut self, keyword: &str, value: &'a Value) -> Option<Value> {
        match keyword {
            "$ref" if !self.within.contains(&value) && self.within.len() < MAX_DEPTH => {
                let target = resolve(value, self.root)?;
                self.references_left = self.references_left.checked_sub(1)?;
                self.within.push(value);
                let spelled = self.schema(target);
                self.within.pop();
                Some(spelled)
            }
            "anyOf" | "allOf" => {
                let mut others = value.as_array()?.iter().filter(|it| it["type"] != "null");
                let only = others.next().filter(|it| it.is_object() && others.next().is_none())?;
                Some(self.schema(only))
            }
            _ => None,
        }
    }
}
