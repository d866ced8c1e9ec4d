//! The embedding lookup, the moves between row spaces, and the norms and elementwise ops that are not
//! fused into a GEMM.

use quantmill_graph::{
    Affine, LayerNorm, Norm, PREVIOUS_OUTPUT, Residual, Result, Rows, Tensor, Value, Weight,
};
use wgpu::Buffer;

use super::{Lowering, THREADS};
use crate::launch::Launch;

impl Lowering<'_> {
    pub(super) fn embed(
        &mut self,
        table: &Weight,
        scale: f32,
        axis: Option<usize>,
        previous: Option<&Tensor>,
        output: Value,
    ) -> Result<()> {
        let (weight, columns) = (self.device.weight_of(table)?, self.width(output));
        for shard in &weight.shards {
            let launch = (self.launch("embed", THREADS).and(&weight.constants(shard)))
                .with("COLUMNS", columns)
                .with("SCALE", scale)
                .with("BY_AXIS", axis.is_some())
                .with("AXIS", axis.unwrap_or(0))
                .with("FEEDBACK", previous.is_some())
                .with("PREVIOUS_OUTPUT", PREVIOUS_OUTPUT as usize)
                .with("LAST_TOKEN", table.shape().rows - 1)
                .bind_some("previous", self.tensor(previous)?.as_ref())
                .bind("weights", &shard.buffer)
                .bind("output", &self.value(output)?)
                .groups((self.rows * weight.layout.chunks).div_ceil(THREADS))
                .work(table.format(), 4 * self.rows * columns, 0);
            self.push(launch)?;
        }
        Ok(())
    }

    pub(super) fn rms_norm(&mut self, input: Value, norm: &Norm, output: Value) -> Result<()> {
        let launch = self.norm([input, output], Some(&norm.weight), norm.epsilon)?;
        self.push(launch)
    }

    pub(super) fn layer_norm(
        &mut self,
        input: Value,
        norm: &LayerNorm,
        output: Value,
    ) -> Result<()> {
        let launch = self.norm([input, output], norm.weight.as_ref(), norm.epsilon)?;
        let launch = launch.with("CENTRED", true).with("BIASED", norm.bias.is_some());
        self.push(launch.bind_some("bias", self.tensor(norm.bias.as_ref())?.as_ref()))
    }

    pub(super) fn post_norm(
        &mut self,
        [branch, base]: [Value; 2],
        norm: &Norm,
        scale: Option<&Tensor>,
        output: Value,
    ) -> Result<()> {
        let launch = (self.norm([branch, output], Some(&norm.weight), norm.epsilon)?)
            .with("RESIDUAL", true)
            .with("SCALED", scale.is_some())
            .bind("base", &self.value(base)?)
            .bind_some("scale", self.tensor(scale)?.as_ref());
        self.push(launch)
    }

    /// Starts a launch of `norm.wgsl`. A run is as long as the weight, or else a whole row.
    fn norm(
        &self,
        [input, output]: [Value; 2],
        weight: Option<&Tensor>,
        epsilon: f32,
    ) -> Result<Launch> {
        let columns = self.width(output);
        let run = weight.map_or(columns, |weight| weight.spec().len);
        let whole_quads = run.is_multiple_of(4);
        let vectors = if whole_quads { run / 4 } else { run };
        // With few rows the kernel is latency-bound, so each thread gets as few loads as possible.
        let most_threads = if self.decodes() { self.max_threads() } else { THREADS };
        let threads = vectors.next_power_of_two().clamp(64, most_threads);
        Ok((self.reducing("norm", threads).with("WHOLE_QUADS", whole_quads))
            .with("VECTORS", vectors)
            .with("TURNS", vectors.div_ceil(threads))
            .with("RUNS", columns / run)
            .with("EPSILON", epsilon)
            .with("WEIGHTED", weight.is_some())
            .bind("input", &self.value(input)?)
            .bind_some("weight", self.tensor(weight)?.as_ref())
            .bind("output", &self.value(output)?)
            .groups(self.rows * columns / run)
            .work(columns, 8 * self.rows * columns, 0))
    }

    pub(super) fn gate(
        &mut self,
        gate: Value,
        up: Value,
        up_offset: usize,
        output: Value,
    ) -> Result<()> {
        // The offset differs in every layer, so it is not a constant of the kernel.
        let launch = (self.elementwise("GATE", &self.value(gate)?, output, None)?)
            .with("UP_COLUMNS", self.width(up))
            .with("GATE_RUN", self.width(output) / self.width(gate))
            .dynamic_count(up_offset);
        self.push(launch.bind("up", &self.value(up)?))
    }

    pub(super) fn add(&mut self, branch: Value, residual: Residual, output: Value) -> Result<()> {
        self.push(self.elementwise("ADD", &self.value(branch)?, output, Some(residual))?)
    }

    pub(super) fn softcap(&mut self, input: Value, softcap: f32, output: Value) -> Result<()> {
        self.push(
            self.elementwise("APPLY_SOFTCAP", &self.value(input)?, output, None)?
                .with("SOFTCAP", softcap),
        )
    }

    pub(super) fn ungated(&mut self, input: Value, output: Value) -> Result<()> {
        self.push(self.elementwise("ACTIVATE", &self.value(input)?, output, None)?)
    }

    pub(super) fn clamp(
        &mut self,
        input: Value,
        [lower, upper]: &[Tensor; 2],
        output: Value,
    ) -> Result<()> {
        let launch = (self.elementwise("CLAMP", &self.value(input)?, output, None)?)
            .bind("lower", &self.device.buffer_of(lower)?)
            .bind("upper", &self.device.buffer_of(upper)?);
        self.push(launch)
    }

    pub(super) fn permute(&mut self, input: Value, order: &Tensor, output: Value) -> Result<()> {
        let launch = self.elementwise("PERMUTE", &self.value(input)?, output, None)?;
        self.push(launch.bind("order", &self.device.buffer_of(order)?))
    }

    pub(super) fn affine(&mut self, op: &Affine) -> Result<()> {
        let residual = op.base.map(|base| Residual { base, scale: 1.0 });
        let launch = (self.elementwise("AFFINE", &self.value(op.input)?, op.output, residual)?)
            .with("BIASED", op.bias.is_some())
            .bind("column_scales", &self.device.buffer_of(&op.scale)?)
            .bind_some("bias", self.tensor(op.bias.as_ref())?.as_ref());
        self.push(launch)
    }

    pub(super) fn gather(&mut self, input: Value, output: Value) -> Result<()> {
        let launch = self.elementwise("GATHER", &self.value(input)?, output, None)?;
        self.push(launch.with("INPUT_COLUMNS", self.width(input)))
    }

    pub(super) fn scatter(
        &mut self,
        [base, patches]: [Value; 2],
        adds: bool,
        output: Value,
    ) -> Result<()> {
        let launch = (self.elementwise("SCATTER", &self.value(base)?, output, None)?)
            .with("ADDS", adds)
            .with("ONLY_TEXT", self.program[base].rows == Rows::Text)
            .bind("patches", &self.value(patches)?);
        self.push(launch)
    }

    pub(super) fn pool(&mut self, input: Value, output: Value) -> Result<()> {
        self.push(self.elementwise("POOL", &self.value(input)?, output, None)?)
    }

    pub(super) fn elementwise(
        &self,
        kind: &'static str,
        first: &Buffer,
        output: Value,
        residual: Option<Residual>,
    ) -> Result<Launch> {
        let elements = self.rows * self.width(output);
        let launch = (self.launch("elementwise", THREADS).with(kind, true))
            .with("COLUMNS", self.width(output))
            .bind("first", first)
            .bind("output", &self.value(output)?)
            .groups(elements.div_ceil(THREADS))
            .work(kind.to_lowercase(), 8 * elements, 0);
        self.with_residual(launch, residual)
    }
}
