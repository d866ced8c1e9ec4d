//! Products with a few rows, in one launch.

use bytemuck::{Pod, Zeroable};
use quantmill_quant::{Codes, Encoding};

use super::linear::{Ending, Input, Part, Product, Projections};
use super::prefetch::Upcoming;
use super::{Extent, Header, Lowering};
use crate::driver::Address;
use crate::hardware::Hardware;
use crate::kernel::Kernel;
use crate::layout::{SPAN_COLUMNS, STRIP_ROWS};

/// The width of the tensor cores' operand B.
const MOST_TOKENS: usize = 8;
/// A block's chunks in flight. Less leaves memory idle; more only lengthens every other load's wait.
const RING_BYTES: usize = 72 << 10;
/// From this many spans of weights for a block, two blocks on one multiprocessor hold up the rest.
const LONG_RUN: usize = 32;

/// Mirrors `MatvecMemory` in kernels/matvec.cuh.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct SharedLayout {
    operands: u32,
    operand_stride: u32,
    span_scales: u32,
    partials: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Args {
    header: Header,
    input: Input,
    projections: Projections,
    layout: SharedLayout,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct ExpertArgs {
    dense: Args,
    experts: Address,
    shares: Address,
}

/// How one product is spread over the card.
pub struct Matvec {
    pub kernel: Kernel,
    /// For each leading part.
    blocks: Vec<usize>,
    layout: SharedLayout,
    shared_bytes: usize,
}

/// What one block has to hold.
#[derive(Clone, Copy)]
struct Load {
    tokens: usize,
    /// Rows of the input for each token, each multiplied by its own matrix.
    segments: usize,
    /// Whether an even spread over the card matters more than an early start.
    even: bool,
}

impl Matvec {
    /// `None` if there are too many rows, or they do not fit in shared memory.
    pub fn dense(hardware: Hardware, product: &Product, rows: usize) -> Option<Self> {
        let load = Load { tokens: rows.next_power_of_two(), segments: 1, even: true };
        let kernel = Kernel::new::<Args>("matvec", warps(product));
        (rows <= MOST_TOKENS)
            .then(|| Self::fit(hardware, product, hardware.multiprocessors, load, kernel))?
    }

    /// The gate and up, or else the down, of `top_k` experts for each of `rows` rows.
    pub fn experts(
        hardware: Hardware,
        product: &Product,
        rows: usize,
        top_k: usize,
    ) -> Option<Self> {
        let (jobs, segments) = match product.ending {
            Ending::Gate => (rows * top_k, 1),
            _ => (rows, top_k),
        };
        let kernel =
            Kernel::new::<ExpertArgs>("matvec_experts", warps(product)).define("TOP_K", top_k);
        let blocks = (hardware.multiprocessors / jobs).max(1);
        Self::fit(hardware, product, blocks, Load { tokens: 1, segments, even: false }, kernel)
    }

    fn fit(
        hardware: Hardware,
        product: &Product,
        most_blocks: usize,
        load: Load,
        kernel: Kernel,
    ) -> Option<Self> {
        let (blocks, leading) = (share_blocks(product, most_blocks), product.leading_parts());
        let warps = kernel.threads / 32;
        let strips = leading
            .iter()
            .zip(&blocks)
            .map(|(part, &blocks)| part.matrix.strips().div_ceil(blocks));
        let strands = strips.max()? * load.segments * product.parts.len() / leading.len();
        let row_spans = product.columns().div_ceil(SPAN_COLUMNS);
        let spans = load.segments * row_spans;

        // The odd half line keeps two tokens' operands in different banks.
        let operand_stride = 2 * spans * SPAN_COLUMNS + 64;
        let [operands, span_scales, partials] =
            [operand_stride, 4 * spans, 4 * (warps + (strands + warps) * STRIP_ROWS)]
                .map(|bytes| bytes * load.tokens);
        let (fixed, round) = (operands + span_scales + partials, warps * product.slot_bytes());
        let room = hardware.shared_bytes.checked_sub(fixed)? / round;
        let least_depth = if warps > 8 { 2 } else { 3 };
        let depth =
            Some((RING_BYTES / round).max(least_depth).min(room)).filter(|&depth| depth >= 2)?;
        let rings = depth * round;
        let layout = SharedLayout {
            operands: rings as u32,
            operand_stride: operand_stride as u32,
            span_scales: (rings + operands) as u32,
            partials: (rings + operands + span_scales) as u32,
        };

        let alone = load.even && hardware.overlap && strands * row_spans >= LONG_RUN;
        let shared_bytes = (rings + fixed).max(if alone { hardware.unshared_bytes() } else { 0 });
        let kernel = (product.input.describe_to(product.describe_to(kernel)))
            .define("TOKENS", load.tokens)
            .define("ADAPTED", product.is_adapted())
            .define("DEPTH", depth)
            .define("BATCH", (spans * load.tokens).div_ceil(warps).min(8));
        Some(Self { kernel, blocks, layout, shared_bytes })
    }

    fn args(&self, product: &Product, extent: Extent, upcoming: [Upcoming; 3]) -> Args {
        let projections = product.projections(&self.blocks, upcoming);
        Args { header: extent.header, input: product.input, projections, layout: self.layout }
    }
}

/// Looking codes up in a table is bound by arithmetic, which more warps keep busy. For other formats
/// they only take room from the next kernel.
fn warps(product: &Product) -> usize {
    let looks_up = |part: &Part| {
        matches!(part.format.layout().encoding, Encoding::Quantised(Codes::Table(_), _))
    };
    if product.parts.iter().all(looks_up) { 16 } else { 8 }
}

/// Deals blocks to the leading parts so that the busiest block has the fewest bytes to read.
fn share_blocks(product: &Product, most: usize) -> Vec<usize> {
    let parts = product.leading_parts();
    let within = |bytes: usize| -> Vec<usize> {
        let strips_each =
            parts.iter().map(|part| (bytes / part.matrix.strip_bytes as usize).max(1));
        parts
            .iter()
            .zip(strips_each)
            .map(|(part, each)| part.matrix.strips().div_ceil(each))
            .collect()
    };
    let (mut low, mut high) = (0, product.weight_bytes());
    while low < high {
        let middle = low.midpoint(high);
        if within(middle).iter().sum::<usize>() <= most { high = middle } else { low = middle + 1 }
    }
    within(high)
}

impl Lowering<'_> {
    pub(super) fn matvec(&mut self, matvec: &Matvec, product: &Product, extent: Extent) {
        let grid = [matvec.blocks.iter().sum(), 1, 1];
        self.launch(matvec.kernel.clone(), grid, matvec.args(product, extent, self.upcoming))
            .shared(matvec.shared_bytes)
            .work(&product.label(), product.weight_bytes(), product.flops(extent.rows));
    }

    /// `mixture` has the addresses of the picks and of their shares.
    pub(super) fn matvec_experts(
        &mut self,
        matvec: &Matvec,
        product: &Product,
        mixture: [Address; 2],
        top_k: usize,
        extent: Extent,
    ) {
        let ([experts, shares], picks) = (mixture, extent.rows * top_k);
        let jobs = if matches!(product.ending, Ending::Gate) { picks } else { extent.rows };
        let upcoming = if jobs == extent.rows { self.upcoming } else { Default::default() };
        let args = ExpertArgs { dense: matvec.args(product, extent, upcoming), experts, shares };
        self.launch(matvec.kernel.clone(), [matvec.blocks[0], jobs, 1], args)
            .shared(matvec.shared_bytes)
            .work(&product.label(), picks * product.weight_bytes(), product.flops(picks));
    }
}
