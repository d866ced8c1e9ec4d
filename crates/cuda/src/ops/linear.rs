//! A linear op in terms of device addresses, and the choice of its kernels.

use bytemuck::{Pod, Zeroable};
use quantmill_graph::{Epilogue, Linear, Norm, Precision, Residual, Result, Value, Weight};
use quantmill_quant::{Format, Shape};

use super::low_rank::{Factors, Jobs};
use super::matvec::Matvec;
use super::prefetch::Upcoming;
use super::rows::Operand;
use super::{Extent, Lowering};
use crate::driver::Address;
use crate::kernel::Kernel;
use crate::layout::{Codec, Matrix, STRIP_ROWS};

/// Mirrors `Input` in kernels/linear.cuh.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Input {
    pub rows: Address,
    pub gain: Address,
    pub epsilon: f32,
    pub columns: u32,
}

impl Input {
    pub fn plain(rows: Address, columns: usize) -> Self {
        Self { rows, gain: 0, epsilon: 0.0, columns: columns as u32 }
    }

    /// Tells a kernel what it may assume of these rows.
    pub fn describe_to(self, kernel: Kernel) -> Kernel {
        kernel.define("NORMED", self.gain != 0).define("ALIGNED", self.columns.is_multiple_of(4))
    }
}

/// Mirrors `Projection` in kernels/linear.cuh.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Projection {
    pub matrix: Matrix,
    pub bias: Address,
    pub output: Address,
    pub low_rank: Factors,
    pub first_block: i32,
    pub blocks: i32,
}

/// Mirrors `Projections` in kernels/linear.cuh.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Projections {
    each: [Projection; 3],
    base: Address,
    branch_scale: f32,
    columns: u32,
    upcoming: [Upcoming; 3],
}

/// An [`Epilogue`] as kernels see it.
#[derive(Clone, Copy, Debug)]
pub enum Ending {
    Separate,
    Gate,
    Add {
        base: Address,
        scale: f32,
    },
    /// Only [`Lowering::finish`] has this one.
    Softcap(f32),
}

impl Ending {
    pub fn name(self) -> &'static str {
        match self {
            Self::Separate => "SEPARATE",
            Self::Gate => "GATE",
            Self::Add { .. } => "ADD",
            Self::Softcap(_) => "SOFTCAP",
        }
    }

    /// The base, or null, and the branch's scale or the softcap.
    pub fn residual(self) -> (Address, f32) {
        match self {
            Self::Add { base, scale } => (base, scale),
            Self::Softcap(softcap) => (0, softcap),
            _ => (0, 1.0),
        }
    }
}

/// One weight and where its results go.
#[derive(Clone, Copy)]
pub struct Part {
    pub format: Format,
    pub matrix: Matrix,
    pub bias: Address,
    pub output: Address,
    pub low_rank: Factors,
}

impl Part {
    pub fn bare(format: Format, matrix: Matrix, output: Address) -> Self {
        Self { format, matrix, bias: 0, output, low_rank: Factors::default() }
    }

    pub fn rows(&self) -> usize {
        self.matrix.rows as usize
    }

    pub fn projection(&self) -> Projection {
        let Self { matrix, bias, output, low_rank, .. } = *self;
        Projection { matrix, bias, output, low_rank, first_block: 0, blocks: 0 }
    }
}

/// Projections of one input, with their ending.
#[derive(Clone)]
pub struct Product {
    pub input: Input,
    pub parts: Vec<Part>,
    pub ending: Ending,
}

impl Product {
    pub fn columns(&self) -> usize {
        self.input.columns as usize
    }

    /// Rows of all parts together.
    pub fn rows(&self) -> usize {
        self.parts.iter().map(Part::rows).sum()
    }

    /// The size of one matrix of each part.
    pub fn weight_bytes(&self) -> usize {
        self.parts.iter().map(|part| part.matrix.matrix_bytes as usize).sum()
    }

    /// The parts that have blocks of their own: a gate's blocks also take up.
    pub fn leading_parts(&self) -> &[Part] {
        if matches!(self.ending, Ending::Gate) { &self.parts[..1] } else { &self.parts }
    }

    /// The shared memory that a chunk of any part needs.
    pub fn slot_bytes(&self) -> usize {
        self.parts.iter().map(|part| Codec::of(part.format).slot_bytes()).max().unwrap_or(0)
    }

    /// Tells a kernel the formats and the ending.
    pub fn describe_to(&self, kernel: Kernel) -> Kernel {
        let format = |index| self.parts.get(index).unwrap_or(&self.parts[0]).format;
        let formats = [0, 1, 2].map(|index| Codec::of(format(index)).cpp_type());
        kernel.define("FORMATS", formats.join(", ")).define("EPILOGUE", self.ending.name())
    }

    /// The kernel's view, in which each leading part has so many blocks.
    pub fn projections(&self, blocks: &[usize], upcoming: [Upcoming; 3]) -> Projections {
        let mut each = [Projection { first_block: i32::MAX, ..Projection::zeroed() }; 3];
        for (index, (part, slot)) in self.parts.iter().zip(&mut each).enumerate() {
            let first_block = blocks.iter().take(index).sum::<usize>() as i32;
            let blocks = blocks.get(index).map_or(0, |&blocks| blocks as i32);
            *slot = Projection { first_block, blocks, ..part.projection() };
        }
        let (base, branch_scale) = self.ending.residual();
        Projections { each, base, branch_scale, columns: self.input.columns, upcoming }
    }

    /// The same projections with no bias, terms or ending, written one after another from `start`.
    /// [`Lowering::complete`] does the rest.
    pub fn unfinished(&self, start: Address, tokens: usize) -> Self {
        let (mut bare, mut partials) = (Self { ending: Ending::Separate, ..self.clone() }, start);
        for part in &mut bare.parts {
            (part.bias, part.low_rank, part.output) = (0, Factors::default(), partials);
            partials += (4 * tokens * part.rows()) as Address;
        }
        bare
    }

    /// What turns the results of its [`Product::unfinished`] form into its own.
    pub fn operands(&self, bare: &Self) -> Vec<Operand> {
        let operand = |(part, bare): (&Part, &Part)| Operand {
            partials: bare.output,
            bias: part.bias,
            output: part.output,
            width: part.rows() as u64,
        };
        self.parts.iter().zip(&bare.parts).map(operand).collect()
    }

    /// For profiles, such as `Q4_K+Q6_K 6144x4096`.
    pub fn label(&self) -> String {
        let mut formats: Vec<_> = self.parts.iter().map(|part| part.format.to_string()).collect();
        formats.dedup();
        format!("{} {}", formats.join("+"), Shape::matrix(self.rows(), self.columns()))
    }

    pub fn flops(&self, tokens: usize) -> usize {
        2 * tokens * self.rows() * self.columns()
    }

    pub fn strips(&self) -> usize {
        self.parts.iter().map(|part| part.rows().div_ceil(STRIP_ROWS)).sum()
    }
}

impl Lowering<'_> {
    pub(super) fn linear(&mut self, op: &Linear, extent: Extent) -> Result<()> {
        let (ending, outputs) = match &op.epilogue {
            Epilogue::Separate(outputs) => (Ending::Separate, outputs.clone()),
            Epilogue::Gate { output, .. } => (Ending::Gate, vec![*output; 2]),
            Epilogue::Add { residual, output } => (self.adding(Some(*residual))?, vec![*output]),
        };
        let mut parts = vec![];
        for (projection, output) in op.projections.iter().zip(outputs) {
            let bias = self.optional(projection.bias.as_ref())?;
            let weight = &projection.weight;
            let low_rank = self.factors(projection.lora.as_ref(), weight, 1, extent)?;
            parts.push(Part { bias, low_rank, ..self.part(weight, self.value(output)?)? });
        }
        self.product(
            &Product { input: self.input(op.input, op.norm.as_ref())?, parts, ending },
            extent,
        );
        Ok(())
    }

    pub(super) fn product(&mut self, product: &Product, extent: Extent) {
        if self.program.precision() == Precision::Exact {
            self.exact_product(product, Jobs::DENSE, extent);
        } else if let Some(matvec) = Matvec::dense(self.hardware, product, extent.rows) {
            self.shrink_ahead(product, Jobs::DENSE, extent);
            self.matvec(&matvec, product, extent);
        } else {
            self.matmul(product, extent);
        }
    }

    pub(super) fn input(&self, value: Value, norm: Option<&Norm>) -> Result<Input> {
        Ok(Input {
            gain: self.optional(norm.map(|norm| &norm.weight))?,
            epsilon: norm.map_or(0.0, |norm| norm.epsilon),
            ..Input::plain(self.value(value)?, self.width(value))
        })
    }

    pub(super) fn part(&self, weight: &Weight, output: Address) -> Result<Part> {
        Ok(Part::bare(weight.format(), self.matrix(weight)?, output))
    }

    pub(super) fn adding(&self, residual: Option<Residual>) -> Result<Ending> {
        let Some(Residual { base, scale }) = residual else { return Ok(Ending::Separate) };
        Ok(Ending::Add { base: self.value(base)?, scale })
    }
}
