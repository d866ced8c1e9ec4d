//! The ops. Each divides its work into items for the thread pool.

pub mod attention;
mod delta_net;
pub mod experts;
mod gather;
pub mod head_linear;
pub mod image;
mod kv_cache;
mod logits;
mod mamba;
pub mod matmul;
mod rows;
mod sample;
mod slots;

use bytemuck::cast_slice_mut;
use quantmill_graph::{Linear, Op, Result};

use crate::isa::Isa;
use crate::step::Step;
use crate::workspace::Workspace;

/// The memory of the values that an op writes, in order, then empty slices.
pub type OutputSlices<'a> = [&'a mut [f32]; Linear::MAX_PROJECTIONS];

pub fn run<'a, I: Isa>(
    step: &Step<'a, I>,
    workspace: &mut Workspace,
    op: &'a Op,
    mut results: OutputSlices,
) -> Result<()> {
    let [out, second, ..] = &mut results;
    match op {
        Op::Linear(op) => matmul::linear(step, workspace, op, results)?,
        Op::Attention(op) => attention::attend(step, workspace, op, out)?,
        Op::DeltaNet(op) => delta_net::mix(step, op, out)?,
        Op::Mamba(op) => mamba::mix(step, workspace, op, out)?,
        Op::ShortConvolution(op) => mamba::short_convolution(step, op, out)?,
        Op::HeadLinear { input, projection, .. } => {
            head_linear::run(step, workspace, *input, projection, out)?
        }
        Op::Route(op) => experts::route(step, workspace, op, cast_slice_mut(out), second)?,
        Op::Experts(op) => experts::run(step, workspace, op, out)?,
        Op::Image(op) => image::run(step, workspace, op, out, second)?,
        Op::Embed { table, scale, axis, previous, .. } => {
            let previous = bytemuck::cast_slice(step.optional(previous.as_ref())?.unwrap_or(&[]));
            rows::embed(step, &*table.storage()?, *scale, *axis, previous, out);
        }
        Op::Norm { input, norm, .. } => rows::norm(step, *input, step.norm_params(norm)?, out),
        Op::LayerNorm { input, norm, .. } => rows::layer_norm(step, *input, norm, out)?,
        Op::PostNorm { branch, norm, base, scale, .. } => {
            let scale = step.optional(scale.as_ref())?.map_or(1.0, |scale| scale[0]);
            rows::post_norm(step, *branch, step.norm_params(norm)?, *base, scale, out);
        }
        &Op::Gate { gate, up, activation, output, .. } if step.width(gate) < step.width(output) => {
            rows::gate_heads(step, activation, gate, up, out);
        }
        Op::Gate { gate, up, up_offset, activation, .. } => {
            rows::gate(step, *activation, *gate, *up, *up_offset, out);
        }
        Op::Add { branch, residual, .. } => rows::add(step, *branch, *residual, out),
        Op::Softcap { input, softcap, .. } => rows::softcap(step, *input, *softcap, out),
        Op::Activate { input, activation, .. } => rows::activate(step, *input, *activation, out),
        Op::Clamp { input, bounds: [lower, upper], .. } => {
            rows::clamp(step, *input, [step.floats(lower)?[0], step.floats(upper)?[0]], out);
        }
        Op::Permute { input, order, .. } => gather::permute(step, *input, step.floats(order)?, out),
        Op::Affine(op) => rows::affine(step, op, out)?,
        Op::Gather { input, output } => gather::gather(step, *input, *output, out),
        Op::Scatter { base, patches, adds, .. } => {
            gather::scatter(step, *base, *patches, *adds, out)
        }
        Op::Pool { input, .. } => gather::pool(step, *input, out),
        Op::Sample { logits, .. } => sample::sample(step, *logits, cast_slice_mut(out)),
        Op::ProcessLogits { logits, .. } => logits::process_logits(step, *logits, out),
        Op::TopLogProbs { logits, sampled, .. } => {
            logits::top_log_probs(step, [*logits, *sampled], cast_slice_mut(out), second);
        }
        Op::LogProb { logits, .. } => logits::log_prob(step, *logits, out),
        Op::Exchange { .. } => {}
    }
    Ok(())
}
