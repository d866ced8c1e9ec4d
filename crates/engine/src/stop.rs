//! Stop strings, matched on text so that they are found across tokens and inside them.

/// Passes a stream of text through until a stop string appears.
#[derive(Clone, Debug, Default)]
pub struct StopStrings {
    strings: Vec<String>,
    /// The end of the text so far, if it could be the start of a stop string.
    withheld: String,
    stopped: bool,
}

impl StopStrings {
    /// An empty string never matches.
    pub fn new(strings: &[String]) -> Self {
        let strings = strings.iter().filter(|string| !string.is_empty()).cloned().collect();
        Self { strings, ..Self::default() }
    }

    /// Takes more text, and returns what is now known to come before any stop string. The first
    /// string to be complete counts, so the result does not depend on how the text is cut.
    pub fn push(&mut self, text: &str) -> String {
        if self.stopped {
            return String::new();
        }
        let mut text = std::mem::take(&mut self.withheld) + text;
        let matches = self.strings.iter().filter_map(|string| {
            text.find(string.as_str()).map(|start| (start + string.len(), start))
        });
        if let Some((_, start)) = matches.min() {
            self.stopped = true;
            text.truncate(start);
            return text;
        }
        let could_start =
            |&at: &usize| self.strings.iter().any(|stop| stop.starts_with(&text[at..]));
        if let Some(at) = text.char_indices().map(|(at, _)| at).find(could_start) {
            self.withheld = text.split_off(at);
        }
        text
    }

    /// Whether a stop string has appeared.
    pub fn stopped(&self) -> bool {
        self.stopped
    }

    /// What was withheld, once the text has ended for another reason.
    pub fn finish(&mut self) -> String {
        std::mem::take(&mut self.withheld)
    }
}
