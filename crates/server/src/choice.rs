//! The task behind one choice of a response: it decodes the engine's tokens into deltas, and
//! computes grammar masks. Streamed and whole responses are built from the same deltas, so they
//! cannot differ.

use std::sync::Arc;
use std::time::Instant;

use quantmill_engine::{Event, Finish};
use quantmill_text::reply::{Guide, ReplyDecoder, ReplyEvent};
use tokio::sync::mpsc::UnboundedSender;

use crate::app::App;
use crate::error::Result;
use crate::request::ChoiceRequest;
use crate::worker::{Token, Tokens};

/// What one token adds to a choice.
pub struct Delta {
    pub choice: usize,
    pub events: Vec<ReplyEvent>,
    /// The sampled token and then the likeliest ones, if log-probabilities were asked for. It is
    /// empty for an end token.
    pub ranking: Vec<(u32, f32)>,
    pub usage: Usage,
}

/// A choice's token counts so far.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub completion_tokens: usize,
    pub cached_tokens: usize,
}

pub struct Choice {
    app: Arc<App>,
    index: usize,
    prompt_tokens: usize,
    tokens: Tokens,
    decoder: ReplyDecoder,
    guide: Option<Guide>,
}

impl Choice {
    pub fn submit(app: Arc<App>, index: usize, choice: ChoiceRequest) -> Self {
        let ChoiceRequest { request, decoder, guide } = choice;
        let (prompt_tokens, tokens) = (request.prompt.len(), app.worker.submit(request));
        Self { app, index, prompt_tokens, tokens, decoder, guide }
    }

    /// Sends deltas until the choice ends or the receiver is dropped. It never waits for the
    /// receiver, so a slow client does not keep pages of the KV cache in use.
    pub async fn run(self, arrival: Instant, deltas: UnboundedSender<Result<Delta>>) {
        tokio::select! {
            () = deltas.closed() => {}
            result = self.send_deltas(arrival, &deltas) => {
                _ = result.map_err(|error| deltas.send(Err(error)));
            }
        }
    }

    async fn send_deltas(
        mut self,
        mut since: Instant,
        deltas: &UnboundedSender<Result<Delta>>,
    ) -> Result<()> {
        let mut completion_tokens = 0;
        loop {
            let Token { event, mut ranking } = self.tokens.next().await?;
            let Event { token, finish, cached_tokens, .. } = event;
            let now = Instant::now();
            let wait = now - std::mem::replace(&mut since, now);
            match completion_tokens {
                0 => self.app.metrics.first_token(wait, self.prompt_tokens, cached_tokens),
                _ => self.app.metrics.later_token(wait),
            }
            completion_tokens += 1;

            let mut events = vec![];
            self.decoder.push(&self.app.served.tokenizer, token, finish, &mut events);
            let has_ended = matches!(events.last(), Some(ReplyEvent::End(_)));
            if finish == Some(Finish::EndToken) {
                ranking.clear();
            }
            if !events.is_empty() || !ranking.is_empty() {
                let usage = Usage { completion_tokens, cached_tokens };
                _ = deltas.send(Ok(Delta { choice: self.index, events, ranking, usage }));
            }
            if has_ended {
                return Ok(());
            }
            self.send_next_mask(event).await?;
        }
    }

    /// If a grammar constrains this choice, gives the engine the mask for the token after this one.
    async fn send_next_mask(&mut self, Event { request, token, .. }: Event) -> Result<()> {
        let Some(mut guide) = self.guide.take() else { return Ok(()) };
        let work = move || (guide.advance(token).and_then(|()| guide.mask()), guide);
        let (mask, guide) = tokio::task::spawn_blocking(work).await?;
        self.tokens.guide(request, mask?);
        self.guide = Some(guide);
        Ok(())
    }
}
