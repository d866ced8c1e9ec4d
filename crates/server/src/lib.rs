//! The OpenAI-compatible HTTP server. Internal to quantmill: use `quantmill serve`.
//!
//! The way of a request: `guard` lets it in, `request` turns its JSON into prompts, `worker` runs
//! them on the engine's thread, `choice` turns their tokens into text and calls, and `response`
//! writes those in OpenAI's form. The engine's thread does nothing else, so the device never waits
//! for a client, a tokenizer or a schema.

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
    /// They must send one of these as a bearer token, unless there are none.
    pub api_keys: Vec<String>,
    /// The origins whose pages may call it from a browser. `*` stands for all.
    pub origins: Vec<String>,
    /// How many answers may wait, beside those that can run at once.
    pub queue: usize,
    /// How long it goes on taking requests once `/health` says that it is draining.
    pub drain_delay: Duration,
    /// How long a stream may be silent.
    pub keep_alive: Duration,
    /// Tells the operator something.
    pub note: fn(&str),
}
