//! The headers of Harmony, gpt-oss's format, in which a reply is a series of messages:
//!
//! ```text
//! <|channel|>analysis<|message|>REASONING<|end|>
//! <|start|>assistant<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS
//! <|start|>assistant<|channel|>final<|message|>CONTENT
//! ```
//!
//! Muse has no channels. It addresses its reasoning `to=self` and its content `to=user`, ends a
//! message with `<|eom|>`, and writes a call in tags within its message.
//!
//! The model takes liberties with the order and the spacing of a header's parts, so a header is
//! read whole and then searched.

use crate::syntax::{Cursor, Miss, Scan};

const MESSAGE: &str = "<|message|>";
const MAX_HEADER_BYTES: usize = 512;

pub struct Header<'a> {
    pub is_reasoning: bool,
    /// The function that the message is addressed to.
    pub function: Option<&'a str>,
}

/// Matches a header. One that the end of the reply cuts short starts an empty message.
pub fn header<'a>(at: Cursor<'a>, message_end: &str) -> Scan<(Header<'a>, Cursor<'a>)> {
    at.any(&["<|channel|>", "<|start|>", "<|constrain|>", MESSAGE, message_end, "to=$name <|"])?;
    let window = &at.rest[..at.rest.floor_char_boundary(MAX_HEADER_BYTES)];
    let (text, length) = match window.find(MESSAGE) {
        Some(end) => (&window[..end], end + MESSAGE.len()),
        None if window.len() < at.rest.len() => return Err(Miss::No),
        None if at.is_final => ("", window.len()),
        None => return Err(Miss::NotYet),
    };
    let word_after = |marker: &str| {
        let rest = text.rsplit_once(marker)?.1.trim_start();
        rest.split(|char: char| char.is_whitespace() || char == '<').next()
    };
    let recipient = word_after("to=").filter(|&name| name != "assistant");
    let function = recipient.map(|name| name.strip_prefix("functions.").unwrap_or(name));
    let function = function.filter(|name| !name.is_empty());
    Ok((
        Header {
            is_reasoning: word_after("<|channel|>")
                .map_or(recipient == Some("self"), |it| it == "analysis"),
            function,
        },
        at.skip(length),
    ))
}
