//! Guided decoding with llguidance: before each token, a mask of the tokens that the grammar
//! allows.

mod bnf;
mod gbnf;
mod refusal;
mod regex;
mod reply;
mod rules;
mod strings;
mod values;

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::thread;

use anyhow::ensure;
use llguidance::api::{GrammarInit, TopLevelGrammar};
use llguidance::panic_utils::catch_unwind;
use llguidance::toktrie::{TokEnv, TokRxInfo, TokTrie, TokenizerEnv};
use llguidance::{Matcher, ParserFactory, TokenParser};
use serde_json::Value;

use self::refusal::refused;
pub use self::regex::lark_as_regex;
use self::values::Loose;
use crate::{Constraint, Error, ReplySpec, Result};

/// The work that one mask may take, far above llguidance's defaults. A recursive GBNF grammar is
/// parsed a character at a time, and running out of work would fail a reply that has already begun.
const MAX_ITEMS_PER_MASK: usize = 20_000_000;
const MAX_LEXER_FUEL_PER_MASK: u64 = 5_000_000;

struct Vocabulary(TokTrie);

impl TokenizerEnv for Vocabulary {
    fn tok_trie(&self) -> &TokTrie {
        &self.0
    }

    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<u32> {
        self.0.greedy_tokenize(bytes)
    }

    /// This stops llguidance from forcing tokens, so the model chooses how fixed text is tokenised.
    fn tokenize_is_canonical(&self) -> bool {
        false
    }
}

/// Compiles grammars for one vocabulary.
pub struct GrammarCompiler(ParserFactory);

impl GrammarCompiler {
    /// `tokens` gives the bytes that each token adds to a reply. Of the tokens that add none, only
    /// `end_tokens` are ever allowed.
    pub fn new<'a>(tokens: impl Iterator<Item = &'a [u8]>, end_tokens: &[u32]) -> Result<Self> {
        let word = |(id, bytes): (u32, &[u8])| match bytes.is_empty() || end_tokens.contains(&id) {
            true => [&[TokTrie::SPECIAL_TOKEN_MARKER], format!("<{id}>").as_bytes()].concat(),
            false => bytes.to_vec(),
        };
        let words: Vec<_> = (0..).zip(tokens).map(word).collect();
        let count = words.len() as u32;
        let ends: Vec<_> = end_tokens.iter().copied().filter(|&id| id < count).collect();
        let &end =
            ends.first().ok_or_else(|| refused("a grammar", "the model has no end token"))?;
        let trie = TokTrie::from(&TokRxInfo::new(count, end), &words).with_eos_tokens(&ends);
        let vocabulary: TokEnv = Arc::new(Vocabulary(trie));
        let mut factory = ParserFactory::new_simple(&vocabulary)
            .map_err(|problem| refused("a grammar", problem))?;
        let limits = factory.quiet().limits_mut();
        limits.verbose_errors = false;
        limits.step_max_items = MAX_ITEMS_PER_MASK;
        limits.step_lexer_fuel = MAX_LEXER_FUEL_PER_MASK;
        Ok(Self(factory))
    }

    /// Compiles `spec` to a guide at the start of a reply.
    pub fn guide(&self, spec: &ReplySpec) -> Result<Guide> {
        let compile = |loose| self.parser(reply::grammar(spec, loose)?);
        // Schemas that are not strict are never refused, not even for their size.
        let work = || {
            compile(Loose::Enforced)
                .or_else(|_| compile(Loose::WithoutMultiples))
                .or_else(|_| compile(Loose::Ignored))
        };
        let parser = thread::scope(|scope| {
            let compiler =
                thread::Builder::new().stack_size(stack_for(spec)).spawn_scoped(scope, work);
            compiler
                .map_err(Error::Thread)?
                .join()
                .map_err(|_| refused("the grammar", "it panicked"))?
        })?;
        let mask_words = self.0.tok_env().tok_trie().vocab_size().div_ceil(32);
        Ok(Guide { matcher: Matcher::new(Ok(parser)), mask_words })
    }

    /// A new parser works out, with no limit on time or memory, which bytes can start each lexeme. A
    /// large `multipleOf` makes that take gigabytes, so the same search is first made here, with the
    /// limit of a mask.
    fn parser(&self, grammar: TopLevelGrammar) -> Result<TokenParser> {
        let (vocabulary, limits) = (self.0.tok_env().clone(), self.0.limits());
        let build = || {
            let (rules, lexemes) =
                GrammarInit::Serialized(grammar).to_internal(Some(vocabulary), limits.clone())?;
            let mut lexer = lexemes.to_regex_vec(&mut limits.clone())?;
            lexer.set_fuel(MAX_LEXER_FUEL_PER_MASK);
            let start = lexer.initial_state(&lexemes.all_lexemes());
            for byte in 0..=u8::MAX {
                lexer.transition(start, byte);
                ensure!(
                    !lexer.has_error(),
                    "it is too complex; a large `multipleOf` can cause this"
                );
            }
            self.0.create_parser_from_init_default(GrammarInit::Internal(rules, lexemes))
        };
        catch_unwind(AssertUnwindSafe(build)).map_err(|problem| refused("the grammar", problem))
    }
}

/// llguidance recurses along rules and references that name each other, without a limit. So it gets
/// a stack that the longest chain in the request could not overflow.
fn stack_for(spec: &ReplySpec) -> usize {
    const BASE: usize = 8 << 20;
    const PER_GRAMMAR_BYTE: usize = 1024;
    const PER_SCHEMA_BYTE: usize = 512;
    let of_schema = |schema: &Value| schema.to_string().len() * PER_SCHEMA_BYTE;
    let of_content = match spec.constraint.as_deref() {
        Some(Constraint::Grammar(source)) => source.len() * PER_GRAMMAR_BYTE,
        Some(Constraint::Json { schema, .. }) => of_schema(schema),
        _ => 0,
    };
    BASE + spec.tools.iter().map(|tool| of_schema(&tool.parameters)).fold(of_content, usize::max)
}

/// A grammar, and how far a reply has come in it.
pub struct Guide {
    matcher: Matcher,
    mask_words: usize,
}

impl Guide {
    /// Bit `t % 32` of word `t / 32` allows token `t`. End tokens are allowed where the reply is
    /// complete.
    pub fn mask(&mut self) -> Result<Vec<u32>> {
        let mask = self
            .matcher
            .compute_mask_or_eos()
            .map_err(|problem| refused("the grammar", problem))?;
        Ok(mask.as_slice()[..self.mask_words].into())
    }

    /// The mask, and then that after each of `drafts` for as long as the grammar allows them.
    pub fn masks_along(&mut self, drafts: &[u32]) -> Result<Vec<Vec<u32>>> {
        let (mut masks, mut ahead) = (vec![self.mask()?], None);
        for (index, &token) in drafts.iter().enumerate() {
            let word = masks[index].get(token as usize / 32);
            if word.is_none_or(|word| word >> (token % 32) & 1 == 0) {
                break;
            }
            // The reply may never go this way, so a failure here must leave no trace.
            let ahead = ahead.get_or_insert_with(|| self.clone());
            let Ok(mask) = ahead.advance(token).and_then(|()| ahead.mask()) else { break };
            masks.push(mask);
        }
        Ok(masks)
    }

    /// Moves past a token that the mask allowed.
    pub fn advance(&mut self, token: u32) -> Result<()> {
        self.matcher.consume_token(token).map_err(|problem| refused("the grammar", problem))
    }
}

impl Clone for Guide {
    /// A shallow copy would share a lock with the original.
    fn clone(&self) -> Self {
        Self { matcher: self.matcher.deep_clone(), mask_words: self.mask_words }
    }
}
