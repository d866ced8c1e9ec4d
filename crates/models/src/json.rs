//! Typed access to a configuration in JSON, with errors that name the key.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::{Error, Result};

/// A JSON object, in which null is the same as absent.
#[derive(Clone, Copy)]
pub struct Object<'a>(pub &'a Value);

impl Object<'_> {
    pub fn get<T: DeserializeOwned>(self, key: &str) -> Result<Option<T>> {
        Option::deserialize(&self.0[key])
            .map_err(|error| Error::Config(format!("`{key}`: {error}")))
    }

    pub fn require<T: DeserializeOwned>(self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| Error::Config(format!("it lacks `{key}`")))
    }

    pub fn flag(self, key: &str) -> Result<bool> {
        Ok(self.get(key)?.unwrap_or(false))
    }

    /// Refuses any value but the usual one.
    pub fn insist(self, key: &str, usual: Value) -> Result<()> {
        let given = &self.0[key];
        let same_number = given.is_number() && given.as_f64() == usual.as_f64();
        let fine = given.is_null() || *given == usual || same_number;
        if fine { Ok(()) } else { Err(Error::unsupported(key, given)) }
    }
}
