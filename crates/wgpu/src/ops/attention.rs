//! Attention over the paged KV cache.

use quantmill_graph::{Attention, Heads, KvCache, Norm, PAGE_TOKENS, Result};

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

/// The most query heads that share one read of their keys and values.
const MAX_SHARED_HEADS: usize = 4;

impl Lowering<'_> {
    pub(super) fn attention(&mut self, op: &Attention) -> Result<()> {
        if !self.is_decoding() {
            let octets = self.rows * self.width(op.keys) / 8;
            let Heads { key_value, dim, .. } = op.layer.heads;
            let groups = (self.rows * key_value).div_ceil(THREADS / (dim / 8));
            let launch = self.with_kv_cache(self.launch("kv_cache_write", THREADS), op, true)?;
            self.push(launch.groups(groups).work(self.width(op.keys), 96 * octets, 0))?;
        }
        match self.prefill_attention(op)? {
            Some(launch) => self.push(launch),
            None => self.decode_attention(op),
        }
    }

    /// The prefill launch on cooperative matrices, if sequences are long enough to fill them and
    /// the head fits in workgroup memory.
    fn prefill_attention(&self, op: &Attention) -> Result<Option<Launch>> {
        let (heads, query_tile_rows) = (op.layer.heads, self.device.path.query_tile_rows());
        let operand_octets =
            2 * PAGE_TOKENS * (heads.dim / 8 + 1) + query_tile_rows.min(64) * (PAGE_TOKENS / 8 + 1);
        let fits = |_: &_| {
            16 * (operand_octets + 8 + PAGE_TOKENS) + 4 * PAGE_TOKENS * (query_tile_rows + 4)
                <= self.workgroup_bytes()
        };
        let filled = |matrices: &CoopMatrices| {
            self.rows >= matrices.side * self.bucket.decodes.max(self.bucket.query_tiles)
        };
        let Some(matrices) = self.coop_matrices().filter(fits).filter(filled) else {
            return Ok(None);
        };

        let workers = query_tile_rows / matrices.side;
        let query_tiles = self.bucket.query_tiles + self.bucket.decodes;
        let launch = (self.with_kv_cache(
            self.cooperating("attention_prefill", matrices, workers),
            op,
            false,
        )?)
        .with("QUERY_TILE_ROWS", query_tile_rows)
        .with("OPERAND_OCTETS", operand_octets)
        .with("DIM_FRAGMENTS", heads.dim / matrices.side)
        .with("PAGE_FRAGMENTS", PAGE_TOKENS / matrices.side)
        .with("LOADS", (PAGE_TOKENS * heads.dim / 8).div_ceil(workers * matrices.widths[1]))
        .with(
            "QUERY_LOADS",
            (query_tile_rows * heads.dim / 8).div_ceil(workers * matrices.widths[1]),
        )
        .bind("output", &self.value(op.output)?)
        .groups(query_tiles * heads.query);
        Ok(Some(self.with_attention_work(launch, heads, self.context(op))))
    }

    /// Whether no sequence has more than one row.
    fn is_decoding(&self) -> bool {
        self.bucket.query_tiles == 0
    }

    fn context(&self, op: &Attention) -> usize {
        self.bucket.context.min(op.layer.window.unwrap_or(usize::MAX))
    }

    fn decode_attention(&mut self, op: &Attention) -> Result<()> {
        let (heads, decoding) = (op.layer.heads, self.is_decoding());
        let (all_heads, octets) = (self.rows * heads.query, heads.dim / 8);
        let context = self.context(op);
        let most_splits = if context > UNSPLIT_CONTEXT { (context / THREADS).min(64) } else { 1 };
        let fills = |&shared: &usize| {
            heads.group().is_multiple_of(shared)
                && all_heads / shared * most_splits >= ENOUGH_GROUPS
        };
        let shared = (2..=MAX_SHARED_HEADS).rev().find(fills).unwrap_or(1);
        let splits = match most_splits.min(2 * ENOUGH_GROUPS * shared / all_heads) {
            ..2 => 1,
            splits => splits.next_multiple_of(SPLIT_MULTIPLE),
        };

        let threads = if decoding { THREADS } else { THREADS / 2 };
        let output = self.value(op.output)?;
        let partials = (splits > 1)
            .then(|| self.temporary("attention partials", all_heads * splits * (heads.dim + 4)));
        let partials = partials.transpose()?;
        let launch =
            (self.with_kv_cache(self.reducing("attention_decode", threads), op, decoding)?)
                .with("SHARED_HEADS", shared)
                .with("SPLIT", splits > 1)
                .with("KEY_LOADS", if octets.is_multiple_of(4) { 4 } else { 2 })
                .with("VALUE_LOADS", octets.min(4))
                .bind("output", partials.as_ref().unwrap_or(&output))
                .groups(all_heads / shared * splits)
                .dynamic_count(splits);
        self.push(self.with_attention_work(launch, heads, context))?;

        let Some(partials) = partials else { return Ok(()) };
        let merge = (self.launch("attention_merge", THREADS / 4).with("QUADS", heads.dim / 4))
            .with("QUERY_HEADS", heads.query)
            .with("SPLIT_MULTIPLE", SPLIT_MULTIPLE)
            .bind("partials", &partials)
            .bind("output", &output)
            .groups((all_heads * heads.dim).div_ceil(THREADS))
            .dynamic_count(splits);
        self.push(merge)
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
        let operand = |read: bool, heads: usize, norm: &Option<Norm>| {
            (Constants::default().with("READ", read).with("HEADS", heads))
                .with("NORMED", norm.is_some())
                .with("EPSILON", norm.as_ref().map_or(0.0, |norm| norm.epsilon))
        };
        let norm_weight = |norm: &Option<Norm>| self.tensor(norm.as_ref().map(|norm| &norm.weight));
        let operands = vec![
            operand(true, heads.query, &layer.query_norm),
            operand(writes_cache, heads.key_value, &layer.key_norm),
        ];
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
            .with("SOFTCAPPED", layer.softcap.is_some())
            .with("SOFTCAP", layer.softcap.unwrap_or(0.0))
            .bind("key_cache", &self.device.buffer_of(&layer.cache.keys)?)
            .bind("value_cache", &self.device.buffer_of(&layer.cache.values)?)
            .bind("frequencies", &self.device.buffer_of(&layer.rope.frequencies)?)
            .bind("operand0", &self.value(op.queries)?)
            .bind("operand1", &self.value(op.keys)?)
            .bind("new_values", &self.value(op.values)?)
            .bind_some("norm_weight0", norm_weight(&layer.query_norm)?.as_ref())
            .bind_some("norm_weight1", norm_weight(&layer.key_norm)?.as_ref()))
    }
}
