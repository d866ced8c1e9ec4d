//! The tokenizer of a folder in the layout of transformers.

use std::path::Path;

use serde_json::Value;
use tokenizers::AddedToken;

use super::spelling::{Alphabet, Name, Spelling};
use super::{Declared, Tokenizer, damaged};
use crate::{Error, Result};

impl Tokenizer {
    /// Reads `tokenizer.json`, and the configuration files and templates beside it.
    pub fn from_folder(folder: &Path) -> Result<Self> {
        let pipeline = read_pipeline(&folder.join("tokenizer.json"))?;
        let (spelling, declared) = (spelling(&pipeline)?, declared(folder, &pipeline)?);
        Ok(Self::new(pipeline, None, spelling, declared))
    }
}

fn unreadable(path: &Path, reason: impl ToString) -> Error {
    Error::File { path: path.into(), reason: reason.to_string() }
}

pub(super) fn read_pipeline(path: &Path) -> Result<tokenizers::Tokenizer> {
    parse_pipeline(quantmill_files::read_text(path)?.as_bytes()).map_err(|error| {
        unreadable(path, format!("{error}; if its download was cut short, fetch it again"))
    })
}

pub(super) fn parse_pipeline(json: &[u8]) -> tokenizers::Result<tokenizers::Tokenizer> {
    // The crate panics on some files whose merges and vocabulary disagree.
    let mut pipeline = std::panic::catch_unwind(|| tokenizers::Tokenizer::from_bytes(json))
        .map_err(|_| "its parts do not fit together")??;
    // Masks are removed while normalising, so control tokens must be found before that.
    let added = pipeline.get_added_tokens_decoder().into_values();
    let late = added.filter(|token| token.special && token.normalized).collect::<Vec<_>>();
    pipeline.add_tokens(late.into_iter().map(|token| token.normalized(false)))?;
    Ok(pipeline)
}

/// The token that its post-processor puts first.
pub(super) fn framed_by(pipeline: &tokenizers::Tokenizer) -> Result<Option<u32>> {
    let framed = pipeline.encode_fast("a", true).map_err(damaged)?;
    Ok(framed.get_ids().first().copied().filter(|_| framed.get_special_tokens_mask()[0] == 1))
}

fn read_text(path: &Path) -> Result<Option<String>> {
    Ok(path.exists().then(|| quantmill_files::read_text(path)).transpose()?)
}

/// A file that is not there reads as null.
fn read_json(path: &Path) -> Result<Value> {
    Ok(path.exists().then(|| quantmill_files::read_json(path)).transpose()?.unwrap_or_default())
}

pub(super) fn spelling(pipeline: &tokenizers::Tokenizer) -> Result<Spelling> {
    let decoder = serde_json::to_value(pipeline.get_decoder()).map_err(damaged)?;
    let steps = decoder["decoders"].as_array().map_or(std::slice::from_ref(&decoder), |all| all);
    let step = |kind: &str| steps.iter().find(|step| step["type"] == kind);
    let alphabet = match (step("ByteLevel"), step("Metaspace").or(step("Replace"))) {
        (Some(_), _) => Alphabet::ByteLevel,
        (None, Some(_)) => Alphabet::SentencePiece,
        (None, None) => {
            let name = decoder["type"].as_str().unwrap_or("none").into();
            let known = "ByteLevel, Metaspace, Replace".into();
            return Err(Error::Unknown { what: "token decoder", name, known });
        }
    };
    let leading_space = step("Strip").is_some_and(|strip| strip["start"] != 0)
        || step("Metaspace").is_some_and(|metaspace| metaspace["prepend_scheme"] != "never");

    let (vocab, added) = (pipeline.get_vocab(true), pipeline.get_added_tokens_decoder());
    let count = vocab.values().max().map_or(0, |&id| id as usize + 1);
    if count > 2 * vocab.len() + 1024 {
        return Err(damaged(format!("it has {} tokens, but ids up to {count}", vocab.len())));
    }
    let mut names = vec![Name::Control; count];
    for (name, id) in &vocab {
        names[*id as usize] = match added.get(id) {
            Some(AddedToken { special: true, .. }) => Name::Control,
            Some(_) => Name::Literal(name),
            None => Name::Piece(name),
        };
    }
    Ok(Spelling::new(names.into_iter(), alphabet, leading_space))
}

fn declared(folder: &Path, pipeline: &tokenizers::Tokenizer) -> Result<Declared> {
    let config = read_json(&folder.join("tokenizer_config.json"))?;
    let mut declared = Declared::default();
    for names in [&read_json(&folder.join("special_tokens_map.json"))?, &config] {
        let fields = names.as_object().into_iter().flatten();
        for (name, token) in fields.filter(|(name, _)| name.ends_with("_token")) {
            let spelling = token.as_str().or(token["content"].as_str());
            declared.named_tokens.extend(spelling.map(|spelling| (name.clone(), spelling.into())));
        }
    }
    let named = |name: &str| pipeline.token_to_id(declared.named_tokens.get(name)?);

    // Either file may ask for the beginning token: one by a flag, one by its post-processor.
    let framed_by = framed_by(pipeline)?;
    declared.bos = match config["add_bos_token"].as_bool() {
        Some(true) => named("bos_token").or(framed_by),
        _ => framed_by,
    };

    declared.end_tokens.extend(named("eos_token"));
    for file in ["generation_config.json", "config.json"] {
        let ends = &read_json(&folder.join(file))?["eos_token_id"];
        let ends = ends.as_array().map_or(std::slice::from_ref(ends), |all| all);
        declared.end_tokens.extend(ends.iter().filter_map(|id| u32::try_from(id.as_u64()?).ok()));
    }

    let listed = |name: &str| {
        let entry =
            config["chat_template"].as_array()?.iter().find(|entry| entry["name"] == name)?;
        entry["template"].as_str().map(String::from)
    };
    let inline = config["chat_template"].as_str().map(String::from).or_else(|| listed("default"));
    declared.template = read_text(&folder.join("chat_template.jinja"))?.or(inline);
    let tool_use = read_text(&folder.join("additional_chat_templates/tool_use.jinja"))?;
    declared.tool_template = tool_use.or_else(|| listed("tool_use"));
    Ok(declared)
}
