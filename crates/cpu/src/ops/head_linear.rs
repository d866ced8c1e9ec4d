//! A product for each head: a grouped matmul, in which each matrix takes one head of every row.

use bytemuck::cast_slice_mut;
use quantmill_graph::{Projection, Result, Value};
use quantmill_quant::Shape;

use super::matmul::{self, Matmul, MatmulEpilogue, MatmulWeight, RowChunk};
use crate::isa::Isa;
use crate::step::Step;
use crate::workspace::{Workspace, WorkspaceSize, saturating_product};

pub fn workspace_size(shape: Shape, rows: usize) -> WorkspaceSize {
    let heads = saturating_product([rows, shape.stack]);
    let size = matmul::workspace_size(heads, shape.columns, 0);
    WorkspaceSize { staging_floats: heads, chunks: size.chunks + shape.stack, ..size }
}

pub fn run<'a, I: Isa>(
    step: &Step<'a, I>,
    workspace: &mut Workspace,
    input: Value,
    projection: &'a Projection,
    out: &mut [f32],
) -> Result<()> {
    let (heads, rows) = (projection.shape().stack, step.program[input].rows.count(step.batch));
    let [sources] = workspace.staging.split::<f32, 1>([heads * rows]);
    let sources: &mut [u32] = cast_slice_mut(sources);
    workspace.chunks.clear();
    for (head, sources) in sources.chunks_mut(rows).enumerate() {
        sources
            .iter_mut()
            .zip((head..).step_by(heads))
            .for_each(|(source, at)| *source = at as u32);
        workspace.chunks.extend(RowChunk::divide(head, head * rows..(head + 1) * rows));
    }
    let matmul = Matmul {
        input: step.read(input),
        sources: Some(sources),
        norm: None,
        adapter: &|_| None,
        chunks: &workspace.chunks,
        weights: &[MatmulWeight::new(step, projection, out)?],
        epilogue: MatmulEpilogue::StoreAtSource,
        precision: step.program.precision(),
    };
    matmul.run(step, &mut workspace.operands);
    Ok(())
}
