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

/// Parses JSON within the size limit. `what` describes the bytes, for the error.
pub(crate) fn parse_json<T: DeserializeOwned>(
    bytes: &[u8],
    what: &str,
) -> std::result::Result<T, Problem> {
    limits::JSON.check(bytes.len())?;
    serde_json::from_str(&decode_text(bytes)?).map_err(|error| {
        let advice =
            if error.is_eof() { "; if its download was cut short, fetch it again" } else { "" };
        Problem::Damaged(format!("{what} is not JSON as expected: {error}{advice}"))
    })
}
