//! Causal attention over a paged KV cache.

#![allow(missing_docs, reason = "each op documents its operands in one formula")]

use crate::{KvCache, Norm, Sequence, StateGroup, Tensor, TensorSpec, Value};

/// How attention's rows divide into heads. Query head `h` reads key head `h / group()`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Heads {
    pub query: usize,
    pub key_value: usize,
    /// The width of one head. See [`Heads::supports_dim`].
    pub dim: usize,
}

impl Heads {
    /// The widest head.
    pub const MAX_DIM: usize = 512;

    /// Whether there are kernels for heads of this width: a multiple of 16 up to 256, or 512.
    pub fn supports_dim(dim: usize) -> bool {
        dim == Self::MAX_DIM || dim.is_multiple_of(16) && (16..=256).contains(&dim)
    }

    /// Query heads that share one key head.
    pub fn group(self) -> usize {
        self.query / self.key_value
    }
}

/// With `n` frequencies, rotates elements `i` and `i + n` of a head by `position * frequencies[i]`, a
/// product taken in f32, and multiplies both by `magnitude`. Elements from `2 * n` on stay as they are.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    pub frequencies: Tensor,
    pub magnitude: f32,
}

impl Rope {
    /// Pairs of elements that rotate: a multiple of 4, up to half of a head.
    pub fn pairs(&self) -> usize {
        self.frequencies.spec().len
    }
}

/// What is fixed about one layer's attention.
#[derive(Clone, Debug, PartialEq)]
pub struct AttentionLayer {
    pub heads: Heads,
    /// Applied to each query head.
    pub query_norm: Option<Norm>,
    /// Applied to each key head.
    pub key_norm: Option<Norm>,
    /// Whether the two norms are applied after RoPE, not before it.
    pub norm_after_rope: bool,
    /// The epsilon of an RMS norm without a weight, which is applied to each value head.
    pub value_norm: Option<f32>,
    pub rope: Rope,
    pub cache: KvCache,
    /// The sliding window: how many positions a row attends to, its own included.
    pub window: Option<usize>,
    /// Multiplies the scores.
    pub scale: f32,
    /// Scores then become `softcap * tanh(score / softcap)`.
    pub softcap: Option<f32>,
    /// Attention sinks: for each query head, one more score in the softmax, which has no value. It
    /// is neither scaled nor softcapped.
    pub sinks: Option<Tensor>,
    /// Whether each query head is followed by a gate of the same width. The head's result is then
    /// multiplied by `sigmoid(gate)`, element by element.
    pub output_gate: bool,
}

impl AttentionLayer {
    /// The distance from one query head to the next in a row of queries.
    pub fn query_stride(&self) -> usize {
        self.heads.dim * (1 + usize::from(self.output_gate))
    }

    /// Pages in its cache.
    pub fn pages(&self) -> usize {
        let TensorSpec { element, len } = self.cache.keys.spec();
        len / KvCache::page_len(self.heads, element)
    }

    /// The first position that a row at `position` sees.
    pub fn first_visible(&self, position: usize) -> usize {
        self.state_group().first_visible(position)
    }

    /// The group that its KV cache belongs to.
    pub fn state_group(&self) -> StateGroup {
        StateGroup { window: self.window }
    }

    /// The minimum bytes that one sequence reads from the KV cache, and its floating-point
    /// operations.
    pub fn work(&self, sequence: &Sequence) -> (usize, usize) {
        let Heads { query, key_value, dim } = self.heads;
        let read = sequence.end() - self.first_visible(sequence.position);
        let seen = (sequence.position..sequence.end()).map(|at| at + 1 - self.first_visible(at));
        let element = self.cache.element().bytes();
        (2 * read * key_value * dim * element, 4 * seen.sum::<usize>() * query * dim)
    }
}

/// Applies the head norms and RoPE to queries and keys, writes keys and values to the KV cache,
/// then computes `softmax(scale * q kᵀ) v` over the positions that each row sees.
#[derive(Clone, Debug, PartialEq)]
pub struct Attention {
    /// Rows of [`crate::Rows::Tokens`], or in a layer that shares a KV cache, of
    /// [`crate::Rows::Outputs`]. An output row then attends from the position of its token.
    pub queries: Value,
    /// The step's keys, then its values. Both may be the same value. A layer without them shares
    /// the KV cache of an earlier layer, which has already written this step's positions.
    pub keys_values: Option<[Value; 2]>,
    pub layer: AttentionLayer,
    /// The index of its [`StateGroup`], and so of the page table that it uses.
    pub group: usize,
    pub output: Value,
}
