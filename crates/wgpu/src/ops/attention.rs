//! Attention over the paged cache.

use quantmill_graph::{Attention, Heads, KvCache, Norm, PAGE_TOKENS, Result};

use super::{Lowering, THREADS};
use crate::adapter::Matrices;
use crate::launch::Launch;
use crate::shader::Constants;

/// Workgroups that fill a large GPU. Contexts are split, and heads kept apart, to reach this.
const ENOUGH_GROUPS: usize = 256;

/// Up to this context, splitting saves less than the launch that merges costs.
const UNSPLIT_CONTEXT: usize = 2 * THREADS;

/// Spans that `merge.wgsl` reads at once.
const SPAN_MULTIPLE: usize = 4;

/// Query heads that may share one reading of their keys and values.
const MAX_SHARED: usize = 4;

impl Lowering<'_> {
    pub(super) fn attention(&mut self, op: &Attention) -> Result<()> {
        if !self.is_decoding() {
            let octets = self.rows * self.width(op.keys) / 8;
            let Heads { key_value, dim, .. } = op.layer.heads;
            let groups = (self.rows * key_value).div_ceil(THREADS / (dim / 8));
            let launch = self.with_cache(self.launch("append", THREADS), op, true)?;
            self.push(launch.groups(groups).work(self.width(op.keys), 96 * octets, 0))?;
        }
        match self.flash(op)? {
            Some(launch) => self.push(launch),
            None => self.attend(op),
        }
    }

    /// The launch on cooperative matrices, if sequences are long enough to fill them and the head
    /// fits in workgroup memory.
    fn flash(&self, op: &Attention) -> Result<Option<Launch>> {
        let (heads, run_rows) = (op.layer.heads, self.device.path.run_rows());
        let operand_octets =
            2 * PAGE_TOKENS * (heads.dim / 8 + 1) + run_rows.min(64) * (PAGE_TOKENS / 8 + 1);
        let fits = |_: &_| {
            16 * (operand_octets + 8 + PAGE_TOKENS) + 4 * PAGE_TOKENS * (run_rows + 4)
                <= self.workgroup_bytes()
        };
        let filled = |matrices: &Matrices| {
            self.rows >= matrices.side * self.bucket.decodes.max(self.bucket.query_tiles)
        };
        let Some(matrices) = self.matrices().filter(fits).filter(filled) else { return Ok(None) };

        let workers = run_rows / matrices.side;
        let runs = self.bucket.query_tiles + self.bucket.decodes;
        let launch = (self.with_cache(self.cooperating("flash", matrices, workers), op, false)?)
            .with("RUN_ROWS", run_rows)
            .with("OPERAND_OCTETS", operand_octets)
            .with("DIM_FRAGMENTS", heads.dim / matrices.side)
            .with("PAGE_FRAGMENTS", PAGE_TOKENS / matrices.side)
            .with("LOADS", (PAGE_TOKENS * heads.dim / 8).div_ceil(workers * matrices.widths[1]))
            .with("QUERY_LOADS", (run_rows * heads.dim / 8).div_ceil(workers * matrices.widths[1]))
            .bind("output", &self.value(op.output)?)
            .groups(runs * heads.query);
        Ok(Some(self.with_attention_work(launch, heads, self.context(op))))
    }

    /// Whether no sequence has more than one row.
    fn is_decoding(&self) -> bool {
        self.bucket.query_tiles == 0
    }

    fn context(&self, op: &Attention) -> usize {
        self.bucket.context.min(op.layer.window.unwrap_or(usize::MAX))
    }

    fn attend(&mut self, op: &Attention) -> Result<()> {
        let (heads, decoding) = (op.layer.heads, self.is_decoding());
        let (all_heads, octets) = (self.rows * heads.query, heads.dim / 8);
        let context = self.context(op);
        let most_spans = if context > UNSPLIT_CONTEXT { (context / THREADS).min(64) } else { 1 };
        let fills = |&shared: &usize| {
            heads.group().is_multiple_of(shared) && all_heads / shared * most_spans >= ENOUGH_GROUPS
        };
        let shared = (2..=MAX_SHARED).rev().find(fills).unwrap_or(1);
        let spans = match most_spans.min(2 * ENOUGH_GROUPS * shared / all_heads) {
            ..2 => 1,
            spans => spans.next_multiple_of(SPAN_MULTIPLE),
        };

        let threads = if decoding { THREADS } else { THREADS / 2 };
        let output = self.value(op.output)?;
        let parts = (spans > 1)
            .then(|| self.temporary("attention spans", all_heads * spans * (heads.dim + 4)));
        let parts = parts.transpose()?;
        let launch = (self.with_cache(self.reducing("attend", threads), op, decoding)?)
            .with("SHARED", shared)
            .with("SPLIT", spans > 1)
            .with("KEY_LOADS", if octets.is_multiple_of(4) { 4 } else { 2 })
            .with("VALUE_LOADS", octets.min(4))
            .bind("output", parts.as_ref().unwrap_or(&output))
            .groups(all_heads / shared * spans)
            .fan(spans);
        self.push(self.with_attention_work(launch, heads, context))?;

        let Some(parts) = parts else { return Ok(()) };
        let merge = (self.launch("merge", THREADS / 4).with("QUADS", heads.dim / 4))
            .with("QUERY_HEADS", heads.query)
            .with("SPAN_MULTIPLE", SPAN_MULTIPLE)
            .bind("spans", &parts)
            .bind("output", &output)
            .groups((all_heads * heads.dim).div_ceil(THREADS))
            .fan(spans);
        self.push(merge)
    }

    /// The work of the longest context that this bucket stands for.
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

    /// Fills in `cache.wgsl`.
    fn with_cache(&self, launch: Launch, op: &Attention, appends: bool) -> Result<Launch> {
        let (layer, heads) = (&op.layer, op.layer.heads);
        let operand = |read: bool, heads: usize, norm: &Option<Norm>| {
            (Constants::default().with("READ", read).with("HEADS", heads))
                .with("NORMED", norm.is_some())
                .with("EPSILON", norm.as_ref().map_or(0.0, |norm| norm.epsilon))
        };
        let gain = |norm: &Option<Norm>| self.tensor(norm.as_ref().map(|norm| &norm.weight));
        let operands = vec![
            operand(true, heads.query, &layer.query_norm),
            operand(appends, heads.key_value, &layer.key_norm),
        ];
        Ok((launch.with("OPERAND", operands).with("APPENDS", appends))
            .with("HALVES", self.is_fast())
            .with("DIM", heads.dim)
            .with("OCTET_COUNT", heads.dim / 8)
            .with("MIN_BIASED_EXPONENT", (127 + KvCache::EXPONENTS[0]) as usize)
            .with("MAX_BIASED_EXPONENT", (127 + KvCache::EXPONENTS[1]) as usize)
            .with("MAX_BOOST", KvCache::MAX_SCALE_EXPONENT as usize)
            .with("QUERY_HEADS", heads.query)
            .with("KEY_HEADS", heads.key_value)
            .with("PAGE_TOKENS", PAGE_TOKENS)
            .with("WINDOW", layer.window.map_or(0, |window| window.min(i32::MAX as usize)))
            .with("STATE_GROUP", op.group)
            .with("MAGNITUDE", layer.rope.magnitude)
            .with("SCALE", layer.scale)
            .with("TURNING", layer.rope.pairs() / 4)
            .with("NORMS_LAST", layer.norm_after_rope)
            .with("SOFTCAPPED", layer.softcap.is_some())
            .with("SOFTCAP", layer.softcap.unwrap_or(0.0))
            .bind("key_cache", &self.device.buffer_of(&layer.cache.keys)?)
            .bind("value_cache", &self.device.buffer_of(&layer.cache.values)?)
            .bind("frequencies", &self.device.buffer_of(&layer.rope.frequencies)?)
            .bind("operand0", &self.value(op.queries)?)
            .bind("operand1", &self.value(op.keys)?)
            .bind("new_values", &self.value(op.values)?)
            .bind_some("gain0", gain(&layer.query_norm)?.as_ref())
            .bind_some("gain1", gain(&layer.key_norm)?.as_ref()))
    }
}
