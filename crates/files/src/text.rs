//! Text and JSON files, as people save them.

use std::borrow::Cow;
use std::path::Path;

use serde::de::DeserializeOwned;

use crate::mapping::MappedBytes;
use crate::{Problem, Result, limits};

/// UTF-8 as text, without a byte-order mark and with `\n` for `\r\n`.
pub fn decode_text(bytes: &[u8]) -> std::result::Result<Cow<'_, str>, Problem> {
    let text = str::from_utf8(bytes).map_err(|error| Problem::NotUtf8(error.valid_up_to()))?;
    let text = text.strip_prefix('\u{feff}').unwrap_or(text);
    Ok(if text.contains("\r\n") { text.replace("\r\n", "\n").into() } else { text.into() })
}

/// The text of a file that comes with a model.
pub fn read_text(path: &Path) -> Result<String> {
    let file = MappedBytes::open(path)?;
    let text = limits::TEXT.check(file.bytes().len()).and_then(|_| decode_text(file.bytes()));
    text.map(Cow::into_owned).map_err(|problem| problem.at(path))
}

/// The value in a JSON file.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    parse_json(MappedBytes::open(path)?.bytes(), "it").map_err(|problem| problem.at(path))
}

/// Python writes an infinite float as a bare `Infinity`, which is not JSON. This makes it a string.
fn quote_infinities(text: &str) -> std::borrow::Cow<'_, str> {
    const WORD: &str = "Infinity";
    let (mut quoted, mut copied, mut scanned) = (String::new(), 0, 0);
    let (mut in_string, mut is_escaped) = (false, false);
    for (at, _) in text.match_indices(WORD) {
        for byte in text[scanned..at].bytes() {
            in_string ^= byte == b'"' && !is_escaped;
            is_escaped = byte == b'\\' && !is_escaped;
        }
        scanned = at;
        if !in_string {
            let start = at - usize::from(text[..at].ends_with('-'));
            quoted.extend([&text[copied..start], "\"", &text[start..at], WORD, "\""]);
            copied = at + WORD.len();
        }
    }
    if copied == 0 { text.into() } else { (quoted + &text[copied..]).into() }
}

/// Parses JSON within the size limit. `what` describes the bytes, for the error.
pub(crate) fn parse_json<T: DeserializeOwned>(
    bytes: &[u8],
    what: &str,
) -> std::result::Result<T, Problem> {
    limits::JSON.check(bytes.len())?;
    serde_json::from_str(&quote_infinities(&decode_text(bytes)?)).map_err(|error| {
        let advice =
            if error.is_eof() { "; if its download was cut short, fetch it again" } else { "" };
        Problem::Damaged(format!("{what} is not JSON as expected: {error}{advice}"))
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    #[test]
    fn pythons_bare_infinity_is_read_and_strings_stay_as_they_are() {
        let text = br#"{"a\"Infinity": [0, Infinity, "\\", -Infinity], "b": " Infinity"}"#;
        let expected = json!({"a\"Infinity": [0, "Infinity", "\\", "-Infinity"], "b": " Infinity"});
        assert_eq!(super::parse_json::<Value>(text, "it").ok(), Some(expected));
    }
}
