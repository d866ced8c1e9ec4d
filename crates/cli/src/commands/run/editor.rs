//! Reads a chat's messages from the terminal, and keeps them between runs.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use rustyline::error::ReadlineError;
use rustyline::history::{DefaultHistory, History};
use rustyline::{Config, DefaultEditor};

use crate::environment;
use crate::output::note;

const FENCE: &str = r#"""""#;
const HISTORY_LENGTH: usize = 1000;

pub enum Input {
    Text(String),
    /// Ctrl-C
    Interrupted,
    /// Ctrl-D
    End,
}

pub struct Editor {
    history: DefaultHistory,
    file: Option<PathBuf>,
}

impl Editor {
    pub fn new(keeps_history: bool) -> Self {
        let file = environment::state_dir().filter(|_| keeps_history).map(|it| it.join("history"));
        let mut editor = Self { history: DefaultHistory::new(), file };
        editor.with_file(|history, file| {
            history.set_max_len(HISTORY_LENGTH)?;
            if file.exists() { history.load(file) } else { Ok(()) }
        });
        editor.history.ignore_space(true);
        editor
    }

    pub fn read(&mut self) -> Result<Input> {
        let mut typed = String::new();
        loop {
            match self.read_line(if typed.is_empty() { "> " } else { ". " }) {
                Err(ReadlineError::Eof) => return Ok(Input::End),
                Err(ReadlineError::Interrupted) => return Ok(Input::Interrupted),
                line => typed += &line?,
            }
            if let Some(message) = whole_message(&mut typed) {
                self.history.add(&typed)?;
                self.with_file(|history, file| {
                    file.parent().map_or(Ok(()), fs::create_dir_all)?;
                    history.append(file)
                });
                return Ok(Input::Text(message));
            }
        }
    }

    /// A line editor handles SIGINT for as long as it exists, so each line gets a new editor.
    fn read_line(&mut self, prompt: &str) -> rustyline::Result<String> {
        let history = std::mem::take(&mut self.history);
        let mut editor = DefaultEditor::with_history(Config::default(), history)?;
        let line = editor.readline(prompt);
        self.history = std::mem::take(editor.history_mut());
        line
    }

    /// After a failure, the chat goes on without the file.
    fn with_file(
        &mut self,
        action: impl FnOnce(&mut DefaultHistory, &PathBuf) -> rustyline::Result<()>,
    ) {
        let Some(file) = &self.file else { return };
        if let Err(error) = action(&mut self.history, file) {
            note(format_args!("warning: cannot keep the history in {}: {error}", file.display()));
            self.file = None;
        }
    }
}

/// The message, if `typed` is all of it. Otherwise `typed` is made ready for its next line.
fn whole_message(typed: &mut String) -> Option<String> {
    match typed.strip_prefix(FENCE) {
        Some(rest) => match rest.trim_end().strip_suffix(FENCE) {
            Some(fenced) => return Some(fenced.trim_matches('\n').into()),
            None => typed.push('\n'),
        },
        None if typed.ends_with('\\') => typed.replace_range(typed.len() - 1.., "\n"),
        None => return Some(typed.clone()),
    }
    None
}
