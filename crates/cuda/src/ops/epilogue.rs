//! GEMM epilogues, and the kernel that applies one after a split-K reduction. That kernel also runs
//! the gate, add, activation and softcap ops when they are not fused into a GEMM.

use std::mem::offset_of;

use bytemuck::{Pod, Zeroable};
use quantmill_graph::{Activation, Residual, Result, Value};

use super::prepack::{Prepack, Prepacker};
use super::{Extent, LaunchHeader, Lowering, MAX_PROJECTIONS};
use crate::driver::Address;
use crate::kernel::Kernel;

/// What a GEMM does with its projections, in terms of device addresses. It mirrors `Epilogue` in
/// kernels/common.cuh.
#[derive(Clone, Copy, Debug)]
pub enum Epilogue {
    Separate,
    Gate,
    Add {
        residual: Address,
        scale: f32,
        /// If not null, they take the place of `scale`.
        column_scales: Address,
    },
    Activate,
    /// Only the stand-alone epilogue kernel has this one.
    Softcap(f32),
}

impl Epilogue {
    pub fn name(self) -> &'static str {
        match self {
            Self::Separate => "SEPARATE",
            Self::Gate => "GATE",
            Self::Add { .. } => "ADD",
            Self::Activate => "ACTIVATE",
            Self::Softcap(_) => "SOFTCAP",
        }
    }

    /// The residual's address, or null, and the branch's scale or the softcap.
    pub fn residual(self) -> (Address, f32) {
        match self {
            Self::Add { residual, scale, .. } => (residual, scale),
            Self::Softcap(softcap) => (0, softcap),
            _ => (0, 1.0),
        }
    }

    pub fn column_scales(self) -> Address {
        if let Self::Add { column_scales, .. } = self { column_scales } else { 0 }
    }
}

/// Mirrors `Operand` in kernels/epilogue.cuh: one projection's partial results, bias and output.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Operand {
    pub partials: Address,
    pub bias: Address,
    pub output: Address,
    pub width: u64,
}

/// Mirrors `Reduction` in kernels/epilogue.cuh.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Reduction {
    operands: [Operand; MAX_PROJECTIONS],
    residual: Address,
    column_scales: Address,
    split_stride: u64,
    branch_scale: f32,
    top_k: u32,
}

impl Reduction {
    pub fn new(operands: &[Operand], epilogue: Epilogue, partials: SplitK) -> Self {
        let (residual, branch_scale) = epilogue.residual();
        Self {
            operands: std::array::from_fn(|index| operands.get(index).copied().unwrap_or_default()),
            residual,
            column_scales: epilogue.column_scales(),
            split_stride: partials.stride as u64,
            branch_scale,
            top_k: partials.top_k as u32,
        }
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Args {
    header: LaunchHeader,
    reduction: Reduction,
    up_row_gap: u64,
    prepack: Prepack,
}

const PREPACKER: Prepacker = Prepacker { offset: offset_of!(Args, prepack), takes_norm: true };

/// The layout of a GEMM's partial results.
#[derive(Clone, Copy)]
pub struct SplitK {
    /// The number of K splits; `stride` is the floats from one split's results to the next's.
    pub splits: usize,
    pub stride: usize,
    /// GEMM rows per token.
    pub top_k: usize,
    /// The elements that one of a gate serves: 1, unless it is a gate for each head.
    pub gated: usize,
}

impl SplitK {
    pub const UNSPLIT: Self = Self { splits: 1, stride: 0, top_k: 1, gated: 1 };
}

/// A reduction with no bias and no epilogue, which the next kernel may do while it loads.
#[derive(Clone)]
pub struct PlainSums {
    pub operands: Vec<Operand>,
    pub partials: SplitK,
}

/// Makes any gate in a kernel use this activation.
pub fn with_activation(kernel: Kernel, activation: Activation) -> Kernel {
    let [linear, cubic] = Activation::GELU;
    match activation {
        Activation::Silu => kernel,
        Activation::ReluSquared => kernel.define("RELU_SQUARED", true),
        Activation::Sigmoid => kernel.define("SIGMOID", true),
        Activation::Gelu => kernel.define("GELU", format!("{{{linear:?}f, {cubic:?}f}}")),
        Activation::ErfGelu => {
            let terms =
                Vec::from_iter(Activation::ERF_GELU.iter().rev().map(|it| format!("{it:?}f")));
            (kernel.define("ERF_GELU", format!("{{{}}}", terms.join(", "))))
                .define("ERF_GELU_RANGE", format!("{:?}f", Activation::ERF_GELU_RANGE))
        }
        Activation::ClampedSwiglu => (kernel
            .define("SWIGLU_LIMIT", format!("{:?}f", Activation::LIMIT)))
        .define("SWIGLU_ALPHA", format!("{:?}f", Activation::ALPHA)),
    }
}

/// How many consecutive elements a thread can load at once.
pub fn vector_width_of(operands: &[Operand]) -> usize {
    let is_aligned = |it: &Operand| it.width.is_multiple_of(4) && it.partials.is_multiple_of(16);
    if operands.iter().all(is_aligned) { 4 } else { 1 }
}

/// A thread takes `vector_width` elements, and an element of a gate serves `gated` of them.
pub fn kernel(epilogue: Epilogue, splits: usize, [vector_width, gated]: [usize; 2]) -> Kernel {
    let kernel = Kernel::new::<Args>("epilogue", 4).define("EPILOGUE", epilogue.name());
    kernel.define("SPLITS", splits).define("VECTOR_WIDTH", vector_width).define("GATED", gated)
}

impl Lowering<'_> {
    pub(super) fn gate(
        &mut self,
        [gate, up]: [Value; 2],
        up_offset: usize,
        output: Value,
        extent: Extent,
    ) -> Result<()> {
        let mut operands = [self.operand(gate, output)?, self.operand(up, output)?];
        operands[1].partials += 4 * up_offset as Address;
        let gated = self.width(output) / self.width(gate);
        operands[0].width = self.width(output) as u64;
        self.launch_epilogue(
            &operands,
            Epilogue::Gate,
            SplitK { gated, ..SplitK::UNSPLIT },
            extent,
        );
        Ok(())
    }

    /// An epilogue of one operand, as an op of its own.
    pub(super) fn lone_epilogue(
        &mut self,
        epilogue: Epilogue,
        [input, output]: [Value; 2],
        extent: Extent,
    ) -> Result<()> {
        self.launch_epilogue(&[self.operand(input, output)?], epilogue, SplitK::UNSPLIT, extent);
        Ok(())
    }

    fn operand(&self, value: Value, output: Value) -> Result<Operand> {
        let width = self.width(value) as u64;
        Ok(Operand { partials: self.value(value)?, bias: 0, output: self.value(output)?, width })
    }

    /// Launches the kernel that adds each operand's K splits and bias, and applies the epilogue.
    pub(super) fn launch_epilogue(
        &mut self,
        operands: &[Operand],
        epilogue: Epilogue,
        partials: SplitK,
        extent: Extent,
    ) {
        let reduction = Reduction::new(operands, epilogue, partials);
        let up_row_gap = if matches!(epilogue, Epilogue::Gate) {
            operands[1].width - operands[0].width
        } else {
            0
        };
        let args =
            Args { header: extent.header, reduction, up_row_gap, prepack: Prepack::default() };
        let vector_width = if partials.gated > 1 { 1 } else { vector_width_of(operands) };
        let kernel = kernel(epilogue, partials.splits, [vector_width, partials.gated]);
        let outputs = if matches!(epilogue, Epilogue::Separate) { operands.len() } else { 1 };
        let widest =
            operands[..outputs].iter().map(|operand| operand.width as usize).max().unwrap_or(0);
        let blocks =
            (extent.rows * partials.top_k * widest).div_ceil(kernel.threads * vector_width);
        let launch = self.launch(kernel, [blocks, outputs, 1], args);
        if matches!(epilogue, Epilogue::Separate) && operands.iter().all(|it| it.bias == 0) {
            launch.sums = Some(PlainSums { operands: operands.to_vec(), partials });
        }
        if (outputs, vector_width, partials.top_k) == (1, 4, 1) {
            self.offer_to_prepack(operands[0].output, PREPACKER);
        }
    }

    pub(super) fn residual_epilogue(&self, residual: Option<Residual>) -> Result<Epilogue> {
        let Some(Residual { base, scale }) = residual else { return Ok(Epilogue::Separate) };
        Ok(Epilogue::Add { residual: self.value(base)?, scale, column_scales: 0 })
    }
}
