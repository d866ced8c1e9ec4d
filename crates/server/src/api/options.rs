//! The fields that every protocol takes under the same names: OpenAI's for sampling, and llama.cpp's
//! and vLLM's for what OpenAI lacks.

use std::collections::BTreeMap;

use quantmill_engine::SamplingOptions;
use quantmill_graph::LogitEdits;
use quantmill_text::{Chat, Constraint, ReplyOptions};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Context, Fields};
use crate::app::check_body_size;
use crate::error::{Error, Result};
use crate::pictures;
use crate::request::{Input, Request};

const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;
/// The size limit of a schema, a grammar or another constraint.
const MAX_CONSTRAINT_BYTES: usize = 256 << 10;

/// A request for one choice of any length. The protocol's parser adds what it names in its own way.
pub fn read(fields: &mut Fields, context: &mut Context, mut input: Input) -> Result<Request> {
    let pictures = match &mut input {
        Input::Chat(chat) if context.served.picture_reader.is_some() => pictures::take_from(chat)?,
        _ => vec![],
    };
    // The first check of the size left out anything like base64. Now the real pictures are known.
    check_body_size(context.body_bytes.saturating_sub(pictures.iter().map(String::len).sum()))?;
    let mut scope = context.scope;
    for name in ["user", "safety_identifier", "cache_salt"] {
        scope = scope.child(fields.take::<Value>(name)?.unwrap_or_default().to_string());
    }
    let mut request = Request {
        model: fields.take("model")?,
        scope,
        input,
        pictures,
        reply: ReplyOptions::default(),
        sampling: sampling(fields, &context.served.sampling)?,
        seed: fields.take::<i128>("seed")?.filter(|&seed| seed != -1).map(|seed| seed as u64),
        biases: biases(fields)?,
        min_tokens: fields.take("min_tokens")?.unwrap_or(0),
        max_tokens: usize::MAX,
        stop_token_ids: stop_token_ids(fields)?,
        ignore_eos: fields.flag("ignore_eos")?,
        n: 1,
        logprobs: None,
        echo: false,
        stream: fields.flag("stream")?,
    };
    constraints(fields, context, &mut request)?;
    Ok(request)
}

/// The limit on a completion's tokens. The first of these names that is given counts.
pub fn max_tokens(fields: &mut Fields, least: usize) -> Result<Option<usize>> {
    let names = ["max_completion_tokens", "max_tokens", "n_predict"];
    names.iter().try_fold(None, |first, name| Ok(first.or(fields.limit(name, least)?)))
}

/// Tells a template how much to reason, unless `chat_template_kwargs` has.
pub fn set_effort(chat: &mut Chat, effort: Option<String>) {
    if let Some(effort) = effort {
        chat.variables.entry("enable_thinking").or_insert((effort != "none").into());
        chat.variables.entry("reasoning_effort").or_insert(effort.into());
    }
}

/// Agents ask for their makers' models unless they are told otherwise. Such a name cannot be a slip
/// for one of ours, so it selects the base model.
pub fn accept_hosted_model(request: &mut Request, context: &mut Context) {
    let served = context.served;
    if request.model.take_if(|name| is_hosted(name) && served.find(Some(name)).is_err()).is_some() {
        context.leftovers.ignore("model".into());
    }
}

pub fn is_hosted(name: &str) -> bool {
    let numbered = |rest: &str| rest.starts_with(|first: char| first.is_ascii_digit());
    ["claude-", "codex-"].iter().any(|family| name.starts_with(family))
        || ["gpt-", "o"].iter().any(|family| name.strip_prefix(family).is_some_and(numbered))
}

fn sampling(fields: &mut Fields, defaults: &SamplingOptions) -> Result<SamplingOptions> {
    // Under llama.cpp's name the penalty has llama.cpp's window, unless the server has its own.
    let usual_window =
        fields.peek("repeat_penalty").map(|_| SamplingOptions::REPEAT_PENALTY_WINDOW);
    let window = fields.take("repeat_last_n")?.map(SamplingOptions::window);
    Ok(SamplingOptions {
        temperature: fields.take("temperature")?,
        // Clients send -1 or 0 for no limit.
        top_k: fields.take::<i32>("top_k")?.map(|count| count.max(0) as u32),
        top_p: fields.take("top_p")?,
        min_p: fields.take("min_p")?,
        presence_penalty: fields.take("presence_penalty")?,
        frequency_penalty: fields.take("frequency_penalty")?,
        repetition_penalty: fields.take_any(&["repeat_penalty", "repetition_penalty"])?,
        repetition_window: window.or(defaults.repetition_window).or(usual_window),
        dry_multiplier: fields.take("dry_multiplier")?,
        dry_base: fields.take("dry_base")?,
        dry_allowed_length: fields.take("dry_allowed_length")?,
        dry_window: fields.take("dry_penalty_last_n")?.map(SamplingOptions::window),
        dry_breakers: maybe_quoted(fields, "dry_sequence_breakers")?,
        stop: stop(fields, "stop")?,
    })
}

/// A value that some clients send as a string of JSON. An empty string counts as absent.
fn maybe_quoted<T: for<'a> Deserialize<'a>>(fields: &mut Fields, name: &str) -> Result<Option<T>> {
    if !fields.is_string(name) {
        return fields.take(name);
    }
    let json = fields.take::<String>(name)?.filter(|json| !json.is_empty());
    let value = json.map(|json| serde_json::from_str(&json)).transpose();
    value.map_err(|error| fields.error(name, "it cannot be read").with_detail(error))
}

/// OpenAI's object, or llama.cpp's list of pairs, in which `false` forbids a token.
fn biases(fields: &mut Fields) -> Result<BTreeMap<u32, f32>> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "a bias is a number or false")]
    enum Bias {
        Amount(f32),
        Allowed(bool),
    }
    let pairs: Vec<(u32, Bias)> = match fields.peek("logit_bias") {
        Some(json) if json.starts_with('[') => fields.require("logit_bias")?,
        _ => fields.take::<BTreeMap<_, _>>("logit_bias")?.into_iter().flatten().collect(),
    };
    let amount = |bias| match bias {
        Bias::Amount(amount) => amount,
        Bias::Allowed(true) => 0.0,
        Bias::Allowed(false) => LogitEdits::FORBIDDEN,
    };
    Ok(pairs.into_iter().map(|(token, bias)| (token, amount(bias))).collect())
}

pub fn stop(fields: &mut Fields, name: &str) -> Result<Vec<String>> {
    let strings: Vec<String> = match fields.is_string(name) {
        true => vec![fields.require(name)?],
        false => fields
            .take(name)
            .map_err(|_| fields.error(name, "it must be a string or a list of strings"))?
            .unwrap_or_default(),
    };
    if strings.len() > MAX_STOPS || strings.iter().any(|string| string.len() > MAX_STOP_BYTES) {
        let limit = format!("the limit is {MAX_STOPS} strings of {MAX_STOP_BYTES} bytes");
        return Err(fields.error(name, limit));
    }
    Ok(strings)
}

fn stop_token_ids(fields: &mut Fields) -> Result<Vec<u32>> {
    match fields.take::<Vec<u32>>("stop_token_ids")?.unwrap_or_default() {
        ids if ids.len() <= MAX_STOPS => Ok(ids),
        _ => Err(fields.error("stop_token_ids", format_args!("the limit is {MAX_STOPS} tokens"))),
    }
}

#[derive(Clone, Copy)]
enum Syntax {
    Json,
    Regex,
    Choice,
    Grammar,
}

/// Reads llama.cpp's fields, vLLM's older ones, and vLLM's `structured_outputs`.
fn constraints(fields: &mut Fields, context: &mut Context, request: &mut Request) -> Result<()> {
    use Syntax::{Choice, Grammar, Json, Regex};
    for (name, syntax) in [
        ("json_schema", Json),
        ("grammar", Grammar),
        ("guided_json", Json),
        ("guided_regex", Regex),
        ("guided_choice", Choice),
        ("guided_grammar", Grammar),
    ] {
        constrain(request, name, constraint(fields, name, syntax)?)?;
    }
    let (name, mut nested) = ("structured_outputs", fields.object("structured_outputs")?);
    for (key, syntax) in
        [("json", Json), ("regex", Regex), ("choice", Choice), ("grammar", Grammar)]
    {
        constrain(request, name, constraint(&mut nested, key, syntax)?)?;
    }
    constrain(request, name, nested.flag("json_object")?.then(any_object))?;
    context.leftovers.add(&nested);
    Ok(())
}

/// Front ends send an empty text or list for no constraint.
fn constraint(fields: &mut Fields, name: &str, syntax: Syntax) -> Result<Option<Constraint>> {
    fields.bound(name, MAX_CONSTRAINT_BYTES)?;
    let has_text = |text: &String| !text.trim().is_empty();
    Ok(match syntax {
        Syntax::Json => {
            maybe_quoted(fields, name)?.map(|schema| Constraint::Json { schema, strict: false })
        }
        Syntax::Regex => {
            fields.take::<String>(name)?.filter(|it| !it.is_empty()).map(Constraint::Regex)
        }
        Syntax::Choice => {
            fields.take::<Vec<_>>(name)?.filter(|it| !it.is_empty()).map(Constraint::Choice)
        }
        Syntax::Grammar => fields.take(name)?.filter(has_text).map(Constraint::Grammar),
    })
}

fn any_object() -> Constraint {
    Constraint::Json { schema: json!({ "type": "object" }), strict: false }
}

fn constrain(request: &mut Request, name: &str, constraint: Option<Constraint>) -> Result<()> {
    match (&request.reply.constraint, constraint) {
        (Some(first), Some(second)) if *first != second => {
            return Err(Error::in_field(name, "a request can have only one schema or grammar"));
        }
        (_, Some(constraint)) => request.reply.constraint = Some(constraint),
        (_, None) => {}
    }
    Ok(())
}

/// Reads an output format. Chat Completions nests its schema, and the other protocols do not.
pub fn format(fields: &mut Fields, name: &str, request: &mut Request) -> Result<()> {
    fields.bound(name, MAX_CONSTRAINT_BYTES)?;
    let mut format = fields.object(name)?;
    let kind = format.kind("text")?;
    if format.peek("json_schema").is_some() {
        format = format.object("json_schema")?;
    }
    let constraint = match &*kind {
        "text" => None,
        "json_object" if format.peek("schema").is_none() => Some(any_object()),
        "json_object" | "json_schema" => Some(Constraint::Json {
            schema: format.require("schema")?,
            strict: format.flag("strict")?,
        }),
        _ => return Err(fields.error(name, "its type must be text, json_object or json_schema")),
    };
    constrain(request, &fields.path_of(name), constraint)
}
