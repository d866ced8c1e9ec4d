//! Checks SentencePiece's character map, which the `tokenizers` crate indexes unchecked.
//!
//! A map is the size of a double-array trie, that trie, and then the replacements that its leaves
//! point into.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::Value;

const DAMAGED: &str = "its character map is damaged";

/// The bits of a unit of the trie.
const IS_VALUE: usize = 1 << 31;
const HAS_LEAF: usize = 1 << 8;
const HAS_LARGE_OFFSET: usize = 1 << 9;

/// Fails if any text could lead outside the map.
pub fn check(map: &[u8]) -> Result<(), &'static str> {
    let (size, rest) = map.split_first_chunk().ok_or(DAMAGED)?;
    let size = u32::from_le_bytes(*size) as usize;
    let (trie, replacements) = rest.split_at_checked(size / 4 * 4).ok_or(DAMAGED)?;
    let replacements = str::from_utf8(replacements).map_err(|_| DAMAGED)?;
    let units =
        Vec::from_iter(trie.as_chunks().0.iter().map(|&it| u32::from_le_bytes(it) as usize));
    let is_sound = |(index, &unit): (usize, &usize)| {
        let children = index ^ (unit >> 10 << if unit & HAS_LARGE_OFFSET != 0 { 8 } else { 0 });
        let has_sound_leaf = || replacements.is_char_boundary(units[children] & !IS_VALUE);
        // No byte leads to a value, but a search starts at the first unit whatever that is.
        index > 0 && unit & IS_VALUE != 0
            || children | 0xff < units.len() && (unit & HAS_LEAF == 0 || has_sound_leaf())
    };
    if !units.is_empty() && units.iter().enumerate().all(is_sound) { Ok(()) } else { Err(DAMAGED) }
}

/// The same for a step of the normaliser of a tokenizer.json, if it is a map.
pub fn check_normalizer(step: &Value) -> Result<(), &'static str> {
    if step["type"] != "Precompiled" {
        return Ok(());
    }
    let text = step["precompiled_charsmap"].as_str().ok_or(DAMAGED)?;
    check(&BASE64_STANDARD.decode(text).map_err(|_| DAMAGED)?)
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use tokenizers::normalizers::Precompiled;

    use super::*;
    use crate::tokenizer::pipeline;

    #[test]
    fn a_damaged_map_is_refused_or_can_be_searched() {
        let path = "/../quantmill/tests/fixtures/encoders/xlm-roberta/tokenizer.json";
        let path = env!("CARGO_MANIFEST_DIR").to_owned() + path;
        let file: Value = quantmill_files::read_json(path.as_ref()).unwrap();
        let text = file["normalizer"]["precompiled_charsmap"].as_str().unwrap();
        let sound = BASE64_STANDARD.decode(text).unwrap();
        assert_eq!(check(&sound), Ok(()));

        let mut refused = vec![];
        for bit in 0..8 * sound.len() {
            let mut map = sound.clone();
            map[bit / 8] ^= 1 << (bit % 8);
            if check(&map).is_err() {
                refused.push(map);
                continue;
            }
            let normalizer = Precompiled::from(&map).unwrap();
            for char in ('\0'..='\u{ff}').chain('\u{fb00}'..='\u{fb04}').chain('ａ'..='ｃ') {
                normalizer.transform(char.encode_utf8(&mut [0; 4]));
            }
        }
        let damaged = BASE64_STANDARD.encode(&refused[refused.len() / 2]);
        for map in [json!(damaged), json!("no base64"), json!(null)] {
            let normalizer = json!({ "type": "Precompiled", "precompiled_charsmap": map });
            let file = json!({ "normalizer": { "type": "Sequence", "normalizers": [normalizer] } });
            let refusal = pipeline::parse(file.to_string().as_bytes()).err().unwrap();
            assert_eq!(refusal.to_string(), DAMAGED);
        }
    }
}
