//! Attention over a paged KV cache.
//!
//! An encoder keeps nothing between steps, so it gives all its layers one cache, which each of them
//! overwrites. Its sequences must then start at position 0.

#![allow(missing_docs, reason = "each op documents its operands in one formula")]

use std::ops::Range;

use crate::{AXES, Batch, Element, KvCache, Norm, Sequence, StateGroup, Tensor, TensorSpec, Value};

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
    /// For each pair, as a float, the axis whose coordinate it takes in place of the position. See
    /// [`Batch::coordinates`]. Anything but 1, 2 or 3 means axis 0.
    pub axes: Option<Tensor>,
}

/// How far ahead a row sees.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Mask {
    /// Up to its own position.
    #[default]
    Causal,
    /// Up to its [`Batch::last_visible`].
    ByRow,
}

impl Rope {
    /// Pairs of elements that rotate: a multiple of 4, up to half of a head.
    pub fn pairs(&self) -> usize {
        self.frequencies.spec().len
    }

    /// The axis that an element of [`Rope::axes`] names.
    pub fn axis(element: f32) -> usize {
        (1..AXES).find(|&axis| axis as f32 == element).unwrap_or(0)
    }
}

/// Multiplies a query by `1 + rate * ln(1 + position / period)`, where the division rounds down.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct QueryGrowth {
    pub rate: f32,
    pub period: usize,
}

impl QueryGrowth {
    /// The factor of a query at this position.
    pub fn factor(self, position: usize) -> f32 {
        1.0 + self.rate * ((position / self.period) as f32).ln_1p()
    }
}

/// Multi-head latent attention (MLA), in the absorbed form. A position's value is its latent,
/// `c = norm(values)`, which is a part of its key too. With `q` and `k` after RoPE, a head's score is
/// `scale * (q·k + latent_query·c)`, and its result is as wide as the latent.
///
/// Such a layer has one key head, is causal, and has none of the other options. Its cache holds `k`
/// as keys and `c` as values, and is never int8.
#[derive(Clone, Debug, PartialEq)]
pub struct Latent {
    /// Its weight is as wide as the latent: a multiple of 64, up to [`Heads::MAX_DIM`].
    pub norm: Norm,
}

impl Latent {
    /// The width of `q` and `k`: [`Heads::dim`]. RoPE rotates all of it.
    pub const ROPE_DIM: usize = 64;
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
    pub mask: Mask,
    /// The sliding window: how many positions a row sees up to its own, which is included.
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
    pub query_growth: Option<QueryGrowth>,
    pub latent: Option<Latent>,
}

impl AttentionLayer {
    /// Causal attention with the scale `1 / sqrt(dim)`, and none of the options.
    pub fn new(heads: Heads, rope: Rope, cache: KvCache) -> Self {
        Self {
            heads,
            query_norm: None,
            key_norm: None,
            norm_after_rope: false,
            value_norm: None,
            rope,
            cache,
            mask: Mask::Causal,
            window: None,
            scale: (heads.dim as f32).sqrt().recip(),
            softcap: None,
            sinks: None,
            output_gate: false,
            query_growth: None,
            latent: None,
        }
    }

    /// The distance from one query head to the next in a row of queries.
    pub fn query_stride(&self) -> usize {
        self.heads.dim * (1 + usize::from(self.output_gate))
    }

    /// Its heads, with the width of a value.
    pub fn value_heads(&self) -> Heads {
        let dim = self.latent.as_ref().map_or(self.heads.dim, |it| it.norm.weight.spec().len);
        Heads { dim, ..self.heads }
    }

    /// The tensors that hold this many pages of its keys, and of its values.
    pub fn cache_specs(&self, pages: usize, element: Element) -> [TensorSpec; 2] {
        [self.heads, self.value_heads()].map(|heads| KvCache::spec(heads, pages, element))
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

    /// The positions that one row of a sequence sees.
    pub fn visible(&self, batch: &Batch, sequence: &Sequence, row: usize) -> Range<usize> {
        let position = sequence.position_of(row);
        let last = match self.mask {
            Mask::Causal => position,
            Mask::ByRow => batch.last_visible_of(sequence, row),
        };
        self.first_visible(position)..last + 1
    }

    /// The group that its KV cache belongs to.
    pub fn state_group(&self) -> StateGroup {
        StateGroup { window: self.window }
    }

    /// The minimum bytes that one sequence reads from the KV cache, and its floating-point
    /// operations.
    pub fn work(&self, batch: &Batch, sequence: &Sequence) -> (usize, usize) {
        let Heads { query, key_value, dim } = self.heads;
        let read = sequence.end() - self.first_visible(sequence.position);
        let seen = sequence.rows.clone().map(|row| self.visible(batch, sequence, row).len());
        let (element, value_dim) = (self.cache.element().bytes(), self.value_heads().dim);
        let products = dim + value_dim * (1 + usize::from(self.latent.is_some()));
        (read * key_value * (dim + value_dim) * element, 2 * seen.sum::<usize>() * query * products)
    }
}

/// Applies the head norms and RoPE to queries and keys, writes keys and values to the KV cache,
/// then computes `softmax(scale * q kᵀ) v` over the positions that each row sees.
#[derive(Clone, Debug, PartialEq)]
pub struct Attention {
    /// Rows of [`crate::Rows::Tokens`], or in a layer that shares a KV cache, of
    /// [`crate::Rows::Outputs`]. An output row then attends from the position of its token, so the
    /// layer must be causal and its RoPE without axes.
    pub queries: Value,
    /// The step's keys, then its values. Both may be the same value. A layer without them shares
    /// the KV cache of an earlier layer, which has already written this step's positions.
    pub keys_values: Option<[Value; 2]>,
    /// In a layer with a [`Latent`]: for each query head, the part that multiplies the latent.
    pub latent_queries: Option<Value>,
    pub layer: AttentionLayer,
    /// The index of its [`StateGroup`], and so of the page table that it uses.
    pub group: usize,
    pub output: Value,
}
