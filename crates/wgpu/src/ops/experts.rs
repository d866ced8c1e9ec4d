//! Routing and experts. Nothing here visits the host.

use quantmill_graph::{Experts, Result, Route, Scoring};

use super::matmul::Gathered;
use super::matvec::Picks;
use super::product::Product;
use super::{Lowering, THREADS};
use crate::step::FEW_ROWS;

impl Lowering<'_> {
    pub(super) fn route(&mut self, op: &Route) -> Result<()> {
        let (routing, experts) = (&op.routing, op.router.shape().rows);
        let logits = self.temporary("router logits", self.rows * experts)?;
        self.product(&Product {
            input: self.value(op.input)?,
            columns: self.width(op.input),
            norm: op.norm.as_ref(),
            residual: None,
            parts: self.parts((&op.router, None), None, &logits)?,
        })?;
        let threads = experts.next_power_of_two().clamp(128, THREADS);
        let launch = (self.reducing("route", threads).with("EXPERTS", experts))
            .with("TURNS", experts.div_ceil(threads))
            .with("TOP_K", routing.top_k)
            .with("SOFTMAX", routing.scoring == Scoring::Softmax)
            .with("RENORMALISE", routing.renormalise)
            .with("BIASED", routing.selection_bias.is_some())
            .with("SCALE", routing.scale)
            .bind("logits", &logits)
            .bind("experts", &self.value(op.mixture.experts)?)
            .bind("shares", &self.value(op.mixture.shares)?)
            .bind_some("bias", self.tensor(routing.selection_bias.as_ref())?.as_ref())
            .groups(self.rows)
            .work(format_args!("{} of {experts}", routing.top_k), 4 * self.rows * experts, 0);
        self.push(launch)
    }

    pub(super) fn experts(&mut self, op: &Experts) -> Result<()> {
        let (shape, top_k) = (op.gate.shape(), self.width(op.mixture.experts));
        let (experts, shares) = (&self.value(op.mixture.experts)?, &self.value(op.mixture.shares)?);
        let pairs = self.rows * top_k;
        let hidden = self.temporary("the experts' hidden rows", pairs * shape.rows)?;
        let gate_and_up = Product {
            input: self.value(op.input)?,
            columns: shape.columns,
            norm: op.norm.as_ref(),
            residual: None,
            parts: self.parts((&op.gate, None), Some((&op.up, None)), &hidden)?,
        };
        let down = |residual, parts| Product {
            input: hidden.clone(),
            columns: shape.rows,
            norm: None,
            residual,
            parts,
        };

        // Gathering pays once several tokens share each expert.
        if self.rows <= FEW_ROWS || pairs <= 2 * shape.stack {
            let down =
                down(op.residual, self.parts((&op.down, None), None, &self.value(op.output)?)?);
            self.matvec(&gate_and_up, Some(Picks { experts, top_k, shares: None }))?;
            return self.matvec(&down, Some(Picks { experts, top_k, shares: Some(shares) }));
        }

        // Some experts get more than their even share.
        let tile_tokens = self.tile_tokens(3 * pairs / shape.stack / 2);
        let job_count = pairs / tile_tokens + shape.stack.min(pairs);
        let jobs = &self.temporary("expert jobs", 3 * job_count)?;
        let sorted_pairs = &self.temporary("sorted pairs", pairs)?;
        let sort = (self.launch("sort", self.max_threads()).with("EXPERTS", shape.stack))
            .with("TOP_K", top_k)
            .with("TILE_TOKENS", tile_tokens)
            .bind("experts", experts)
            .bind("jobs", jobs)
            .bind("sorted_pairs", sorted_pairs)
            .fan(job_count);
        self.push(sort)?;

        let gathered = Gathered { jobs, sorted_pairs, job_count, tile_tokens, top_k, rows_each: 1 };
        let results = self.temporary("the experts' results", pairs * shape.columns)?;
        let down = down(None, self.parts((&op.down, None), None, &results)?);
        self.matmul(&gate_and_up, Some(&gathered))?;
        self.matmul(&down, Some(&Gathered { rows_each: top_k, ..gathered }))?;
        let mix = self.elementwise("MIX", &results, op.output, op.residual)?;
        self.push(mix.with("TOP_K", top_k).bind("shares", shares))
    }
}
