//! Writes the deltas of a request's choices in OpenAI's format: a chunk for each, or one response.

use std::convert::Infallible;
use std::sync::Arc;

use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use quantmill_text::reply::{Finish, ReplyEvent};
use serde_json::{Map, Value, json};
use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::UnboundedReceiver;

use crate::app::{App, unix_time};
use crate::choice::{Delta, Usage};
use crate::error::{Error, Result, json_response};
use crate::request::{Endpoint, ResponseOptions};

/// Builds the response to one request. Dropping it, as a lost connection does, cancels the choices.
pub struct Responder {
    app: Arc<App>,
    options: ResponseOptions,
    deltas: UnboundedReceiver<Result<Delta>>,
    choices: Vec<PendingChoice>,
    id: String,
    created: u64,
    _slots: OwnedSemaphorePermit,
}

/// The part of a choice that has not been sent yet, and counts of what has.
#[derive(Default)]
struct PendingChoice {
    reasoning: String,
    content: String,
    calls: Vec<Call>,
    rankings: Vec<Vec<(u32, f32)>>,
    finish: Option<Finish>,
    usage: Usage,
    has_call: bool,
    has_role: bool,
    calls_written: usize,
    text_offset: usize,
}

struct Call {
    name: String,
    arguments: String,
}

fn random_id(length: usize) -> String {
    std::iter::repeat_with(fastrand::alphanumeric).take(length).collect()
}

impl Responder {
    pub fn new(
        app: Arc<App>,
        options: ResponseOptions,
        deltas: UnboundedReceiver<Result<Delta>>,
        slots: OwnedSemaphorePermit,
    ) -> Self {
        let choices = (0..options.prompts * options.n).map(|_| PendingChoice::default()).collect();
        let prefix = if options.endpoint == Endpoint::Chat { "chatcmpl" } else { "cmpl" };
        let id = format!("{prefix}-{}", random_id(24));
        Self { app, options, deltas, choices, id, created: unix_time(), _slots: slots }
    }

    pub async fn respond(mut self) -> Result<Response> {
        if self.options.stream {
            return Ok(self.stream());
        }
        while self.receive().await?.is_some() {}
        let choices = (0..self.choices.len()).map(|index| self.write_choice(index)).collect();
        Ok(json_response(&self.envelope(choices, true)))
    }

    fn stream(self) -> Response {
        let keep_alive = KeepAlive::new().interval(self.app.settings.keep_alive);
        let chunks = stream::unfold(Some(self), async |responder| {
            let mut this = responder?;
            match this.receive().await {
                Ok(Some(index)) => {
                    let choice = this.write_choice(index);
                    Some((this.envelope(vec![choice], false), Some(this)))
                }
                Ok(None) => this.options.stream_usage.then(|| (this.envelope(vec![], true), None)),
                Err(error) => Some((error.json(), None)),
            }
        });
        let lines = chunks.map(|chunk| chunk.to_string()).chain(stream::iter(["[DONE]".into()]));
        let events = lines.map(|line| Ok::<_, Infallible>(Event::default().data(line)));
        // Without this header nginx holds chunks back.
        ([("x-accel-buffering", "no")], Sse::new(events).keep_alive(keep_alive)).into_response()
    }

    /// Adds the next delta to its choice and returns that choice's index, or `None` once all have
    /// ended.
    async fn receive(&mut self) -> Result<Option<usize>> {
        if self.choices.iter().all(|pending| pending.finish.is_some()) {
            return Ok(None);
        }
        let delta = self.deltas.recv().await.ok_or_else(|| Error::internal("a choice was lost"))?;
        let Delta { choice, events, ranking, usage } = delta?;
        let pending = &mut self.choices[choice];
        events.into_iter().try_for_each(|event| pending.add(event))?;
        pending.rankings.extend((!ranking.is_empty()).then_some(ranking));
        pending.usage = usage;
        Ok(Some(choice))
    }

    fn envelope(&self, choices: Vec<Value>, with_usage: bool) -> Value {
        let ResponseOptions { endpoint, model, stream, n, prompt_tokens, .. } = &self.options;
        let object = match (endpoint, stream) {
            (Endpoint::Chat, true) => "chat.completion.chunk",
            (Endpoint::Chat, false) => "chat.completion",
            (Endpoint::Completion, _) => "text_completion",
        };
        let mut envelope =
            json!({ "id": self.id, "object": object, "created": self.created, "model": model });
        envelope["choices"] = choices.into();
        if with_usage {
            let usages = || self.choices.iter().map(|pending| pending.usage);
            let tokens: usize = usages().map(|usage| usage.completion_tokens).sum();
            // A prompt counts once, however many choices it has.
            let cached: usize = usages().step_by(*n).map(|usage| usage.cached_tokens).sum();
            envelope["usage"] = json!({
                "prompt_tokens": prompt_tokens,
                "completion_tokens": tokens,
                "total_tokens": prompt_tokens + tokens,
                "prompt_tokens_details": { "cached_tokens": cached },
            });
        }
        envelope
    }

    /// Moves what is pending for a choice into JSON.
    fn write_choice(&mut self, index: usize) -> Value {
        let (ResponseOptions { endpoint, stream, logprobs, .. }, pending) =
            (&self.options, &mut self.choices[index]);
        let (name, body) = match endpoint {
            Endpoint::Chat => (if *stream { "delta" } else { "message" }, pending.message(*stream)),
            Endpoint::Completion => ("text", std::mem::take(&mut pending.content).into()),
        };
        let logprobs = logprobs.map(|top| match endpoint {
            Endpoint::Chat => pending.chat_logprobs(&self.app, top),
            Endpoint::Completion => pending.completion_logprobs(&self.app, top),
        });
        let reason = pending.finish_reason();
        json!({ "index": index, name: body, "logprobs": logprobs, "finish_reason": reason })
    }
}

impl PendingChoice {
    fn add(&mut self, event: ReplyEvent) -> Result<()> {
        match event {
            ReplyEvent::Reasoning(text) => self.reasoning += &text,
            ReplyEvent::Content(text) => self.content += &text,
            ReplyEvent::CallStart(name) => {
                self.calls.push(Call { name, arguments: String::new() });
                self.has_call = true;
            }
            ReplyEvent::CallArguments(text) => {
                let unstarted = || Error::internal("arguments came without a tool call");
                self.calls.last_mut().ok_or_else(unstarted)?.arguments += &text;
            }
            ReplyEvent::End(finish) => self.finish = Some(finish),
        }
        Ok(())
    }

    fn finish_reason(&self) -> Option<&'static str> {
        self.finish.map(|finish| match finish {
            Finish::MaxTokens | Finish::ContextFull => "length",
            _ if self.has_call => "tool_calls",
            _ => "stop",
        })
    }

    fn message(&mut self, stream: bool) -> Value {
        let mut message = Map::new();
        let mut put = |name: &str, value: Value| message.insert(name.into(), value);
        if !std::mem::replace(&mut self.has_role, true) {
            put("role", "assistant".into());
            put("content", self.calls.is_empty().then_some("").into());
        }
        for (name, text) in
            [("content", &mut self.content), ("reasoning_content", &mut self.reasoning)]
        {
            if !text.is_empty() {
                put(name, std::mem::take(text).into());
            }
        }
        if !self.calls.is_empty() {
            let write = |Call { name, arguments }| {
                // Mistral's templates refuse any id but nine letters and digits.
                let function = json!({ "name": name, "arguments": arguments });
                let mut call =
                    json!({ "id": random_id(9), "type": "function", "function": function });
                if stream {
                    call["index"] = self.calls_written.into();
                }
                self.calls_written += 1;
                call
            };
            put("tool_calls", self.calls.drain(..).map(write).collect());
        }
        message.into()
    }

    fn chat_logprobs(&mut self, app: &App, top: usize) -> Value {
        let entry = |&(token, logprob): &(u32, f32)| {
            let bytes = app.served.bytes(token);
            json!({ "token": String::from_utf8_lossy(bytes), "logprob": logprob, "bytes": bytes })
        };
        let content = self.rankings.drain(..).map(|ranking| {
            let mut chosen = entry(&ranking[0]);
            chosen["top_logprobs"] = ranking[1..].iter().take(top).map(entry).collect();
            chosen
        });
        json!({ "content": Value::from_iter(content) })
    }

    fn completion_logprobs(&mut self, app: &App, top: usize) -> Value {
        let text = |token| String::from_utf8_lossy(app.served.bytes(token)).into_owned();
        let [mut tokens, mut logprobs, mut tops, mut offsets] = [const { Vec::<Value>::new() }; 4];
        for ranking in self.rankings.drain(..) {
            let (token, logprob) = ranking[0];
            let mut likeliest = Map::new();
            for &(token, logprob) in ranking[1..].iter().take(top).chain(&ranking[..1]) {
                likeliest.entry(text(token)).or_insert(logprob.into());
            }
            tokens.push(text(token).into());
            logprobs.push(logprob.into());
            tops.push(likeliest.into());
            offsets.push(self.text_offset.into());
            let starts_character = |byte: &&u8| !(0x80..0xc0).contains(*byte);
            self.text_offset += app.served.bytes(token).iter().filter(starts_character).count();
        }
        json!({
            "tokens": tokens,
            "token_logprobs": logprobs,
            "top_logprobs": tops,
            "text_offset": offsets,
        })
    }
}
