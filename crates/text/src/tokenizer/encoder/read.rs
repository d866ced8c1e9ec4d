//! Reads an encoder's tokenizer. WordPiece and Unigram are read only here, since no language model
//! has them.

use std::path::Path;

use quantmill_files::{Metadata, ModelFiles};
use serde_json::{Value, json};
use tokenizers::models::unigram::Unigram;
use tokenizers::models::wordpiece::WordPiece;
use tokenizers::normalizers::{BertNormalizer, Precompiled};
use tokenizers::pre_tokenizers::bert::BertPreTokenizer;
use tokenizers::{ModelWrapper, PreTokenizerWrapper};

use super::EncoderTokenizer;
use crate::Result;
use crate::tokenizer::charsmap;
use crate::tokenizer::checkpoint::read_json;
use crate::tokenizer::class::part;
use crate::tokenizer::gguf::{CONTROL, UNKNOWN, added_tokens, id_key, one_each};
use crate::tokenizer::pipeline::{self, Frame, TEXTS};
use crate::tokenizer::token_bytes::{Alphabet, Name, TokenBytes};
use crate::tokenizer::{Tokenizer, TokenizerConfig, damaged};

type Pipeline = tokenizers::Tokenizer;

impl EncoderTokenizer {
    /// Reads the tokenizer from any kind of model file.
    pub fn of(files: &ModelFiles) -> Result<Self> {
        let (tokenizer, [single, pair]) = match files {
            ModelFiles::Gguf(gguf) => of_gguf(gguf.metadata())?,
            ModelFiles::Checkpoint(checkpoint) => with_own_frames(of_folder(checkpoint.folder())?)?,
            ModelFiles::Cmf(cmf) => with_own_frames(Tokenizer::from_cmf(cmf)?)?,
        };
        Ok(Self { tokenizer, single, pair, joints: None })
    }
}

/// As in transformers, the tokenizer's class overrides parts of `tokenizer.json`.
fn of_folder(folder: &Path) -> Result<Tokenizer> {
    let mut pipeline = pipeline::read(&folder.join("tokenizer.json"))?;
    let config = read_json(&folder.join("tokenizer_config.json"))?;
    let class = config["tokenizer_class"].as_str().map(|name| name.trim_end_matches("Fast"));
    let flag = |name: &str| config[name].as_bool();
    match (pipeline.get_model(), class) {
        (ModelWrapper::BPE(_), _) => return Tokenizer::from_folder(folder),
        (_, Some("BertTokenizer")) => {
            let [chinese, lowercase] =
                ["tokenize_chinese_chars", "do_lower_case"].map(|name| flag(name).unwrap_or(true));
            let normalizer = BertNormalizer::new(true, chinese, flag("strip_accents"), lowercase);
            pipeline.with_normalizer(Some(normalizer)).map_err(damaged)?;
        }
        (_, Some("XLMRobertaTokenizer")) => {
            split_at_spaces(&mut pipeline, flag("add_prefix_space").unwrap_or(true))?;
        }
        _ => {}
    }
    for_encoding(pipeline)
}

/// The tokenizer with its post-processor's frames, for one text and for a pair.
fn with_own_frames(tokenizer: Tokenizer) -> Result<(Tokenizer, [Frame; 2])> {
    let own = &tokenizer.pipeline;
    let frames = [pipeline::frame(own, false)?, pipeline::frame(own, true)?];
    Ok((tokenizer, frames))
}

fn of_gguf(metadata: &Metadata) -> Result<(Tokenizer, [Frame; 2])> {
    let id = |role| -> Result<u32> { Ok(metadata.require(&id_key(role))?) };
    let plain = |ids: &[u32]| Frame::from_iter(ids.iter().map(|&id| (id, 0)));
    let [first, second] = TEXTS;
    match metadata.require::<&str>("tokenizer.ggml.model")? {
        "bert" => {
            let pipeline = word_piece(metadata)?;
            let special = |name| {
                pipeline.token_to_id(name).ok_or_else(|| damaged(format!("it lacks {name}")))
            };
            let (start, end) = (special("[CLS]")?, special("[SEP]")?);
            let single = plain(&[start, first, end]);
            let pair = [&single[..], &[(second, 1), (end, 1)]].concat();
            Ok((for_encoding(pipeline)?, [single, pair]))
        }
        "t5" => {
            let (start, end) = (id("bos")?, id("eos")?);
            let frames =
                [plain(&[start, first, end]), plain(&[start, first, end, end, second, end])];
            Ok((for_encoding(unigram(metadata)?)?, frames))
        }
        _ => {
            let tokenizer = Tokenizer::from_gguf(metadata)?;
            let adds_end = metadata.get("tokenizer.ggml.add_eos_token")? == Some(true);
            let start = Vec::from_iter(tokenizer.bos());
            let end = if adds_end { vec![id("eos")?] } else { vec![] };
            let frame = |texts: &[u32]| plain(&[&start, texts, &end].concat());
            Ok((tokenizer, [frame(&[first]), frame(&TEXTS)]))
        }
    }
}

/// The tokens of a GGUF file, and the type of each.
fn vocabulary(metadata: &Metadata) -> Result<(&[String], Vec<i64>)> {
    let tokens = metadata.require("tokenizer.ggml.tokens")?;
    Ok((tokens, one_each(metadata.require("tokenizer.ggml.token_type")?, tokens, "types")?))
}

/// GGUF marks the pieces that start a word with `▁`, where WordPiece marks the others with `##`.
fn word_piece(metadata: &Metadata) -> Result<Pipeline> {
    let (tokens, kinds) = vocabulary(metadata)?;
    let spelled = |(token, &kind): (&String, &i64)| match token.strip_prefix('▁') {
        Some(word) => word.to_owned(),
        // Older files leave every token in brackets as it was.
        None if kind == CONTROL || token.starts_with('[') && token.ends_with(']') => token.clone(),
        None => format!("##{token}"),
    };
    let tokens = Vec::from_iter(tokens.iter().zip(&kinds).map(spelled));
    let vocab: tokenizers::models::bpe::Vocab = tokens.iter().cloned().zip(0..).collect();
    let mut pipeline = Pipeline::new(WordPiece::builder().vocab(vocab).build().map_err(damaged)?);
    let lowercase = metadata.get("tokenizer.ggml.normalizer.lowercase")?.unwrap_or(true);
    let strip_accents = metadata.get("tokenizer.ggml.normalizer.strip_accents")?;
    let normalizer = BertNormalizer::new(true, true, strip_accents, lowercase);
    pipeline.with_normalizer(Some(normalizer)).map_err(damaged)?;
    pipeline.with_pre_tokenizer(Some(BertPreTokenizer));
    pipeline.add_tokens(added_tokens(metadata, &tokens, &kinds)?).map_err(damaged)?;
    Ok(pipeline)
}

fn unigram(metadata: &Metadata) -> Result<Pipeline> {
    let (tokens, kinds) = vocabulary(metadata)?;
    let scores: Vec<f32> = one_each(metadata.require("tokenizer.ggml.scores")?, tokens, "scores")?;
    let pieces = tokens.iter().cloned().zip(scores.into_iter().map(f64::from)).collect();
    let unknown = kinds.iter().position(|&kind| kind == UNKNOWN);
    let mut pipeline = Pipeline::new(Unigram::from(pieces, unknown, false).map_err(damaged)?);
    if let Some(map) = metadata.get::<&[i64]>("tokenizer.ggml.precompiled_charsmap")? {
        let bytes = Vec::from_iter(map.iter().map(|&byte| byte as u8));
        charsmap::check(&bytes).map_err(damaged)?;
        let normalizer = Precompiled::from(&bytes).map_err(damaged)?;
        pipeline.with_normalizer(Some(normalizer)).map_err(damaged)?;
    }
    split_at_spaces(
        &mut pipeline,
        metadata.get("tokenizer.ggml.add_space_prefix")?.unwrap_or(true),
    )?;
    pipeline.add_tokens(added_tokens(metadata, tokens, &kinds)?).map_err(damaged)?;
    Ok(pipeline)
}

/// XLM-RoBERTa's pre-tokenizer.
fn split_at_spaces(pipeline: &mut Pipeline, marks_words: bool) -> Result<()> {
    let scheme = if marks_words { "always" } else { "never" };
    let steps: [Value; 2] = [
        json!({ "type": "WhitespaceSplit" }),
        json!({ "type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme }),
    ];
    let sequence: PreTokenizerWrapper =
        part(json!({ "type": "Sequence", "pretokenizers": steps }))?;
    pipeline.with_pre_tokenizer(Some(sequence));
    Ok(())
}

/// An encoder's ids are never decoded, so its tokens need no bytes.
fn for_encoding(pipeline: Pipeline) -> Result<Tokenizer> {
    let names = std::iter::repeat_n(Name::Control, pipeline.get_vocab_size(true));
    let bytes = TokenBytes::new(names, Alphabet::SentencePiece, false);
    Tokenizer::new(pipeline, None, bytes, TokenizerConfig::default())
}
