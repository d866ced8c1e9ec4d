//! Causal attention over a paged KV cache.

#![allow(missing_docs, reason = "each op documents its operands in one formula")]

use crate::{
    Element, Norm, PAGE_TOKENS, Precision, Sequence, StateGroup, Tensor, TensorSpec, Value,
};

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

/// One layer's keys and values, in pages of [`PAGE_TOKENS`] positions.
///
/// Page `p` is the `p`-th equal part of each tensor. Each back end chooses the layout within a
/// page. Positions that no step has written may hold anything, NaN included.
///
/// An f16 cache also stores a 32-bit scale for each head of each position. It is the power of two
/// that the head was divided by, to bring its largest element within [`KvCache::EXPONENTS`].
#[derive(Clone, Debug, PartialEq)]
pub struct KvCache {
    pub keys: Tensor,
    pub values: Tensor,
}

impl KvCache {
    /// The range of binary exponents that a head's largest element may have when the head is
    /// rounded to f16. Typical heads are already in this range, so kernels can skip the scaling.
    pub const EXPONENTS: [i32; 2] = [-10, 14];

    /// A tiny head is scaled up by at most 2 to this power, so that sums of such scales fit in f32.
    pub const MAX_SCALE_EXPONENT: i32 = 60;

    /// The tensor that holds `pages` pages of keys, or of values.
    pub fn spec(heads: Heads, pages: usize, precision: Precision) -> TensorSpec {
        let element = match precision {
            Precision::Fast => Element::F16,
            Precision::Exact => Element::F32,
        };
        TensorSpec { element, len: pages.saturating_mul(Self::page_len(heads, element)) }
    }

    /// Elements in one page, scales included.
    pub fn page_len(heads: Heads, element: Element) -> usize {
        let scale = if element == Element::F16 { 2 } else { 0 };
        PAGE_TOKENS * heads.key_value * (heads.dim + scale)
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
        let element = self.cache.keys.spec().element.bytes();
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
