//! A tokenizer as GGUF metadata. What the format has no key for is kept under
//! `tokenizer.quantmill`, which other programs ignore.

mod read;
mod write;

use tokenizers::AddedToken;

pub(super) use self::read::{added_tokens, one_each};

// Values of `tokenizer.ggml.token_type`.
const NORMAL: i64 = 1;
pub(super) const UNKNOWN: i64 = 2;
pub(super) const CONTROL: i64 = 3;
const USER_DEFINED: i64 = 4;
const UNUSED: i64 = 5;
const BYTE: i64 = 6;

const NFC: &str = "tokenizer.ggml.normalizer.nfc";
const PREPEND_SCHEME: &str = "tokenizer.ggml.metaspace.prepend_scheme";
/// Every end token. llama.cpp does not read this list, but only the single ids.
const END_TOKENS: &str = "tokenizer.ggml.eos_token_ids";
const SUPPRESSED_TOKENS: &str = "tokenizer.ggml.suppress_tokens";
/// The name of the tokenizer model that is BPE on plain text, with SentencePiece's alphabet.
const GEMMA4: &str = "gemma4";
const TEMPLATE: &str = "tokenizer.chat_template";
/// These two are prefixes of keys, which a name follows.
const NAMED_TEMPLATE: &str = "tokenizer.chat_template.";
const NAMED_TOKEN: &str = "tokenizer.quantmill.named_token.";

/// Each token's name in templates, and its role in the key `tokenizer.ggml.ROLE_token_id`.
const ROLES: [(&str, &str); 7] = [
    ("bos_token", "bos"),
    ("eos_token", "eos"),
    ("unk_token", "unknown"),
    ("pad_token", "padding"),
    ("sep_token", "seperator"),
    ("cls_token", "cls"),
    ("mask_token", "mask"),
];

type Flag = fn(&mut AddedToken) -> &mut bool;

/// The flags of added tokens, each with the key that lists the ids for which it is set.
const FLAGS: [(&str, Flag); 4] = [
    ("tokenizer.quantmill.lstrip_token_ids", |token| &mut token.lstrip),
    ("tokenizer.quantmill.rstrip_token_ids", |token| &mut token.rstrip),
    ("tokenizer.quantmill.single_word_token_ids", |token| &mut token.single_word),
    ("tokenizer.quantmill.normalized_token_ids", |token| &mut token.normalized),
];

pub(super) fn id_key(role: &str) -> String {
    format!("tokenizer.ggml.{role}_token_id")
}
