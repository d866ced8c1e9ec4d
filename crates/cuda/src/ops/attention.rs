//! Attention: one launch for the sequences that decode, and two for the others.

use bytemuck::{Pod, Zeroable};
use quantmill_graph::encoding;
use quantmill_graph::{Attention, Heads, KvCache, Norm, PAGE_TOKENS, Precision, Result};

use super::{Header, Lowering};
use crate::driver::Address;
use crate::hardware::Hardware;
use crate::kernel::Kernel;

/// The most rows of one sequence that a block of prefill attention takes.
pub const SPAN_ROWS: usize = 128;
/// Of the kernels in which a warp takes one head of one row.
const ROW_WARPS: usize = 8;
const DECODE_WARPS: usize = 4;
/// The most blocks that share one sequence's context.
const MOST_SPLITS: usize = 16;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct HeadNorm {
    gain: Address,
    epsilon: f32,
    padding: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Args {
    header: Header,
    spans: Address,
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

/// Contexts are split only while that leaves at most two blocks for each multiprocessor.
pub fn arrival_bytes(hardware: Hardware) -> usize {
    4 * hardware.multiprocessors
}

fn kernel(name: &'static str, warps: usize, heads: Heads) -> Kernel {
    Kernel::new::<Args>(name, warps)
        .define("QUERY_HEADS", heads.query)
        .define("KEY_HEADS", heads.key_value)
        .define("DIM", heads.dim)
        .define("PAGE_TOKENS", PAGE_TOKENS)
        .define("MIN_EXPONENT", KvCache::EXPONENTS[0])
        .define("MAX_EXPONENT", KvCache::EXPONENTS[1])
        .define("MAX_BOOST", KvCache::MAX_SCALE_EXPONENT)
}

/// Tells any of these kernels how many pairs rotate, whether norms come last, and the softcap.
pub fn describe(
    kernel: Kernel,
    pairs: usize,
    norm_after_rope: bool,
    softcap: Option<f32>,
) -> Kernel {
    let kernel = kernel.define("ROTATED", pairs).define("NORMS_LAST", norm_after_rope);
    kernel.define("SCORE_SOFTCAP", format!("{:?}f", softcap.unwrap_or(0.0)))
}

/// Mirrors `HEAD_BYTES` in kernels/flash.cuh.
fn head_bytes(heads: Heads) -> usize {
    2 * heads.dim + 16
}

pub fn cache_write(heads: Heads, precision: Precision) -> Kernel {
    let element = if precision == Precision::Exact { "float" } else { "u16" };
    kernel("cache_write", ROW_WARPS, heads).define("CACHED", element)
}

pub fn exact(heads: Heads) -> Kernel {
    kernel("attention_exact", ROW_WARPS, heads)
}

/// With its shared memory.
pub fn prefill(hardware: Hardware, heads: Heads) -> (Kernel, usize) {
    let (queries, narrow) = (SPAN_ROWS * head_bytes(heads), heads.dim <= 128);
    let sized = |name, warps, keys: usize| {
        kernel(name, warps, heads).define("SPAN_ROWS", SPAN_ROWS).define("KEYS", keys)
    };
    // `wgmma` reads whole slices of the cache, and wider heads leave too few registers for its
    // operands, or for 32 rows a warp.
    if hardware.wgmma && matches!(heads.dim, 64 | 128) {
        let (keys, stages) = (128, 4);
        let kernel = sized("attention_wgmma", 4 + SPAN_ROWS / 16, keys).define("STAGES", stages);
        // With two sets of shifts and two barriers.
        let stage_bytes = 2 * heads.dim * keys + 2 * 4 * keys + 16;
        return (kernel.wgmma(keys, false).wgmma(heads.dim, true), queries + stages * stage_bytes);
    }
    let (warps, keys) = if narrow { (4, 64) } else { (8, 32) };
    (sized("attention_mma", warps, keys), queries + 2 * keys * head_bytes(heads))
}

/// With its shared memory.
pub fn decode(hardware: Hardware, heads: Heads) -> (Kernel, usize) {
    let (queries, stage) = (16 * head_bytes(heads), DECODE_WARPS * 32 * head_bytes(heads));
    let stages = ((hardware.half_shared_bytes() - queries) / stage).clamp(1, 4);
    let kernel = kernel("attention_decode", DECODE_WARPS, heads).define("STAGES", stages);
    (kernel.define("MOST_SPLITS", MOST_SPLITS), queries + stages * stage)
}

impl Lowering<'_> {
    pub(super) fn attention(&mut self, op: &Attention) -> Result<()> {
        let (heads, args, sections) = (op.layer.heads, self.attention_args(op)?, self.sections());
        let (decodes, spans) = (self.bucket.decodes, self.bucket.query_tiles);
        let layer = &op.layer;
        let described =
            |kernel| describe(kernel, layer.rope.pairs(), layer.norm_after_rope, layer.softcap);
        if decodes > 0 {
            let head_tiles = heads.key_value * heads.group().div_ceil(16);
            let splits =
                (2 * self.hardware.multiprocessors / (decodes * head_tiles)).clamp(1, MOST_SPLITS);
            let args = Args {
                header: self.header(encoding::BatchHeader::DECODES_AT),
                spans: self.in_batch(sections.decodes),
                partials: self.temporary(4 * (heads.dim + 4) * decodes * heads.query * splits),
                ..args
            };
            let (kernel, shared_bytes) = decode(self.hardware, heads);
            self.launch(described(kernel), [decodes, head_tiles, splits], args)
                .shared(shared_bytes)
                .attends = Some((op.layer.clone(), true));
        }
        if spans > 0 {
            let precision = self.program.precision();
            let row_blocks = SPAN_ROWS.min(self.bucket.tokens).div_ceil(ROW_WARPS);
            self.launch(
                described(cache_write(heads, precision)),
                [spans, row_blocks, heads.key_value],
                args,
            );
            if precision == Precision::Exact {
                self.launch(described(exact(heads)), [spans, row_blocks, heads.query], args);
            } else {
                let (kernel, shared_bytes) = prefill(self.hardware, heads);
                self.launch(described(kernel), [spans * heads.query, 1, 1], args)
                    .shared(shared_bytes)
                    .attends = Some((op.layer.clone(), false));
            }
        }
        Ok(())
    }

    /// The arguments for the spans.
    fn attention_args(&self, op: &Attention) -> Result<Args> {
        let layer = &op.layer;
        let head_norm = |norm: Option<&Norm>| -> Result<_> {
            let gain = self.optional(norm.map(|norm| &norm.weight))?;
            Ok(HeadNorm { gain, epsilon: norm.map_or(0.0, |norm| norm.epsilon), padding: 0 })
        };
        Ok(Args {
            header: self.header(encoding::BatchHeader::QUERY_TILES_AT),
            spans: self.in_batch(self.sections().query_tiles),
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
