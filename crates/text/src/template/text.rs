//! Converts values to text as Python does, and charges fuel for it.

use minijinja::value::ValueKind;
use minijinja::{State, Value};

use super::python::{Result, invalid};

/// How deep a value may nest. A namespace can hold itself.
pub const MAX_DEPTH: usize = 200;

/// Python's `str`. Unlike minijinja, it writes very large and very small floats with an exponent.
pub fn string(state: &State, value: &Value) -> Result<String> {
    if value.as_str().is_none() {
        charge_for_writing(state, value, 0)?;
    }
    Ok(python_str(value))
}

/// Charges the fuel for writing a value in advance. A list that contains another list twice, forty
/// levels deep, is small in memory but enormous as text.
pub fn charge_for_writing(state: &State, value: &Value, depth: usize) -> Result<()> {
    if depth > MAX_DEPTH {
        return Err(invalid(format!("a value is nested more than {MAX_DEPTH} deep")));
    }
    // Each level of nesting copies its text once more, and may indent it.
    let bytes = value.as_str().map_or(0, str::len);
    state.consume_fuel(((1 + depth) * (1 + bytes / 16)) as u64)?;
    if matches!(value.kind(), ValueKind::Seq | ValueKind::Map | ValueKind::Iterable) {
        for item in value.try_iter()? {
            charge_for_writing(state, &item, depth + 1)?;
            if value.kind() == ValueKind::Map {
                charge_for_writing(state, &value.get_item(&item)?, depth + 1)?;
            }
        }
    }
    Ok(())
}

/// Python's `str` of a value whose fuel has been charged.
pub fn python_str(value: &Value) -> String {
    let repr = |item: &Value| match item.kind() {
        ValueKind::String => format!("{item:?}"),
        _ => python_str(item),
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

/// Converts a value to Python's text if minijinja would write it differently.
pub fn as_text(state: &State, value: &Value) -> Result<Value> {
    let is_float = value.is_number() && !value.is_integer();
    let differs = is_float || matches!(value.kind(), ValueKind::Seq | ValueKind::Map);
    Ok(if differs { string(state, value)?.into() } else { value.clone() })
}

/// Prepares an argument of `format`. Numbers and maps stay as they are, since `format` writes
/// numbers as Python does and may look up a map's fields.
pub fn for_format(state: &State, value: &Value) -> Result<Value> {
    if value.kind() == ValueKind::Seq { as_text(state, value) } else { Ok(value.clone()) }
}

/// Charges for the worst case of `str.format`: any field may take any value, and have a width.
pub fn charge_for_formatting(state: &State, format: &str, values: &[Value]) -> Result<()> {
    for field in format.split('{').skip(1).filter_map(|rest| Some(rest.split_once('}')?.0)) {
        let numbers = field.split(|char: char| !char.is_ascii_digit()).filter(|it| !it.is_empty());
        state.consume_fuel(numbers.map(|it| it.parse().unwrap_or(u64::MAX)).max().unwrap_or(0))?;
        values.iter().try_for_each(|value| charge_for_writing(state, value, 0))?;
    }
    Ok(())
}
