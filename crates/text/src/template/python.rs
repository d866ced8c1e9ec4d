//! Where Python's Jinja and minijinja differ, this module follows Python.

use std::sync::Arc;

use minijinja::value::{
    Enumerator, Kwargs, Object, ObjectRepr, Rest, ValueKind, ValueOrKwargs, from_args,
};
use minijinja::{Environment, Error, ErrorKind, State, Value, filters};
use minijinja_contrib::pycompat;

use super::text::{as_text, charge_for_formatting, for_format, string};

pub type Result<T> = std::result::Result<T, Error>;

pub fn invalid(problem: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, problem.to_string())
}

pub fn install(environment: &mut Environment) {
    environment.set_unknown_method_callback(method);
    environment.set_formatter(|out, state, value| Ok(out.write_str(&string(state, value)?)?));
    environment.add_filter("string", string);
    environment.add_filter("escape", escape);
    environment.add_filter("e", escape);
    environment.add_filter("looped", looped);
    environment.add_filter("map", map);
    environment.add_filter("length", length);
    environment.add_filter("count", length);
    environment.add_filter("join", join);
    environment.add_filter("format", |state: &mut State, values: Rest<ValueOrKwargs>| {
        let values: Vec<_> =
            values.iter().map(|value| for_format(state, value)).collect::<Result<_>>()?;
        Value::from_function(filters::format).call(state, &values)
    });
    let of_text = [
        ("capitalize", Value::from_function(filters::capitalize)),
        ("lower", Value::from_function(filters::lower)),
        ("replace", Value::from_function(filters::replace)),
        ("safe", Value::from_function(filters::safe)),
        ("title", Value::from_function(filters::title)),
        ("trim", Value::from_function(filters::trim)),
        ("upper", Value::from_function(filters::upper)),
    ];
    for (name, filter) in of_text {
        environment.add_filter(name, move |state: &mut State, values: Rest<Value>| {
            let values: Vec<_> =
                values.iter().map(|it| as_text(state, it)).collect::<Result<_>>()?;
            filter.call(state, &values)
        });
    }
    environment.add_test("iterable", is_collection);
    environment.add_test("sequence", is_collection);
}

fn join(state: &State, items: &Value, joiner: Option<&str>, options: Kwargs) -> Result<String> {
    let (joiner, path) = (joiner.or(options.get("d")?), options.get::<Option<&str>>("attribute")?);
    options.assert_all_used()?;
    let text = |item: Value| {
        let mut names = path.into_iter().flat_map(|path| path.split('.'));
        let item = names.try_fold(item, |item, name| item.get_attr(name))?;
        state.consume_fuel(1 + joiner.map_or(0, str::len) as u64 / 16)?;
        string(state, &item)
    };
    Ok(items.try_iter()?.map(text).collect::<Result<Vec<_>>>()?.join(joiner.unwrap_or("")))
}

fn escape(state: &State, value: Value) -> Result<Value> {
    if value.is_safe() {
        return Ok(value);
    }
    let entities = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('"', "&#34;"), ('\'', "&#39;")];
    let replace = |text: String, (char, entity): (char, &str)| text.replace(char, entity);
    Ok(Value::from_safe_string(entities.into_iter().fold(string(state, &value)?, replace)))
}

fn looped(value: Value) -> Result<Value> {
    if value.is_none() { Err(invalid("cannot loop over none")) } else { Ok(value) }
}

/// What `map` gives: it can be looped over, but has no JSON form.
#[derive(Debug)]
pub struct Generator(Vec<Value>);

impl Object for Generator {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Iterable
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Values(self.0.clone())
    }
}

fn map(state: &mut State, value: Value, arguments: Rest<ValueOrKwargs>) -> Result<Value> {
    Ok(Value::from_object(Generator(filters::map(state, value, arguments)?)))
}

fn length(value: &Value) -> Result<usize> {
    let length = if value.is_undefined() { Some(0) } else { value.len() };
    length.ok_or_else(|| invalid(format!("a value that is {} has no length", value.kind())))
}

fn is_collection(value: &Value) -> bool {
    use ValueKind::{Iterable, Map, Seq, String, Undefined};
    matches!(value.kind(), Iterable | Map | Seq | String | Undefined)
}

fn method(state: &mut State, value: &Value, name: &str, arguments: &[Value]) -> Result<Value> {
    let Some(text) = value.as_str() else {
        return pycompat::unknown_method_callback(state, value, name, arguments);
    };
    let argument = || from_args::<(&str,)>(arguments).map(|(argument,)| argument);
    Ok(match name {
        "removeprefix" => text.strip_prefix(argument()?).unwrap_or(text).into(),
        "removesuffix" => text.strip_suffix(argument()?).unwrap_or(text).into(),
        "partition" => match (argument()?, text.split_once(argument()?)) {
            (separator, Some((before, after))) => Value::from_iter([before, separator, after]),
            (_, None) => Value::from_iter([text, "", ""]),
        },
        "rpartition" => match (argument()?, text.rsplit_once(argument()?)) {
            (separator, Some((before, after))) => Value::from_iter([before, separator, after]),
            (_, None) => Value::from_iter(["", "", text]),
        },
        "format" => {
            charge_for_formatting(state, text, arguments)?;
            let values = arguments.iter().map(|value| for_format(state, value));
            let values = values.collect::<Result<Vec<_>>>()?;
            return pycompat::unknown_method_callback(state, value, name, &values);
        }
        "rsplit" => {
            let (separator, cuts): (&str, Option<usize>) = from_args(arguments)?;
            let parts = text.rsplitn(cuts.map_or(usize::MAX, |n| n.saturating_add(1)), separator);
            parts.collect::<Vec<_>>().into_iter().rev().collect()
        }
        _ => return pycompat::unknown_method_callback(state, value, name, arguments),
    })
}
