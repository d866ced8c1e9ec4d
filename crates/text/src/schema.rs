//! Takes a JSON schema apart into branches of one type each, which is all that typing a bare value
//! and writing a grammar need to know.

use serde_json::{Map, Value};

/// The most references and combinations that are followed for one value.
const MAX_STEPS: usize = 256;

/// A branch has this keyword if it allows more than its schema does.
pub const INEXACT: &str = "allOf";

/// The keywords on which two schemas may differ without any effect on what they allow.
const ANNOTATIONS: &[&str] = &["description", "title", "default", "examples", "$comment"];

/// JSON's types. An integer is a number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Type {
    String,
    Number,
    Boolean,
    Null,
    Array,
    Object,
}

impl Type {
    pub const ALL: [Self; 6] =
        [Self::String, Self::Number, Self::Boolean, Self::Null, Self::Array, Self::Object];

    pub fn of(value: &Value) -> Self {
        match value {
            Value::String(_) => Self::String,
            Value::Number(_) => Self::Number,
            Value::Bool(_) => Self::Boolean,
            Value::Null => Self::Null,
            Value::Array(_) => Self::Array,
            Value::Object(_) => Self::Object,
        }
    }

    fn name(self) -> &'static str {
        ["string", "number", "boolean", "null", "array", "object"][self as usize]
    }
}

/// A schema of one type, with no `$ref`, `anyOf` or `const`.
#[derive(Clone, Debug)]
pub struct Branch {
    pub kind: Type,
    pub schema: Value,
}

/// The branches of `schema`, whose references point into `root`. A schema that makes no sense
/// allows every value.
pub fn branches(schema: &Value, root: &Value) -> Vec<Branch> {
    let mut steps = MAX_STEPS;
    let flat = flatten(schema, root, &mut steps).into_iter();
    let branches: Vec<_> =
        flat.flat_map(|it| Type::ALL.map(|kind| narrow(&it, kind))).flatten().collect();
    match branches.is_empty() {
        true => Type::ALL.into_iter().filter_map(|kind| narrow(&inexact(), kind)).collect(),
        false => branches,
    }
}

/// The types that the argument `key` may have in a function with these parameters.
pub fn argument_types(parameters: &Value, key: &str) -> Vec<Type> {
    let objects = branches(parameters, parameters);
    let declared = || objects.iter().filter_map(|it| it.schema["properties"].get(key));
    let others = objects.iter().map(|it| &it.schema["additionalProperties"]);
    let schemas = declared().chain(others.filter(|_| declared().next().is_none()));
    schemas.flat_map(|schema| branches(schema, parameters)).map(|branch| branch.kind).collect()
}

/// What a `$ref` points to.
pub fn resolve<'a>(reference: &Value, root: &'a Value) -> Option<&'a Value> {
    root.pointer(reference.as_str()?.strip_prefix('#')?)
}

type Keywords = Map<String, Value>;

fn inexact() -> Keywords {
    Keywords::from_iter([(INEXACT.into(), Value::Null)])
}

/// Plain schemas, any of which a value may match.
fn flatten(schema: &Value, root: &Value, steps: &mut usize) -> Vec<Keywords> {
    let Some(keywords) = schema.as_object() else { return vec![Keywords::new()] };
    let Some(left) = steps.checked_sub(1) else { return vec![inexact()] };
    *steps = left;
    // A value must match one schema of each factor.
    let (mut plain, mut factors) = (Keywords::new(), vec![]);
    for (keyword, value) in keywords {
        let members = value.as_array().into_iter().flatten();
        match keyword.as_str() {
            "$ref" => factors
                .push(resolve(value, root).map_or(vec![inexact()], |it| flatten(it, root, steps))),
            "anyOf" | "oneOf" => {
                factors.push(members.flat_map(|it| flatten(it, root, steps)).collect())
            }
            "allOf" => factors.extend(members.map(|it| flatten(it, root, steps))),
            "const" => _ = plain.insert("enum".into(), vec![value.clone()].into()),
            "$defs" | "definitions" | "$schema" | "$id" => {}
            _ if ANNOTATIONS.contains(&keyword.as_str()) => {}
            _ => _ = plain.insert(keyword.clone(), value.clone()),
        }
    }
    factors.iter().fold(vec![plain], |product, factor| match product.len() * factor.len() {
        ..=MAX_STEPS => product.iter().flat_map(|a| factor.iter().map(|b| merge(a, b))).collect(),
        _ => vec![inexact()],
    })
}

/// A schema with the keywords of both.
fn merge(first: &Keywords, second: &Keywords) -> Keywords {
    let mut merged = first.clone();
    for (keyword, value) in second {
        match (keyword.as_str(), merged.entry(keyword).or_insert_with(|| value.clone()), value) {
            (_, kept, _) if kept == value => {}
            ("required", Value::Array(kept), Value::Array(more)) => kept.extend(more.clone()),
            ("properties", Value::Object(kept), Value::Object(more)) => {
                *kept = merge_properties(kept, more)
            }
            _ => merged.extend(inexact()),
        }
    }
    merged
}

fn merge_properties(first: &Keywords, second: &Keywords) -> Keywords {
    let mut merged = first.clone();
    for (name, schema) in second {
        let kept = merged.entry(name).or_insert_with(|| schema.clone());
        if kept != schema {
            *kept = serde_json::json!({ "allOf": [kept.take(), schema] });
        }
    }
    merged
}

/// The part of a plain schema that has this type, if any has.
fn narrow(keywords: &Keywords, kind: Type) -> Option<Branch> {
    let mut schema = Value::Object(keywords.clone());
    let declared = match &schema["type"] {
        Value::Null => &[],
        Value::Array(names) => &names[..],
        name => std::slice::from_ref(name),
    };
    let has = |name: &str| declared.iter().any(|it| it == name);
    // OpenAPI's way to allow null, which clients of Gemini still send.
    let is_nullable = kind == Type::Null && schema["nullable"] == true;
    schema["type"] = match kind.name() {
        name if declared.is_empty() || has(name) || is_nullable => name.into(),
        "number" if has("integer") => "integer".into(),
        _ => return None,
    };
    if let Some(Value::Array(values)) = schema.get_mut("enum") {
        values.retain(|value| Type::of(value) == kind);
        values.first()?;
    }
    Some(Branch { kind, schema })
}
