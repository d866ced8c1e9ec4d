//! OpenAI's Completions: `/v1/completions`.

use quantmill_text::Infill;
use quantmill_text::reply::ReplyEvent;
use serde::Serialize;

use super::logprobs::TextLogprobs;
use super::openai::{self, ChoiceWriter, MAX_TOP_LOGPROBS};
use super::{Context, Fields, Parsed, options};
use crate::choice::Delta;
use crate::error::{Error, Result};
use crate::model::ServedModel;
use crate::request::{Input, MAX_CHOICES};

/// OpenAI's default `max_tokens` on this route. The others have no limit by default.
const DEFAULT_MAX_TOKENS: usize = 16;

pub fn parse(fields: &mut Fields, context: &mut Context) -> Result<Parsed> {
    let (mut input, prompts) = prompts(fields)?;
    let echo = fields.flag("echo")?;
    if let Some(suffix) = fields.take::<String>("suffix")?.filter(|suffix| !suffix.is_empty()) {
        let (Input::Texts { texts, .. }, false) = (input, echo) else {
            return Err(Error::in_field("suffix", "it needs a prompt of text, and no `echo`"));
        };
        let gap = |prefix| Infill { prefix, suffix: suffix.clone(), ..Infill::default() };
        input = Input::Infills(texts.into_iter().map(gap).collect());
    }
    let mut request = options::read(fields, context, input)?;
    request.echo = echo;
    request.max_tokens = options::max_tokens(fields, 0)?.unwrap_or(DEFAULT_MAX_TOKENS);
    // Clients that share their code with chats send `false`, which the policy accepts.
    if fields.peek("logprobs") != Some("false") {
        request.logprobs = fields.count("logprobs", 0, MAX_TOP_LOGPROBS)?;
    }
    let choice = TextChoice { echoes: echo, has_logprobs: request.logprobs.is_some(), offset: 0 };
    let writer = openai::read(fields, &mut request, choice)?;
    check_choices(prompts * request.n)?;
    Ok((request, writer))
}

/// The prompts, and how many there are.
fn prompts(fields: &mut Fields) -> Result<(Input, usize)> {
    let add_bos = fields.take("add_special_tokens")?.unwrap_or(true);
    let texts = |texts: Vec<_>| (texts.len(), Input::Texts { texts, add_bos });
    let ids = |lists: Vec<_>| (lists.len(), Input::Ids(lists));
    let json = fields.peek("prompt").ok_or_else(|| fields.error("prompt", "it is required"))?;
    let first_item = json.strip_prefix('[').and_then(|items| items.trim_start().chars().next());
    let read = match first_item {
        None => fields.require("prompt").map(|text| texts(vec![text])),
        Some('"') => fields.require("prompt").map(texts),
        Some('[') => fields.require("prompt").map(ids),
        Some(_) => fields.require("prompt").map(|list| ids(vec![list])),
    };
    let shapes = "it must be a string, a list of token ids, or a list of either";
    let (count, input) = read.map_err(|_| Error::in_field("prompt", shapes))?;
    check_choices(count).map(|()| (input, count))
}

fn check_choices(count: usize) -> Result<()> {
    if count > MAX_CHOICES {
        let problem = format!("the prompts times `n` must be at most {MAX_CHOICES}");
        return Err(Error::in_field("prompt", problem));
    }
    Ok(())
}

/// All the text of a delta of a raw prompt's completion.
pub fn text_of(delta: &Delta) -> String {
    let pieces = delta.events.iter().filter_map(|event| match event {
        ReplyEvent::Content(text) => Some(&**text),
        _ => None,
    });
    delta.echo.iter().map(|echo| &*echo.text).chain(pieces).collect()
}

#[derive(Clone)]
struct TextChoice {
    echoes: bool,
    has_logprobs: bool,
    /// Where the next token starts in the text, in characters.
    offset: usize,
}

#[derive(Serialize)]
struct Choice<'a> {
    index: usize,
    text: String,
    logprobs: Option<TextLogprobs<'a>>,
    finish_reason: Option<&'static str>,
}

impl ChoiceWriter for TextChoice {
    const ID_PREFIX: &str = "cmpl-";
    const OBJECTS: [&str; 2] = ["text_completion"; 2];

    fn write<'a>(&mut self, served: &'a ServedModel, mut delta: Delta) -> impl Serialize + use<'a> {
        Choice {
            index: delta.choice,
            text: text_of(&delta),
            finish_reason: openai::finish_reason(&delta, false),
            logprobs: (self.has_logprobs)
                .then(|| TextLogprobs::new(served, &mut delta, self.echoes, &mut self.offset)),
        }
    }
}
