//! Reads a model's settings from any kind of file, and records what was read.
//!
//! A [`Key`] is one setting with its name in each kind of file. A family asks for keys, so it is
//! written once for all kinds, and [`Settings`] can write what it read to another kind.

mod gguf;
mod hybrid;
mod rope;
mod settings;
mod stretched_rope;
mod table;

use std::collections::HashSet;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use crate::{Error, Result};
pub use gguf::{LONG_ROPE_FACTORS, ROPE_FACTORS, add_mtp_block, to_metadata};
use settings::Setting;
pub use settings::Settings;
pub use table::*;

/// No real size comes near this, and a product of two sizes within it cannot overflow.
pub const MAX_SIZE: usize = 1 << 24;

/// The kinds of file that a model comes in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileKind {
    Checkpoint,
    Gguf,
    Cmf,
}

/// A file's settings, by that file's names.
pub type Values = Map<String, Value>;

/// The settings of one model's files.
pub struct Keys {
    kind: FileKind,
    /// What the file puts before each name: in GGUF, the architecture and a dot.
    prefix: String,
    values: Values,
    /// A GGUF file is refused for a key that its family never asks for.
    from_gguf_file: bool,
    /// The name of the vision tower that the model is being traced with, if any.
    pub tower: Option<&'static str>,
    asked: HashSet<String>,
    settings: Settings,
}

impl Keys {
    /// Those of config.json. `defaults` is a JSON object with transformers' values for the keys
    /// that a file may leave out. A null in the file is kept, as it is there. A multimodal model's
    /// keys are those of its `text_config`, and the few that concern the whole model.
    pub fn of_checkpoint(config: &Value, defaults: &str) -> Self {
        let mut values: Values = serde_json::from_str(defaults).expect("defaults are JSON");
        values.extend(
            config["text_config"].as_object().or(config.as_object()).cloned().unwrap_or_default(),
        );
        for name in ["model_type", "tie_word_embeddings", "vision_config"] {
            values.extend(config.get(name).map(|value| (name.into(), value.clone())));
        }
        Self::new(FileKind::Checkpoint, "", values)
    }

    /// Those of a CMF header's `arch`. A member of a nested object is called `moe.top_k`.
    pub fn of_cmf(arch: &Value) -> Self {
        let mut values = arch.as_object().cloned().unwrap_or_default();
        for (outer, value) in arch.as_object().into_iter().flatten() {
            let members = value.as_object().into_iter().flatten();
            values
                .extend(members.map(|(inner, value)| (format!("{outer}.{inner}"), value.clone())));
        }
        Self::new(FileKind::Cmf, "", values)
    }

    pub fn new(kind: FileKind, prefix: &str, values: Values) -> Self {
        let (asked, settings) = Default::default();
        let (prefix, from_gguf_file, tower) = (prefix.into(), false, None);
        Self { kind, prefix, values, from_gguf_file, tower, asked, settings }
    }

    pub fn kind(&self) -> FileKind {
        self.kind
    }

    /// A setting that the file must have.
    pub fn require<T: Serialize + DeserializeOwned>(&mut self, key: Key) -> Result<T> {
        let name = key.name(self.kind).unwrap_or(key.any_name());
        let value = self.peek(key)?.ok_or_else(|| self.lacks(name))?;
        Ok(self.record(key, value))
    }

    /// A setting, or `default` if the file has none.
    pub fn or<T: Serialize + DeserializeOwned + PartialEq>(
        &mut self,
        key: Key,
        default: T,
    ) -> Result<T> {
        let given = self.peek(key)?.filter(|given| *given != default);
        let (is_default, value) = (given.is_none(), given.unwrap_or(default));
        self.settings.set(Setting { key, value: json!(value), is_default });
        Ok(value)
    }

    /// The same, for a setting that converted files must state even if it has its default.
    pub fn stated_or<T: Serialize + DeserializeOwned>(
        &mut self,
        key: Key,
        default: T,
    ) -> Result<T> {
        let value = self.peek(key)?.unwrap_or(default);
        Ok(self.record(key, value))
    }

    /// A required setting that counts something.
    pub fn count(&mut self, key: Key, what: &str, max: usize) -> Result<usize> {
        within(what, self.require(key)?, max)
    }

    /// Records a setting that was worked out and not read.
    pub fn record<T: Serialize>(&mut self, key: Key, value: T) -> T {
        self.settings.set(Setting { key, value: json!(value), is_default: false });
        value
    }

    pub fn recorded<T: DeserializeOwned>(&self, key: Key) -> Option<T> {
        self.settings.get(key)
    }

    pub fn has_recorded(&self, key: Key) -> bool {
        self.settings.get::<Value>(key).is_some()
    }

    /// A setting, without recording it.
    pub fn peek<T: DeserializeOwned>(&mut self, key: Key) -> Result<Option<T>> {
        let Some(name) = key.name(self.kind) else { return Ok(None) };
        let Some(value) = self.named::<Value>(name)? else { return Ok(None) };
        let value =
            key.unit.read(self.kind, value).map_err(|word| Error::unsupported(name, word))?;
        self.typed(name, value)
    }

    /// A key that only config.json has, or `otherwise`. It is not recorded: use it for what other
    /// kinds of file say in another way, such as by which tensors they have.
    pub fn config_or<T: DeserializeOwned>(&mut self, name: &str, otherwise: T) -> Result<T> {
        let given = if self.kind == FileKind::Checkpoint { self.named(name)? } else { None };
        Ok(given.unwrap_or(otherwise))
    }

    /// Drops a key of config.json that this family's class in transformers never reads.
    pub fn ignore_in_config(&mut self, name: &str) {
        if self.kind == FileKind::Checkpoint {
            self.values.remove(name);
        }
    }

    /// Accepts a key of any kind of file that plays no part in this model.
    pub fn ignore(&mut self, name: &str) {
        self.values.remove(name);
    }

    /// Gives the file's key `name` this value, for a family that must first bring its settings into
    /// the usual form. A name that only another kind of file has is never read.
    pub fn replace(&mut self, name: &str, value: impl Into<Value>) {
        self.asked.insert(name.into());
        self.values.insert(name.into(), value.into());
    }

    /// The same, but only if the key is absent or null.
    pub fn assume(&mut self, name: &str, value: impl Into<Value>) {
        if !self.has(name) {
            self.replace(name, value);
        }
    }

    /// Reads the key `other`, if the file has it, as the key `name`.
    pub fn rename(&mut self, other: &str, name: &str) {
        if let Some(value) = self.values.remove(other) {
            self.values.insert(name.into(), value);
        }
    }

    pub fn has(&self, name: &str) -> bool {
        self.values.get(name).is_some_and(|value| !value.is_null())
    }

    /// A value by the file's own name for it. Null is the same as absent.
    pub fn named<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        self.asked.insert(name.into());
        self.typed(name, self.values.get(name).cloned().unwrap_or_default())
    }

    /// Refuses any value of the file's key `name` but one.
    pub fn insist(&mut self, name: &str, supported: impl Into<Value>) -> Result<()> {
        let supported = supported.into();
        let is_other = |given: &Value| match given.as_f64() {
            Some(number) => Some(number) != supported.as_f64(),
            None => *given != supported,
        };
        let other = self.named(name)?.filter(is_other);
        other.map_or(Ok(()), |given| Err(Error::unsupported(name, given)))
    }

    /// A flag for each layer, without recording it. A file lists them, or gives the length of a
    /// cycle whose last layer alone is off.
    pub fn per_layer(&mut self, key: Key, layers: usize) -> Result<Option<Vec<bool>>> {
        let Some(value) = self.peek::<Value>(key)? else { return Ok(None) };
        if let Some(period) = value.as_u64() {
            return Ok(Some(all_but_every(period as usize, layers)));
        }
        self.list(key, value, layers).map(Some)
    }

    /// A required size for each layer, without recording it. A file lists them, or gives one for all.
    pub fn per_layer_sizes(&mut self, key: Key, layers: usize) -> Result<Vec<usize>> {
        let value: Value =
            self.peek(key)?.ok_or_else(|| self.lacks(key.name(self.kind).unwrap_or_default()))?;
        self.list(key, if value.is_array() { value } else { json!(vec![value; layers]) }, layers)
    }

    /// Records a size for each layer: as one number if all are the same.
    pub fn record_per_layer(&mut self, key: Key, sizes: &[usize]) {
        let is_uniform = sizes.iter().all(|&size| size == sizes[0]);
        self.record(key, if is_uniform { json!(sizes[0]) } else { json!(sizes) });
    }

    /// Each layer's sliding window. `default` has a flag for each layer, which says whether it
    /// slides where the file has a window and no pattern.
    pub fn windows(&mut self, default: Vec<bool>) -> Result<Vec<Option<usize>>> {
        let sliding = self.per_layer(SLIDING_LAYERS, default.len())?.unwrap_or(default);
        self.windows_of(sliding)
    }

    /// The file's window for each of the layers that are flagged.
    pub fn windows_of(&mut self, sliding: Vec<bool>) -> Result<Vec<Option<usize>>> {
        let window = self.peek(WINDOW)?.filter(|&window| window > 0 && sliding.contains(&true));
        if let Some(window) = window {
            self.record(WINDOW, within("window", window, MAX_SIZE)?);
            self.record(SLIDING_LAYERS, &sliding);
        }
        Ok(sliding.into_iter().map(|slides| window.filter(|_| slides)).collect())
    }

    /// What was read, once nothing that could change the logits is left unread.
    pub fn finish(self) -> Result<Settings> {
        if self.from_gguf_file {
            self.refuse_unread_gguf_keys()?;
        }
        Ok(self.settings)
    }

    /// The first `layers` items of a list. Any further ones are for multi-token prediction.
    fn list<T: DeserializeOwned>(&self, key: Key, value: Value, layers: usize) -> Result<Vec<T>> {
        let name = key.name(self.kind).unwrap_or_default();
        let mut items: Vec<T> = self.typed(name, value)?.unwrap_or_default();
        if items.len() < layers {
            return Err(Error::Config(format!("`{name}` lists only {} layers", items.len())));
        }
        items.truncate(layers);
        Ok(items)
    }

    fn typed<T: DeserializeOwned>(&self, name: &str, value: Value) -> Result<Option<T>> {
        serde_json::from_value(value)
            .map_err(|error| Error::Config(format!("`{}{name}`: {error}", self.prefix)))
    }

    fn lacks(&self, name: &str) -> Error {
        Error::Config(format!("it lacks `{}{name}`", self.prefix))
    }
}

/// A flag for each layer that is off in the last of every `period`. With a period of 0, all are on.
pub fn all_but_every(period: usize, layers: usize) -> Vec<bool> {
    (1..=layers).map(|number| !number.is_multiple_of(period)).collect()
}

/// Checks that a size is from 1 to `max`.
pub fn within(what: &str, size: usize, max: usize) -> Result<usize> {
    if (1..=max).contains(&size) {
        return Ok(size);
    }
    Err(Error::Config(format!("its {what} is {size}, not from 1 to {max}")))
}
