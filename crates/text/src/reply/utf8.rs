//! Streaming UTF-8 decoding, since a token may end in the middle of a character.

use std::borrow::Cow;

/// Holds back a partial character until its last byte arrives. The concatenated output equals
/// [`String::from_utf8_lossy`] of all the bytes, however they were divided.
#[derive(Clone, Debug, Default)]
pub struct Utf8Stream {
    unfinished: Vec<u8>,
}

impl Utf8Stream {
    /// Takes more bytes, and returns the characters that they complete.
    pub fn push<'a>(&mut self, bytes: &'a [u8]) -> Cow<'a, str> {
        if self.unfinished.is_empty()
            && let Ok(text) = str::from_utf8(bytes)
        {
            return text.into();
        }
        self.unfinished.extend(bytes);
        let last = self.unfinished.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let may_go_on = str::from_utf8(last).is_err_and(|error| error.error_len().is_none());
        let ready = self.unfinished.len() - if may_go_on { last.len() } else { 0 };
        String::from_utf8_lossy(self.unfinished.drain(..ready).as_slice()).into_owned().into()
    }

    /// Ends the text. A character that was cut short becomes U+FFFD.
    pub fn finish(&mut self) -> String {
        String::from_utf8_lossy(&std::mem::take(&mut self.unfinished)).into_owned()
    }
}
