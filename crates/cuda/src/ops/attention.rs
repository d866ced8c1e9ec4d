//! Attention over the paged KV cache. Decodes take one launch. Prefills take two: the KV cache
//! write, then flash attention.

use bytemuck::{Pod, Zeroable};
use quantmill_graph::encoding;
use quantmill_graph::{Attention, Heads, KvCache, Norm, PAGE_TOKENS, Precision, Result};

use super::{LaunchHeader, Lowering};
use crate::driver::Address;
use crate::hardware::Hardware;
use crate::kernel::Kernel;

/// The most rows in a query tile, which one block of prefill attention takes.
pub const QUERY_TILE_ROWS: usize = 128;
/// Warps per block in the kernels where a warp takes one head of one row.
const ROW_WARPS: usize = 8;
const DECODE_WARPS: usize = 4;
/// The most KV splits: blocks that share one sequence's context in decode attention.
const MAX_SPLITS: usize = 16;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct HeadNorm {
    weight: Address,
    epsilon: f32,
    padding: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Args {
    header: LaunchHeader,
    query_tiles: Address,
    pages: Address,
    queries: Address,
    keys: Address,
    values: Address,
    frequencies: Address,
    cached_keys: Address,
    cached_values: Address,
    output: Address,
    partials: Address,
    arrivals: Address,
    query_norm: HeadNorm,
    key_norm: HeadNorm,
    magnitude: f32,
    scale: f32,
    window: u32,
    state_group: u32,
}

/// The size of the arrival counters. A context is split only if that gives at most two blocks per
/// SM, so one counter per SM is enough.
pub fn arrival_bytes(hardware: Hardware) -> usize {
    4 * hardware.multiprocessors
}

fn kernel(name: &'static str, warps: usize, heads: Heads) -> Kernel {
    Kernel::new::<Args>(name, warps)
        .define("QUERY_HEADS", heads.query)
        .define("KV_HEADS", heads.key_value)
        .define("HEAD_DIM", heads.dim)
        .define("PAGE_TOKENS", PAGE_TOKENS)
        .define("MIN_EXPONENT", KvCache::EXPONENTS[0])
        .define("MAX_EXPONENT", KvCache::EXPONENTS[1])
        .define("MAX_SCALE_EXPONENT", KvCache::MAX_SCALE_EXPONENT)
}

/// Defines the number of RoPE pairs, whether head norms follow RoPE, and the score softcap.
pub fn describe(
    kernel: Kernel,
    pairs: usize,
    norm_after_rope: bool,
    softcap: Option<f32>,
) -> Kernel {
    let kernel = kernel.define("ROTATED", pairs).define("NORM_AFTER_ROPE", norm_after_rope);
    kernel.define("SCORE_SOFTCAP", format!("{:?}f", softcap.unwrap_or(0.0)))
}

/// Mirrors `HEAD_BYTES` in kernels/flash_attention.cuh.
fn head_bytes(heads: Heads) -> usize {
    2 * heads.dim + 16
}

pub fn kv_cache_write(heads: Heads, precision: Precision) -> Kernel {
    let element = if precision == Precision::Exact { "float" } else { "u16" };
    kernel("kv_cache_write", ROW_WARPS, heads).define("CACHED", element)
}

pub fn exact(heads: Heads) -> Kernel {
    kernel("attention_exact", ROW_WARPS, heads)
}

/// The prefill kernel, and its shared memory in bytes.
pub fn prefill(hardware: Hardware, heads: Heads) -> (Kernel, usize) {
    let (queries, narrow) = (QUERY_TILE_ROWS * head_bytes(heads), heads.dim <= 128);
    let sized = |name, warps, keys: usize| {
        kernel(name, warps, heads).define("QUERY_TILE_ROWS", QUERY_TILE_ROWS).define("KEYS", keys)
    };
    // The `wgmma` kernel needs heads that are whole slices of 64. Heads above 128 leave too few
    // registers for it, and for 32 rows per warp in the `mma` kernel.
    if hardware.wgmma && matches!(heads.dim, 64 | 128) {
        let (keys, stages) = (128, 4);
        let kernel =
            sized("attention_wgmma", 4 + QUERY_TILE_ROWS / 16, keys).define("STAGES", stages);
        // Each stage also has two sets of shifts and two barriers.
        let stage_bytes = 2 * heads.dim * keys + 2 * 4 * keys + 16;
        return (kernel.wgmma(keys, false).wgmma(heads.dim, true), queries + stages * stage_bytes);
    }
    let (warps, keys) = if narrow { (4, 64) } else { (8, 32) };
    (sized("attention_mma", warps, keys), queries + 2 * keys * head_bytes(heads))
}

/// The decode kernel, and its shared memory in bytes.
pub fn decode(hardware: Hardware, heads: Heads) -> (Kernel, usize) {
    let (queries, stage) = (16 * head_bytes(heads), DECODE_WARPS * 32 * head_bytes(heads));
    let stages = ((hardware.half_shared_bytes() - queries) / stage).clamp(1, 4);
    let kernel = kernel("attention_decode", DECODE_WARPS, heads).define("STAGES", stages);
    (kernel.define("MAX_SPLITS", MAX_SPLITS), queries + stages * stage)
}

impl Lowering<'_> {
    pub(super) fn attention(&mut self, op: &Attention) -> Result<()> {
        let (heads, args, sections) = (op.layer.heads, self.attention_args(op)?, self.sections());
        let (decodes, query_tiles) = (self.bucket.decodes, self.bucket.query_tiles);
        let layer = &op.layer;
        let described =
            |kernel| describe(kernel, layer.rope.pairs(), layer.norm_after_rope, layer.softcap);
        if decodes > 0 {
            let head_tiles = heads.key_value * heads.group().div_ceil(16);
            let splits =
                (2 * self.hardware.multiprocessors / (decodes * head_tiles)).clamp(1, MAX_SPLITS);
            let args = Args {
                header: self.header(encoding::BatchHeader::DECODES_AT),
                query_tiles: self.in_batch(sections.decodes),
                partials: self.temporary(4 * (heads.dim + 4) * decodes * heads.query * splits),
                ..args
            };
            let (kernel, shared_bytes) = decode(self.hardware, heads);
            self.launch(described(kernel), [decodes, head_tiles, splits], args)
                .shared(shared_bytes)
                .attends = Some((op.layer.clone(), true));
        }
        if query_tiles > 0 {
            let precision = self.program.precision();
            let row_blocks = QUERY_TILE_ROWS.min(self.bucket.tokens).div_ceil(ROW_WARPS);
            self.launch(
                described(kv_cache_write(heads, precision)),
                [query_tiles, row_blocks, heads.key_value],
                args,
            );
            if precision == Precision::Exact {
                self.launch(described(exact(heads)), [query_tiles, row_blocks, heads.query], args);
            } else {
                let (kernel, shared_bytes) = prefill(self.hardware, heads);
                self.launch(described(kernel), [query_tiles * heads.query, 1, 1], args)
                    .shared(shared_bytes)
                    .attends = Some((op.layer.clone(), false));
            }
        }
        Ok(())
    }

    /// The arguments for prefill. Decode overrides a few.
    fn attention_args(&self, op: &Attention) -> Result<Args> {
        let layer = &op.layer;
        let head_norm = |norm: Option<&Norm>| -> Result<_> {
            let weight = self.optional(norm.map(|norm| &norm.weight))?;
            Ok(HeadNorm { weight, epsilon: norm.map_or(0.0, |norm| norm.epsilon), padding: 0 })
        };
        Ok(Args {
            header: self.header(encoding::BatchHeader::QUERY_TILES_AT),
            query_tiles: self.in_batch(self.sections().query_tiles),
            pages: self.in_batch(self.sections().pages),
            queries: self.value(op.queries)?,
            keys: self.value(op.keys)?,
            values: self.value(op.values)?,
            frequencies: self.tensor(&layer.rope.frequencies)?,
            cached_keys: self.tensor(&layer.cache.keys)?,
            cached_values: self.tensor(&layer.cache.values)?,
            output: self.value(op.output)?,
            partials: 0,
            arrivals: self.memory.arrivals.address(),
            query_norm: head_norm(layer.query_norm.as_ref())?,
            key_norm: head_norm(layer.key_norm.as_ref())?,
            magnitude: layer.rope.magnitude,
            scale: layer.scale,
            // No context comes near this, so a longer window hides nothing either.
            window: layer.window.map_or(0, |window| window.min(1 << 30) as u32),
            state_group: op.group as u32,
        })
    }
}
