//! Stop strings, matched on text so that they are found across tokens and inside them.

use std::ops::Range;

/// Passes a stream of text through until a stop string appears.
#[derive(Clone, Debug, Default)]
pub struct StopStrings {
    strings: Vec<String>,
    /// The longest suffix of the text so far that could be the start of a stop string.
    withheld: String,
    /// The parts of `withheld` that spell control tokens. They are matched, but never released.
    hidden: Vec<Range<usize>>,
    /// The index of the string that has appeared.
    matched: Option<usize>,
}

impl StopStrings {
    /// An empty string never matches.
    pub fn new(strings: &[String]) -> Self {
        let strings = strings.iter().filter(|string| !string.is_empty()).cloned().collect();
        Self { strings, ..Self::default() }
    }

    /// Whether there are no stop strings, so that all text passes through.
    pub fn is_empty(&self) -> bool {
        self.strings.is_empty()
    }

    /// Takes more text, and returns what is now known to come before any stop string. The first
    /// string to be complete counts, so the result does not depend on how the text is cut.
    pub fn push(&mut self, text: &str) -> String {
        if self.matched.is_some() {
            return String::new();
        }
        self.withheld += text;
        let text = &self.withheld;
        let matches = self.strings.iter().enumerate().filter_map(|(index, string)| {
            text.find(string.as_str()).map(|start| (start + string.len(), start, index))
        });
        if let Some((_, start, index)) = matches.min() {
            self.matched = Some(index);
            self.withheld.truncate(start);
            return self.finish();
        }
        let could_start =
            |&at: &usize| self.strings.iter().any(|stop| stop.starts_with(&text[at..]));
        let end = text.char_indices().map(|(at, _)| at).find(could_start);
        self.release(end.unwrap_or(text.len()))
    }

    /// Whether a stop string contains the whole spelling of a control token. Only such tokens go to
    /// [`Self::push_control`], so that a stop string like `_` is not found inside `<|fim_pad|>`.
    pub fn mentions(&self, spelling: &str) -> bool {
        self.strings.iter().any(|string| string.contains(spelling))
    }

    /// Like [`Self::push`], for the spelling of a control token, which is never returned as text.
    pub fn push_control(&mut self, spelling: &str) -> String {
        self.hidden.push(self.withheld.len()..self.withheld.len() + spelling.len());
        self.push(spelling)
    }

    /// Whether a stop string has appeared.
    pub fn stopped(&self) -> bool {
        self.matched.is_some()
    }

    /// The stop string that has appeared.
    pub fn matched(&self) -> Option<&str> {
        self.matched.map(|index| self.strings[index].as_str())
    }

    /// Releases the withheld text, when the reply has ended for another reason.
    pub fn finish(&mut self) -> String {
        self.release(self.withheld.len())
    }

    /// Removes the first `end` bytes of what is withheld, and returns those that are not hidden.
    fn release(&mut self, end: usize) -> String {
        let is_shown = |at: &usize| !self.hidden.iter().any(|range| range.contains(at));
        let shown = self.withheld[..end].char_indices().filter(|(at, _)| is_shown(at));
        let text = shown.map(|(_, char)| char).collect();
        self.withheld.drain(..end);
        self.hidden.retain_mut(|range| {
            *range = range.start.saturating_sub(end)..range.end.saturating_sub(end);
            range.end > 0
        });
        text
    }
}
