//! Reads the user's text from a file or from stdin.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use quantmill::internal::files::decode_text;

use crate::output::note;

/// Tokenising takes a hundred times a text's size in memory.
const MAX_BYTES: usize = 16 << 20;

/// A file's text, without a byte-order mark and with `\n` for `\r\n`.
pub fn file_text(path: &Path) -> Result<String> {
    let read = || anyhow::Ok(decode_text(&bytes_of(File::open(path)?)?)?.into_owned());
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// The text on stdin, normalised like [`file_text`].
pub fn stdin_text() -> Result<String> {
    Ok(decode_text(stdin_exactly()?.as_bytes())?.into_owned())
}

/// [`stdin_text`] for a command that also has `-p`. The user may have left stdin open by accident,
/// so a long wait prints a note.
pub fn stdin_text_beside_prompt() -> Result<String> {
    const NOTE_AFTER: Duration = Duration::from_secs(2);
    let (_reading, finished) = mpsc::channel::<()>();
    std::thread::spawn(move || {
        if finished.recv_timeout(NOTE_AFTER) == Err(RecvTimeoutError::Timeout) {
            note("waiting for the end of stdin, which joins the prompt; </dev/null gives none");
        }
    });
    stdin_text()
}

/// The text on stdin, byte for byte.
pub fn stdin_exactly() -> Result<String> {
    let read = || {
        let bytes = bytes_of(io::stdin())?;
        decode_text(&bytes)?;
        anyhow::Ok(String::from_utf8(bytes)?)
    };
    read().context("cannot read stdin")
}

/// Enforces the size limit while reading, since a pipe has no length to check beforehand.
fn bytes_of(source: impl Read) -> Result<Vec<u8>> {
    let mut bytes = vec![];
    source.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() <= MAX_BYTES, "it is longer than the limit of {MAX_BYTES} bytes");
    Ok(bytes)
}
