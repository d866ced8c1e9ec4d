//! A model's reply, from token ids to reasoning, content and tool calls.
//!
//! A [`ReplySpec`](crate::ReplySpec) says what a reply may consist of. Its [`ReplyDecoder`] is the
//! one pipeline from tokens to [`ReplyEvent`]s, and its [`Guide`] constrains sampling. Both work on
//! text in which the markers of the [`ChatFormat`] are spelled out, even where they are control
//! tokens.

mod calls;
mod decoder;
mod event;
mod harmony;
mod literal;
pub(crate) mod options;
pub(crate) mod spec;
mod splitter;
mod stop;
mod tagged;
mod utf8;

pub use decoder::{MarkerTokens, ReplyDecoder};
pub use event::{Finish, ReplyEvent};
pub use splitter::Splitter;
pub use stop::StopStrings;
pub use utf8::Utf8Stream;

pub use crate::grammar::{GrammarCompiler, Guide};
pub use crate::syntax::ChatFormat;
