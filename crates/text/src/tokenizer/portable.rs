//! A tokenizer on its way from one kind of model file to another.
//!
//! Each export is read back and compared with its source on a probe, so that a tokenizer which the
//! other kind of file cannot hold is an error rather than slightly wrong.

use std::collections::HashMap;

use quantmill_files::{Cmf, Metadata, ModelFiles, Value as Key};
use serde_json::{Value, json};
use tokenizers::{OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer};

use super::checkpoint::{framed_by, parse_pipeline, read_pipeline, spelling};
use super::pre_tokenizers::{FAMILIES, Family};
use super::{Declared, Tokenizer, damaged};
use crate::{Error, Result};

/// Text on which the known ways of cutting words all differ.
const PROBE: &str =
    "Hello world, IT'S 12345 o'clock!\n\n  fooBar(x)/\n\t_init 3.14 café किताब 你好 🦙  \n";
/// What a CMF file without a template means.
const CHATML: &str = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n\
                      {% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

impl Tokenizer {
    /// The tokenizer of any model.
    pub fn of(files: &ModelFiles) -> Result<Self> {
        match files {
            ModelFiles::Gguf(gguf) => Self::from_gguf(gguf.metadata()),
            ModelFiles::Checkpoint(checkpoint) => Self::from_folder(checkpoint.folder()),
            ModelFiles::Cmf(cmf) => Self::from_cmf(cmf),
        }
    }

    /// The `tokenizer.*` keys of a GGUF file whose embedding has `rows` rows.
    pub fn to_gguf(&self, rows: usize) -> Result<Metadata> {
        if self.vocab_size() > rows {
            return Err(damaged(format!(
                "it has {} tokens, but the model {rows}",
                self.vocab_size()
            )));
        }
        let (json, added) = (self.json()?, self.pipeline.get_added_tokens_decoder());
        let (model, declared) = (&json["model"], &self.declared);
        let is_pieces = model["byte_fallback"] == true;
        let token = |id: u32| match (self.pipeline.id_to_token(id), added.get(&id)) {
            (None, _) => (format!("[PAD{id}]"), 5),
            (Some(name), _) if model["unk_token"] == name => (name, 2),
            (Some(name), Some(token)) => (name, if token.special { 3 } else { 4 }),
            (Some(name), None) if is_pieces && name.starts_with("<0x") && name.len() == 6 => {
                (name, 6)
            }
            (Some(name), None) => (name, 1),
        };
        let (tokens, kinds): (Vec<_>, Vec<_>) = (0..rows as u32).map(token).unzip();
        let merges: Vec<[String; 2]> =
            serde_json::from_value(model["merges"].clone()).map_err(damaged)?;

        let mut keys = if is_pieces {
            // The earlier a piece is merged, the higher its score.
            let ranks: HashMap<_, _> =
                merges.iter().map(|it| it.concat()).zip(0..merges.len()).rev().collect();
            let scores =
                tokens.iter().map(|token| ranks.get(token).map_or(0.0, |&rank| -(rank as f32)));
            vec![
                ("model", Key::Text("llama".into())),
                ("scores", Key::Floats(scores.collect())),
                ("add_space_prefix", Key::Bool(self.spelling.leading_space)),
            ]
        } else {
            vec![
                ("model", Key::Text("gpt2".into())),
                ("pre", Key::Text(self.family(model["ignore_merges"] == true)?.names[0].into())),
                ("merges", Key::Texts(merges.iter().map(|pair| pair.join(" ")).collect())),
            ]
        };
        let eos = self.named("eos_token").or(declared.end_tokens.first().copied());
        let mut other_ends = declared.end_tokens.iter().copied().filter(|&id| Some(id) != eos);
        let ids = [
            ("bos_token_id", self.bos().or(self.named("bos_token"))),
            ("eos_token_id", eos),
            ("eot_token_id", other_ends.next()),
            ("eom_token_id", other_ends.next()),
            ("unknown_token_id", self.named("unk_token")),
            ("padding_token_id", self.named("pad_token")),
        ];
        keys.extend(ids.into_iter().filter_map(|(key, id)| Some((key, Key::Integer(id?.into())))));
        keys.push(("add_bos_token", Key::Bool(self.bos().is_some())));
        keys.extend([("tokens", Key::Texts(tokens)), ("token_type", Key::Integers(kinds))]);

        let mut metadata = Metadata::default();
        for (key, value) in keys {
            metadata.insert(format!("tokenizer.ggml.{key}"), value);
        }
        for (key, template) in [("", &declared.template), (".tool_use", &declared.tool_template)] {
            if let Some(template) = template {
                metadata
                    .insert(format!("tokenizer.chat_template{key}"), Key::Text(template.clone()));
            }
        }
        self.check_copy(&Self::from_gguf(&metadata)?, "GGUF").map(|()| metadata)
    }

    /// A tokenizer.json, and the `tokenizer_config` of a CMF header.
    pub fn to_cmf(&self) -> Result<(Vec<u8>, Value)> {
        let json = self.json()?.to_string().into_bytes();
        // The first end token is the one that templates call `eos_token`.
        let mut ends = self.declared.end_tokens.clone();
        ends.sort_by_key(|&id| Some(id) != self.named("eos_token"));
        let mut config = json!({
            "chat_template": self.declared.template,
            "eos_token_ids": ends,
            "bos_token_id": self.bos().or(self.named("bos_token")),
            "pad_token_id": self.named("pad_token"),
        });
        config
            .as_object_mut()
            .into_iter()
            .for_each(|members| members.retain(|_, it| !it.is_null()));
        let copy = Self::embedded(parse_pipeline(&json).map_err(damaged)?, &config)?;
        self.check_copy(&copy, "CMF").map(|()| (json, config))
    }

    fn from_cmf(cmf: &Cmf) -> Result<Self> {
        let pipeline = match cmf.tokenizer() {
            Some(json) => parse_pipeline(json).map_err(damaged)?,
            None => read_pipeline(&cmf.path().with_file_name("tokenizer.json"))?,
        };
        Self::embedded(pipeline, &cmf.header()["tokenizer_config"])
    }

    fn embedded(pipeline: tokenizers::Tokenizer, config: &Value) -> Result<Self> {
        let id = |value: &Value| u32::try_from(value.as_u64()?).ok();
        let mut declared = Declared {
            bos: framed_by(&pipeline)?,
            end_tokens: config["eos_token_ids"]
                .as_array()
                .into_iter()
                .flatten()
                .filter_map(id)
                .collect(),
            template: Some(config["chat_template"].as_str().unwrap_or(CHATML).into()),
            ..Declared::default()
        };
        if config["chat_template"].is_null() {
            declared
                .warnings
                .push("the file has no chat template, which in CMF means ChatML".into());
        }
        for (name, id) in [
            ("bos_token", id(&config["bos_token_id"]).or(declared.bos)),
            ("eos_token", declared.end_tokens.first().copied()),
            ("pad_token", id(&config["pad_token_id"])),
        ] {
            let spelling = id.and_then(|id| pipeline.id_to_token(id));
            declared.named_tokens.extend(spelling.map(|spelling| (name.into(), spelling)));
        }
        let spelling = spelling(&pipeline)?;
        Ok(Self::new(pipeline, None, spelling, declared))
    }

    /// A tokenizer.json that says everything by itself, which one built from GGUF does not yet.
    fn json(&self) -> Result<Value> {
        let mut json = serde_json::to_value(&self.pipeline).map_err(damaged)?;
        if let Some(scores) = &self.scores {
            let replace =
                json!({ "type": "Replace", "pattern": { "String": "▁" }, "content": " " });
            let strip = json!({ "type": "Strip", "content": " ", "start": u8::from(self.spelling.leading_space), "stop": 0 });
            let steps = json!([replace, { "type": "ByteFallback" }, { "type": "Fuse" }, strip]);
            json["decoder"] = json!({ "type": "Sequence", "decoders": steps });
            json["model"]["byte_fallback"] = true.into();
            json["model"]["merges"] = json!(self.merges_by(scores));
        } else if json["decoder"].is_null() {
            json["decoder"] =
                json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false });
        }
        if let Some(id) =
            self.bos().filter(|_| framed_by(&self.pipeline).is_ok_and(|it| it.is_none()))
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

    /// The family that cuts the probe into the same words.
    fn family(&self, whole_words: bool) -> Result<&'static Family> {
        fn cuts(pre_tokenizer: &impl PreTokenizer) -> Option<Vec<(usize, usize)>> {
            let mut words = PreTokenizedString::from(PROBE);
            pre_tokenizer.pre_tokenize(&mut words).ok()?;
            Some(
                words
                    .get_splits(OffsetReferential::Original, OffsetType::Byte)
                    .iter()
                    .map(|it| it.1)
                    .collect(),
            )
        }
        let own = self.pipeline.get_pre_tokenizer().and_then(cuts);
        let alike =
            FAMILIES.iter().filter(|it| it.pre_tokenizer().is_ok_and(|it| cuts(&it) == own));
        alike
            .min_by_key(|family| family.whole_words != whole_words)
            .ok_or(Error::Inexpressible("GGUF"))
    }

    fn named(&self, name: &str) -> Option<u32> {
        self.pipeline.token_to_id(self.declared.named_tokens.get(name)?)
    }

    fn check_copy(&self, copy: &Self, container: &'static str) -> Result<()> {
        let ids = self.encode(PROBE)?;
        let same = copy.encode(PROBE)? == ids && copy.decode(&ids) == self.decode(&ids);
        if same { Ok(()) } else { Err(Error::Inexpressible(container)) }
    }
}
