//! The task behind one choice of a response: it decodes the engine's tokens into deltas, and
//! computes grammar masks. Streamed and whole responses are built from the same deltas, so they
//! cannot differ.

use std::sync::Arc;
use std::time::Instant;

use quantmill_engine::{DraftCounts, Event, EventKind, Finish};
use quantmill_text::reply::{Guide, ReplyDecoder, ReplyEvent};
use tokio::sync::mpsc::UnboundedSender;

use crate::app::{App, Phase, Place};
use crate::error::{Error, Result};
use crate::log::Record;
use crate::models::{Language, Lease};
use crate::prepare::ChoiceRequest;
use crate::worker::{Ranking, Token, Tokens};

/// What one or more tokens add to a choice.
#[derive(Default)]
pub struct Delta {
    pub choice: usize,
    /// The prompt, in the first delta of a choice that echoes it.
    pub echo: Option<Arc<Echo>>,
    /// All but [`ReplyEvent::End`].
    pub events: Vec<ReplyEvent>,
    /// If log-probabilities were asked for: those of an echo's tokens after its first, and then
    /// those of the sampled tokens.
    pub rankings: Vec<Ranking>,
    /// Set in the last delta.
    pub finish: Option<Finish>,
    /// The stop string that ended the choice.
    pub stop_string: Option<String>,
    /// The choice's counts so far.
    pub usage: Usage,
}

pub struct Echo {
    pub text: String,
    pub tokens: Vec<u32>,
    /// Whether the first token is a BOS token that is not in the text.
    pub has_added_bos: bool,
}

#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub prompt_tokens: usize,
    /// Those of the prompt's tokens that were found in the prefix cache.
    pub cached_tokens: usize,
    pub completion_tokens: usize,
    /// Those of the completion's tokens that went to reasoning.
    pub reasoning_tokens: usize,
    pub drafts: DraftCounts,
}

impl Delta {
    pub fn empty(choice: usize) -> Self {
        Self { choice, ..Self::default() }
    }

    /// Adds the next delta of the same choice. Text of one kind is joined into one event.
    pub fn append(&mut self, next: Self) {
        use ReplyEvent::{CallArguments, Content, Reasoning};
        for event in next.events {
            match (self.events.last_mut(), event) {
                (Some(Reasoning(text)), Reasoning(more))
                | (Some(Content(text)), Content(more))
                | (Some(CallArguments(text)), CallArguments(more)) => *text += &more,
                (_, event) => self.events.push(event),
            }
        }
        self.echo = self.echo.take().or(next.echo);
        self.rankings.extend(next.rankings);
        (self.finish, self.stop_string, self.usage) = (next.finish, next.stop_string, next.usage);
    }

    /// Whether the choice has ended at a limit, and not of its own accord.
    pub fn is_cut_short(&self) -> bool {
        self.finish.is_some_and(Finish::is_cut_short)
    }
}

pub struct Choice {
    app: Arc<App>,
    record: Arc<Record>,
    _place: Place,
    index: usize,
    tokens: Tokens,
    model: Arc<Lease<Language>>,
    decoder: ReplyDecoder,
    guide: Option<Guide>,
    echo: Option<Arc<Echo>>,
    counts_prompt: bool,
    usage: Usage,
}

impl Choice {
    pub fn submit(
        app: Arc<App>,
        model: Arc<Lease<Language>>,
        record: Arc<Record>,
        _place: Place,
        index: usize,
        choice: ChoiceRequest,
    ) -> Self {
        let ChoiceRequest { request, decoder, guide, logprobs, echo, counts_prompt } = choice;
        let usage = Usage { prompt_tokens: request.prompt.len(), ..Usage::default() };
        let tokens = model.worker.submit(request, logprobs);
        Self {
            app,
            record,
            _place,
            index,
            tokens,
            model,
            decoder,
            guide,
            echo,
            counts_prompt,
            usage,
        }
    }

    /// Sends deltas until the choice ends or the receiver is dropped. It never waits for the
    /// receiver, so a slow client holds neither its place nor pages of the KV cache any longer than
    /// a fast one.
    pub async fn run(mut self, deltas: UnboundedSender<Result<Delta>>) {
        let app = self.app.clone();
        let last = tokio::select! {
            last = self.send_all_but_last(&deltas) => last,
            () = deltas.closed() => Err(Error::internal("the client has left")),
            () = app.reached(Phase::Overdue) => Err(Error::shutting_down()),
        };
        self.report(last.as_ref().ok().and_then(|delta| delta.finish));
        // Free the place in the queue before the end is sent, so the client's next request finds it.
        drop(self);
        _ = deltas.send(last);
    }

    /// Returns the last delta.
    async fn send_all_but_last(
        &mut self,
        deltas: &UnboundedSender<Result<Delta>>,
    ) -> Result<Delta> {
        let mut delta = Delta { echo: self.echo.clone(), ..Delta::empty(self.index) };
        let (mut last_token, mut last_text_at) = (None, 0);
        loop {
            let Token { event, ranking } = self.tokens.next().await?;
            // Scoring clients count back from the end, so an echo ranks its end token too.
            let is_shown = event.finish != Some(Finish::EndToken) || self.echo.is_some();
            delta.rankings.extend(ranking.filter(|_| is_shown));
            (self.usage.cached_tokens, self.usage.drafts) = (event.cached_tokens, event.drafts);
            if event.kind != EventKind::Prompt && last_token.is_none() {
                self.app.metrics.prompt(self.usage.prompt_tokens, event.cached_tokens);
            }
            if event.kind == EventKind::Sampled {
                self.count_token(&mut last_token);
                let (tokenizer, events) = (&self.model.served.tokenizer, &mut delta.events);
                self.decoder.push(tokenizer, event.token, event.finish, events);
                delta.finish = match events.pop_if(|last| matches!(last, ReplyEvent::End(_))) {
                    Some(ReplyEvent::End(finish)) => Some(finish),
                    _ => None,
                };
            } else {
                delta.finish = event.finish;
            }
            if let Some(first) = delta.events.first() {
                let tokens = self.usage.completion_tokens;
                let since_last_text = tokens - std::mem::replace(&mut last_text_at, tokens);
                if matches!(first, ReplyEvent::Reasoning(_)) {
                    self.usage.reasoning_tokens += since_last_text;
                }
            }
            delta.usage = self.usage;
            if delta.finish.is_some() {
                delta.stop_string = self.decoder.stop_string().map(String::from);
                return Ok(delta);
            }
            if event.kind == EventKind::Sampled {
                if !delta.events.is_empty() || !delta.rankings.is_empty() {
                    _ = deltas.send(Ok(std::mem::replace(&mut delta, Delta::empty(self.index))));
                }
                self.send_masks(event).await?;
            }
        }
    }

    fn count_token(&mut self, last_token: &mut Option<Instant>) {
        let (now, metrics) = (Instant::now(), &self.app.metrics);
        match last_token.replace(now) {
            Some(last) => metrics.later_token(now - last),
            None => {
                let wait = now - self.record.arrival;
                metrics.first_token(wait);
                self.record.facts().first_token.get_or_insert(wait);
            }
        }
        self.usage.completion_tokens += 1;
    }

    /// If a grammar constrains this choice, gives the engine any masks that it waits for.
    async fn send_masks(&mut self, event: Event) -> Result<()> {
        let Some(mut guide) = self.guide.take() else { return Ok(()) };
        let work = move || (event.advance(&mut guide), guide);
        let (masks, guide) = tokio::task::spawn_blocking(work).await?;
        masks?.into_iter().for_each(|masks| self.tokens.guide(event.request, masks));
        self.guide = Some(guide);
        Ok(())
    }

    /// Adds this choice's counts to those of its request.
    fn report(&self, finish: Option<Finish>) {
        let mut facts = self.record.facts();
        facts.finish = finish.or(facts.finish);
        let total = facts.usage.get_or_insert_default();
        total.completion_tokens += self.usage.completion_tokens;
        total.reasoning_tokens += self.usage.reasoning_tokens;
        total.drafts += self.usage.drafts;
        if self.counts_prompt {
            total.prompt_tokens += self.usage.prompt_tokens;
            total.cached_tokens += self.usage.cached_tokens;
        }
    }
}
