//! Logit processing: what a request asks for, and the biases that this gives each of its rows.

use std::collections::BTreeMap;

use quantmill_graph::{LogitBias, LogitEdits};
use quantmill_models::Head;

use crate::Dry;
use crate::dry::DryState;

/// The bounds of a repetition penalty, within which no finite logit of a real model overflows.
const REPETITION_PENALTIES: std::ops::RangeInclusive<f32> = 0.01..=100.0;

/// How logits are changed before sampling, and whether log-probabilities are reported. The repetition
/// penalty comes first, and all else is then added.
#[derive(Clone, Debug, Default)]
pub struct LogitProcessing {
    /// Added to these tokens' logits.
    pub biases: BTreeMap<u32, f32>,
    /// Subtracted from the logit of each token that has been generated at least once.
    pub presence_penalty: f32,
    /// Subtracted from a token's logit once for each time that it has been generated.
    pub frequency_penalty: f32,
    /// The repetition penalty.
    pub repetition: Option<Repetition>,
    /// The DRY penalty.
    pub dry: Option<Box<Dry>>,
    /// No end token is sampled before this many others, unless a mask allows nothing else.
    pub min_tokens: usize,
    /// For guided decoding: a bit mask of the tokens that are allowed first. After each step, such
    /// a request waits for its next masks from [`crate::Scheduler::guide`].
    pub mask: Option<Vec<u32>>,
    /// Whether to compute log-probabilities, which [`crate::Engine::ranking`] returns.
    pub ranked: bool,
    /// Whether each token of the prompt but the first gets an [`crate::EventKind::Prompt`] event, with
    /// a ranking. Such a request takes nothing from the prefix cache.
    pub ranks_prompt: bool,
}

/// Divides the positive logits of recent tokens by a penalty, and multiplies the negative ones. The
/// prompt counts, as in transformers, vLLM and llama.cpp.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Repetition {
    /// Above 1, it discourages repetition.
    pub penalty: f32,
    /// How many of the last tokens count.
    pub window: usize,
}

impl LogitProcessing {
    /// The same processing, except that these tokens are never sampled.
    pub fn suppressing(mut self, tokens: &[u32]) -> Self {
        self.biases.extend(tokens.iter().map(|&token| (token, LogitEdits::FORBIDDEN)));
        self
    }

    /// The cheapest head that can sample with it.
    pub fn head(&self) -> Head {
        let edits = !self.biases.is_empty()
            || self.penalises()
            || self.min_tokens > 0
            || self.mask.is_some();
        if edits || self.ranked || self.ranks_prompt { Head::SampleProcessed } else { Head::Sample }
    }

    /// Whether a row's biases depend on which tokens came before it.
    pub(crate) fn penalises(&self) -> bool {
        self.presence_penalty != 0.0
            || self.frequency_penalty != 0.0
            || self.repetition.is_some()
            || self.dry.is_some()
    }

    /// Names the first setting that is out of range.
    pub(crate) fn problem(&self, end_tokens: &[u32]) -> Option<&'static str> {
        let held_back = if self.min_tokens > 0 { end_tokens.len() } else { 0 };
        let is_valid = |&bias: &f32| bias.abs() <= 100.0 || bias == LogitEdits::FORBIDDEN;
        if self.biases.len() + held_back > LogitEdits::MAX_REQUEST_BIASES {
            Some("at most 1024 tokens can have a logit bias, or be held back by `min_tokens`")
        } else if !self.biases.values().all(is_valid) {
            Some("a logit bias must be from -100 to 100")
        } else if ![self.presence_penalty, self.frequency_penalty].iter().all(|it| it.abs() <= 2.0)
        {
            Some("a presence or frequency penalty must be from -2 to 2")
        } else if self.repetition.is_some_and(|it| !REPETITION_PENALTIES.contains(&it.penalty)) {
            Some("a repetition penalty must be from 0.01 to 100")
        } else {
            self.dry.as_deref().and_then(Dry::problem)
        }
    }
}

/// What a sequence's penalties remember of its tokens.
#[derive(Clone, Debug, Default)]
pub struct Penalties {
    /// Only tokens of the sequence are here, which keeps a row within [`LogitEdits::max_biases`].
    counts: BTreeMap<u32, Counts>,
    /// How many of the sequence's tokens have been counted.
    counted: usize,
    dry: DryState,
}

/// How often a token occurs.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Counts {
    generated: u32,
    /// Within the window of the repetition penalty.
    recent: u32,
}

impl Penalties {
    /// The biases of the token after `tokens`, sorted by token. The first `prompt_tokens` are the
    /// prompt, and `tokens` only grows from one call to the next. The `forbidden` cannot be sampled.
    pub fn biases(
        &mut self,
        processing: &LogitProcessing,
        tokens: &[u32],
        prompt_tokens: usize,
        forbidden: &[u32],
    ) -> Vec<LogitBias> {
        if processing.penalises() {
            let window = processing.repetition.map_or(0, |it| it.window);
            self.count(tokens, prompt_tokens, window);
        }
        let penalty = processing.repetition.map_or(1.0, |it| it.penalty);
        let penalised = self.counts.iter().map(|(&token, counts)| LogitBias {
            token,
            amount: -processing.frequency_penalty * counts.generated as f32
                - processing.presence_penalty * counts.generated.min(1) as f32,
            penalty: if counts.recent > 0 { penalty } else { 1.0 },
        });
        let mut biases =
            Vec::from_iter(penalised.filter(|it| it.amount != 0.0 || it.penalty != 1.0));

        let dry = processing.dry.as_ref().map(|dry| self.dry.penalties(dry, tokens));
        let dry = dry.into_iter().flatten().map(|(token, penalty)| (token, -penalty));
        let chosen = processing.biases.iter().map(|(&token, &amount)| (token, amount));
        let forbidden = forbidden.iter().map(|&token| (token, LogitEdits::FORBIDDEN));
        let added = chosen.chain(dry).chain(forbidden);
        biases.extend(added.map(|(token, amount)| LogitBias::adding(token, amount)));
        // The sort is stable, so the entry that has a token's repetition penalty is the one to stay.
        biases.sort_by_key(|bias| bias.token);
        biases.dedup_by(|later, kept| {
            let is_same = later.token == kept.token;
            kept.amount += if is_same { later.amount } else { 0.0 };
            is_same
        });
        biases
    }

    fn count(&mut self, tokens: &[u32], prompt_tokens: usize, window: usize) {
        for position in std::mem::replace(&mut self.counted, tokens.len())..tokens.len() {
            let counts = self.counts.entry(tokens[position]).or_default();
            counts.generated += u32::from(position >= prompt_tokens);
            counts.recent += 1;
            if let Some(expired) = position.checked_sub(window).map(|at| tokens[at])
                && let Some(counts) = self.counts.get_mut(&expired)
            {
                counts.recent -= 1;
                if *counts == Counts::default() {
                    self.counts.remove(&expired);
                }
            }
        }
    }
}
