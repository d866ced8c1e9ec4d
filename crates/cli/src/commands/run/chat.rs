//! The interactive chat: its commands, and how it keeps within the context.

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use quantmill::internal::engine::{Error, PreparedPrompt};
use quantmill::internal::text::Chat;
use serde_json::{Value, json};

use super::editor::{Editor, Input};
use super::{Completer, RunningModel};
use crate::output::note;
use crate::signals::CtrlCGuard;

const HINT: &str = "/help lists the commands; Ctrl-C stops an answer; Ctrl-D leaves";

const HELP: &str = r#"/system TEXT   sets the system message; alone, it shows it, and with "" it removes it
/save FILE     writes the whole chat to a new file, as JSON
/clear         starts a new chat
/exit          leaves, as Ctrl-D does
For several lines, paste them, end a line with \, or put them between """ and """.
Up and Ctrl-R recall earlier messages. One that starts with a space is not kept."#;

pub struct Session<'a> {
    completer: Completer<'a>,
    model: RunningModel,
    system: Option<String>,
    /// Each message of the user's, with its reply.
    turns: Vec<(String, Value)>,
    /// How many of the first turns the model no longer sees.
    dropped: usize,
    /// The only file that `/save` may replace.
    saved_to: Option<PathBuf>,
}

impl<'a> Session<'a> {
    pub fn new(completer: Completer<'a>, model: RunningModel) -> Self {
        let system = completer.args.system.clone();
        Self { completer, model, system, turns: vec![], dropped: 0, saved_to: None }
    }

    pub fn run(mut self) -> Result<()> {
        note(format_args!("the context is {} tokens; {HINT}", self.model.context));
        let mut editor = Editor::new(!self.completer.args.no_history);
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
                _ => match self.prompt_for(&text) {
                    Ok(prompt) => self.take_turn(prompt, text)?,
                    Err(error) => report(error),
                },
            }
        }
    }

    fn set_system(&mut self, text: &str) {
        match text {
            "" => note(self.system.as_deref().unwrap_or("there is no system message")),
            "\"\"" => self.system = None,
            text => self.system = Some(text.into()),
        }
    }

    fn save(&mut self, name: &str) -> Result<()> {
        ensure!(!name.is_empty(), "/save takes the name of a file");
        let home = name.strip_prefix("~/").zip(std::env::home_dir());
        let path = home.map_or(name.into(), |(rest, home)| home.join(rest));
        let json = json!({ "messages": self.chat_from(0, None).messages });
        let is_ours = self.saved_to.as_ref() == Some(&path);
        let file = if is_ours { File::create(&path) } else { File::create_new(&path) };
        let written = file.and_then(|mut file| writeln!(file, "{json:#}"));
        written.with_context(|| format!("cannot write {name}"))?;
        note(format_args!("saved the chat in {name}"));
        self.saved_to = Some(path);
        Ok(())
    }

    /// The turns from `first` on, and then the message `next`. Pictures belong to turn 0.
    fn chat_from(&self, first: usize, next: Option<&str>) -> Chat {
        let mut chat = self.completer.args.new_chat(self.system.as_deref());
        let turns = self.turns.iter().map(|(text, reply)| (text.as_str(), Some(reply)));
        let turns = turns.chain(next.map(|text| (text, None)));
        for (index, (text, reply)) in turns.enumerate().skip(first) {
            self.completer.push_message(&mut chat, text, index == 0);
            chat.messages.extend(reply.cloned());
        }
        chat
    }

    /// Drops the oldest turns if less than a quarter of the context, or than `-n`, would be left for
    /// the reply. It then frees half, so that the turns that follow can reuse the KV cache.
    fn prompt_for(&mut self, text: &str) -> Result<PreparedPrompt> {
        let context = self.model.context;
        let mut most = context - self.completer.generation.max_tokens.min(context / 4);
        let mut first = self.dropped;
        let prompt = loop {
            let chat = self.chat_from(first, Some(text));
            let prompt = self.completer.encode(&chat, text, first == 0)?;
            if prompt.ids.len() <= most || first == self.turns.len() {
                break prompt;
            }
            (first, most) = (first + 1, context / 2);
        };
        let tokens = prompt.ids.len();
        if tokens >= context {
            bail!("{}; shorten the message", Error::PromptTooLong { tokens, context });
        }
        if first > std::mem::replace(&mut self.dropped, first) {
            let turns = if first == 1 { "turn".into() } else { format!("{first} turns") };
            note(format_args!(
                "the context is full, so the model no longer sees the first {turns}"
            ));
        }
        Ok(prompt)
    }

    /// A reply that Ctrl-C interrupts is kept as far as it got.
    fn take_turn(&mut self, prompt: PreparedPrompt, text: String) -> Result<()> {
        let ctrl_c = CtrlCGuard::ctrl_c()?;
        let (content, reasoning) = self.completer.complete(&self.model, prompt, Some(&ctrl_c))?;
        if content.is_empty() && ctrl_c.has_caught() {
            return Ok(());
        }
        let mut reply = json!({ "role": "assistant", "content": content });
        if !reasoning.is_empty() {
            reply["reasoning_content"] = reasoning.into();
        }
        self.turns.push((text, reply));
        Ok(())
    }
}

/// A path such as `/etc/hosts` is a message.
fn is_command(word: &str) -> bool {
    word.strip_prefix('/').is_some_and(|name| name.chars().all(|it| it.is_ascii_alphabetic()))
}
