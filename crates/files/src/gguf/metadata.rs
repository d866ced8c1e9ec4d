//! The keys and values of a GGUF file. Numbers are widened, since writers disagree on their types.

use std::collections::BTreeMap;
use std::fmt;

use crate::{Error, Result};

/// One value, or one array of them.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs, reason = "the variants are their types")]
pub enum Value {
    Bool(bool),
    Integer(i64),
    Float(f64),
    Text(String),
    Bools(Vec<bool>),
    Integers(Vec<i64>),
    Floats(Vec<f32>),
    Texts(Vec<String>),
    Lists(Vec<Value>),
}

/// Short enough for a message.
impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bool(value) => write!(f, "{value}"),
            Self::Integer(value) => write!(f, "{value}"),
            Self::Float(value) => write!(f, "{:?}", *value as f32),
            Self::Text(text) => write!(f, "`{text:.40}`"),
            _ => write!(f, "a list"),
        }
    }
}

/// A type that a [`Value`] can be read as.
pub trait FromValue<'a>: Sized {
    /// What errors call it.
    const NAME: &'static str;

    /// The value, if it has this type and fits.
    fn from_value(value: &'a Value) -> Option<Self>;
}

macro_rules! from_value {
    ($($type:ty, $name:literal, { $($pattern:pat => $result:expr),+ };)*) => {$(
        impl<'a> FromValue<'a> for $type {
            const NAME: &'static str = $name;

            fn from_value(value: &'a Value) -> Option<Self> {
                match value {
                    $($pattern => $result,)+
                    _ => None,
                }
            }
        }
    )*};
}

from_value! {
    bool, "true or false", { Value::Bool(flag) => Some(*flag) };
    i64, "an integer", { Value::Integer(number) => Some(*number) };
    u32, "a 32-bit count", { Value::Integer(number) => (*number).try_into().ok() };
    usize, "a count", { Value::Integer(number) => (*number).try_into().ok() };
    f32, "a number", {
        Value::Float(number) => Some(*number as f32),
        Value::Integer(number) => Some(*number as f32)
    };
    &'a str, "text", { Value::Text(text) => Some(text) };
    &'a [bool], "a list of flags", { Value::Bools(list) => Some(list) };
    &'a [i64], "a list of integers", { Value::Integers(list) => Some(list) };
    &'a [f32], "a list of floats", { Value::Floats(list) => Some(list) };
    &'a [String], "a list of texts", { Value::Texts(list) => Some(list) };
}

/// Values by key.
#[derive(Clone, Debug, Default)]
pub struct Metadata(BTreeMap<String, Value>);

impl Metadata {
    /// The value of `key`, if there is one. One of another type is an error.
    pub fn get<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<Option<T>> {
        let typed = |value: &'a Value| {
            T::from_value(value).ok_or_else(|| Error::WrongType {
                key: key.into(),
                found: value.to_string(),
                expected: T::NAME,
            })
        };
        self.0.get(key).map(typed).transpose()
    }

    /// The value of a key that must be there.
    pub fn require<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| Error::MissingKey(key.into()))
    }

    /// Sets a key, and returns the value that it had.
    pub fn insert(&mut self, key: impl Into<String>, value: Value) -> Option<Value> {
        self.0.insert(key.into(), value)
    }

    /// Every key and value, in the order of the keys.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Value)> {
        self.0.iter().map(|(key, value)| (key.as_str(), value))
    }
}
