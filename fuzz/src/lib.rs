//! What the fuzz targets share. Most inputs are a line that says what they are, and then a body.

#[path = "../../crates/quantmill/tests/all/exercise.rs"]
pub mod exercise;
pub mod fixtures;
pub mod idle;
pub mod json;

/// The first line of an input, and its body.
pub fn split(input: &[u8]) -> Option<(&str, &[u8])> {
    let end = input.iter().position(|&byte| byte == b'\n')?;
    Some((str::from_utf8(&input[..end]).ok()?, &input[end + 1..]))
}
