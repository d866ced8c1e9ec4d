//! The bytes that each token stands for.

use std::ops::Range;

use serde_json::{Value, json};
use tokenizers::AddedToken;

use super::damaged;
use super::pipeline::steps;
use crate::{Error, Result};

/// How a vocabulary writes bytes in the names of its tokens.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Alphabet {
    /// GPT-2's: one printable character for each byte.
    ByteLevel,
    /// Text as it is, but `▁` for a space and `<0xAB>` for a lone byte.
    SentencePiece,
}

/// A token's text in the vocabulary, and how to decode it.
#[derive(Clone, Copy)]
pub enum Name<'a> {
    Piece(&'a str),
    /// Added after training, and not in the alphabet.
    Literal(&'a str),
    Control,
}

pub struct TokenBytes {
    bytes: Vec<u8>,
    /// Where each token's bytes are.
    ranges: Vec<Range<usize>>,
    /// Whether encoding puts a space before the text.
    pub leading_space: bool,
}

impl TokenBytes {
    pub fn new<'a>(
        names: impl Iterator<Item = Name<'a>>,
        alphabet: Alphabet,
        leading_space: bool,
    ) -> Self {
        let (mut bytes, mut ranges) = (vec![], vec![]);
        for name in names {
            let start = bytes.len();
            match (name, alphabet) {
                (Name::Control, _) => {}
                (Name::Piece(name) | Name::Literal(name), Alphabet::SentencePiece) => {
                    match lone_byte(name) {
                        Some(byte) => bytes.push(byte),
                        None => bytes.extend(name.replace('▁', " ").bytes()),
                    }
                }
                (Name::Piece(name), _) if name.chars().all(|char| byte_of(char).is_some()) => {
                    bytes.extend(name.chars().filter_map(byte_of));
                }
                (Name::Piece(name) | Name::Literal(name), _) => bytes.extend(name.bytes()),
            }
            ranges.push(start..bytes.len());
        }
        Self { bytes, ranges, leading_space }
    }

    /// Builds the table for a pipeline from a `tokenizer.json`, whose decoder implies the alphabet.
    pub fn of(pipeline: &tokenizers::Tokenizer) -> Result<Self> {
        let decoder = serde_json::to_value(pipeline.get_decoder()).map_err(damaged)?;
        let step =
            |kind: &str| steps(&decoder, "decoders").into_iter().find(|it| it["type"] == kind);
        let alphabet = match (step("ByteLevel"), step("Metaspace").or(step("Replace"))) {
            (Some(_), _) => Alphabet::ByteLevel,
            (None, Some(_)) => Alphabet::SentencePiece,
            (None, None) => {
                let name = decoder["type"].as_str().unwrap_or("none").into();
                let known = "ByteLevel, Metaspace, Replace".into();
                return Err(Error::Unknown { what: "token decoder", name, known });
            }
        };
        let leading_space = step("Strip").is_some_and(|strip| strip["start"] != 0)
            || step("Metaspace").is_some_and(|metaspace| metaspace["prepend_scheme"] != "never");

        let (vocab, added) = (pipeline.get_vocab(true), pipeline.get_added_tokens_decoder());
        let count = vocab.values().max().map_or(0, |&id| id as usize + 1);
        if count > 2 * vocab.len() + 1024 {
            return Err(damaged(format!("it has {} tokens, but ids up to {count}", vocab.len())));
        }
        let mut names = vec![Name::Control; count];
        for (name, id) in &vocab {
            names[*id as usize] = match added.get(id) {
                Some(AddedToken { special: true, .. }) => Name::Control,
                Some(_) => Name::Literal(name),
                None => Name::Piece(name),
            };
        }
        Ok(Self::new(names.into_iter(), alphabet, leading_space))
    }

    pub fn len(&self) -> usize {
        self.ranges.len()
    }

    pub fn bytes(&self, id: u32) -> &[u8] {
        self.ranges.get(id as usize).map_or(&[], |range| &self.bytes[range.clone()])
    }

    /// Makes a token add nothing to a text, as control tokens do.
    pub fn hide(&mut self, id: u32) {
        if let Some(range) = self.ranges.get_mut(id as usize) {
            range.end = range.start;
        }
    }
}

/// The decoder that `tokenizer.json` has for [`Alphabet::SentencePiece`].
pub fn sentencepiece_decoder(leading_space: bool) -> Value {
    let decoders = json!([
        { "type": "Replace", "pattern": { "String": "▁" }, "content": " " },
        { "type": "ByteFallback" },
        { "type": "Fuse" },
        { "type": "Strip", "content": " ", "start": u8::from(leading_space), "stop": 0 },
    ]);
    json!({ "type": "Sequence", "decoders": decoders })
}

fn lone_byte(name: &str) -> Option<u8> {
    let digits = name.strip_prefix("<0x")?.strip_suffix('>').filter(|digits| digits.len() == 2)?;
    u8::from_str_radix(digits, 16).ok()
}

/// Printable Latin-1 characters stand for themselves, and U+0100 onwards for the other bytes.
fn byte_of(char: char) -> Option<u8> {
    match u32::from(char) {
        code @ (0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff) => Some(code as u8),
        code @ 0x100..=0x120 => Some((code - 0x100) as u8),
        code @ 0x121..=0x142 => Some((code - 0x121 + 0x7f) as u8),
        0x143 => Some(0xad),
        _ => None,
    }
}
