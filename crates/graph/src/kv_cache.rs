//! The paged KV cache of one layer, and its formats.

use std::str::FromStr;

use crate::{AttentionLayer, Element, Heads, PAGE_TOKENS, Precision, Tensor, TensorSpec};

/// The format of the KV cache in fast precision. Exact precision keeps it in f32.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum CacheType {
    /// Two bytes for each element.
    #[default]
    F16,
    /// One byte for each element, which nearly halves the cache and what attention reads.
    Q8_0,
}

impl FromStr for CacheType {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name.to_ascii_lowercase().as_str() {
            "f16" => Ok(Self::F16),
            "q8_0" => Ok(Self::Q8_0),
            _ => Err("it is f16 or q8_0"),
        }
    }
}

/// One layer's keys and values, in pages of [`PAGE_TOKENS`] positions.
///
/// Page `p` is the `p`-th equal part of each tensor. Each back end chooses the layout within a
/// page. Positions that no step has written may hold anything, NaN included.
///
/// Unless it is f32, a cache also stores a 32-bit scale for each head of each position, which the
/// head was divided by. In f16 that is the power of two that brings its largest element within
/// [`KvCache::EXPONENTS`]. In int8 it is the f32 that makes its largest element ±127, or NaN if an
/// element is not finite.
///
/// Keys have outlier channels, which would cost the other channels most of their eight bits. So with
/// an int8 cache, queries and keys get a Hadamard transform after RoPE, which spreads an outlier
/// over [`KvCache::hadamard_width`] elements and leaves the scores as they are.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs, reason = "the names say it")]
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

    /// The elements of a head that are transformed together: the largest power of two that divides
    /// its width.
    pub fn hadamard_width(heads: Heads) -> usize {
        1 << heads.dim.trailing_zeros()
    }

    /// What the elements of a cache of this type are, in this precision.
    pub fn element_for(cache_type: CacheType, precision: Precision) -> Element {
        match (precision, cache_type) {
            (Precision::Exact, _) => Element::F32,
            (Precision::Fast, CacheType::F16) => Element::F16,
            (Precision::Fast, CacheType::Q8_0) => Element::I8,
        }
    }

    /// The tensor that holds `pages` pages of keys, or of values.
    pub fn spec(heads: Heads, pages: usize, element: Element) -> TensorSpec {
        TensorSpec { element, len: pages.saturating_mul(Self::page_len(heads, element)) }
    }

    /// Elements in one page, scales included.
    pub fn page_len(heads: Heads, element: Element) -> usize {
        let scale = if element == Element::F32 { 0 } else { size_of::<f32>() / element.bytes() };
        PAGE_TOKENS * heads.key_value * (heads.dim + scale)
    }

    /// The type of its elements.
    pub fn element(&self) -> Element {
        self.keys.spec().element
    }
}

impl AttentionLayer {
    /// Whether both tensors of its cache have the same number of whole pages, in a format of this
    /// precision.
    pub(crate) fn cache_suits(&self, precision: Precision) -> bool {
        let (KvCache { keys, values }, element) = (&self.cache, self.cache.element());
        let elements =
            [CacheType::F16, CacheType::Q8_0].map(|it| KvCache::element_for(it, precision));
        elements.contains(&element)
            && (self.latent.is_none() || element != Element::I8)
            && [keys.spec(), values.spec()] == self.cache_specs(self.pages().max(1), element)
    }
}
