//! Reads a chat's messages from the terminal, and keeps them between runs.

use std::path::PathBuf;
use std::{fs, io};

use anyhow::Result;
use rustyline::error::ReadlineError;
use rustyline::history::{DefaultHistory, History};
use rustyline::{Behavior, Config, DefaultEditor};

use crate::environment;
use crate::output::note;

const FENCE: &str = r#"""""#;
const SYSTEM_COMMAND: &str = "/system ";
const HISTORY_LENGTH: usize = 1000;

pub enum Input {
    Text(String),
    /// Ctrl-C
    Interrupted,
    /// Ctrl-D
    End,
}

pub struct Editor {
    lines: DefaultEditor,
    file: Option<PathBuf>,
}

impl Editor {
    pub fn new(keeps_history: bool) -> Result<Self> {
        let file = environment::state_dir().filter(|_| keeps_history).map(|it| it.join("history"));
        // The prompt goes to the terminal even if stdout is redirected.
        let config = Config::builder().behavior(Behavior::PreferTerm).history_ignore_space(true);
        let config = config.max_history_size(HISTORY_LENGTH)?.build();
        let mut editor = Self { lines: DefaultEditor::with_config(config)?, file };
        editor.with_file(|history, file| if file.exists() { history.load(file) } else { Ok(()) });
        Ok(editor)
    }

    pub fn read(&mut self) -> Result<Input> {
        let mut typed = String::new();
        loop {
            let line = match self.lines.readline(if typed.is_empty() { "> " } else { ". " }) {
                Err(ReadlineError::Eof) => return Ok(Input::End),
                Err(ReadlineError::Interrupted) => return Ok(Input::Interrupted),
                Err(ReadlineError::Io(error)) if error.kind() == io::ErrorKind::InvalidData => {
                    note("error: the terminal sent text that is not UTF-8, so the line is cleared");
                    continue;
                }
                line => line?,
            };
            let is_literal = typed.is_empty() && starts_with_docstring(&line);
            typed += &line;
            let message = if is_literal { Some(line) } else { whole_message(&mut typed) };
            if let Some(message) = message {
                self.lines.add_history_entry(&message)?;
                self.with_file(|history, file| {
                    file.parent().map_or(Ok(()), fs::create_dir_all)?;
                    history.append(file)
                });
                return Ok(Input::Text(message));
            }
        }
    }

    /// After a failure, the chat goes on without the file.
    fn with_file(
        &mut self,
        action: impl FnOnce(&mut DefaultHistory, &PathBuf) -> rustyline::Result<()>,
    ) {
        let Some(file) = &self.file else { return };
        if let Err(error) = action(self.lines.history_mut(), file) {
            note(format_args!("warning: cannot keep the history in {}: {error}", file.display()));
            self.file = None;
        }
    }
}

/// Pasted Python may start as a fenced message does. Its quotes then close before its end, or on the
/// only line, which needs no fence.
fn starts_with_docstring(text: &str) -> bool {
    let closed = text.strip_prefix(FENCE).and_then(|rest| rest.split_once(FENCE));
    closed.is_some_and(|(within, after)| !within.contains('\n') || !after.trim().is_empty())
}

/// The message, if `typed` is all of it. Otherwise `typed` is made ready for its next line.
fn whole_message(typed: &mut String) -> Option<String> {
    let command = if typed.starts_with(SYSTEM_COMMAND) { SYSTEM_COMMAND } else { "" };
    match typed[command.len()..].strip_prefix(FENCE) {
        Some(rest) => match rest.trim_end().strip_suffix(FENCE) {
            Some(fenced) => return Some([command, fenced.trim_matches('\n')].concat()),
            None => typed.push('\n'),
        },
        None if typed.ends_with('\\') => typed.replace_range(typed.len() - 1.., "\n"),
        None => return Some(typed.clone()),
    }
    None
}
