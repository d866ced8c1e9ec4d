//! Results go to stdout, and everything else to stderr.
//!
//! Names in files and the words of models are not to be trusted with a terminal, so everything is
//! printed through this module, which spells control characters out.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};

use serde_json::Value;

#[derive(Clone, Copy, clap::Args)]
pub struct Output {
    /// Print results as JSON, one object a line
    #[arg(long, global = true)]
    pub json: bool,
}

impl Output {
    /// Prints one result, in whichever form was asked for.
    pub fn result(self, text: impl Display, json: Value) -> io::Result<()> {
        // The spelling is JSON's own, so the controls that JSON allows keep their meaning.
        writeln!(io::stdout(), "{}", inert(if self.json { &json as &dyn Display } else { &text }))
    }

    /// Prints a line that JSON has no use for, such as a table's heading.
    pub fn text(self, text: impl Display) -> io::Result<()> {
        self.piece(format_args!("{text}\n"))
    }

    /// The same for a part of a line, which is shown at once.
    pub fn piece(self, text: impl Display) -> io::Result<()> {
        let mut stdout = io::stdout();
        if self.json {
            Ok(())
        } else {
            write!(stdout, "{}", inert(text)).and_then(|()| stdout.flush())
        }
    }
}

/// Tells the user something. If stderr is closed, there is nobody to tell.
pub fn note(text: impl Display) {
    let _ = writeln!(io::stderr(), "{}", inert(text));
}

/// The text with `\u001b` and the like for each control character but tabs and the ends of lines.
pub fn inert(text: impl Display) -> String {
    let (text, mut shown) = (text.to_string(), String::new());
    for (at, char) in text.char_indices() {
        if char.is_control() && !matches!(char, '\t' | '\n') && !text[at..].starts_with("\r\n") {
            shown += &format!("\\u{:04x}", u32::from(char));
        } else {
            shown.push(char);
        }
    }
    shown
}

/// A line on a terminal that is rewritten as work goes on, and erased at the end.
pub struct Progress {
    shown: bool,
}

impl Progress {
    pub fn new() -> Self {
        Self { shown: io::stderr().is_terminal() }
    }

    pub fn set(&self, text: impl Display) {
        if self.shown {
            let _ = write!(io::stderr(), "\r\x1b[2K{}", inert(text));
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.set("");
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_tabs_and_line_ends_stay_control_characters() {
        let text = "a\tb\r\nc\rd\x1b[2J\u{9b}\x7f\x07 é\n";
        assert_eq!(super::inert(text), "a\tb\r\nc\\u000dd\\u001b[2J\\u009b\\u007f\\u0007 é\n");
    }
}
