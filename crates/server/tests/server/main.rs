//! The server over real sockets, with a tiny Llama whose tokens are bytes.

mod answers;
mod lifecycle;
mod puppet;
mod refusals;
mod rig;
mod scopes;
mod stops;
mod structure;
