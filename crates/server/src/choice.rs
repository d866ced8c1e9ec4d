//! One answer, from tokens to reasoning, text and calls. Streams and whole responses are both made
//! of these deltas, so they cannot differ.

use std::sync::Arc;
use std::time::Instant;

use quantmill_engine::{Event, Finish, Request, StopStrings};
use quantmill_text::Utf8Stream;
use quantmill_text::reply::Part;
use tokio::sync::mpsc::UnboundedSender;

use crate::app::App;
use crate::error::Result;
use crate::request::{Endpoint, Reading};
use crate::worker::{Token, Tokens};

/// What one token adds to a choice.
pub struct Delta {
    pub choice: usize,
    pub parts: Vec<Part>,
    /// The token and the likeliest ones, if log-probabilities are wanted. An end token has none.
    pub ranking: Vec<(u32, f32)>,
    pub end: Option<End>,
}

#[derive(Clone, Copy)]
pub struct End {
    pub reason: &'static str,
    pub tokens: usize,
    pub cached_tokens: usize,
}

pub struct Choice {
    app: Arc<App>,
    index: usize,
    prompt_tokens: usize,
    tokens: Tokens,
    reading: Reading,
    characters: Utf8Stream,
    count: usize,
    has_call: bool,
}

impl Choice {
    pub fn submit(app: Arc<App>, index: usize, request: Request, reading: Reading) -> Self {
        let (prompt_tokens, tokens) = (request.prompt.len(), app.worker.submit(request));
        let characters = Utf8Stream::default();
        Self { app, index, prompt_tokens, tokens, reading, characters, count: 0, has_call: false }
    }

    /// Sends deltas until it is over or nobody listens. It never waits for the listener, so a slow
    /// client holds no pages.
    pub async fn run(self, arrival: Instant, deltas: UnboundedSender<Result<Delta>>) {
        tokio::select! {
            () = deltas.closed() => {}
            result = self.answer(arrival, &deltas) => {
                _ = result.map_err(|error| deltas.send(Err(error)));
            }
        }
    }

    async fn answer(
        mut self,
        mut since: Instant,
        deltas: &UnboundedSender<Result<Delta>>,
    ) -> Result<()> {
        loop {
            let Token { event, mut ranking } = self.tokens.next().await?;
            let now = Instant::now();
            let wait = now - std::mem::replace(&mut since, now);
            match self.count {
                0 => self.app.metrics.first_token(wait, self.prompt_tokens, event.cached_tokens),
                _ => self.app.metrics.later_token(wait),
            }
            let (parts, end) = self.read(event);
            if event.finish == Some(Finish::EndToken) {
                ranking.clear();
            }
            if !parts.is_empty() || !ranking.is_empty() || end.is_some() {
                _ = deltas.send(Ok(Delta { choice: self.index, parts, ranking, end }));
            }
            if end.is_some() {
                return Ok(());
            }
            self.guide(event).await?;
        }
    }

    fn read(
        &mut self,
        Event { token, finish, cached_tokens, .. }: Event,
    ) -> (Vec<Part>, Option<End>) {
        let (served, Reading { endpoint, splitter, stop, .. }) =
            (&self.app.served, &mut self.reading);
        let opens_message = self.count == 0 && *endpoint == Endpoint::Chat;
        self.count += 1;
        let mut parts = vec![];
        if let Some(control) =
            served.tokenizer.control_spelling(token).filter(|it| stop.mentions(it))
        {
            // All that is held back came before this token, so the stop strings must see it first.
            let mut held = splitter.push(&self.characters.finish());
            held.extend(splitter.finish());
            parts = before_stop(held, stop);
            parts.push(Part::Content(stop.push_control(control)));
        }
        let mut text = self.characters.push(match served.bytes(token) {
            _ if finish == Some(Finish::EndToken) => &[],
            [b' ', ..] if opens_message => served.tokenizer.answer_bytes(token),
            bytes => bytes,
        });
        text.extend(finish.map(|_| self.characters.finish()));
        let mut found = splitter.push(&text);
        found.extend(finish.map(|_| splitter.finish()).into_iter().flatten());
        parts.extend(before_stop(found, stop));
        parts.extend(finish.map(|_| Part::Content(stop.finish())));
        parts.retain(|part| !matches!(part, Part::Content(text) if text.is_empty()));
        self.has_call |= parts.iter().any(|part| matches!(part, Part::Call(_)));

        let finish = if stop.stopped() { Some(Finish::StopString) } else { finish };
        let reason = finish.map(|finish| match finish {
            Finish::MaxTokens | Finish::ContextFull => "length",
            _ if self.has_call => "tool_calls",
            _ => "stop",
        });
        (parts, reason.map(|reason| End { reason, tokens: self.count, cached_tokens }))
    }

    /// Gives the engine the mask for the token after this one, if it waits for that.
    async fn guide(&mut self, Event { request, token, .. }: Event) -> Result<()> {
        let Some(mut guide) = self.reading.guide.take() else { return Ok(()) };
        let work = move || (guide.advance(token).and_then(|()| guide.mask()), guide);
        let (mask, guide) = tokio::task::spawn_blocking(work).await?;
        self.tokens.guide(request, mask?);
        self.reading.guide = Some(guide);
        Ok(())
    }
}

/// Passes the content among `parts` through the stop strings, and drops all that follows a match.
fn before_stop(parts: Vec<Part>, stop: &mut StopStrings) -> Vec<Part> {
    let pass = |part| match part {
        _ if stop.stopped() => None,
        Part::Content(text) => Some(Part::Content(stop.push(&text))),
        other => Some(other),
    };
    parts.into_iter().map_while(pass).collect()
}
