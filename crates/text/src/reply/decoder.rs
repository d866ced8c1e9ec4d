//! The pipeline from sampled tokens to events: detokenise, split, then match stop strings.
//!
//! Each stage holds back what is still ambiguous: a partial character, the start of a marker, the
//! start of a stop string. The joined events therefore do not depend on where tokens begin and end.
//! Stop strings apply to content only, so they never cut reasoning or a tool call.
//!
//! This runs for every token of every request. A token of plain text with no stop strings costs
//! one allocation, for its event's text.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::{Finish, ReplyEvent, Splitter, StopStrings, Utf8Stream};
use crate::{Constraint, ReplySpec, Template, Tokenizer};

/// The control tokens that mark reasoning and tool calls. Other control tokens add no text to a
/// reply, but these are spelled out so that a [`Splitter`] and a grammar can see them. The default
/// has none.
#[derive(Clone, Debug, Default)]
pub struct MarkerTokens(Arc<[(u32, &'static str)]>);

impl MarkerTokens {
    /// The markers of `template` that are control tokens of `tokenizer`.
    pub fn new(tokenizer: &Tokenizer, template: &Template) -> Self {
        let spellings =
            template.chat_format().texts().flat_map(|text| tokenizer.control_spellings_in(text));
        let tokens =
            spellings.filter_map(|spelling| Some((tokenizer.control_token(spelling)?, spelling)));
        Self(BTreeSet::from_iter(tokens).into_iter().collect())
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
    /// Whether the next token is the first of a chat message, which loses the space that
    /// SentencePiece puts before the first word of a text.
    drops_space: bool,
    utf8: Utf8Stream,
    splitter: Splitter,
    stop: StopStrings,
}

impl ReplyDecoder {
    pub(super) fn new(spec: &ReplySpec, stop: &[String]) -> Self {
        // A space that a grammar asks for is no artefact of the tokenizer.
        let is_exact =
            spec.constraint.as_deref().is_some_and(|it| !matches!(it, Constraint::Json { .. }));
        Self {
            markers: spec.markers.clone(),
            drops_space: spec.starts_message && !is_exact,
            utf8: Utf8Stream::default(),
            splitter: Splitter::new(spec),
            stop: StopStrings::new(stop),
        }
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
            self.flush(false, events);
            push_content(self.stop.push_control(spelling), events);
        }
        let drops_space = std::mem::take(&mut self.drops_space);
        let text = self.utf8.push(match self.markers.token_bytes(tokenizer, token) {
            _ if finish == Some(Finish::EndToken) => &[],
            [b' ', ..] if drops_space => tokenizer.first_token_bytes(token),
            bytes => bytes,
        });
        apply_stop(&mut self.stop, self.splitter.push(&text), events);
        let finish = if self.splitter.is_complete() { Some(Finish::EndToken) } else { finish };
        if let Some(finish) = finish {
            self.flush(finish != Finish::EndToken, events);
            push_content(self.stop.finish(), events);
        }
        let finish = match finish {
            _ if self.stop.stopped() => Some(Finish::StopString),
            Some(Finish::EndToken) if self.splitter.has_unfinished_call() => {
                Some(Finish::UnfinishedCall)
            }
            finish => finish,
        };
        events.extend(finish.map(ReplyEvent::End));
    }

    /// The stop string that ended the reply.
    pub fn stop_string(&self) -> Option<&str> {
        self.stop.matched()
    }

    /// Passes on what the two stages before the stop strings are holding back.
    fn flush(&mut self, is_cut: bool, events: &mut Vec<ReplyEvent>) {
        apply_stop(&mut self.stop, self.splitter.push(&self.utf8.finish()), events);
        apply_stop(&mut self.stop, self.splitter.finish(is_cut), events);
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
            ReplyEvent::CallStart(_) => {
                // The content has ended, so release what was held back as a possible stop string.
                push_content(stop.finish(), events);
                events.push(event);
            }
            event => events.push(event),
        }
    }
}

fn push_content(text: String, events: &mut Vec<ReplyEvent>) {
    if !text.is_empty() {
        events.push(ReplyEvent::Content(text));
    }
}
