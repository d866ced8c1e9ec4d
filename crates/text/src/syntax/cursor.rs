//! Matches markers in a text that is still arriving.
//!
//! Every match is decided by the text alone: while more text could change the answer, it is
//! [`Miss::NotYet`]. A parser that is built on this gives the same result however its text is cut.

/// The longest name, id or key.
const MAX_WORD_BYTES: usize = 256;

/// Why there is no match.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Miss {
    No,
    /// The text so far is too short to tell.
    NotYet,
}

pub type Scan<T> = Result<T, Miss>;

/// The first alternative that matches, unless an earlier one still might.
pub fn first_of<T>(alternatives: impl IntoIterator<Item = Scan<T>>) -> Scan<T> {
    alternatives.into_iter().find(|it| !matches!(it, Err(Miss::No))).unwrap_or(Err(Miss::No))
}

/// A place in a text.
#[derive(Clone, Copy, Debug)]
pub struct Cursor<'a> {
    /// The text from here on.
    pub rest: &'a str,
    /// Whether no more text will come.
    pub is_final: bool,
    /// What the last `$name` or `$key` matched.
    pub word: &'a str,
}

impl<'a> Cursor<'a> {
    pub fn new(rest: &'a str, is_final: bool) -> Self {
        Self { rest, is_final, word: "" }
    }

    /// The outcome of a match that needs more text than there is.
    pub fn out_of_text(self) -> Miss {
        if self.is_final { Miss::No } else { Miss::NotYet }
    }

    pub fn skip(self, bytes: usize) -> Self {
        Self { rest: &self.rest[bytes..], ..self }
    }

    pub fn skip_space(self) -> Self {
        Self { rest: self.rest.trim_start(), ..self }
    }

    /// The next character, and the place after it.
    pub fn char(self) -> Scan<(char, Self)> {
        let char = self.rest.chars().next().ok_or(self.out_of_text())?;
        Ok((char, self.skip(char.len_utf8())))
    }

    /// Matches the end of the text, after any white space.
    pub fn end(self) -> Scan<Self> {
        match self.skip_space() {
            end @ Self { rest: "", is_final: true, .. } => Ok(end),
            Self { rest: "", .. } => Err(Miss::NotYet),
            _ => Err(Miss::No),
        }
    }

    pub fn exact(self, marker: &str) -> Scan<Self> {
        match self.rest.strip_prefix(marker) {
            Some(rest) => Ok(Self { rest, ..self }),
            None if marker.starts_with(self.rest) => Err(self.out_of_text()),
            None => Err(Miss::No),
        }
    }

    /// Moves past `marker` if it is next.
    pub fn optional(self, marker: &str) -> Scan<Self> {
        first_of([self.exact(marker), Ok(self)])
    }

    /// Matches one or more characters of a kind, and keeps them as the word.
    pub fn word_of(self, belongs: impl Fn(char) -> bool) -> Scan<Self> {
        let mut chars = self.rest.char_indices();
        let end = chars.find(|&(at, char)| at > MAX_WORD_BYTES || !belongs(char)).map(|(at, _)| at);
        match end.or(self.is_final.then_some(self.rest.len())).ok_or(Miss::NotYet)? {
            end @ 1..=MAX_WORD_BYTES => Ok(Self { word: &self.rest[..end], ..self.skip(end) }),
            _ => Err(Miss::No),
        }
    }

    /// Matches a pattern, in which `$name`, `$id` and `$key` stand for a word. Models are loose
    /// with white space, so the text may have any amount, or none: before the pattern, wherever the
    /// pattern has some, and around JSON's punctuation.
    pub fn pattern(mut self, pattern: &str) -> Scan<Self> {
        let is_punctuation = |char| "{},:".contains(char);
        let (mut pattern, mut takes_space) = (pattern.trim(), true);
        while let Some(wanted) = pattern.chars().next() {
            if takes_space || is_punctuation(wanted) {
                self = self.skip_space();
            }
            takes_space = wanted.is_whitespace() || is_punctuation(wanted);
            if let Some(rest) = pattern.strip_prefix("$name") {
                (self, pattern) = (self.word_of(is_in_name)?, rest);
            } else if let Some(rest) = pattern.strip_prefix("$id") {
                (self, pattern) = (Self { word: self.word, ..self.word_of(is_in_name)? }, rest);
            } else if let Some(rest) = pattern.strip_prefix("$key") {
                (self, pattern) =
                    (self.word_of(|char| char != '\n' && !rest.starts_with(char))?, rest);
            } else {
                let (char, rest) = pattern.split_at(wanted.len_utf8());
                (self, pattern) =
                    (if wanted.is_whitespace() { self } else { self.exact(char)? }, rest);
            }
        }
        Ok(self)
    }

    /// Matches the first of several patterns that fits.
    pub fn any(self, patterns: &[&str]) -> Scan<Self> {
        first_of(patterns.iter().map(|pattern| self.pattern(pattern)))
    }
}

fn is_in_name(char: char) -> bool {
    char.is_ascii_alphanumeric() || "_-./".contains(char)
}
