//! Drafts from a request's own context, also known as prompt lookup: where its last tokens have
//! occurred before, those that followed them are likely to follow again.
//!
//! Each token is indexed once, so the cost of a step does not grow with the context. Each is also
//! compared with what would have been drafted, so acceptance is learnt without verifying anything.

use std::collections::HashMap;

use quantmill_graph::Batch;

use super::{DraftRequest, Drafter};
use crate::{RequestId, Result};

/// The lengths of the n-grams that are indexed.
const NGRAMS: [usize; 2] = [2, 4];

/// Matches are measured up to this length.
const LONGEST_MATCH: usize = 16;

/// How often a match of at least 2, 4, 8 and 16 tokens is assumed to go on, before any has been seen.
const FIRST_RATES: [f32; 4] = [0.3, 0.55, 0.75, 0.9];

/// The weight of the latest token in those rates.
const LEARNING_RATE: f32 = 0.1;

/// Drafts what followed the longest recent match of a request's last tokens.
#[derive(Debug, Default)]
pub struct NgramDrafter(HashMap<RequestId, Index>);

impl Drafter for NgramDrafter {
    fn chances(&mut self, request: RequestId, tokens: &[u32], most: usize) -> Vec<f32> {
        let index = self.0.entry(request).or_insert_with(|| Index::new(tokens));
        index.extend(tokens);
        let Some(Match { len, .. }) = index.best else { return vec![] };
        let rates = (len..len + most).map(|len| index.rates[class(len)]);
        let times = |chance: &mut f32, rate| {
            *chance *= rate;
            Some(*chance)
        };
        rates.scan(1.0, times).collect()
    }

    fn draft(&mut self, _: &Batch, _: &[u32], requests: &mut [DraftRequest]) -> Result<()> {
        for DraftRequest { id, tokens, count, drafts, .. } in requests {
            if let Some(Match { end, .. }) = self.0.get(id).and_then(|index| index.best) {
                // A match that runs into the end of the sequence is a loop, which goes round again.
                drafts.extend(tokens[end..].iter().cycle().take(*count));
            }
        }
        Ok(())
    }

    fn forget(&mut self, request: RequestId) {
        self.0.remove(&request);
    }
}

/// The n-grams of one sequence.
#[derive(Debug)]
struct Index {
    /// The position after the latest occurrence of each n-gram. A whole prompt is indexed between
    /// two steps, so the entries are small and the hasher is a fast one.
    ends: HashMap<u32, u32, foldhash::fast::RandomState>,
    /// How many tokens have been indexed.
    len: usize,
    best: Option<Match>,
    /// Moving averages that start as [`FIRST_RATES`].
    rates: [f32; 4],
}

/// An earlier occurrence of a sequence's last tokens.
#[derive(Clone, Copy, Debug)]
struct Match {
    /// The position after it.
    end: usize,
    len: usize,
}

impl Index {
    /// Indexes all but the last token. The model did not write a prompt, so no rate is learnt from it.
    fn new(tokens: &[u32]) -> Self {
        let len = tokens.len() - 1;
        let mut ends = HashMap::with_capacity_and_hasher(NGRAMS.len() * len, Default::default());
        for end in 1..=len {
            ngrams(&tokens[..end]).for_each(|key| _ = ends.insert(key, end as u32));
        }
        Self { ends, len, best: None, rates: FIRST_RATES }
    }

    fn extend(&mut self, tokens: &[u32]) {
        for len in std::mem::replace(&mut self.len, tokens.len()) + 1..=tokens.len() {
            let tokens = &tokens[..len];
            if let Some(best) = self.best {
                let (rate, is_right) =
                    (&mut self.rates[class(best.len)], tokens[best.end] == tokens[len - 1]);
                *rate += LEARNING_RATE * (f32::from(is_right) - *rate);
            }
            // The last candidate wins a tie, so a passage that is being copied is followed on.
            let found = ngrams(tokens).filter_map(|key| self.ends.insert(key, len as u32));
            let candidates =
                found.map(|end| end as usize).chain(self.best.map(|best| best.end + 1));
            let matches = candidates.map(|end| Match { end, len: match_length(tokens, end) });
            self.best = matches.filter(|it| it.len >= NGRAMS[0]).max_by_key(|it| it.len);
        }
    }
}

/// A hash of each n-gram that `tokens` end with. Every match is measured, so collisions do no harm.
fn ngrams(tokens: &[u32]) -> impl Iterator<Item = u32> {
    let mix = |hash: u32, &token: &u32| hash.wrapping_mul(0x9e37_79b9).wrapping_add(token);
    let hash = move |n: usize| Some(tokens[tokens.len().checked_sub(n)?..].iter().fold(1, mix));
    NGRAMS.into_iter().filter_map(hash)
}

/// How many tokens before `end` equal the last ones.
fn match_length(tokens: &[u32], end: usize) -> usize {
    let pairs = tokens[..end].iter().rev().zip(tokens.iter().rev());
    pairs.take(LONGEST_MATCH).take_while(|(earlier, last)| earlier == last).count()
}

/// Which of the rates is that of a match of this length.
fn class(len: usize) -> usize {
    len.min(LONGEST_MATCH).ilog2() as usize - 1
}
