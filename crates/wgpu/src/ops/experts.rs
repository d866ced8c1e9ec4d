//! Mixture-of-experts routing and GEMMs. An assignment is one token and one of its `top_k` experts.
//!
//! The host never sees the routing, so grids are sized for the worst case.

use quantmill_graph::{Experts, Projection, Result, Route, Scoring, Tensor, Value};

use super::gemm::{Assignments, Gemm, SoleExpert};
use super::matmul::{MIN_EXPERT_TILE_TOKENS, SortedAssignments};
use super::{Lowering, THREADS};

impl Lowering<'_> {
    pub(super) fn route(&mut self, op: &Route) -> Result<()> {
        let (routing, experts) = (&op.routing, op.router.shape().rows);
        let plain = Gemm::of(&self.value(op.input)?, self.width(op.input));
        let mut gemm = Gemm { norm: op.norm.as_ref(), ..plain };
        let is_plain_sigmoid = routing.scoring == Scoring::Sigmoid
            && !routing.renormalise
            && routing.expert_scales.is_none();
        if experts == 1 && is_plain_sigmoid {
            let selected = self.value(op.selection.experts)?;
            gemm.sole_expert = Some(SoleExpert { selected, scale: routing.scale });
            self.add_weight(&mut gemm, &op.router, None, &self.value(op.selection.weights)?)?;
            return self.gemm(&gemm);
        }

        let logits = self.temporary("router logits", self.rows * experts)?;
        self.add_weight(&mut gemm, &op.router, None, &logits)?;
        self.gemm(&gemm)?;
        let threads = experts.next_power_of_two().clamp(128, THREADS);
        let launch = (self.reducing("route", threads).with("EXPERTS", experts))
            .with("TURNS", experts.div_ceil(threads))
            .with("TOP_K", routing.top_k)
            .with("SOFTMAX", routing.scoring == Scoring::Softmax)
            .with("RENORMALISE", routing.renormalise)
            .with("BIASED", routing.selection_bias.is_some())
            .with("SCALE", routing.scale)
            .with("GROUPS", routing.groups.map_or(0, |groups| groups.count))
            .with("KEPT_GROUPS", routing.groups.map_or(0, |groups| groups.kept))
            .with("RANKED_BY", routing.groups.map_or(0, |groups| groups.ranked_by))
            .with("EXPERT_SCALES", routing.expert_scales.is_some())
            .bind_some("expert_scales", self.tensor(routing.expert_scales.as_ref())?.as_ref())
            .bind("logits", &logits)
            .bind("experts", &self.value(op.selection.experts)?)
            .bind("routing_weights", &self.value(op.selection.weights)?)
            .bind_some("bias", self.tensor(routing.selection_bias.as_ref())?.as_ref())
            .groups(self.rows)
            .work(format_args!("{} of {experts}", routing.top_k), 4 * self.rows * experts, 0);
        self.push(launch)
    }

    /// Each head is an assignment to the matrix of its own number.
    pub(super) fn head_linear(
        &mut self,
        input: Value,
        projection: &Projection,
        output: Value,
    ) -> Result<()> {
        let shape = projection.shape();
        let routed = Some(Assignments { experts: None, top_k: shape.stack, routing_weights: None });
        let mut gemm = Gemm { routed, ..Gemm::of(&self.value(input)?, shape.columns) };
        self.add_weight(&mut gemm, projection, None, &self.value(output)?)?;
        if self.decodes() {
            return self.matvec(&gemm);
        }
        let tile_tokens = self.tile_tokens(self.rows.max(MIN_EXPERT_TILE_TOKENS));
        let tile_count = shape.stack * self.rows.div_ceil(tile_tokens);
        self.matmul(&gemm, Some(&SortedAssignments { lists: None, tile_count, tile_tokens }))
    }

    /// If experts have orders of columns, gives the GEMM a copy of its input in those.
    fn follow_column_orders(&mut self, gemm: &mut Gemm, orders: Option<&Tensor>) -> Result<()> {
        let Some(orders) = orders else { return Ok(()) };
        let elements = self.rows * gemm.top_k() * gemm.columns;
        let permuted = self.temporary("the experts' permuted rows", elements)?;
        let launch = (self.launch("permute_for_experts", THREADS).with("COLUMNS", gemm.columns))
            .with("TOP_K", gemm.top_k())
            .with("READERS", gemm.readers_per_input())
            .bind("rows", &gemm.input)
            .bind_some("experts", gemm.routed.and_then(|routed| routed.experts))
            .bind("orders", &self.device.buffer_of(orders)?)
            .bind("output", &permuted)
            .groups(elements.div_ceil(THREADS))
            .work(gemm.columns, 12 * elements, 0);
        (gemm.input, gemm.own_inputs) = (permuted, true);
        self.push(launch)
    }

    pub(super) fn experts(&mut self, op: &Experts) -> Result<()> {
        let (shape, top_k) = (op.up.shape(), self.width(op.selection.experts));
        let (experts, routing_weights) =
            (&self.value(op.selection.experts)?, &self.value(op.selection.weights)?);
        let assignments = self.rows * top_k;
        let hidden = self.temporary("the experts' hidden rows", assignments * shape.rows)?;
        let routed =
            |routing_weights| Some(Assignments { experts: Some(experts), top_k, routing_weights });
        let plain = Gemm::of(&self.value(op.input)?, shape.columns);
        let mut gate_and_up = Gemm { norm: op.norm.as_ref(), routed: routed(None), ..plain };
        let (activated, multiplier) = op.first_stage();
        gate_and_up.is_activated = multiplier.is_none();
        self.add_weight(&mut gate_and_up, activated, multiplier, &hidden)?;
        let mut down =
            Gemm { routed: routed(Some(routing_weights)), ..Gemm::of(&hidden, shape.rows) };
        let [first_orders, down_orders] = op.column_orders.each_ref().map(Option::as_ref);

        // Sorting by expert pays only when several tokens share each expert.
        if self.decodes() || self.phase.is_none() && assignments <= 2 * shape.stack {
            down.residual = op.residual;
            self.add_weight(&mut down, &op.down, None, &self.value(op.output)?)?;
            self.follow_column_orders(&mut gate_and_up, first_orders)?;
            self.matvec(&gate_and_up)?;
            self.follow_column_orders(&mut down, down_orders)?;
            return self.matvec(&down);
        }

        // Tiles hold 1.5 times the average load, since routing is uneven.
        let tile_tokens =
            self.tile_tokens((3 * assignments / shape.stack / 2).max(MIN_EXPERT_TILE_TOKENS));
        let tile_count = assignments / tile_tokens + shape.stack.min(assignments);
        let token_tiles = &self.temporary("expert tiles", 3 * tile_count)?;
        let sorted_assignments = &self.temporary("sorted assignments", assignments)?;
        let sort = (self.launch("sort_by_expert", self.max_threads()).with("EXPERTS", shape.stack))
            .with("TOP_K", top_k)
            .with("TILE_TOKENS", tile_tokens)
            .bind("experts", experts)
            .bind("token_tiles", token_tiles)
            .bind("sorted_assignments", sorted_assignments)
            .dynamic_count(tile_count);
        self.push(sort)?;

        let sorted = SortedAssignments {
            lists: Some([token_tiles, sorted_assignments]),
            tile_count,
            tile_tokens,
        };
        let results = self.temporary("the experts' results", assignments * shape.columns)?;
        self.add_weight(&mut down, &op.down, None, &results)?;
        self.follow_column_orders(&mut gate_and_up, first_orders)?;
        self.matmul(&gate_and_up, Some(&sorted))?;
        self.follow_column_orders(&mut down, down_orders)?;
        self.matmul(&down, Some(&sorted))?;
        let combine = self.elementwise("COMBINE", &results, op.output, op.residual)?;
        self.push(combine.with("TOP_K", top_k).bind("routing_weights", routing_weights))
    }
}
