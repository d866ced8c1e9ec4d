//! GEMMs that run in one launch: those of up to 8 rows, which are memory-bound, and those of small
//! weights, where more launches would cost more than the work. How they divide a sum among warps
//! depends on the row count, so deterministic mode does without them.

use bytemuck::{Pod, Zeroable};
use quantmill_quant::{Codes, Encoding};

use super::epilogue::Epilogue;
use super::gemm::{Gemm, GemmWeight, Input, Projections};
use super::prefetch::PrefetchRange;
use super::{Extent, LaunchHeader, Lowering, MAX_PROJECTIONS};
use crate::driver::Address;
use crate::hardware::Hardware;
use crate::kernel::Kernel;
use crate::layout::{Codec, K_BLOCK_COLUMNS, STRIP_ROWS};

/// The width of the tensor cores' operand B.
const MAX_TOKENS: usize = 8;
/// More rows go in groups, each of which reads the weights again. These are the most groups, and
/// the most bytes that they may read together.
const MAX_GROUPS: usize = 8;
const MAX_GROUPED_BYTES: usize = 16 << 20;
pub const MAX_MATVEC_ROWS: usize = MAX_GROUPS * MAX_TOKENS;
/// The most K blocks whose post-norm a warp has registers for.
const MAX_POST_NORM_BATCH: usize = 3;
/// The weight bytes that a block keeps in flight. Fewer leave DRAM idle, and more only add latency
/// to every other load.
const RING_BYTES: usize = 72 << 10;
/// A block with at least this many K blocks of weights gets an SM to itself, since two such blocks
/// on one SM would finish long after the rest.
const LONG_BLOCK: usize = 32;

/// Mirrors `SharedLayout` in kernels/matvec.cuh.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct SharedLayout {
    operands: u32,
    operand_stride: u32,
    block_scales: u32,
    partials: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Args {
    header: LaunchHeader,
    input: Input,
    projections: Projections,
    layout: SharedLayout,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct ExpertArgs {
    dense: Args,
    experts: Address,
    routing_weights: Address,
}

/// A matvec's kernel, grid and shared memory.
pub struct Matvec {
    pub kernel: Kernel,
    /// The number of blocks for each leading weight.
    blocks: Vec<usize>,
    layout: SharedLayout,
    shared_bytes: usize,
    pub has_room_for_post_norm: bool,
}

/// What one block multiplies its weights by.
#[derive(Clone, Copy)]
struct Workload {
    tokens: usize,
    /// Rows of the input for each token, each multiplied by its own matrix.
    segments: usize,
    /// Whether spreading blocks evenly over the SMs matters more than starting early.
    even: bool,
}

impl Matvec {
    /// `None` if there are too many rows, or they do not fit in shared memory.
    pub fn dense(hardware: Hardware, gemm: &Gemm, rows: usize) -> Option<Self> {
        let (groups, tokens) =
            (rows.div_ceil(MAX_TOKENS), rows.next_power_of_two().min(MAX_TOKENS));
        if groups > MAX_GROUPS || groups > 1 && groups * gemm.weight_bytes() > MAX_GROUPED_BYTES {
            return None;
        }
        let blocks = (hardware.multiprocessors / groups).max(gemm.weights.len());
        let with_warps = |warps| {
            let kernel = (Kernel::new::<Args>("matvec", warps).define("GROUPED", groups > 1))
                .define("WEIGHTED", gemm.input.row_weights != 0);
            Self::fit(hardware, gemm, blocks, Workload { tokens, segments: 1, even: true }, kernel)
        };
        // Beside one very long row, a small card has room for the weights of only a few warps.
        with_warps(warps(gemm)).or_else(|| (rows == 1).then(|| with_warps(4)).flatten())
    }

    /// The gate and up projections, or else the down projection, of `top_k` experts for each row.
    /// `is_routed` says that the routing ended before the kernel before this one started.
    pub fn experts(
        hardware: Hardware,
        gemm: &Gemm,
        [rows, top_k]: [usize; 2],
        is_routed: bool,
    ) -> Option<Self> {
        let (grid_rows, segments) = match gemm.epilogue {
            Epilogue::Gate | Epilogue::Activate => (rows * top_k, 1),
            _ => (rows, top_k),
        };
        // Weights that could not be requested early arrive sooner with more warps to request them.
        let warps = if is_routed { warps(gemm) } else { 16 };
        let kernel = (Kernel::new::<ExpertArgs>("matvec_experts", warps).define("TOP_K", top_k))
            .define("ROUTED_EARLY", is_routed);
        let blocks = (hardware.multiprocessors / grid_rows).max(1);
        Self::fit(hardware, gemm, blocks, Workload { tokens: 1, segments, even: false }, kernel)
    }

    fn fit(
        hardware: Hardware,
        gemm: &Gemm,
        most_blocks: usize,
        workload: Workload,
        kernel: Kernel,
    ) -> Option<Self> {
        if hardware.deterministic {
            return None;
        }
        let (blocks, leading) = (divide_blocks(gemm, most_blocks), gemm.leading_weights());
        let warps = kernel.threads / 32;
        let strips = leading
            .iter()
            .zip(&blocks)
            .map(|(weight, &blocks)| weight.matrix.strips().div_ceil(blocks));
        let tasks = strips.max()? * workload.segments * gemm.weights.len() / leading.len();
        let row_k_blocks = gemm.columns().div_ceil(K_BLOCK_COLUMNS);
        let k_blocks = workload.segments * row_k_blocks;

        // The padding keeps two tokens' operands in different banks.
        let operand_stride = 2 * k_blocks * K_BLOCK_COLUMNS + 64;
        let [operands, block_scales, partials] =
            [operand_stride, 4 * k_blocks, 4 * (warps + (tasks + warps) * STRIP_ROWS)]
                .map(|bytes| bytes * workload.tokens);
        let (fixed, round) = (operands + block_scales + partials, warps * gemm.buffer_bytes());
        let room = gemm.beside_grids(hardware).shared_bytes.checked_sub(fixed)? / round;
        let least_depth = if warps > 8 { 2 } else { 3 };
        let depth =
            Some((RING_BYTES / round).max(least_depth).min(room)).filter(|&depth| depth >= 2)?;
        let rings = depth * round;
        let layout = SharedLayout {
            operands: rings as u32,
            operand_stride: operand_stride as u32,
            block_scales: (rings + operands) as u32,
            partials: (rings + operands + block_scales) as u32,
        };

        let alone = workload.even && hardware.overlap && tasks * row_k_blocks >= LONG_BLOCK;
        let shared_bytes = (rings + fixed).max(if alone { hardware.unshared_bytes() } else { 0 });
        let batch = (k_blocks * workload.tokens).div_ceil(warps);
        let kernel = (gemm.input.describe_to(gemm.describe_to(kernel)))
            .define("TOKENS", workload.tokens)
            .define("ADAPTED", gemm.is_adapted())
            .define("DEPTH", depth)
            .define("BATCH", batch.min(8));
        let has_room_for_post_norm = batch <= MAX_POST_NORM_BATCH;
        Some(Self { kernel, blocks, layout, shared_bytes, has_room_for_post_norm })
    }

    fn args(
        &self,
        gemm: &Gemm,
        extent: Extent,
        prefetch_ranges: [PrefetchRange; MAX_PROJECTIONS],
    ) -> Args {
        let projections = gemm.projections(&self.blocks, prefetch_ranges);
        Args { header: extent.header, input: gemm.input, projections, layout: self.layout }
    }
}

/// Codebook formats are compute-bound, so they gain from more warps. For other formats, more warps
/// only leave the next kernel less room to start early.
fn warps(gemm: &Gemm) -> usize {
    let looks_up = |weight: &GemmWeight| {
        matches!(
            weight.format.layout().encoding,
            Encoding::Quantised(Codes::Table(_) | Codes::Grid(_), _)
        ) && !Codec::of(weight.format).is_e2m1()
    };
    if gemm.weights.iter().all(looks_up) { 16 } else { 8 }
}

/// Divides at most `most` blocks among the leading weights, minimising the bytes that the busiest
/// block reads.
fn divide_blocks(gemm: &Gemm, most: usize) -> Vec<usize> {
    let weights = gemm.leading_weights();
    let within = |bytes: usize| -> Vec<usize> {
        let strips_each =
            weights.iter().map(|weight| (bytes / weight.matrix.strip_bytes as usize).max(1));
        weights
            .iter()
            .zip(strips_each)
            .map(|(weight, each)| weight.matrix.strips().div_ceil(each))
            .collect()
    };
    let (mut low, mut high) = (0, gemm.weight_bytes());
    while low < high {
        let middle = low.midpoint(high);
        if within(middle).iter().sum::<usize>() <= most { high = middle } else { low = middle + 1 }
    }
    within(high)
}

impl Lowering<'_> {
    pub(super) fn matvec(&mut self, matvec: &Matvec, gemm: &Gemm, extent: Extent) {
        let grid = [matvec.blocks.iter().sum(), extent.rows.div_ceil(MAX_TOKENS), 1];
        self.launch(matvec.kernel.clone(), grid, matvec.args(gemm, extent, self.prefetch_ranges))
            .shared(matvec.shared_bytes)
            .work(&gemm.label(), gemm.weight_bytes(), gemm.flops(extent.rows));
    }

    /// `selection` has the addresses of the selected experts and of their routing weights.
    pub(super) fn matvec_experts(
        &mut self,
        matvec: &Matvec,
        gemm: &Gemm,
        selection: [Address; 2],
        top_k: usize,
        extent: Extent,
    ) {
        let ([experts, routing_weights], assignments) = (selection, extent.rows * top_k);
        let grid_rows = if matches!(gemm.epilogue, Epilogue::Gate | Epilogue::Activate) {
            assignments
        } else {
            extent.rows
        };
        let prefetch_ranges =
            if grid_rows == extent.rows { self.prefetch_ranges } else { Default::default() };
        let args = ExpertArgs {
            dense: matvec.args(gemm, extent, prefetch_ranges),
            experts,
            routing_weights,
        };
        self.launch(matvec.kernel.clone(), [matvec.blocks[0], grid_rows, 1], args)
            .shared(matvec.shared_bytes)
            .work(&gemm.label(), assignments * gemm.weight_bytes(), gemm.flops(assignments));
    }
}

#[cfg(test)]
mod tests {
    use quantmill_quant::{Format, Shape};

    use super::*;
    use crate::layout::Matrix;

    #[test]
    fn the_longest_rows_of_real_models_take_a_matvec_on_the_smallest_card() {
        let hardware = Hardware::new(86, 28, 99 << 10);
        for format in [Format::Q4_K, Format::Q6_K, Format::Q8_0, Format::IQ4_XS, Format::BF16] {
            for columns in [25_600, 32_768] {
                let matrix = Matrix::new(Codec::of(format), Shape::matrix(5120, columns));
                let (input, weight) =
                    (Input::plain(0, columns), GemmWeight::plain(format, matrix, 0));
                let gemm = Gemm { input, weights: vec![weight], epilogue: Epilogue::Separate };
                assert!(Matvec::dense(hardware, &gemm, 1).is_some(), "{format}, {columns}");
            }
        }
    }
}
