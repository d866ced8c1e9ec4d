//! Text to token ids and back. Internal to quantmill: use the `quantmill` crate.
//!
//! A [`Tokenizer`] comes from a checkpoint folder or from GGUF metadata. It renders a [`Chat`]
//! through a [`Template`] as transformers does, and gives each token's bytes, which a
//! [`Utf8Stream`] releases in whole characters. [`reply`] finds and enforces structure in them.

#![forbid(unsafe_code)]

mod chat;
mod error;
pub mod reply;
mod stream;
mod template;
mod tokenizer;

pub use chat::{Chat, Prompt};
pub use error::{Error, Result};
pub use stream::Utf8Stream;
pub use template::Template;
pub use tokenizer::Tokenizer;
