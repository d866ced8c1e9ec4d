//! Ops that move rows between row spaces, and the elementwise ops that are no GEMM's epilogue.

use bytemuck::{Pod, Zeroable};
use quantmill_graph::encoding::Sections;
use quantmill_graph::{Affine, Result, Rows, Tensor, Value};

use super::{Extent, LaunchHeader, Lowering};
use crate::driver::Address;
use crate::kernel::Kernel;

/// The most blocks that share a row.
const MAX_ROW_BLOCKS: usize = 64;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct MoveArgs {
    header: LaunchHeader,
    row_tokens: Address,
    tokens: Address,
    outputs: Address,
    input: Address,
    patches: Address,
    output: Address,
    input_width: u32,
    width: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct ElementwiseArgs {
    header: LaunchHeader,
    input: Address,
    bounds: [Address; 2],
    scale: Address,
    bias: Address,
    base: Address,
    output: Address,
    width: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct PermuteArgs {
    header: LaunchHeader,
    input: Address,
    order: Address,
    output: Address,
    width: u64,
}

/// Mirrors `Move` in kernels/move_rows.cu.
#[derive(Clone, Copy)]
pub enum Move {
    Gather,
    Scatter { patches: Address, adds: bool },
    Pool,
}

impl Move {
    /// The vectors of a row that a thread takes at a time. A pool has many rows to load instead.
    fn batch(self) -> usize {
        if matches!(self, Self::Pool) { 1 } else { 4 }
    }
}

fn vector_width(width: usize) -> usize {
    if width.is_multiple_of(4) { 4 } else { 1 }
}

/// `rows` and `width` are those of the input.
pub fn move_rows(how: Move, rows: Rows, width: usize) -> Kernel {
    let name = match how {
        Move::Gather => "GATHER",
        Move::Scatter { .. } => "SCATTER",
        Move::Pool => "POOL",
    };
    (Kernel::new::<MoveArgs>("move_rows", 4).define("MOVE", name))
        .define("ADDS", matches!(how, Move::Scatter { adds: true, .. }))
        .define("INPUT_IS_TEXT", rows == Rows::Text)
        .define("BATCH", how.batch())
        .define("VECTOR_WIDTH", vector_width(width))
}

pub fn elementwise(clamps: bool, width: usize) -> Kernel {
    let kernel = Kernel::new::<ElementwiseArgs>("elementwise", 8).define("CLAMPS", clamps);
    kernel.define("VECTOR_WIDTH", vector_width(width))
}

pub fn permute() -> Kernel {
    Kernel::new::<PermuteArgs>("permute", 8)
}

impl Lowering<'_> {
    pub(super) fn move_rows(
        &mut self,
        how: Move,
        [input, output]: [Value; 2],
        extent: Extent,
    ) -> Result<()> {
        let (sections, input_width, width) =
            (self.sections(), self.width(input), self.width(output));
        let args = MoveArgs {
            header: extent.header,
            row_tokens: self.in_batch(sections.row_tokens[self.program[output].rows as usize]),
            tokens: self.in_batch(Sections::TOKENS),
            outputs: self.in_batch(sections.outputs),
            input: self.value(input)?,
            patches: if let Move::Scatter { patches, .. } = how { patches } else { 0 },
            output: self.value(output)?,
            input_width: input_width as u32,
            width: width as u32,
        };
        let kernel = move_rows(how, self.program[input].rows, input_width);
        let block_columns = kernel.threads * vector_width(input_width) * how.batch();
        let blocks = width.div_ceil(block_columns).min(MAX_ROW_BLOCKS);
        self.launch(kernel, [extent.rows, blocks, 1], args).work("", 8 * extent.rows * width, 0);
        Ok(())
    }

    pub(super) fn clamp(
        &mut self,
        [input, output]: [Value; 2],
        [lower, upper]: &[Tensor; 2],
        extent: Extent,
    ) -> Result<()> {
        let bounds = [self.tensor(lower)?, self.tensor(upper)?];
        self.elementwise([input, output], ElementwiseArgs { bounds, ..Zeroable::zeroed() }, extent)
    }

    pub(super) fn permute(
        &mut self,
        [input, output]: [Value; 2],
        order: &Tensor,
        extent: Extent,
    ) -> Result<()> {
        let (kernel, width) = (permute(), self.width(output));
        let args = PermuteArgs {
            header: extent.header,
            input: self.value(input)?,
            order: self.tensor(order)?,
            output: self.value(output)?,
            width: width as u64,
        };
        let blocks = (extent.rows * width).div_ceil(kernel.threads);
        self.launch(kernel, [blocks, 1, 1], args).work("", 8 * extent.rows * width, 0);
        Ok(())
    }

    pub(super) fn affine(&mut self, op: &Affine, extent: Extent) -> Result<()> {
        let args = ElementwiseArgs {
            scale: self.tensor(&op.scale)?,
            bias: self.optional(op.bias.as_ref())?,
            base: op.base.map_or(Ok(0), |base| self.value(base))?,
            ..Zeroable::zeroed()
        };
        self.elementwise([op.input, op.output], args, extent)
    }

    fn elementwise(
        &mut self,
        [input, output]: [Value; 2],
        operands: ElementwiseArgs,
        extent: Extent,
    ) -> Result<()> {
        let (width, header) = (self.width(output), extent.header);
        let (input, output) = (self.value(input)?, self.value(output)?);
        let args = ElementwiseArgs { header, input, output, width: width as u64, ..operands };
        let kernel = elementwise(args.scale == 0, width);
        let blocks = (extent.rows * width).div_ceil(kernel.threads * vector_width(width));
        self.launch(kernel, [blocks, 1, 1], args).work("", 8 * extent.rows * width, 0);
        Ok(())
    }
}
