//! Mamba-2, and LFM's short convolution. As in DeltaNet, prefills take the chunked form of
//! kernels/mamba_chunk.cuh, except in exact precision and in deterministic mode.

use bytemuck::{Pod, Zeroable};
use quantmill_graph::{MAX_DECODE_ROWS, Mamba, MambaHeads, Precision, Result, ShortConvolution};

use super::delta_net::CHUNK;
use super::norm::RowNorm;
use super::{Extent, LaunchHeader, Lowering, QUERY_TILE_ROWS, TileList, Tiles};
use crate::driver::Address;
use crate::kernel::Kernel;

/// The size of `GroupChunk` in kernels/mamba_chunk.cuh.
const GROUP_CHUNK_BYTES: usize = 4 * CHUNK * (Mamba::STATE_DIM + 8 + 1);
/// The most heads that share one computation of their group's queries and keys.
const MAX_BLOCK_HEADS: usize = 8;
const MAX_SCAN_STAGES: usize = 3;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Args {
    header: LaunchHeader,
    query_tiles: Address,
    ubc: Address,
    time_step: Address,
    filters: Address,
    bias: Address,
    decay_rate: Address,
    time_step_bias: Address,
    skip: Address,
    state: Address,
    output: Address,
    chunks: Address,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct ConvolutionArgs {
    header: LaunchHeader,
    query_tiles: Address,
    input: Address,
    filters: Address,
    bias: Address,
    state: Address,
    output: Address,
    channels: u64,
}

/// The size of `HeadChunk` in kernels/mamba_chunk.cuh.
fn head_chunk_bytes(heads: MambaHeads) -> usize {
    CHUNK * (2 * (CHUNK + 8) + 4 * (heads.dim + 4 + 3))
}

fn block_heads(heads: MambaHeads) -> usize {
    (1..=MAX_BLOCK_HEADS).rfind(|&count| heads.group_size().is_multiple_of(count)).unwrap_or(1)
}

fn kernel(name: &'static str, warps: usize, heads: MambaHeads) -> Kernel {
    (Kernel::new::<Args>(name, warps).define("HEADS", heads.count).define("HEAD_DIM", heads.dim))
        .define("GROUPS", heads.groups)
        .define("HEAD_STATE_LEN", heads.head_state_len())
}

/// Without `many_rows`, every sequence has one row.
pub fn recurrent(heads: MambaHeads, many_rows: bool) -> Kernel {
    kernel("mamba_recurrent", 16, heads).define("MANY_ROWS", many_rows)
}

/// The two kernels of a prefill, in order.
pub fn chunked(heads: MambaHeads, stages: usize) -> [Kernel; 2] {
    let [chunks, scan] =
        [("mamba_chunks", 4), ("mamba_scan", heads.dim / 16)].map(|(name, warps)| {
            (kernel(name, warps, heads).define("CHUNK", CHUNK))
                .define("GROUP_CHUNK_BYTES", GROUP_CHUNK_BYTES)
                .define("HEAD_CHUNK_BYTES", head_chunk_bytes(heads))
        });
    let chunks = chunks.define("QUERY_TILE_ROWS", QUERY_TILE_ROWS);
    [chunks.define("BLOCK_HEADS", block_heads(heads)), scan.define("STAGES", stages)]
}

/// A thread takes `rows` rows.
pub fn short_convolution(taps: usize, rows: usize) -> Kernel {
    Kernel::new::<ConvolutionArgs>("short_convolution", 4).define("TAPS", taps).define("ROWS", rows)
}

impl Lowering<'_> {
    pub(super) fn mamba(&mut self, op: &Mamba, extent: Extent) -> Result<()> {
        self.recurrent_mamba(op, Tiles::Decodes)?;
        match self.hardware.deterministic || self.program.precision() == Precision::Exact {
            true => self.recurrent_mamba(op, Tiles::Prefills)?,
            false => self.chunked_mamba(op)?,
        }
        let (heads, norm) = (op.layer.heads, &op.layer.norm);
        let operands = [self.value(op.output)?, self.value(op.gate)?, self.tensor(&norm.weight)?];
        let norm = RowNorm::gated(operands, norm.epsilon, heads.width() / heads.groups);
        self.launch_norm(norm, op.output, extent)
    }

    fn recurrent_mamba(&mut self, op: &Mamba, tiles: Tiles) -> Result<()> {
        let (heads, TileList { count, rows, .. }) = (op.layer.heads, self.tile_list(tiles));
        if count > 0 {
            let (args, bytes) = (self.mamba_args(op, tiles)?, 4 * count * heads.slot_len());
            let kernel = recurrent(heads, rows > 1 || self.hardware.deterministic);
            self.launch(kernel, [count, heads.count, 1], args).work("", 2 * bytes, 0);
        }
        Ok(())
    }

    fn chunked_mamba(&mut self, op: &Mamba) -> Result<()> {
        let (heads, TileList { count: tiles, rows, .. }) =
            (op.layer.heads, self.tile_list(Tiles::Prefills));
        if tiles == 0 {
            return Ok(());
        }
        let chunk_bytes = heads.groups * GROUP_CHUNK_BYTES + heads.count * head_chunk_bytes(heads);
        let chunks = self.temporary((self.bucket.tokens / CHUNK + tiles) * chunk_bytes);
        let args = Args { chunks, ..self.mamba_args(op, Tiles::Prefills)? };
        let stage_bytes = GROUP_CHUNK_BYTES + head_chunk_bytes(heads);
        let stages = (self.hardware.shared_bytes / stage_bytes).min(MAX_SCAN_STAGES);
        let [chunks, scan] = chunked(heads, stages);
        self.launch(chunks, [heads.count / block_heads(heads), rows.div_ceil(CHUNK), tiles], args);
        self.launch(scan, [tiles, heads.count, 1], args).shared(stages * stage_bytes);
        Ok(())
    }

    fn mamba_args(&self, op: &Mamba, tiles: Tiles) -> Result<Args> {
        let (layer, tiles) = (&op.layer, self.tile_list(tiles));
        Ok(Args {
            header: tiles.header,
            query_tiles: tiles.address,
            ubc: self.value(op.ubc)?,
            time_step: self.value(op.time_step)?,
            filters: self.tensor(&layer.convolution.filters)?,
            bias: self.optional(layer.convolution.bias.as_ref())?,
            decay_rate: self.tensor(&layer.decay_rate)?,
            time_step_bias: self.tensor(&layer.time_step_bias)?,
            skip: self.tensor(&layer.skip)?,
            state: self.tensor(&layer.state)?,
            output: self.value(op.output)?,
            chunks: 0,
        })
    }

    pub(super) fn short_convolution(&mut self, op: &ShortConvolution) -> Result<()> {
        let lists = [Tiles::Decodes, Tiles::Prefills].map(|tiles| self.tile_list(tiles));
        for tiles in lists.into_iter().filter(|tiles| tiles.count > 0) {
            let channels = op.convolution.channels();
            let args = ConvolutionArgs {
                header: tiles.header,
                query_tiles: tiles.address,
                input: self.value(op.input)?,
                filters: self.tensor(&op.convolution.filters)?,
                bias: self.optional(op.convolution.bias.as_ref())?,
                state: self.tensor(&op.state)?,
                output: self.value(op.output)?,
                channels: channels as u64,
            };
            let rows = if tiles.rows == 1 { 1 } else { MAX_DECODE_ROWS };
            let kernel = short_convolution(op.convolution.taps, rows);
            let grid = [tiles.count, tiles.rows.div_ceil(rows), channels.div_ceil(kernel.threads)];
            self.launch(kernel, grid, args);
        }
        Ok(())
    }
}
