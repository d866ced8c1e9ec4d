//! Results go to stdout, and everything else to stderr.
//!
//! Names in model files and generated text could contain terminal escape sequences, so everything
//! is printed through this module, which escapes control characters.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering};

pub use quantmill::internal::engine::Bytes;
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
        // The escapes are valid JSON, so control characters within JSON strings keep their meaning.
        writeln!(
            io::stdout(),
            "{}",
            escape_controls(if self.json { &json as &dyn Display } else { &text })
        )
    }

    /// Prints a line that is left out under `--json`, such as a table's heading.
    pub fn text(self, text: impl Display) -> io::Result<()> {
        self.piece(format_args!("{text}\n"))
    }

    /// Like [`Self::text`] for part of a line, which is flushed at once.
    pub fn piece(self, text: impl Display) -> io::Result<()> {
        let mut stdout = io::stdout();
        if self.json {
            Ok(())
        } else {
            write!(stdout, "{}", escape_controls(text)).and_then(|()| stdout.flush())
        }
    }

    /// Like [`Self::piece`] for text that is no part of the result. It goes to stderr, where a
    /// terminal dims it.
    pub fn aside(self, text: &str) {
        let mut stderr = io::stderr();
        let [dim, normal] = if stderr.is_terminal() { ["\x1b[2m", "\x1b[0m"] } else { [""; 2] };
        if !self.json && !text.is_empty() {
            let _ = write!(stderr, "{dim}{}{normal}", escape_controls(text));
        }
    }
}

/// Prints a line to stderr. An error is ignored, since there is nowhere else to report it.
pub fn note(text: impl Display) {
    let _ = writeln!(io::stderr(), "{}", escape_controls(text));
}

/// Prints each as a warning.
pub fn warn(warnings: impl IntoIterator<Item = impl Display>) {
    warnings.into_iter().for_each(|warning| note(format_args!("warning: {warning}")));
}

/// Prints the other crates' warnings, such as that a back end has fallen back to slower kernels.
pub fn show_warnings() {
    struct Warnings;

    impl log::Log for Warnings {
        fn enabled(&self, metadata: &log::Metadata) -> bool {
            metadata.target().starts_with("quantmill")
        }

        fn log(&self, record: &log::Record) {
            if self.enabled(record.metadata()) {
                warn([record.args()]);
            }
        }

        fn flush(&self) {}
    }

    if log::set_logger(&Warnings).is_ok() {
        log::set_max_level(log::LevelFilter::Warn);
    }
}

/// Escapes each control character as `\u001b` or the like, except tabs and line endings.
pub fn escape_controls(text: impl Display) -> String {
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
pub struct StatusLine {
    is_terminal: bool,
    has_text: AtomicBool,
}

impl StatusLine {
    pub fn new() -> Self {
        Self { is_terminal: io::stderr().is_terminal(), has_text: AtomicBool::new(false) }
    }

    /// An empty text erases only what this line has shown.
    pub fn set(&self, text: impl Display) {
        let text = if self.is_terminal { escape_controls(text) } else { return };
        if self.has_text.swap(!text.is_empty(), Ordering::Relaxed) || !text.is_empty() {
            let _ = write!(io::stderr(), "\r\x1b[2K{text}");
        }
    }
}

impl Drop for StatusLine {
    fn drop(&mut self) {
        self.set("");
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_tabs_and_line_ends_stay_control_characters() {
        let text = "a\tb\r\nc\rd\x1b[2J\u{9b}\x7f\x07 é\n";
        assert_eq!(
            super::escape_controls(text),
            "a\tb\r\nc\\u000dd\\u001b[2J\\u009b\\u007f\\u0007 é\n"
        );
    }
}
