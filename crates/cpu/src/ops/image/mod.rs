//! Ops on images, which stay f32 in both precisions.

mod attention;
mod convolution;
mod norm;
mod winograd;

use quantmill_graph::{ImageOp, ImageShape, Program, Result, Value};

use crate::isa::Isa;
use crate::step::{Step, row_of};
use crate::workspace::{Needs, Workspace};
use norm::Activated;

pub fn needs(program: &Program, op: &ImageOp, images: usize) -> Needs {
    let for_norms = |values: &[Value]| {
        let floats =
            values.iter().map(|&value| norm::stage_floats(program.image_shape(value), images));
        Needs { stage_floats: floats.max().unwrap_or(0), ..Needs::default() }
    };
    match *op {
        ImageOp::Convolution(ref op) => {
            let operand_bytes = winograd::operand_bytes(program.image_shape(op.input).channels);
            Needs { operand_bytes, ..for_norms(&[op.input, op.output]) }
        }
        ImageOp::Statistics { input, .. } | ImageOp::Activate { input, .. } => for_norms(&[input]),
        ImageOp::Attention { keys, .. } => attention::needs(program.image_shape(keys)),
        ImageOp::Upsample { .. } | ImageOp::Add { .. } => Needs::default(),
    }
}

pub fn run<'a, I: Isa>(
    step: &Step<'a, I>,
    workspace: &mut Workspace,
    op: &'a ImageOp,
    out: &mut [f32],
    statistics: &mut [f32],
) -> Result<()> {
    let (grid, stages) = (|value| step.program.image_shape(value), &mut workspace.stages);
    match *op {
        ImageOp::Convolution(ref op) => {
            let input = Activated::new(step, op.input, &op.activation, stages)?;
            convolution::convolve(step, op, input, &mut workspace.operands[0].input, out)?;
            if op.statistics.is_some() {
                norm::statistics(step, out, grid(op.output), stages, statistics);
            }
        }
        ImageOp::Statistics { input, .. } => {
            norm::statistics(step, step.read(input), grid(input), stages, out);
        }
        ImageOp::Activate { input, ref activation, .. } => {
            Activated::new(step, input, activation, stages)?.write_to(step, out);
        }
        ImageOp::Upsample { input, .. } => upsample(step, step.read(input), grid(input), out),
        ImageOp::Add { first, second, output } => {
            let (first, second) = (step.read::<f32>(first), step.read::<f32>(second));
            let width = grid(output).width * grid(output).channels;
            step.for_rows(out, width, |row, out| {
                let terms = row_of(first, width, row).iter().zip(row_of(second, width, row));
                out.iter_mut().zip(terms).for_each(|(out, (a, b))| *out = a + b);
            });
        }
        ImageOp::Attention { queries, keys, values, scale, .. } => {
            attention::attend(step, [queries, keys, values], scale, stages, out);
        }
    }
    Ok(())
}

fn upsample<I: Isa>(step: &Step<I>, input: &[f32], grid: ImageShape, out: &mut [f32]) {
    let width = grid.width * grid.channels;
    step.for_rows(out, 2 * width, |row, out| {
        for (x, out) in out.chunks_mut(grid.channels).enumerate() {
            out.copy_from_slice(row_of(input, grid.channels, row / 2 * grid.width + x / 2));
        }
    });
}
