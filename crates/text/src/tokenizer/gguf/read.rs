//! The tokenizer that GGUF metadata describes.

use std::collections::BTreeMap;

use quantmill_files::Metadata;
use tokenizers::models::bpe::{BPE, Merges, Vocab};
use tokenizers::normalizers::{self, Prepend, Replace, Sequence};
use tokenizers::{AddedToken, DecoderWrapper, NormalizerWrapper, PreTokenizerWrapper};

use super::{
    CONTROL, END_TOKENS, FLAGS, GEMMA4, NAMED_TEMPLATE, NAMED_TOKEN, NFC, NORMAL, PREPEND_SCHEME,
    ROLES, SUPPRESSED_TOKENS, TEMPLATE, UNKNOWN, UNUSED, USER_DEFINED, id_key,
};
use crate::tokenizer::class::{metaspace, part};
use crate::tokenizer::pipeline::check_merge;
use crate::tokenizer::pre_tokenizers::PreTokenizerSpec;
use crate::tokenizer::token_bytes::{Alphabet, Name, TokenBytes, sentencepiece_decoder};
use crate::tokenizer::{DEFAULT_TEMPLATE, Tokenizer, TokenizerConfig, damaged, infill};
use crate::{Error, Result};

impl Tokenizer {
    /// Reads the `tokenizer.*` keys of a GGUF file.
    pub fn from_gguf(metadata: &Metadata) -> Result<Self> {
        let model = match metadata.require::<&str>("tokenizer.ggml.model")? {
            // ollama's files name Gemma 4's model only as their pre-tokenizer.
            "llama" if metadata.get("tokenizer.ggml.pre")? == Some(GEMMA4) => GEMMA4,
            model => model,
        };
        let tokens = metadata.require::<&[String]>("tokenizer.ggml.tokens")?;
        let kinds = match metadata.get::<&[i64]>("tokenizer.ggml.token_type")? {
            Some(kinds) => one_each(kinds, tokens, "types")?,
            None => vec![NORMAL; tokens.len()],
        };
        let vocab = tokens.iter().cloned().zip(0..).collect::<Vocab>();
        let (nfc, mut warnings) = (metadata.get::<bool>(NFC)?, vec![]);
        let (mut pipeline, scores, alphabet, leading_space, adds_bos) = match model {
            "llama" => {
                let scores =
                    one_each(metadata.require("tokenizer.ggml.scores")?, tokens, "scores")?;
                // Gemma has no such space, but ollama's files do not say so.
                let is_gemma = metadata.get("general.architecture")? == Some("gemma3");
                let space = metadata.get("tokenizer.ggml.add_space_prefix")?.unwrap_or(!is_gemma);
                let scheme = metadata.get::<&str>(PREPEND_SCHEME)?.filter(|_| space);
                let pipeline = sentencepiece(vocab, nfc.unwrap_or(false), space, scheme)?;
                let space = space && scheme != Some("never");
                (pipeline, Some(scores), Alphabet::SentencePiece, space, true)
            }
            "gpt2" => {
                let spec = pre_tokenizer_spec(metadata, tokens, &mut warnings)?;
                let nfc = nfc.unwrap_or(spec.nfc);
                let pipeline = byte_level(vocab, merges(metadata, tokens)?, spec, nfc)?;
                (pipeline, None, Alphabet::ByteLevel, false, spec.adds_bos)
            }
            GEMMA4 => {
                let pipeline = plain_text(vocab, merges(metadata, tokens)?, nfc.unwrap_or(false))?;
                (pipeline, None, Alphabet::SentencePiece, false, true)
            }
            other => {
                let (name, known) = (other.into(), "llama, gpt2, gemma4".into());
                return Err(Error::Unknown { what: "tokenizer model", name, known });
            }
        };

        pipeline.add_tokens(added_tokens(metadata, tokens, &kinds)?).map_err(damaged)?;
        let names = tokens.iter().zip(kinds).map(|(name, kind)| match kind {
            UNKNOWN | CONTROL | UNUSED => Name::Control,
            USER_DEFINED => Name::Literal(name),
            _ => Name::Piece(name),
        });
        let bytes = TokenBytes::new(names, alphabet, leading_space);
        // Gemma 4 needs a BOS token, although some of its files say that it does not.
        let stated = metadata.get("tokenizer.ggml.add_bos_token")?.filter(|_| model != GEMMA4);
        let declared = declared(metadata, tokens, stated.unwrap_or(adds_bos), alphabet)?;
        let declared = TokenizerConfig { warnings, ..declared };
        Self::new(pipeline, scores, bytes, declared)
    }
}

pub fn one_each<T: Copy>(list: &[T], tokens: &[String], what: &str) -> Result<Vec<T>> {
    if list.len() != tokens.len() {
        return Err(damaged(format!("it has {} tokens but {} {what}", tokens.len(), list.len())));
    }
    Ok(list.to_vec())
}

pub fn added_tokens(
    metadata: &Metadata,
    tokens: &[String],
    kinds: &[i64],
) -> Result<Vec<AddedToken>> {
    let typed = (0..).zip(tokens.iter().zip(kinds));
    let added = typed.filter(|(_, (_, kind))| matches!(**kind, UNKNOWN | CONTROL | USER_DEFINED));
    let mut added: BTreeMap<i64, _> = added
        .map(|(id, (name, &kind))| {
            (id, AddedToken::from(name, kind != USER_DEFINED).normalized(false))
        })
        .collect();
    for (key, flag) in FLAGS {
        for id in metadata.get::<&[i64]>(key)?.unwrap_or_default() {
            let unknown = || damaged(format!("{key} lists {id}, which is no added token"));
            *flag(added.get_mut(id).ok_or_else(unknown)?) = true;
        }
    }
    // Phi-3's added tokens swallow the white space after them, which llama.cpp's files do not record.
    let is_phi3 = metadata.get("general.architecture")? == Some("phi3")
        && metadata.get("tokenizer.ggml.model")? == Some("llama");
    if is_phi3 && !added.values().any(|token| token.rstrip) {
        for token in added.values_mut() {
            token.rstrip = !["<unk>", "<s>", "<|endoftext|>"].contains(&token.content.as_str());
        }
    }
    Ok(added.into_values().collect())
}

/// Without a `scheme`, a space is prepended to every text between added tokens, even to one that
/// already starts with a space.
fn sentencepiece(
    vocab: Vocab,
    nfc: bool,
    leading_space: bool,
    scheme: Option<&str>,
) -> Result<tokenizers::Tokenizer> {
    let model = BPE::builder().vocab_and_merges(vocab, vec![]).build().map_err(damaged)?;
    let mut pipeline = tokenizers::Tokenizer::new(model);
    let mut steps = Vec::<NormalizerWrapper>::from_iter(nfc.then(|| normalizers::NFC.into()));
    if let Some(scheme) = scheme {
        pipeline.with_pre_tokenizer(Some(part::<PreTokenizerWrapper>(metaspace(scheme))?));
    } else {
        steps.push(Replace::new(" ", "▁").map_err(damaged)?.into());
        steps.extend(leading_space.then(|| Prepend::new("▁".into()).into()));
    }
    pipeline.with_normalizer(Some(Sequence::new(steps))).map_err(damaged)?;
    Ok(pipeline)
}

/// BPE by the rank of merges over a whole text, with `▁` for a space and with byte fallback.
fn plain_text(vocab: Vocab, merges: Merges, nfc: bool) -> Result<tokenizers::Tokenizer> {
    let model = BPE::builder().vocab_and_merges(vocab, merges).byte_fallback(true);
    let mut pipeline = tokenizers::Tokenizer::new(model.build().map_err(damaged)?);
    let mut steps = Vec::<NormalizerWrapper>::from_iter(nfc.then(|| normalizers::NFC.into()));
    steps.push(Replace::new(" ", "▁").map_err(damaged)?.into());
    pipeline.with_normalizer(Some(Sequence::new(steps))).map_err(damaged)?;
    pipeline.with_decoder(Some(part::<DecoderWrapper>(sentencepiece_decoder(false))?));
    Ok(pipeline)
}

fn pre_tokenizer_spec(
    metadata: &Metadata,
    tokens: &[String],
    warnings: &mut Vec<String>,
) -> Result<&'static PreTokenizerSpec> {
    let stated = metadata.get::<&str>("tokenizer.ggml.pre")?.filter(|&name| name != "default");
    let name = stated.or(implied_pre_tokenizer(metadata.get("general.architecture")?, tokens));
    if name.is_none() {
        let warning = "the file names no pre-tokenizer, so text is cut into words as GPT-2 does; \
                       if the model was trained otherwise, convert it again";
        warnings.push(warning.into());
    }
    PreTokenizerSpec::named(name.unwrap_or("gpt-2"))
}

/// Many of ollama's files name no pre-tokenizer, but all models of these kinds have the same one.
fn implied_pre_tokenizer(architecture: Option<&str>, tokens: &[String]) -> Option<&'static str> {
    const LLAMA_3_END_OF_TURN: (usize, &str) = (128_009, "<|eot_id|>");
    let (id, spelling) = LLAMA_3_END_OF_TURN;
    match architecture? {
        "gptoss" | "gpt-oss" => Some("gpt-4o"),
        "mistral3" => Some("tekken"),
        "lfm2" => Some("lfm2"),
        "glm4moelite" => Some("glm4"),
        "llama" if tokens.get(id).is_some_and(|token| token == spelling) => Some("llama-bpe"),
        _ => None,
    }
}

/// ollama's files of these have no chat template: it keeps one in Go's syntax beside them.
fn own_template(architecture: Option<&str>) -> Option<&'static str> {
    match architecture? {
        "gemma3" => Some(include_str!("templates/gemma3.jinja")),
        "gptoss" | "gpt-oss" => Some(include_str!("templates/gpt_oss.jinja")),
        _ => None,
    }
}

fn merges(metadata: &Metadata, tokens: &[String]) -> Result<Merges> {
    let longest = tokens.iter().map(String::len).max().unwrap_or(0);
    let pair = |merge: &String| {
        let unpaired = || damaged(format!("the merge {merge:?} makes no token"));
        let (left, right) = merge.split_once(' ').ok_or_else(unpaired)?;
        check_merge(left, right, 0, longest).map_err(damaged)?;
        Ok((left.into(), right.into()))
    };
    metadata.require::<&[String]>("tokenizer.ggml.merges")?.iter().map(pair).collect()
}

fn byte_level(
    vocab: Vocab,
    merges: Merges,
    spec: &PreTokenizerSpec,
    nfc: bool,
) -> Result<tokenizers::Tokenizer> {
    let model = BPE::builder().vocab_and_merges(vocab, merges).ignore_merges(spec.ignore_merges);
    let mut pipeline = tokenizers::Tokenizer::new(model.build().map_err(damaged)?);
    pipeline.with_normalizer(nfc.then_some(normalizers::NFC)).map_err(damaged)?;
    pipeline.with_pre_tokenizer(Some(spec.pre_tokenizer()?));
    Ok(pipeline)
}

fn declared(
    metadata: &Metadata,
    tokens: &[String],
    adds_bos: bool,
    alphabet: Alphabet,
) -> Result<TokenizerConfig> {
    let id = |role: &str| {
        let (key, ids) = (id_key(role), 0..tokens.len() as i64);
        let default_id = match (alphabet, role) {
            (Alphabet::SentencePiece, "bos") => Some(1),
            (Alphabet::SentencePiece, "eos") => Some(2),
            _ => None,
        };
        let id = metadata.get::<i64>(&key)?.or(default_id.filter(|id| ids.contains(id)));
        // Some converters write -1, signed or not, for a token that the model lacks.
        match id.filter(|&id| id != -1 && id != i64::from(u32::MAX)) {
            Some(id) if !ids.contains(&id) => {
                Err(damaged(format!("{key} is {id}, but it has {} tokens", tokens.len())))
            }
            id => Ok(id.map(|id| id as u32)),
        }
    };
    let listed = |key| -> Result<Vec<u32>> {
        let ids = metadata.get::<&[i64]>(key)?.unwrap_or_default();
        Ok(ids.iter().filter_map(|&id| u32::try_from(id).ok()).collect())
    };
    let mut declared = TokenizerConfig {
        bos: id("bos")?.filter(|_| adds_bos),
        suppressed_tokens: listed(SUPPRESSED_TOKENS)?,
        named_tokens: texts_under(metadata, NAMED_TOKEN)?,
        templates: texts_under(metadata, NAMED_TEMPLATE)?,
        ..TokenizerConfig::default()
    };
    let default = metadata.get(TEMPLATE)?.or(own_template(metadata.get("general.architecture")?));
    declared.templates.extend(default.map(|source| (DEFAULT_TEMPLATE.into(), source.into())));
    for role in ["eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"] {
        declared.end_tokens.extend(id(role)?);
    }
    for (token, role) in declared.infill.iter_mut().zip(infill::ROLES) {
        // Some converters wrote these ids for models that lack the tokens.
        *token = role.keys.iter().find_map(|key| id(key).ok().flatten());
    }
    declared.end_tokens.extend(listed(END_TOKENS)?);
    for (name, role) in ROLES {
        if let Some(id) = id(role)? {
            declared.named_tokens.entry(name.into()).or_insert_with(|| tokens[id as usize].clone());
        }
    }
    Ok(declared)
}

/// The texts whose keys start with `prefix`, by the rest of their keys.
fn texts_under(metadata: &Metadata, prefix: &str) -> Result<BTreeMap<String, String>> {
    let keys = metadata.iter().filter_map(|(key, _)| Some((key.strip_prefix(prefix)?, key)));
    keys.map(|(name, key)| Ok((name.into(), metadata.require::<&str>(key)?.into()))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn llama_3_is_known_by_its_end_of_turn() {
        let mut tokens = vec![String::new(); 128_010];
        assert_eq!(implied_pre_tokenizer(Some("llama"), &tokens), None);
        tokens[128_009] = "<|eot_id|>".into();
        assert_eq!(implied_pre_tokenizer(Some("llama"), &tokens), Some("llama-bpe"));
    }
}
