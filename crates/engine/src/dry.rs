//! The DRY ("don't repeat yourself") penalty, which falls on a token that would continue a run of
//! tokens that has occurred before.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use quantmill_text::Tokenizer;

const MAX_BREAKERS: usize = 256;
const MAX_BREAKER_BYTES: usize = 256;

/// The penalty grows exponentially, and must stay finite and far below that of a forbidden token.
const MAX_PENALTY: f32 = 1e4;

/// If the last `n` tokens have occurred before and `n >= allowed_length`, then the token that
/// followed them there loses `multiplier * base ^ (n - allowed_length)`.
#[derive(Clone)]
pub struct Dry {
    /// The penalty for the shortest run that is penalised.
    pub multiplier: f32,
    /// The factor on the penalty for each further token of the run.
    pub base: f32,
    /// The most tokens that may be repeated without a penalty.
    pub allowed_length: usize,
    /// How many of the last tokens are searched. The prompt counts.
    pub window: usize,
    /// A run starts after the last of these strings, and a token that contains one is never
    /// penalised. That lets formatting and speakers' names repeat.
    pub breakers: Vec<String>,
    /// Gives the text of tokens, in which the breakers are looked for.
    pub tokenizer: Arc<Tokenizer>,
}

impl Dry {
    /// The base in llama.cpp.
    pub const DEFAULT_BASE: f32 = 1.75;
    /// The allowed length in llama.cpp.
    pub const DEFAULT_ALLOWED_LENGTH: usize = 2;
    /// The breakers in llama.cpp.
    pub const DEFAULT_BREAKERS: [&str; 4] = ["\n", ":", "\"", "*"];

    pub(crate) fn problem(&self) -> Option<&'static str> {
        if !(0.0..f32::INFINITY).contains(&self.multiplier) {
            Some("DRY's multiplier must be a finite number, 0 or more")
        } else if !(1.0..f32::INFINITY).contains(&self.base) {
            Some("DRY's base must be a finite number, 1 or more")
        } else if self.breakers.len() > MAX_BREAKERS
            || self.breakers.iter().any(|it| it.len() > MAX_BREAKER_BYTES)
        {
            Some("DRY takes at most 256 sequence breakers of 256 bytes")
        } else {
            None
        }
    }

    /// Whether a breaker ends within the last of `tokens`.
    fn breaks_at_end_of(&self, tokens: &[u32]) -> bool {
        let Some((&last, earlier)) = tokens.split_last() else { return false };
        let bytes_of = |&token: &u32| self.tokenizer.token_bytes(token).iter().rev();
        let longest = self.breakers.iter().map(String::len).max().unwrap_or(0);
        let earlier = earlier.iter().rev().take(longest).flat_map(bytes_of).take(longest);
        let mut text = Vec::from_iter(bytes_of(&last).chain(earlier).copied());
        text.reverse();
        let ends = text.len() - bytes_of(&last).len() + 1..=text.len();
        self.breakers.iter().filter(|it| !it.is_empty()).any(|breaker| {
            // A control token has no text, but a breaker may spell it.
            self.tokenizer.control_spelling(last).is_some_and(|it| it.contains(breaker))
                || ends.clone().any(|end| text[..end].ends_with(breaker.as_bytes()))
        })
    }
}

impl fmt::Debug for Dry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Dry").field("multiplier", &self.multiplier).finish_non_exhaustive()
    }
}

/// Where a sequence's last breaker is.
#[derive(Clone, Debug, Default)]
pub struct DryState {
    /// How many of its tokens have been searched for breakers.
    searched: usize,
    /// The position after the last token in which a breaker ends.
    run_start: usize,
}

impl DryState {
    /// The penalties of the token after `tokens`, which only grows from one call to the next.
    pub fn penalties(&mut self, dry: &Dry, tokens: &[u32]) -> HashMap<u32, f32> {
        let window_start = tokens.len().saturating_sub(dry.window);
        let first_new = std::mem::replace(&mut self.searched, tokens.len()).max(window_start);
        let last_break =
            (first_new + 1..=tokens.len()).rfind(|&end| dry.breaks_at_end_of(&tokens[..end]));
        self.run_start = last_break.unwrap_or(self.run_start);
        let (window, longest) = (&tokens[window_start..], tokens.len() - self.run_start);
        if longest < dry.allowed_length || window.len() <= dry.allowed_length {
            return HashMap::new();
        }

        let (reversed, mut runs) = (Vec::from_iter(window.iter().rev().copied()), HashMap::new());
        for (back, length) in prefix_matches(&reversed).into_iter().enumerate().skip(1) {
            if length >= dry.allowed_length {
                let run = runs.entry(reversed[back - 1]).or_insert(0);
                *run = length.min(longest).max(*run);
            }
        }
        let penalty = |run: usize| {
            (dry.multiplier * dry.base.powf((run - dry.allowed_length) as f32)).min(MAX_PENALTY)
        };
        let penalised = runs.into_iter().filter(|&(token, _)| !dry.breaks_at_end_of(&[token]));
        penalised.map(|(token, run)| (token, penalty(run))).collect()
    }
}

/// The Z-algorithm: for each position but the first, how many tokens from there on equal those at
/// the start. It takes linear time, however repetitive the tokens are.
fn prefix_matches(tokens: &[u32]) -> Vec<usize> {
    // `known` is the match that reaches furthest so far.
    let (mut lengths, mut known) = (vec![0; tokens.len()], 0..0);
    for at in 1..tokens.len() {
        let mut length =
            if at < known.end { lengths[at - known.start].min(known.end - at) } else { 0 };
        while tokens.get(at + length) == Some(&tokens[length]) {
            length += 1;
        }
        lengths[at] = length;
        if at + length > known.end {
            known = at..at + length;
        }
    }
    lengths
}
