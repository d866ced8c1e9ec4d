//! One module for each command.

pub mod bench;
pub mod check;
pub mod completions;
pub mod convert;
pub mod devices;
mod draft_flags;
pub mod draw;
pub mod embed;
pub mod inspect;
pub mod list;
pub mod perplexity;
mod picture_flags;
pub mod pull;
pub mod run;
mod sampling_flags;
pub mod serve;
mod size;
pub mod tokenize;
pub mod vae;
