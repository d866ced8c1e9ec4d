//! Mamba-2 and LFM's short convolution, which both start with a causal convolution of each channel.
//!
//! A sequence's state comes from one slot and goes to another: see [`crate::StateSlots`]. Slot `s`
//! is the `s`-th equal part of `state`, and each back end chooses the layout within a slot. A slot
//! that no step has written may hold anything, NaN included.

#![allow(missing_docs, reason = "each op documents its operands in one formula")]

use crate::{Norm, Tensor, Value};

/// A filter and a bias for each channel. The last tap multiplies the row's own element, and rows
/// before position 0 are zero.
#[derive(Clone, Debug, PartialEq)]
pub struct CausalConvolution {
    /// As `[channel][tap]`.
    pub filters: Tensor,
    pub bias: Option<Tensor>,
    /// From 2 to [`CausalConvolution::MAX_TAPS`].
    pub taps: usize,
}

impl CausalConvolution {
    /// The most rows that a filter sees, its own included.
    pub const MAX_TAPS: usize = 8;

    /// A multiple of 16.
    pub fn channels(&self) -> usize {
        self.filters.spec().len / self.taps
    }

    /// The floats of the earlier rows that it needs.
    pub fn history_len(&self) -> usize {
        (self.taps - 1) * self.channels()
    }
}

/// With `[B | C | u] = input`, `output = C * convolution(B * u)`, element by element.
#[derive(Clone, Debug, PartialEq)]
pub struct ShortConvolution {
    pub input: Value,
    pub convolution: CausalConvolution,
    /// A slot has [`CausalConvolution::history_len`] floats.
    pub state: Tensor,
    pub output: Value,
}

/// Mixes the rows of each sequence in order. Each head keeps a state `S` of `dim` by
/// [`Mamba::STATE_DIM`], which is zero before position 0. With `B` and `C` from the head's group:
///
/// ```text
/// [u | B | C] = silu(convolution(ubc))
/// d = softplus(time_step + time_step_bias)
/// S = exp(decay_rate * d) * S + d * u Bᵀ
/// output = norm((S C + skip * u) * silu(gate))
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct Mamba {
    /// As wide as the heads.
    pub gate: Value,
    /// All heads, then each group's `B`, then each group's `C`.
    pub ubc: Value,
    /// One element for each head.
    pub time_step: Value,
    pub layer: MambaLayer,
    pub output: Value,
}

/// What is fixed about one Mamba-2 layer.
#[derive(Clone, Debug, PartialEq)]
pub struct MambaLayer {
    pub heads: MambaHeads,
    /// It has [`Mamba::TAPS`].
    pub convolution: CausalConvolution,
    /// One negative number for each head: `-exp(A_log)`.
    pub decay_rate: Tensor,
    /// One for each head: `dt_bias`.
    pub time_step_bias: Tensor,
    /// One for each head: `D`.
    pub skip: Tensor,
    /// The mean square is taken over each group's heads. The weight is as wide as all heads.
    pub norm: Norm,
    /// A slot has [`MambaHeads::slot_len`] floats.
    pub state: Tensor,
}

/// The heads of a Mamba-2 layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MambaHeads {
    pub count: usize,
    /// The width of one head: a multiple of 16, up to [`Mamba::MAX_DIM`].
    pub dim: usize,
    /// It divides `count`. Neighbouring heads share a group.
    pub groups: usize,
}

impl Mamba {
    /// The width of `B` and of `C`.
    pub const STATE_DIM: usize = 128;
    /// The widest head.
    pub const MAX_DIM: usize = 128;
    /// The rows that the convolution sees, its own included.
    pub const TAPS: usize = 4;
}

impl MambaHeads {
    /// Whether there are kernels for these heads.
    pub fn is_supported(self) -> bool {
        let grouped = self.count > 0 && self.count.is_multiple_of(self.groups);
        grouped && self.dim.is_multiple_of(16) && (16..=Mamba::MAX_DIM).contains(&self.dim)
    }

    /// The width of all heads.
    pub fn width(self) -> usize {
        self.count * self.dim
    }

    /// The heads that share one `B` and one `C`.
    pub fn group_size(self) -> usize {
        self.count / self.groups
    }

    /// The width of [`Mamba::ubc`].
    pub fn channels(self) -> usize {
        self.width() + 2 * self.groups * Mamba::STATE_DIM
    }

    /// The floats that one head has in a slot: `S`, and the earlier rows that the convolution needs
    /// of its `u`, `B` and `C`. That leaves room for each head of a group to keep its own copy of
    /// the group's rows, and so to be updated in place, independently of the others.
    pub fn head_state_len(self) -> usize {
        self.dim * Mamba::STATE_DIM + (Mamba::TAPS - 1) * (self.dim + 2 * Mamba::STATE_DIM)
    }

    /// The floats in a slot. They are f32 in both precisions.
    pub fn slot_len(self) -> usize {
        self.count * self.head_state_len()
    }

    /// The work of one row. An element of `S` takes the decay and two FMAs.
    pub fn row_flops(self) -> usize {
        5 * self.width() * Mamba::STATE_DIM
    }
}
