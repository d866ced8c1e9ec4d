//! Ops on images, which stay f32 in both precisions.

mod attention;
mod convolution;
mod norm;
mod winograd;

use quantmill_graph::{ImageOp, ImageShape, Program, Result, Value};

use crate::isa::Isa;
use crate::step::{Step, row_of};
use crate::workspace::{Workspace, WorkspaceSize};
use norm::Activated;

pub fn workspace_size(program: &Program, op: &ImageOp, images: usize) -> WorkspaceSize {
    let for_norms = |values: &[Value]| {
        let floats =
            values.iter().map(|&value| norm::staging_floats(program.image_shape(value), images));
        WorkspaceSize { staging_floats: floats.max().unwrap_or(0), ..WorkspaceSize::default() }
    };
    match *op {
        ImageOp::Convolution(ref op) => {
            let operand_bytes = winograd::operand_bytes(program.image_shape(op.input).channels);
            WorkspaceSize { operand_bytes, ..for_norms(&[op.input, op.output]) }
        }
        ImageOp::Statistics { input, .. } | ImageOp::Activate { input, .. } => for_norms(&[input]),
        ImageOp::Attention { keys, .. } => attention::workspace_size(program.image_shape(keys)),
        ImageOp::Upsample { .. } | ImageOp::Add { .. } => WorkspaceSize::default(),
    }
}

pub fn run<'a, I: Isa>(
    step: &Step<'a, I>,
    workspace: &mut Workspace,
    op: &'a ImageOp,
    out: &mut [f32],
    statistics: &mut [f32],
) -> Result<()> {
    let (image_shape, staging) = (|value| step.program.image_shape(value), &mut workspace.staging);
    match *op {
        ImageOp::Convolution(ref op) => {
            let input = Activated::new(step, op.input, &op.activation, staging)?;
            convolution::convolve(step, op, input, &mut workspace.operands[0].input, out)?;
            if op.statistics.is_some() {
                norm::statistics(step, out, image_shape(op.output), staging, statistics);
            }
        }
        ImageOp::Statistics { input, .. } => {
            norm::statistics(step, step.read(input), image_shape(input), staging, out);
        }
        ImageOp::Activate { input, ref activation, .. } => {
            Activated::new(step, input, activation, staging)?.write_to(step, out);
        }
        ImageOp::Upsample { input, .. } => {
            upsample(step, step.read(input), image_shape(input), out)
        }
        ImageOp::Add { first, second, output } => {
            let (first, second) = (step.read::<f32>(first), step.read::<f32>(second));
            let width = image_shape(output).width * image_shape(output).channels;
            step.for_rows(out, width, |row, out| {
                let terms = row_of(first, width, row).iter().zip(row_of(second, width, row));
                out.iter_mut().zip(terms).for_each(|(out, (a, b))| *out = a + b);
            });
        }
        ImageOp::Attention { queries, keys, values, scale, .. } => {
            attention::attend(step, [queries, keys, values], scale, staging, out);
        }
    }
    Ok(())
}

fn upsample<I: Isa>(step: &Step<I>, input: &[f32], image_shape: ImageShape, out: &mut [f32]) {
    let width = image_shape.width * image_shape.channels;
    step.for_rows(out, 2 * width, |row, out| {
        for (x, out) in out.chunks_mut(image_shape.channels).enumerate() {
            out.copy_from_slice(row_of(
                input,
                image_shape.channels,
                row / 2 * image_shape.width + x / 2,
            ));
        }
    });
}
