//! Turns a request's JSON into requests for the engine. Templates, tokenising and grammars can be
//! slow, so all of this runs on a blocking thread.

mod chat;
mod fields;
mod tools;

use std::collections::BTreeMap;

use quantmill_engine::{CacheScope, GenerationConfig, LogitProcessing, Request, RequestKind};
use quantmill_graph::{Sampling, TOP_LOG_PROBS_WIDTH};
use quantmill_text::reply::{Guide, ReplyDecoder, ReplySpec};
use serde::Deserialize;
use serde_json::{Value, json};

use self::fields::Fields;
use crate::error::{Error, Result};
use crate::model::ServedModel;

/// The most choices in one request: its prompts times `n`.
const MAX_CHOICES: usize = 128;
const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;
const MAX_TOP_LOGPROBS: usize = TOP_LOG_PROBS_WIDTH - 1;
/// OpenAI's default `max_tokens` for `/v1/completions`. A chat has no limit by default.
const COMPLETION_TOKENS: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Endpoint {
    Chat,
    Completion,
}

/// A request that has passed every check.
pub struct Prepared {
    pub choices: Vec<ChoiceRequest>,
    pub options: ResponseOptions,
}

/// One choice: the request for the engine, and what decodes and constrains its tokens.
pub struct ChoiceRequest {
    pub request: Request,
    pub decoder: ReplyDecoder,
    pub guide: Option<Guide>,
}

/// How the response is written.
pub struct ResponseOptions {
    pub endpoint: Endpoint,
    pub model: String,
    pub stream: bool,
    /// Whether a stream ends with a chunk of usage.
    pub stream_usage: bool,
    /// How many of the likeliest tokens go with each log-probability, if those are wanted.
    pub logprobs: Option<usize>,
    /// The number of choices for each prompt.
    pub n: usize,
    pub prompts: usize,
    pub prompt_tokens: usize,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "it must be a string or a list of strings")]
enum Stop {
    One(String),
    Many(Vec<String>),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "it must be a string, a list of token ids, or a list of either")]
enum Prompts {
    Text(String),
    Ids(Vec<u32>),
    Texts(Vec<String>),
    IdLists(Vec<Vec<u32>>),
}

#[derive(Deserialize)]
struct StreamOptions {
    include_usage: Option<bool>,
}

pub fn prepare(
    served: &ServedModel,
    endpoint: Endpoint,
    client: CacheScope,
    body: &[u8],
) -> Result<Prepared> {
    let mut fields = Fields::parse(body)?;
    let scope = cache_scope(client, &mut fields)?;
    let (model, adaptation) = served.find(fields.take::<String>("model")?.as_deref())?.clone();
    let n = fields.count("n", 1, MAX_CHOICES)?.unwrap_or(1);
    let stream = fields.take("stream")?.unwrap_or(false);
    let stream_usage =
        fields.take("stream_options")?.and_then(|it: StreamOptions| it.include_usage);
    let (logprobs, stop) = (logprobs(&mut fields, endpoint)?, stop(&mut fields)?);
    let mut params = generation(served, &mut fields, endpoint)?;
    let schema = tools::response_schema(&mut fields)?;
    let (prompts, spec) = match endpoint {
        Endpoint::Chat => {
            let (prompt, spec) = chat::read(served, &mut fields, schema)?;
            (vec![prompt], spec)
        }
        Endpoint::Completion => {
            (prompts(served, &mut fields, MAX_CHOICES / n)?, ReplySpec::of(schema))
        }
    };
    fields.finish()?;

    let mut guide = spec.needs_grammar().then(|| served.guide(&spec)).transpose()?;
    if guide.is_some() && params.end_tokens.is_empty() {
        return Err(Error::in_field("ignore_eos", "it cannot go with a schema or a forced call"));
    }
    params.processing.mask = guide.as_mut().map(Guide::mask).transpose()?;
    params.processing.ranked = logprobs.is_some();
    let choices = prompts.iter().flat_map(|prompt| (0..n as u64).map(move |index| (prompt, index)));
    let group = quantmill_engine::RequestGroup::unique();
    let request = |(prompt, index): (&Vec<u32>, u64)| {
        // The index goes into the high bits, so that consecutive seeds share no choices.
        let kind = RequestKind::Generate(GenerationConfig {
            seed: params.seed ^ index.reverse_bits(),
            ..params.clone()
        });
        let request = Request { prompt: prompt.clone(), kind, adaptation, scope, group };
        request.check(served.context, served.vocabulary).map(|()| request)
    };
    let requests = choices.map(request).collect::<quantmill_engine::Result<Vec<_>>>()?;
    let options = ResponseOptions {
        endpoint,
        model,
        stream,
        stream_usage: stream_usage.unwrap_or(false),
        logprobs,
        n,
        prompts: prompts.len(),
        prompt_tokens: prompts.iter().map(Vec::len).sum(),
    };
    let decoder = ReplyDecoder::new(endpoint == Endpoint::Chat, &stop)
        .with_splitter(spec.splitter(), served.markers.clone());
    // `repeat_n` moves its last copy, which saves a deep clone of the grammar's state.
    let copies = std::iter::repeat_n((decoder, guide), requests.len());
    let choice = |(request, (decoder, guide))| ChoiceRequest { request, decoder, guide };
    Ok(Prepared { choices: requests.into_iter().zip(copies).map(choice).collect(), options })
}

/// The response of `/tokenize`.
pub fn tokenize(served: &ServedModel, body: &[u8]) -> Result<Value> {
    let mut fields = Fields::parse(body)?;
    served.find(fields.take::<String>("model")?.as_deref())?;
    let tokens = match fields.has("messages") {
        true => chat::read(served, &mut fields, None)?.0,
        false => served.tokenizer.encode(&fields.require::<String>("prompt")?)?,
    };
    fields.finish()?;
    Ok(json!({ "count": tokens.len(), "max_model_len": served.context, "tokens": tokens }))
}

/// Narrows a client's cache scope by the fields that identify its own users.
fn cache_scope(client: CacheScope, fields: &mut Fields) -> Result<CacheScope> {
    ["user", "safety_identifier", "cache_salt"].into_iter().try_fold(client, |scope, name| {
        Ok(scope.child(fields.take::<Value>(name)?.unwrap_or_default().to_string()))
    })
}

fn prompts(served: &ServedModel, fields: &mut Fields, most: usize) -> Result<Vec<Vec<u32>>> {
    let encode = |text: &String| Ok(served.tokenizer.encode(text)?);
    let too_many = format!("the prompts times `n` must be at most {MAX_CHOICES}");
    match fields.require("prompt")? {
        Prompts::Text(text) => Ok(vec![encode(&text)?]),
        Prompts::Ids(ids) => Ok(vec![ids]),
        Prompts::Texts(texts) if texts.len() <= most => texts.iter().map(encode).collect(),
        Prompts::IdLists(lists) if lists.len() <= most => Ok(lists),
        _ => Err(Error::in_field("prompt", too_many)),
    }
}

fn generation(
    served: &ServedModel,
    fields: &mut Fields,
    endpoint: Endpoint,
) -> Result<GenerationConfig> {
    let legacy_limit = fields.count("max_tokens", 1, usize::MAX)?;
    let limit = fields.count("max_completion_tokens", 1, usize::MAX)?.or(legacy_limit);
    let default_limit = if endpoint == Endpoint::Chat { usize::MAX } else { COMPLETION_TOKENS };
    let sampling = Sampling {
        temperature: fields.take("temperature")?.unwrap_or(1.0),
        // Clients send -1 or 0 for no limit.
        top_k: fields.take::<i32>("top_k")?.map_or(0, |count| count.max(0) as u32),
        top_p: fields.take("top_p")?.unwrap_or(1.0),
        min_p: fields.take("min_p")?.unwrap_or(0.0),
        seed: 0,
    };
    let processing = LogitProcessing {
        biases: fields.take::<BTreeMap<u32, f32>>("logit_bias")?.unwrap_or_default(),
        presence_penalty: fields.take("presence_penalty")?.unwrap_or(0.0),
        frequency_penalty: fields.take("frequency_penalty")?.unwrap_or(0.0),
        ..LogitProcessing::default()
    }
    .suppressing(served.tokenizer.suppressed_tokens());
    let seed = fields.take::<i128>("seed")?.map_or_else(|| fastrand::u64(..), |seed| seed as u64);
    let end_tokens = match fields.take("ignore_eos")? {
        Some(true) => vec![],
        _ => served.tokenizer.end_tokens().into(),
    };
    Ok(GenerationConfig {
        max_tokens: limit.unwrap_or(default_limit),
        sampling,
        seed,
        end_tokens,
        processing,
    })
}

fn logprobs(fields: &mut Fields, endpoint: Endpoint) -> Result<Option<usize>> {
    if endpoint == Endpoint::Completion {
        return fields.count("logprobs", 0, MAX_TOP_LOGPROBS);
    }
    match (fields.take("logprobs")?, fields.count("top_logprobs", 0, MAX_TOP_LOGPROBS)?) {
        (Some(true), top) => Ok(top.or(Some(0))),
        (_, None | Some(0)) => Ok(None),
        _ => Err(Error::in_field("top_logprobs", "it needs `logprobs` to be true")),
    }
}

fn stop(fields: &mut Fields) -> Result<Vec<String>> {
    let strings = match fields.take("stop")? {
        None => vec![],
        Some(Stop::One(string)) => vec![string],
        Some(Stop::Many(strings)) => strings,
    };
    if strings.len() > MAX_STOPS || strings.iter().any(|string| string.len() > MAX_STOP_BYTES) {
        let limit = format!("the limit is {MAX_STOPS} strings of {MAX_STOP_BYTES} bytes");
        return Err(Error::in_field("stop", limit));
    }
    Ok(strings)
}
