//! Attention over the paged KV cache.

use std::ops::Range;

use quantmill_graph::{Attention, Element, Heads, Latent, Mask, PAGE_TOKENS, Phase, Result, Rows};

use super::kv_cache::Role;
use super::{Lowering, THREADS};
use crate::adapter::CoopMatrices;
use crate::launch::Launch;

/// The number of workgroups that fills a large GPU. To reach it, fewer query heads share
/// a workgroup.
const ENOUGH_GROUPS: usize = 256;

/// Up to this context length, splitting saves less time than the merge launch costs.
const UNSPLIT_CONTEXT: usize = 2 * THREADS;

/// The number of KV splits that `attention_merge.wgsl` reads at once.
const SPLIT_MULTIPLE: usize = 4;

/// The most KV splits of a row.
const MAX_SPLITS: usize = 64;

/// Rows whose partial results would take more than this are attended to in several launches.
const MAX_PARTIAL_BYTES: usize = 16 << 20;

/// Heads this wide take more registers, in prefill and in decode.
const WIDE_DIM: usize = 256;

/// The most query heads that share one read of their keys and values, for narrow and wide heads.
const MAX_SHARED_HEADS: [usize; 2] = [4, 8];

/// The part of a wide head whose queries and accumulators one subgroup holds in prefill.
const PART_DIM: usize = 128;

/// From this context length on, a workgroup of prefill attention takes a whole query tile and not
/// half of one, as long as that leaves enough of them.
const MIN_TALL_CONTEXT: usize = 1024;

/// The threads that share four rows in `attention_f32.wgsl`.
const TEAM_LANES: usize = 16;

/// Without cooperative matrices, sequences of this many rows on average are attended to in tiles.
const MIN_TILED_ROWS: usize = 16;

/// One workgroup's part of prefill attention: see `attention_prefill.wgsl`.
#[derive(Clone, Copy)]
struct PrefillBlock {
    rows: usize,
    keys: usize,
    dim: usize,
    dim_parts: usize,
    is_latent: bool,
    threads: usize,
    /// The parts in which the queries pass through workgroup memory.
    query_rounds: usize,
}

impl PrefillBlock {
    fn key_dim(self) -> usize {
        if self.is_latent { Latent::ROPE_DIM } else { self.dim }
    }

    /// The products that add up to a score.
    fn score_parts(self) -> usize {
        self.dim_parts + usize::from(self.is_latent)
    }

    fn operand_octets(self) -> usize {
        let [stride, key_stride] = [self.dim, self.key_dim()].map(|dim| dim / 8 + 1);
        (self.keys * (key_stride + stride) + self.rows * (self.keys / 8 + 1))
            .max(self.rows * (self.dim / 8 / self.query_rounds + 1))
    }

    fn exchange_columns(self) -> usize {
        (self.score_parts() * self.keys).max(self.dim / 8).max(self.threads / self.rows)
    }

    fn bytes(self) -> usize {
        16 * (self.operand_octets() + 8 + self.keys) + 4 * self.exchange_columns() * (self.rows + 4)
    }
}

/// One workgroup's part of decode attention: see `attention_decode.wgsl`.
struct DecodeBlock {
    threads: usize,
    shared_heads: usize,
    /// The KV splits of each row, if the results go through a merge.
    splits: Option<usize>,
    /// Whether its results are whole halves of chunks, and workgroup memory has room for them.
    can_stage: bool,
}

impl Lowering<'_> {
    pub(super) fn attention(&mut self, op: &Attention) -> Result<()> {
        // Where no row needs another's key, the decode kernel can write the KV cache itself.
        let fuses_write = op.keys_values.is_some()
            && op.layer.latent.is_none()
            && self.is_decoding()
            && self.bucket.decode_rows <= 1
            && op.layer.cache.element() != Element::I8;
        if fuses_write {
            return self.decode_attention(op, Role::WritesAndAttends);
        }
        self.kv_cache_write(op)?;
        let (dim, tiles) =
            (op.layer.value_heads().dim, self.bucket.decodes.max(self.bucket.query_tiles));
        let fills = |rows: usize| match self.phase {
            Some(phase) => phase == Phase::Prefill,
            None => !self.is_decoding() && self.rows >= rows * tiles,
        };
        let prefill = match self.coop_matrices() {
            Some(matrices) if fills(matrices.side) => self.prefill_on_matrices(matrices, op),
            // The decode kernel is the faster one if a group of heads shares its reads.
            None if fills(MIN_TILED_ROWS)
                && op.layer.heads.group() == 1
                && op.layer.latent.is_none() =>
            {
                self.prefill_in_f32(dim)
            }
            _ => None,
        };
        let Some((launch, block_rows)) = prefill else {
            return self.decode_attention(op, Role::Attends);
        };
        let tile_blocks = self.device.path.query_tile_rows() / block_rows;
        let blocks = (self.bucket.query_tiles + self.bucket.decodes) * tile_blocks;
        let launch = self.with_kv_cache(launch, op, Role::Attends)?;
        let launch = (self.with_output_factors(launch, op)?)
            .with("TILE_BLOCKS", tile_blocks)
            .with("BLOCK_ROWS", block_rows)
            .bind("output", &self.value(op.output)?)
            .groups(blocks * op.layer.heads.query);
        self.push(self.with_attention_work(launch, op, self.rows))
    }

    /// The kernel and the rows of its blocks, unless the head is too wide for registers or for
    /// workgroup memory.
    fn prefill_in_f32(&self, dim: usize) -> Option<(Launch, usize)> {
        // That memory holds the queries, the probabilities, and a vector for each thread.
        let bytes = |rows: usize| 4 * rows * dim + 16 * TEAM_LANES * (rows + 4 + rows / 4);
        let fits = |&rows: &usize| dim <= WIDE_DIM && bytes(rows) <= self.workgroup_bytes();
        let rows = [32, 16].into_iter().find(fits)?;
        let launch =
            (self.launch("attention_f32", rows / 4 * TEAM_LANES).with("LANES", TEAM_LANES))
                .with("OCTET_TURNS", (dim / 8).div_ceil(TEAM_LANES));
        Some((launch, rows))
    }

    /// The same on cooperative matrices.
    fn prefill_on_matrices(
        &self,
        matrices: CoopMatrices,
        op: &Attention,
    ) -> Option<(Launch, usize)> {
        let block @ PrefillBlock { rows, keys, dim, dim_parts, threads, query_rounds, .. } =
            self.prefill_block(matrices, op)?;
        let launch =
            (self.cooperating("attention_prefill", matrices, rows / matrices.side * dim_parts))
                .with("BLOCK_KEYS", keys)
                .with("DIM_PARTS", dim_parts)
                .with("IN_PARTS", block.score_parts() > 1)
                .with("ROTATED_FRAGMENTS", Latent::ROPE_DIM / matrices.side)
                .with("KEY_LOADS", (keys * block.key_dim() / 8).div_ceil(threads))
                .with("OPERAND_OCTETS", block.operand_octets())
                .with("EXCHANGE_COLUMNS", block.exchange_columns())
                .with("DIM_FRAGMENTS", dim / dim_parts / matrices.side)
                .with("QUERY_ROUNDS", query_rounds)
                .with("ROUND_FRAGMENTS", dim / dim_parts / query_rounds / matrices.side)
                .with("KEY_FRAGMENTS", keys / matrices.side)
                .with("SCORE_TURNS", (keys / 8 * rows).div_ceil(threads))
                .with("LOADS", (keys * dim / 8).div_ceil(threads))
                .with("QUERY_LOADS", (rows * dim / 8).div_ceil(threads));
        Some((launch, rows))
    }

    /// The block with the most keys that fits in a workgroup. Its rows change no bits of a result.
    fn prefill_block(
        &self,
        CoopMatrices { side, widths }: CoopMatrices,
        op: &Attention,
    ) -> Option<PrefillBlock> {
        let (dim, is_latent) = (op.layer.value_heads().dim, op.layer.latent.is_some());
        let dim_parts = if dim >= WIDE_DIM { (dim / PART_DIM).next_power_of_two() } else { 1 };
        let tile_rows = self.device.path.query_tile_rows();
        // The accumulators of more rows of the widest heads would not fit in registers.
        let rows = tile_rows / 2 / dim.div_ceil(WIDE_DIM);
        let threads = rows / side * dim_parts * widths[1];
        let fits = |block: &PrefillBlock| {
            block.bytes() <= self.workgroup_bytes() && block.threads <= self.max_threads()
        };
        let of =
            |keys| PrefillBlock { rows, keys, dim, dim_parts, is_latent, threads, query_rounds: 1 };
        let short = [PAGE_TOKENS, 2 * side, side].map(of).into_iter().find(fits)?;
        let tall = PrefillBlock { rows: tile_rows, threads: 2 * threads, query_rounds: 2, ..short };
        let is_tall = short.score_parts() == 1
            && dim.is_multiple_of(tall.query_rounds * side)
            && self.context(op) >= MIN_TALL_CONTEXT
            && self.rows / tile_rows * op.layer.heads.query >= ENOUGH_GROUPS / 2;
        Some(if is_tall && fits(&tall) { tall } else { short })
    }

    /// Whether each row attends by itself: it is an output row, or its sequence is decoding.
    fn is_decoding(&self) -> bool {
        self.bucket.query_tiles == 0 || self.kind == Rows::Outputs
    }

    /// The most positions that a row sees. A window does not limit how far ahead that is.
    fn context(&self, op: &Attention) -> usize {
        let is_causal = op.layer.mask == Mask::Causal || self.is_decoding();
        self.bucket.context.min(op.layer.window.filter(|_| is_causal).unwrap_or(usize::MAX))
    }

    /// Divides decode attention. Only the sharing of heads, which changes no bits, follows the row
    /// count. The rows of a prompt are many, so they are not split.
    fn decode_block(&self, op: &Attention) -> DecodeBlock {
        let (heads, context) = (op.layer.value_heads(), self.context(op));
        let decodes =
            self.phase.map_or(self.is_decoding() || self.has_few_rows(), |it| it == Phase::Decode);
        let threads = if decodes { THREADS } else { THREADS / 2 };
        // A window may start anywhere in a page.
        let reach = self.bucket.context.min(context.saturating_add(PAGE_TOKENS));
        let splits =
            (decodes && context > UNSPLIT_CONTEXT).then(|| reach.div_ceil(threads).min(MAX_SPLITS));
        let all_groups = self.rows * heads.query * splits.unwrap_or(1);
        // A workgroup with wide heads has enough loads in flight to keep a multiprocessor busy.
        let is_wide = heads.dim >= WIDE_DIM;
        let enough_groups = if is_wide { ENOUGH_GROUPS / 2 } else { ENOUGH_GROUPS };
        // Workgroup memory holds each head's query and probabilities, the threads' sums, and the
        // new position.
        let bytes =
            |shared: usize| 4 * shared * (heads.dim + threads) + 44 * threads + 12 * heads.dim;
        let suits = |&shared: &usize| {
            heads.group().is_multiple_of(shared)
                && all_groups / shared >= enough_groups
                && bytes(shared) <= self.workgroup_bytes()
        };
        let shared_heads =
            (2..=MAX_SHARED_HEADS[usize::from(is_wide)]).rev().find(suits).unwrap_or(1);
        let splits = splits.map(|splits| splits.next_multiple_of(SPLIT_MULTIPLE));
        let can_stage = heads.dim.is_multiple_of(16)
            && bytes(shared_heads) + 4 * shared_heads * heads.dim <= self.workgroup_bytes();
        DecodeBlock { threads, shared_heads, splits, can_stage }
    }

    fn decode_attention(&mut self, op: &Attention, role: Role) -> Result<()> {
        let (heads, octets) = (op.layer.value_heads(), op.layer.value_heads().dim / 8);
        let DecodeBlock { threads, shared_heads, splits, can_stage } = self.decode_block(op);
        // A thread waits for memory once for each run of loads, so wide heads have longer runs, and
        // so do int8 octets, which are half the size.
        let run = match op.layer.cache.element() {
            _ if heads.dim >= WIDE_DIM && shared_heads <= 2 => 16,
            _ if heads.dim >= WIDE_DIM => 8,
            Element::I8 => 8,
            _ => 4,
        };
        let launch = (self.with_kv_cache(self.reducing("attention_decode", threads), op, role)?)
            .with("SHARED_HEADS", shared_heads)
            .with("SPLIT", splits.is_some())
            .with("MAX_SPLITS", MAX_SPLITS)
            .with("UNSPLIT_CONTEXT", UNSPLIT_CONTEXT)
            .with("KEY_LOADS", run.min(1_usize << octets.trailing_zeros()))
            .with("VALUE_LOADS", run.min(octets));
        let (output, row_groups) = (self.value(op.output)?, heads.query / shared_heads);
        let Some(splits) = splits else {
            let mut launch = self.with_output_factors(launch, op)?.bind("output", &output);
            if can_stage {
                launch = (launch.with("RESULT_HALVES", shared_heads * heads.dim / 16))
                    .offer_staging(&output, heads.query * heads.dim);
            }
            return self.push(self.with_attention_work(
                launch.groups(self.rows * row_groups),
                op,
                self.rows,
            ));
        };

        let row_words = heads.query * splits * (heads.dim + 4);
        let most_bytes = MAX_PARTIAL_BYTES.min(self.device.gpu.max_binding_bytes);
        let most_rows = (most_bytes / 4 / row_words).clamp(1, self.rows);
        let partials = self.temporary("attention partials", most_rows * row_words)?;
        let launch = launch.bind("output", &partials).dynamic_count(splits);
        for first in (0..self.rows).step_by(most_rows) {
            let rows = first..self.rows.min(first + most_rows);
            let part = launch.clone().rows(&rows).groups(rows.len() * row_groups * splits);
            self.push(self.with_attention_work(part, op, rows.len()))?;
            self.push(self.merge(op, &rows)?.bind("partials", &partials).dynamic_count(splits))?;
        }
        Ok(())
    }

    fn merge(&self, op: &Attention, rows: &Range<usize>) -> Result<Launch> {
        let heads = op.layer.value_heads();
        Ok((self.with_output_factors(self.launch("attention_merge", THREADS / 4), op)?)
            .with("QUADS", heads.dim / 4)
            .with("QUERY_HEADS", heads.query)
            .with("SPLIT_MULTIPLE", SPLIT_MULTIPLE)
            .bind("output", &self.value(op.output)?)
            .rows(rows)
            .groups((rows.len() * heads.query * heads.dim).div_ceil(THREADS)))
    }

    /// Fills in `attention_output.wgsl`.
    fn with_output_factors(&self, launch: Launch, op: &Attention) -> Result<Launch> {
        Ok((launch.with("SINKS", op.layer.sinks.is_some()))
            .with("OUTPUT_GATE", op.layer.output_gate)
            .bind_some("sinks", self.tensor(op.layer.sinks.as_ref())?.as_ref())
            .bind("gates", &self.value(op.queries)?))
    }

    /// Records the work of this many rows, for the longest context in this bucket.
    fn with_attention_work(&self, launch: Launch, op: &Attention, rows: usize) -> Launch {
        let (Heads { query, key_value, dim }, context) = (op.layer.value_heads(), self.context(op));
        let position_bytes =
            key_value * (op.layer.heads.dim + dim) * op.layer.cache.element().bytes();
        let bytes = (self.bucket.decodes.clamp(1, rows) * position_bytes).saturating_mul(context);
        let flops = (4 * rows * query * dim).saturating_mul(context);
        launch.work(format_args!("{query}/{key_value} x {dim}"), bytes, flops)
    }
}
