//! The most that a file may hold. Each limit is far above any real file, and low enough that a
//! file at the limit is read within 4 GiB. docs/limits.md lists them.

use crate::Problem;

/// One bound, and what it counts.
#[derive(Clone, Copy)]
pub struct Limit(&'static str, pub usize);

pub const GGUF_HEADER: Limit = Limit("bytes of header", 128 << 20);
pub const GGUF_KEYS: Limit = Limit("keys", 1 << 16);
pub const GGUF_LIST: Limit = Limit("items in a list", 1 << 24);
pub const GGUF_NESTING: Limit = Limit("levels of nested lists", 8);
pub const JSON: Limit = Limit("bytes of JSON", 16 << 20);
pub const TEXT: Limit = Limit("bytes of text", 256 << 20);
pub const NPY_HEADER: Limit = Limit("bytes of header", 1 << 16);
pub const TENSORS: Limit = Limit("tensors", 1 << 20);
pub const NAME: Limit = Limit("bytes in a tensor's name", 512);

impl Limit {
    /// Returns `found`, or an error if it exceeds the limit.
    pub fn check(self, found: usize) -> Result<usize, Problem> {
        let Self(what, limit) = self;
        if found <= limit { Ok(found) } else { Err(Problem::PastLimit { what, found, limit }) }
    }
}
