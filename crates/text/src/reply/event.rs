//! What a reply is decoded into.

use std::vec::Drain;

/// A piece of a reply. No event has empty text, and none splits a character.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ReplyEvent {
    /// More of the reasoning.
    Reasoning(String),
    /// More of the text that is meant for the user.
    Content(String),
    /// The start of a call of the function with this name.
    CallStart(String),
    /// More of the arguments of the call that started last. The pieces join to one JSON object,
    /// unless the call was cut off or is malformed beyond repair.
    CallArguments(String),
    /// The last event of the reply.
    End(Finish),
}

/// Why generation ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Finish {
    /// The model wrote one of its end tokens, or the one tool call that it was allowed.
    EndToken,
    /// The text reached a stop string.
    StopString,
    /// As many tokens were generated as were asked for.
    MaxTokens,
    /// The context has no room for another token.
    ContextFull,
    /// The model wrote an end token within the arguments of a tool call, which must not be run.
    UnfinishedCall,
}

impl Finish {
    /// Whether the reply is incomplete. OpenAI's API calls that `length`.
    pub fn is_cut_short(self) -> bool {
        matches!(self, Self::MaxTokens | Self::ContextFull | Self::UnfinishedCall)
    }
}

/// A queue of events, in which neighbouring pieces of one kind are joined.
#[derive(Clone, Debug, Default)]
pub struct Events(Vec<ReplyEvent>);

impl Events {
    pub fn push(&mut self, event: ReplyEvent) {
        self.0.push(event);
    }

    pub fn reasoning(&mut self, text: &str) {
        match self.0.last_mut() {
            Some(ReplyEvent::Reasoning(last)) => *last += text,
            _ => self.start(ReplyEvent::Reasoning, text),
        }
    }

    pub fn content(&mut self, text: &str) {
        match self.0.last_mut() {
            Some(ReplyEvent::Content(last)) => *last += text,
            _ => self.start(ReplyEvent::Content, text),
        }
    }

    pub fn arguments(&mut self, text: &str) {
        match self.0.last_mut() {
            Some(ReplyEvent::CallArguments(last)) => *last += text,
            _ => self.start(ReplyEvent::CallArguments, text),
        }
    }

    pub fn drain(&mut self) -> Drain<'_, ReplyEvent> {
        self.0.drain(..)
    }

    fn start(&mut self, kind: fn(String) -> ReplyEvent, text: &str) {
        self.0.extend((!text.is_empty()).then(|| kind(text.into())));
    }
}
