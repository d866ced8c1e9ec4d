//! The code that the GGUF and CMF exports of a tokenizer share.
//!
//! Each export is read back and compared with its source, so that a tokenizer that the format
//! cannot represent is an error rather than slightly wrong.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use tokenizers::{AddedToken, Model, ModelWrapper};

use super::checkpoint::post_processor_bos;
use super::token_bytes::sentencepiece_decoder;
use super::{Tokenizer, damaged};
use crate::{Error, Result};

/// Text on which the known pre-tokenizers all differ, as do the Unicode normal forms.
pub const PROBE: &str = concat!(
    "Hello world, IT'S 12345 o'clock! We'll see; don't\n\n  fooBar(x)/\n/\t_init 3.14 1234567 ",
    "café cafe\u{301} \u{fb01}n किताब 你好ab かな，한글 🦙  \n a\u{200c}b `x`+$y ... .Net!!\n\n",
    "      7 x² l'sa ไทย€z  \n",
);

impl Tokenizer {
    /// A self-contained tokenizer.json. A pipeline built from GGUF keeps its merges, decoder and
    /// BOS token elsewhere, so those are filled in.
    pub(super) fn json(&self) -> Result<Value> {
        let mut json = serde_json::to_value(&self.pipeline).map_err(damaged)?;
        if let Some(scores) = &self.scores {
            json["decoder"] = sentencepiece_decoder(self.bytes.leading_space);
            json["model"]["byte_fallback"] = true.into();
            json["model"]["merges"] = json!(self.merges_by(scores));
        } else if json["decoder"].is_null() {
            json["decoder"] =
                json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false });
        }
        // GGUF's unused tokens add no text. In tokenizer.json only special tokens do that.
        let is_unused =
            |&id: &u32| self.token_bytes(id).is_empty() && self.control_spelling(id).is_none();
        for id in (0..self.vocab_size() as u32).filter(is_unused) {
            let name = self.pipeline.id_to_token(id).filter(|name| !name.is_empty());
            if let (Some(name), Some(added)) = (name, json["added_tokens"].as_array_mut()) {
                let mut token = json!(AddedToken::from(name, true));
                token["id"] = id.into();
                added.push(token);
            }
        }
        if let Some(id) =
            self.bos().filter(|_| post_processor_bos(&self.pipeline).is_ok_and(|it| it.is_none()))
        {
            let name = self.pipeline.id_to_token(id).unwrap_or_default();
            let text = |id| json!({ "Sequence": { "id": id, "type_id": 0 } });
            let bos = json!({ "SpecialToken": { "id": name, "type_id": 0 } });
            json["post_processor"] = json!({
                "type": "TemplateProcessing",
                "single": [bos, text("A")],
                "pair": [bos, text("A"), bos, text("B")],
                "special_tokens": { &name: { "id": name, "ids": [id], "tokens": [name] } },
            });
        }
        Ok(json)
    }

    /// Every way to join two pieces into a third, in the order in which SentencePiece would.
    fn merges_by(&self, scores: &[f32]) -> Vec<[String; 2]> {
        let vocab = self.pipeline.get_vocab(false);
        let mut pieces: Vec<_> =
            vocab.iter().filter(|(piece, _)| !self.controls.has(piece)).collect();
        pieces.sort_by(|a, b| {
            scores[*b.1 as usize].total_cmp(&scores[*a.1 as usize]).then(a.1.cmp(b.1))
        });
        let cuts = pieces
            .iter()
            .flat_map(|(piece, _)| piece.char_indices().skip(1).map(|(at, _)| piece.split_at(at)));
        let known =
            cuts.filter(|(left, right)| vocab.contains_key(*left) && vocab.contains_key(*right));
        known.map(|(left, right)| [left.into(), right.into()]).collect()
    }

    pub(super) fn named(&self, name: &str) -> Option<u32> {
        self.pipeline.token_to_id(self.declared.named_tokens.get(name)?)
    }

    /// Fails if `copy` differs from this tokenizer, and names what was lost.
    pub(super) fn check_copy(&self, copy: &Self, container: &'static str) -> Result<()> {
        let keeps = |part: fn(&Self) -> &BTreeMap<String, String>| {
            part(self).iter().all(|(name, text)| part(copy).get(name) == Some(text))
        };
        let lost = |what: &str| Err(Error::Inexpressible { container, what: what.into() });
        if self.end_tokens() != copy.end_tokens() {
            return lost("end tokens");
        }
        if self.suppressed_tokens() != copy.suppressed_tokens() {
            return lost("suppressed tokens");
        }
        if !keeps(|it| &it.declared.templates) || !keeps(|it| &it.declared.named_tokens) {
            return lost("templates and the tokens that they name");
        }
        let same_text = |&id: &u32| self.token_bytes(id) == copy.token_bytes(id);
        if let Some(id) = (0..self.vocab_size() as u32).find(|id| !same_text(id)) {
            return lost(&format!("text for token {id}"));
        }
        for text in self.probes(copy) {
            let ids = self.encode(&text)?;
            if copy.encode(&text)? != ids || copy.decode(&ids) != self.decode(&ids) {
                return lost(&format!("ids for {:?}", format!("{text:.40}")));
            }
        }
        Ok(())
    }

    /// Texts on which a copy is likeliest to differ.
    fn probes(&self, copy: &Self) -> Vec<String> {
        let mut probes = vec![PROBE.to_owned(), " a".to_owned()];
        let added = self.pipeline.get_added_tokens_decoder().into_values();
        probes.extend(added.map(|token| format!("a {0} b{0}c", token.content)));
        // `ignore_merges` matters only for the tokens that merges do not lead to.
        if let (ModelWrapper::BPE(own), ModelWrapper::BPE(other)) =
            (self.pipeline.get_model(), copy.pipeline.get_model())
            && own.ignore_merges != other.ignore_merges
        {
            let vocab = own.get_vocab().into_iter();
            let unlike =
                vocab.filter(|(word, _)| own.tokenize(word).ok() != other.tokenize(word).ok());
            probes.extend(unlike.map(|(_, id)| self.decode(&[id])));
        }
        probes
    }
}
