//! The routes that only tokenise. Each parser returns its response's body.

use serde_json::{Value, json};

use super::{Context, Fields, chat, messages, options, responses, to_json};
use crate::error::Result;
use crate::model::ServedModel;
use crate::request::{Input, Request};
use crate::{pictures, prepare};

/// `/tokenize`, for vLLM's `prompt` or `messages`, or for llama.cpp's `content`.
pub fn tokenize(fields: &mut Fields, context: &mut Context) -> Result<Vec<u8>> {
    let request = if fields.peek("messages").is_some() {
        chat::read(fields, context)?
    } else {
        let is_llama_cpp = fields.peek("content").is_some();
        let texts = vec![fields.require(if is_llama_cpp { "content" } else { "prompt" })?];
        let add_bos = fields.take_any(&["add_special_tokens", "add_special"])?;
        let input = Input::Texts { texts, add_bos: add_bos.unwrap_or(!is_llama_cpp) };
        options::read(fields, context, input)?
    };
    #[derive(serde::Serialize)]
    struct Tokens {
        count: usize,
        max_model_len: usize,
        tokens: Vec<u32>,
    }
    let tokens = prompt(context, &request)?;
    Ok(to_json(&Tokens { count: tokens.len(), max_model_len: context.served.context, tokens }))
}

/// `/detokenize`. The text comes under llama.cpp's name and under vLLM's.
pub fn detokenize(fields: &mut Fields, context: &mut Context) -> Result<Vec<u8>> {
    let served = context.served;
    served.find(fields.take::<String>("model")?.as_deref())?;
    let tokens: Vec<u32> = fields.require("tokens")?;
    if let Some(token) = tokens.iter().find(|&&token| token as usize >= served.vocabulary) {
        let problem = format!("token {token} is outside the model's {} tokens", served.vocabulary);
        return Err(fields.error("tokens", problem));
    }
    let text = served.detokenize(&tokens);
    Ok(to_json(&json!({ "content": text, "prompt": text })))
}

/// `/v1/messages/count_tokens`
pub fn count_messages(fields: &mut Fields, context: &mut Context) -> Result<Vec<u8>> {
    let request = messages::read(fields, context)?;
    Ok(to_json(&json!({ "input_tokens": prompt(context, &request)?.len() })))
}

/// `/v1/responses/input_tokens`
pub fn count_input(fields: &mut Fields, context: &mut Context) -> Result<Vec<u8>> {
    let (request, _) = responses::parse(fields, context)?;
    let count = prompt(context, &request)?.len();
    Ok(to_json(&json!({ "object": "response.input_tokens", "input_tokens": count })))
}

/// vLLM's `/tokenizer_info`. With it, lm-eval needs no tokenizer of its own.
pub fn tokenizer_info(served: &ServedModel) -> Value {
    let names = ["bos_token", "eos_token", "pad_token"];
    let mut info: Value = names.iter().map(|&it| (it, served.tokenizer.named_token(it))).collect();
    info["chat_template"] = served.template.as_ref().map(|template| template.source()).into();
    info
}

/// A count is wanted most when the prompt may not fit, so there is no limit.
fn prompt(context: &Context, request: &Request) -> Result<Vec<u32>> {
    let served = context.served;
    served.find(request.model.as_deref())?;
    let reader = served.picture_reader.as_ref();
    let texts = reader.map_or(Ok(vec![]), |reader| pictures::texts(reader, &request.pictures))?;
    Ok(prepare::prompts(served, request, &texts, usize::MAX)?.0.concat())
}
