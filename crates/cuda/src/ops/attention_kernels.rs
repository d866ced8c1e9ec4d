//! The attention kernels' arguments and variants, and the shared memory that each needs.

use std::mem::offset_of;

use bytemuck::{Pod, Zeroable};
use quantmill_graph::{Attention, Element, Heads, KvCache, Mask, PAGE_TOKENS, QueryGrowth};

use super::LaunchHeader;
use super::prepack::{Prepack, Prepacker};
use crate::driver::Address;
use crate::hardware::Hardware;
use crate::kernel::{Kernel, Wgmma};

/// The most rows in a query tile, which one block of prefill attention takes.
pub const QUERY_TILE_ROWS: usize = 128;
/// Warps per block in the kernels where a warp takes one head of one row.
pub const ROW_WARPS: usize = 8;
/// The most elements of a head whose results one warp accumulates.
const MAX_VALUE_DIM: usize = 256;
/// The size of the keys that `wgmma` prefill takes at a time.
const MAX_STAGE_BYTES: usize = 32 << 10;
/// The most blocks of decode attention that share an SM.
const MAX_RESIDENT_DECODES: usize = 4;
/// The most partial results that one block of decode attention merges: with one level of merging,
/// and with two.
pub const FAN_IN: [usize; 2] = [16, 8];

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct HeadNorm {
    pub weight: Address,
    pub epsilon: f32,
    pub padding: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Args {
    pub header: LaunchHeader,
    pub query_tiles: Address,
    pub tokens: Address,
    pub pages: Address,
    pub queries: Address,
    pub keys: Address,
    pub values: Address,
    pub frequencies: Address,
    pub axes: Address,
    pub sinks: Address,
    pub latent_queries: Address,
    pub latent_weight: Address,
    pub cached_keys: Address,
    pub cached_values: Address,
    pub output: Address,
    pub partials: Address,
    pub arrivals: Address,
    pub query_norm: HeadNorm,
    pub key_norm: HeadNorm,
    pub magnitude: f32,
    pub scale: f32,
    pub window: u32,
    pub state_group: u32,
    pub value_epsilon: f32,
    pub split_stride: u32,
    pub prepack: Prepack,
}

pub const PREPACKER: Prepacker = Prepacker { offset: offset_of!(Args, prepack), takes_norm: false };

/// The options of a layer that are compiled into its kernels.
#[derive(Clone, Copy)]
pub struct Options {
    pub heads: Heads,
    /// Of the KV cache.
    pub element: Element,
    pub mask: Mask,
    pub rope_pairs: usize,
    pub rope_axes: bool,
    pub query_norm: bool,
    pub key_norm: bool,
    pub norm_after_rope: bool,
    pub value_norm: bool,
    pub softcap: Option<f32>,
    pub sinks: bool,
    pub output_gate: bool,
    pub writes_cache: bool,
    pub query_growth: Option<QueryGrowth>,
    /// The width of the latent, if the layer has one.
    pub latent: Option<usize>,
}

impl Options {
    pub fn of(Attention { layer, keys_values, .. }: &Attention) -> Self {
        Self {
            heads: layer.heads,
            element: layer.cache.element(),
            mask: layer.mask,
            rope_pairs: layer.rope.pairs(),
            rope_axes: layer.rope.axes.is_some(),
            query_norm: layer.query_norm.is_some(),
            key_norm: layer.key_norm.is_some(),
            norm_after_rope: layer.norm_after_rope,
            value_norm: layer.value_norm.is_some() || layer.latent.is_some(),
            softcap: layer.softcap,
            sinks: layer.sinks.is_some(),
            output_gate: layer.output_gate,
            writes_cache: keys_values.is_some(),
            query_growth: layer.query_growth,
            latent: layer.latent.as_ref().map(|_| layer.value_heads().dim),
        }
    }

    fn value_dim(self) -> usize {
        self.latent.map_or(self.heads.dim.min(MAX_VALUE_DIM), |width| width / 2)
    }

    /// How many blocks share the elements of one head's result.
    pub fn value_parts(self) -> usize {
        self.heads.dim / self.value_dim()
    }

    /// How many KV heads of a row one warp writes to the KV cache.
    pub fn warp_heads(self) -> usize {
        let Heads { key_value, dim, .. } = self.heads;
        if dim <= 128 && key_value.is_multiple_of(2) { 2 } else { 1 }
    }

    /// Mirrors `QUERY_BYTES`, `KEY_BYTES` and `VALUE_BYTES` in kernels/flash_attention.cuh.
    fn shared_bytes(self) -> [usize; 3] {
        let (dim, size) = (self.heads.dim, self.element.bytes());
        [2 * dim, size * dim, size * self.value_dim()].map(|bytes| bytes + 16)
    }

    /// Mirrors `Partial` in kernels/attention_decode.cu.
    pub fn partial_bytes(self) -> usize {
        4 * (self.value_dim() + 4)
    }

    pub fn kernel(self, name: &'static str, warps: usize) -> Kernel {
        let cached = match self.element {
            Element::I8 => "u8",
            Element::F16 => "u16",
            _ => "float",
        };
        Kernel::new::<Args>(name, warps)
            .define("CACHED", cached)
            .define("QUERY_HEADS", self.heads.query)
            .define("KV_HEADS", self.heads.key_value)
            .define("HEAD_DIM", self.heads.dim)
            .define("VALUE_DIM", self.value_dim())
            .define("RESULT_DIM", self.latent.unwrap_or(self.heads.dim))
            .define("LATENT", self.latent.is_some())
            .define("GROWTH_PERIOD", self.query_growth.map_or(0, |it| it.period.min(1 << 30)))
            .define("GROWTH_RATE", format!("{:?}f", self.query_growth.map_or(0.0, |it| it.rate)))
            .define("PAGE_TOKENS", PAGE_TOKENS)
            .define("MIN_EXPONENT", KvCache::EXPONENTS[0])
            .define("MAX_EXPONENT", KvCache::EXPONENTS[1])
            .define("MAX_SCALE_EXPONENT", KvCache::MAX_SCALE_EXPONENT)
            .define("BY_ROW", self.mask == Mask::ByRow)
            .define("ROTATED", self.rope_pairs)
            .define("ROPE_AXES", self.rope_axes)
            .define("QUERY_NORM", self.query_norm)
            .define("KEY_NORM", self.key_norm)
            .define("NORM_AFTER_ROPE", self.norm_after_rope)
            .define("VALUE_NORM", self.value_norm)
            .define("SCORE_SOFTCAP", format!("{:?}f", self.softcap.unwrap_or(0.0)))
            .define("SINKS", self.sinks)
            .define("OUTPUT_GATE", self.output_gate)
    }
}

pub fn kv_cache_write(options: Options) -> Kernel {
    options.kernel("kv_cache_write", ROW_WARPS).define("WARP_HEADS", options.warp_heads())
}

pub fn exact(options: Options) -> Kernel {
    options.kernel("attention_exact", ROW_WARPS)
}

/// The prefill kernel, its shared memory in bytes, and the queries that a block takes. With
/// `packs_heads` it is for decodes, and a block takes all the heads that share a KV head.
pub fn prefill(hardware: Hardware, options: Options, packs_heads: bool) -> (Kernel, usize, usize) {
    let (dim, [query_bytes, key_bytes, value_bytes]) = (options.heads.dim, options.shared_bytes());
    let sized = |name, warps, queries: usize, keys: usize| {
        (options.kernel(name, warps).define("BLOCK_QUERIES", queries).define("KEYS", keys))
            .define("PACKED_HEADS", if packs_heads { options.heads.group() } else { 1 })
            .define("WHOLE_TILES", queries == QUERY_TILE_ROWS && !packs_heads)
    };
    // The `wgmma` kernel needs heads that are whole slices of 64 f16.
    if hardware.wgmma && options.element == Element::F16 && matches!(dim, 64 | 128 | 256 | 512) {
        let (queries, keys) = (QUERY_TILE_ROWS, (MAX_STAGE_BYTES / (2 * dim)).min(128));
        let shared_queries = dim > 128;
        let kernel = (sized("attention_wgmma", 4 + queries / 16, queries, keys)
            .define("MULTIPROCESSORS", hardware.multiprocessors)
            .define("SHARED_QUERIES", u8::from(shared_queries))
            .wgmma(keys, if shared_queries { Wgmma::SharedA } else { Wgmma::Plain }))
        .wgmma(options.value_dim(), Wgmma::TransposedB);
        // Two stages of keys and two of values, each with two sets of shifts and two barriers.
        let stages = 2 * keys * 2 * (dim + options.value_dim()) + 4 * (2 * 4 * keys + 16);
        return (kernel, queries * (2 * dim + 4) + stages, queries);
    }
    let keys = if dim <= 128 { 64 } else { 32 };
    // Heads above 128 leave too few registers for 32 queries per warp, and a decode has few.
    let warp_queries = if dim <= 128 && !packs_heads { 32 } else { 16 };
    let stages = keys * (key_bytes + value_bytes);
    let most = if packs_heads { QUERY_TILE_ROWS / 2 } else { QUERY_TILE_ROWS };
    let queries = most.min(1 << ((hardware.shared_bytes - stages) / query_bytes).ilog2());
    let kernel = sized("attention_mma", queries / warp_queries, queries, keys);
    (kernel, queries * query_bytes + stages, queries)
}

/// The KV splits of decode attention: how many blocks share each context, if `blocks` would run
/// without splitting. A few KV heads need more than one block can merge to fill the card.
pub fn kv_splits(hardware: Hardware, blocks: usize) -> usize {
    let to_fill = hardware.multiprocessors / blocks;
    if to_fill >= 2 * FAN_IN[0] {
        return to_fill.min(FAN_IN[1].pow(2));
    }
    (2 * hardware.multiprocessors / blocks).clamp(1, FAN_IN[0])
}

/// What a launch of decode attention depends on, besides its layer.
#[derive(Clone, Copy)]
pub struct Decode {
    /// The most rows of a sequence.
    pub rows: usize,
    pub splits: usize,
    /// The blocks of the grid, before any split.
    pub blocks: usize,
    /// Whether the kernel before it writes the positions that it reads.
    pub late_loads: bool,
    /// The partial results that each query, key and value is the sum of.
    pub input_splits: usize,
}

impl Decode {
    /// The kernel, and its shared memory in bytes.
    pub fn kernel(self, hardware: Hardware, options: Options) -> (Kernel, usize) {
        let has_two_levels = self.splits > FAN_IN[0];
        let [query_bytes, key_bytes, value_bytes] = options.shared_bytes();
        let fixed = 16 * query_bytes + 2 * self.rows * key_bytes;
        let stage = 16 * (key_bytes + value_bytes);
        // In the end, a warp's stages hold its partial results.
        let least_stages = (16 * options.partial_bytes()).div_ceil(stage);
        let warps = if fixed + 4 * least_stages * stage <= hardware.shared_bytes { 4 } else { 2 };
        // Shallower pipelines let more blocks run in one wave, if there are registers for them.
        let most = if options.heads.dim <= 128 { MAX_RESIDENT_DECODES } else { 2 };
        let resident = self.blocks.div_ceil(hardware.multiprocessors).clamp(2, most);
        let room = hardware.shared_bytes_for(resident).saturating_sub(fixed);
        let stages = (room / (warps * stage)).clamp(least_stages, 4);
        let kernel = (options.kernel("attention_decode", warps).define("STAGES", stages))
            .define("RESIDENT_BLOCKS", resident)
            .define("ROWS", self.rows)
            .define("TWO_LEVELS", has_two_levels)
            .define("FAN_IN", FAN_IN[usize::from(has_two_levels)])
            .define("WRITES_CACHE", options.writes_cache)
            .define("LATE_LOADS", self.late_loads)
            .define("INPUT_SPLITS", self.input_splits);
        (kernel, fixed + stages * warps * stage)
    }
}
