//! A request in progress: its tokens so far, and what its next output rows need.

use std::ops::Range;

use quantmill_graph::{
    Batch, LogitBias, LogitEdits, NO_TOKEN, OutputRow, PAGE_TOKENS, PREVIOUS_OUTPUT, Phase,
};

use crate::drafts::DECODE_DRAFTS;
use crate::pages::PageTables;
use crate::processing::Penalties;
use crate::slots::SequenceSlot;
use crate::vision::PromptPictures;
use crate::{
    Adaptation, CacheScope, DraftCounts, Event, EventKind, Finish, GenerationConfig, Request,
    RequestGroup, RequestId, RequestKind,
};

/// All but its pages and its slot outlasts a preemption, so it then goes on as if there had been none.
#[derive(Debug)]
pub struct Task {
    pub id: RequestId,
    pub adaptation: Adaptation,
    pub scope: CacheScope,
    pub group: RequestGroup,
    /// Its place in the queue: the time of its arrival, or of the last start in its group.
    pub turn: u64,
    /// How many of its tokens the prefix cache had when it began to wait.
    pub expected_cached: usize,
    /// If requests wait for a prefix that it is computing, the rows that the shortest has left.
    pub awaited_by: Option<usize>,
    /// Those that the host knows.
    pub tokens: Vec<u32>,
    pub pictures: PromptPictures,
    /// The position of its first generated token.
    pub decode_from: usize,
    /// Whether the prefix cache must tell its generated tokens from the same ones in a prompt.
    pub caches_by_phase: bool,
    pub pages: PageTables,
    /// It means something only while the task runs on a recurrent model.
    pub slot: SequenceSlot,
    /// How many positions are in the KV cache or in a step in flight.
    pub scheduled: usize,
    /// The position of the next row whose result has not been read.
    pub next_output: usize,
    /// For its next token, if it is guided.
    mask: Option<Vec<u32>>,
    /// Likewise for the token after each of its drafts.
    draft_masks: Vec<Vec<u32>>,
    /// The guesses that follow its newest token in its next step, or in the one in flight. They count
    /// neither as `tokens` nor as `scheduled` until they are accepted.
    pub drafts: Vec<u32>,
    pub draft_counts: DraftCounts,
    pub over: bool,
    /// Which output row of its last step it had.
    output_row: usize,
    /// How much of the prompt it found in the prefix cache when it first started.
    reused: Option<usize>,
    guided: bool,
    kind: RequestKind,
    prompt_tokens: usize,
    context: usize,
    penalties: Penalties,
}

impl Task {
    pub fn new(id: RequestId, request: Request, context: usize) -> Self {
        let Request { prompt, pictures, mut kind, adaptation, scope, group, generated } = request;
        let next_output = kind.first_output(prompt.len());
        let mask = match &mut kind {
            RequestKind::Score { .. } => None,
            RequestKind::Generate(params) => params.processing.mask.take(),
        };
        Self {
            id,
            adaptation,
            scope,
            group,
            turn: id.0,
            expected_cached: 0,
            awaited_by: None,
            prompt_tokens: prompt.len(),
            decode_from: prompt.len().saturating_sub(generated),
            caches_by_phase: false,
            tokens: prompt,
            pictures,
            pages: PageTables::default(),
            slot: SequenceSlot::default(),
            scheduled: 0,
            next_output,
            output_row: 0,
            reused: None,
            guided: mask.is_some(),
            mask,
            draft_masks: vec![],
            drafts: vec![],
            draft_counts: DraftCounts::default(),
            over: false,
            kind,
            context,
            penalties: Penalties::default(),
        }
    }

    /// The tokens that its first output is predicted from.
    pub fn prompt_tokens(&self) -> usize {
        match self.kind {
            RequestKind::Score { from } => from + 1,
            RequestKind::Generate(_) => self.prompt_tokens,
        }
    }

    /// Whether it has yet to compute a page of its prompt that the waiting `other` starts with too.
    pub fn is_computing_prefix_of(&self, other: &Self) -> bool {
        let known = self.pages.cached.max(other.expected_cached);
        let next_page = (known + 1).next_multiple_of(PAGE_TOKENS);
        let (ours, theirs) =
            (&self.tokens[..self.prompt_tokens], &other.tokens[..other.next_output]);
        let shares = |end| ours.get(..end).is_some_and(|prefix| theirs.starts_with(prefix));
        (self.scope, self.adaptation.identity()) == (other.scope, other.adaptation.identity())
            && shares(next_page)
            && self.pictures.digests(0..next_page) == other.pictures.digests(0..next_page)
    }

    /// Goes on from what `pages` hold.
    pub fn start(&mut self, pages: PageTables) {
        self.reused.get_or_insert(pages.cached);
        (self.scheduled, self.pages) = (pages.cached, pages);
    }

    /// Gives up its pages. If it is to start again, none of its rows may be in flight.
    pub fn take_pages(&mut self) -> PageTables {
        self.scheduled = 0;
        self.drafts.clear();
        std::mem::take(&mut self.pages)
    }

    /// How many positions can be computed now. The last of a scored prompt never is. A token that
    /// a step in flight is sampling counts, unless it is certain to be the last.
    pub fn rows(&self) -> usize {
        let known = self.tokens.len();
        match self.kind {
            RequestKind::Score { .. } => known - 1,
            RequestKind::Generate(_) => {
                known + usize::from(self.scheduled >= known && self.limit(known + 1).is_none())
            }
        }
    }

    /// How many of those have not been scheduled.
    pub fn pending(&self) -> usize {
        self.rows() - self.scheduled
    }

    /// The phase of its next row. Tokens that are computed again after a preemption keep theirs.
    pub fn phase(&self) -> Phase {
        if self.scheduled < self.decode_from { Phase::Prefill } else { Phase::Decode }
    }

    /// How many of the pending rows want a result.
    pub fn pending_outputs(&self) -> usize {
        self.rows() - self.scheduled.max(self.next_output)
    }

    /// Takes the mask for its next token, then those for as many of its drafts as are to stay.
    pub fn guide(&mut self, masks: Vec<Vec<u32>>) {
        let mut masks = masks.into_iter();
        (self.mask, self.draft_masks) = (masks.next(), masks.collect());
        self.drafts.truncate(self.draft_masks.len());
    }

    pub fn awaits_mask(&self) -> bool {
        self.guided && self.mask.is_none()
    }

    /// Whether the host must see each token before the next row can be scheduled.
    pub fn needs_each_token(&self) -> bool {
        self.guided
            || matches!(&self.kind, RequestKind::Generate(params) if params.processing.penalises())
    }

    /// How it samples, unless it only scores.
    pub fn generation(&self) -> Option<&GenerationConfig> {
        if let RequestKind::Generate(params) = &self.kind { Some(params) } else { None }
    }

    /// How many drafts its limits leave room for in its next step. It has none unless it is decoding.
    pub fn room_for_drafts(&self) -> usize {
        let is_decoding = self.tokens.len() > self.prompt_tokens && self.pending() == 1;
        let Some(params) = self.generation().filter(|_| is_decoding) else { return 0 };
        let end = self.prompt_tokens.saturating_add(params.max_tokens).min(self.context);
        // The row of the last draft gives one more token.
        let room = end - self.rows() - 1;
        if self.guided { room.min(DECODE_DRAFTS) } else { room }
    }

    /// Its tokens at these positions, as a batch takes them.
    pub fn ids(&self, positions: Range<usize>) -> impl Iterator<Item = u32> {
        let in_flight = PREVIOUS_OUTPUT | self.output_row as u32;
        positions.map(move |position| self.tokens.get(position).copied().unwrap_or(in_flight))
    }

    /// Asks `batch` for the result of its `row`, which is at `position`.
    pub fn request_output(&mut self, batch: &mut Batch, row: usize, position: usize) {
        let mut output = OutputRow { row, ..OutputRow::default() };
        match (&self.kind, (position + 1).checked_sub(self.prompt_tokens)) {
            (RequestKind::Score { .. }, _) => output.target = self.tokens[position + 1],
            // A ranking starts with the sampled token, so the prompt's next token is forced.
            (RequestKind::Generate(_), None) => {
                let forced = LogitBias::adding(self.tokens[position + 1], -LogitEdits::FORBIDDEN);
                output.edits = batch.push_edits([forced], None);
                output.top_log_probs = true;
            }
            (RequestKind::Generate(params), Some(generated)) => {
                let (processing, mask) = (&params.processing, self.mask.take());
                let must_go_on = generated < processing.min_tokens
                    && mask.as_ref().is_none_or(|mask| allows_other_than(mask, &params.end_tokens));
                let forbidden = if must_go_on { &params.end_tokens[..] } else { &[] };
                let biases =
                    self.penalties.biases(processing, &self.tokens, self.prompt_tokens, forbidden);
                output.sampling = params.sampling.at(params.seed, position);
                output.edits = batch.push_edits(biases, mask.as_deref());
                output.top_log_probs = processing.ranked;
            }
        }
        self.output_row = batch.outputs.len();
        batch.outputs.push(output);
    }

    /// Asks `batch` for the results of its drafts, which start at `first_row`. Each row's penalties
    /// assume that the drafts up to it are right.
    pub fn request_draft_outputs(&mut self, batch: &mut Batch, first_row: usize) {
        if self.drafts.is_empty() {
            return;
        }
        let (known, penalties) = (self.tokens.len(), self.penalties.clone());
        let mut masks = std::mem::take(&mut self.draft_masks).into_iter();
        for index in 0..self.drafts.len() {
            self.mask = masks.next();
            self.tokens.push(self.drafts[index]);
            self.request_output(batch, first_row + index, known + index);
        }
        self.tokens.truncate(known);
        self.penalties = penalties;
    }

    /// Takes the result of its next output, which was in this row of its step.
    pub fn record(&mut self, row: usize, result: u32) -> Event {
        let failed = result == NO_TOKEN;
        self.next_output += 1;
        let (kind, token, finish) = match &self.kind {
            RequestKind::Score { .. } => {
                let finish = (self.next_output == self.rows()).then_some(Finish::MaxTokens);
                (EventKind::Prompt, self.tokens[self.next_output], finish)
            }
            RequestKind::Generate(_) if failed => (EventKind::Empty, NO_TOKEN, None),
            RequestKind::Generate(_) if self.next_output < self.prompt_tokens => {
                (EventKind::Prompt, self.tokens[self.next_output], None)
            }
            RequestKind::Generate(params) if params.max_tokens == 0 => {
                (EventKind::Empty, NO_TOKEN, Some(Finish::MaxTokens))
            }
            RequestKind::Generate(params) => {
                self.tokens.push(result);
                let ended = params.end_tokens.contains(&result).then_some(Finish::EndToken);
                (EventKind::Sampled, result, ended.or(self.limit(self.tokens.len())))
            }
        };
        self.over |= failed || finish.is_some();
        let (cached_tokens, drafts) = (self.reused.unwrap_or(0), self.draft_counts);
        let (request, to_guide) = (self.id, None);
        Event { request, row, kind, token, finish, failed, cached_tokens, drafts, to_guide }
    }

    /// The limit that a generation has reached once it has this many tokens, its prompt included.
    fn limit(&self, tokens: usize) -> Option<Finish> {
        let RequestKind::Generate(params) = &self.kind else { return None };
        let has_all =
            (tokens - self.prompt_tokens >= params.max_tokens).then_some(Finish::MaxTokens);
        has_all.or((tokens >= self.context).then_some(Finish::ContextFull))
    }
}

/// Whether a mask allows any token but these.
fn allows_other_than(mask: &[u32], tokens: &[u32]) -> bool {
    let mut others = mask.to_vec();
    tokens.iter().for_each(|&token| others[token as usize / 32] &= !(1 << (token % 32)));
    others.iter().any(|&word| word != 0)
}
