//! A model's reply, from token ids to reasoning, content and tool calls.
//!
//! A [`ReplyDecoder`] is the one pipeline from tokens to [`ReplyEvent`]s. A [`Dialect`] says which
//! markers a model puts around its reasoning and its tool calls, and a [`Guide`] constrains
//! sampling to a [`Form`]. All of them work on text in which those markers are spelled out, even
//! where they are control tokens.

mod decoder;
mod dialect;
mod event;
mod grammar;
mod splitter;
mod stop;
mod utf8;

pub use decoder::{MarkerTokens, ReplyDecoder};
pub use dialect::{CallStyle, Dialect, Thinking};
pub use event::{Finish, ReplyEvent};
pub use grammar::{Form, Grammars, Guide, Tool};
pub use splitter::Splitter;
pub use stop::StopStrings;
pub use utf8::Utf8Stream;
