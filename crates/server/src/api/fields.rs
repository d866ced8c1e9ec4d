//! A JSON object of a request, read a field at a time so that each error names its field.
//!
//! A value is parsed only when it is asked for, and straight into its type. A tree of the whole
//! body could take forty times its size.

use std::collections::BTreeMap;
use std::fmt::Display;

use serde::Deserialize;
use serde_json::value::RawValue;

use crate::error::{Error, Result};

/// The fields that have not been read yet. One that is null counts as absent.
pub struct Fields<'a> {
    /// Where the object is within the request, such as `messages[2]`. The body's own is empty.
    path: String,
    values: BTreeMap<String, &'a RawValue>,
}

impl<'a> Fields<'a> {
    pub fn of_body(body: &'a [u8]) -> Result<Self> {
        let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
        let wrong = |error| Error::invalid("the body is not a JSON object").with_detail(error);
        Ok(Self::new(String::new(), serde_json::from_slice(body).map_err(wrong)?))
    }

    pub fn of(path: String, object: &'a RawValue) -> Result<Self> {
        let values = serde_json::from_str(object.get());
        let values = values.map_err(|_| Error::in_field(&path, "it must be an object"))?;
        Ok(Self::new(path, values))
    }

    fn new(path: String, mut values: BTreeMap<String, &'a RawValue>) -> Self {
        values.retain(|_, value| value.get() != "null");
        Self { path, values }
    }

    pub fn path_of(&self, name: &str) -> String {
        if self.path.is_empty() { name.into() } else { format!("{}.{name}", self.path) }
    }

    pub fn error(&self, name: &str, problem: impl Display) -> Error {
        Error::in_field(&self.path_of(name), problem)
    }

    /// A field's JSON, which stays unread.
    pub fn peek(&self, name: &str) -> Option<&'a str> {
        self.values.get(name).map(|value| value.get())
    }

    pub fn is_string(&self, name: &str) -> bool {
        self.peek(name).is_some_and(|json| json.starts_with('"'))
    }

    pub fn take<T: Deserialize<'a>>(&mut self, name: &str) -> Result<Option<T>> {
        let value = self.values.remove(name).map(|value| serde_json::from_str(value.get()));
        value.transpose().map_err(|error| {
            // The position is within the value, so it would mislead.
            let detail = error.to_string();
            let detail = detail.rsplit_once(" at line ").map_or(&*detail, |(detail, _)| detail);
            self.error(name, "it cannot be read").with_detail(detail)
        })
    }

    /// A field that has several names. The first that is given counts.
    pub fn take_any<T: Deserialize<'a>>(&mut self, names: &[&str]) -> Result<Option<T>> {
        names.iter().try_fold(None, |first, name| Ok(first.or(self.take(name)?)))
    }

    pub fn require<T: Deserialize<'a>>(&mut self, name: &str) -> Result<T> {
        self.take(name)?.ok_or_else(|| self.error(name, "it is required"))
    }

    pub fn flag(&mut self, name: &str) -> Result<bool> {
        Ok(self.take(name)?.unwrap_or(false))
    }

    /// The `type` of a tagged object.
    pub fn kind(&mut self, default: &str) -> Result<String> {
        Ok(self.take("type")?.unwrap_or_else(|| default.into()))
    }

    pub fn count(&mut self, name: &str, least: usize, most: usize) -> Result<Option<usize>> {
        match self.take(name)? {
            Some(count) if count < least => {
                Err(self.error(name, format_args!("it must be at least {least}")))
            }
            Some(count) if count > most => {
                Err(self.error(name, format_args!("it must be at most {most}")))
            }
            count => Ok(count),
        }
    }

    /// A count for which -1 means no limit, which is given as `usize::MAX`.
    pub fn limit(&mut self, name: &str, least: usize) -> Result<Option<usize>> {
        if self.peek(name) == Some("-1") {
            self.values.remove(name);
            return Ok(Some(usize::MAX));
        }
        self.count(name, least, usize::MAX)
    }

    /// The fields of an object within this one. An absent object has none.
    pub fn object(&mut self, name: &str) -> Result<Self> {
        match self.values.remove(name) {
            Some(object) => Self::of(self.path_of(name), object),
            None => Ok(Self::new(self.path_of(name), BTreeMap::new())),
        }
    }

    /// The objects of a list. An absent list has none.
    pub fn objects(&mut self, name: &str) -> Result<impl Iterator<Item = Result<Self>> + use<'a>> {
        let (path, list) = (self.path_of(name), self.take::<Vec<&RawValue>>(name)?);
        let objects = list.into_iter().flatten().enumerate();
        Ok(objects.map(move |(index, object)| Self::of(format!("{path}[{index}]"), object)))
    }

    /// A string, or a list of parts, whose texts are joined by newlines.
    pub fn text(
        &mut self,
        name: &str,
        mut text_of: impl FnMut(Self) -> Result<Option<String>>,
    ) -> Result<String> {
        if self.is_string(name) {
            return self.require(name);
        }
        let texts = self.objects(name)?.filter_map(|part| part.and_then(&mut text_of).transpose());
        Ok(texts.collect::<Result<Vec<_>>>()?.join("\n"))
    }

    /// Refuses a field that is larger than `most` bytes.
    pub fn bound(&self, name: &str, most: usize) -> Result<()> {
        match self.peek(name).map_or(0, str::len) {
            bytes if bytes <= most => Ok(()),
            bytes => {
                Err(self.error(name, format!("it has {bytes} bytes, above the limit of {most}")))
            }
        }
    }

    /// The fields that nothing has read, by their paths.
    pub fn rest(&self) -> impl Iterator<Item = (String, &'a RawValue)> {
        self.values.iter().map(|(name, &value)| (self.path_of(name), value))
    }
}
