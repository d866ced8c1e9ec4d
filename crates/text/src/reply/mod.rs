//! The structure within a model's reply: its reasoning, its text and its tool calls.
//!
//! A [`Dialect`] says how a model marks them. A [`Splitter`] takes a reply apart as it arrives, and
//! a [`Guide`] holds it to a [`Form`] while it is written. All three work on text, in which the
//! control tokens that serve as marks are spelled out.

mod dialect;
mod grammar;
mod splitter;

pub use dialect::{CallStyle, Dialect, Thinking};
pub use grammar::{Form, Grammars, Guide, Tool};
pub use splitter::{Call, Part, Splitter};
