//! Results go to stdout, and everything else to stderr.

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
        writeln!(io::stdout(), "{}", if self.json { &json as &dyn Display } else { &text })
    }

    /// Prints a line that JSON has no use for, such as a table's heading.
    pub fn text(self, text: impl Display) -> io::Result<()> {
        if self.json { Ok(()) } else { writeln!(io::stdout(), "{text}") }
    }
}

/// Tells the user something. If stderr is closed, there is nobody to tell.
pub fn note(text: impl Display) {
    let _ = writeln!(io::stderr(), "{text}");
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
            let _ = write!(io::stderr(), "\r\x1b[2K{text}");
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.set("");
    }
}
