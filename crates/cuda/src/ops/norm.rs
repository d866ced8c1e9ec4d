//! Norms as launches of their own. Most are fused into the GEMM that follows them.

use bytemuck::{Pod, Zeroable};
use quantmill_graph::{Op, Result, Value};

use super::{Extent, LaunchHeader, Lowering};
use crate::driver::Address;
use crate::kernel::Kernel;

/// How many runs share a block where each takes only a warp.
const SHORT_RUNS: usize = 16;

/// Mirrors `NormKind` in kernels/norm.cuh, which has the formulas.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NormKind {
    None,
    Rms,
    Post,
    Layer,
    Gated,
    GateOnly,
}

impl NormKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::None => "NO_NORM",
            Self::Rms => "RMS_NORM",
            Self::Post => "POST_NORM",
            Self::Layer => "LAYER_NORM",
            Self::Gated => "GATED_NORM",
            Self::GateOnly => "GATE_ONLY",
        }
    }
}

/// Mirrors `RowNorm` in kernels/norm.cuh.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct RowNorm {
    input: Address,
    base: Address,
    weight: Address,
    bias: Address,
    scale: Address,
    epsilon: f32,
    /// The length of the runs that are normalised.
    pub columns: u32,
    /// A [`NormKind`].
    pub kind: u64,
}

impl RowNorm {
    /// The RMS norm of `input * silu(gate)`, over runs of `columns`.
    pub fn gated([input, gate, weight]: [Address; 3], epsilon: f32, columns: usize) -> Self {
        let (columns, kind) = (columns as u32, NormKind::Gated as u64);
        Self { input, base: gate, weight, epsilon, columns, kind, ..Self::default() }
    }

    /// `activation(gate) * up`, or with a null `up` the activation alone.
    pub fn gate_only(gate: Address, up: Address) -> Self {
        Self { input: gate, base: up, kind: NormKind::GateOnly as u64, ..Self::default() }
    }

    pub fn kind(self) -> NormKind {
        use NormKind::*;
        [None, Rms, Post, Layer, Gated, GateOnly][self.kind as usize]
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

/// The kernel, and the runs that a block takes.
pub fn kernel(columns: usize, kind: NormKind) -> (Kernel, usize) {
    let vector_width = if columns.is_multiple_of(4) { 4 } else { 1 };
    let warp_loads = columns.div_ceil(32 * vector_width);
    let run_warps = warp_loads.div_ceil(2).next_power_of_two().min(16);
    let runs = if run_warps == 1 { SHORT_RUNS } else { 1 };
    let kernel = (Kernel::new::<Args>("norm", runs * run_warps).define("RUN_WARPS", run_warps))
        .define("VECTOR_WIDTH", vector_width)
        .define("ROUNDS", warp_loads.div_ceil(run_warps))
        .define("NORM", kind.name());
    (kernel, runs)
}

impl Lowering<'_> {
    /// A norm op in terms of device addresses. Any other op gives the default.
    pub(super) fn norm_of(&self, op: &Op) -> Result<RowNorm> {
        let rms = |input: &Value, norm: &quantmill_graph::Norm| -> Result<_> {
            Ok(RowNorm {
                input: self.value(*input)?,
                weight: self.tensor(&norm.weight)?,
                epsilon: norm.epsilon,
                columns: norm.weight.spec().len as u32,
                kind: NormKind::Rms as u64,
                ..RowNorm::default()
            })
        };
        Ok(match op {
            Op::Norm { input, norm, .. } => rms(input, norm)?,
            Op::PostNorm { branch, norm, base, scale, .. } => {
                let (base, scale) = (self.value(*base)?, self.optional(scale.as_ref())?);
                RowNorm { base, scale, kind: NormKind::Post as u64, ..rms(branch, norm)? }
            }
            Op::LayerNorm { input, norm, .. } => RowNorm {
                kind: NormKind::Layer as u64,
                input: self.value(*input)?,
                weight: self.optional(norm.weight.as_ref())?,
                bias: self.optional(norm.bias.as_ref())?,
                epsilon: norm.epsilon,
                columns: self.width(*input) as u32,
                ..RowNorm::default()
            },
            _ => Default::default(),
        })
    }

    pub(super) fn norm(&mut self, op: &Op, output: Value, extent: Extent) -> Result<()> {
        self.launch_norm(self.norm_of(op)?, output, extent)
    }

    pub(super) fn launch_norm(
        &mut self,
        norm: RowNorm,
        output: Value,
        extent: Extent,
    ) -> Result<()> {
        let (width, columns) = (self.width(output), norm.columns as usize);
        let runs = width / columns;
        let args =
            Args { header: extent.header, norm, output: self.value(output)?, runs: runs as u64 };
        let bytes = 4 * extent.rows * width * (2 + usize::from(norm.base != 0));
        let (kernel, block_runs) = kernel(columns, norm.kind());
        let launch = self.launch(kernel, [(extent.rows * runs).div_ceil(block_runs), 1, 1], args);
        launch.work(&columns.to_string(), bytes, 0);
        Ok(())
    }
}
