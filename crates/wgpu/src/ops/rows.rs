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

    pub(super) fn gate(&mut self, gate: Value, up: Value, output: Value) -> Result<()> {
        let launch = self.elementwise("GATE", &self.value(gate)?, output, None)?;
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
