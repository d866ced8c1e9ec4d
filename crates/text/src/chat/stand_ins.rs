//! Carries our own text through a template and past the escaping of control tokens.
//!
//! A call that we write into a message's content must have real control tokens, while the spellings
//! in all other content stay text. So each such piece is replaced by one character that the chat
//! does not have, and put back after rendering.

use std::collections::HashSet;

use crate::{Chat, Error, Result, Tokenizer};

/// More than any syntax has pieces.
const COUNT: usize = 32;

/// No character from here on is assigned, apart from tags and private use.
const FIRST: char = '\u{40000}';

pub struct StandIns<'a> {
    tokenizer: &'a Tokenizer,
    /// The first marks the end of a message that is continued. Each of the others is for a piece.
    chars: Vec<char>,
    pieces: Vec<&'static str>,
    /// One for each picture.
    pub pictures: Vec<char>,
}

impl<'a> StandIns<'a> {
    pub fn absent_from(chat: &Chat, pictures: usize, tokenizer: &'a Tokenizer) -> Result<Self> {
        let taken: HashSet<_> = chat.given_text().chars().filter(|&char| char >= FIRST).collect();
        let mut chars: Vec<_> = (FIRST..=char::MAX)
            .filter(|char| !taken.contains(char))
            .take(COUNT + pictures)
            .collect();
        if chars.len() < COUNT + pictures {
            return Err(Error::request("messages", "they use up all unassigned characters"));
        }
        Ok(Self { tokenizer, pictures: chars.split_off(COUNT), chars, pieces: vec![] })
    }

    pub fn end_mark(&self) -> char {
        self.chars[0]
    }

    /// What to write for a piece of a syntax.
    pub fn hold(&mut self, piece: &'static str) -> String {
        if self.tokenizer.control_spellings_in(piece).next().is_none() {
            return piece.into();
        }
        let index = self.pieces.iter().position(|&known| known == piece).unwrap_or_else(|| {
            self.pieces.push(piece);
            self.pieces.len() - 1
        });
        self.chars[1 + index].into()
    }

    pub fn restore(&self, rendering: String) -> String {
        let pairs = self.chars[1..].iter().zip(&self.pieces);
        pairs.fold(rendering, |text, (&char, piece)| text.replace(char, piece))
    }
}
