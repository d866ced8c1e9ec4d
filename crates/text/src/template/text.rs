//! Values as the text that Python writes for them, and the fuel that writing them takes.

use minijinja::value::ValueKind;
use minijinja::{State, Value};

use super::python::{Result, invalid};

/// How deep a value may nest. A namespace can hold itself.
pub const MAX_DEPTH: usize = 200;

/// Python's `str`, which differs in giving very large and very small floats an exponent.
pub fn string(state: &State, value: &Value) -> Result<String> {
    if value.as_str().is_none() {
        pay_to_write(state, value, 0)?;
    }
    Ok(written(value))
}

/// Takes the fuel for writing a value beforehand: a list that holds another twice, forty deep, is
/// small until it is written.
pub fn pay_to_write(state: &State, value: &Value, depth: usize) -> Result<()> {
    if depth > MAX_DEPTH {
        return Err(invalid(format!("a value is nested more than {MAX_DEPTH} deep")));
    }
    // Each level of nesting copies its text once more, and may indent it.
    let bytes = value.as_str().map_or(0, str::len);
    state.consume_fuel(((1 + depth) * (1 + bytes / 16)) as u64)?;
    if matches!(value.kind(), ValueKind::Seq | ValueKind::Map | ValueKind::Iterable) {
        for item in value.try_iter()? {
            pay_to_write(state, &item, depth + 1)?;
            if value.kind() == ValueKind::Map {
                pay_to_write(state, &value.get_item(&item)?, depth + 1)?;
            }
        }
    }
    Ok(())
}

/// A value that has been paid for.
pub fn written(value: &Value) -> String {
    let repr = |item: &Value| match item.kind() {
        ValueKind::String => format!("{item:?}"),
        _ => written(item),
    };
    let join = |item: &dyn Fn(&Value) -> String| {
        value.try_iter().into_iter().flatten().map(|key| item(&key)).collect::<Vec<_>>().join(", ")
    };
    let field =
        |key: &Value| format!("{}: {}", repr(key), repr(&value.get_item(key).unwrap_or_default()));
    match value.kind() {
        ValueKind::Seq if !value.is_tuple() => format!("[{}]", join(&repr)),
        ValueKind::Seq if value.len() == Some(1) => format!("({},)", join(&repr)),
        ValueKind::Seq => format!("({})", join(&repr)),
        ValueKind::Map => format!("{{{}}}", join(&field)),
        ValueKind::Number if !value.is_integer() => {
            let scientific =
                f64::try_from(value.clone()).map_or(String::new(), |x| format!("{x:e}"));
            match scientific.split_once('e').map(|(digits, power)| (digits, power.parse::<i32>())) {
                Some((digits, Ok(power @ (..-4 | 16..)))) => format!("{digits}e{power:+03}"),
                _ => value.to_string().to_lowercase(),
            }
        }
        _ => value.to_string(),
    }
}

/// A value that minijinja would write otherwise than Python, as the text that Python writes.
pub fn as_text(state: &State, value: &Value) -> Result<Value> {
    let is_float = value.is_number() && !value.is_integer();
    let differs = is_float || matches!(value.kind(), ValueKind::Seq | ValueKind::Map);
    Ok(if differs { string(state, value)?.into() } else { value.clone() })
}

/// Formats write a lone number as Python does, and may look up the fields of a map.
pub fn for_format(state: &State, value: &Value) -> Result<Value> {
    if value.kind() == ValueKind::Seq { as_text(state, value) } else { Ok(value.clone()) }
}

/// Any field of `str.format` may have any of the values, and a width.
pub fn pay_to_format(state: &State, format: &str, values: &[Value]) -> Result<()> {
    for field in format.split('{').skip(1).filter_map(|rest| Some(rest.split_once('}')?.0)) {
        let numbers = field.split(|char: char| !char.is_ascii_digit()).filter(|it| !it.is_empty());
        state.consume_fuel(numbers.map(|it| it.parse().unwrap_or(u64::MAX)).max().unwrap_or(0))?;
        values.iter().try_for_each(|value| pay_to_write(state, value, 0))?;
    }
    Ok(())
}
