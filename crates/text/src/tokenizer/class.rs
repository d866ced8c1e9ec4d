//! The tokenizer classes of transformers. Some take only the vocabulary and the merges from
//! `tokenizer.json`, and have their own normaliser and pre-tokenizer.

use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokenizers::{DecoderWrapper, ModelWrapper, NormalizerWrapper, PreTokenizerWrapper};

use super::damaged;
use super::patterns::{QWEN2, QWEN35, TEKKEN};
use super::token_bytes::sentencepiece_decoder;
use crate::Result;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Class {
    /// `TokenizersBackend`, which follows `tokenizer.json` unchanged.
    Generic,
    Gpt2,
    Llama,
    Qwen2,
    /// Qwen2's, but its words include combining marks.
    Qwen35,
}

impl Class {
    /// The class that `AutoTokenizer` picks, given config.json and tokenizer_config.json.
    pub fn of(model: &Value, config: &Value, pipeline: &tokenizers::Tokenizer) -> Self {
        let named = config["tokenizer_class"].as_str().or(model["tokenizer_class"].as_str());
        let named = named.map(|name| name.trim_end_matches("Fast"));
        let is_byte_level = json!(pipeline.get_decoder()).to_string().contains("\"ByteLevel\"");
        match (model["model_type"].as_str().unwrap_or(""), named) {
            _ if !matches!(pipeline.get_model(), ModelWrapper::BPE(_)) => Self::Generic,
            ("mistral" | "mixtral" | "granite" | "granitemoe", _) => Self::Generic,
            ("qwen3_5" | "qwen3_5_text" | "qwen3_5_moe" | "qwen3_5_moe_text", _)
            | (_, Some("Qwen3_5Tokenizer"))
                if is_byte_level =>
            {
                Self::Qwen35
            }
            ("qwen2", _)
            | ("qwen2_moe" | "qwen3" | "qwen3_moe" | "qwen3_next", None)
            | (_, Some("Qwen2Tokenizer"))
                if is_byte_level =>
            {
                Self::Qwen2
            }
            (_, Some("LlamaTokenizer")) if !is_byte_level => Self::Llama,
            (_, Some("GPT2Tokenizer")) => Self::Gpt2,
            _ => Self::Generic,
        }
    }

    /// The class's named tokens, unless the configuration overrides them.
    pub fn default_tokens(self) -> &'static [(&'static str, &'static str)] {
        const END: &str = "<|endoftext|>";
        match self {
            Self::Generic => &[],
            Self::Gpt2 => &[("bos_token", END), ("eos_token", END), ("unk_token", END)],
            Self::Llama => &[("bos_token", "<s>"), ("eos_token", "</s>"), ("unk_token", "<unk>")],
            Self::Qwen2 | Self::Qwen35 => {
                &[("eos_token", END), ("unk_token", END), ("pad_token", END)]
            }
        }
    }

    /// Replaces the parts of `pipeline` that the class does not take from the file.
    pub fn rebuild(self, pipeline: &mut tokenizers::Tokenizer, config: &Value) -> Result<()> {
        let prefix_space = config["add_prefix_space"].as_bool();
        let (normalizer, pre_tokenizer) = match self {
            // transformers puts GPT-2's pattern in place of the file's. That loses SmolLM's rule
            // for digits, with which the model was trained, so here the file's stays.
            Self::Generic | Self::Gpt2 => return Ok(()),
            Self::Llama => {
                let scheme = match prefix_space {
                    Some(false) => "never",
                    _ if config["legacy"] == true => "always",
                    _ => "first",
                };
                let decoder: DecoderWrapper = part(sentencepiece_decoder(scheme != "never"))?;
                pipeline.with_decoder(Some(decoder));
                (Value::Null, metaspace(scheme))
            }
            Self::Qwen2 | Self::Qwen35 => {
                let bytes = json!({
                    "type": "ByteLevel",
                    "add_prefix_space": prefix_space.unwrap_or(false),
                    "trim_offsets": true,
                    "use_regex": false,
                });
                let words = split(if self == Self::Qwen2 { QWEN2 } else { QWEN35 });
                let steps = json!({ "type": "Sequence", "pretokenizers": [words, bytes] });
                (json!({ "type": "NFC" }), steps)
            }
        };
        pipeline
            .with_normalizer(part::<Option<NormalizerWrapper>>(normalizer)?)
            .map_err(damaged)?;
        pipeline.with_pre_tokenizer(Some(part::<PreTokenizerWrapper>(pre_tokenizer)?));

        let byte_fallback = self == Self::Llama;
        if let ModelWrapper::BPE(model) = pipeline.get_model()
            && (model.byte_fallback != byte_fallback
                || model.ignore_merges
                || model.dropout.is_some())
        {
            let mut model = model.clone();
            (model.byte_fallback, model.ignore_merges, model.dropout) =
                (byte_fallback, false, None);
            pipeline.with_model(model);
        }
        Ok(())
    }
}

/// Mistral's tokenizers were published with a wrong pattern. With `fix_mistral_regex`, transformers
/// corrects it in checkpoints from before its version 5.
pub fn fix_mistral_regex(
    pipeline: &mut tokenizers::Tokenizer,
    model: &Value,
    config: &Value,
) -> Result<()> {
    let version = model["transformers_version"].as_str().unwrap_or("0");
    let is_old = version.split('.').next().and_then(|major| major.parse().ok()) < Some(5);
    let is_tekken = pipeline.get_vocab_size(false) > 100_000 && model["model_type"] == "mistral";
    let mut steps = json!(pipeline.get_pre_tokenizer());
    if config["fix_mistral_regex"] == true
        && is_old
        && is_tekken
        && let Some(first) = steps.pointer_mut("/pretokenizers/0")
    {
        *first = split(TEKKEN);
        pipeline.with_pre_tokenizer(Some(part::<PreTokenizerWrapper>(steps)?));
    }
    Ok(())
}

/// The pre-tokenizer that writes `▁` for a space. `scheme` says where it prepends one: before the
/// `first` text only, `always` (after added tokens too), or `never`.
pub fn metaspace(scheme: &str) -> Value {
    json!({ "type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false })
}

fn split(pattern: &str) -> Value {
    json!({ "type": "Split", "pattern": { "Regex": pattern }, "behavior": "Isolated", "invert": false })
}

/// A part of a pipeline, from its form in `tokenizer.json`.
pub fn part<T: DeserializeOwned>(json: Value) -> Result<T> {
    serde_json::from_str(&json.to_string()).map_err(damaged)
}
