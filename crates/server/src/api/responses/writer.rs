//! Writes a response: the events that build its items, and the whole of it at the end.

use std::collections::HashMap;

use quantmill_engine::CacheScope;
use quantmill_text::reply::ReplyEvent;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::item::{Item, Kind};
use super::store::{Stored, raw, response_id};
use super::tools::Target;
use crate::api::{Events, Exchange, Writer, to_json};
use crate::app::unix_time;
use crate::choice::{Delta, Usage};
use crate::error::{Error, OVERFLOW};

pub struct ResponseWriter {
    /// The fields that the response repeats from its request.
    settings: Value,
    targets: HashMap<String, Target>,
    /// If the response is to be stored: for whom, and the items that came before it.
    stored: Option<(CacheScope, Vec<Box<RawValue>>)>,
    /// The items that are done, and the one after them.
    output: Vec<Value>,
    open: Option<Item>,
    is_cut_short: bool,
    events_written: usize,
}

impl ResponseWriter {
    pub fn new(
        settings: Value,
        targets: HashMap<String, Target>,
        stored: Option<(CacheScope, Vec<Box<RawValue>>)>,
    ) -> Self {
        let (output, open) = (vec![], None);
        Self { settings, targets, stored, output, open, is_cut_short: false, events_written: 0 }
    }

    fn response(&self, exchange: &Exchange, status: &str) -> Value {
        let head = json!({
            "id": response_id(&exchange.id),
            "object": "response",
            "created_at": exchange.created,
            "model": exchange.model,
            "status": status,
            "error": null,
            "incomplete_details": null,
            "output": self.output,
            "usage": null,
            "truncation": "disabled",
        });
        merged(head, self.settings.clone())
    }

    fn status(&self) -> &'static str {
        if self.is_cut_short { "incomplete" } else { "completed" }
    }

    /// The final response. It is stored before the client hears of it, who may go on from it at once.
    fn finish(&mut self, exchange: &Exchange, usage: Usage) -> Value {
        let mut response = self.response(exchange, self.status());
        match self.is_cut_short {
            true => response["incomplete_details"] = json!({ "reason": "max_output_tokens" }),
            false => response["completed_at"] = unix_time().into(),
        }
        response["usage"] = json!({
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": { "cached_tokens": usage.cached_tokens, "cache_write_tokens": 0 },
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": { "reasoning_tokens": usage.reasoning_tokens },
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        });
        if let Some((scope, input)) = self.stored.take() {
            let (id, output) = (response_id(&exchange.id), self.output.iter().map(raw).collect());
            exchange
                .app
                .store
                .insert(scope, Stored { id, input, output, json: response.to_string() });
        }
        response
    }

    fn emit(&mut self, name: &str, fields: Value, out: &mut Events) {
        out.typed(&merged(json!({ "type": name, "sequence_number": self.events_written }), fields));
        self.events_written += 1;
    }

    fn emit_status(&mut self, name: &str, response: Value, out: &mut Events) {
        self.emit(&format!("response.{name}"), json!({ "response": response }), out);
    }

    /// An event about the item that is being written.
    fn emit_for(&mut self, item: &Item, name: &str, mut fields: Value, out: &mut Events) {
        fields["output_index"] = self.output.len().into();
        if !name.starts_with("output_item") {
            fields["item_id"] = item.id.as_str().into();
            if !matches!(item.kind, Kind::Call(_)) {
                fields["content_index"] = 0.into();
            }
        }
        if name.starts_with("output_text") {
            fields["logprobs"] = json!([]);
        }
        self.emit(&format!("response.{name}"), fields, out);
    }

    fn emit_text(&mut self, item: &Item, text: String, out: &mut Events) {
        if !text.is_empty() {
            let name = format!("{}.delta", item.event_names().0);
            self.emit_for(item, &name, json!({ "delta": text }), out);
        }
    }

    fn open_item(&mut self, exchange: &Exchange, kind: Kind, out: &mut Events) {
        self.close_item("completed", out);
        let item = Item::new(kind, &exchange.id, self.output.len());
        self.emit_for(&item, "output_item.added", json!({ "item": item.json("in_progress") }), out);
        if let Some(part) = item.part() {
            self.emit_for(&item, "content_part.added", json!({ "part": part }), out);
        }
        self.open = Some(item);
    }

    fn close_item(&mut self, status: &str, out: &mut Events) {
        let Some(mut item) = self.open.take() else { return };
        let rest = item.finish();
        self.emit_text(&item, rest, out);
        let (stem, key) = item.event_names();
        let mut whole = json!({ key: item.text() });
        if let Kind::Call(target) = &item.kind {
            whole["name"] = target.name.as_str().into();
        }
        self.emit_for(&item, &format!("{stem}.done"), whole, out);
        if let Some(part) = item.part() {
            self.emit_for(&item, "content_part.done", json!({ "part": part }), out);
        }
        let json = item.json(status);
        self.emit_for(&item, "output_item.done", json!({ "item": json }), out);
        self.output.push(json);
    }

    fn event(&mut self, exchange: &Exchange, event: ReplyEvent, out: &mut Events) {
        let open = self.open.as_ref().map(|item| &item.kind);
        let (starts, text) = match (event, open) {
            (ReplyEvent::Reasoning(text), Some(Kind::Reasoning))
            | (ReplyEvent::Content(text), Some(Kind::Message))
            | (ReplyEvent::CallArguments(text), _) => (None, text),
            (ReplyEvent::Reasoning(text), _) => (Some(Kind::Reasoning), text),
            (ReplyEvent::Content(text), _) => (Some(Kind::Message), text),
            (ReplyEvent::CallStart(name), _) => {
                let known = self.targets.get(&name).cloned();
                let target = known.unwrap_or(Target { name, ..Target::default() });
                (Some(Kind::Call(target)), String::new())
            }
            (ReplyEvent::End(_), _) => return,
        };
        if let Some(kind) = starts {
            self.open_item(exchange, kind, out);
        }
        if let Some(mut item) = self.open.take() {
            let text = item.push(text);
            self.emit_text(&item, text, out);
            self.open = Some(item);
        }
    }
}

fn merged(mut object: Value, more: Value) -> Value {
    if let (Some(fields), Value::Object(more)) = (object.as_object_mut(), more) {
        fields.extend(more);
    }
    object
}

impl Writer for ResponseWriter {
    fn whole(&mut self, exchange: &Exchange, choices: Vec<Delta>, usage: Usage) -> Vec<u8> {
        choices.into_iter().for_each(|delta| self.delta(exchange, delta, &mut Events::default()));
        to_json(&self.finish(exchange, usage))
    }

    fn begin(&mut self, exchange: &Exchange, out: &mut Events) {
        for name in ["created", "in_progress"] {
            self.emit_status(name, self.response(exchange, "in_progress"), out);
        }
    }

    fn delta(&mut self, exchange: &Exchange, delta: Delta, out: &mut Events) {
        self.is_cut_short = delta.is_cut_short();
        delta.events.into_iter().for_each(|event| self.event(exchange, event, out));
        if delta.finish.is_some() {
            self.close_item(self.status(), out);
        }
    }

    fn end(&mut self, exchange: &Exchange, usage: Usage, out: &mut Events) {
        let response = self.finish(exchange, usage);
        self.emit_status(self.status(), response, out);
    }

    /// The SDKs raise an exception for the first event, and Codex reads only the second.
    fn fail(&mut self, exchange: &Exchange, error: &Error, out: &mut Events) {
        let code = error.code.filter(|&code| code == OVERFLOW).unwrap_or("server_error");
        let summary = json!({ "code": code, "message": error.message, "param": error.param });
        self.emit("error", merged(summary.clone(), error.json()), out);
        let response = merged(self.response(exchange, "failed"), json!({ "error": summary }));
        self.emit_status("failed", response, out);
    }

    /// Codex gives up on a stream that has had no event for five minutes, whatever comments came.
    fn keep_alive(&mut self, exchange: &Exchange, out: &mut Events) {
        self.emit_status("in_progress", self.response(exchange, "in_progress"), out);
    }

    /// Codex knows an overflow only by the code of a response that has failed.
    fn streams_refusal(&self, error: &Error) -> bool {
        error.code == Some(OVERFLOW)
    }
}
