//! Gated DeltaNet, the linear attention of Qwen3.5 and Qwen3-Next.

#![allow(missing_docs, reason = "each op documents its operands in one formula")]

use crate::{Norm, Tensor, TensorSpec, Value};

/// Mixes the rows of each sequence in order. Each value head keeps a square state `S`, which is
/// zero before position 0. With `q` and `k` from the head's [key head](DeltaHeads::key_head_of):
///
/// ```text
/// [q | k | v] = silu(convolution(qkv))
/// q = q / sqrt(sum(q²) + L2_EPSILON) / sqrt(DIM)
/// k = k / sqrt(sum(k²) + L2_EPSILON)
/// S = exp(decay_rate * softplus(alpha + decay_bias)) * S
/// S = S + k (sigmoid(beta) * (v - Sᵀk))ᵀ
/// output = norm(Sᵀq) * silu(gate)
/// ```
///
/// A sequence's state comes from one slot and goes to another: see [`crate::StateSlots`].
#[derive(Clone, Debug, PartialEq)]
pub struct DeltaNet {
    /// All query heads, then all key heads, then all value heads.
    pub qkv: Value,
    /// As wide as the value heads.
    pub gate: Value,
    /// This and `alpha` have one element for each value head.
    pub beta: Value,
    pub alpha: Value,
    pub layer: DeltaNetLayer,
    pub output: Value,
}

/// What is fixed about one DeltaNet layer.
#[derive(Clone, Debug, PartialEq)]
pub struct DeltaNetLayer {
    pub heads: DeltaHeads,
    /// A causal filter for each channel of `qkv`, as `[channel][tap]`. The last of the
    /// [`DeltaNet::TAPS`] multiplies the row's own element, and rows before position 0 are zero.
    pub convolution: Tensor,
    /// One negative number for each value head: `-exp(A_log)`.
    pub decay_rate: Tensor,
    /// One for each value head: `dt_bias`.
    pub decay_bias: Tensor,
    /// Applied to each head's result.
    pub norm: Norm,
    /// Slot `s` is its `s`-th equal part, and each back end chooses the layout within a slot. A
    /// slot that no step has written may hold anything, NaN included.
    pub state: Tensor,
}

/// The heads of a DeltaNet layer. All are [`DeltaNet::DIM`] wide.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DeltaHeads {
    /// Key heads. There are as many query heads.
    pub key: usize,
    /// A multiple of `key`.
    pub value: usize,
    /// Whether value heads take the key heads in turn, as in GGUF files of Qwen3.5. Otherwise
    /// neighbouring value heads share one.
    pub tiled: bool,
}

impl DeltaNet {
    /// The width of every head.
    pub const DIM: usize = 128;
    /// The rows that the convolution sees, its own included.
    pub const TAPS: usize = 4;
    /// Keeps the L2 norms of queries and keys from dividing by zero.
    pub const L2_EPSILON: f32 = 1e-6;
    /// The floats that one value head has in a slot: `S`, and the earlier rows that the convolution
    /// needs of its query, key and value. Value heads that share a key head each keep a copy of those
    /// rows, so that every head can be updated in place, independently of the others.
    pub const HEAD_STATE_LEN: usize = Self::DIM * Self::DIM + (Self::TAPS - 1) * 3 * Self::DIM;
}

impl DeltaHeads {
    /// The key head, and query head, that a value head reads.
    pub fn key_head_of(self, value_head: usize) -> usize {
        if self.tiled { value_head % self.key } else { value_head / (self.value / self.key) }
    }

    /// The width of [`DeltaNet::qkv`].
    pub fn channels(self) -> usize {
        (2 * self.key + self.value) * DeltaNet::DIM
    }

    /// The tensor that holds a layer's state for this many slots. It is f32 in both precisions.
    pub fn state_spec(self, slots: usize) -> TensorSpec {
        TensorSpec::floats(slots.saturating_mul(self.value * DeltaNet::HEAD_STATE_LEN))
    }
}

impl DeltaNetLayer {
    /// Slots in its state.
    pub fn slots(&self) -> usize {
        self.state.spec().len / self.heads.state_spec(1).len
    }
}
