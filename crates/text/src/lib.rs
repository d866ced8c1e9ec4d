//! Text to token ids and back. Internal to quantmill: use the `quantmill` crate.
//!
//! A [`Tokenizer`] comes from a checkpoint folder or from GGUF metadata. It renders a [`Chat`]
//! through a [`Template`] as transformers does. [`reply`] turns sampled tokens into text, reasoning
//! and tool calls, and constrains them to a schema.

#![forbid(unsafe_code)]

mod chat;
mod error;
mod options;
pub mod reply;
mod seam;
mod template;
mod tokenizer;

pub use chat::{Chat, Prompt};
pub use error::{Error, Result};
pub use options::{Constraint, ReplyOptions, ToolChoice};
pub use seam::ReplySpec;
pub use template::Template;
pub use tokenizer::{Infill, Tokenizer};
