//! Hands the deltas of a request's choices to its protocol's writer: one by one for a stream, or
//! joined for a whole response.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{Instant, Sleep, sleep};

use crate::api::{Events, Exchange, Writer};
use crate::choice::{Delta, Usage};
use crate::error::{Error, Result, json_response};
use crate::log::Record;

/// Events that are ready together are sent together, up to about this many bytes.
const BATCH_BYTES: usize = 32 << 10;

/// Builds the response to one request. Dropping it, as a lost connection does, cancels the choices.
pub struct Responder {
    pub exchange: Exchange,
    pub writer: Box<dyn Writer>,
    pub record: Arc<Record>,
    pub deltas: UnboundedReceiver<Result<Delta>>,
    /// How many choices have not ended.
    pub unfinished: usize,
}

impl Responder {
    pub async fn whole(mut self) -> Result<Response> {
        let mut choices = Vec::from_iter((0..self.unfinished).map(Delta::empty));
        while self.unfinished > 0 {
            let delta = self.receive().await?;
            choices[delta.choice].append(delta);
        }
        let usage = self.usage();
        // With log-probabilities this can be hundreds of megabytes.
        let write = move || self.writer.whole(&self.exchange, choices, usage);
        Ok(json_response(tokio::task::spawn_blocking(write).await?))
    }

    pub fn stream(mut self) -> Response {
        self.record.facts().is_streaming = true;
        let mut first = Events::default();
        self.writer.begin(&self.exchange, &mut first);
        let silence = Box::pin(sleep(self.exchange.app.settings.keep_alive));
        let batches =
            stream::unfold((Some(self), silence, first), async |(this, mut silence, mut out)| {
                let mut this = this?;
                let goes_on = !out.is_empty() || this.write_batch(silence.as_mut(), &mut out).await;
                let state = (goes_on.then_some(this), silence, Events::default());
                Some((Ok::<_, Infallible>(out.into_bytes()), state))
            });
        let headers = [
            (header::CONTENT_TYPE.as_str(), "text/event-stream"),
            (header::CACHE_CONTROL.as_str(), "no-cache"),
            // Without this nginx holds events back.
            ("x-accel-buffering", "no"),
        ];
        (headers, Body::from_stream(batches)).into_response()
    }

    /// Waits until there is something to send, writes all that is ready, and returns whether more
    /// will follow.
    async fn write_batch(&mut self, mut silence: Pin<&mut Sleep>, out: &mut Events) -> bool {
        while out.is_empty() || !self.deltas.is_empty() && out.len() < BATCH_BYTES {
            let received = tokio::select! {
                biased;
                delta = self.receive() => delta,
                () = &mut silence => {
                    self.writer.keep_alive(&self.exchange, out);
                    break;
                }
            };
            match received {
                Ok(delta) => self.writer.delta(&self.exchange, delta, out),
                Err(error) => {
                    self.record.fail(&error);
                    self.writer.fail(&self.exchange, &error, out);
                    return false;
                }
            }
            if self.unfinished == 0 {
                let usage = self.usage();
                self.writer.end(&self.exchange, usage, out);
                self.record.facts().is_streaming = false;
                return false;
            }
        }
        silence.reset(Instant::now() + self.exchange.app.settings.keep_alive);
        true
    }

    async fn receive(&mut self) -> Result<Delta> {
        let delta =
            self.deltas.recv().await.ok_or_else(|| Error::internal("a choice was lost"))??;
        self.unfinished -= usize::from(delta.finish.is_some());
        Ok(delta)
    }

    /// Each choice adds its counts to the record before it sends its last delta.
    fn usage(&self) -> Usage {
        self.record.facts().usage.unwrap_or_default()
    }
}
