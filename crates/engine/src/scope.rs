//! Who may share cached prefixes.

use sha2::{Digest, Sha256};

/// Requests share pages of the KV cache only within one scope. A cache hit shows in a request's
/// token counts and its latency, so a client could otherwise test guesses at another's prompt.
///
/// The default is the one scope of a program that has a single user.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct CacheScope([u8; 32]);

impl CacheScope {
    /// The scope that `name` selects within this one. It is a SHA-256 digest of both, so no choice
    /// of names leads from one scope into another.
    pub fn child(self, name: impl AsRef<[u8]>) -> Self {
        Self(Sha256::new().chain_update(self.0).chain_update(name).finalize().into())
    }
}
