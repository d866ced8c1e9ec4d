//! Describes a tokenizer in GGUF metadata.

use std::collections::HashMap;

use quantmill_files::{Metadata, Value as Key};
use serde_json::Value;

use super::{
    BYTE, CONTROL, END_TOKENS, FLAGS, GEMMA4, NAMED_TEMPLATE, NAMED_TOKEN, NFC, NORMAL,
    PREPEND_SCHEME, ROLES, SUPPRESSED_TOKENS, TEMPLATE, UNKNOWN, UNUSED, USER_DEFINED, id_key,
};
use crate::tokenizer::export::PROBE;
use crate::tokenizer::pipeline::steps;
use crate::tokenizer::pre_tokenizers::{PreTokenizerSpec, SPECS, word_ends};
use crate::tokenizer::{DEFAULT_TEMPLATE, Tokenizer, damaged, end_tokens};
use crate::{Error, Result};

impl Tokenizer {
    /// The `tokenizer.*` keys of a GGUF file whose embedding has `rows` rows.
    pub fn to_gguf(&self, rows: usize) -> Result<Metadata> {
        let count = self.vocab_size();
        if count > rows {
            return Err(damaged(format!("it has {count} tokens, but the model {rows}")));
        }
        let mut metadata = Metadata::default();
        self.write_vocabulary(&mut metadata, rows)?;
        self.write_special_tokens(&mut metadata, rows);
        self.write_templates(&mut metadata);
        self.check_copy(&Self::from_gguf(&metadata)?, "GGUF").map(|()| metadata)
    }

    fn write_vocabulary(&self, metadata: &mut Metadata, rows: usize) -> Result<()> {
        let (json, added) = (self.json()?, self.pipeline.get_added_tokens_decoder());
        let model = &json["model"];
        let is_sentencepiece = model["byte_fallback"] == true;
        let is_byte = |name: &str| is_sentencepiece && name.starts_with("<0x") && name.len() == 6;
        let token = |id: u32| match (self.pipeline.id_to_token(id), added.get(&id)) {
            (None, _) => (format!("[PAD{id}]"), UNUSED),
            (Some(name), Some(token)) if !token.special => (name, USER_DEFINED),
            (Some(name), Some(_)) if model["unk_token"] == name => (name, UNKNOWN),
            (Some(name), Some(_)) => (name, CONTROL),
            (Some(name), None) if is_byte(&name) => (name, BYTE),
            (Some(name), None) => (name, NORMAL),
        };
        let (tokens, kinds): (Vec<_>, Vec<_>) = (0..rows as u32).map(token).unzip();
        let merges: Vec<[String; 2]> = serde_json::from_value(model["merges"].clone())
            .map_err(|_| inexpressible("model, which is not BPE"))?;
        let nfc = is_nfc(&json["normalizer"], is_sentencepiece)?;
        metadata.insert(NFC, Key::Bool(nfc));

        let merge_list = || Key::Texts(merges.iter().map(|pair| pair.join(" ")).collect());
        let is_gemma4 = self.scores.is_none() && self.pipeline.token_to_id("<turn|>").is_some();
        let mut keys = if is_sentencepiece && is_gemma4 {
            vec![("model", Key::Text(GEMMA4.into())), ("merges", merge_list())]
        } else if is_sentencepiece {
            // The earlier a piece is merged, the higher its score.
            let ranks: HashMap<_, _> =
                merges.iter().map(|it| it.concat()).zip(0..merges.len()).rev().collect();
            let scores =
                tokens.iter().map(|token| ranks.get(token).map_or(0.0, |&rank| -(rank as f32)));
            let metaspace = steps(&json["pre_tokenizer"], "pretokenizers").into_iter();
            for scheme in metaspace.filter_map(|step| step["prepend_scheme"].as_str()) {
                metadata.insert(PREPEND_SCHEME, Key::Text(scheme.into()));
            }
            vec![
                ("model", Key::Text("llama".into())),
                ("scores", Key::Floats(scores.collect())),
                ("add_space_prefix", Key::Bool(self.bytes.leading_space)),
            ]
        } else {
            let spec = self.pre_tokenizer_spec(model["ignore_merges"] == true, nfc)?;
            vec![
                ("model", Key::Text("gpt2".into())),
                ("pre", Key::Text(spec.names[0].into())),
                ("merges", merge_list()),
            ]
        };
        keys.extend([("tokens", Key::Texts(tokens)), ("token_type", Key::Integers(kinds))]);
        for (key, value) in keys {
            metadata.insert(format!("tokenizer.ggml.{key}"), value);
        }
        for (key, flag) in FLAGS {
            let flagged = added.iter().filter(|&(_, token)| *flag(&mut token.clone()));
            let mut ids: Vec<_> = flagged.map(|(&id, _)| i64::from(id)).collect();
            ids.sort_unstable();
            if !ids.is_empty() {
                metadata.insert(key, Key::Integers(ids));
            }
        }
        Ok(())
    }

    fn write_special_tokens(&self, metadata: &mut Metadata, rows: usize) {
        let in_model = || self.end_tokens().iter().copied().filter(|&id| (id as usize) < rows);
        let eos = self.named("eos_token").or(in_model().next());
        let mut unwritten = self.declared.named_tokens.clone();
        for (name, role) in ROLES {
            let id = match role {
                "bos" => self.bos().or(self.named(name)),
                "eos" => eos,
                _ => self.named(name),
            };
            let Some(id) = id else { continue };
            metadata.insert(id_key(role), Key::Integer(id.into()));
            if Some(id) == self.named(name) {
                unwritten.remove(name);
            }
        }
        for (name, spelling) in unwritten {
            metadata.insert(format!("{NAMED_TOKEN}{name}"), Key::Text(spelling));
        }
        metadata.insert("tokenizer.ggml.add_bos_token", Key::Bool(self.bos().is_some()));

        // llama.cpp reads two more keys for end tokens. They get the tokens that it would not
        // recognise by their spelling.
        let found = end_tokens::by_spelling(&self.pipeline);
        let others = in_model().filter(|id| Some(*id) != eos && !found.contains(id));
        for (role, id) in ["eot", "eom"].into_iter().zip(others) {
            metadata.insert(id_key(role), Key::Integer(id.into()));
        }
        for (key, ids) in
            [(END_TOKENS, self.end_tokens()), (SUPPRESSED_TOKENS, self.suppressed_tokens())]
        {
            if !ids.is_empty() {
                metadata.insert(key, Key::Integers(ids.iter().copied().map(i64::from).collect()));
            }
        }
    }

    fn write_templates(&self, metadata: &mut Metadata) {
        let mut templates = self.declared.templates.clone();
        if let Some(source) = templates.remove(DEFAULT_TEMPLATE) {
            metadata.insert(TEMPLATE, Key::Text(source));
        }
        if !templates.is_empty() {
            let names = templates.keys().cloned().collect();
            metadata.insert("tokenizer.chat_templates", Key::Texts(names));
        }
        for (name, source) in templates {
            metadata.insert(format!("{NAMED_TEMPLATE}{name}"), Key::Text(source));
        }
    }

    /// Of the known pre-tokenizers that split [`PROBE`] as ours does, the one with the closest
    /// settings.
    fn pre_tokenizer_spec(
        &self,
        ignore_merges: bool,
        nfc: bool,
    ) -> Result<&'static PreTokenizerSpec> {
        let own = self.pipeline.get_pre_tokenizer().and_then(|it| word_ends(it, PROBE));
        let cuts_alike = |it: &&PreTokenizerSpec| {
            it.pre_tokenizer().is_ok_and(|it| word_ends(&it, PROBE) == own)
        };
        let mut specs = Vec::from_iter(SPECS);
        specs.sort_by_key(|spec| (spec.ignore_merges != ignore_merges, spec.nfc != nfc));
        specs.into_iter().find(cuts_alike).ok_or_else(|| inexpressible("pre-tokenizer"))
    }
}

/// Whether a normaliser applies NFC. Any other step is an error, except SentencePiece's `▁`.
fn is_nfc(normalizer: &Value, is_sentencepiece: bool) -> Result<bool> {
    let mut nfc = false;
    for step in steps(normalizer, "normalizers") {
        let replaces_spaces = step["pattern"]["String"] == " " && step["content"] == "▁";
        match step["type"].as_str().unwrap_or("") {
            "NFC" => nfc = true,
            "Prepend" if is_sentencepiece && step["prepend"] == "▁" => {}
            "Replace" if is_sentencepiece && replaces_spaces => {}
            other => return Err(inexpressible(&format!("normaliser, {other}"))),
        }
    }
    Ok(nfc)
}

fn inexpressible(what: &str) -> Error {
    Error::Inexpressible { container: "GGUF", what: what.into() }
}
