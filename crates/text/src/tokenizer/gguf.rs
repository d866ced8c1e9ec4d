//! The tokenizer that GGUF metadata describes.

use quantmill_files::Metadata;
use tokenizers::AddedToken;
use tokenizers::models::bpe::{BPE, Merges, Vocab};
use tokenizers::normalizers::{Prepend, Replace, Sequence};

use super::pre_tokenizers::Family;
use super::spelling::{Alphabet, Name, Spelling};
use super::{Declared, Tokenizer, damaged};
use crate::{Error, Result};

// Values of `tokenizer.ggml.token_type`.
const NORMAL: i64 = 1;
const UNKNOWN: i64 = 2;
const CONTROL: i64 = 3;
const USER_DEFINED: i64 = 4;
const UNUSED: i64 = 5;

impl Tokenizer {
    /// Reads the `tokenizer.*` keys of a GGUF file.
    pub fn from_gguf(metadata: &Metadata) -> Result<Self> {
        let model = metadata.require::<&str>("tokenizer.ggml.model")?;
        let tokens = metadata.require::<&[String]>("tokenizer.ggml.tokens")?;
        let kinds = match metadata.get::<&[i64]>("tokenizer.ggml.token_type")? {
            Some(kinds) => one_each(kinds, tokens, "types")?,
            None => vec![NORMAL; tokens.len()],
        };
        let vocab = tokens.iter().cloned().zip(0..).collect::<Vocab>();
        let mut warnings = vec![];
        let (mut pipeline, scores, alphabet, leading_space, adds_bos) = match model {
            "llama" => {
                let scores =
                    one_each(metadata.require("tokenizer.ggml.scores")?, tokens, "scores")?;
                let space = metadata.get("tokenizer.ggml.add_space_prefix")?.unwrap_or(true);
                (sentencepiece(vocab, space)?, Some(scores), Alphabet::SentencePiece, space, true)
            }
            "gpt2" => {
                let family = family(metadata, &mut warnings)?;
                let pipeline = byte_level(vocab, merges(metadata, tokens)?, family)?;
                (pipeline, None, Alphabet::ByteLevel, false, family.whole_words)
            }
            other => {
                let (name, known) = (other.into(), "llama, gpt2".into());
                return Err(Error::Unknown { what: "tokenizer model", name, known });
            }
        };

        let typed = || tokens.iter().zip(kinds.iter().copied());
        let added = typed().filter(|(_, kind)| matches!(*kind, UNKNOWN | CONTROL | USER_DEFINED));
        let added = added.map(|(name, kind)| AddedToken::from(name, kind != USER_DEFINED));
        pipeline.add_tokens(added.map(|token| token.normalized(false))).map_err(damaged)?;
        let names = typed().map(|(name, kind)| match kind {
            UNKNOWN | CONTROL | UNUSED => Name::Control,
            USER_DEFINED => Name::Literal(name),
            _ => Name::Piece(name),
        });
        let spelling = Spelling::new(names, alphabet, leading_space);
        let declared = Declared { warnings, ..declared(metadata, tokens, adds_bos)? };
        Ok(Self::new(pipeline, scores, spelling, declared))
    }
}

fn one_each<T: Copy>(list: &[T], tokens: &[String], what: &str) -> Result<Vec<T>> {
    if list.len() != tokens.len() {
        return Err(damaged(format!("it has {} tokens but {} {what}", tokens.len(), list.len())));
    }
    Ok(list.to_vec())
}

fn sentencepiece(vocab: Vocab, leading_space: bool) -> Result<tokenizers::Tokenizer> {
    let model = BPE::builder().vocab_and_merges(vocab, vec![]).build().map_err(damaged)?;
    let mut steps = vec![Replace::new(" ", "▁").map_err(damaged)?.into()];
    steps.extend(leading_space.then(|| Prepend::new("▁".into()).into()));
    let mut pipeline = tokenizers::Tokenizer::new(model);
    pipeline.with_normalizer(Some(Sequence::new(steps))).map_err(damaged)?;
    Ok(pipeline)
}

fn family(metadata: &Metadata, warnings: &mut Vec<String>) -> Result<&'static Family> {
    let name = metadata.get::<&str>("tokenizer.ggml.pre")?.filter(|&name| name != "default");
    if name.is_none() {
        let warning = "the file names no pre-tokenizer, so text is cut into words as GPT-2 does; \
                       if the model was trained otherwise, convert it again";
        warnings.push(warning.into());
    }
    Family::named(name.unwrap_or("gpt-2"))
}

fn merges(metadata: &Metadata, tokens: &[String]) -> Result<Merges> {
    // The builder panics on a pair that is longer than any token.
    let longest = tokens.iter().map(String::len).max().unwrap_or(0);
    let pair = |merge: &String| match merge.split_once(' ') {
        Some((left, right)) if merge.len() <= longest + 1 => Ok((left.into(), right.into())),
        _ => Err(damaged(format!("the merge {merge:?} makes no token"))),
    };
    metadata.require::<&[String]>("tokenizer.ggml.merges")?.iter().map(pair).collect()
}

fn byte_level(vocab: Vocab, merges: Merges, family: &Family) -> Result<tokenizers::Tokenizer> {
    let model = BPE::builder().vocab_and_merges(vocab, merges).ignore_merges(family.whole_words);
    let mut pipeline = tokenizers::Tokenizer::new(model.build().map_err(damaged)?);
    pipeline.with_pre_tokenizer(Some(family.pre_tokenizer()?));
    Ok(pipeline)
}

fn declared(metadata: &Metadata, tokens: &[String], adds_bos: bool) -> Result<Declared> {
    let id = |role: &str| {
        let key = format!("tokenizer.ggml.{role}_token_id");
        // Some converters write -1, signed or not, for a token that the model lacks.
        match metadata.get::<i64>(&key)?.filter(|&id| id != -1 && id != i64::from(u32::MAX)) {
            Some(id) if !(0..tokens.len() as i64).contains(&id) => {
                Err(damaged(format!("{key} is {id}, but it has {} tokens", tokens.len())))
            }
            id => Ok(id.map(|id| id as u32)),
        }
    };
    let text = |key| Ok::<_, Error>(metadata.get::<&str>(key)?.map(String::from));
    let adds_bos = metadata.get("tokenizer.ggml.add_bos_token")?.unwrap_or(adds_bos);
    let mut declared = Declared {
        bos: id("bos")?.filter(|_| adds_bos),
        end_tokens: [id("eos")?, id("eot")?, id("eom")?].into_iter().flatten().collect(),
        template: text("tokenizer.chat_template")?,
        tool_template: text("tokenizer.chat_template.tool_use")?,
        ..Declared::default()
    };
    for (name, role) in [("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding")] {
        let named = id(role)?.map(|id| (format!("{name}_token"), tokens[id as usize].clone()));
        declared.named_tokens.extend(named);
    }
    Ok(declared)
}
