//! Attention over the paged KV cache. Decodes take one launch. Prefills take two: the KV cache
//! write, then flash attention. A layer that shares another's KV cache leaves out the write.
//!
//! In deterministic mode decodes take the prefill kernels too, so every row adds up its keys in the
//! same order.

use quantmill_graph::encoding::Sections;
use quantmill_graph::{Attention, Element, Norm, Result, Rows};

use super::attention_kernels::{
    Args, Decode, FAN_IN, HeadNorm, Options, PREPACKER, ROW_WARPS, exact, kv_cache_write,
    kv_splits, prefill,
};
use super::epilogue::{PlainSums, SplitK};
use super::prepack::Prepack;
use super::{Lowering, TileList, Tiles};
use crate::hardware::Hardware;

/// The most K splits of its inputs that decode attention adds up itself.
const MAX_INPUT_SPLITS: usize = 8;

/// The size of the arrival counters. A context is split only if that gives at most two blocks per
/// SM, and each counter serves at least two, so one counter per SM is enough.
pub fn arrival_bytes(hardware: Hardware) -> usize {
    4 * hardware.multiprocessors
}

impl Lowering<'_> {
    pub(super) fn attention(&mut self, op: &Attention) -> Result<()> {
        let lists: &[_] = match self.program[op.queries].rows {
            Rows::Outputs => &[Tiles::Outputs],
            _ => &[Tiles::Decodes, Tiles::Prefills],
        };
        let only_prefills = self.hardware.deterministic || op.layer.cache.element() == Element::F32;
        for &tiles in lists {
            match tiles {
                _ if self.tile_list(tiles).count == 0 => {}
                _ if op.layer.latent.is_some() && op.layer.cache.element() != Element::F32 => {
                    self.latent_attention(op, tiles)?
                }
                Tiles::Decodes | Tiles::Outputs if !only_prefills => {
                    self.decode_attention(op, tiles)?
                }
                _ => self.prefill_attention(op, tiles)?,
            }
        }
        Ok(())
    }

    fn decode_attention(&mut self, op: &Attention, tiles: Tiles) -> Result<()> {
        let (options, TileList { count, rows, .. }) = (Options::of(op), self.tile_list(tiles));
        let queries = rows * options.heads.group();
        let blocks = options.heads.key_value * queries.div_ceil(16) * options.value_parts();
        let splits = kv_splits(self.hardware, count * blocks);
        let slots = if splits > FAN_IN[0] { splits + FAN_IN[1] } else { splits };
        let mut args = self.attention_args(op, tiles)?;
        let inputs = self.take_over_reduction(op, &mut args).unwrap_or(SplitK::UNSPLIT);
        let partials = count * blocks * queries.min(16) * slots;
        args.partials = self.temporary(partials * options.partial_bytes());
        let follows_attention = self.lowered.launches.last().is_some_and(|it| it.attends.is_some());
        let late_loads = !options.writes_cache && follows_attention;
        let (all_blocks, input_splits) = (count * blocks, inputs.splits);
        let decode = Decode { rows, splits, blocks: all_blocks, late_loads, input_splits };
        let (kernel, shared_bytes) = decode.kernel(self.hardware, options);
        self.launch(kernel, [count, blocks, splits], args).shared(shared_bytes).attends =
            Some((op.layer.clone(), tiles));
        self.offer_to_prepack(args.output, PREPACKER);
        Ok(())
    }

    /// If the last launch only adds up the K splits of queries, keys and values that nothing else
    /// reads, drops it, and points `args` at its partial results. Those stay in the workspace for
    /// the launch that takes its place.
    fn take_over_reduction(&mut self, op: &Attention, args: &mut Args) -> Option<SplitK> {
        let ([keys, values], last) = (op.keys_values?, self.lowered.launches.last()?);
        let PlainSums { operands, partials } = last.sums.clone()?;
        let partials_of = |output| Some(operands.iter().find(|it| it.output == output)?.partials);
        let sources = [args.queries, args.keys, args.values].map(partials_of);
        let is_only_reader = self.bucket.query_tiles == 0
            && operands.len() == sources.len()
            && [op.queries, keys, values].into_iter().all(|it| self.program.readers(it) == 1);
        if !is_only_reader || op.layer.output_gate || partials.splits > MAX_INPUT_SPLITS {
            return None;
        }
        (args.queries, args.keys, args.values) = (sources[0]?, sources[1]?, sources[2]?);
        args.split_stride = partials.stride as u32;
        self.lowered.launches.pop();
        Some(partials)
    }

    fn prefill_attention(&mut self, op: &Attention, tiles: Tiles) -> Result<()> {
        let (options, TileList { count, rows, .. }) = (Options::of(op), self.tile_list(tiles));
        let (args, heads) = (self.attention_args(op, tiles)?, options.heads);
        self.write_cache(options, args, tiles);
        if options.element == Element::F32 {
            self.launch(exact(options), [count, rows.div_ceil(ROW_WARPS), heads.query], args);
            return Ok(());
        }
        let packs_heads = !matches!(tiles, Tiles::Prefills);
        let (kernel, shared_bytes, block_queries) = prefill(self.hardware, options, packs_heads);
        let head_sets = if packs_heads { heads.key_value } else { heads.query };
        let query_blocks = (rows * heads.query / head_sets).div_ceil(block_queries);
        let grid = [count * head_sets * options.value_parts(), query_blocks, 1];
        self.launch(kernel, grid, args).shared(shared_bytes).attends =
            Some((op.layer.clone(), tiles));
        self.offer_to_prepack(args.output, PREPACKER);
        Ok(())
    }

    /// Writes the rows of these tiles to the KV cache, unless the layer shares another's.
    pub(super) fn write_cache(&mut self, options: Options, args: Args, tiles: Tiles) {
        let TileList { count, rows, .. } = self.tile_list(tiles);
        if options.writes_cache {
            let grid =
                [count, rows.div_ceil(ROW_WARPS), options.heads.key_value / options.warp_heads()];
            self.launch(kv_cache_write(options), grid, args);
        }
    }

    pub(super) fn attention_args(&self, op: &Attention, tiles: Tiles) -> Result<Args> {
        let layer = &op.layer;
        let head_norm = |norm: Option<&Norm>| -> Result<_> {
            let weight = self.optional(norm.map(|norm| &norm.weight))?;
            Ok(HeadNorm { weight, epsilon: norm.map_or(0.0, |norm| norm.epsilon), padding: 0 })
        };
        let (tiles, latent_norm) =
            (self.tile_list(tiles), layer.latent.as_ref().map(|it| &it.norm));
        let operand = |index: usize| op.keys_values.map_or(Ok(0), |both| self.value(both[index]));
        Ok(Args {
            header: tiles.header,
            query_tiles: tiles.address,
            tokens: self.in_batch(Sections::TOKENS),
            pages: self.in_batch(self.sections().pages),
            queries: self.value(op.queries)?,
            keys: operand(0)?,
            values: operand(1)?,
            frequencies: self.tensor(&layer.rope.frequencies)?,
            axes: self.optional(layer.rope.axes.as_ref())?,
            sinks: self.optional(layer.sinks.as_ref())?,
            latent_queries: op.latent_queries.map_or(Ok(0), |it| self.value(it))?,
            latent_weight: self.optional(latent_norm.map(|norm| &norm.weight))?,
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
            value_epsilon: layer.value_norm.or(latent_norm.map(|norm| norm.epsilon)).unwrap_or(0.0),
            split_stride: 0,
            prepack: Prepack::default(),
        })
    }
}
