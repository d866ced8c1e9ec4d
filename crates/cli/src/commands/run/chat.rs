//! The interactive chat: its commands, and how it keeps within the context.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use quantmill::{Answer, Message, Model};
use serde_json::json;

use super::editor::{Editor, Input};
use super::{Args, Completer, too_long};
use crate::destination::Destination;
use crate::output::note;
use crate::signals::CtrlCGuard;

const HINT: &str = "/help lists the commands; Ctrl-C stops an answer; Ctrl-D leaves";

const HELP: &str = r#"/system TEXT   sets the system message; alone, it shows it, and with "" it removes it
/save FILE     writes the whole chat to a new file, as JSON
/clear         starts a new chat
/exit          leaves, as Ctrl-D does
For several lines, paste them, end a line with \, or put them between """ and """.
Up and Ctrl-R recall earlier messages. One that starts with a space is not kept."#;

pub struct Session {
    completer: Completer,
    model: Model,
    keeps_history: bool,
    system: Option<String>,
    /// Whether the model has a system message of its own, which only an empty one replaces.
    has_own_system: bool,
    /// Each message of the user's, with its reply.
    turns: Vec<(String, Answer<'static>)>,
    /// How many of the first turns the model no longer sees.
    dropped: usize,
    /// The only file that `/save` may replace.
    saved_to: Option<PathBuf>,
}

impl Session {
    pub fn new(
        completer: Completer,
        model: Model,
        args: &Args,
        own_system: Option<String>,
    ) -> Self {
        let (keeps_history, has_own_system) = (!args.no_history, own_system.is_some());
        let (system, (turns, dropped, saved_to)) =
            (args.system.clone().or(own_system), Default::default());
        Self { completer, model, keeps_history, system, has_own_system, turns, dropped, saved_to }
    }

    pub fn run(mut self) -> Result<()> {
        note(format_args!("the context is {} tokens; {HINT}", self.model.context()));
        let mut editor = Editor::new(self.keeps_history)?;
        loop {
            let text = match editor.read()? {
                Input::Text(text) => text,
                Input::End => return Ok(()),
                // A Ctrl-C that arrives just after a reply has ended must not end the chat.
                Input::Interrupted => {
                    note(HINT);
                    continue;
                }
            };
            let (word, rest) =
                text.trim().split_once(char::is_whitespace).unwrap_or((text.trim(), ""));
            let report = |error: anyhow::Error| note(format_args!("error: {error:#}"));
            match (word, rest.trim()) {
                ("", _) => {}
                ("/exit" | "/quit" | "/bye", "") => return Ok(()),
                ("/help" | "/?", "") => note(HELP),
                ("/clear", "") => (self.turns, self.dropped, self.saved_to) = (vec![], 0, None),
                ("/system", text) => self.set_system(text),
                ("/save", path) => self.save(path).unwrap_or_else(report),
                (word, "") if is_command(word) => note(format_args!("{word} is unknown; {HINT}")),
                _ => match self.chat_for(&text) {
                    Ok(chat) => match self.take_turn(&chat, text) {
                        // The chat outlives a failure of the model, so that it can still be saved.
                        Err(error) if error.is::<quantmill::Error>() => report(error),
                        outcome => outcome?,
                    },
                    Err(error) => report(error),
                },
            }
        }
    }

    fn set_system(&mut self, text: &str) {
        match text {
            "" => note(self.system.as_deref().unwrap_or("there is no system message")),
            "\"\"" => self.system = self.has_own_system.then(String::new),
            text => self.system = Some(text.into()),
        }
    }

    fn save(&mut self, name: &str) -> Result<()> {
        let name = name.trim_matches(['"', '\'']);
        ensure!(!name.is_empty(), "/save takes the name of a file");
        let home = name.strip_prefix("~/").zip(std::env::home_dir());
        let path = home.map_or(name.into(), |(rest, home)| home.join(rest));
        let message = |role: &str, content: &str| json!({ "role": role, "content": content });
        let mut messages = Vec::from_iter(self.system.iter().map(|text| message("system", text)));
        for (text, answer) in &self.turns {
            let mut reply = message("assistant", answer.text());
            if !answer.reasoning().is_empty() {
                reply["reasoning_content"] = answer.reasoning().into();
            }
            messages.extend([message("user", text), reply]);
        }
        let json = json!({ "messages": messages });
        let is_ours = self.saved_to.as_ref() == Some(&path);
        ensure!(is_ours || !path.exists(), "{name} exists; choose another name");
        Destination::new(&path, [])?.write_all(format!("{json:#}\n").as_bytes())?;
        note(format_args!("saved the chat in {name}"));
        self.saved_to = Some(path);
        Ok(())
    }

    /// The turns from `first` on, and then the message `next`. Pictures belong to turn 0.
    fn chat_from(&self, first: usize, next: &str) -> Vec<Message> {
        let mut chat = Vec::from_iter(self.system.iter().map(Message::system));
        for (index, (text, answer)) in self.turns.iter().enumerate().skip(first) {
            chat.extend([self.completer.message(text, index == 0), answer.message()]);
        }
        chat.push(self.completer.message(next, self.turns.is_empty()));
        chat
    }

    /// Drops the oldest turns if less than a quarter of the context, or than `-n`, would be left for
    /// the reply. It then frees half, so that the turns that follow can reuse the KV cache.
    fn chat_for(&mut self, text: &str) -> Result<Vec<Message>> {
        let (context, options) = (self.model.context(), &self.completer.options);
        let mut most = context - options.max_tokens.unwrap_or(usize::MAX).min(context / 4);
        let mut first = self.dropped;
        let (chat, tokens) = loop {
            let chat = self.chat_from(first, text);
            let ids = match self.completer.is_raw {
                true => self.model.tokenize(text)?,
                false => self.model.tokenize_chat(&chat, options)?,
            };
            if ids.len() <= most || first == self.turns.len() {
                break (chat, ids.len());
            }
            (first, most) = (first + 1, context / 2);
        };
        ensure!(tokens < context, too_long(tokens, context, "shorten the message"));
        if first > std::mem::replace(&mut self.dropped, first) {
            let turns = if first == 1 { "turn".into() } else { format!("{first} turns") };
            note(format_args!(
                "the context is full, so the model no longer sees the first {turns}"
            ));
        }
        Ok(chat)
    }

    /// A reply that Ctrl-C interrupts is kept as far as it got.
    fn take_turn(&mut self, chat: &[Message], text: String) -> Result<()> {
        let ctrl_c = CtrlCGuard::ctrl_c()?;
        let answer = self.completer.complete(&self.model, chat, &text, Some(&ctrl_c))?;
        if !(answer.text().is_empty() && ctrl_c.has_caught()) {
            self.turns.push((text, answer));
        }
        Ok(())
    }
}

/// A path such as `/etc/hosts` is a message.
fn is_command(word: &str) -> bool {
    word.strip_prefix('/').is_some_and(|name| name.chars().all(|it| it.is_ascii_alphabetic()))
}
