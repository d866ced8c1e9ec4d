//! A router's GEMM and its top-k selection, and the gated shared expert that can join that GEMM.

use bytemuck::{Pod, Zeroable};
use quantmill_graph::{Experts, Precision, Projection, Result, Route, Scoring};

use super::epilogue::{Epilogue, Operand, SplitK};
use super::gemm::{Gemm, Input};
use super::{Extent, LaunchHeader, Lowering};
use crate::driver::Address;
use crate::kernel::Kernel;

const WARPS: usize = 4;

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

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Args {
    header: LaunchHeader,
    logits: Address,
    selection_bias: Address,
    expert_scales: Address,
    experts: Address,
    routing_weights: Address,
    scale: f32,
    renormalise: u32,
    shared: SharedGate,
}

pub fn kernel(experts: usize, top_k: usize, scoring: Scoring) -> Kernel {
    let kernel = Kernel::new::<Args>("route", WARPS).define("SOFTMAX", scoring == Scoring::Softmax);
    kernel.define("EXPERTS", experts).define("TOP_K", top_k)
}

impl Lowering<'_> {
    pub(super) fn route(&mut self, op: &Route, extent: Extent) -> Result<()> {
        let [logits] = self.project(op, [&op.router], extent)?;
        self.select(op, logits, SharedGate::default(), extent)
    }

    /// Whether `shared` is a lone expert that `gate` weights by a sigmoid, and both can join the GEMM
    /// of `router`.
    pub(super) fn is_shared_expert(&self, router: &Route, gate: &Route, shared: &Experts) -> bool {
        let routing = &gate.routing;
        self.program.precision() == Precision::Fast
            && !self.bucket.has_adapters
            && self.may_ignore_adapters()
            && (gate.input, &gate.norm) == (router.input, &router.norm)
            && (shared.input, &shared.norm) == (router.input, &router.norm)
            && (gate.router.shape().rows, routing.scoring) == (1, Scoring::Sigmoid)
            && !routing.renormalise
            && routing.expert_scales.is_none()
            && shared.selection == gate.selection
            && shared.gate.is_some()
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
        let [logits, gate_logits, gated, up] = self.project(router, projections, extent)?;
        let routing_weights = self.value(gate.selection.weights)?;
        let shared_gate = SharedGate {
            logits: gate_logits,
            experts: self.value(gate.selection.experts)?,
            routing_weights,
            scale: gate.routing.scale,
            padding: 0,
        };
        self.select(router, logits, shared_gate, extent)?;

        let width = shared.up.shape().rows;
        let hidden = self.temporary(4 * extent.rows * width);
        let operands = [gated, up].map(|partials| Operand {
            partials,
            bias: 0,
            output: hidden,
            width: width as u64,
        });
        self.launch_epilogue(&operands, Epilogue::Gate, SplitK::UNSPLIT, extent);
        let down = Gemm {
            input: Input { row_weights: routing_weights, ..Input::plain(hidden, width) },
            weights: vec![self.gemm_weight(&shared.down, self.value(shared.output)?)?],
            epilogue: self.residual_epilogue(shared.residual)?,
        };
        self.gemm(&down, extent);
        Ok(())
    }

    /// Projects a router's input into temporaries, and returns their addresses.
    fn project<const N: usize>(
        &mut self,
        op: &Route,
        projections: [&Projection; N],
        extent: Extent,
    ) -> Result<[Address; N]> {
        let outputs = projections.map(|it| self.temporary(4 * extent.rows * it.shape().rows));
        let mut weights = vec![];
        for (projection, output) in projections.into_iter().zip(outputs) {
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
        let routing = &op.routing;
        let args = Args {
            header: extent.header,
            logits,
            selection_bias: self.optional(routing.selection_bias.as_ref())?,
            expert_scales: self.optional(routing.expert_scales.as_ref())?,
            experts: self.value(op.selection.experts)?,
            routing_weights: self.value(op.selection.weights)?,
            scale: routing.scale,
            renormalise: routing.renormalise.into(),
            shared,
        };
        let kernel = kernel(op.router.shape().rows, routing.top_k, routing.scoring);
        self.launch(kernel, [extent.rows.div_ceil(WARPS), 1, 1], args);
        Ok(())
    }
}
