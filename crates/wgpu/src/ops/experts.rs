//! Routing and experts. Nothing here visits the host.

use quantmill_graph::{Experts, Result, Route, Scoring};

use super::matmul::{Gathered, MIN_GATHERED_TOKENS};
use super::product::{Picks, Product};
use super::{Lowering, THREADS};

impl Lowering<'_> {
    pub(super) fn route(&mut self, op: &Route) -> Result<()> {
        let (routing, experts) = (&op.routing, op.router.shape().rows);
        let logits = self.temporary("router logits", self.rows * experts)?;
        let plain = Product::of(&self.value(op.input)?, self.width(op.input));
        let mut product = Product { norm: op.norm.as_ref(), ..plain };
        self.add_parts(&mut product, &op.router, None, &logits)?;
        self.product(&product)?;
        let threads = experts.next_power_of_two().clamp(128, THREADS);
        let launch = (self.reducing("route", threads).with("EXPERTS", experts))
            .with("TURNS", experts.div_ceil(threads))
            .with("TOP_K", routing.top_k)
            .with("SOFTMAX", routing.scoring == Scoring::Softmax)
            .with("RENORMALISE", routing.renormalise)
            .with("BIASED", routing.selection_bias.is_some())
            .with("SCALE", routing.scale)
            .bind("logits", &logits)
            .bind("experts", &self.value(op.selection.experts)?)
            .bind("shares", &self.value(op.selection.weights)?)
            .bind_some("bias", self.tensor(routing.selection_bias.as_ref())?.as_ref())
            .groups(self.rows)
            .work(format_args!("{} of {experts}", routing.top_k), 4 * self.rows * experts, 0);
        self.push(launch)
    }

    pub(super) fn experts(&mut self, op: &Experts) -> Result<()> {
        let (shape, top_k) = (op.gate.shape(), self.width(op.selection.experts));
        let (experts, shares) =
            (&self.value(op.selection.experts)?, &self.value(op.selection.weights)?);
        let pairs = self.rows * top_k;
        let hidden = self.temporary("the experts' hidden rows", pairs * shape.rows)?;
        let picks = |shares| Some(Picks { experts, top_k, shares });
        let plain = Product::of(&self.value(op.input)?, shape.columns);
        let mut gate_and_up = Product { norm: op.norm.as_ref(), picks: picks(None), ..plain };
        self.add_parts(&mut gate_and_up, &op.gate, Some(&op.up), &hidden)?;
        let mut down = Product { picks: picks(Some(shares)), ..Product::of(&hidden, shape.rows) };

        // Gathering pays once several tokens share each expert.
        if self.has_few_rows() || pairs <= 2 * shape.stack {
            down.residual = op.residual;
            self.add_parts(&mut down, &op.down, None, &self.value(op.output)?)?;
            self.matvec(&gate_and_up)?;
            return self.matvec(&down);
        }

        // Some experts get more than their even share.
        let tile_tokens = self.tile_tokens((3 * pairs / shape.stack / 2).max(MIN_GATHERED_TOKENS));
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

        let gathered = Gathered { jobs, sorted_pairs, job_count, tile_tokens };
        let results = self.temporary("the experts' results", pairs * shape.columns)?;
        self.add_parts(&mut down, &op.down, None, &results)?;
        self.matmul(&gate_and_up, Some(&gathered))?;
        self.matmul(&down, Some(&gathered))?;
        let mix = self.elementwise("MIX", &results, op.output, op.residual)?;
        self.push(mix.with("TOP_K", top_k).bind("shares", shares))
    }
}
