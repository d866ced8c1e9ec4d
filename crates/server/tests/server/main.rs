//! The server over real sockets, with a tiny Llama whose tokens are bytes.

mod completions;
mod connections;
mod fields;
mod harness;
mod health;
mod lifecycle;
mod messages;
mod mock_device;
mod pictures;
mod prompts;
mod refusals;
mod responses;
mod scopes;
mod stops;
mod structure;
