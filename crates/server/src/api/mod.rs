//! The protocols. Each is one parser, from JSON to a [`Request`], and one [`Writer`], from
//! [`Delta`]s to JSON. Nothing else in the server knows a protocol's shapes.

pub mod chat;
pub mod completions;
mod fields;
mod history;
pub mod images;
pub mod infill;
mod logprobs;
pub mod messages;
mod openai;
mod options;
mod policy;
pub mod responses;
pub mod retrieval;
pub mod tokens;

use std::sync::Arc;

use quantmill_engine::CacheScope;
use serde::Serialize;

pub use self::fields::Fields;
pub use self::options::is_hosted;
use self::policy::Leftovers;
use crate::app::App;
use crate::choice::{Delta, Usage};
use crate::error::{Error, Result};
use crate::guard::Client;
use crate::log::Record;
use crate::model::ServedModel;
use crate::request::Request;

/// The size limit of `tools`. An agent with several MCP servers sends hundreds of kilobytes.
const MAX_TOOLS_BYTES: usize = 1 << 20;

/// What a parser has at hand, apart from the body.
pub struct Context<'a> {
    pub app: &'a App,
    /// The model that the request has chosen.
    pub served: &'a ServedModel,
    /// The client's own scope.
    pub scope: CacheScope,
    pub leftovers: Leftovers,
    pub body_bytes: usize,
}

pub type Parser<T> = fn(&mut Fields, &mut Context) -> Result<T>;
/// A request to generate, and the writer of its response.
pub type Parsed = (Request, Box<dyn Writer>);

/// Runs a parser over a body, and then applies the policy for the fields that it has left.
pub fn parse<T>(
    app: &App,
    served: &ServedModel,
    client: &Client,
    body: &[u8],
    parser: Parser<T>,
) -> Result<T> {
    let mut fields = Fields::of_body(body)?;
    let (scope, leftovers) = (client.scope, Leftovers::default());
    let mut context = Context { app, served, scope, leftovers, body_bytes: body.len() };
    let parsed = parser(&mut fields, &mut context)?;
    judge_rest(&fields, context.leftovers, &client.record).map(|()| parsed)
}

/// Refuses or logs the fields that no parser has read.
pub fn judge_rest(fields: &Fields, mut leftovers: Leftovers, record: &Record) -> Result<()> {
    leftovers.add(fields);
    record.facts().ignored = std::mem::take(&mut leftovers.ignored);
    leftovers.check()
}

/// What every writer needs to know of its request.
pub struct Exchange {
    pub app: Arc<App>,
    pub served: Arc<ServedModel>,
    /// The id in the log and in the headers.
    pub id: String,
    /// The name of the model that answers.
    pub model: String,
    /// As a Unix time.
    pub created: u64,
}

/// Writes one response. It gets either one call of `whole`, or `begin`, every `delta`, and then `end`
/// or `fail`.
pub trait Writer: Send {
    /// The body of a response that is not streamed. Each choice is one delta.
    fn whole(&mut self, exchange: &Exchange, choices: Vec<Delta>, usage: Usage) -> Vec<u8>;

    fn begin(&mut self, _: &Exchange, _: &mut Events) {}

    fn delta(&mut self, exchange: &Exchange, delta: Delta, out: &mut Events);

    fn end(&mut self, exchange: &Exchange, usage: Usage, out: &mut Events);

    fn fail(&mut self, exchange: &Exchange, error: &Error, out: &mut Events);

    /// Breaks a long silence, which proxies and clients would take for a dead connection.
    fn keep_alive(&mut self, _: &Exchange, out: &mut Events) {
        out.0.extend(b":\n\n");
    }

    /// Whether a request for a stream gets this refusal within a stream, and not as a status.
    fn streams_refusal(&self, _: &Error) -> bool {
        false
    }
}

/// Server-sent events that are ready to be sent. Compact JSON has no line breaks, so each needs only
/// one `data` line.
#[derive(Default)]
pub struct Events(Vec<u8>);

impl Events {
    pub fn data(&mut self, data: &impl Serialize) {
        self.0.extend(b"data: ");
        write_json(&mut self.0, data);
        self.0.extend(b"\n\n");
    }

    /// An event whose name is its `type`.
    pub fn typed(&mut self, data: &serde_json::Value) {
        self.0.extend(format!("event: {}\n", data["type"].as_str().unwrap_or("")).as_bytes());
        self.data(data);
    }

    /// The end of a stream of OpenAI's chunks.
    pub fn done(&mut self) {
        self.0.extend(b"data: [DONE]\n\n");
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn into_bytes(self) -> Vec<u8> {
        self.0
    }
}

fn write_json(out: &mut Vec<u8>, value: &impl Serialize) {
    serde_json::to_writer(out, value).expect("every key of a response is a string");
}

fn to_json(value: &impl Serialize) -> Vec<u8> {
    let mut json = vec![];
    write_json(&mut json, value);
    json
}
