//! Turns a request into requests for the engine. Templates, tokenising and grammars can be slow, so
//! all of this runs on a blocking thread.

use std::sync::Arc;

use quantmill_engine::{
    self as engine, Adaptation, GenerationConfig, RequestGroup, RequestKind, SamplingOptions,
};
use quantmill_text::reply::{Guide, ReplyDecoder};
use quantmill_text::{PictureRun, PictureText, ReplyOptions, ReplySpec};

use crate::choice::Echo;
use crate::error::{Error, Result};
use crate::model::ServedModel;
use crate::pictures;
use crate::request::{Input, Request};

/// One choice: the request for the engine, and what decodes and constrains its tokens.
pub struct ChoiceRequest {
    pub request: engine::Request,
    pub decoder: ReplyDecoder,
    pub guide: Option<Guide>,
    pub logprobs: Option<usize>,
    pub echo: Option<Arc<Echo>>,
    /// Whether it is the first choice of its prompt. A prompt counts once towards the usage.
    pub counts_prompt: bool,
}

/// The choices of a request, if it passes every check.
pub fn choices(
    served: &ServedModel,
    request: &Request,
    adaptation: Adaptation,
) -> Result<Vec<ChoiceRequest>> {
    let reader = served.picture_reader.as_ref();
    let read = |reader| pictures::read(reader, &request.pictures, served.context);
    let pictures = reader.map_or(Ok(vec![]), read)?;
    let texts = Vec::from_iter(pictures.iter().map(|picture| picture.text.clone()));
    let (prompts, runs, spec) = prompts(served, request, &texts, served.context)?;
    let pictures = reader.map(|reader| reader.place(&pictures, &runs)).unwrap_or_default();
    let sampling = request.sampling.clone().or(&served.sampling);
    let mut params = generation(served, request, &sampling);
    let group = RequestGroup::unique();
    let engine_request = |prompt: &[u32], params| engine::Request {
        pictures: pictures.clone(),
        scope: request.scope,
        group,
        ..engine::Request::new(prompt.into(), RequestKind::Generate(params), adaptation)
    };
    for prompt in &prompts {
        engine_request(prompt, params.clone()).check(served.context, served.vocabulary)?;
    }
    if spec.needs_guide() && request.ignore_eos {
        return Err(Error::in_field("ignore_eos", "it cannot go with a schema or a forced call"));
    }
    let mut guide = spec.needs_guide().then(|| served.guide(&spec)).transpose()?;
    params.processing.mask = guide.as_mut().map(Guide::mask).transpose()?;

    // `repeat_n` moves its last copy, which saves a deep clone of the grammar's state.
    let copies = (spec.decoder(&sampling.stop), guide);
    let mut copies = std::iter::repeat_n(copies, prompts.len() * request.n);
    let mut choices = vec![];
    for (at, prompt) in prompts.iter().enumerate() {
        let echo = request.echo.then(|| Arc::new(echo(served, &request.input, at, prompt)));
        for (index, (decoder, guide)) in (0..request.n as u64).zip(&mut copies) {
            // The index goes into the high bits, so that consecutive seeds share no choices.
            let seed = params.seed ^ index.reverse_bits();
            choices.push(ChoiceRequest {
                request: engine_request(prompt, GenerationConfig { seed, ..params.clone() }),
                decoder,
                guide,
                logprobs: request.logprobs,
                echo: echo.clone(),
                counts_prompt: index == 0,
            });
        }
    }
    Ok(choices)
}

/// The tokens of each prompt, where a chat's pictures are, and the spec of the replies. A text that has
/// no hope of fitting in `limit` tokens is refused before it is tokenised whole.
pub fn prompts(
    served: &ServedModel,
    request: &Request,
    pictures: &[PictureText],
    limit: usize,
) -> Result<(Vec<Vec<u32>>, Vec<PictureRun>, ReplySpec)> {
    let tokenizer = &served.tokenizer;
    let prompts: quantmill_text::Result<_> = match &request.input {
        Input::Chat(chat) => {
            let cure =
                "the model has no chat template; use /v1/completions, or serve with --template";
            let template = served.template.as_ref().ok_or_else(|| Error::invalid(cure))?;
            let options = ReplyOptions { max_prompt_tokens: limit, ..request.reply.clone() };
            let (prompt, spec) = tokenizer.prepare_chat_with(template, chat, pictures, &options)?;
            return Ok((vec![prompt.ids], prompt.pictures, spec));
        }
        Input::Texts { texts, add_bos } => {
            let encode = |text: &String| {
                let ids = tokenizer.encode_within(text, limit)?;
                let drops_bos = !add_bos && has_added_bos(served, text);
                Ok(ids[usize::from(drops_bos)..].to_vec())
            };
            texts.iter().map(encode).collect()
        }
        Input::Ids(lists) => Ok(lists.clone()),
        Input::Infills(gaps) => {
            gaps.iter().map(|gap| tokenizer.encode_infill(gap, limit)).collect()
        }
    };
    let spec = ReplySpec::completion(request.reply.constraint.clone(), served.markers.clone());
    Ok((prompts?, vec![], spec))
}

/// Whether tokenising `text` puts a BOS token before it that it does not spell.
fn has_added_bos(served: &ServedModel, text: &str) -> bool {
    served.tokenizer.bos().is_some_and(|bos| !text.as_bytes().starts_with(served.spelling(bos)))
}

fn echo(served: &ServedModel, input: &Input, index: usize, prompt: &[u32]) -> Echo {
    let (text, has_added_bos) = match input {
        Input::Texts { texts, add_bos } => {
            (texts[index].clone(), *add_bos && has_added_bos(served, &texts[index]))
        }
        _ => (served.detokenize(prompt), false),
    };
    Echo { text, tokens: prompt.into(), has_added_bos }
}

fn generation(
    served: &ServedModel,
    request: &Request,
    sampling: &SamplingOptions,
) -> GenerationConfig {
    let mut params = sampling.generation(&served.tokenizer);
    params.max_tokens = request.max_tokens;
    params.seed = request.seed.unwrap_or(params.seed);
    if request.ignore_eos {
        params.end_tokens.clear();
    }
    params.end_tokens.extend(&request.stop_token_ids);
    let processing = &mut params.processing;
    // A request's bias cannot bring back a token that the model's files suppress.
    for (&token, &bias) in &request.biases {
        processing.biases.entry(token).or_insert(bias);
    }
    processing.min_tokens = request.min_tokens;
    processing.ranked = request.logprobs.is_some();
    processing.ranks_prompt = processing.ranked && request.echo;
    params
}
