//! Adapters' low-rank terms. A matvec adds them itself; any other product is finished here.

use bytemuck::{Pod, Zeroable};
use quantmill_graph::{Lora, Result, Weight};

use super::linear::{Ending, Input, Part, Product};
use super::rows::{Partials, Unfinished, run_of};
use super::{Extent, Header, Lowering};
use crate::driver::Address;
use crate::kernel::Kernel;

const EXPAND_WARPS: usize = 4;

/// Mirrors `LowRank` in kernels/low_rank.cuh. The default adds nothing.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Factors {
    down: Address,
    up: Address,
    amounts: Address,
    adapters: Address,
    pub rank: u32,
    stack: u32,
}

/// Mirrors `Jobs` in kernels/low_rank.cuh: what the rows of a product stand for.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Jobs {
    pub experts: Address,
    pub places: Address,
    pub picks: u32,
    pub own_inputs: u32,
}

impl Jobs {
    /// One for each row, in order.
    pub const DENSE: Self = Self { experts: 0, places: 0, picks: 1, own_inputs: 0 };
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct ShrinkArgs {
    header: Header,
    input: Input,
    jobs: Jobs,
    each: [Factors; 3],
    rows: [u64; 3],
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct ExpandArgs {
    header: Header,
    unfinished: Unfinished,
    jobs: Jobs,
    each: [Factors; 3],
}

/// The jobs and the vectors of the rank in one block. Few jobs are spread wide, since latency is all
/// their cost; many share their readings of the factors.
fn tile(jobs: usize) -> (usize, usize) {
    match jobs {
        0..=8 => (1, 1),
        9..=128 => (2, 2),
        _ => (8, Lora::RANK_STEP),
    }
}

/// `behind` says that it comes after the product's own kernel.
pub fn shrink(input: Input, jobs: usize, behind: bool) -> Kernel {
    let (jobs, vectors) = tile(jobs);
    let warps = match jobs {
        1 => 16,
        2 => 4,
        _ => 8,
    };
    let kernel = input.describe_to(Kernel::new::<ShrinkArgs>("shrink", warps));
    kernel.define("JOBS", jobs).define("VECTORS", vectors).define("BEHIND", behind)
}

/// A thread takes `run` columns of `jobs` jobs.
pub fn expand(ending: Ending, splits: usize, jobs: usize, run: usize) -> Kernel {
    let kernel =
        Kernel::new::<ExpandArgs>("expand", EXPAND_WARPS).define("EPILOGUE", ending.name());
    kernel.define("SPLITS", splits).define("JOBS", jobs).define("RUN", run)
}

impl Product {
    fn factors(&self) -> [Factors; 3] {
        std::array::from_fn(|at| self.parts.get(at).map(|part| part.low_rank).unwrap_or_default())
    }

    pub fn is_adapted(&self) -> bool {
        self.parts.iter().any(|part| part.low_rank.rank > 0)
    }
}

impl Lowering<'_> {
    /// A weight's factors for `picks` jobs a row, or nothing in a step that has no adapters.
    pub(super) fn factors(
        &mut self,
        low_rank: Option<&Lora>,
        weight: &Weight,
        picks: usize,
        extent: Extent,
    ) -> Result<Factors> {
        let Some((low_rank, adapters)) = low_rank.zip(extent.adapters) else {
            return Ok(Factors::default());
        };
        Ok(Factors {
            down: self.tensor(&low_rank.down)?,
            up: self.tensor(&low_rank.up)?,
            amounts: self.temporary(4 * extent.rows * picks * low_rank.rank),
            adapters,
            rank: low_rank.rank as u32,
            stack: weight.shape().stack as u32,
        })
    }

    /// Makes the amounts that a matvec needs for its terms, if it has any.
    pub(super) fn shrink_ahead(&mut self, product: &Product, jobs: Jobs, extent: Extent) {
        if product.is_adapted() {
            self.shrink(product, jobs, false, extent);
        }
    }

    fn shrink(&mut self, product: &Product, jobs: Jobs, behind: bool, extent: Extent) {
        let (each, count) = (product.factors(), extent.rows * jobs.picks as usize);
        let rows = [0, 1, 2].map(|at| product.parts.get(at).map_or(0, |part| part.rows() as u64));
        let args = ShrinkArgs { header: extent.header, input: product.input, jobs, each, rows };
        let (ranks, (block_jobs, vectors)) = (each.map(|it| it.rank as usize), tile(count));
        let blocks = ranks.into_iter().max().unwrap_or(0) / vectors;
        let grid = [count.div_ceil(block_jobs), blocks, product.parts.len()];
        let floats = ranks.into_iter().sum::<usize>() * product.columns();
        self.launch(shrink(product.input, count, behind), grid, args).work(
            &product.columns().to_string(),
            4 * floats,
            2 * count * floats,
        );
    }

    /// Completes a product whose [`Product::unfinished`] sums have been made, with its terms.
    pub(super) fn complete(
        &mut self,
        product: &Product,
        bare: &Product,
        partials: Partials,
        jobs: Jobs,
        extent: Extent,
    ) {
        let operands = product.operands(bare);
        let partials = Partials { picks: jobs.picks as usize, ..partials };
        if !product.is_adapted() {
            return self.finish(&operands, product.ending, partials, extent);
        }
        self.shrink(product, jobs, true, extent);
        let unfinished = Unfinished::new(&operands, product.ending, partials);
        let args = ExpandArgs { header: extent.header, unfinished, jobs, each: product.factors() };
        let (count, outputs) = (extent.rows * partials.picks, product.leading_parts());
        let (run, widest) = (run_of(&operands), outputs.iter().map(Part::rows).max().unwrap_or(0));
        let column_blocks = widest.div_ceil(32 * EXPAND_WARPS * run);
        // As many jobs share their factors as still leaves a block for each multiprocessor.
        let fills = |jobs: &usize| count / jobs * column_blocks >= self.hardware.multiprocessors;
        let block_jobs = [8, 4].into_iter().find(fills).unwrap_or(1);
        let kernel = expand(product.ending, partials.splits, block_jobs, run);
        let grid = [count.div_ceil(block_jobs), outputs.len(), column_blocks];
        let bytes = 4 * count * product.rows() * (partials.splits + 1);
        self.launch(kernel, grid, args).work(&product.rows().to_string(), bytes, 0);
    }
}
