//! The tokenizer of a CMF file: a `tokenizer.json`, and the header's `tokenizer_config`.
//!
//! The format has one template and three named tokens. We add the members `chat_templates` and
//! `named_tokens` for the rest.

use std::collections::BTreeMap;

use quantmill_files::Cmf;
use serde_json::{Value, json};

use super::checkpoint::{ids, post_processor_bos};
use super::token_bytes::TokenBytes;
use super::{DEFAULT_TEMPLATE, Tokenizer, TokenizerConfig, damaged, pipeline};
use crate::Result;

/// The template of a CMF file that has none of its own.
const CHATML: &str = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n\
                      {% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

impl Tokenizer {
    /// Exports the tokenizer as a tokenizer.json and the `tokenizer_config` of a CMF header.
    pub fn to_cmf(&self) -> Result<(Vec<u8>, Value)> {
        let json = self.json()?.to_string().into_bytes();
        // The first end token is the one that templates call `eos_token`.
        let mut ends = self.declared.end_tokens.clone();
        ends.sort_by_key(|&id| Some(id) != self.named("eos_token"));
        let mut templates = self.declared.templates.clone();
        let mut config = json!({
            "chat_template": templates.remove(DEFAULT_TEMPLATE),
            "chat_templates": (!templates.is_empty()).then_some(templates),
            "eos_token_ids": ends,
            "suppress_tokens": Some(self.suppressed_tokens()).filter(|ids| !ids.is_empty()),
            "bos_token_id": self.bos().or(self.named("bos_token")),
            "pad_token_id": self.named("pad_token"),
            "named_tokens": self.declared.named_tokens,
        });
        if let Some(members) = config.as_object_mut() {
            members.retain(|_, it| !it.is_null());
        }
        let copy = Self::embedded(pipeline::parse(&json).map_err(damaged)?, &config)?;
        self.check_copy(&copy, "CMF").map(|()| (json, config))
    }

    pub(super) fn from_cmf(cmf: &Cmf) -> Result<Self> {
        let pipeline = match cmf.tokenizer() {
            Some(json) => pipeline::parse(json).map_err(damaged)?,
            None => pipeline::read(&cmf.path().with_file_name("tokenizer.json"))?,
        };
        Self::embedded(pipeline, &cmf.header()["tokenizer_config"])
    }

    fn embedded(pipeline: tokenizers::Tokenizer, config: &Value) -> Result<Self> {
        let mut declared = TokenizerConfig {
            bos: post_processor_bos(&pipeline)?,
            end_tokens: ids(config, "eos_token_ids")?,
            suppressed_tokens: ids(config, "suppress_tokens")?,
            named_tokens: texts(&config["named_tokens"]),
            templates: texts(&config["chat_templates"]),
            ..TokenizerConfig::default()
        };
        let template = config["chat_template"].as_str();
        declared.templates.insert(DEFAULT_TEMPLATE.into(), template.unwrap_or(CHATML).into());
        if template.is_none() {
            let warning = "the file has no chat template, which in CMF means ChatML";
            declared.warnings.push(warning.into());
        }
        let first = |member: &str| ids(config, member).map(|ids| ids.first().copied());
        for (name, id) in [
            ("bos_token", first("bos_token_id")?.or(declared.bos)),
            ("eos_token", first("eos_token_ids")?),
            ("pad_token", first("pad_token_id")?),
        ] {
            if let Some(spelling) = id.and_then(|id| pipeline.id_to_token(id)) {
                declared.named_tokens.entry(name.into()).or_insert(spelling);
            }
        }
        let bytes = TokenBytes::of(&pipeline)?;
        Self::new(pipeline, None, bytes, declared)
    }
}

fn texts(object: &Value) -> BTreeMap<String, String> {
    let members = object.as_object().into_iter().flatten();
    members.filter_map(|(name, text)| Some((name.clone(), text.as_str()?.into()))).collect()
}
