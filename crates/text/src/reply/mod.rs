//! A model's reply, from token ids to reasoning, content and tool calls.
//!
//! A [`ReplyDecoder`] is the one pipeline from tokens to [`ReplyEvent`]s. A [`ChatFormat`] says
//! which markers a model puts around its reasoning and its tool calls, and a [`Guide`] constrains
//! sampling to a [`ReplySpec`]. All of them work on text in which those markers are spelled out,
//! even where they are control tokens.

mod chat_format;
mod decoder;
mod event;
mod grammar;
mod splitter;
mod stop;
mod utf8;

pub use chat_format::{ChatFormat, ReasoningTags, ToolCallFormat};
pub use decoder::{MarkerTokens, ReplyDecoder};
pub use event::{Finish, ReplyEvent};
pub use grammar::{GrammarCompiler, Guide, ReplySpec, Tool};
pub use splitter::Splitter;
pub use stop::StopStrings;
pub use utf8::Utf8Stream;
