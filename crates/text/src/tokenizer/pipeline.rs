//! Reads a `tokenizer.json` into the `tokenizers` crate's pipeline.
//!
//! That crate panics on some files whose parts disagree, so those are refused before it sees them.

use std::collections::HashMap;
use std::path::Path;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use tokenizers::utils::SysRegex;
use tokenizers::{Encoding, PostProcessor, Token, Tokenizer as Pipeline};

use super::{charsmap, damaged};
use crate::{Error, Result};

/// In a [`Frame`], these stand for the first text and for the second.
pub const TEXTS: [u32; 2] = [u32::MAX, u32::MAX - 1];

/// The ids around one text or two, each with its token type.
pub type Frame = Vec<(u32, u32)>;

/// The parts of the file that are checked.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Parts<'a> {
    normalizer: Value,
    pre_tokenizer: Value,
    /// Read only because the crate panics on a decoder that is not valid JSON.
    #[serde(rename = "decoder")]
    _decoder: Value,
    #[serde(borrow)]
    model: Model<'a>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Model<'a> {
    /// A map in BPE, and a list in Unigram.
    #[serde(borrow)]
    vocab: Option<&'a RawValue>,
    merges: Option<Vec<Merge>>,
    continuing_subword_prefix: Option<String>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a merge is neither a text nor a pair of texts")]
enum Merge {
    Pair(String, String),
    /// The two tokens with a space between them.
    Joined(String),
}

pub fn read(path: &Path) -> Result<Pipeline> {
    parse(quantmill_files::read_text(path)?.as_bytes()).map_err(|error| Error::File {
        path: path.into(),
        reason: format!("{error}; if its download was cut short, fetch it again"),
    })
}

pub fn parse(json: &[u8]) -> tokenizers::Result<Pipeline> {
    serde_json::from_slice::<Parts>(json)?.check()?;
    Pipeline::from_bytes(json)
}

/// The steps of one part of the file, in order: the items of its `list` if it is a sequence, none if
/// it is null, and otherwise the part itself.
pub fn steps<'a>(part: &'a Value, list: &str) -> Vec<&'a Value> {
    match part[list].as_array() {
        Some(items) => items.iter().flat_map(|item| steps(item, list)).collect(),
        None if part.is_null() => vec![],
        None => vec![part],
    }
}

impl Parts<'_> {
    fn check(&self) -> tokenizers::Result<()> {
        let splitters = steps(&self.pre_tokenizer, "pretokenizers");
        if splitters.iter().any(|step| step["length"] == 0) {
            return Err("its pre-tokenizer cuts a text into pieces of length 0".into());
        }
        let is_byte_level = splitters.iter().any(|step| step["type"] == "ByteLevel");
        for step in steps(&self.normalizer, "normalizers") {
            charsmap::check_normalizer(step)?;
            // After such a step, the byte-level one loses its place in the text.
            if is_byte_level && has_empty_pattern(step) {
                return Err(format!("its normaliser {step} acts on an empty text").into());
            }
        }
        self.model.check_merges()
    }
}

fn has_empty_pattern(normalizer: &Value) -> bool {
    let pattern = &normalizer["pattern"];
    let regex = pattern["Regex"].as_str().and_then(|source| SysRegex::new(source).ok());
    normalizer["prepend"] == ""
        || pattern["String"] == ""
        || regex.is_some_and(|regex| regex.find_iter("").next().is_some())
}

impl Model<'_> {
    fn check_merges(&self) -> tokenizers::Result<()> {
        let (Some(vocab), Some(merges)) = (self.vocab, &self.merges) else { return Ok(()) };
        let vocab: HashMap<String, IgnoredAny> = serde_json::from_str(vocab.get())?;
        let longest = vocab.keys().map(String::len).max().unwrap_or(0);
        let prefix = self.continuing_subword_prefix.as_deref().unwrap_or("");
        let mut pairs = merges.iter().filter_map(|merge| match merge {
            Merge::Pair(left, right) => Some((left.as_str(), right.as_str())),
            Merge::Joined(both) if both.starts_with("#version") => None,
            Merge::Joined(both) => both.split_once(' '),
        });
        pairs.try_for_each(|(left, right)| check_merge(left, right, prefix.len(), longest))
    }
}

/// A merge joins `left` and what follows the first `prefix` bytes of `right`. The crate panics if
/// `right` lacks those, or if the result is longer than the `longest` token.
pub fn check_merge(
    left: &str,
    right: &str,
    prefix: usize,
    longest: usize,
) -> tokenizers::Result<()> {
    match right.get(prefix..) {
        Some(rest) if left.len() + rest.len() <= longest => Ok(()),
        _ => Err(format!("the merge of {left:?} and {right:?} makes no token").into()),
    }
}

/// What the post-processor puts around one text, or around a pair.
pub fn frame(pipeline: &Pipeline, is_pair: bool) -> Result<Frame> {
    let text = |index: usize| {
        Encoding::from_tokens(vec![Token::new(TEXTS[index], String::new(), (0, 0))], index as u32)
    };
    let second = is_pair.then(|| text(1));
    let framed = match pipeline.get_post_processor() {
        Some(processor) => {
            check_templates(&json!(processor), 1 + usize::from(is_pair))?;
            processor.process(text(0), second, true).map_err(damaged)?
        }
        None => Encoding::merge([text(0)].into_iter().chain(second), false),
    };
    Ok(framed.get_ids().iter().copied().zip(framed.get_type_ids().iter().copied()).collect())
}

/// A template takes one text or two, and hands each of its pieces on to the next as a text.
fn check_templates(processor: &Value, mut texts: usize) -> Result<()> {
    for step in steps(processor, "processors") {
        if step["type"] != "TemplateProcessing" {
            continue;
        }
        let pieces = match texts {
            1 => step["single"].as_array(),
            2 => step["pair"].as_array(),
            _ => None,
        };
        let pieces = pieces.ok_or_else(|| damaged("its post-processor has too many templates"))?;
        for piece in pieces {
            if let Some(name) = piece["SpecialToken"]["id"].as_str()
                && step["special_tokens"][name].is_null()
            {
                return Err(damaged(format!("its post-processor does not define {name:?}")));
            }
            if texts == 1 && piece["Sequence"]["id"] == "B" {
                return Err(damaged("its post-processor's template for one text has a second"));
            }
        }
        texts = pieces.len();
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Reads a sound file with one part replaced, and frames a text.
    fn outcome(part: &str, value: Value) -> std::result::Result<Frame, String> {
        let mut file = json!({
            "pre_tokenizer": { "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true },
            "model": bpe(json!(["#version: 0.2", "a b"]), ""),
        });
        file[part] = value;
        let pipeline = parse(file.to_string().as_bytes()).map_err(|error| error.to_string())?;
        frame(&pipeline, false).map_err(|error| error.to_string())
    }

    fn bpe(merges: Value, prefix: &str) -> Value {
        let vocab = json!({ "a": 0, "b": 1, "ab": 2, "#b": 3, "é": 4 });
        json!({ "vocab": vocab, "merges": merges, "continuing_subword_prefix": prefix })
    }

    fn template(pieces: &[&str]) -> Value {
        let piece = |id: &&str| {
            let kind = if ["A", "B"].contains(id) { "Sequence" } else { "SpecialToken" };
            json!({ kind: { "id": id, "type_id": 0 } })
        };
        json!({
            "type": "TemplateProcessing",
            "single": Vec::from_iter(pieces.iter().map(piece)),
            "pair": [],
            "special_tokens": { "<s>": { "id": "<s>", "ids": [7], "tokens": ["<s>"] } },
        })
    }

    #[test]
    fn sound_parts_are_read() {
        let text = (TEXTS[0], 0);
        assert_eq!(outcome("model", bpe(json!([["a", "#b"]]), "#")), Ok(vec![text]));
        assert_eq!(outcome("post_processor", template(&["<s>", "A"])), Ok(vec![(7, 0), text]));
    }

    #[test]
    fn what_the_crate_would_panic_on_is_refused_by_name() {
        let replace = |pattern| json!({ "type": "Replace", "pattern": pattern, "content": "x" });
        let twice = [template(&["<s>", "A", "<s>"]), template(&["A"])];
        for (part, value, expected) in [
            ("model", bpe(json!(["ab b"]), ""), r#"merge of "ab" and "b" makes no token"#),
            ("model", bpe(json!([["ab", "ab"]]), ""), r#""ab" and "ab" makes no token"#),
            ("model", bpe(json!(["a b"]), "##"), r#""a" and "b" makes no token"#),
            ("model", bpe(json!(["a é"]), "#"), r#""a" and "é" makes no token"#),
            ("model", bpe(json!([7]), ""), "neither a text nor a pair"),
            ("pre_tokenizer", json!({ "type": "FixedLength", "length": 0 }), "length 0"),
            ("normalizer", json!({ "type": "Prepend", "prepend": "" }), "an empty text"),
            ("normalizer", replace(json!({ "String": "" })), "an empty text"),
            ("normalizer", replace(json!({ "Regex": "z*" })), "an empty text"),
            ("post_processor", template(&["</s>", "A"]), r#"does not define "</s>""#),
            ("post_processor", template(&["A", "B"]), "has a second"),
            ("post_processor", json!({ "type": "Sequence", "processors": twice }), "too many"),
        ] {
            let refusal = outcome(part, value).unwrap_err();
            assert!(refusal.contains(expected), "{part}: {refusal}");
        }
    }

    #[test]
    fn broken_json_within_any_part_is_an_error() {
        for part in ["normalizer", "pre_tokenizer", "post_processor", "decoder", "model"] {
            let refusal = |json: String| parse(json.as_bytes()).err().unwrap().to_string();
            let cut = refusal(format!(r#"{{"{part}": {{"type": "#));
            assert!(cut.starts_with("EOF while parsing"), "{part}: {cut}");
            let half_pair = refusal(format!(r#"{{"{part}": {{"type": "\ud800"}}}}"#));
            assert!(half_pair.contains("hex escape"), "{part}: {half_pair}");
        }
    }
}
