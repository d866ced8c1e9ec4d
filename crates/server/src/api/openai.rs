//! What Chat Completions and Completions have in common: a list of choices in an envelope, whole or
//! as chunks.

use quantmill_graph::TOP_LOG_PROBS_WIDTH;
use serde::Serialize;
use serde_json::{Value, json};

use super::{Events, Exchange, Fields, Writer, options, to_json};
use crate::choice::{Delta, Usage};
use crate::error::{Error, Result};
use crate::model::ServedModel;
use crate::request::{MAX_CHOICES, Request};

pub const MAX_TOP_LOGPROBS: usize = TOP_LOG_PROBS_WIDTH - 1;

/// Writes one choice, a delta at a time. It remembers what it has written.
pub trait ChoiceWriter: Clone + Send + 'static {
    const ID_PREFIX: &str;
    /// The `object` of a whole response, and of a chunk.
    const OBJECTS: [&str; 2];

    fn write<'a>(
        &mut self,
        served: &'a ServedModel,
        delta: Delta,
    ) -> impl Serialize + use<'a, Self>;
}

/// Reads the fields that both protocols have, and returns the response's writer.
pub fn read<C: ChoiceWriter>(
    fields: &mut Fields,
    request: &mut Request,
    choice: C,
) -> Result<Box<dyn Writer>> {
    request.n = fields.count("n", 1, MAX_CHOICES)?.unwrap_or(1);
    // To return the best `n` of `n` is to return all.
    if fields.peek("best_of") == Some(&request.n.to_string()) {
        fields.take::<usize>("best_of")?;
    }
    options::format(fields, "response_format", request)?;
    let ends_with_usage = fields.object("stream_options")?.flag("include_usage")?;
    Ok(Box::new(Choices { fresh: choice, choices: vec![], ends_with_usage }))
}

struct Choices<C> {
    /// The writer of a choice that has had no delta.
    fresh: C,
    choices: Vec<C>,
    /// Whether a stream's last chunk has the usage.
    ends_with_usage: bool,
}

#[derive(Serialize)]
struct Envelope<'a, T> {
    id: String,
    object: &'static str,
    created: u64,
    model: &'a str,
    choices: &'a [T],
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Value>,
}

impl<C: ChoiceWriter> Choices<C> {
    fn envelope<'a, T>(
        exchange: &'a Exchange,
        is_chunk: bool,
        choices: &'a [T],
        usage: Option<Usage>,
    ) -> Envelope<'a, T> {
        let usage = usage.map(|usage| {
            json!({
                "prompt_tokens": usage.prompt_tokens,
                "completion_tokens": usage.completion_tokens,
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
                "prompt_tokens_details": { "cached_tokens": usage.cached_tokens },
                "completion_tokens_details": {
                    "reasoning_tokens": usage.reasoning_tokens,
                    "accepted_prediction_tokens": usage.drafts.accepted,
                    "rejected_prediction_tokens": usage.drafts.drafted - usage.drafts.accepted,
                },
            })
        });
        let (id, object) =
            ([C::ID_PREFIX, &exchange.id].concat(), C::OBJECTS[usize::from(is_chunk)]);
        Envelope { id, object, created: exchange.created, model: &exchange.model, choices, usage }
    }
}

impl<C: ChoiceWriter> Writer for Choices<C> {
    fn whole(&mut self, exchange: &Exchange, choices: Vec<Delta>, usage: Usage) -> Vec<u8> {
        let write = |delta| self.fresh.clone().write(&exchange.served, delta);
        let choices = Vec::from_iter(choices.into_iter().map(write));
        to_json(&Self::envelope(exchange, false, &choices, Some(usage)))
    }

    fn delta(&mut self, exchange: &Exchange, delta: Delta, out: &mut Events) {
        if self.choices.len() <= delta.choice {
            self.choices.resize(delta.choice + 1, self.fresh.clone());
        }
        let choice = self.choices[delta.choice].write(&exchange.served, delta);
        out.data(&Self::envelope(exchange, true, &[choice], None));
    }

    fn end(&mut self, exchange: &Exchange, usage: Usage, out: &mut Events) {
        if self.ends_with_usage {
            out.data(&Self::envelope::<()>(exchange, true, &[], Some(usage)));
        }
        out.done();
    }

    fn fail(&mut self, _: &Exchange, error: &Error, out: &mut Events) {
        out.data(&error.json());
        out.done();
    }
}

pub fn finish_reason(delta: &Delta, has_call: bool) -> Option<&'static str> {
    delta.finish.map(|_| match (delta.is_cut_short(), has_call) {
        (true, _) => "length",
        (_, true) => "tool_calls",
        _ => "stop",
    })
}
