//! The record of what a family has read, from which any kind of file can be written.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::rope::RopeTables;
use super::{FileKind, Key, Unit, Values};
use crate::layers::Rope;

/// The settings that a family has read, independent of the kind of file.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    pub(super) list: Vec<Setting>,
    pub(super) ropes: Option<RopeTables>,
}

#[derive(Clone, Debug)]
pub(super) struct Setting {
    pub(super) key: Key,
    pub(super) value: Value,
    /// Whether the family assumes this value where a file is silent.
    pub(super) is_default: bool,
}

impl Settings {
    /// The value of a key that was read.
    pub fn get<T: DeserializeOwned>(&self, key: Key) -> Option<T> {
        T::deserialize(&self.list.iter().find(|setting| setting.key == key)?.value).ok()
    }

    /// Replaces the value of a key.
    pub fn replace(&mut self, key: Key, value: impl Serialize) {
        self.set(Setting { key, value: json!(value), is_default: false });
    }

    /// The RoPE table of full-attention layers.
    pub fn rope(&self) -> Option<&Rope> {
        self.ropes.as_ref().map(|tables| &tables.full)
    }

    /// Every setting that a file of this kind has a name for.
    pub fn all_in(&self, kind: FileKind) -> Values {
        self.values_in(kind, |_| true)
    }

    /// The same without those that have their default, which a reader assumes anyway.
    pub fn stated_in(&self, kind: FileKind) -> Values {
        self.values_in(kind, |setting| !setting.is_default)
    }

    /// The settings that `copy` lacks or has otherwise, for a message.
    pub fn lost_in(&self, copy: &Self) -> Vec<String> {
        let is_lost = |it: &&Setting| match copy.get::<Value>(it.key) {
            Some(value) => value != it.value,
            None => !it.is_default && it.key.unit != Unit::Descriptive,
        };
        let lost = self.list.iter().filter(is_lost);
        lost.map(|it| format!("`{}` = {}", it.key.any_name(), it.value)).collect()
    }

    fn values_in(&self, kind: FileKind, wanted: impl Fn(&&Setting) -> bool) -> Values {
        let spelled = |Setting { key, value, .. }: &Setting| {
            Some((key.name(kind)?.into(), key.unit.write(kind, value)))
        };
        let mut values: Values = self.list.iter().filter(wanted).filter_map(spelled).collect();
        values.extend(self.ropes.iter().flat_map(|tables| tables.values_in(kind)));
        values.retain(|_, value| !value.is_null());
        values
    }

    pub(super) fn set(&mut self, setting: Setting) {
        match self.list.iter_mut().find(|earlier| earlier.key == setting.key) {
            Some(earlier) => *earlier = setting,
            None => self.list.push(setting),
        }
    }
}
