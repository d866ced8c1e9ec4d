//! Escapes control tokens in messages, so that a user's text cannot inject them into the prompt.
//!
//! Before the template runs, a sentinel is inserted into each spelling of a control token. Control
//! tokens are matched on the escaped text, so only those that the template wrote are found. The
//! sentinels are removed before the remaining text is tokenised.

use std::collections::HashSet;

use serde_json::Value;
use tokenizers::{NormalizedString, Normalizer, NormalizerWrapper};

use super::added::STANDARD_NAMES;
use crate::{Chat, Error, Result, Template};

/// The spellings of a vocabulary's control tokens.
pub struct ControlTokens {
    sorted: Vec<String>,
}

impl ControlTokens {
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

    /// The spellings with which `text` starts.
    pub fn at_start<'a>(&self, text: &'a str) -> impl Iterator<Item = &'a str> {
        let starts = text.char_indices().map(|(at, char)| &text[..at + char.len_utf8()]);
        let possible = starts
            .take_while(|start| self.first_from(start).is_some_and(|it| it.starts_with(start)));
        possible.filter(|start| self.has(start))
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

/// A chat's text, in which the spellings of control tokens that came from the chat are escaped.
pub struct Rendering<'a> {
    pub escaped: String,
    pub escaper: Escaper<'a>,
}

impl<'a> Rendering<'a> {
    pub fn new(template: &Template, chat: &Chat, controls: &'a ControlTokens) -> Result<Self> {
        match template.render_normalised(chat) {
            Ok(text) => {
                let escaper = Escaper::absent_from(&text, controls);
                Ok(Self { escaped: escaper.render(template, chat, &text)?, escaper })
            }
            // gpt-oss's template refuses replies that spell its markers. Escaped, they are only
            // text.
            Err(refusal @ Error::Refused(_)) => {
                let escaper = Escaper::absent_from(&chat.given_text(), controls);
                let escaped = Some(escaper.chat(chat, &[])).filter(|escaped| escaped != chat);
                let escaped = escaped.and_then(|chat| template.render_normalised(&chat).ok());
                Ok(Self { escaped: escaped.ok_or(refusal)?, escaper })
            }
            Err(error) => Err(error),
        }
    }
}

/// A spelling that stays unescaped in assistant messages, and how many times in each string.
type Exemption<'a> = (&'a str, usize);

pub struct Escaper<'a> {
    /// Plain ASCII without letters, so that JSON or HTML escaping and changes of case preserve it.
    sentinel: String,
    controls: &'a ControlTokens,
}

impl<'a> Escaper<'a> {
    /// An escaper whose sentinel does not occur in `text`.
    pub fn absent_from(text: &str, controls: &'a ControlTokens) -> Self {
        let number = |rest: &str| rest.split_once('^')?.0.parse().ok();
        let taken: HashSet<usize> = text.split('~').filter_map(number).collect();
        let free = (0..).find(|number| !taken.contains(number)).unwrap_or(0);
        Self { sentinel: format!("~{free}^"), controls }
    }

    pub fn text(&self, text: &str) -> String {
        let mut escaped = String::with_capacity(text.len());
        // A template may trim the text before it joins more to it.
        let trimmed = text.trim_end();
        for (at, char) in text.char_indices() {
            escaped.push(char);
            if self.controls.may_start(trimmed.get(at..).unwrap_or("")) {
                escaped.push_str(&self.sentinel);
            }
        }
        escaped
    }

    /// Renders `chat` with escapes. `text` is its rendering without them.
    ///
    /// A template may search earlier replies for a control token, for example to cut off reasoning
    /// at `</think>`. Only the occurrences that it needs to find are then left unescaped.
    fn render(&self, template: &Template, chat: &Chat, text: &str) -> Result<String> {
        let render = |exempt: &[Exemption]| template.render_normalised(&self.chat(chat, exempt));
        if self.chat(chat, &[]) == *chat {
            return Ok(text.into());
        }
        if let Some(escaped) = render(&[]).ok().filter(|escaped| self.remove(escaped) == text) {
            return Ok(escaped);
        }
        let mut exempt: Vec<_> = self.sought(template, chat).map(|it| (it, usize::MAX)).collect();
        let mut escaped = render(&exempt)?;
        let text = self.remove(&escaped);
        for index in 0..exempt.len() {
            for count in [0, 1, usize::MAX] {
                exempt[index].1 = count;
                if let Some(same) = render(&exempt).ok().filter(|it| self.remove(it) == text) {
                    escaped = same;
                    break;
                }
            }
        }
        Ok(escaped)
    }

    /// The spellings that are in an assistant message, and that the template could look for.
    fn sought(&self, template: &Template, chat: &Chat) -> impl Iterator<Item = &'a str> {
        let replies = chat.messages.iter().filter(|message| message["role"] == "assistant");
        let replies: String = replies.map(Value::to_string).collect();
        let spellings = self.controls.sorted.iter().map(String::as_str);
        spellings.filter(move |&spelling| {
            let is_named = |(name, value): (&String, &Value)| {
                STANDARD_NAMES.contains(&name.as_str()) && value == spelling
            };
            (template.mentions(spelling) || chat.variables.iter().any(is_named))
                && replies.contains(spelling)
        })
    }

    /// Escapes the messages, the tools, and the variables that name no token.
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

    /// The parts between exempt spellings are escaped separately, since the template may join them.
    fn text_except(&self, text: &str, exempt: &[Exemption]) -> String {
        let [(spelling, count), others @ ..] = exempt else { return self.text(text) };
        let parts = text.splitn(count.saturating_add(1), spelling);
        Vec::from_iter(parts.map(|part| self.text_except(part, others))).join(spelling)
    }

    pub fn remove(&self, escaped: &str) -> String {
        escaped.replace(&self.sentinel, "")
    }
}

/// A normaliser that removes the sentinels, and then applies the vocabulary's own normaliser.
pub struct Unescape<'a> {
    pub escaper: Option<&'a Escaper<'a>>,
    pub then: Option<&'a NormalizerWrapper>,
}

impl Normalizer for Unescape<'_> {
    fn normalize(&self, text: &mut NormalizedString) -> tokenizers::Result<()> {
        if let Some(escaper) = self.escaper.filter(|escaper| text.get().contains(&escaper.sentinel))
        {
            text.replace(&escaper.sentinel, "")?;
        }
        self.then.map_or(Ok(()), |normalizer| normalizer.normalize(text))
    }
}
