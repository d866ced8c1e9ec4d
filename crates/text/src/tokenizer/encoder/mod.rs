//! The tokenizer of an embedder or a reranker, which frames a text or a pair with special tokens.

mod read;

use super::pipeline::{Frame, TEXTS};
use super::{CHUNK_BYTES, TOKENS_PER_CUT, Tokenizer, damaged};
use crate::{Error, Result};

/// Turns a text, or a query and a document, into an encoder's input.
#[derive(Debug)]
pub struct EncoderTokenizer {
    tokenizer: Tokenizer,
    single: Frame,
    pair: Frame,
    /// If a prompt joins the pair, its text before the query, between the two and after the document.
    /// They are then tokenised as one text, and `pair` has the rest of the prompt.
    joints: Option<[String; 3]>,
}

/// The most tokens that an input may have, and what becomes of a longer one.
#[derive(Clone, Copy, Debug)]
pub struct LengthLimit {
    /// Special tokens included.
    pub tokens: usize,
    /// What a longer input loses. Without this, it is refused.
    pub truncation: Option<Truncation>,
}

/// The side from which a text is cut.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Truncation {
    /// Its last tokens are kept.
    Start,
    /// Its first tokens are kept.
    End,
}

impl LengthLimit {
    /// What is left of `ids` once they are cut to at most `count`.
    pub fn keep(self, ids: &[u32], count: usize) -> &[u32] {
        match self.truncation {
            Some(Truncation::Start) => &ids[ids.len().saturating_sub(count)..],
            _ => &ids[..ids.len().min(count)],
        }
    }
}

/// An input's ids.
#[derive(Clone, Debug, Default)]
pub struct TypedIds {
    /// Special tokens included.
    pub ids: Vec<u32>,
    /// The token type of each.
    pub types: Vec<u32>,
}

impl EncoderTokenizer {
    /// Joins pairs by a prompt that has `{query}` and then `{document}`.
    pub fn with_template(mut self, template: &str) -> Result<Self> {
        let parts = template.split_once("{query}");
        let parts = parts.and_then(|(start, rest)| Some((start, rest.split_once("{document}")?)));
        let (start, (between, end)) =
            parts.ok_or_else(|| damaged("its prompt lacks {query} and then {document}"))?;
        // No token spans a control token, so the prompt can be cut at those next to the texts.
        let tokenizer = &self.tokenizer;
        let last = tokenizer.control_spellings_in(start).last();
        let cut = last.and_then(|last| Some(start.rfind(last)? + last.len()));
        let (opening, before) = start.split_at(cut.unwrap_or(0));
        let cut = tokenizer.control_spellings_in(end).next().and_then(|first| end.find(first));
        let (after, closing) = end.split_at(cut.unwrap_or(end.len()));
        let ids = [tokenizer.ids(opening, None)?, vec![TEXTS[0]], tokenizer.ids(closing, None)?];
        self.pair = ids.concat().into_iter().map(|id| (id, 0)).collect();
        self.joints = Some([before, between, after].map(String::from));
        Ok(self)
    }

    /// One text. As in transformers, spellings of special tokens become those tokens.
    pub fn encode(&self, text: &str, limit: LengthLimit) -> Result<TypedIds> {
        let ids = enough_ids(text, limit, |text| self.tokenizer.ids(text, None))?;
        fill(&self.single, [&ids, &[]], limit)
    }

    /// A query and a document. Within a prompt, they cannot write its control tokens.
    pub fn encode_pair(&self, query: &str, document: &str, limit: LengthLimit) -> Result<TypedIds> {
        if let Some([before, between, after]) = &self.joints {
            let text = [before, query, between, document, after].concat();
            let ids = enough_ids(&text, limit, |text| self.tokenizer.encode_plain(text))?;
            return fill(&self.pair, [&ids, &[]], limit);
        }
        let ids = |text| enough_ids(text, limit, |text| self.tokenizer.ids(text, None));
        fill(&self.pair, [&ids(query)?, &ids(document)?], limit)
    }

    /// How many tokens of an input come before the text that follows `prompt`.
    pub fn prompt_tokens(&self, prompt: &str) -> Result<usize> {
        let opening = self.single.iter().take_while(|(id, _)| *id != TEXTS[0]).count();
        Ok(opening + self.tokenizer.ids(prompt, None)?.len())
    }
}

/// The ids of a text, or at least more than the limit of them. Tokenising takes a hundred times a
/// text's size in memory, so a long text is taken only as far as need be.
fn enough_ids(
    text: &str,
    limit: LengthLimit,
    encode: impl Fn(&str) -> Result<Vec<u32>>,
) -> Result<Vec<u32>> {
    let mut bytes = CHUNK_BYTES;
    while bytes < text.len() {
        let ids = encode(match limit.truncation {
            Some(Truncation::Start) => &text[text.floor_char_boundary(text.len() - bytes)..],
            _ => &text[..text.floor_char_boundary(bytes)],
        })?;
        let ids = limit.keep(&ids, ids.len().saturating_sub(TOKENS_PER_CUT));
        if ids.len() > limit.tokens {
            return Ok(ids.into());
        }
        bytes *= 2;
    }
    encode(text)
}

fn fill(frame: &Frame, texts: [&[u32]; 2], limit: LengthLimit) -> Result<TypedIds> {
    let special = frame.iter().filter(|(id, _)| !TEXTS.contains(id)).count();
    let (mut lengths, room) = (texts.map(<[u32]>::len), limit.tokens.saturating_sub(special));
    let total = special + lengths[0] + lengths[1];
    if total > limit.tokens {
        if limit.truncation.is_none() || room == 0 {
            return Err(Error::TooLong { at_least: total, limit: limit.tokens });
        }
        // transformers' `longest_first`: the shorter text keeps up to half of the room.
        let shorter = usize::from(lengths[0] > lengths[1]);
        lengths[shorter] = lengths[shorter].min(room / 2);
        lengths[1 - shorter] = room - lengths[shorter];
    }
    let mut filled = TypedIds::default();
    for &(id, kind) in frame {
        match TEXTS.iter().position(|&text| text == id) {
            Some(text) => filled.ids.extend(limit.keep(texts[text], lengths[text])),
            None => filled.ids.push(id),
        }
        filled.types.resize(filled.ids.len(), kind);
    }
    Ok(filled)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The lengths are those that the `tokenizers` library leaves.
    #[test]
    fn a_pair_is_truncated_from_its_longer_text() {
        let frame = vec![(7, 0), (TEXTS[0], 0), (TEXTS[1], 1), (7, 1)];
        for (given, kept) in [
            ([2, 7], [2, 7]),
            ([2, 9], [2, 7]),
            ([9, 2], [7, 2]),
            ([8, 8], [4, 5]),
            ([9, 8], [5, 4]),
        ] {
            let texts = [vec![0; given[0]], vec![1; given[1]]];
            let limit = LengthLimit { tokens: 11, truncation: Some(Truncation::End) };
            let filled = fill(&frame, [&texts[0], &texts[1]], limit).unwrap();
            assert_eq!([0, 1].map(|id| filled.ids.iter().filter(|&&it| it == id).count()), kept);
        }
    }
}
