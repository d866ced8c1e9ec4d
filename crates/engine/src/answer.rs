//! One request's tokens as a stream of text.

use std::time::{Duration, Instant};

use quantmill_text::{Tokenizer, Utf8Stream};

use crate::{
    Adaptation, Engine, Error, Event, Finish, GenerationConfig, Request, RequestId, RequestKind,
    Result, StopStrings,
};

/// What is to be answered, and how.
#[derive(Clone, Debug)]
pub struct Question<'a> {
    /// Its tokens.
    pub prompt: Vec<u32>,
    /// Whether the answer is a message of its own, rather than more of the prompt's text.
    pub chat: bool,
    /// How tokens are picked.
    pub generation: GenerationConfig,
    /// The variant of the model that answers.
    pub adaptation: Adaptation,
    /// The answer ends before the first of these.
    pub stop: &'a [String],
}

/// Pieces of text, which are never empty and never split a character. It has its engine to itself,
/// and dropping it cancels the rest.
pub struct Answer<'a> {
    engine: &'a mut Engine,
    tokenizer: &'a Tokenizer,
    request: RequestId,
    chat: bool,
    characters: Utf8Stream,
    stop: StopStrings,
    /// How it has gone so far.
    pub record: Record,
}

/// The tokens and times of an answer.
#[derive(Clone, Debug, Default)]
pub struct Record {
    /// The length of the prompt.
    pub prompt_tokens: usize,
    /// How much of that was in the cache already.
    pub reused_tokens: usize,
    /// Every token that was sampled, an end token included.
    pub ids: Vec<u32>,
    /// Why it is over, if it is.
    pub finish: Option<Finish>,
    /// Of the steps up to the first token.
    pub prompt_time: Duration,
    /// Of the steps after that.
    pub generation_time: Duration,
}

impl<'a> Answer<'a> {
    /// Submits the question. Nothing is computed until the first piece is asked for.
    pub fn new(
        engine: &'a mut Engine,
        tokenizer: &'a Tokenizer,
        question: Question,
    ) -> Result<Self> {
        let Question { prompt, chat, generation, adaptation, stop } = question;
        let prompt_tokens = prompt.len();
        let request =
            engine.submit(Request::new(prompt, RequestKind::Generate(generation), adaptation))?;
        let record = Record { prompt_tokens, ..Record::default() };
        let (characters, stop) = (Utf8Stream::default(), StopStrings::new(stop));
        Ok(Self { engine, tokenizer, request, chat, characters, stop, record })
    }

    /// Runs one step, and returns the text that it releases, which may be none. Unlike `next`, this
    /// returns between the chunks of a long prefill.
    pub fn step(&mut self) -> Result<String> {
        let (record, start) = (&mut self.record, Instant::now());
        let event = self.engine.step()?.first().copied();
        let first = record.ids.is_empty();
        *if first { &mut record.prompt_time } else { &mut record.generation_time } +=
            start.elapsed();
        let Some(Event { token, finish, failed, cached_tokens, .. }) = event else {
            return Ok(String::new());
        };
        if failed {
            return Err(Error::NotFinite);
        }
        record.reused_tokens = cached_tokens;
        record.ids.push(token);

        let mut text = self.characters.push(match finish {
            Some(Finish::EndToken) => &[],
            _ if first && self.chat => self.tokenizer.answer_bytes(token),
            _ => self.tokenizer.token_bytes(token),
        });
        let control = self.tokenizer.control_spelling(token).filter(|it| self.stop.mentions(it));
        if finish.is_some() || control.is_some() {
            text += &self.characters.finish();
        }
        let mut text = self.stop.push(&text);
        text.extend(control.map(|spelling| self.stop.push_control(spelling)));
        record.finish = if self.stop.stopped() { Some(Finish::StopString) } else { finish };
        if record.finish.is_some() {
            self.engine.scheduler().cancel(self.request);
            text += &self.stop.finish();
        }
        Ok(text)
    }
}

impl Iterator for Answer<'_> {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Self::Item> {
        while !self.engine.scheduler().is_idle() {
            match self.step() {
                Ok(text) if text.is_empty() => {}
                piece => return Some(piece),
            }
        }
        None
    }
}

impl Drop for Answer<'_> {
    fn drop(&mut self) {
        self.engine.scheduler().cancel(self.request);
    }
}
