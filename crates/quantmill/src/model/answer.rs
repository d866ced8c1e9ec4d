//! An answer, as it arrives from the model's thread.

use std::fmt;
use std::marker::PhantomData;
use std::time::Duration;

use quantmill_engine::EventKind;
use quantmill_text::reply::ReplyEvent;

use super::decoding::{Update, Updates};
use crate::{Finish, Message, Result, ToolCall};

/// A completion's text, piece by piece as it is generated. No piece splits a character.
///
/// It is generated whether or not it is being read, and its methods tell what has been read so far.
/// Dropping it stops the generation. It keeps its model's memory until it has been read to its end.
pub struct Answer<'a> {
    /// Gone after the end or an error.
    updates: Option<Updates>,
    text: String,
    reasoning: String,
    calls: Vec<ToolCall>,
    ids: Vec<u32>,
    logprobs: Vec<LogProbs>,
    prompt_tokens: usize,
    cached_tokens: usize,
    stats: AnswerStats,
    finish: Option<Finish>,
    model: PhantomData<&'a ()>,
}

/// The speed of an answer so far.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct AnswerStats {
    /// How many tokens speculative decoding has drafted.
    pub drafted: usize,
    /// How many of those it has accepted.
    pub accepted: usize,
    /// The time up to the first token.
    pub prefill_time: Duration,
    /// The time after it.
    pub decode_time: Duration,
}

/// The natural logarithms of the model's probabilities at one token, before any penalty,
/// constraint or temperature.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct LogProbs {
    /// That of the token that was sampled.
    pub sampled: f32,
    /// The likeliest tokens with theirs, in falling order.
    pub top: Vec<(u32, f32)>,
}

impl Answer<'_> {
    pub(super) fn new(updates: Updates, prompt_tokens: usize) -> Self {
        Self {
            updates: Some(updates),
            text: String::new(),
            reasoning: String::new(),
            calls: vec![],
            ids: vec![],
            logprobs: vec![],
            prompt_tokens,
            cached_tokens: 0,
            stats: AnswerStats::default(),
            finish: None,
            model: PhantomData,
        }
    }

    /// Reads one token, and returns the text that it adds. That is empty if the token is reasoning
    /// or part of a call, or takes longer than `timeout`. After the end or an error there is none.
    pub fn next_within(&mut self, timeout: Duration) -> Option<Result<String>> {
        let update = self.updates.as_ref()?.next(timeout);
        let piece = update.map(|update| update.map(|it| self.record(it)).unwrap_or_default());
        self.updates.take_if(|_| piece.is_err() || self.finish.is_some());
        Some(piece)
    }

    /// Reads it to its end.
    pub fn wait(mut self) -> Result<Self> {
        self.try_for_each(|piece| piece.map(drop))?;
        Ok(self)
    }

    /// Stops the generation, and keeps what has been read.
    pub fn stop(&mut self) {
        self.updates = None;
    }

    /// The text so far.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// The tokens so far, an end token included.
    pub fn ids(&self) -> &[u32] {
        &self.ids
    }

    /// What the model has reasoned so far in a chat. It is no part of the text.
    pub fn reasoning(&self) -> &str {
        &self.reasoning
    }

    /// Its calls of [`crate::GenerateOptions::tools`] so far. They are no part of the text.
    pub fn tool_calls(&self) -> &[ToolCall] {
        &self.calls
    }

    /// One for each of [`Self::ids`], if [`crate::GenerateOptions::logprobs`] is set.
    pub fn logprobs(&self) -> &[LogProbs] {
        &self.logprobs
    }

    /// The length of the prompt.
    pub fn prompt_tokens(&self) -> usize {
        self.prompt_tokens
    }

    /// How many of those were found in the prefix cache. That is known from the first token on.
    pub fn cached_tokens(&self) -> usize {
        self.cached_tokens
    }

    /// Its times and its drafts.
    pub fn stats(&self) -> AnswerStats {
        self.stats
    }

    /// Why the completion ended, once it has.
    pub fn finish(&self) -> Option<Finish> {
        self.finish
    }

    /// Its text, reasoning and calls, as the next turn of the chat.
    pub fn message(&self) -> Message {
        let message = Message::assistant(&self.text).with_reasoning(&self.reasoning);
        self.calls.iter().cloned().fold(message, Message::with_call)
    }

    /// Returns the text that the update adds.
    fn record(&mut self, Update { token, events, time }: Update) -> String {
        let (event, start) = (token.event, self.text.len());
        let stats = &mut self.stats;
        self.cached_tokens = event.cached_tokens;
        (stats.drafted, stats.accepted) = (event.drafts.drafted, event.drafts.accepted);
        *if self.ids.is_empty() { &mut stats.prefill_time } else { &mut stats.decode_time } += time;
        self.ids.extend((event.kind == EventKind::Sampled).then_some(event.token));
        if let Some([(_, sampled), top @ ..]) = token.ranking.as_deref() {
            self.logprobs.push(LogProbs { sampled: *sampled, top: top.into() });
        }
        for event in events {
            match event {
                ReplyEvent::Content(piece) => self.text += &piece,
                ReplyEvent::Reasoning(piece) => self.reasoning += &piece,
                ReplyEvent::CallStart(name) => {
                    // Mistral's templates accept only ids of nine letters and digits.
                    let id = String::from_iter((0..9).map(|_| fastrand::alphanumeric()));
                    self.calls.push(ToolCall::new(id, name, ""));
                }
                ReplyEvent::CallArguments(piece) => {
                    self.calls.last_mut().into_iter().for_each(|call| call.arguments += &piece);
                }
                ReplyEvent::End(finish) => self.finish = Some(finish),
            }
        }
        self.text[start..].into()
    }
}

impl Iterator for Answer<'_> {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Self::Item> {
        let mut pieces = std::iter::from_fn(|| self.next_within(Duration::MAX));
        pieces.find(|piece| !piece.as_ref().is_ok_and(String::is_empty))
    }
}

impl fmt::Debug for Answer<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Answer").field("ids", &self.ids()).field("finish", &self.finish()).finish()
    }
}
