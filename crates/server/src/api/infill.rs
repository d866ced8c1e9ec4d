//! llama.cpp's `/infill`, which editors call to complete code.

use quantmill_text::Infill;
use quantmill_text::reply::Finish;
use serde_json::{Value, json};

use super::completions::text_of;
use super::{Context, Events, Exchange, Fields, Parsed, Writer, options, to_json};
use crate::choice::{Delta, Usage};
use crate::error::{Error, Result};
use crate::request::Input;

pub fn parse(fields: &mut Fields, context: &mut Context) -> Result<Parsed> {
    let file = |file: Result<Fields>| {
        let mut file = file?;
        Ok((file.take("filename")?.unwrap_or_else(|| "tmp".into()), file.require("text")?))
    };
    let gap = Infill {
        prefix: fields.require("input_prefix")?,
        suffix: fields.require("input_suffix")?,
        prompt: fields.take("prompt")?.unwrap_or_default(),
        extra: fields.objects("input_extra")?.map(file).collect::<Result<_>>()?,
    };
    let mut request = options::read(fields, context, Input::Infills(vec![gap]))?;
    request.max_tokens = options::max_tokens(fields, 0)?.unwrap_or(usize::MAX);
    Ok((request, Box::new(InfillWriter)))
}

/// A whole response has the shape of a stream's last chunk.
struct InfillWriter;

fn chunk(exchange: &Exchange, delta: &Delta) -> Value {
    let mut chunk = json!({
        "index": 0,
        "content": text_of(delta),
        "stop": delta.finish.is_some(),
        "tokens_evaluated": delta.usage.prompt_tokens,
        "tokens_predicted": delta.usage.completion_tokens,
    });
    if let Some(finish) = delta.finish {
        chunk["id"] = exchange.id.as_str().into();
        chunk["model"] = exchange.model.as_str().into();
        chunk["stop_type"] = match finish {
            _ if delta.is_cut_short() => "limit",
            Finish::StopString => "word",
            _ => "eos",
        }
        .into();
        chunk["stopping_word"] = delta.stop_string.as_deref().unwrap_or("").into();
        chunk["tokens_cached"] = delta.usage.cached_tokens.into();
        chunk["truncated"] = (finish == Finish::ContextFull).into();
    }
    chunk
}

impl Writer for InfillWriter {
    fn whole(&mut self, exchange: &Exchange, choices: Vec<Delta>, _: Usage) -> Vec<u8> {
        to_json(&chunk(exchange, &choices[0]))
    }

    fn delta(&mut self, exchange: &Exchange, delta: Delta, out: &mut Events) {
        out.data(&chunk(exchange, &delta));
    }

    fn end(&mut self, _: &Exchange, _: Usage, _: &mut Events) {}

    fn fail(&mut self, _: &Exchange, error: &Error, out: &mut Events) {
        out.data(&error.json());
    }
}
