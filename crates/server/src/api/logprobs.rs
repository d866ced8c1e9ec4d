//! Log-probabilities in OpenAI's two shapes.
//!
//! They can be most of a very large response. So they are serialised straight from the rankings,
//! which are a tenth of the size of their JSON, and no tree of values is ever built.

use std::borrow::Cow;

use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};

use crate::choice::{Delta, Echo};
use crate::model::ServedModel;
use crate::worker::Ranking;

/// A list whose items are made as they are written.
struct List<I>(I);

impl<I: Iterator<Item: Serialize> + Clone> Serialize for List<I> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.clone())
    }
}

/// The `logprobs` of a choice of Chat Completions.
pub struct ChatLogprobs<'a> {
    pub served: &'a ServedModel,
    pub rankings: Vec<Ranking>,
}

#[derive(Serialize)]
struct Entry<'a> {
    token: Cow<'a, str>,
    logprob: f32,
    bytes: &'a [u8],
}

#[derive(Serialize)]
struct Chosen<'a, T> {
    #[serde(flatten)]
    entry: Entry<'a>,
    top_logprobs: T,
}

impl Serialize for ChatLogprobs<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let entry = |&(token, logprob): &(u32, f32)| {
            let bytes = self.served.bytes(token);
            Entry { token: String::from_utf8_lossy(bytes), logprob, bytes }
        };
        let content = self.rankings.iter().map(|ranking| Chosen {
            entry: entry(&ranking[0]),
            top_logprobs: List(ranking[1..].iter().map(entry)),
        });
        serializer.collect_map([("content", List(content))])
    }
}

/// The `logprobs` of a choice of Completions.
pub struct TextLogprobs<'a> {
    served: &'a ServedModel,
    /// Whether control tokens are spelled out, as they are in an echoed prompt.
    spells_controls: bool,
    /// The first token of an echoed prompt, which nothing predicts.
    unranked: Option<u32>,
    rankings: Vec<Ranking>,
    /// Where each token starts in the choice's text, in characters.
    offsets: Vec<usize>,
}

impl<'a> TextLogprobs<'a> {
    /// Takes a delta's rankings. `offset` is that of its first token, and moves past its last.
    pub fn new(
        served: &'a ServedModel,
        delta: &mut Delta,
        echoes: bool,
        offset: &mut usize,
    ) -> Self {
        let (rankings, mut offsets) = (std::mem::take(&mut delta.rankings), vec![]);
        let mut sampled = &rankings[..];
        if let Some(Echo { text, tokens, has_added_bos }) = delta.echo.as_deref() {
            // Normalisation may have changed the length of the prompt.
            let length = text.chars().count();
            for (at, spelling) in served.spellings(tokens).enumerate() {
                offsets.push(length.min(*offset));
                *offset += if at == 0 && *has_added_bos { 0 } else { characters(spelling) };
            }
            *offset = length;
            sampled = rankings.get(tokens.len() - 1..).unwrap_or_default();
        }
        for ranking in sampled {
            offsets.push(*offset);
            *offset += characters(served.bytes(ranking[0].0));
        }
        let unranked = delta.echo.as_ref().map(|echo| echo.tokens[0]);
        Self { served, spells_controls: echoes, unranked, rankings, offsets }
    }

    fn name(&self, token: u32) -> Cow<'a, str> {
        let served = self.served;
        let bytes = if self.spells_controls { served.spelling(token) } else { served.bytes(token) };
        String::from_utf8_lossy(bytes)
    }
}

/// How many characters start within these bytes of UTF-8.
fn characters(bytes: &[u8]) -> usize {
    bytes.iter().filter(|byte| !(0x80..0xc0).contains(*byte)).count()
}

/// The likeliest tokens and the chosen one, by name. Of two with one name, the likelier counts.
struct Likeliest<'a>(&'a TextLogprobs<'a>, &'a Ranking);

impl Serialize for Likeliest<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (Self(logprobs, ranking), mut named) = (self, Vec::<(Cow<str>, f32)>::new());
        for &(token, logprob) in ranking[1..].iter().chain(&ranking[..1]) {
            let name = logprobs.name(token);
            if named.iter().all(|(other, _)| *other != name) {
                named.push((name, logprob));
            }
        }
        serializer.collect_map(named)
    }
}

impl Serialize for TextLogprobs<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let ranked = self.rankings.iter();
        let tokens = self.unranked.into_iter().chain(ranked.clone().map(|ranking| ranking[0].0));
        let rows = self.unranked.map(|_| None).into_iter().chain(ranked.map(Some));
        let mut map = serializer.serialize_map(Some(4))?;
        map.serialize_entry("tokens", &List(tokens.map(|token| self.name(token))))?;
        map.serialize_entry("token_logprobs", &List(rows.clone().map(|row| Some(row?[0].1))))?;
        map.serialize_entry("top_logprobs", &List(rows.map(|row| Some(Likeliest(self, row?)))))?;
        map.serialize_entry("text_offset", &self.offsets)?;
        map.end()
    }
}
