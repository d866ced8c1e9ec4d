//! The HTTP server. Internal to quantmill: use `quantmill serve`.
//!
//! A request passes through these modules:
//!
//! 1. `connection` accepts it, and `guard` checks its origin and its key.
//! 2. Its protocol's parser, in `api`, turns its JSON into a neutral `request::Request`.
//! 3. `prepare` turns that into prompts and grammars, and has `pictures` decode any that it has.
//! 4. `worker` runs them on the engine's thread, and `choice` decodes their tokens into deltas.
//! 5. `respond` hands those to the protocol's writer, and `log` writes a line at the end.
//!
//! `models` finds each request's model, and loads it if need be. Embeddings and reranking take a
//! shorter way, in `retrieve`, to the thread in `encoding`. Images go through `drawing`.
//!
//! The engine's thread does nothing else, so the device never waits for a client, a tokenizer or a
//! schema.

#![forbid(unsafe_code)]

mod api;
mod app;
mod choice;
mod connection;
mod drawing;
mod encoding;
mod error;
mod guard;
mod health;
mod lifecycle;
mod log;
mod metrics;
mod model;
mod models;
mod offer;
mod page;
mod pictures;
mod prepare;
mod request;
mod respond;
mod retrieve;
mod routes;
mod worker;

use std::time::Duration;

pub use lifecycle::{serve, termination};
pub use model::Model;
pub use offer::{Kind, Loaded, Loader, Offer, Resident};

/// How a server treats its clients.
#[derive(Clone, Debug)]
pub struct Settings {
    /// The keys that clients may send. If there are none, no key is needed.
    pub api_keys: Vec<String>,
    /// The origins that CORS allows. `*` allows all.
    pub origins: Vec<String>,
    /// How many completions may wait, in addition to those that are running.
    pub queue: usize,
    /// How many connections may be open. It must exceed the completions that may run or wait.
    pub connections: usize,
    /// How long a client may take to send a request's head or its body, or leave a response unread.
    pub client_timeout: Duration,
    /// How long new requests are still accepted after `/health` starts to report draining.
    pub drain_delay: Duration,
    /// How long completions may go on after that.
    pub drain_timeout: Duration,
    /// How long a stream may be silent before it gets a keep-alive.
    pub keep_alive: Duration,
    /// How many bytes of responses are kept for `previous_response_id`.
    pub store_bytes: usize,
}
