//! The GEMMs of a mixture of experts. An assignment is one token and one of its `top_k` experts.
//!
//! The host never sees the routing, so grids are sized for the worst case.

use bytemuck::{Pod, Zeroable};
use quantmill_graph::{Experts, Precision, Projection, Result, Route, Routing};

use super::epilogue::Epilogue;
use super::gemm::{Gemm, GemmWeight, Input, RowMap};
use super::matmul::Placement;
use super::matvec::Matvec;
use super::panels::{PanelFormat, Panels};
use super::route::{RoutingArgs, Selector};
use super::{Extent, LaunchHeader, Lowering};
use crate::driver::Address;
use crate::kernel::Kernel;

/// Up to this many tokens, each reads its own experts' weights. With more, it pays to sort the
/// assignments by expert and read each expert once. Where few tokens share an expert, the limit is
/// twice this.
const MAX_UNSORTED_ROWS: usize = 4;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct SortArgs {
    header: LaunchHeader,
    experts: Address,
    sorted_rows: Address,
    panels: Address,
    top_k: u32,
    panel_count: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct CombineArgs {
    header: LaunchHeader,
    results: Address,
    routing_weights: Address,
    residual: Address,
    sorted_rows: Address,
    output: Address,
    branch_scale: f32,
    columns: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct PermuteArgs {
    header: LaunchHeader,
    row_map: RowMap,
    input: Address,
    orders: Address,
    output: Address,
    width: u64,
}

pub fn permute() -> Kernel {
    Kernel::new::<PermuteArgs>("permute_for_experts", 8)
}

pub fn sort_by_expert(tokens: usize) -> Kernel {
    Kernel::new::<SortArgs>("sort_by_expert", 32)
        .define("MAX_EXPERTS", Routing::MAX_EXPERTS)
        .define("TOKENS", tokens)
}

pub fn combine(top_k: usize) -> Kernel {
    Kernel::new::<CombineArgs>("combine_experts", 8).define("TOP_K", top_k)
}

/// An experts op in terms of device addresses.
struct ExpertGemms {
    /// From the input to the hidden rows, one for each assignment.
    gate_and_up: Gemm,
    /// From the hidden rows to the op's output.
    down: Gemm,
    /// Each expert's order of columns in those two, or null.
    column_orders: [Address; 2],
    experts: Address,
    routing_weights: Address,
    top_k: usize,
    stack: usize,
}

impl ExpertGemms {
    /// The row maps of `gate_and_up` and of `down`.
    fn row_maps(&self, sorted_rows: Address) -> [RowMap; 2] {
        let (experts, top_k) = (self.experts, self.top_k as u32);
        [0, 1].map(|own_inputs| RowMap { experts, sorted_rows, top_k, own_inputs })
    }
}

impl Lowering<'_> {
    /// `router` is the op that selects them, if that has not run yet.
    pub(super) fn experts(
        &mut self,
        op: &Experts,
        router: Option<&Route>,
        extent: Extent,
    ) -> Result<()> {
        let (shape, top_k) = (op.up.shape(), self.width(op.selection.experts));
        let assignments = extent.rows * top_k;
        // Panels are sized so that most experts fit in one, unless the padding would cost more than
        // dequantising twice. Every expert in use may leave one panel partly empty.
        let tokens = Panels::tokens_for(
            (2 * assignments / shape.stack).min(64).max(assignments / shape.stack / 2),
        );
        let count = (assignments + shape.stack.min(assignments) * (tokens - 1)) / tokens;
        let hidden = self.temporary(4 * count * tokens * shape.rows);
        let output = self.value(op.output)?;
        let mut gemm_weight = |stack: &Projection, output| -> Result<GemmWeight> {
            let weight = self.adapted_weight(stack, output, top_k, extent)?;
            Ok(GemmWeight { biased_experts: stack.bias.is_some(), ..weight })
        };
        let first_stage = op.gate.iter().chain([&op.up]).map(|stack| gemm_weight(stack, hidden));
        let weights = first_stage.collect::<Result<_>>()?;
        let down = gemm_weight(&op.down, output)?;
        let [first_orders, down_orders] = op.column_orders.each_ref().map(Option::as_ref);
        let gemms = ExpertGemms {
            gate_and_up: Gemm {
                input: self.input(op.input, op.norm.as_ref())?,
                weights,
                epilogue: if op.gate.is_some() { Epilogue::Gate } else { Epilogue::Activate },
            },
            down: Gemm {
                input: Input::plain(hidden, shape.rows),
                weights: vec![down],
                epilogue: self.residual_epilogue(op.residual)?,
            },
            column_orders: [self.optional(first_orders)?, self.optional(down_orders)?],
            experts: self.value(op.selection.experts)?,
            routing_weights: self.value(op.selection.weights)?,
            top_k,
            stack: shape.stack,
        };

        let is_plain =
            |gemm: &Gemm| !gemm.is_adapted() && gemm.weights.iter().all(|it| it.bias == 0);
        let is_dense = shape.stack == 1
            && gemms.column_orders == [0; 2]
            && is_plain(&gemms.gate_and_up)
            && is_plain(&gemms.down)
            && self.may_ignore_adapters();
        let is_fast = self.program.precision() == Precision::Fast;
        let matvecs = self.matvecs_for(&gemms, router.is_some(), extent);
        if let Some(matvecs) = matvecs.filter(|_| is_fast && !is_dense) {
            return self.unsorted_experts(&gemms, matvecs, router, extent);
        }
        self.route_first(router, extent)?;
        if !is_fast {
            self.exact_experts(&gemms, extent);
        } else if is_dense {
            // A shared expert is a dense MLP whose rows have weights.
            let input = Input { row_weights: gemms.routing_weights, ..gemms.down.input };
            self.gemm(&gemms.gate_and_up, extent);
            self.gemm(&Gemm { input, ..gemms.down }, extent);
        } else {
            let (format, experts) = (PanelFormat::F16, self.temporary(8 * count));
            self.sorted_experts(&gemms, Panels { count, tokens, format, experts }, extent);
        }
        Ok(())
    }

    fn route_first(&mut self, router: Option<&Route>, extent: Extent) -> Result<()> {
        // The router must not prefetch the weights that come after the experts.
        let prefetch_ranges = std::mem::take(&mut self.prefetch_ranges);
        router.map_or(Ok(()), |router| self.route(router, extent))?;
        self.prefetch_ranges = prefetch_ranges;
        Ok(())
    }

    /// The matvecs of both stages, if there are few enough rows for them.
    fn matvecs_for(
        &self,
        gemms: &ExpertGemms,
        with_router: bool,
        extent: Extent,
    ) -> Option<[Matvec; 2]> {
        let is_sparse = 2 * extent.rows * gemms.top_k <= gemms.stack;
        if extent.rows > MAX_UNSORTED_ROWS * (1 + usize::from(is_sparse)) {
            return None;
        }
        let follows_matvec =
            self.lowered.launches.last().is_some_and(|it| it.kernel.name == "matvec");
        let of = |gemm, is_routed| {
            Matvec::experts(self.hardware, gemm, [extent.rows, gemms.top_k], is_routed)
        };
        Some([of(&gemms.gate_and_up, follows_matvec && !with_router)?, of(&gemms.down, true)?])
    }

    fn unsorted_experts(
        &mut self,
        gemms: &ExpertGemms,
        matvecs: [Matvec; 2],
        router: Option<&Route>,
        extent: Extent,
    ) -> Result<()> {
        // The matvecs select the experts themselves, unless adapters or column orders need those sooner.
        let (routing, selector) = match router {
            Some(router) if !self.bucket.has_adapters && gemms.column_orders == [0; 2] => {
                (self.score(router, extent)?, Some(Selector::of(router)))
            }
            _ => {
                self.route_first(router, extent)?;
                (RoutingArgs::selected(gemms.experts, gemms.routing_weights), None)
            }
        };
        let stages = matvecs.into_iter().zip([&gemms.gate_and_up, &gemms.down]);
        for (stage, (matvec, gemm)) in stages.enumerate() {
            let (gemm, row_map) = self.in_column_order(gemms, stage, gemm, None, extent);
            self.shrink_ahead(&gemm, row_map, extent);
            let matvec = matvec.selecting(selector);
            let matvec = if stage == 0 && row_map.own_inputs != 0 {
                matvec.with_own_inputs()
            } else {
                matvec
            };
            self.matvec_experts(&matvec, &gemm, routing, gemms.top_k, extent);
        }
        Ok(())
    }

    fn exact_experts(&mut self, gemms: &ExpertGemms, extent: Extent) {
        let down = self.uncombined(gemms, extent.rows * gemms.top_k);
        for (stage, gemm) in [&gemms.gate_and_up, &down].into_iter().enumerate() {
            let (gemm, row_map) = self.in_column_order(gemms, stage, gemm, None, extent);
            self.exact_gemm(&gemm, row_map, extent);
        }
        self.combine(gemms, &down, 0, extent);
    }

    fn sorted_experts(&mut self, gemms: &ExpertGemms, panels: Panels, extent: Extent) {
        let (top_k, assignments) = (gemms.top_k, extent.rows * gemms.top_k);
        let sorted_rows = self.temporary(4 * assignments);
        let args = SortArgs {
            header: extent.header,
            experts: gemms.experts,
            sorted_rows,
            panels: panels.experts,
            top_k: top_k as u32,
            panel_count: panels.count as u32,
        };
        self.launch(sort_by_expert(panels.tokens), [1, 1, 1], args);
        let down = self.uncombined(gemms, panels.rows());
        for (stage, gemm) in [&gemms.gate_and_up, &down].into_iter().enumerate() {
            let sorted = Some((sorted_rows, panels));
            let (gemm, row_map) = self.in_column_order(gemms, stage, gemm, sorted, extent);
            let placement = match row_map.own_inputs {
                0 => Placement::Copied { sorted_rows, top_k },
                _ => Placement::Sorted { sorted_rows, top_k },
            };
            let packed = self.pack_input(gemm.input, panels, placement, extent);
            self.multiply_all(&gemm, packed, row_map, gemms.stack.min(assignments), extent);
        }
        self.combine(gemms, &down, sorted_rows, extent);
    }

    /// The GEMM of stage 0 or 1 and its row map. If the experts have orders of columns, it gets a
    /// copy of its input in those. `sorted` says where each assignment is, if they are sorted.
    fn in_column_order(
        &mut self,
        gemms: &ExpertGemms,
        stage: usize,
        gemm: &Gemm,
        sorted: Option<(Address, Panels)>,
        extent: Extent,
    ) -> (Gemm, RowMap) {
        let (orders, assignments) = (gemms.column_orders[stage], extent.rows * gemms.top_k);
        let (sorted_rows, rows) =
            sorted.map_or((0, assignments), |(at, panels)| (at, panels.rows()));
        let row_map = gemms.row_maps(sorted_rows)[stage];
        if orders == 0 {
            return (gemm.clone(), row_map);
        }
        let (kernel, columns) = (permute(), gemm.columns());
        let (input, output) = (gemm.input.rows, self.temporary(4 * rows * columns));
        let args = PermuteArgs {
            header: extent.header,
            row_map,
            input,
            orders,
            output,
            width: columns as u64,
        };
        let grid = [assignments, columns.div_ceil(kernel.threads), 1];
        self.launch(kernel, grid, args).work("", 12 * assignments * columns, 0);
        let input = Input { rows: output, ..gemm.input };
        (Gemm { input, ..gemm.clone() }, RowMap { own_inputs: 1, ..row_map })
    }

    /// The down projection alone, into `rows` temporary rows for [`Lowering::combine`] to read.
    fn uncombined(&mut self, gemms: &ExpertGemms, rows: usize) -> Gemm {
        let gemm_weight = GemmWeight {
            output: self.temporary(4 * rows * gemms.down.rows()),
            ..gemms.down.weights[0]
        };
        Gemm { input: gemms.down.input, weights: vec![gemm_weight], epilogue: Epilogue::Separate }
    }

    fn combine(
        &mut self,
        gemms: &ExpertGemms,
        uncombined: &Gemm,
        sorted_rows: Address,
        extent: Extent,
    ) {
        let ((residual, branch_scale), columns) =
            (gemms.down.epilogue.residual(), uncombined.rows());
        let args = CombineArgs {
            header: extent.header,
            results: uncombined.weights[0].output,
            routing_weights: gemms.routing_weights,
            residual,
            sorted_rows,
            output: gemms.down.weights[0].output,
            branch_scale,
            columns: columns as u32,
        };
        let kernel = combine(gemms.top_k);
        let grid = [extent.rows, columns.div_ceil(2 * kernel.threads), 1];
        self.launch(kernel, grid, args).work("", 4 * extent.rows * columns * (gemms.top_k + 2), 0);
    }
}
