//! The embedding lookup, and the norm and elementwise ops when they are not fused into a GEMM.

use quantmill_graph::{Norm, PREVIOUS_OUTPUT, Residual, Result, Tensor, Value, Weight};
use wgpu::Buffer;

use super::{Lowering, THREADS};
use crate::launch::Launch;

impl Lowering<'_> {
    pub(super) fn embed(
        &mut self,
        table: &Weight,
        scale: f32,
        previous: Option<&Tensor>,
        output: Value,
    ) -> Result<()> {
        let (weight, columns) = (self.device.weight_of(table)?, self.width(output));
        for shard in &weight.shards {
            let launch = (self.launch("embed", THREADS).and(&weight.constants(shard)))
                .with("COLUMNS", columns)
                .with("SCALE", scale)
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

    pub(super) fn norm(&mut self, input: Value, norm: &Norm, output: Value) -> Result<()> {
        let columns = self.width(input);
        let launch = self.with_input(
            self.reducing("rms_norm", THREADS),
            &self.value(input)?,
            columns,
            Some(norm),
        )?;
        let launch = launch.bind("output", &self.value(output)?).groups(self.rows);
        self.push(launch.work(columns, 8 * self.rows * columns, 0))
    }

    pub(super) fn post_norm(
        &mut self,
        [branch, base]: [Value; 2],
        norm: &Norm,
        scale: Option<&Tensor>,
        output: Value,
    ) -> Result<()> {
        let (columns, run) = (self.width(output), norm.weight.spec().len);
        let whole_quads = run.is_multiple_of(4);
        let vectors = if whole_quads { run / 4 } else { run };
        // With few rows the kernel is latency-bound, so each thread gets as few loads as possible.
        let as_for_few = self.has_few_rows() || self.is_invariant();
        let most_threads = if as_for_few { self.max_threads() } else { THREADS };
        let threads = vectors.next_power_of_two().clamp(64, most_threads);
        let launch = (self.reducing("post_norm", threads).with("WHOLE_QUADS", whole_quads))
            .with("VECTORS", vectors)
            .with("TURNS", vectors.div_ceil(threads))
            .with("RUNS", columns / run)
            .with("EPSILON", norm.epsilon)
            .with("SCALED", scale.is_some())
            .bind("branch", &self.value(branch)?)
            .bind("base", &self.value(base)?)
            .bind("norm_weight", &self.device.buffer_of(&norm.weight)?)
            .bind_some("scale", self.tensor(scale)?.as_ref())
            .bind("output", &self.value(output)?)
            .groups(self.rows * columns / run);
        self.push(launch.work(columns, 12 * self.rows * columns, 0))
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

    pub(super) fn select(&mut self, input: Value, output: Value) -> Result<()> {
        self.push(self.elementwise("SELECT", &self.value(input)?, output, None)?)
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
