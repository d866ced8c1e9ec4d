//! A GEMM in terms of device addresses, whichever op it is for and whichever kernel runs it.

use std::collections::HashSet;

use bytemuck::{Pod, Zeroable};
use quantmill_graph::{self as graph, Norm, Result, Value};
use quantmill_quant::{Format, Shape};

use super::epilogue::{Epilogue, Operand};
use super::norm::RowNorm;
use super::{Lowering, MAX_PROJECTIONS};
use crate::driver::Address;
use crate::grids;
use crate::hardware::Hardware;
use crate::kernel::Kernel;
use crate::layout::{Codec, Matrix};

/// Mirrors `Input` in kernels/gemm.cuh.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Input {
    pub rows: Address,
    pub norm_weight: Address,
    /// If not null, a factor for each row.
    pub row_weights: Address,
    /// What the GEMM's first kernel computes the rows from. The default is none.
    pub prologue: RowNorm,
    pub epsilon: f32,
    pub columns: u32,
}

impl Input {
    pub fn plain(rows: Address, columns: usize) -> Self {
        Self { rows, columns: columns as u32, ..Self::zeroed() }
    }

    /// Defines the macros that tell a kernel how to load the rows.
    pub fn describe_to(self, kernel: Kernel) -> Kernel {
        kernel
            .define("NORMED", self.norm_weight != 0)
            .define("PROLOGUE", self.prologue.kind().name())
            .define("ALIGNED", self.columns.is_multiple_of(4))
    }
}

/// Mirrors `LoraFactors` in kernels/lora.cuh. The default adds nothing.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct LoraFactors {
    pub down: Address,
    pub up: Address,
    pub shrunk: Address,
    pub adapters: Address,
    pub rank: u32,
    pub stack: u32,
}

/// Mirrors `RowMap` in kernels/lora.cuh. A GEMM row is a token or, for experts, an assignment
/// of a token to an expert.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct RowMap {
    pub experts: Address,
    pub sorted_rows: Address,
    pub top_k: u32,
    pub own_inputs: u32,
}

impl RowMap {
    /// One GEMM row for each token, in order.
    pub const DENSE: Self = Self { experts: 0, sorted_rows: 0, top_k: 1, own_inputs: 0 };
}

/// Mirrors `Projection` in kernels/gemm.cuh.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Projection {
    pub matrix: Matrix,
    pub bias: Address,
    pub output: Address,
    pub lora: LoraFactors,
    pub first_block: i32,
    pub blocks: i32,
}

/// Mirrors `Projections` in kernels/gemm.cuh.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Projections {
    each: [Projection; MAX_PROJECTIONS],
    residual: Address,
    column_scales: Address,
    branch_scale: f32,
    columns: u32,
}

/// One weight of a GEMM, with its bias, its LoRA factors and its output.
#[derive(Clone, Copy)]
pub struct GemmWeight {
    pub format: Format,
    pub matrix: Matrix,
    pub bias: Address,
    /// Whether it is a stack of experts that has a bias.
    pub biased_experts: bool,
    /// Whether its checkpoint declares FP8 activations.
    pub takes_fp8_input: bool,
    pub output: Address,
    pub lora: LoraFactors,
}

impl GemmWeight {
    pub fn plain(format: Format, matrix: Matrix, output: Address) -> Self {
        Self {
            format,
            matrix,
            bias: 0,
            biased_experts: false,
            takes_fp8_input: false,
            output,
            lora: LoraFactors::default(),
        }
    }

    pub fn rows(&self) -> usize {
        self.matrix.rows as usize
    }

    pub fn projection(&self) -> Projection {
        let Self { matrix, bias, output, lora, .. } = *self;
        Projection { matrix, bias, output, lora, first_block: 0, blocks: 0 }
    }
}

/// One input times up to four weights, followed by an epilogue.
#[derive(Clone)]
pub struct Gemm {
    pub input: Input,
    pub weights: Vec<GemmWeight>,
    pub epilogue: Epilogue,
}

impl Gemm {
    pub fn columns(&self) -> usize {
        self.input.columns as usize
    }

    /// The rows of all weights together: the GEMM's N.
    pub fn rows(&self) -> usize {
        self.weights.iter().map(GemmWeight::rows).sum()
    }

    /// The size of one matrix (one expert) of every weight together.
    pub fn weight_bytes(&self) -> usize {
        self.weights.iter().map(|weight| weight.matrix.matrix_bytes as usize).sum()
    }

    /// Whether all its weights are held as f16, and so need no dequantising.
    pub fn has_f16_weights(&self) -> bool {
        self.weights.iter().all(|weight| Codec::of(weight.format).has_half_tiles)
    }

    /// The weights that get blocks of their own. With a gate, the gate's blocks also compute up.
    pub fn leading_weights(&self) -> &[GemmWeight] {
        if matches!(self.epilogue, Epilogue::Gate) { &self.weights[..1] } else { &self.weights }
    }

    /// The card without the shared memory that the grids of these weights take. That is counted for
    /// two blocks, each with the padding after it.
    pub fn beside_grids(&self, hardware: Hardware) -> Hardware {
        let grids: HashSet<_> = self.weights.iter().filter_map(|it| it.format.grid()).collect();
        let bytes: usize = grids.into_iter().map(|grid| grids::shared_bytes(grid) + 1024).sum();
        Hardware { shared_bytes: hardware.shared_bytes - 2 * bytes, ..hardware }
    }

    /// The shared memory that holds a chunk of any of the weights.
    pub fn buffer_bytes(&self) -> usize {
        self.weights.iter().map(|weight| Codec::of(weight.format).buffer_bytes()).max().unwrap_or(0)
    }

    /// Defines the macros for the weights' formats and the epilogue.
    pub fn describe_to(&self, kernel: Kernel) -> Kernel {
        let format = |index| self.weights.get(index).unwrap_or(&self.weights[0]).format;
        let formats: [_; MAX_PROJECTIONS] =
            std::array::from_fn(|at| Codec::of(format(at)).cpp_type());
        (kernel.define("FORMATS", formats.join(", ")).define("EPILOGUE", self.epilogue.name()))
            .define("BIASED_EXPERTS", self.weights.iter().any(|weight| weight.biased_experts))
    }

    /// The kernel's arguments, given the number of blocks for each of [`Gemm::leading_weights`].
    pub fn projections(&self, blocks: &[usize]) -> Projections {
        let mut each =
            [Projection { first_block: i32::MAX, ..Projection::zeroed() }; MAX_PROJECTIONS];
        for (index, (weight, slot)) in self.weights.iter().zip(&mut each).enumerate() {
            let first_block = blocks.iter().take(index).sum::<usize>() as i32;
            let blocks = blocks.get(index).map_or(0, |&blocks| blocks as i32);
            *slot = Projection { first_block, blocks, ..weight.projection() };
        }
        let (residual, branch_scale) = self.epilogue.residual();
        let (column_scales, columns) = (self.epilogue.column_scales(), self.input.columns);
        Projections { each, residual, column_scales, branch_scale, columns }
    }

    /// The same GEMM without bias, LoRA deltas or epilogue, whose outputs lie one after another
    /// from `start`. [`Lowering::reduce`] applies the rest. Experts keep their biases, since only
    /// the GEMM knows each row's expert; they never use split-K, so each is still added once.
    pub fn raw(&self, start: Address, tokens: usize) -> Self {
        let (mut raw, mut partials) =
            (Self { epilogue: Epilogue::Separate, ..self.clone() }, start);
        for weight in &mut raw.weights {
            weight.bias = if weight.biased_experts { weight.bias } else { 0 };
            (weight.lora, weight.output) = (LoraFactors::default(), partials);
            partials += (4 * tokens * weight.rows()) as Address;
        }
        raw
    }

    /// The epilogue kernel's operands, which turn the results of [`Gemm::raw`] into this GEMM's.
    pub fn operands(&self, raw: &Self) -> Vec<Operand> {
        let operand = |(weight, raw): (&GemmWeight, &GemmWeight)| Operand {
            partials: raw.output,
            bias: if weight.biased_experts { 0 } else { weight.bias },
            output: weight.output,
            width: weight.rows() as u64,
        };
        self.weights.iter().zip(&raw.weights).map(operand).collect()
    }

    pub fn factors(&self) -> [LoraFactors; MAX_PROJECTIONS] {
        std::array::from_fn(|at| self.weights.get(at).map(|weight| weight.lora).unwrap_or_default())
    }

    /// The LoRA ranks of all weights together.
    pub fn ranks(&self) -> usize {
        self.weights.iter().map(|weight| weight.lora.rank as usize).sum()
    }

    pub fn is_adapted(&self) -> bool {
        self.ranks() > 0
    }

    /// For profiles, such as `Q4_K+Q6_K 6144x4096`.
    pub fn label(&self) -> String {
        let mut formats: Vec<_> =
            self.weights.iter().map(|weight| weight.format.to_string()).collect();
        formats.dedup();
        format!("{} {}", formats.join("+"), Shape::matrix(self.rows(), self.columns()))
    }

    pub fn flops(&self, tokens: usize) -> usize {
        2 * tokens * self.rows() * self.columns()
    }
}

impl Lowering<'_> {
    pub(super) fn input(&self, value: Value, norm: Option<&Norm>) -> Result<Input> {
        Ok(Input {
            norm_weight: self.optional(norm.map(|norm| &norm.weight))?,
            epsilon: norm.map_or(0.0, |norm| norm.epsilon),
            ..Input::plain(self.value(value)?, self.width(value))
        })
    }

    pub(super) fn gemm_weight(
        &self,
        projection: &graph::Projection,
        output: Address,
    ) -> Result<GemmWeight> {
        let graph::Projection { weight, bias, .. } = projection;
        Ok(GemmWeight {
            bias: self.optional(bias.as_ref())?,
            takes_fp8_input: weight.allows_fp8_activations(),
            ..GemmWeight::plain(weight.format(), self.matrix(weight)?, output)
        })
    }
}
