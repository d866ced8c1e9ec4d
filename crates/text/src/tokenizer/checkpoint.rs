//! The tokenizer of a folder, as `AutoTokenizer` of transformers builds it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

use super::added::AddedTokens;
use super::class::{Class, fix_mistral_regex};
use super::pipeline::{self, TEXTS};
use super::token_bytes::TokenBytes;
use super::{DEFAULT_TEMPLATE, Tokenizer, TokenizerConfig, damaged};
use crate::{Error, Result};

impl Tokenizer {
    /// Reads `tokenizer.json`, and the configuration files and templates beside it.
    pub fn from_folder(folder: &Path) -> Result<Self> {
        let read = |name| read_json(&folder.join(name));
        let mut pipeline = pipeline::read(&folder.join("tokenizer.json"))?;
        let (model, config) = (read("config.json")?, read("tokenizer_config.json")?);
        // A multimodal model keeps its decoder's settings apart.
        let decoder = model.get("text_config").unwrap_or(&model);
        let class = Class::of(&model, &config, &pipeline);
        class.rebuild(&mut pipeline, &config)?;
        fix_mistral_regex(&mut pipeline, &model, &config)?;

        // Each source overrides those before it.
        let defaults = class.default_tokens().iter().copied();
        let padding = pipeline.get_padding().map(|padding| ("pad_token", &*padding.pad_token));
        let mut settings: Map<_, _> = padding
            .into_iter()
            .chain(defaults)
            .map(|(name, it)| (name.into(), it.into()))
            .collect();
        settings.extend(config.as_object().cloned().unwrap_or_default());
        let is_legacy = !settings.contains_key("added_tokens_decoder");
        if is_legacy {
            settings
                .extend(read("special_tokens_map.json")?.as_object().cloned().unwrap_or_default());
        }
        let mut added = AddedTokens::of(&settings)?;
        if is_legacy {
            added.read_legacy(&read("added_tokens.json")?, &pipeline);
        }
        added.add_to(&mut pipeline, class, decoder["vocab_size"].as_u64())?;
        pipeline.set_encode_special_tokens(config["split_special_tokens"] == true);

        let named_tokens = added.names();
        let named =
            |name| named_tokens.get(name).and_then(|spelling| pipeline.token_to_id(spelling));
        let generation = read("generation_config.json")?;
        let mut end_tokens = Vec::from_iter(named("eos_token"));
        for config in [&generation, &model, decoder] {
            end_tokens.extend(ids(config, "eos_token_id")?);
        }
        // Gemma 4 needs a BOS token, although some of its tokenizers were published without one.
        let needs_bos = model["model_type"].as_str().is_some_and(|it| it.starts_with("gemma4"));
        let declared = TokenizerConfig {
            // Beside a tokenizer.json, transformers does not read `add_bos_token`.
            bos: post_processor_bos(&pipeline)?.or(named("bos_token").filter(|_| needs_bos)),
            end_tokens,
            suppressed_tokens: ids(&generation, "suppress_tokens")?,
            named_tokens,
            templates: templates(folder, &config["chat_template"])?,
            ..TokenizerConfig::default()
        };
        let bytes = TokenBytes::of(&pipeline)?;
        Self::new(pipeline, None, bytes, declared)
    }
}

fn unreadable(path: &Path, reason: impl ToString) -> Error {
    Error::File { path: path.into(), reason: reason.to_string() }
}

/// The token that the pipeline's post-processor puts before a text.
pub(super) fn post_processor_bos(pipeline: &tokenizers::Tokenizer) -> Result<Option<u32>> {
    Ok(pipeline::frame(pipeline, false)?.first().map(|&(id, _)| id).filter(|&id| id != TEXTS[0]))
}

/// A file that is not there reads as null.
pub(super) fn read_json(path: &Path) -> Result<Value> {
    Ok(path.exists().then(|| quantmill_files::read_json(path)).transpose()?.unwrap_or_default())
}

/// The id or the list of ids under `key`. Null and negative numbers stand for no token.
pub(super) fn ids(config: &Value, key: &str) -> Result<Vec<u32>> {
    let value = &config[key];
    let values = value.as_array().map_or(std::slice::from_ref(value), |all| all);
    let is_token = |it: &&Value| !it.is_null() && !it.as_f64().is_some_and(|number| number < 0.0);
    let id = |it: &Value| {
        let id = it.as_f64().filter(|&number| f64::from(number as u32) == number);
        id.map(|id| id as u32).ok_or_else(|| damaged(format!("`{key}` has {it}, which is no id")))
    };
    values.iter().filter(is_token).map(id).collect()
}

/// The templates by name: those in files, or if there are none, those of tokenizer_config.json, or
/// else those of chat_template.json, where transformers 4 kept a processor's.
fn templates(folder: &Path, inline: &Value) -> Result<BTreeMap<String, String>> {
    let default = Some(folder.join("chat_template.jinja")).filter(|path| path.exists());
    let mut files = Vec::from_iter(default.map(|path| (DEFAULT_TEMPLATE.to_owned(), path)));
    let others = folder.join("additional_chat_templates");
    if others.is_dir() {
        for file in others.read_dir().map_err(|error| unreadable(&others, error))? {
            let file = file.map_err(|error| unreadable(&others, error))?;
            let name = file.file_name().to_string_lossy().strip_suffix(".jinja").map(String::from);
            files
                .extend(name.filter(|name| !name.starts_with('.')).map(|name| (name, file.path())));
        }
    }
    if !files.is_empty() {
        let read = |(name, path): (_, PathBuf)| Ok((name, quantmill_files::read_text(&path)?));
        return files.into_iter().map(read).collect();
    }
    let entry = |name: Option<&str>, source: &Value| Some((name?.into(), source.as_str()?.into()));
    let of_processor = match folder.join("chat_template.json") {
        path if inline.is_null() && path.exists() => quantmill_files::read_json(&path)?,
        _ => Value::Null,
    };
    Ok(match of_processor.get("chat_template").unwrap_or(inline) {
        Value::Array(list) => {
            list.iter().filter_map(|it| entry(it["name"].as_str(), &it["template"])).collect()
        }
        Value::Object(map) => map.iter().filter_map(|(name, it)| entry(Some(name), it)).collect(),
        source => entry(Some(DEFAULT_TEMPLATE), source).into_iter().collect(),
    })
}
