//! A request in progress: its tokens so far, and what its next output rows need.

use std::collections::{BTreeMap, HashSet};

use quantmill_graph::{Batch, Bias, NO_TOKEN, Output, Sampling};

use crate::pages::PageTables;
use crate::{CacheScope, Event, Finish, Goal, Overlay, Request, RequestId};

/// All but its pages outlasts a preemption, so it then goes on as if there had been none.
#[derive(Debug)]
pub struct Task {
    pub id: RequestId,
    pub overlay: Overlay,
    pub scope: CacheScope,
    pub tokens: Vec<u32>,
    pub pages: PageTables,
    /// The position of the next row that has a result.
    pub next_output: usize,
    /// How much of the prompt it found in the cache when it first started.
    pub reused: Option<usize>,
    /// For its next token, if it is guided.
    pub mask: Option<Vec<u32>>,
    pub over: bool,
    guided: bool,
    goal: Goal,
    prompt_tokens: usize,
    draws: fastrand::Rng,
    /// Those that were asked for, with the penalties so far.
    biases: BTreeMap<u32, f32>,
    penalised: HashSet<u32>,
}

impl Task {
    pub fn new(id: RequestId, Request { prompt, mut goal, overlay, scope }: Request) -> Self {
        let (next_output, seed, mask, biases) = match &mut goal {
            Goal::Score { from } => (*from, 0, None, BTreeMap::new()),
            Goal::Generate(how) => {
                let biases = std::mem::take(&mut how.steering.biases);
                (prompt.len() - 1, how.seed, how.steering.mask.take(), biases)
            }
        };
        Self {
            id,
            overlay,
            scope,
            prompt_tokens: prompt.len(),
            tokens: prompt,
            pages: PageTables::default(),
            next_output,
            reused: None,
            guided: mask.is_some(),
            mask,
            over: false,
            goal,
            draws: fastrand::Rng::with_seed(seed),
            biases,
            penalised: HashSet::new(),
        }
    }

    /// How many of its tokens are to be computed. The last of a scored prompt never is.
    pub fn rows(&self) -> usize {
        self.tokens.len() - usize::from(matches!(self.goal, Goal::Score { .. }))
    }

    /// How many of those are not in the cache.
    pub fn pending(&self) -> usize {
        self.rows() - self.pages.cached
    }

    pub fn awaits_mask(&self) -> bool {
        self.guided && self.mask.is_none()
    }

    /// Asks `batch` for the result of its `row`, which is at `position`.
    pub fn ask(&mut self, batch: &mut Batch, row: usize, position: usize) {
        let mut output = Output { row, ..Output::default() };
        match &self.goal {
            Goal::Score { .. } => output.target = self.tokens[position + 1],
            Goal::Generate(how) => {
                let biases = self.biases.iter().map(|(&token, &amount)| Bias { token, amount });
                output.sampling = Sampling { seed: self.draws.u32(..), ..how.sampling };
                output.steering = batch.steer(biases, self.mask.take().as_deref());
                output.ranked = how.steering.ranked;
            }
        }
        batch.outputs.push(output);
    }

    /// Takes the result of its next output row.
    pub fn record(&mut self, result: u32, context: usize) -> Event {
        let failed = result == NO_TOKEN;
        self.next_output += 1;
        let (token, finish) = match &self.goal {
            Goal::Score { .. } => {
                let last = self.next_output == self.rows();
                (self.tokens[self.next_output], last.then_some(Finish::MaxTokens))
            }
            Goal::Generate(_) if failed => (result, None),
            Goal::Generate(how) => {
                self.tokens.push(result);
                if how.steering.penalises() {
                    let first = self.penalised.insert(result);
                    let once = if first { how.steering.presence_penalty } else { 0.0 };
                    *self.biases.entry(result).or_default() -=
                        once + how.steering.frequency_penalty;
                }
                let reasons = [
                    (how.end_tokens.contains(&result), Finish::EndToken),
                    (self.tokens.len() - self.prompt_tokens == how.max_tokens, Finish::MaxTokens),
                    (self.tokens.len() >= context, Finish::ContextFull),
                ];
                (result, reasons.into_iter().find_map(|(holds, why)| holds.then_some(why)))
            }
        };
        self.over |= failed || finish.is_some();
        Event { request: self.id, token, finish, failed, cached_tokens: self.reused.unwrap_or(0) }
    }
}
