//! Temporary memory for use within an op, sized once for the largest op and batch.

use quantmill_graph::{Limits, Linear, Op, Program, Result, Rows, Sequence};

use crate::memory::HostBuffer;
use crate::ops::{attention, experts, head_linear, image, matmul};

pub struct Workspace {
    /// One for each weight of a matmul.
    pub operands: [matmul::MatmulInput; Linear::MAX_PROJECTIONS],
    /// Floats that pass between the stages of an op.
    pub staging: HostBuffer,
    /// The cosines and sines of each row's position, which layers share.
    pub rope_table: HostBuffer,
    /// The addresses of the frequencies and axes that `rope_table` was computed from in this step,
    /// and the rows that it covers.
    pub rope_source: Option<(usize, Option<usize>, Rows)>,
    /// A sequence for each output row, for attention over those rows alone.
    pub output_sequences: Vec<Sequence>,
    /// The chunks of rows that an op's work is divided into.
    pub chunks: Vec<matmul::RowChunk>,
}

/// The minimum size of each part of a workspace.
#[derive(Clone, Copy, Default)]
pub struct WorkspaceSize {
    pub operand_bytes: usize,
    pub shrunk_floats: usize,
    pub staging_floats: usize,
    pub rope_floats: usize,
    pub output_sequences: usize,
    pub chunks: usize,
}

impl Workspace {
    pub fn new(program: &Program, limits: Limits) -> Result<Self> {
        let sizes = program.ops().iter().map(|op| {
            let rows = program.rows_of(op).limit(limits);
            let rank = op.loras().map(|(lora, _)| lora.rank).max().unwrap_or(0);
            match op {
                Op::Linear(op) => matmul::workspace_size(rows, program[op.input].width, rank),
                Op::Attention(op) => {
                    attention::workspace_size(&op.layer, program[op.queries].rows, limits)
                }
                Op::HeadLinear { projection, .. } => {
                    head_linear::workspace_size(projection.shape(), rows)
                }
                Op::Mamba(op) => WorkspaceSize {
                    staging_floats: saturating_product([rows, op.layer.heads.channels()]),
                    ..WorkspaceSize::default()
                },
                Op::Route(op) => experts::route_workspace_size(op, rows, rank),
                Op::Experts(op) => experts::experts_workspace_size(
                    op,
                    saturating_product([rows, program[op.selection.weights].width]),
                    rank,
                ),
                Op::Image(op) => image::workspace_size(program, op, rows),
                _ => WorkspaceSize::default(),
            }
        });
        let max_over_ops =
            |part: fn(WorkspaceSize) -> usize| sizes.clone().map(part).max().unwrap_or(0);
        let reserve = |bytes| HostBuffer::zeroed("the scratch of a step", bytes);
        let operand = || -> Result<_> {
            let input = reserve(max_over_ops(|size| size.operand_bytes))?;
            let shrunk = reserve(max_over_ops(|size| size.shrunk_floats).saturating_mul(4))?;
            Ok(matmul::MatmulInput { input, shrunk })
        };
        Ok(Self {
            operands: [operand()?, operand()?, operand()?, operand()?],
            staging: reserve(max_over_ops(|size| size.staging_floats).saturating_mul(4))?,
            rope_table: reserve(max_over_ops(|size| size.rope_floats).saturating_mul(4))?,
            rope_source: None,
            output_sequences: Vec::with_capacity(max_over_ops(|size| size.output_sequences)),
            chunks: Vec::with_capacity(max_over_ops(|size| size.chunks)),
        })
    }

    pub fn poison(&mut self) {
        let operands = self.operands.iter_mut().flat_map(|it| [&mut it.input, &mut it.shrunk]);
        for memory in operands.chain([&mut self.staging, &mut self.rope_table]) {
            memory.as_mut_slice().fill(u8::MAX);
        }
    }
}

/// A product of sizes, or `usize::MAX`, which no allocation will satisfy.
pub fn saturating_product<const N: usize>(factors: [usize; N]) -> usize {
    factors.into_iter().fold(1, usize::saturating_mul)
}
