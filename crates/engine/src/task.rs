//! A request in progress: its tokens so far, and what its next output rows need.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;

use quantmill_graph::{Batch, LogitBias, NO_TOKEN, OutputRow, PREVIOUS_OUTPUT};

use crate::pages::PageTables;
use crate::slots::SequenceSlot;
use crate::{Adaptation, CacheScope, Event, Finish, Request, RequestId, RequestKind};

/// All but its pages and its slot outlasts a preemption, so it then goes on as if there had been none.
#[derive(Debug)]
pub struct Task {
    pub id: RequestId,
    pub adaptation: Adaptation,
    pub scope: CacheScope,
    /// Those that the host knows.
    pub tokens: Vec<u32>,
    pub pages: PageTables,
    /// It means something only while the task runs on a recurrent model.
    pub slot: SequenceSlot,
    /// How many positions are in the KV cache or in a step in flight.
    pub scheduled: usize,
    /// The position of the next row whose result has not been read.
    pub next_output: usize,
    /// For its next token, if it is guided.
    pub mask: Option<Vec<u32>>,
    pub over: bool,
    /// Which output row of its last step it had.
    output_row: usize,
    /// How much of the prompt it found in the prefix cache when it first started.
    reused: Option<usize>,
    guided: bool,
    kind: RequestKind,
    prompt_tokens: usize,
    context: usize,
    /// Those that were asked for, with the penalties so far.
    biases: BTreeMap<u32, f32>,
    penalised: HashSet<u32>,
}

impl Task {
    pub fn new(id: RequestId, request: Request, context: usize) -> Self {
        let Request { prompt, mut kind, adaptation, scope } = request;
        let (next_output, mask, biases) = match &mut kind {
            RequestKind::Score { from } => (*from, None, BTreeMap::new()),
            RequestKind::Generate(params) => {
                let biases = std::mem::take(&mut params.processing.biases);
                (prompt.len() - 1, params.processing.mask.take(), biases)
            }
        };
        Self {
            id,
            adaptation,
            scope,
            prompt_tokens: prompt.len(),
            tokens: prompt,
            pages: PageTables::default(),
            slot: SequenceSlot::default(),
            scheduled: 0,
            next_output,
            output_row: 0,
            reused: None,
            guided: mask.is_some(),
            mask,
            over: false,
            kind,
            context,
            biases,
            penalised: HashSet::new(),
        }
    }

    /// The tokens that its first output is predicted from.
    pub fn prompt_tokens(&self) -> usize {
        match self.kind {
            RequestKind::Score { from } => from + 1,
            RequestKind::Generate(_) => self.prompt_tokens,
        }
    }

    /// Whether it has yet to compute a snapshot that `other` could go on from.
    pub fn is_computing_snapshot_for(&self, other: &Self) -> bool {
        let shares = |end| other.tokens[..other.next_output].starts_with(&self.tokens[..end]);
        (self.scope, self.adaptation.identity()) == (other.scope, other.adaptation.identity())
            && self.slot.next_snapshot(self.pages.cached).is_some_and(shares)
    }

    /// Goes on from what `pages` hold.
    pub fn start(&mut self, pages: PageTables) {
        self.reused.get_or_insert(pages.cached);
        (self.scheduled, self.pages) = (pages.cached, pages);
    }

    /// Gives up its pages. If it is to start again, none of its rows may be in flight.
    pub fn take_pages(&mut self) -> PageTables {
        self.scheduled = 0;
        std::mem::take(&mut self.pages)
    }

    /// How many positions can be computed now. The last of a scored prompt never is. A token that
    /// a step in flight is sampling counts, unless it is certain to be the last.
    pub fn rows(&self) -> usize {
        let known = self.tokens.len();
        match self.kind {
            RequestKind::Score { .. } => known - 1,
            RequestKind::Generate(_) => {
                known
                    + usize::from(
                        self.scheduled > self.next_output && self.limit(known + 1).is_none(),
                    )
            }
        }
    }

    /// How many of those have not been scheduled.
    pub fn pending(&self) -> usize {
        self.rows() - self.scheduled
    }

    pub fn awaits_mask(&self) -> bool {
        self.guided && self.mask.is_none()
    }

    /// Whether the host must see each token before the next row can be scheduled.
    pub fn needs_each_token(&self) -> bool {
        self.guided
            || matches!(&self.kind, RequestKind::Generate(params) if params.processing.penalises())
    }

    /// Its tokens at these positions, as a batch takes them.
    pub fn ids(&self, positions: Range<usize>) -> impl Iterator<Item = u32> {
        let in_flight = PREVIOUS_OUTPUT | self.output_row as u32;
        positions.map(move |position| self.tokens.get(position).copied().unwrap_or(in_flight))
    }

    /// Asks `batch` for the result of its `row`, which is at `position`.
    pub fn request_output(&mut self, batch: &mut Batch, row: usize, position: usize) {
        let mut output = OutputRow { row, ..OutputRow::default() };
        match &self.kind {
            RequestKind::Score { .. } => output.target = self.tokens[position + 1],
            RequestKind::Generate(params) => {
                let biases =
                    self.biases.iter().map(|(&token, &amount)| LogitBias::adding(token, amount));
                output.sampling = params.sampling.at(params.seed, position);
                output.edits = batch.push_edits(biases, self.mask.take().as_deref());
                output.top_log_probs = params.processing.ranked;
            }
        }
        self.output_row = batch.outputs.len();
        batch.outputs.push(output);
    }

    /// Takes the result of its next output, which was in this row of its step.
    pub fn record(&mut self, row: usize, result: u32) -> Event {
        let failed = result == NO_TOKEN;
        self.next_output += 1;
        let (token, finish) = match &self.kind {
            RequestKind::Score { .. } => {
                let last = self.next_output == self.rows();
                (self.tokens[self.next_output], last.then_some(Finish::MaxTokens))
            }
            RequestKind::Generate(_) if failed => (result, None),
            RequestKind::Generate(params) => {
                self.tokens.push(result);
                if params.processing.penalises() {
                    let first = self.penalised.insert(result);
                    let once = if first { params.processing.presence_penalty } else { 0.0 };
                    *self.biases.entry(result).or_default() -=
                        once + params.processing.frequency_penalty;
                }
                let ended = params.end_tokens.contains(&result).then_some(Finish::EndToken);
                (result, ended.or(self.limit(self.tokens.len())))
            }
        };
        self.over |= failed || finish.is_some();
        Event {
            request: self.id,
            row,
            token,
            finish,
            failed,
            cached_tokens: self.reused.unwrap_or(0),
        }
    }

    /// The limit that a generation has reached once it has this many tokens, its prompt included.
    fn limit(&self, tokens: usize) -> Option<Finish> {
        let RequestKind::Generate(params) = &self.kind else { return None };
        let has_all =
            (tokens - self.prompt_tokens >= params.max_tokens).then_some(Finish::MaxTokens);
        has_all.or((tokens >= self.context).then_some(Finish::ContextFull))
    }
}
