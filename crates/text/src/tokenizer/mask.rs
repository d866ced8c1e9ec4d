//! Keeps the spellings of control tokens as text.
//!
//! A marker goes inside each spelling before the template runs. Control tokens are matched on the
//! marked text, so only those that the template wrote are found, and the markers come out again
//! before anything else is tokenised.

use std::collections::HashSet;

use serde_json::Value;
use tokenizers::{NormalizedString, Normalizer, NormalizerWrapper};

use crate::Chat;

/// The spellings of a vocabulary's control tokens.
pub struct Controls {
    sorted: Vec<String>,
}

impl Controls {
    pub fn new(spellings: impl Iterator<Item = String>) -> Self {
        let mut sorted = spellings.collect::<Vec<_>>();
        sorted.sort_unstable();
        Self { sorted }
    }

    pub fn has(&self, spelling: &str) -> bool {
        self.first_from(spelling) == Some(spelling)
    }

    fn first_from(&self, text: &str) -> Option<&str> {
        self.sorted.get(self.sorted.partition_point(|other| &**other < text)).map(String::as_str)
    }

    /// Whether `text` starts with a spelling, or could once a template has joined more to it.
    fn may_start(&self, text: &str) -> bool {
        for end in text.char_indices().map(|(at, char)| at + char.len_utf8()) {
            match self.first_from(&text[..end]) {
                Some(spelling) if spelling == &text[..end] => return true,
                Some(spelling) if spelling.starts_with(&text[..end]) => {}
                _ => return false,
            }
        }
        !text.is_empty()
    }
}

pub struct Mask<'a> {
    /// Plain ASCII without letters, so that escaping and changes of case leave it alone.
    marker: String,
    controls: &'a Controls,
}

impl<'a> Mask<'a> {
    /// A mask whose marker cannot be mistaken for a part of `text`.
    pub fn absent_from(text: &str, controls: &'a Controls) -> Self {
        let number = |rest: &str| rest.split_once('^')?.0.parse().ok();
        let taken: HashSet<usize> = text.split('~').filter_map(number).collect();
        let free = (0..).find(|number| !taken.contains(number)).unwrap_or(0);
        Self { marker: format!("~{free}^"), controls }
    }

    pub fn text(&self, text: &str) -> String {
        let mut masked = String::with_capacity(text.len());
        // A template may trim the text before it joins more to it.
        let trimmed = text.trim_end();
        for (at, char) in text.char_indices() {
            masked.push(char);
            if self.controls.may_start(trimmed.get(at..).unwrap_or("")) {
                masked.push_str(&self.marker);
            }
        }
        masked
    }

    /// Masks the tools, the variables that name no token, and the messages of the chosen roles.
    pub fn chat(&self, chat: &Chat, chosen: impl Fn(&str) -> bool) -> Chat {
        let message = |message: &Value| match message["role"].as_str() {
            Some(role) if !chosen(role) => message.clone(),
            _ => self.json(message),
        };
        let variable = |(name, value): (&String, &Value)| {
            (name.clone(), if name.ends_with("_token") { value.clone() } else { self.json(value) })
        };
        Chat {
            messages: chat.messages.iter().map(message).collect(),
            tools: chat.tools.iter().map(|tool| self.json(tool)).collect(),
            add_generation_prompt: chat.add_generation_prompt,
            variables: chat.variables.iter().map(variable).collect(),
        }
    }

    fn json(&self, value: &Value) -> Value {
        match value {
            Value::String(text) => self.text(text).into(),
            Value::Array(items) => items.iter().map(|item| self.json(item)).collect(),
            Value::Object(fields) => {
                fields.iter().map(|(key, value)| (self.text(key), self.json(value))).collect()
            }
            other => other.clone(),
        }
    }

    pub fn remove(&self, masked: &str) -> String {
        masked.replace(&self.marker, "")
    }
}

/// Removes a mask's markers, then normalises as the vocabulary asks.
pub struct Unmask<'a> {
    pub mask: Option<&'a Mask<'a>>,
    pub then: Option<&'a NormalizerWrapper>,
}

impl Normalizer for Unmask<'_> {
    fn normalize(&self, text: &mut NormalizedString) -> tokenizers::Result<()> {
        if let Some(mask) = self.mask.filter(|mask| text.get().contains(&mask.marker)) {
            text.replace(&mask.marker, "")?;
        }
        self.then.map_or(Ok(()), |normalizer| normalizer.normalize(text))
    }
}
