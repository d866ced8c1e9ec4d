//! A program compiled for a spread, once for small steps and once for those that stream weights.

use std::sync::Arc;

use quantmill_graph::{Batch, Error, Executable, KernelTime, Limits, Op, Program, Result};

use crate::assign::{Assignment, assign};
use crate::device::Shared;
use crate::pipeline::{HostValues, Pipeline};

/// With about this many rows for each matrix, the host takes as long to multiply by a weight as the
/// bus takes to carry it. That holds within a factor of two for desktops and servers alike.
const BREAK_EVEN_ROWS: usize = 16;

/// A batch of this many sequences should decode on the host, where its steps take no longer.
const MOST_DECODES: usize = 32;

pub struct SpreadExecutable {
    shared: Arc<Shared>,
    program: Program,
    limits: Limits,
    /// Each with the limits of the steps that it takes, the smaller first.
    pipelines: Vec<(Limits, Pipeline)>,
    host: HostValues,
}

/// The fewest tokens with which a step gains by streaming the weights of these ops. A token uses
/// only some of the experts, so mixtures need more.
pub fn least_streamed_tokens<'a>(program: &Program, ops: impl Iterator<Item = &'a Op>) -> usize {
    let sparsity = ops.map(|op| match op {
        Op::Experts(op) => op.up.shape().stack / program[op.selection.experts].width,
        _ => 1,
    });
    (BREAK_EVEN_ROWS * sparsity.max().unwrap_or(1)).max(MOST_DECODES + 1)
}

/// The limits of the steps that have too few tokens to stream.
pub fn small_step_limits(limits: Limits, least_streamed_tokens: usize) -> Limits {
    let cut = |count: usize| count.min(least_streamed_tokens.saturating_sub(1));
    let Limits { tokens, sequences, outputs, .. } = limits;
    Limits { tokens: cut(tokens), sequences: cut(sequences), outputs: cut(outputs), ..limits }
}

impl SpreadExecutable {
    pub fn new(shared: &Arc<Shared>, program: &Program, limits: Limits) -> Result<Self> {
        if program.ops().iter().any(|op| matches!(op, Op::Image(_) | Op::Exchange { .. })) {
            let what = "a program on images, or one in stages".into();
            return Err(Error::Unsupported { device: "a list of devices".into(), what });
        }
        let streaming = assign(shared, program, true)?;
        let streamed = program.ops().iter().zip(&streaming);
        let streamed = streamed.filter(|(_, it)| matches!(it, Assignment::Streamed(_)));
        let least_tokens = match (streamed.clone().next(), shared.streaming.least_tokens) {
            (None, _) => usize::MAX,
            (_, Some(tokens)) => tokens,
            _ => least_streamed_tokens(program, streamed.map(|(op, _)| op)),
        };

        let streams = limits.tokens >= least_tokens;
        let small = if streams { small_step_limits(limits, least_tokens) } else { limits };
        let mut pipelines = vec![];
        if small.tokens > 0 {
            let assignments = assign(shared, program, false)?;
            pipelines.push((small, Pipeline::new(shared, program, &assignments, small)?));
        }
        if streams {
            pipelines.push((limits, Pipeline::new(shared, program, &streaming, limits)?));
        }
        let (shared, program) = (Arc::clone(shared), program.clone());
        Ok(Self { shared, program, limits, pipelines, host: HostValues::default() })
    }

    fn run_step(
        &mut self,
        batch: &Batch,
        inputs: &[&[f32]],
        times: Option<&mut Vec<KernelTime>>,
    ) -> Result<()> {
        self.program.validate(self.limits, batch, inputs)?;
        for (&value, input) in self.program.inputs().iter().zip(inputs) {
            self.host.set(value, bytemuck::cast_slice(input));
        }
        let (_, pipeline) = (self.pipelines.iter_mut())
            .find(|(it, _)| batch.tokens.len() <= it.tokens && batch.outputs.len() <= it.outputs)
            .expect("the last has the limits that the batch was checked against");
        let _buffers = self.shared.lock_buffers();
        pipeline.run(&self.program, batch, &mut self.host, times)
    }
}

impl Executable for SpreadExecutable {
    fn submit(&mut self, batch: &Batch, inputs: &[&[f32]]) -> Result<()> {
        self.run_step(batch, inputs, None)
    }

    fn wait(&mut self) -> Result<()> {
        Ok(())
    }

    fn output(&self, index: usize) -> &[u32] {
        self.host.get(self.program.outputs()[index])
    }

    fn warm_up(&mut self) -> Result<()> {
        self.pipelines.iter_mut().try_for_each(|(_, pipeline)| pipeline.warm_up())
    }

    fn poison(&mut self) -> Result<()> {
        self.pipelines.iter_mut().try_for_each(|(_, pipeline)| pipeline.poison())
    }

    /// It times what the host does for each device, and not single kernels.
    fn profile(&mut self, batch: &Batch, inputs: &[&[f32]]) -> Result<Vec<KernelTime>> {
        let mut times = vec![];
        self.run_step(batch, inputs, Some(&mut times)).map(|()| times)
    }
}
