//! The OpenAI-compatible HTTP server. Internal to quantmill: use `quantmill serve`.
//!
//! A request passes through these modules: `guard` authenticates it, `request` turns its JSON into
//! prompts, `worker` runs them on the engine's thread, `choice` decodes their tokens into text and
//! tool calls, and `response` writes those in OpenAI's format. The engine's thread does nothing
//! else, so the device never waits for a client, a tokenizer or a schema.

#![forbid(unsafe_code)]

mod app;
mod choice;
mod error;
mod guard;
mod lifecycle;
mod metrics;
mod model;
mod request;
mod response;
mod routes;
mod worker;

use std::time::Duration;

pub use lifecycle::{serve, termination};
pub use model::Model;

/// How a server treats its clients.
#[derive(Clone, Debug)]
pub struct Settings {
    /// The keys that clients may send as a bearer token. If there are none, no key is needed.
    pub api_keys: Vec<String>,
    /// The origins that CORS allows. `*` allows all.
    pub origins: Vec<String>,
    /// How many completions may wait, in addition to those that are running.
    pub queue: usize,
    /// How long new requests are still accepted after `/health` starts to report draining.
    pub drain_delay: Duration,
    /// How long a stream may be silent before it gets a keep-alive comment.
    pub keep_alive: Duration,
    /// Logs a message for the operator.
    pub note: fn(&str),
}
