//! Multi-head latent attention in fast precision. Prefills and decodes take one kernel, so a row has
//! the same bits in both unless its context is split.

use quantmill_graph::{Attention, PAGE_TOKENS, Result};

use super::attention_kernels::Options;
use super::{Lowering, TileList, Tiles};
use crate::hardware::Hardware;
use crate::kernel::Kernel;

/// Two warps share 16 queries.
const WARPS: usize = 8;
const BLOCK_QUERIES: usize = 8 * WARPS;
const MAX_SPLITS: usize = 128;
/// The elements of a result that a block of the merge takes.
const MERGED_ELEMENTS: usize = 64;

/// What a launch depends on, besides its layer.
#[derive(Clone, Copy)]
pub struct LatentLaunch {
    /// The most rows in a tile, if it is a decode.
    pub decode_rows: Option<usize>,
    pub splits: usize,
}

impl LatentLaunch {
    fn kernel(self, name: &'static str, options: Options) -> Kernel {
        let kernel = options.kernel(name, WARPS).define("SPLITS", self.splits);
        kernel.define("ROWS", self.decode_rows.unwrap_or(1))
    }

    /// The attention kernel, and its shared memory in bytes.
    pub fn attention(self, hardware: Hardware, options: Options) -> (Kernel, usize) {
        // Keys and latents are f16, each with 16 bytes of padding.
        let stage = PAGE_TOKENS * (2 * (options.heads.dim + options.latent.unwrap_or(0)) + 32);
        let scores = WARPS * 16 * PAGE_TOKENS * 4;
        let stages = ((hardware.shared_bytes - scores) / stage).min(4);
        let kernel = (self.kernel("latent_attention", options).define("STAGES", stages))
            .define("WRITES_CACHE", self.decode_rows.is_some() && options.writes_cache);
        (kernel, stages * stage + scores)
    }

    pub fn merge(self, options: Options) -> Kernel {
        self.kernel("latent_merge", options)
    }
}

impl Lowering<'_> {
    pub(super) fn latent_attention(&mut self, op: &Attention, tiles: Tiles) -> Result<()> {
        let (options, TileList { count, rows, .. }) = (Options::of(op), self.tile_list(tiles));
        let (queries, width) = (rows * options.heads.query, op.layer.value_heads().dim);
        let (mut args, blocks) = (self.attention_args(op, tiles)?, queries.div_ceil(BLOCK_QUERIES));
        let decode_rows = (!matches!(tiles, Tiles::Prefills)).then_some(rows);
        let splits = match decode_rows {
            Some(_) if !self.hardware.deterministic => {
                self.hardware.multiprocessors / (count * blocks)
            }
            _ => 1,
        };
        let launch = LatentLaunch { decode_rows, splits: splits.clamp(1, MAX_SPLITS) };
        if decode_rows.is_none() {
            self.write_cache(options, args, tiles);
        }
        if launch.splits > 1 {
            // Mirrors `Partial` in kernels/latent.cuh.
            args.partials = self.temporary(count * queries * launch.splits * 4 * (width + 4));
        }
        let (kernel, shared_bytes) = launch.attention(self.hardware, options);
        self.launch(kernel, [blocks, count, launch.splits], args).shared(shared_bytes).attends =
            Some((op.layer.clone(), tiles));
        if launch.splits > 1 {
            self.launch(launch.merge(options), [queries, count, width / MERGED_ELEMENTS], args);
        }
        Ok(())
    }
}
