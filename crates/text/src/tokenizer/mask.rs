//! Keeps the spellings of control tokens as text.
//!
//! A marker goes inside each spelling before the template runs. Control tokens are matched on the
//! marked text, so only those that the template wrote are found, and the markers come out again
//! before anything else is tokenised.

use std::collections::HashSet;

use serde_json::Value;
use tokenizers::{NormalizedString, Normalizer, NormalizerWrapper};

use super::added::STANDARD_NAMES;
use crate::{Chat, Result, Template};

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

/// A spelling that stays unmasked in assistant messages, and how often in each of their strings.
type Exemption<'a> = (&'a str, usize);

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

    /// Renders `chat` masked. `text` is what it renders to unmasked.
    ///
    /// A template may look for a control token in what the model wrote, as those do that cut earlier
    /// reasoning off at `</think>`. Only what it needs to find is then left unmasked.
    pub fn render(&self, template: &Template, chat: &Chat, text: &str) -> Result<String> {
        let render = |exempt: &[Exemption]| template.render_normalised(&self.chat(chat, exempt));
        if self.chat(chat, &[]) == *chat {
            return Ok(text.into());
        }
        if let Some(masked) = render(&[]).ok().filter(|masked| self.remove(masked) == text) {
            return Ok(masked);
        }
        let mut exempt: Vec<_> = self.sought(template, chat).map(|it| (it, usize::MAX)).collect();
        let mut masked = render(&exempt)?;
        let text = self.remove(&masked);
        for index in 0..exempt.len() {
            for count in [0, 1, usize::MAX] {
                exempt[index].1 = count;
                if let Some(same) = render(&exempt).ok().filter(|it| self.remove(it) == text) {
                    masked = same;
                    break;
                }
            }
        }
        Ok(masked)
    }

    /// The spellings that are in an assistant message, and that the template could look for.
    fn sought(&self, template: &Template, chat: &Chat) -> impl Iterator<Item = &'a str> {
        let answers = chat.messages.iter().filter(|message| message["role"] == "assistant");
        let answers: String = answers.map(Value::to_string).collect();
        let spellings = self.controls.sorted.iter().map(String::as_str);
        spellings.filter(move |&spelling| {
            let is_named = |(name, value): (&String, &Value)| {
                STANDARD_NAMES.contains(&name.as_str()) && value == spelling
            };
            (template.mentions(spelling) || chat.variables.iter().any(is_named))
                && answers.contains(spelling)
        })
    }

    /// Masks the messages, the tools, and the variables that name no token.
    fn chat(&self, chat: &Chat, exempt: &[Exemption]) -> Chat {
        let message = |message: &Value| {
            self.json(message, if message["role"] == "assistant" { exempt } else { &[] })
        };
        let variable = |(name, value): (&String, &Value)| {
            let names_token = name.ends_with("_token");
            (name.clone(), if names_token { value.clone() } else { self.json(value, &[]) })
        };
        Chat {
            messages: chat.messages.iter().map(message).collect(),
            tools: chat.tools.iter().map(|tool| self.json(tool, &[])).collect(),
            add_generation_prompt: chat.add_generation_prompt,
            variables: chat.variables.iter().map(variable).collect(),
        }
    }

    fn json(&self, value: &Value, exempt: &[Exemption]) -> Value {
        match value {
            Value::String(text) => self.text_except(text, exempt).into(),
            Value::Array(items) => items.iter().map(|item| self.json(item, exempt)).collect(),
            Value::Object(fields) => fields
                .iter()
                .map(|(key, value)| (self.text(key), self.json(value, exempt)))
                .collect(),
            other => other.clone(),
        }
    }

    /// The parts between exempt spellings are masked one by one, since the template may join them.
    fn text_except(&self, text: &str, exempt: &[Exemption]) -> String {
        let [(spelling, count), others @ ..] = exempt else { return self.text(text) };
        let parts = text.splitn(count.saturating_add(1), spelling);
        Vec::from_iter(parts.map(|part| self.text_except(part, others))).join(spelling)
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
