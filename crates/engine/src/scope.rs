//! Isolates clients from each other in the prefix cache.

use sha2::{Digest, Sha256};

/// Requests share pages of the KV cache only within one scope. A cache hit shows in a request's
/// token counts and its latency, so a client could otherwise test guesses at another's prompt.
///
/// A program with a single user needs only the default scope.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct CacheScope([u8; 32]);

impl CacheScope {
    /// The scope called `name` within this one. It is a SHA-256 digest of both, so a client cannot
    /// reach another's scope by its choice of names.
    pub fn child(self, name: impl AsRef<[u8]>) -> Self {
        Self(Sha256::new().chain_update(self.0).chain_update(name).finalize().into())
    }
}
