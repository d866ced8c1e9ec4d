//! Mamba-2 and the short convolution. Prefill and decode take the same kernels.

use quantmill_graph::{CausalConvolution, MAX_DECODE_ROWS, Mamba, Result, ShortConvolution};
use wgpu::Buffer;

use super::{Lowering, THREADS};
use crate::launch::Launch;

/// The rows that a thread of the convolution takes. One run holds a whole decode, and any history.
const RUN_ROWS: usize = 8;
const _: () = assert!(RUN_ROWS >= MAX_DECODE_ROWS && RUN_ROWS >= CausalConvolution::MAX_TAPS - 1);

/// The channels that a workgroup of the scan holds, which divide every head, and the threads that
/// share each. 64 heads of 64 then make two workgroups for each multiprocessor of a large GPU.
const SCAN_CHANNELS: usize = 16;
const SLICES: usize = 8;

impl Lowering<'_> {
    pub(super) fn short_convolution(&mut self, op: &ShortConvolution) -> Result<()> {
        let launch =
            self.convolve(&op.convolution, &self.value(op.input)?, &self.value(op.output)?)?;
        let launch = self.with_slots(launch, &op.state, [1, op.convolution.history_len()])?;
        self.push(launch.with("GATED", true))
    }

    pub(super) fn mamba(&mut self, op: &Mamba) -> Result<()> {
        let (layer, heads, output) = (&op.layer, op.layer.heads, self.value(op.output)?);
        let convolved = self.temporary("convolved rows", self.rows * heads.channels())?;
        let convolve = self.convolve(&layer.convolution, &self.value(op.ubc)?, &convolved)?;
        self.push(self.with_slots(convolve, &layer.state, [1, heads.slot_len()])?)?;

        let (threads, sequences) =
            (SLICES * SCAN_CHANNELS, self.bucket.decodes + self.bucket.query_tiles);
        let bytes =
            8 * (self.bucket.decodes.max(1) * heads.slot_len() + self.rows * heads.channels());
        let scan = (self.with_slots(
            self.launch("mamba_scan", threads),
            &layer.state,
            [1, heads.slot_len()],
        )?)
        .with("SLICES", SLICES)
        .with("SLICE_QUADS", Mamba::STATE_DIM / 4 / SLICES)
        .with("LOADS", SLICES * 2 * Mamba::STATE_DIM / 4 / threads)
        .with("HEADS", heads.count)
        .with("DIM", heads.dim)
        .with("GROUPS", heads.groups)
        .with("DRAFTS", self.bucket.decode_rows > 1)
        .bind("convolved", &convolved)
        .bind("gates", &self.value(op.gate)?)
        .bind("time_steps", &self.value(op.time_step)?)
        .bind("time_step_biases", &self.device.buffer_of(&layer.time_step_bias)?)
        .bind("decay_rates", &self.device.buffer_of(&layer.decay_rate)?)
        .bind("skips", &self.device.buffer_of(&layer.skip)?)
        .bind("output", &output)
        .groups(sequences * heads.width() / SCAN_CHANNELS);
        self.push(scan.work(heads.count, bytes, self.rows * heads.row_flops()))?;

        let quads = heads.width() / heads.groups / 4;
        let threads = quads.next_power_of_two().clamp(64, self.max_threads());
        let norm = (self.reducing("mamba_norm", threads).with("QUADS", quads))
            .with("GROUPS", heads.groups)
            .with("EPSILON", layer.norm.epsilon)
            .bind("norm_weight", &self.device.buffer_of(&layer.norm.weight)?)
            .bind("output", &output)
            .groups(self.rows * heads.groups);
        self.push(norm.work(heads.width(), 8 * self.rows * heads.width(), 0))
    }

    /// A launch of `causal_convolution.wgsl`, but for its slots.
    fn convolve(
        &self,
        convolution: &CausalConvolution,
        input: &Buffer,
        output: &Buffer,
    ) -> Result<Launch> {
        let (quads, threads, bucket) = (convolution.channels() / 4, THREADS / 4, self.bucket);
        let runs =
            if bucket.query_tiles > 0 { self.device.path.query_tile_rows() / RUN_ROWS } else { 1 };
        Ok((self.launch("causal_convolution", threads).with("QUADS", quads))
            .with("TAPS", convolution.taps)
            .with("HISTORY", convolution.taps - 1)
            .with("RUN_ROWS", RUN_ROWS)
            .with("DRAFTS", bucket.decode_rows > 1)
            .with("BIASED", convolution.bias.is_some())
            .bind_some("bias", self.tensor(convolution.bias.as_ref())?.as_ref())
            .bind("filters", &self.device.buffer_of(&convolution.filters)?)
            .bind("input", input)
            .bind("output", output)
            .groups((bucket.decodes + bucket.query_tiles) * runs * quads.div_ceil(threads))
            .dynamic_count(runs)
            .work(4 * quads, 32 * self.rows * quads, 0))
    }
}
