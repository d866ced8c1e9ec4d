//! The server over real sockets, with a tiny Llama whose tokens are bytes.

mod completions;
mod harness;
mod lifecycle;
mod mock_device;
mod refusals;
mod scopes;
mod stops;
mod structure;
