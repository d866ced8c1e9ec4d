//! Writes calls as a model would, for templates that cannot.

use serde_json::{Map, Value};

use super::{Arguments, CallSyntax, GEMMA_QUOTE};

/// Gives the text to write for a piece of the syntax's own text.
type Fixed<'a> = &'a mut dyn FnMut(&'static str) -> String;

impl CallSyntax {
    /// The text of these calls, each of which has a `name` and an object of `arguments`.
    pub fn write(&self, calls: &[&Value], fixed: Fixed) -> String {
        let mut text = String::new();
        if let Some(trigger) = self.triggers.first().filter(|it| !self.head_starts_with(it)) {
            text += &(fixed(trigger) + &fixed(self.opening[0]));
        }
        for (index, call) in calls.iter().enumerate() {
            text.extend((index > 0).then(|| fixed(self.separator[0])));
            text += &fill(self.head[0], call["name"].as_str().unwrap_or(""), index, fixed);
            if let Some(arguments) = call["arguments"].as_object() {
                text += &write_arguments(arguments, self.arguments, fixed);
            }
            text += &fixed(self.tail[0]);
        }
        text + &fixed(self.closing[0])
    }
}

/// A pattern with `word` as its `$name` or `$key`.
fn fill(pattern: &'static str, word: &str, id: usize, fixed: Fixed) -> String {
    let mut pieces = pattern.split('$');
    let mut text = fixed(pieces.next().unwrap_or(""));
    for piece in pieces {
        match piece.strip_prefix("name").or(piece.strip_prefix("key")) {
            Some(rest) => text.extend([word, &fixed(rest)]),
            None => text.extend([id.to_string(), fixed(piece.trim_start_matches("id"))]),
        }
    }
    text
}

fn write_arguments(arguments: &Map<String, Value>, form: Arguments, fixed: Fixed) -> String {
    match form {
        Arguments::Json | Arguments::Gemma => write_value(&arguments.clone().into(), form, fixed),
        Arguments::Python => {
            let pair = |(key, value)| format!("{key}={}", write_value(value, form, fixed));
            format!("({})", arguments.iter().map(pair).collect::<Vec<_>>().join(", "))
        }
        Arguments::Tagged(tags) => {
            let tagged = |(key, value): (&String, &Value)| {
                let (pattern, value) = match value {
                    Value::String(text) => (tags.string_key.unwrap_or(tags.key), text.clone()),
                    _ => (tags.key, write_value(value, Arguments::Json, fixed)),
                };
                let (key, padding) = (fill(pattern, key, 0, fixed), tags.padding);
                format!("{key}{padding}{value}{padding}{}\n", fixed(tags.end))
            };
            arguments.iter().map(tagged).collect()
        }
    }
}

/// A value as it stands within arguments of this form.
pub fn write_value(value: &Value, form: Arguments, fixed: Fixed) -> String {
    let comma = if form == Arguments::Gemma { "," } else { ", " };
    match (value, form) {
        (Value::Null, Arguments::Python) => "None".into(),
        (Value::Bool(true), Arguments::Python) => "True".into(),
        (Value::Bool(false), Arguments::Python) => "False".into(),
        (Value::String(text), Arguments::Gemma) => format!("{0}{text}{0}", fixed(GEMMA_QUOTE)),
        (Value::Array(items), _) => {
            let items: Vec<_> = items.iter().map(|item| write_value(item, form, fixed)).collect();
            format!("[{}]", items.join(comma))
        }
        (Value::Object(fields), _) => {
            let field = |(key, value): (&String, &Value)| match form {
                Arguments::Gemma => format!("{key}:{}", write_value(value, form, fixed)),
                _ => format!("{}: {}", Value::from(&**key), write_value(value, form, fixed)),
            };
            format!("{{{}}}", fields.iter().map(field).collect::<Vec<_>>().join(comma))
        }
        _ => value.to_string(),
    }
}
