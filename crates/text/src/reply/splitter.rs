//! Splits a reply's text into reasoning, content and tool calls while it streams.
//!
//! Text is held back only while it may be the start of a marker, so the result does not depend on
//! how the text is chunked. The only text that is dropped is markers and the white space next to
//! them.

use std::vec::Drain;

use super::ReplyEvent;
use super::calls::{self, CallReader, Head};
use super::event::Events;
use super::harmony;
use super::spec::{ReplySpec, Start};
use crate::syntax::{Cursor, Miss, Scan, first_of};

#[derive(Clone, Debug)]
enum State {
    /// Where reasoning may be opened: at the start of the reply, or of a message in Harmony.
    Opening,
    Reasoning,
    Content,
    Calls(CallReader),
}

/// What a marker leads to.
enum Marker {
    Opening,
    Reasoning,
    Content,
    /// Content that ends with this marker.
    Wrapped(&'static str),
    Call(Head),
}

/// Text goes in, in pieces of any size, and [`ReplyEvent`]s come out.
#[derive(Clone, Debug)]
pub struct Splitter {
    spec: ReplySpec,
    state: State,
    /// Text that has not been read, since what follows will decide what it is.
    unread: String,
    /// White space that is dropped if a marker follows.
    space: String,
    /// Whether only white space has come since the last marker.
    after_marker: bool,
    has_content: bool,
    /// The marker that ends a wrapper around the content, or reasoning that a call interrupted.
    pending: Option<&'static str>,
    events: Events,
}

impl Splitter {
    /// A splitter at the start of such a reply.
    pub fn new(spec: &ReplySpec) -> Self {
        let state = match spec.start {
            Start::Opening => State::Opening,
            Start::Reasoning => State::Reasoning,
            Start::Content => State::Content,
        };
        Self {
            spec: spec.clone(),
            state,
            unread: String::new(),
            space: String::new(),
            after_marker: spec.start == Start::Reasoning && spec.starts_message,
            has_content: spec.start == Start::Content && !spec.starts_message,
            pending: None,
            events: Events::default(),
        }
    }

    /// Takes more text, and returns the events that are now certain.
    pub fn push(&mut self, text: &str) -> Drain<'_, ReplyEvent> {
        self.unread += text;
        self.read(false, false);
        self.events.drain()
    }

    /// Ends the reply, and returns what was held back. `is_cut` says that the model had more to
    /// say, so that an unfinished call must not be completed.
    pub fn finish(&mut self, is_cut: bool) -> Drain<'_, ReplyEvent> {
        self.read(true, is_cut);
        self.write("");
        self.events.drain()
    }

    /// Whether the reply has made the one call that it may. Any further text is ignored.
    pub fn is_complete(&self) -> bool {
        !self.spec.many_calls
            && matches!(&self.state, State::Calls(reader) if reader.has_whole_call())
    }

    /// Whether the reply has ended within a call's arguments.
    pub fn has_unfinished_call(&self) -> bool {
        matches!(&self.state, State::Calls(reader) if reader.is_unfinished())
    }

    fn read(&mut self, is_final: bool, is_cut: bool) {
        let mut text = std::mem::take(&mut self.unread);
        let mut at = Cursor::new(&text, is_final);
        while !self.is_complete()
            && let Ok(next) = self.step(at, is_cut)
        {
            at = next;
        }
        text.drain(..text.len() - at.rest.len());
        self.unread = text;
    }

    /// Reads a little more, or misses if it needs more text.
    fn step<'a>(&mut self, at: Cursor<'a>, is_cut: bool) -> Scan<Cursor<'a>> {
        if let State::Calls(reader) = &mut self.state {
            if !reader.is_closed() {
                return reader.step(at, &self.spec, is_cut, &mut self.events);
            }
            self.state = if self.spec.format.message_end().is_some() {
                State::Opening
            } else {
                State::Content
            };
        }
        let (char, next) = at.char()?;
        if char.is_whitespace() && self.after_marker {
            return Ok(next);
        }
        if !self.expects_markers() {
            self.write(at.rest);
            return Ok(at.skip(at.rest.len()));
        }
        if char.is_whitespace() {
            self.space.push(char);
            return Ok(next);
        }
        match self.marker(at) {
            Ok((marker, next)) => {
                self.pass(marker);
                Ok(next)
            }
            Err(Miss::No) if matches!(self.state, State::Opening) => {
                self.state = State::Content;
                Ok(at)
            }
            Err(Miss::No) => {
                self.write(&at.rest[..char.len_utf8()]);
                Ok(next)
            }
            Err(Miss::NotYet) => Err(Miss::NotYet),
        }
    }

    fn expects_markers(&self) -> bool {
        let format = self.spec.format;
        !matches!(self.state, State::Content)
            || !self.spec.tools.is_empty()
            || format.message_end().is_some()
            || format.reasoning.is_some_and(|syntax| syntax.reopens || !syntax.wrappers.is_empty())
    }

    /// Matches any marker that counts in the present state.
    fn marker<'a>(&self, at: Cursor<'a>) -> Scan<(Marker, Cursor<'a>)> {
        if let Some(end) = self.spec.format.message_end() {
            return self.message_marker(at, end);
        }
        let exact = |text: Option<&str>, marker| Ok((marker, at.exact(text.ok_or(Miss::No)?)?));
        let (reasoning, calls) = (self.spec.format.reasoning, self.spec.format.call_syntax());
        let call = |is_at_start: bool| {
            if self.spec.tools.is_empty() || calls.only_at_start && !is_at_start {
                return Err(Miss::No);
            }
            calls::first_head(calls, at).map(|(head, next)| (Marker::Call(head), next))
        };
        match self.state {
            State::Opening => exact(reasoning.map(|it| it.opening), Marker::Reasoning),
            State::Reasoning => {
                first_of([exact(reasoning.map(|it| it.closing), Marker::Content), call(false)])
            }
            _ => {
                let may_wrap = reasoning.filter(|_| !self.has_content && self.pending.is_none());
                let wrappers = may_wrap.into_iter().flat_map(|it| it.wrappers);
                let wrapped = wrappers
                    .map(|&(opening, closing)| exact(Some(opening), Marker::Wrapped(closing)));
                let others = [
                    call(!self.has_content),
                    exact(self.pending, Marker::Content),
                    exact(
                        reasoning.filter(|it| it.reopens).map(|it| it.opening),
                        Marker::Reasoning,
                    ),
                ];
                first_of(others.into_iter().chain(wrapped))
            }
        }
    }

    /// The same in a reply that is a series of messages.
    fn message_marker<'a>(&self, at: Cursor<'a>, end: &str) -> Scan<(Marker, Cursor<'a>)> {
        let (format, has_tools) = (self.spec.format, !self.spec.tools.is_empty());
        if !matches!(self.state, State::Opening) {
            let call = match self.state {
                State::Content if has_tools => calls::first_head(format.call_syntax(), at),
                _ => Err(Miss::No),
            };
            let ended = at.exact(end).map(|next| (Marker::Opening, next));
            return first_of([ended, call.map(|(head, next)| (Marker::Call(head), next))]);
        }
        let (header, next) = harmony::header(at, end)?;
        let text = if header.is_reasoning { Marker::Reasoning } else { Marker::Content };
        let call = header
            .function
            .filter(|_| has_tools && format.is_harmony())
            .ok_or(Miss::No)
            .and_then(|name| {
                next.pattern("{").and(Ok(Marker::Call(Head { name: name.into(), arguments: None })))
            });
        Ok((first_of([call, Ok(text)])?, next))
    }

    fn pass(&mut self, marker: Marker) {
        self.space.clear();
        self.after_marker = true;
        self.state = match marker {
            Marker::Opening => State::Opening,
            Marker::Reasoning => State::Reasoning,
            Marker::Content => State::Content,
            Marker::Wrapped(closing) => {
                self.pending = Some(closing);
                State::Content
            }
            Marker::Call(head) => {
                if matches!(self.state, State::Reasoning) {
                    self.pending = self.spec.format.reasoning.map(|syntax| syntax.closing);
                }
                State::Calls(CallReader::start(head, &self.spec, &mut self.events))
            }
        };
    }

    /// Emits the white space that is held back and then `text`, as reasoning or content.
    fn write(&mut self, text: &str) {
        if matches!(self.state, State::Reasoning) {
            self.events.reasoning(&self.space);
            self.events.reasoning(text);
        } else {
            // Two stretches of content, with calls or reasoning between them, must not run
            // together.
            let resumes = self.has_content && self.after_marker && !text.is_empty();
            self.events.content(if resumes { "\n\n" } else { &self.space });
            self.events.content(text);
            self.has_content |= !text.is_empty();
        }
        self.space.clear();
        self.after_marker = false;
    }
}
