//! Routing and experts. Nothing here visits the host: grids are sized for the worst case.

use bytemuck::{Pod, Zeroable};
use quantmill_graph::{Experts, Precision, Projection, Result, Route, Routing, Scoring};

use super::linear::{Ending, Input, Part, Product};
use super::low_rank::Jobs;
use super::matmul::{Panels, Placement};
use super::matvec::Matvec;
use super::{Extent, Header, Lowering};
use crate::driver::Address;
use crate::kernel::Kernel;

const ROUTE_WARPS: usize = 4;
/// Up to here each row reads its own experts. Past it, sorting pays by reading each expert once.
const MOST_UNSORTED_ROWS: usize = 4;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct RouteArgs {
    header: Header,
    logits: Address,
    selection_bias: Address,
    experts: Address,
    shares: Address,
    scale: f32,
    renormalise: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct SortArgs {
    header: Header,
    experts: Address,
    places: Address,
    panels: Address,
    top_k: u32,
    panel_count: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct MixArgs {
    header: Header,
    results: Address,
    shares: Address,
    base: Address,
    places: Address,
    output: Address,
    branch_scale: f32,
    columns: u32,
}

pub fn route(experts: usize, top_k: usize, scoring: Scoring) -> Kernel {
    let kernel = Kernel::new::<RouteArgs>("route", ROUTE_WARPS)
        .define("SOFTMAX", scoring == Scoring::Softmax);
    kernel.define("EXPERTS", experts).define("TOP_K", top_k)
}

pub fn sort_picks(tokens: usize) -> Kernel {
    Kernel::new::<SortArgs>("sort_picks", 32)
        .define("MAX_EXPERTS", Routing::MAX_EXPERTS)
        .define("TOKENS", tokens)
}

pub fn mix(top_k: usize) -> Kernel {
    Kernel::new::<MixArgs>("mix", 8).define("TOP_K", top_k)
}

/// An experts op in terms of device addresses.
struct Block {
    /// Into the hidden rows, one for each pick.
    gate_and_up: Product,
    /// From those to the op's output.
    down: Product,
    experts: Address,
    shares: Address,
    top_k: usize,
    stack: usize,
}

impl Block {
    /// Those of gate and up, then those of down.
    fn jobs(&self, places: Address) -> [Jobs; 2] {
        let (experts, picks) = (self.experts, self.top_k as u32);
        [0, 1].map(|own_inputs| Jobs { experts, places, picks, own_inputs })
    }
}

impl Lowering<'_> {
    pub(super) fn route(&mut self, op: &Route, extent: Extent) -> Result<()> {
        let (routing, count) = (&op.routing, op.router.shape().rows);
        let logits = self.temporary(4 * extent.rows * count);
        let Projection { weight, lora, .. } = &op.router;
        let low_rank = self.factors(lora.as_ref(), weight, 1, extent)?;
        let parts = vec![Part { low_rank, ..self.part(weight, logits)? }];
        let input = self.input(op.input, op.norm.as_ref())?;
        self.product(&Product { input, parts, ending: Ending::Separate }, extent);
        let args = RouteArgs {
            header: extent.header,
            logits,
            selection_bias: self.optional(routing.selection_bias.as_ref())?,
            experts: self.value(op.selection.experts)?,
            shares: self.value(op.selection.weights)?,
            scale: routing.scale,
            renormalise: routing.renormalise.into(),
        };
        let grid = [extent.rows.div_ceil(ROUTE_WARPS), 1, 1];
        self.launch(route(count, routing.top_k, routing.scoring), grid, args);
        Ok(())
    }

    pub(super) fn experts(&mut self, op: &Experts, extent: Extent) -> Result<()> {
        let (shape, top_k) = (op.gate.shape(), self.width(op.selection.experts));
        let picks = extent.rows * top_k;
        // Most experts should fit one panel, until rounding up to whole panels costs more than
        // decoding twice. Every expert in use may leave one partly empty.
        let tokens =
            Panels::tokens_for((2 * picks / shape.stack).min(64).max(picks / shape.stack / 2));
        let count = (picks + shape.stack.min(picks) * (tokens - 1)) / tokens;
        let hidden = self.temporary(4 * count * tokens * shape.rows);
        let output = self.value(op.output)?;
        let mut part = |Projection { weight, lora, .. }: &Projection, output| -> Result<Part> {
            let low_rank = self.factors(lora.as_ref(), weight, top_k, extent)?;
            Ok(Part { low_rank, ..self.part(weight, output)? })
        };
        let (gate, up) = (part(&op.gate, hidden)?, part(&op.up, hidden)?);
        let down = part(&op.down, output)?;
        let block = Block {
            gate_and_up: Product {
                input: self.input(op.input, op.norm.as_ref())?,
                parts: vec![gate, up],
                ending: Ending::Gate,
            },
            down: Product {
                input: Input::plain(hidden, shape.rows),
                parts: vec![down],
                ending: self.adding(op.residual)?,
            },
            experts: self.value(op.selection.experts)?,
            shares: self.value(op.selection.weights)?,
            top_k,
            stack: shape.stack,
        };

        let products = [&block.gate_and_up, &block.down];
        let matvecs =
            products.map(|product| Matvec::experts(self.hardware, product, extent.rows, top_k));
        match (self.program.precision(), matvecs) {
            (Precision::Exact, _) => self.exact_experts(&block, extent),
            (Precision::Fast, [Some(first), Some(second)]) if extent.rows <= MOST_UNSORTED_ROWS => {
                let mixture = [block.experts, block.shares];
                let stages = [first, second].into_iter().zip(products).zip(block.jobs(0));
                for ((matvec, product), jobs) in stages {
                    self.shrink_ahead(product, jobs, extent);
                    self.matvec_experts(&matvec, product, mixture, top_k, extent);
                }
            }
            (Precision::Fast, _) => {
                let panels = Panels { count, tokens, experts: self.temporary(8 * count) };
                self.sorted_experts(&block, panels, extent);
            }
        }
        Ok(())
    }

    fn exact_experts(&mut self, block: &Block, extent: Extent) {
        let (down, [first, second]) =
            (self.unmixed(block, extent.rows * block.top_k), block.jobs(0));
        self.exact_product(&block.gate_and_up, first, extent);
        self.exact_product(&down, second, extent);
        self.mix(block, &down, 0, extent);
    }

    fn sorted_experts(&mut self, block: &Block, panels: Panels, extent: Extent) {
        let (top_k, picks) = (block.top_k, extent.rows * block.top_k);
        let places = self.temporary(4 * picks);
        let args = SortArgs {
            header: extent.header,
            experts: block.experts,
            places,
            panels: panels.experts,
            top_k: top_k as u32,
            panel_count: panels.count as u32,
        };
        self.launch(sort_picks(panels.tokens), [1, 1, 1], args);
        let down = self.unmixed(block, panels.rows());
        let [first, second] = block.jobs(places);
        for (product, placement, jobs) in [
            (&block.gate_and_up, Placement::Copied { places, top_k }, first),
            (&down, Placement::Placed { places, top_k }, second),
        ] {
            let prepared = self.prepare(product.input, panels, placement, extent);
            self.multiply_all(product, prepared, jobs, block.stack.min(picks), extent);
        }
        self.mix(block, &down, places, extent);
    }

    /// The down projection into `rows` temporary rows, for [`Lowering::mix`] to read.
    fn unmixed(&mut self, block: &Block, rows: usize) -> Product {
        let part =
            Part { output: self.temporary(4 * rows * block.down.rows()), ..block.down.parts[0] };
        Product { input: block.down.input, parts: vec![part], ending: Ending::Separate }
    }

    fn mix(&mut self, block: &Block, unmixed: &Product, places: Address, extent: Extent) {
        let ((base, branch_scale), columns) = (block.down.ending.residual(), unmixed.rows());
        let args = MixArgs {
            header: extent.header,
            results: unmixed.parts[0].output,
            shares: block.shares,
            base,
            places,
            output: block.down.parts[0].output,
            branch_scale,
            columns: columns as u32,
        };
        let kernel = mix(block.top_k);
        let grid = [extent.rows, columns.div_ceil(2 * kernel.threads), 1];
        self.launch(kernel, grid, args).work("", 4 * extent.rows * columns * (block.top_k + 2), 0);
    }
}
