//! Norms as launches of their own. Most are fused into the GEMM that follows them.

use bytemuck::{Pod, Zeroable};
use quantmill_graph::{Op, Result, Value};

use super::{Extent, LaunchHeader, Lowering};
use crate::driver::Address;
use crate::kernel::Kernel;

/// Mirrors `NormKind` in kernels/norm.cuh, which has the formulas.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum NormKind {
    #[default]
    None,
    Rms,
    Post,
    Layer,
}

impl NormKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::None => "NO_NORM",
            Self::Rms => "RMS_NORM",
            Self::Post => "POST_NORM",
            Self::Layer => "LAYER_NORM",
        }
    }
}

/// Mirrors `RowNorm` in kernels/norm.cuh.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct RowNorm {
    input: Address,
    pub base: Address,
    weight: Address,
    bias: Address,
    scale: Address,
    epsilon: f32,
    /// The length of the runs that are normalised.
    pub columns: u32,
}

impl RowNorm {
    /// Its kind as a GEMM's prologue, which is never a plain RMS norm.
    pub fn kind(self) -> NormKind {
        match (self.columns, self.base) {
            (0, _) => NormKind::None,
            (_, 0) => NormKind::Layer,
            _ => NormKind::Post,
        }
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Args {
    header: LaunchHeader,
    norm: RowNorm,
    output: Address,
    runs: u64,
}

pub fn kernel(columns: usize, kind: NormKind) -> Kernel {
    let vector_width = if columns.is_multiple_of(4) { 4 } else { 1 };
    let warp_loads = columns.div_ceil(32 * vector_width);
    let warps = warp_loads.div_ceil(2).next_power_of_two().min(16);
    (Kernel::new::<Args>("norm", warps).define("VECTOR_WIDTH", vector_width))
        .define("ROUNDS", warp_loads.div_ceil(warps))
        .define("NORM", kind.name())
}

impl Lowering<'_> {
    /// A norm op in terms of device addresses. Any other op gives [`NormKind::None`].
    pub(super) fn norm_of(&self, op: &Op) -> Result<(NormKind, RowNorm)> {
        let rms = |input: &Value, norm: &quantmill_graph::Norm| -> Result<_> {
            Ok(RowNorm {
                input: self.value(*input)?,
                weight: self.tensor(&norm.weight)?,
                epsilon: norm.epsilon,
                columns: norm.weight.spec().len as u32,
                ..RowNorm::default()
            })
        };
        Ok(match op {
            Op::Norm { input, norm, .. } => (NormKind::Rms, rms(input, norm)?),
            Op::PostNorm { branch, norm, base, scale, .. } => {
                let (base, scale) = (self.value(*base)?, self.optional(scale.as_ref())?);
                (NormKind::Post, RowNorm { base, scale, ..rms(branch, norm)? })
            }
            Op::LayerNorm { input, norm, .. } => {
                let norm = RowNorm {
                    input: self.value(*input)?,
                    weight: self.optional(norm.weight.as_ref())?,
                    bias: self.optional(norm.bias.as_ref())?,
                    epsilon: norm.epsilon,
                    columns: self.width(*input) as u32,
                    ..RowNorm::default()
                };
                (NormKind::Layer, norm)
            }
            _ => Default::default(),
        })
    }

    pub(super) fn norm(&mut self, op: &Op, output: Value, extent: Extent) -> Result<()> {
        let (kind, norm) = self.norm_of(op)?;
        let (width, columns) = (self.width(output), norm.columns as usize);
        let runs = width / columns;
        let args =
            Args { header: extent.header, norm, output: self.value(output)?, runs: runs as u64 };
        let bytes = 4 * extent.rows * width * (2 + usize::from(kind == NormKind::Post));
        let launch = self.launch(kernel(columns, kind), [extent.rows * runs, 1, 1], args);
        launch.work(&columns.to_string(), bytes, 0);
        Ok(())
    }
}
