//! Writes a message: a list of blocks, or the events that build them.

use axum::http::StatusCode;
use quantmill_text::reply::{Finish, ReplyEvent};
use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};

use crate::api::{Events, Exchange, Writer, to_json};
use crate::app::random_id;
use crate::choice::{Delta, Usage};
use crate::error::Error;

#[derive(Default)]
pub struct MessageWriter {
    has_started: bool,
    /// How many blocks have been started, and the kind of the last if it is still open.
    blocks: usize,
    open: Option<Block>,
    has_call: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Block {
    Thinking,
    Text,
    ToolUse,
}

#[derive(Serialize)]
struct Message {
    #[serde(flatten)]
    fields: Value,
    content: Vec<WholeBlock>,
}

#[derive(Serialize)]
struct WholeBlock {
    #[serde(flatten)]
    fields: Value,
    /// A call's arguments as the model wrote them. A `Value` would round an integer beyond 64 bits.
    #[serde(skip_serializing_if = "Option::is_none")]
    input: Option<Box<RawValue>>,
}

/// An error in Anthropic's shape.
pub fn error(error: &Error, id: &str) -> Value {
    let kind = match error.status {
        StatusCode::UNAUTHORIZED => "authentication_error",
        StatusCode::FORBIDDEN => "permission_error",
        StatusCode::NOT_FOUND => "not_found_error",
        StatusCode::REQUEST_TIMEOUT => "timeout_error",
        StatusCode::PAYLOAD_TOO_LARGE => "request_too_large",
        StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
        status if status.is_server_error() => "api_error",
        _ => "invalid_request_error",
    };
    json!({ "type": "error", "error": { "type": kind, "message": error.message }, "request_id": id })
}

fn message(exchange: &Exchange, content: Vec<WholeBlock>, ending: &Value, usage: Usage) -> Message {
    let fields = json!({
        "id": format!("msg_{}", exchange.id),
        "type": "message",
        "role": "assistant",
        "model": exchange.model,
        "stop_reason": ending["stop_reason"],
        "stop_sequence": ending["stop_sequence"],
        "usage": usage_json(usage),
    });
    Message { fields, content }
}

/// Here `input_tokens` leaves out what was cached.
fn usage_json(usage: Usage) -> Value {
    json!({
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": usage.cached_tokens,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": { "thinking_tokens": usage.reasoning_tokens },
    })
}

fn tool_use(name: &str) -> Value {
    json!({ "type": "tool_use", "id": format!("toolu_{}", random_id(24)), "name": name })
}

/// An input must be an object. One that is not whole is kept, but fits no tool.
fn input_of(arguments: &str) -> Option<Box<RawValue>> {
    let invalid = |_| to_raw_value(&json!({ "INVALID_JSON": arguments }));
    RawValue::from_string(arguments.into()).or_else(invalid).ok()
}

/// Clients drop reasoning that has no signature. We never check it, so any text will do.
fn signature(exchange: &Exchange) -> &str {
    &exchange.id
}

impl MessageWriter {
    fn ending(&self, delta: &Delta) -> Value {
        let reason = match delta.finish {
            Some(Finish::MaxTokens | Finish::UnfinishedCall) => "max_tokens",
            Some(Finish::ContextFull) => "model_context_window_exceeded",
            _ if self.has_call => "tool_use",
            Some(Finish::StopString) => "stop_sequence",
            _ => "end_turn",
        };
        let sequence = delta.stop_string.as_ref().filter(|_| reason == "stop_sequence");
        json!({ "stop_reason": reason, "stop_sequence": sequence })
    }

    fn start_block(&mut self, exchange: &Exchange, kind: Block, block: Value, out: &mut Events) {
        self.stop_block(exchange, out);
        let index = self.blocks;
        out.typed(
            &json!({ "type": "content_block_start", "index": index, "content_block": block }),
        );
        (self.blocks, self.open) = (index + 1, Some(kind));
    }

    fn add_to_block(&self, delta: Value, out: &mut Events) {
        let index = self.blocks.saturating_sub(1);
        out.typed(&json!({ "type": "content_block_delta", "index": index, "delta": delta }));
    }

    fn stop_block(&mut self, exchange: &Exchange, out: &mut Events) {
        let Some(kind) = self.open.take() else { return };
        if kind == Block::Thinking {
            let signature = signature(exchange);
            self.add_to_block(json!({ "type": "signature_delta", "signature": signature }), out);
        }
        out.typed(&json!({ "type": "content_block_stop", "index": self.blocks - 1 }));
    }

    fn event(&mut self, exchange: &Exchange, event: ReplyEvent, out: &mut Events) {
        match event {
            ReplyEvent::Reasoning(text) => {
                if self.open != Some(Block::Thinking) {
                    let block = json!({ "type": "thinking", "thinking": "", "signature": "" });
                    self.start_block(exchange, Block::Thinking, block, out);
                }
                self.add_to_block(json!({ "type": "thinking_delta", "thinking": text }), out);
            }
            ReplyEvent::Content(text) => {
                if self.open != Some(Block::Text) {
                    let block = json!({ "type": "text", "text": "" });
                    self.start_block(exchange, Block::Text, block, out);
                }
                self.add_to_block(json!({ "type": "text_delta", "text": text }), out);
            }
            ReplyEvent::CallStart(name) => {
                self.has_call = true;
                let mut block = tool_use(&name);
                block["input"] = json!({});
                self.start_block(exchange, Block::ToolUse, block, out);
            }
            ReplyEvent::CallArguments(text) => {
                self.add_to_block(json!({ "type": "input_json_delta", "partial_json": text }), out);
            }
            ReplyEvent::End(_) => {}
        }
    }
}

impl Writer for MessageWriter {
    fn whole(&mut self, exchange: &Exchange, choices: Vec<Delta>, usage: Usage) -> Vec<u8> {
        let mut content = vec![];
        let block = |fields| WholeBlock { fields, input: None };
        for event in &choices[0].events {
            match event {
                ReplyEvent::Reasoning(text) => content.push(block(
                    json!({ "type": "thinking", "thinking": text, "signature": signature(exchange) }),
                )),
                ReplyEvent::Content(text) => content.push(block(json!({ "type": "text", "text": text }))),
                ReplyEvent::CallStart(name) => {
                    self.has_call = true;
                    content.push(WholeBlock { fields: tool_use(name), input: input_of("{}") });
                }
                ReplyEvent::CallArguments(text) => {
                    if let Some(call) = content.last_mut() {
                        call.input = input_of(text);
                    }
                }
                ReplyEvent::End(_) => {}
            }
        }
        to_json(&message(exchange, content, &self.ending(&choices[0]), usage))
    }

    fn delta(&mut self, exchange: &Exchange, mut delta: Delta, out: &mut Events) {
        // The start has the count of cached tokens, which is known only now.
        if !std::mem::replace(&mut self.has_started, true) {
            let usage = Usage { completion_tokens: 0, reasoning_tokens: 0, ..delta.usage };
            let message = message(exchange, vec![], &Value::Null, usage);
            out.typed(&json!({ "type": "message_start", "message": message }));
        }
        std::mem::take(&mut delta.events).into_iter().for_each(|it| self.event(exchange, it, out));
        if delta.finish.is_some() {
            self.stop_block(exchange, out);
            let (ending, usage) = (self.ending(&delta), usage_json(delta.usage));
            out.typed(&json!({ "type": "message_delta", "delta": ending, "usage": usage }));
        }
    }

    fn end(&mut self, _: &Exchange, _: Usage, out: &mut Events) {
        out.typed(&json!({ "type": "message_stop" }));
    }

    fn fail(&mut self, exchange: &Exchange, failure: &Error, out: &mut Events) {
        out.typed(&error(failure, &exchange.id));
    }

    fn keep_alive(&mut self, _: &Exchange, out: &mut Events) {
        out.typed(&json!({ "type": "ping" }));
    }
}
