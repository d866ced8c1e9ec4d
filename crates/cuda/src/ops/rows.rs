//! Ops that treat each row alone, and the copies at both ends of a step.

use bytemuck::{Pod, Zeroable};
use quantmill_graph::encoding::Sections;
use quantmill_graph::{Activation, Norm, PREVIOUS_OUTPUT, Residual, Result, Tensor, Value, Weight};
use quantmill_quant::Format;

use super::linear::Ending;
use super::{Extent, Header, Lowering};
use crate::driver::Address;
use crate::kernel::Kernel;
use crate::layout::{Codec, Matrix};

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct TransferArgs {
    header: Header,
    from: Address,
    to: Address,
    width: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct EmbedArgs {
    header: Header,
    table: Matrix,
    tokens: Address,
    previous: Address,
    output: Address,
    scale: f32,
    columns: u32,
    last_token: u32,
    padding: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct NormArgs {
    header: Header,
    input: Address,
    gain: Address,
    output: Address,
    epsilon: f32,
    columns: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Operand {
    pub partials: Address,
    pub bias: Address,
    pub output: Address,
    pub width: u64,
}

/// Mirrors `Unfinished` in kernels/finish.cuh.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Unfinished {
    operands: [Operand; 3],
    base: Address,
    split_stride: u64,
    branch_scale: f32,
    picks: u32,
}

impl Unfinished {
    pub fn new(operands: &[Operand], ending: Ending, partials: Partials) -> Self {
        let (base, branch_scale) = ending.residual();
        Self {
            operands: std::array::from_fn(|index| operands.get(index).copied().unwrap_or_default()),
            base,
            split_stride: partials.stride as u64,
            branch_scale,
            picks: partials.picks as u32,
        }
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct FinishArgs {
    header: Header,
    unfinished: Unfinished,
}

/// How the operands of [`Lowering::finish`] lie.
#[derive(Clone, Copy)]
pub struct Partials {
    /// How many make up one operand, and the floats from one to the next.
    pub splits: usize,
    pub stride: usize,
    /// Rows for each of the op's rows.
    pub picks: usize,
}

impl Partials {
    pub const WHOLE: Self = Self { splits: 1, stride: 0, picks: 1 };
}

pub fn transfer() -> Kernel {
    Kernel::new::<TransferArgs>("transfer", 8)
}

pub fn embed(format: Format) -> Kernel {
    let kernel =
        Kernel::new::<EmbedArgs>("embed", 8).define("FORMAT", Codec::of(format).cpp_type());
    kernel.define("PREVIOUS_OUTPUT", format!("{PREVIOUS_OUTPUT}u"))
}

pub fn norm() -> Kernel {
    Kernel::new::<NormArgs>("norm", 8)
}

/// Makes any gate in a kernel use GELU.
pub fn with_gelu(kernel: Kernel) -> Kernel {
    let [linear, cubic] = Activation::GELU;
    kernel.define("GELU", format!("{{{linear:?}f, {cubic:?}f}}"))
}

/// How many neighbouring elements a thread can read at once.
pub fn run_of(operands: &[Operand]) -> usize {
    if operands.iter().all(|operand| operand.width.is_multiple_of(4)) { 4 } else { 1 }
}

/// A thread takes `run` elements.
pub fn finish(ending: Ending, splits: usize, run: usize) -> Kernel {
    let kernel = Kernel::new::<FinishArgs>("finish", 8).define("EPILOGUE", ending.name());
    kernel.define("SPLITS", splits).define("RUN", run)
}

impl Lowering<'_> {
    /// Brings the encoded batch and the inputs from the host.
    pub(super) fn receive(&mut self) -> Result<()> {
        let from = self.staging.batch.address();
        // The batch starts with its own length. Every warp reads that across the bus, so keep them
        // few: a block for each sequence.
        let rows = transfer().threads * (self.bucket.decodes + self.bucket.query_tiles).max(1);
        let words = Extent::new(Header { counted: from, ..Header::zeroed() }, rows);
        self.transfer(from, self.memory.batch.address(), 1, words);
        for (&value, pinned) in self.program.inputs().iter().zip(&self.staging.inputs) {
            let extent = self.extent(self.program[value].rows);
            self.transfer(pinned.address(), self.value(value)?, self.width(value), extent);
        }
        Ok(())
    }

    /// Sends the outputs to the host.
    pub(super) fn send(&mut self) -> Result<()> {
        for (&value, pinned) in self.program.outputs().iter().zip(&self.staging.outputs) {
            let extent = self.extent(self.program[value].rows);
            self.transfer(self.value(value)?, pinned.address(), self.width(value), extent);
        }
        Ok(())
    }

    fn transfer(&mut self, from: Address, to: Address, width: usize, extent: Extent) {
        let (kernel, words) = (transfer(), extent.rows * width);
        let blocks = words.div_ceil(kernel.threads).min(4 * self.hardware.multiprocessors);
        if blocks > 0 {
            let args = TransferArgs { header: extent.header, from, to, width: width as u64 };
            self.launch(kernel, [blocks, 1, 1], args);
        }
    }

    pub(super) fn embed(
        &mut self,
        table: &Weight,
        scale: f32,
        previous: Option<&Tensor>,
        output: Value,
        extent: Extent,
    ) -> Result<()> {
        let args = EmbedArgs {
            header: extent.header,
            table: self.matrix(table)?,
            tokens: self.in_batch(Sections::TOKENS),
            previous: self.optional(previous)?,
            output: self.value(output)?,
            scale,
            columns: self.width(output) as u32,
            last_token: (table.shape().rows - 1) as u32,
            padding: 0,
        };
        self.launch(embed(table.format()), [extent.rows, 1, 1], args);
        Ok(())
    }

    pub(super) fn norm(
        &mut self,
        input: Value,
        norm: &Norm,
        output: Value,
        extent: Extent,
    ) -> Result<()> {
        let args = NormArgs {
            header: extent.header,
            input: self.value(input)?,
            gain: self.tensor(&norm.weight)?,
            output: self.value(output)?,
            epsilon: norm.epsilon,
            columns: self.width(input) as u32,
        };
        self.launch(self::norm(), [extent.rows, 1, 1], args);
        Ok(())
    }

    pub(super) fn gate(
        &mut self,
        gate: Value,
        up: Value,
        output: Value,
        extent: Extent,
    ) -> Result<()> {
        let operands = [self.operand(gate, output)?, self.operand(up, output)?];
        self.finish(&operands, Ending::Gate, Partials::WHOLE, extent);
        Ok(())
    }

    pub(super) fn add(
        &mut self,
        branch: Value,
        residual: Residual,
        output: Value,
        extent: Extent,
    ) -> Result<()> {
        let (operand, ending) = (self.operand(branch, output)?, self.adding(Some(residual))?);
        self.finish(&[operand], ending, Partials::WHOLE, extent);
        Ok(())
    }

    pub(super) fn softcap(
        &mut self,
        input: Value,
        softcap: f32,
        output: Value,
        extent: Extent,
    ) -> Result<()> {
        self.finish(
            &[self.operand(input, output)?],
            Ending::Softcap(softcap),
            Partials::WHOLE,
            extent,
        );
        Ok(())
    }

    fn operand(&self, value: Value, output: Value) -> Result<Operand> {
        let width = self.width(value) as u64;
        Ok(Operand { partials: self.value(value)?, bias: 0, output: self.value(output)?, width })
    }

    /// Adds up each operand's partial results and bias, and applies the ending.
    pub(super) fn finish(
        &mut self,
        operands: &[Operand],
        ending: Ending,
        partials: Partials,
        extent: Extent,
    ) {
        let unfinished = Unfinished::new(operands, ending, partials);
        let args = FinishArgs { header: extent.header, unfinished };
        let run = run_of(operands);
        let kernel = finish(ending, partials.splits, run);
        let widest = operands.iter().map(|operand| operand.width as usize).max().unwrap_or(0);
        let blocks = (extent.rows * partials.picks * widest).div_ceil(kernel.threads * run);
        let outputs = if matches!(ending, Ending::Separate) { operands.len() } else { 1 };
        self.launch(kernel, [blocks, outputs, 1], args);
    }
}
