//! LoRA adapters. Each row of a batch chooses its own.

use quantmill_quant::Shape;

use crate::{Batch, Rows, Tensor};

/// The adapter id of a row that takes the base model alone.
pub const NO_ADAPTER: u32 = u32::MAX;

/// The LoRA factors of all adapters for one weight: `down` is A and `up` is B. For a row `x` with
/// adapter `a`, `(x down[a]ᵀ) up[a]` is added to the result. A stack of experts has factors for
/// each expert.
///
/// An adapter's scale is folded into `up`. An adapter that has a lower rank, or that does not
/// target this weight, is padded with zeros.
#[derive(Clone, Debug, PartialEq)]
pub struct Lora {
    /// Floats, `[adapter][expert][rank][column]`.
    pub down: Tensor,
    /// Floats, `[adapter][expert][rank][row]`.
    pub up: Tensor,
    /// A multiple of [`Lora::RANK_STEP`], up to [`Lora::MAX_RANK`].
    pub rank: usize,
}

impl Lora {
    /// Ranks are padded to a multiple of this.
    pub const RANK_STEP: usize = 8;
    /// The highest rank.
    pub const MAX_RANK: usize = 512;

    /// How many adapters it holds for a weight of this shape.
    pub fn adapters(&self, shape: Shape) -> usize {
        self.down.spec().len / (shape.stack * self.rank * shape.columns)
    }
}

impl Batch {
    /// Whether any row has an adapter. If none has, back ends skip all LoRA work.
    pub fn has_adapters(&self) -> bool {
        self.adapters.iter().any(|&adapter| adapter != NO_ADAPTER)
    }

    /// The adapter of one of a value's rows.
    pub fn adapter(&self, rows: Rows, row: usize) -> Option<usize> {
        let token = self.token_of(rows, row)?;
        self.adapters.get(token).filter(|&&id| id != NO_ADAPTER).map(|&id| id as usize)
    }
}
