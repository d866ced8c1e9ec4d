//! OpenAI's `/v1/embeddings`, and `/v1/rerank` as Cohere and Jina define it.

use base64::prelude::{BASE64_STANDARD, Engine};
use quantmill_engine::encoder::{EncoderInput, EncoderSpec, InputOptions};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Fields, to_json};
use crate::encoding::Rows;
use crate::error::{Error, OVERFLOW, Result};

/// The most texts in one request, as at OpenAI.
const MAX_INPUTS: usize = 2048;

/// A query is tokenised with each document, so the body's limit alone would not bound that work.
const MAX_QUERY_BYTES: usize = 32 << 10;

/// A request's inputs, and what makes the body of its response from their rows.
pub type Parsed = (Vec<EncoderInput>, Writer);
pub type Writer = Box<dyn FnOnce(&EncoderSpec, Summary, Rows) -> Result<Vec<u8>> + Send>;
pub type Parser = fn(&mut Fields, &EncoderSpec) -> Result<Parsed>;

/// What a response says of its request.
pub struct Summary {
    pub id: String,
    pub model: String,
    pub tokens: usize,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "it must be a text, a list of token ids, or a list of either")]
enum Input {
    Text(String),
    Texts(Vec<String>),
    Ids(Vec<u32>),
    IdLists(Vec<Vec<u32>>),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "each must be a text, or an object with `text`")]
enum Document {
    Text(String),
    Object { text: String },
}

#[derive(Serialize)]
struct Embeddings {
    object: &'static str,
    data: Vec<Embedding>,
    model: String,
    usage: Value,
}

#[derive(Serialize)]
struct Embedding {
    object: &'static str,
    index: usize,
    embedding: Vector,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Vector {
    Floats(Vec<f32>),
    /// Of little-endian f32.
    Base64(String),
}

pub fn embeddings(fields: &mut Fields, spec: &EncoderSpec) -> Result<Parsed> {
    let is_base64 = match fields.take::<String>("encoding_format")?.as_deref() {
        None | Some("float") => false,
        Some("base64") => true,
        Some(_) => return Err(fields.error("encoding_format", "it must be float or base64")),
    };
    let (dimensions, options) =
        (fields.count("dimensions", 1, spec.dimensions())?, options(fields)?);
    let texts = |texts: &[String]| checked("input", texts.len(), || spec.texts(texts, &options));
    let ids = |lists: &[Vec<u32>]| checked("input", lists.len(), || spec.ids(lists, &options));
    let inputs = match fields.require("input")? {
        Input::Text(text) => texts(&[text]),
        Input::Texts(list) => texts(&list),
        Input::Ids(list) => ids(&[list]),
        Input::IdLists(lists) => ids(&lists),
    }?;
    let write = move |spec: &EncoderSpec, summary: Summary, rows: Rows| {
        let embedding = |(index, row)| {
            let floats = spec.embedding(row, dimensions)?;
            let embedding =
                if is_base64 { Vector::Base64(base64(&floats)) } else { Vector::Floats(floats) };
            Ok(Embedding { object: "embedding", index, embedding })
        };
        let data = rows.into_iter().enumerate().map(embedding).collect::<Result<_>>()?;
        Ok(to_json(&Embeddings {
            object: "list",
            data,
            usage: summary.usage(),
            model: summary.model,
        }))
    };
    Ok((inputs, Box::new(write)))
}

pub fn rerank(fields: &mut Fields, spec: &EncoderSpec) -> Result<Parsed> {
    fields.bound("query", MAX_QUERY_BYTES)?;
    let query: String = fields.require("query")?;
    let text = |(Document::Text(text) | Document::Object { text })| text;
    let documents =
        Vec::from_iter(fields.require::<Vec<Document>>("documents")?.into_iter().map(text));
    // vLLM takes 0 for all.
    let top_n = fields.take("top_n")?.filter(|&count| count > 0).unwrap_or(usize::MAX);
    let returns_documents = fields.take("return_documents")?.unwrap_or(true);
    let options = options(fields)?;
    let inputs =
        checked("documents", documents.len(), || spec.pairs(&query, &documents, &options))?;
    let write = move |spec: &EncoderSpec, summary: Summary, rows: Rows| {
        let scored = |(index, row): (usize, &Vec<f32>)| Ok((index, spec.score(row)?));
        let mut ranking = rows.iter().enumerate().map(scored).collect::<Result<Vec<_>>>()?;
        ranking.sort_by(|first, second| second.1.total_cmp(&first.1));
        let results = Value::from_iter(ranking.into_iter().take(top_n).map(|(index, score)| {
            let mut result = json!({ "index": index, "relevance_score": score });
            if returns_documents {
                result["document"] = json!({ "text": documents[index] });
            }
            result
        }));
        let (id, usage) = (format!("rerank-{}", summary.id), summary.usage());
        Ok(to_json(
            &json!({ "id": id, "model": summary.model, "results": results, "usage": usage }),
        ))
    };
    Ok((inputs, Box::new(write)))
}

impl Summary {
    fn usage(&self) -> Value {
        json!({ "prompt_tokens": self.tokens, "total_tokens": self.tokens })
    }
}

fn base64(floats: &[f32]) -> String {
    BASE64_STANDARD.encode(Vec::from_iter(floats.iter().map(|it| it.to_le_bytes())).as_flattened())
}

/// `truncate` and `prompt_name` are the names of Text Embeddings Inference, and the other is vLLM's.
fn options(fields: &mut Fields) -> Result<InputOptions> {
    let to_context = fields.flag("truncate")?.then_some(usize::MAX);
    let truncate_to = fields.limit("truncate_prompt_tokens", 1)?.or(to_context);
    Ok(InputOptions { prompt_name: fields.take("prompt_name")?, truncate_to })
}

/// Makes the `count` inputs of `field`, if that many are allowed.
fn checked(
    field: &str,
    count: usize,
    inputs: impl FnOnce() -> quantmill_engine::Result<Vec<EncoderInput>>,
) -> Result<Vec<EncoderInput>> {
    if !(1..=MAX_INPUTS).contains(&count) {
        return Err(Error::in_field(
            field,
            format!("it has {count} items, not from 1 to {MAX_INPUTS}"),
        ));
    }
    inputs().map_err(|error| {
        let quantmill_engine::Error::EncoderInput { index, error } = error else {
            return error.into();
        };
        let (field, error) = (format!("{field}[{index}]"), Error::from(*error));
        match error.code {
            Some(OVERFLOW) => {
                let problem = format!("{} With `truncate`, it is cut.", error.message);
                Error::in_field(&field, problem).with_code(OVERFLOW)
            }
            _ => Error::in_field(&field, error.reason()),
        }
    })
}
