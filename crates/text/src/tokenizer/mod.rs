//! One tokenizer type, whichever file it came from.

mod added;
mod charsmap;
mod checkpoint;
mod class;
mod cmf;
mod encoder;
mod end_tokens;
mod escape;
mod export;
mod gguf;
mod infill;
mod patterns;
mod pipeline;
mod pre_tokenizers;
mod sentencepiece;
mod token_bytes;

use std::collections::BTreeMap;
use std::fmt;

use quantmill_files::ModelFiles;
use tokenizers::{AddedToken, Model, OffsetReferential, OffsetType, PreTokenizer};

pub use self::encoder::{EncoderTokenizer, LengthLimit, Truncation, TypedIds};
pub use self::escape::Rendering;
use self::escape::{ControlTokens, Escaper, Unescape};
pub use self::infill::Infill;
use self::token_bytes::TokenBytes;
use crate::chat::LongIntegers;
use crate::template::{DEFAULT as DEFAULT_TEMPLATE, TOOL_USE};
use crate::{Chat, Error, Prompt, Result, Template};

/// A text that may be too long is counted in chunks of this size.
const CHUNK_BYTES: usize = 32 << 10;

/// More tokens than a cut between two chunks adds to the count.
const TOKENS_PER_CUT: usize = 32;

/// What a model's files say about its tokenizer, apart from the vocabulary.
#[derive(Default)]
struct TokenizerConfig {
    /// The token that starts every sequence, if the model wants one.
    bos: Option<u32>,
    end_tokens: Vec<u32>,
    suppressed_tokens: Vec<u32>,
    /// The tokens of [`infill::ROLES`] that the file names.
    infill: [Option<u32>; 5],
    /// The text of `bos_token`, `eos_token` and other named tokens, for templates.
    named_tokens: BTreeMap<String, String>,
    /// Chat templates by name.
    templates: BTreeMap<String, String>,
    warnings: Vec<String>,
}

/// Turns text into token ids, and ids into bytes.
pub struct Tokenizer {
    pipeline: tokenizers::Tokenizer,
    /// SentencePiece scores. If present, they drive the merging, and the BPE model only maps pieces
    /// to ids.
    scores: Option<Vec<f32>>,
    bytes: TokenBytes,
    controls: ControlTokens,
    declared: TokenizerConfig,
}

impl Tokenizer {
    /// Reads the tokenizer from any kind of model file.
    pub fn of(files: &ModelFiles) -> Result<Self> {
        match files {
            ModelFiles::Gguf(gguf) => Self::from_gguf(gguf.metadata()),
            ModelFiles::Checkpoint(checkpoint) => Self::from_folder(checkpoint.folder()),
            ModelFiles::Cmf(cmf) => Self::from_cmf(cmf),
        }
    }

    fn new(
        mut pipeline: tokenizers::Tokenizer,
        scores: Option<Vec<f32>>,
        mut bytes: TokenBytes,
        mut declared: TokenizerConfig,
    ) -> Result<Self> {
        // A tokenizer.json may have these from training.
        pipeline.with_padding(None).with_truncation(None).map_err(damaged)?;

        let ends = &mut declared.end_tokens;
        ends.extend(end_tokens::by_spelling(&pipeline));
        ends.extend(pipeline.token_to_id(end_tokens::DEEPSEEK_TURN_END));
        ends.sort_unstable();
        ends.dedup();

        declared.suppressed_tokens.retain(|&id| (id as usize) < bytes.len());

        // An added token that ends generation is a control token, whatever the file says.
        let mut controls = pipeline.get_added_tokens_decoder();
        controls.retain(|id, token| token.special || ends.binary_search(id).is_ok());
        controls.keys().for_each(|&id| bytes.hide(id));
        // Escapes are removed during normalisation, so control tokens must be matched before it.
        let control = |token: &AddedToken| token.clone().special(true).normalized(false);
        pipeline.add_tokens(controls.values().map(control)).map_err(damaged)?;
        let controls = ControlTokens::new(controls.into_values().map(|token| token.content));
        Ok(Self { pipeline, scores, bytes, controls, declared })
    }

    /// Encodes a raw prompt. Spellings of control tokens become those tokens, and the result starts
    /// with exactly one BOS token if the model wants one.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.with_bos(self.ids(text, None)?))
    }

    /// Like [`Self::encode`], but refuses a text that is far longer than `limit` tokens without
    /// tokenising all of it. The result may still be longer than `limit`.
    pub fn encode_within(&self, text: &str, limit: usize) -> Result<Vec<u32>> {
        self.check_length(text, None, limit)?;
        self.encode(text)
    }

    /// Encodes plain text, with no BOS token and no control tokens.
    pub fn encode_plain(&self, text: &str) -> Result<Vec<u32>> {
        let escaper = Escaper::absent_from(text, &self.controls);
        self.ids(&escaper.text(text), Some(&escaper))
    }

    /// Renders and encodes the JSON of a [`Chat`] as it is given, with every digit of its integers.
    /// Only the template can write control tokens: their spellings within messages and tools stay text.
    pub fn encode_chat(&self, template: &Template, json: &str) -> Result<Prompt> {
        let mut long_integers = LongIntegers::default();
        let json = long_integers.take_from_json(json);
        let mut chat: Chat = serde_json::from_str(&json).map_err(Error::NoChat)?;
        long_integers.take_from_calls(&mut chat.messages);
        let mut rendering = self.render_chat(template, &chat)?;
        rendering.escaped = long_integers.restore(rendering.escaped);
        self.encode_with_pictures(rendering, &[], &[], usize::MAX)
    }

    pub(crate) fn render_chat(&self, template: &Template, chat: &Chat) -> Result<Rendering<'_>> {
        let mut chat = chat.normalised();
        for (name, token) in &self.declared.named_tokens {
            chat.variables.entry(name).or_insert_with(|| token.as_str().into());
        }
        // The renderings are compared with each other, so they must all see the same time.
        Rendering::new(&template.with_stopped_clock(), &chat, &self.controls)
    }

    /// The model's own chat template.
    pub fn template(&self) -> Result<Template> {
        let templates = &self.declared.templates;
        let template = Template::new(templates.get(DEFAULT_TEMPLATE).ok_or(Error::NoTemplate)?)?;
        match templates.get(TOOL_USE) {
            Some(source) => template.with_tool_use(source),
            None => Ok(template),
        }
    }

    /// The token that starts every sequence, if the model wants one.
    pub fn bos(&self) -> Option<u32> {
        self.declared.bos
    }

    /// The spelling of a token that templates know by a name, such as `eos_token`.
    pub fn named_token(&self, name: &str) -> Option<&str> {
        self.declared.named_tokens.get(name).map(String::as_str)
    }

    /// Every token that ends generation.
    pub fn end_tokens(&self) -> &[u32] {
        &self.declared.end_tokens
    }

    /// The tokens that the model's files say must never be sampled.
    pub fn suppressed_tokens(&self) -> &[u32] {
        &self.declared.suppressed_tokens
    }

    /// The id of the control token that has this spelling.
    pub fn control_token(&self, spelling: &str) -> Option<u32> {
        self.pipeline.token_to_id(spelling).filter(|_| self.controls.has(spelling))
    }

    /// The spellings of control tokens within `text`.
    pub(crate) fn control_spellings_in<'a>(&self, text: &'a str) -> impl Iterator<Item = &'a str> {
        text.char_indices().flat_map(move |(at, _)| self.controls.at_start(&text[at..]))
    }

    /// How a token is spelled, if it is a control token.
    pub fn control_spelling(&self, id: u32) -> Option<&str> {
        let token = self.pipeline.get_added_vocabulary().get_added_tokens_decoder().get(&id)?;
        token.special.then_some(&token.content)
    }

    /// One more than the highest id.
    pub fn vocab_size(&self) -> usize {
        self.bytes.len()
    }

    /// Warnings for the user about what the files left out and had to be assumed.
    pub fn warnings(&self) -> &[String] {
        &self.declared.warnings
    }

    /// The bytes that a token adds to the text, which may be part of a character. They are empty
    /// for control tokens and for the ids that pad a vocabulary.
    pub fn token_bytes(&self, id: u32) -> &[u8] {
        self.bytes.bytes(id)
    }

    /// [`Self::token_bytes`] for the first token of a text, without SentencePiece's leading space.
    pub fn first_token_bytes(&self, id: u32) -> &[u8] {
        let bytes = self.token_bytes(id);
        bytes.strip_prefix(b" ").filter(|_| self.bytes.leading_space).unwrap_or(bytes)
    }

    /// The whole text that `ids` encode.
    pub fn decode(&self, ids: &[u32]) -> String {
        let mut visible = ids.iter().filter(|&&id| !self.token_bytes(id).is_empty());
        let mut bytes = visible.next().map_or(vec![], |&id| self.first_token_bytes(id).to_vec());
        bytes.extend(visible.flat_map(|&id| self.token_bytes(id)));
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// Tokenising takes a hundred times the text's size in memory. So a text with more bytes than
    /// `limit` tokens usually have is first counted in chunks, until the count passes the limit.
    pub(crate) fn check_length(
        &self,
        text: &str,
        escaper: Option<&Escaper>,
        limit: usize,
    ) -> Result<()> {
        if text.len() <= limit.saturating_mul(4).max(2 * CHUNK_BYTES) {
            return Ok(());
        }
        let (mut rest, mut at_least) = (text, 0);
        while !rest.is_empty() && at_least <= limit {
            let (chunk, later) = rest.split_at(rest.floor_char_boundary(CHUNK_BYTES));
            at_least += self.ids(chunk, escaper)?.len().saturating_sub(TOKENS_PER_CUT);
            rest = later;
        }
        if at_least > limit { Err(Error::TooLong { at_least, limit }) } else { Ok(()) }
    }

    pub(crate) fn with_bos(&self, mut ids: Vec<u32>) -> Vec<u32> {
        if let Some(bos) = self.bos().filter(|bos| ids.first() != Some(bos)) {
            ids.insert(0, bos);
        }
        ids
    }

    pub(crate) fn ids(&self, text: &str, escaper: Option<&Escaper>) -> Result<Vec<u32>> {
        let failed = |error: tokenizers::Error| Error::Encode(error.to_string());
        let (model, added) = (self.pipeline.get_model(), self.pipeline.get_added_vocabulary());
        let unescape = Unescape { escaper, then: self.pipeline.get_normalizer() };
        let mut words = added.extract_and_normalize(Some(&unescape), text);
        if let Some(pre_tokenizer) = self.pipeline.get_pre_tokenizer() {
            pre_tokenizer.pre_tokenize(&mut words).map_err(failed)?;
        }
        let mut ids = vec![];
        for (word, _, added) in words.get_splits(OffsetReferential::Normalized, OffsetType::None) {
            match (added, &self.scores) {
                (Some(tokens), _) => ids.extend(tokens.iter().map(|token| token.id)),
                (None, Some(scores)) => {
                    let piece = |piece: &str| {
                        let id = model.token_to_id(piece).filter(|_| !self.controls.has(piece))?;
                        Some((id, scores[id as usize]))
                    };
                    sentencepiece::encode(word, piece, &mut ids)?;
                }
                (None, None) => {
                    ids.extend(model.tokenize(word).map_err(failed)?.iter().map(|token| token.id));
                }
            }
        }
        Ok(ids)
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tokenizer({} tokens)", self.vocab_size())
    }
}

fn damaged(problem: impl ToString) -> Error {
    Error::Vocabulary(problem.to_string())
}
