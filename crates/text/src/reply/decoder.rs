//! The pipeline from sampled tokens to events: detokenise, split, then match stop strings.
//!
//! Each stage holds back what is still ambiguous: a partial character, the start of a marker, the
//! start of a stop string. The joined events therefore do not depend on where tokens begin and end.
//! Stop strings apply to content only, so they never cut reasoning or a tool call.
//!
//! This runs for every token of every request. A token of plain text with no stop strings costs
//! one allocation, for its event's text.

use std::sync::Arc;

use super::{Finish, ReplyEvent, Splitter, StopStrings, Utf8Stream};
use crate::{Template, Tokenizer};

/// The control tokens that mark reasoning and tool calls. Other control tokens add no text to a
/// reply, but these are spelled out so that a [`Splitter`] and a grammar can see them. The default
/// has none.
#[derive(Clone, Debug, Default)]
pub struct MarkerTokens(Arc<[(u32, &'static str)]>);

impl MarkerTokens {
    /// The markers of `template` that are control tokens of `tokenizer`.
    pub fn new(tokenizer: &Tokenizer, template: &Template) -> Self {
        let markers = template.chat_format().markers().into_iter();
        Self(
            markers.filter_map(|marker| Some((tokenizer.control_token(marker)?, marker))).collect(),
        )
    }

    /// The bytes that `token` adds to a reply.
    pub fn token_bytes<'a>(&self, tokenizer: &'a Tokenizer, token: u32) -> &'a [u8] {
        match self.0.iter().find(|&&(marker, _)| marker == token) {
            Some((_, spelling)) => spelling.as_bytes(),
            None => tokenizer.token_bytes(token),
        }
    }
}

/// Decodes one reply, a token at a time.
#[derive(Clone, Debug)]
pub struct ReplyDecoder {
    markers: MarkerTokens,
    /// Whether the next token is the first of a chat message.
    starts_message: bool,
    utf8: Utf8Stream,
    splitter: Splitter,
    stop: StopStrings,
}

impl ReplyDecoder {
    /// A decoder for which all text is content, and which ends before the first of `stop`.
    ///
    /// A chat message loses the space that SentencePiece puts before the first word of a text. A
    /// continuation of a raw prompt keeps it.
    pub fn new(is_chat: bool, stop: &[String]) -> Self {
        Self {
            markers: MarkerTokens::default(),
            starts_message: is_chat,
            utf8: Utf8Stream::default(),
            splitter: Splitter::new(None, None),
            stop: StopStrings::new(stop),
        }
    }

    /// Also separates reasoning and tool calls from the content.
    pub fn with_splitter(self, splitter: Splitter, markers: MarkerTokens) -> Self {
        Self { splitter, markers, ..self }
    }

    /// Takes the next token, and appends the events that are now certain. `finish` is the engine's
    /// reason for making this token the last. After [`ReplyEvent::End`], which a stop string also
    /// causes, the caller must push no more tokens.
    pub fn push(
        &mut self,
        tokenizer: &Tokenizer,
        token: u32,
        finish: Option<Finish>,
        events: &mut Vec<ReplyEvent>,
    ) {
        if !self.stop.is_empty()
            && let Some(spelling) = tokenizer.control_spelling(token)
            && self.stop.mentions(spelling)
        {
            // Everything that is held back came before this token, so it must be matched first.
            self.flush(events);
            push_content(self.stop.push_control(spelling), events);
        }
        let starts_message = std::mem::take(&mut self.starts_message);
        let text = self.utf8.push(match self.markers.token_bytes(tokenizer, token) {
            _ if finish == Some(Finish::EndToken) => &[],
            [b' ', ..] if starts_message => tokenizer.first_token_bytes(token),
            bytes => bytes,
        });
        apply_stop(&mut self.stop, self.splitter.push(&text), events);
        if finish.is_some() {
            self.flush(events);
            push_content(self.stop.finish(), events);
        }
        let finish = if self.stop.stopped() { Some(Finish::StopString) } else { finish };
        events.extend(finish.map(ReplyEvent::End));
    }

    /// The stop string that ended the reply.
    pub fn stop_string(&self) -> Option<&str> {
        self.stop.matched()
    }

    /// Passes on what the two stages before the stop strings are holding back.
    fn flush(&mut self, events: &mut Vec<ReplyEvent>) {
        apply_stop(&mut self.stop, self.splitter.push(&self.utf8.finish()), events);
        apply_stop(&mut self.stop, self.splitter.finish(), events);
    }
}

/// Passes the content among `split` through the stop strings, and drops all that follows a match.
fn apply_stop(
    stop: &mut StopStrings,
    split: impl Iterator<Item = ReplyEvent>,
    events: &mut Vec<ReplyEvent>,
) {
    for event in split {
        match event {
            _ if stop.stopped() => return,
            ReplyEvent::Content(text) if !stop.is_empty() => push_content(stop.push(&text), events),
            event => events.push(event),
        }
    }
}

fn push_content(text: String, events: &mut Vec<ReplyEvent>) {
    if !text.is_empty() {
        events.push(ReplyEvent::Content(text));
    }
}
