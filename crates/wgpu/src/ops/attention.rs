//! Attention over the paged KV cache.

use quantmill_graph::{Attention, Heads, KvCache, Norm, PAGE_TOKENS, Result, Rows};

use super::{Lowering, THREADS};
use crate::adapter::CoopMatrices;
use crate::launch::Launch;
use crate::shader::Constants;

/// The number of workgroups that fills a large GPU. To reach it, contexts are split and fewer query
/// heads share a workgroup.
const ENOUGH_GROUPS: usize = 256;

/// Up to this context length, splitting saves less time than the merge launch costs.
const UNSPLIT_CONTEXT: usize = 2 * THREADS;

/// The number of KV splits that `attention_merge.wgsl` reads at once.
const SPLIT_MULTIPLE: usize = 4;

/// Heads this wide take more registers, in prefill and in decode.
const WIDE_DIM: usize = 256;

/// The most query heads that share one read of their keys and values, for narrow and wide heads.
const MAX_SHARED_HEADS: [usize; 2] = [4, 8];

/// The part of a wide head whose queries and accumulators one subgroup holds in prefill.
const PART_DIM: usize = 128;

/// One workgroup's part of prefill attention: see `attention_prefill.wgsl`.
#[derive(Clone, Copy)]
struct PrefillBlock {
    rows: usize,
    keys: usize,
    dim: usize,
    dim_parts: usize,
    threads: usize,
}

impl PrefillBlock {
    fn operand_octets(self) -> usize {
        let stride = self.dim / 8 + 1;
        (2 * self.keys * stride + self.rows * (self.keys / 8 + 1)).max(self.rows * stride)
    }

    fn exchange_columns(self) -> usize {
        (self.dim_parts * self.keys).max(self.dim / 8).max(self.threads / self.rows)
    }

    fn bytes(self) -> usize {
        16 * (self.operand_octets() + 8 + self.keys) + 4 * self.exchange_columns() * (self.rows + 4)
    }
}

impl Lowering<'_> {
    pub(super) fn attention(&mut self, op: &Attention) -> Result<()> {
        if op.keys_values.is_some() && !self.is_decoding() {
            let Heads { key_value, dim, .. } = op.layer.heads;
            let groups = (self.rows * key_value).div_ceil(THREADS / (dim / 8));
            let launch = self.with_kv_cache(self.launch("kv_cache_write", THREADS), op, true)?;
            self.push(launch.groups(groups).work(
                key_value * dim,
                12 * self.rows * key_value * dim,
                0,
            ))?;
        }
        match self.prefill_attention(op)? {
            Some(launch) => self.push(launch),
            None => self.decode_attention(op),
        }
    }

    /// The prefill launch on cooperative matrices, if sequences are long enough to fill them and
    /// the head fits in workgroup memory.
    fn prefill_attention(&self, op: &Attention) -> Result<Option<Launch>> {
        let filled = |matrices: &CoopMatrices| {
            !self.is_decoding()
                && self.rows >= matrices.side * self.bucket.decodes.max(self.bucket.query_tiles)
        };
        let (heads, Some(matrices)) = (op.layer.heads, self.coop_matrices().filter(filled)) else {
            return Ok(None);
        };
        let Some(block) = self.prefill_block(matrices, heads.dim) else { return Ok(None) };

        let PrefillBlock { rows, keys, dim, dim_parts, threads } = block;
        let tile_blocks = self.device.path.query_tile_rows() / rows;
        let launch =
            self.cooperating("attention_prefill", matrices, rows / matrices.side * dim_parts);
        let launch = (self.with_output_factors(self.with_kv_cache(launch, op, false)?, op)?)
            .with("TILE_BLOCKS", tile_blocks)
            .with("BLOCK_ROWS", rows)
            .with("BLOCK_KEYS", keys)
            .with("DIM_PARTS", dim_parts)
            .with("IN_PARTS", dim_parts > 1)
            .with("OPERAND_OCTETS", block.operand_octets())
            .with("EXCHANGE_COLUMNS", block.exchange_columns())
            .with("DIM_FRAGMENTS", dim / dim_parts / matrices.side)
            .with("KEY_FRAGMENTS", keys / matrices.side)
            .with("LOADS", (keys * dim / 8).div_ceil(threads))
            .with("QUERY_LOADS", (rows * dim / 8).div_ceil(threads))
            .bind("output", &self.value(op.output)?)
            .groups((self.bucket.query_tiles + self.bucket.decodes) * tile_blocks * heads.query);
        Ok(Some(self.with_attention_work(launch, heads, self.context(op))))
    }

    /// The block with the most keys that fits in a workgroup.
    fn prefill_block(
        &self,
        CoopMatrices { side, widths }: CoopMatrices,
        dim: usize,
    ) -> Option<PrefillBlock> {
        let dim_parts = if dim >= WIDE_DIM { dim / PART_DIM } else { 1 };
        // The accumulators of a whole query tile of the widest heads would not fit in registers.
        let rows = self.device.path.query_tile_rows() / dim.div_ceil(WIDE_DIM);
        let threads = rows / side * dim_parts * widths[1];
        let key_counts = [PAGE_TOKENS, 2 * side, side].into_iter();
        (key_counts.map(|keys| PrefillBlock { rows, keys, dim, dim_parts, threads }))
            .find(|block| block.bytes() <= self.workgroup_bytes() && threads <= self.max_threads())
    }

    /// Whether each row attends by itself: it is an output row, or its sequence's only row.
    fn is_decoding(&self) -> bool {
        self.bucket.query_tiles == 0 || self.kind == Rows::Outputs
    }

    fn context(&self, op: &Attention) -> usize {
        self.bucket.context.min(op.layer.window.unwrap_or(usize::MAX))
    }

    fn decode_attention(&mut self, op: &Attention) -> Result<()> {
        let (heads, decoding) = (op.layer.heads, self.is_decoding());
        let (all_heads, octets) = (self.rows * heads.query, heads.dim / 8);
        let (context, is_wide) = (self.context(op), heads.dim >= WIDE_DIM);
        let threads = if decoding { THREADS } else { THREADS / 2 };
        let most_splits = if context > UNSPLIT_CONTEXT { (context / THREADS).min(64) } else { 1 };
        // A workgroup with wide heads has enough loads in flight to keep a multiprocessor busy.
        let enough_groups = if is_wide { ENOUGH_GROUPS / 2 } else { ENOUGH_GROUPS };
        // Workgroup memory holds each head's query and probabilities, the threads' sums, and the
        // new position.
        let bytes = |shared: usize| 4 * shared * (heads.dim + threads) + 44 * threads + 96 * octets;
        let suits = |&shared: &usize| {
            heads.group().is_multiple_of(shared)
                && all_heads / shared * most_splits >= enough_groups
                && bytes(shared) <= self.workgroup_bytes()
        };
        let shared = (2..=MAX_SHARED_HEADS[usize::from(is_wide)]).rev().find(suits).unwrap_or(1);
        let splits = match most_splits.min(2 * ENOUGH_GROUPS * shared / all_heads) {
            ..2 => 1,
            splits => splits.next_multiple_of(SPLIT_MULTIPLE),
        };
        // A thread waits for memory once for each run of loads, so wide heads have longer runs.
        let (key_loads, value_loads) = match is_wide {
            true => [if shared <= 2 { 16 } else { 8 }; 2].into(),
            false => (if octets.is_multiple_of(4) { 4 } else { 2 }, octets.min(4)),
        };

        let output = self.value(op.output)?;
        let partials = (splits > 1)
            .then(|| self.temporary("attention partials", all_heads * splits * (heads.dim + 4)));
        let partials = partials.transpose()?;
        let writes_cache = decoding && op.keys_values.is_some();
        let launch =
            (self.with_kv_cache(self.reducing("attention_decode", threads), op, writes_cache)?)
                .with("OUTPUT_ROWS", self.kind == Rows::Outputs)
                .with("SHARED_HEADS", shared)
                .with("SPLIT", splits > 1)
                .with("KEY_LOADS", key_loads)
                .with("VALUE_LOADS", value_loads)
                .bind("output", partials.as_ref().unwrap_or(&output))
                .groups(all_heads / shared * splits)
                .dynamic_count(splits);
        let launch = self.with_attention_work(launch, heads, context);
        let Some(partials) = partials else {
            return self.push(self.with_output_factors(launch, op)?);
        };
        self.push(launch)?;

        let merge = (self.with_output_factors(self.launch("attention_merge", THREADS / 4), op)?)
            .with("QUADS", heads.dim / 4)
            .with("QUERY_HEADS", heads.query)
            .with("SPLIT_MULTIPLE", SPLIT_MULTIPLE)
            .bind("partials", &partials)
            .bind("output", &output)
            .groups((all_heads * heads.dim).div_ceil(THREADS))
            .dynamic_count(splits);
        self.push(merge)
    }

    /// Fills in `attention_output.wgsl`.
    fn with_output_factors(&self, launch: Launch, op: &Attention) -> Result<Launch> {
        Ok((launch.with("SINKS", op.layer.sinks.is_some()))
            .with("OUTPUT_GATE", op.layer.output_gate)
            .bind_some("sinks", self.tensor(op.layer.sinks.as_ref())?.as_ref())
            .bind("gates", &self.value(op.queries)?))
    }

    /// Records the work for the longest context in this bucket.
    fn with_attention_work(&self, launch: Launch, heads: Heads, context: usize) -> Launch {
        let position_bytes = heads.key_value * heads.dim * if self.is_fast() { 4 } else { 8 };
        let bytes = (self.bucket.decodes.max(1) * position_bytes).saturating_mul(context);
        let flops = (4 * self.rows * heads.query * heads.dim).saturating_mul(context);
        launch.work(
            format_args!("{}/{} x {}", heads.query, heads.key_value, heads.dim),
            bytes,
            flops,
        )
    }

    /// Fills in `attention.wgsl`.
    fn with_kv_cache(&self, launch: Launch, op: &Attention, writes_cache: bool) -> Result<Launch> {
        let (layer, heads) = (&op.layer, op.layer.heads);
        let operand = |read: bool, heads: usize, stride: usize, norm: &Option<Norm>| {
            (Constants::default().with("READ", read).with("HEADS", heads))
                .with("HEAD_STRIDE", stride / 4)
                .with("NORMED", norm.is_some())
                .with("EPSILON", norm.as_ref().map_or(0.0, |norm| norm.epsilon))
        };
        let norm_weight = |norm: &Option<Norm>| self.tensor(norm.as_ref().map(|norm| &norm.weight));
        let operands = vec![
            operand(true, heads.query, layer.query_stride(), &layer.query_norm),
            operand(writes_cache, heads.key_value, heads.dim, &layer.key_norm),
        ];
        let launch = match op.keys_values {
            Some([keys, values]) => {
                launch.bind("operand1", &self.value(keys)?).bind("new_values", &self.value(values)?)
            }
            None => launch,
        };
        Ok((launch.with("OPERAND", operands).with("WRITES_CACHE", writes_cache))
            .with("HALVES", self.is_fast())
            .with("HEAD_DIM", heads.dim)
            .with("OCTET_COUNT", heads.dim / 8)
            .with("MIN_BIASED_EXPONENT", (127 + KvCache::EXPONENTS[0]) as usize)
            .with("MAX_BIASED_EXPONENT", (127 + KvCache::EXPONENTS[1]) as usize)
            .with("MAX_SCALE_EXPONENT", KvCache::MAX_SCALE_EXPONENT as usize)
            .with("QUERY_HEADS", heads.query)
            .with("KV_HEADS", heads.key_value)
            .with("PAGE_TOKENS", PAGE_TOKENS)
            .with("WINDOW", layer.window.map_or(0, |window| window.min(i32::MAX as usize)))
            .with("STATE_GROUP", op.group)
            .with("MAGNITUDE", layer.rope.magnitude)
            .with("SCALE", layer.scale)
            .with("ROTATED_QUADS", layer.rope.pairs() / 4)
            .with("NORM_AFTER_ROPE", layer.norm_after_rope)
            .with("QUERY_NORMED", layer.query_norm.is_some())
            .with("VALUE_NORMED", layer.value_norm.is_some())
            .with("VALUE_EPSILON", layer.value_norm.unwrap_or(0.0))
            .with("SOFTCAPPED", layer.softcap.is_some())
            .with("SOFTCAP", layer.softcap.unwrap_or(0.0))
            .bind("key_cache", &self.device.buffer_of(&layer.cache.keys)?)
            .bind("value_cache", &self.device.buffer_of(&layer.cache.values)?)
            .bind("frequencies", &self.device.buffer_of(&layer.rope.frequencies)?)
            .bind("operand0", &self.value(op.queries)?)
            .bind_some("norm_weight0", norm_weight(&layer.query_norm)?.as_ref())
            .bind_some("norm_weight1", norm_weight(&layer.key_norm)?.as_ref()))
    }
}
