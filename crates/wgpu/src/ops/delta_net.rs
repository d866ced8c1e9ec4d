//! Gated DeltaNet: one launch for the sequences that are decoding, and three for the others. In the
//! decode phase, the first takes sequences of any length.

use quantmill_graph::{DeltaNet, Phase, Result};

use super::{Lowering, THREADS};
use crate::launch::Launch;

const DIM: usize = DeltaNet::DIM;

/// The most threads that share a column of the state, each with a slice of its keys.
const SLICES: usize = 4;

/// The columns of the state that a workgroup of the scan holds. With four workgroups for each
/// head, 32 heads fill a large GPU.
const SCAN_COLUMNS: usize = 32;

/// The rows that the scan loads at once, and that a thread of the kernels around it takes at once.
const BLOCK_ROWS: usize = 8;

impl Lowering<'_> {
    pub(super) fn delta_net(&mut self, op: &DeltaNet) -> Result<()> {
        let has_tiles = self.bucket.query_tiles > 0;
        let decodes_tiles = has_tiles && self.phase == Some(Phase::Decode);
        if self.bucket.decodes > 0 || decodes_tiles {
            self.delta_net_decode(op, decodes_tiles)?;
        }
        if has_tiles && !decodes_tiles {
            self.delta_net_prefill(op)?;
        }
        Ok(())
    }

    /// With `prefills`, it also takes the sequences that are cut into query tiles.
    fn delta_net_decode(&mut self, op: &DeltaNet, prefills: bool) -> Result<()> {
        let (heads, slices) = (op.layer.heads.value, SLICES.min(self.max_threads() / DIM));
        let tiles = self.bucket.decodes + if prefills { self.bucket.query_tiles } else { 0 };
        let rows =
            if prefills { self.rows } else { self.rows.min(tiles * self.bucket.decode_rows) };
        let launch = (self.with_layer(self.reducing("delta_net_decode", slices * DIM), op)?)
            .with("SLICES", slices)
            .with("SLICE_QUADS", DIM / 4 / slices)
            .with("DRAFTS", prefills || self.bucket.decode_rows > 1)
            .with("PREFILLS", prefills)
            .groups(tiles * heads);
        let bytes = 8 * tiles * heads * DeltaNet::HEAD_STATE_LEN;
        self.push(launch.work(heads, bytes, flops(rows * heads)))
    }

    fn delta_net_prefill(&mut self, op: &DeltaNet) -> Result<()> {
        let (heads, channels) = (op.layer.heads.value, op.layer.heads.channels());
        let convolved = self.temporary("convolved rows", self.rows * channels)?;
        let convolve = self.over_rows("delta_net_convolve", op, channels / DIM)?;
        self.push(convolve.bind("convolved", &convolved).work(
            channels,
            8 * self.rows * channels,
            0,
        ))?;

        let threads = SLICES * SCAN_COLUMNS;
        let scan = (self.with_layer(self.launch("delta_net_scan", threads), op)?)
            .with("SLICES", SLICES)
            .with("SLICE_QUADS", DIM / 4 / SLICES)
            .with("BLOCK_ROWS", BLOCK_ROWS)
            .with("LOADS", BLOCK_ROWS * 2 * DIM / 4 / threads)
            .bind("convolved", &convolved)
            .groups(self.bucket.query_tiles * heads * DIM / SCAN_COLUMNS);
        self.push(scan.work(
            heads,
            4 * self.rows * (channels + heads * DIM),
            flops(self.rows * heads),
        ))?;

        let norm = self.over_rows("delta_net_norm", op, heads)?;
        self.push(norm.work(heads, 12 * self.rows * heads * DIM, 0))
    }

    /// Starts a launch that includes `delta_net_rows.wgsl`, for rows of this many heads.
    fn over_rows(&self, file: &'static str, op: &DeltaNet, heads: usize) -> Result<Launch> {
        let tiles = self.bucket.query_tiles;
        let groups_each = self.rows.div_ceil(tiles * BLOCK_ROWS);
        Ok((self.with_layer(self.launch(file, THREADS), op)?.with("HEADS", heads))
            .with("RUN_ROWS", BLOCK_ROWS)
            .groups(tiles * groups_each * (heads * DIM / 4).div_ceil(THREADS))
            .dynamic_count(groups_each))
    }

    /// Fills in `delta_net.wgsl`, and offers the op's other operands.
    fn with_layer(&self, launch: Launch, op: &DeltaNet) -> Result<Launch> {
        let layer = &op.layer;
        Ok((self.with_slots(
            launch,
            &layer.state,
            [layer.heads.value, DeltaNet::HEAD_STATE_LEN],
        )?)
        .with("DIM", DIM)
        .with("KEY_HEADS", layer.heads.key)
        .with("VALUE_HEADS", layer.heads.value)
        .with("TILED", layer.heads.tiled)
        .with("L2_EPSILON", DeltaNet::L2_EPSILON)
        .with("QUERY_SCALE", (DIM as f32).sqrt().recip())
        .with("EPSILON", layer.norm.epsilon)
        .bind("qkv", &self.value(op.qkv)?)
        .bind("gate", &self.value(op.gate)?)
        .bind("betas", &self.value(op.beta)?)
        .bind("alphas", &self.value(op.alpha)?)
        .bind("convolution", &self.device.buffer_of(&layer.convolution)?)
        .bind("decay_rates", &self.device.buffer_of(&layer.decay_rate)?)
        .bind("decay_biases", &self.device.buffer_of(&layer.decay_bias)?)
        .bind("norm_weight", &self.device.buffer_of(&layer.norm.weight)?)
        .bind("output", &self.value(op.output)?))
    }
}

/// The work of one row of this many heads: a decay, an update and two products with the state.
fn flops(heads: usize) -> usize {
    7 * heads * DIM * DIM
}
