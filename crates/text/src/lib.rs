//! Text to token ids and back. Internal to quantmill: use the `quantmill` crate.
//!
//! A [`Tokenizer`] comes from a checkpoint folder or from GGUF metadata. It renders a [`Chat`]
//! through a [`Template`] as transformers does. [`Tokenizer::prepare_chat`] first fits any valid
//! history to the template, and also gives a [`ReplySpec`], with which [`reply`] turns sampled
//! tokens into text, reasoning and tool calls, and constrains them.

#![forbid(unsafe_code)]

mod chat;
mod error;
mod grammar;
pub mod reply;
mod schema;
mod syntax;
mod template;
mod tokenizer;

pub use chat::{Chat, PictureRun, PictureText, Prompt};
pub use error::{Error, Result};
pub use reply::options::{Constraint, ReplyOptions, ToolChoice};
pub use reply::spec::ReplySpec;
pub use template::Template;
pub use tokenizer::{EncoderTokenizer, Infill, LengthLimit, Tokenizer, Truncation, TypedIds};
