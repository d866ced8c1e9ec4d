//! Gated DeltaNet. Decodes take one launch of the recurrent kernel, as does everything in exact
//! precision and in deterministic mode. Prefills take three launches of the chunked form: see
//! kernels/delta_net_chunk.cuh.

use std::mem::offset_of;

use bytemuck::{Pod, Zeroable};
use quantmill_graph::{DeltaHeads, DeltaNet, Precision, Result};

use super::prepack::{Prepack, Prepacker};
use super::{LaunchHeader, Lowering, QUERY_TILE_ROWS, TileList, Tiles};
use crate::driver::Address;
use crate::kernel::Kernel;

/// Rows in a chunk.
pub const CHUNK: usize = 32;
/// The sizes of `ChunkFactors` and `ChunkValues` in kernels/delta_net_chunk.cuh.
const FACTOR_BYTES: usize = 4 * CHUNK * (DeltaNet::DIM + 8 + CHUNK + 8 + 2);
const VALUE_BYTES: usize = 4 * CHUNK * (DeltaNet::DIM / SCAN_PARTS + 4);
/// Blocks of the scan that share one head's state.
const SCAN_PARTS: usize = 2;
const SCAN_STAGES: usize = 3;
const CHUNK_BYTES: usize = FACTOR_BYTES + SCAN_PARTS * VALUE_BYTES;
const STAGE_BYTES: usize = FACTOR_BYTES + VALUE_BYTES;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Args {
    header: LaunchHeader,
    query_tiles: Address,
    qkv: Address,
    gate: Address,
    beta: Address,
    alpha: Address,
    convolution: Address,
    decay_rate: Address,
    decay_bias: Address,
    norm_weight: Address,
    state: Address,
    output: Address,
    chunks: Address,
    epsilon: f32,
    padding: u32,
    prepack: Prepack,
}

const PREPACKER: Prepacker = Prepacker { offset: offset_of!(Args, prepack), takes_norm: false };

fn kernel(name: &'static str, warps: usize, heads: DeltaHeads) -> Kernel {
    Kernel::new::<Args>(name, warps)
        .define("KEY_HEADS", heads.key)
        .define("VALUE_HEADS", heads.value)
        .define("TILED", heads.tiled)
        .define("HEAD_STATE_LEN", DeltaNet::HEAD_STATE_LEN)
        .define("L2_EPSILON", format!("{:?}f", DeltaNet::L2_EPSILON))
}

/// Without `many_rows`, every sequence has one row.
pub fn recurrent(heads: DeltaHeads, many_rows: bool) -> Kernel {
    kernel("delta_net_recurrent", 16, heads).define("MANY_ROWS", many_rows)
}

/// The three kernels of a prefill, in order.
pub fn chunked(heads: DeltaHeads) -> [Kernel; 3] {
    let [chunks, scan] = ["delta_net_chunks", "delta_net_scan"].map(|name| {
        kernel(name, 4, heads).define("CHUNK", CHUNK).define("CHUNK_BYTES", CHUNK_BYTES)
    });
    [
        chunks.define("QUERY_TILE_ROWS", QUERY_TILE_ROWS),
        scan.define("STAGES", SCAN_STAGES).define("STAGE_BYTES", STAGE_BYTES),
        kernel("delta_net_gate", 8, heads),
    ]
}

impl Lowering<'_> {
    pub(super) fn delta_net(&mut self, op: &DeltaNet) -> Result<()> {
        self.recurrent_delta_net(op, Tiles::Decodes)?;
        match self.hardware.deterministic || self.program.precision() == Precision::Exact {
            true => self.recurrent_delta_net(op, Tiles::Prefills),
            false => self.chunked_delta_net(op),
        }
    }

    fn recurrent_delta_net(&mut self, op: &DeltaNet, tiles: Tiles) -> Result<()> {
        let (heads, TileList { count, rows, .. }) = (op.layer.heads, self.tile_list(tiles));
        if count > 0 {
            let (args, bytes) = (self.delta_net_args(op, tiles)?, heads.state_spec(count).bytes());
            let kernel = recurrent(heads, rows > 1 || self.hardware.deterministic);
            self.launch(kernel, [count, heads.value, 1], args).work("", 2 * bytes, 0);
            self.offer_to_prepack(args.output, PREPACKER);
        }
        Ok(())
    }

    fn chunked_delta_net(&mut self, op: &DeltaNet) -> Result<()> {
        let TileList { count: tiles, rows: tile_rows, .. } = self.tile_list(Tiles::Prefills);
        if tiles == 0 {
            return Ok(());
        }
        let (heads, tokens) = (op.layer.heads, self.bucket.tokens);
        let chunks = self.temporary((tokens / CHUNK + tiles) * heads.value * CHUNK_BYTES);
        let args = Args { chunks, ..self.delta_net_args(op, Tiles::Prefills)? };
        let [chunks, scan, gate] = chunked(heads);
        self.launch(chunks, [heads.value, tile_rows.div_ceil(CHUNK), tiles], args);
        self.launch(scan, [tiles, heads.value, SCAN_PARTS], args).shared(SCAN_STAGES * STAGE_BYTES);
        self.launch(gate, [tile_rows, tiles, 1], args);
        self.offer_to_prepack(args.output, PREPACKER);
        Ok(())
    }

    fn delta_net_args(&self, op: &DeltaNet, tiles: Tiles) -> Result<Args> {
        let (layer, tiles) = (&op.layer, self.tile_list(tiles));
        Ok(Args {
            header: tiles.header,
            query_tiles: tiles.address,
            qkv: self.value(op.qkv)?,
            gate: self.value(op.gate)?,
            beta: self.value(op.beta)?,
            alpha: self.value(op.alpha)?,
            convolution: self.tensor(&layer.convolution)?,
            decay_rate: self.tensor(&layer.decay_rate)?,
            decay_bias: self.tensor(&layer.decay_bias)?,
            norm_weight: self.tensor(&layer.norm.weight)?,
            state: self.tensor(&layer.state)?,
            output: self.value(op.output)?,
            chunks: 0,
            epsilon: layer.norm.epsilon,
            padding: 0,
            prepack: Prepack::default(),
        })
    }
}
