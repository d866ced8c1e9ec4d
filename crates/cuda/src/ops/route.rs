//! A router's GEMM and its top-k selection, and the shared expert that can join that GEMM.

use bytemuck::{Pod, Zeroable};
use quantmill_graph::{
    Epilogue as Own, ExpertGroups, Experts, Linear, Op, Precision, Projection, Result, Route,
    Scoring,
};

use super::epilogue::{Epilogue, Operand, SplitK};
use super::gemm::{Gemm, Input};
use super::matvec::Matvec;
use super::norm::RowNorm;
use super::{Extent, LaunchHeader, Lowering};
use crate::driver::Address;
use crate::kernel::Kernel;

const WARPS: usize = 4;
/// With more rows, a launch costs less than every block's computing the same gate.
const MAX_SHARED_MLP_ROWS: usize = 4;

/// Mirrors `SharedGate` in kernels/route.cu. The default is none.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
struct SharedGate {
    logits: Address,
    experts: Address,
    routing_weights: Address,
    scale: f32,
    padding: u32,
}

/// Mirrors `Routing` in kernels/route.cuh.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct RoutingArgs {
    logits: Address,
    selection_bias: Address,
    expert_scales: Address,
    experts: Address,
    routing_weights: Address,
    scale: f32,
    renormalise: u32,
}

impl RoutingArgs {
    /// For a kernel that only reads the selection.
    pub fn selected(experts: Address, routing_weights: Address) -> Self {
        Self { experts, routing_weights, ..Self::default() }
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Args {
    header: LaunchHeader,
    routing: RoutingArgs,
    shared: SharedGate,
}

/// The options of a routing that are compiled into a kernel.
#[derive(Clone, Copy)]
pub struct Selector {
    pub experts: usize,
    pub scoring: Scoring,
    pub groups: Option<ExpertGroups>,
    pub is_biased: bool,
}

impl Selector {
    pub fn of(Route { router, routing, .. }: &Route) -> Self {
        Self {
            experts: router.shape().rows,
            scoring: routing.scoring,
            groups: routing.groups,
            is_biased: routing.selection_bias.is_some(),
        }
    }

    pub fn describe_to(self, kernel: Kernel) -> Kernel {
        let groups = self.groups.unwrap_or(ExpertGroups { count: 1, kept: 1, ranked_by: 1 });
        (kernel.define("SOFTMAX", self.scoring == Scoring::Softmax).define("EXPERTS", self.experts))
            .define("BIASED_SELECTION", self.is_biased)
            .define("GROUPS", groups.count)
            .define("KEPT_GROUPS", groups.kept)
            .define("RANKED_BY", groups.ranked_by)
    }

    pub fn kernel(self, top_k: usize) -> Kernel {
        self.describe_to(Kernel::new::<Args>("route", WARPS)).define("TOP_K", top_k)
    }
}

impl Lowering<'_> {
    /// Runs only the router's GEMM.
    pub(super) fn score(&mut self, op: &Route, extent: Extent) -> Result<RoutingArgs> {
        let logits = self.project(op, &[&op.router], extent)?[0];
        self.routing_args(op, logits)
    }

    pub(super) fn route(&mut self, op: &Route, extent: Extent) -> Result<()> {
        let logits = self.project(op, &[&op.router], extent)?[0];
        self.select(op, logits, SharedGate::default(), extent)
    }

    /// Whether `shared` is a lone expert that `gate` weights by a sigmoid, and both can join the GEMM
    /// of `router`.
    pub(super) fn is_shared_expert(&self, router: &Route, gate: &Route, shared: &Experts) -> bool {
        let routing = &gate.routing;
        self.may_join_router()
            && (gate.input, &gate.norm) == (router.input, &router.norm)
            && (shared.input, &shared.norm) == (router.input, &router.norm)
            && (gate.router.shape().rows, routing.scoring) == (1, Scoring::Sigmoid)
            && !routing.renormalise
            && routing.expert_scales.is_none()
            && shared.selection == gate.selection
            && shared.gate.is_some()
            && shared.column_orders == [None, None]
            && shared.down.bias.is_none()
    }

    /// One GEMM gives the logits of both routers, and the shared expert's gate and up projections.
    pub(super) fn route_with_shared_expert(
        &mut self,
        router: &Route,
        gate: &Route,
        shared: &Experts,
        extent: Extent,
    ) -> Result<()> {
        let projections = [&router.router, &gate.router, shared.first_stage().0, &shared.up];
        let results = self.project(router, &projections, extent)?;
        let routing_weights = self.value(gate.selection.weights)?;
        let shared_gate = SharedGate {
            logits: results[1],
            experts: self.value(gate.selection.experts)?,
            routing_weights,
            scale: gate.routing.scale,
            padding: 0,
        };
        self.select(router, results[0], shared_gate, extent)?;

        let down = Gemm {
            input: Input {
                row_weights: routing_weights,
                ..Input::plain(0, shared.up.shape().rows)
            },
            weights: vec![self.gemm_weight(&shared.down, self.value(shared.output)?)?],
            epilogue: self.residual_epilogue(shared.residual)?,
        };
        self.gate_and_project(&results[2..], down, extent);
        Ok(())
    }

    /// If these ops start with a router and an MLP of the same few rows, how many they are.
    pub(super) fn shared_mlp_length(&self, ops: &[Op]) -> Option<usize> {
        let [Op::Route(router), Op::Linear(first), later @ ..] = ops else { return None };
        let is_private = |value| self.program.readers(value) == 1;
        let (hidden, down, length) = match (&first.epilogue, later) {
            (Own::Gate { output, .. }, [Op::Linear(down), ..]) => (*output, down, 3),
            (
                Own::Separate(outputs),
                [Op::Activate { input, output, .. }, Op::Linear(down), ..],
            ) if *outputs == [*input] && is_private(*input) => (*output, down, 4),
            _ => return None,
        };
        let joins = self.may_join_router()
            && self.bucket.rows(self.program[hidden].rows) <= MAX_SHARED_MLP_ROWS
            && (first.input, &first.norm) == (router.input, &router.norm)
            && (down.input, &down.norm) == (hidden, &None)
            && matches!(down.epilogue, Own::Add { .. })
            && is_private(hidden);
        joins.then_some(length)
    }

    /// One GEMM gives the router's logits and the first stage of a shared expert without a gate of its own.
    pub(super) fn route_with_shared_mlp(
        &mut self,
        router: &Route,
        [first, down]: [&Linear; 2],
        extent: Extent,
    ) -> Result<()> {
        let projections = Vec::from_iter([&router.router].into_iter().chain(&first.projections));
        let results = self.project(router, &projections, extent)?;
        self.select(router, results[0], SharedGate::default(), extent)?;
        let down = self.gemm_of(down, None, extent)?;
        self.gate_and_project(&results[1..], down, extent);
        Ok(())
    }

    fn may_join_router(&self) -> bool {
        self.program.precision() == Precision::Fast
            && !self.bucket.has_adapters
            && self.may_ignore_adapters()
    }

    /// Runs `down` on the activation of the first of `results`, times the second if there is one. A
    /// matvec computes that itself.
    fn gate_and_project(&mut self, results: &[Address], mut down: Gemm, extent: Extent) {
        let width = down.columns();
        down.input.prologue = RowNorm::gate_only(results[0], results.get(1).copied().unwrap_or(0));
        if extent.rows > MAX_SHARED_MLP_ROWS
            || !width.is_multiple_of(4)
            || Matvec::dense(self.hardware, &down, extent.rows).is_none()
        {
            down.input.prologue = RowNorm::default();
            down.input.rows = self.temporary(4 * extent.rows * width);
            let operand = |&partials| Operand {
                partials,
                bias: 0,
                output: down.input.rows,
                width: width as u64,
            };
            let epilogue = if results.len() == 2 { Epilogue::Gate } else { Epilogue::Activate };
            self.launch_epilogue(
                &Vec::from_iter(results.iter().map(operand)),
                epilogue,
                SplitK::UNSPLIT,
                extent,
            );
        }
        self.gemm(&down, extent);
    }

    /// Projects a router's input into temporaries, and returns their addresses.
    fn project(
        &mut self,
        op: &Route,
        projections: &[&Projection],
        extent: Extent,
    ) -> Result<Vec<Address>> {
        let outputs = Vec::from_iter(
            projections.iter().map(|it| self.temporary(4 * extent.rows * it.shape().rows)),
        );
        let mut weights = vec![];
        for (projection, &output) in projections.iter().zip(&outputs) {
            weights.push(self.adapted_weight(projection, output, 1, extent)?);
        }
        let input = self.input(op.input, op.norm.as_ref())?;
        self.gemm(&Gemm { input, weights, epilogue: Epilogue::Separate }, extent);
        Ok(outputs)
    }

    fn select(
        &mut self,
        op: &Route,
        logits: Address,
        shared: SharedGate,
        extent: Extent,
    ) -> Result<()> {
        let args = Args { header: extent.header, routing: self.routing_args(op, logits)?, shared };
        let kernel = Selector::of(op).kernel(op.routing.top_k);
        self.launch(kernel, [extent.rows.div_ceil(WARPS), 1, 1], args);
        Ok(())
    }

    fn routing_args(&self, op: &Route, logits: Address) -> Result<RoutingArgs> {
        let routing = &op.routing;
        Ok(RoutingArgs {
            logits,
            selection_bias: self.optional(routing.selection_bias.as_ref())?,
            expert_scales: self.optional(routing.expert_scales.as_ref())?,
            experts: self.value(op.selection.experts)?,
            routing_weights: self.value(op.selection.weights)?,
            scale: routing.scale,
            renormalise: routing.renormalise.into(),
        })
    }
}
