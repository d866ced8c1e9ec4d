//! GEMMs that run in one launch: those of up to 8 rows, which are memory-bound, and those of small
//! weights, where more launches would cost more than the work. How they divide a sum among warps
//! depends on the row count, so deterministic mode does without them.

use bytemuck::{Pod, Zeroable};
use quantmill_quant::{Codes, Encoding};

use super::epilogue::Epilogue;
use super::gemm::{Gemm, GemmWeight, Input, Projections};
use super::matvec_layout::{SharedLayout, Workload};
use super::norm::NormKind;
use super::residency::{Needs, Residency, registers_beside};
use super::route::{RoutingArgs, Selector};
use super::{Extent, Launch, LaunchHeader, Lowering};
use crate::driver::Address;
use crate::hardware::Hardware;
use crate::kernel::Kernel;
use crate::layout::{Codec, K_BLOCK_COLUMNS, TILE_COLUMNS};

/// The width of the tensor cores' operand B.
const MAX_TOKENS: usize = 8;
/// More rows go in groups, each of which reads the weights again. These are the most groups, and
/// the most bytes that they may read together.
const MAX_GROUPS: usize = 8;
const MAX_GROUPED_BYTES: usize = 16 << 20;
pub const MAX_MATVEC_ROWS: usize = MAX_GROUPS * MAX_TOKENS;
/// The most K blocks whose post-norm a warp has registers for.
const MAX_POST_NORM_BATCH: usize = 3;
/// The most vectors of eight floats that a lane loads together, and the registers that it needs besides.
const MAX_BATCH_VECTORS: usize = 16;
const BASE_REGISTERS: usize = 24;
/// A block with at least this many K blocks of weights counts as long.
const LONG_BLOCK: usize = 32;
/// From this many elements of input on, pairs of blocks split K. Every block would otherwise spend
/// microseconds reading all of them.
const MIN_PAIRED_INPUT: usize = 16 << 10;
/// The most weights that a block loads before its input is ready.
const PRELOADED_BYTES: usize = 60 << 10;
/// The least shared memory of a matvec that streams its weights. Launches with less are brief.
const STREAMING_BYTES: usize = 60 << 10;
/// Where launches overlap, a block requests all of its weights at once if it then takes no more than this
/// much of the shared memory. Experts' weights mostly cannot load early, so it is worth more to them.
const WHOLE_PERCENT: usize = 49;
const WHOLE_EXPERTS_PERCENT: usize = 55;
/// A block lets the next launch start when it has about this many bytes left to request. Loading them
/// takes as long as that start.
const RELEASE_LEAD_BYTES: usize = 56 << 10;
/// The warps that compute LoRA deltas, and the columns that one of them shrinks at a time.
const ADAPTER_WARPS: usize = 4;
const SHRINK_SLICE: usize = 512;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Args {
    header: LaunchHeader,
    input: Input,
    projections: Projections,
    mailboxes: Address,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct ExpertArgs {
    header: LaunchHeader,
    input: Input,
    projections: Projections,
    routing: RoutingArgs,
}

/// A matvec's grid and blocks.
pub struct Matvec {
    kernel: Kernel,
    /// The number of blocks, or of pairs, for each leading weight.
    blocks: Vec<usize>,
    division: Division,
    work: Workload,
    layout: SharedLayout,
    /// Whether its weights are known before the previous launch has ended.
    preloads: bool,
}

/// How a GEMM is divided among blocks.
#[derive(Clone, Copy)]
struct Division {
    /// The most blocks, or pairs, that its strips are spread over.
    most_blocks: usize,
    /// The blocks that share a strip, each with a part of its columns: 1 or 2.
    splits: usize,
    /// Rows of the input for each token, each multiplied by its own matrix.
    segments: usize,
    is_dense: bool,
}

impl Matvec {
    /// `None` if there are too many rows, or they do not fit in shared memory.
    pub fn dense(hardware: Hardware, gemm: &Gemm, rows: usize) -> Option<Self> {
        let (groups, tokens) =
            (rows.div_ceil(MAX_TOKENS), rows.next_power_of_two().min(MAX_TOKENS));
        let may_group = groups * gemm.weight_bytes() <= MAX_GROUPED_BYTES && !gemm.is_adapted();
        if groups > if may_group { MAX_GROUPS } else { 1 } {
            return None;
        }
        let is_paired = hardware.wgmma
            && groups == 1
            && tokens > 1
            && tokens * gemm.columns() >= MIN_PAIRED_INPUT
            && gemm.columns().is_multiple_of(2 * K_BLOCK_COLUMNS)
            && gemm.input.prologue.kind() == NormKind::None
            && !gemm.is_adapted();
        let splits = 1 + usize::from(is_paired);
        let most_blocks = (hardware.multiprocessors / groups / splits).max(gemm.weights.len());
        let division = Division { most_blocks, splits, segments: 1, is_dense: true };
        let with_warps = |warps| {
            let kernel = (Kernel::new::<Args>("matvec", warps).define("GROUPED", groups > 1))
                .define("WEIGHTED", gemm.input.row_weights != 0)
                .define("SHRINK_SLICE", SHRINK_SLICE);
            Self::fit(hardware, gemm, division, tokens, kernel)
        };
        // Beside one very long row, a small card has room for the weights of only a few warps.
        with_warps(warps(gemm)).or_else(|| (rows == 1).then(|| with_warps(4)).flatten())
    }

    /// The gate and up projections, or else the down projection, of `top_k` experts for each row.
    /// `is_routed` says that the experts are known before the previous launch has ended.
    pub fn experts(
        hardware: Hardware,
        gemm: &Gemm,
        [rows, top_k]: [usize; 2],
        is_routed: bool,
    ) -> Option<Self> {
        let segments = if is_first_stage(gemm) { 1 } else { top_k };
        let most_blocks = (hardware.multiprocessors / (rows * top_k / segments)).max(1);
        let division = Division { most_blocks, splits: 1, segments, is_dense: false };
        let kernel =
            Kernel::new::<ExpertArgs>("matvec_experts", warps(gemm)).define("TOP_K", top_k);
        Self::fit(hardware, gemm, division, 1, kernel).map(|it| Self { preloads: is_routed, ..it })
    }

    fn fit(
        hardware: Hardware,
        gemm: &Gemm,
        division: Division,
        tokens: usize,
        mut kernel: Kernel,
    ) -> Option<Self> {
        if hardware.deterministic {
            return None;
        }
        let Division { most_blocks, splits, segments, is_dense } = division;
        let (blocks, leading) = (divide_blocks(gemm, most_blocks), gemm.leading_weights());
        let (warps, columns) = (kernel.threads / 32, gemm.columns() / splits);
        let tasks_and_chunks = leading.iter().zip(&blocks).map(|(weight, &blocks)| {
            let strips = weight.matrix.strips().div_ceil(blocks);
            let tasks = strips * segments * gemm.weights.len() / leading.len();
            (tasks, tasks * columns.div_ceil(Codec::of(weight.format).chunk_tiles * TILE_COLUMNS))
        });
        let work = Workload {
            warps,
            tokens,
            k_blocks: segments * columns.div_ceil(K_BLOCK_COLUMNS),
            tasks: tasks_and_chunks.clone().map(|it| it.0).max()?,
            warp_chunks: tasks_and_chunks.map(|it| it.1).max()?.div_ceil(warps),
            ranks: if is_dense { gemm.ranks() } else { 0 },
        };
        let share = if is_dense { WHOLE_PERCENT } else { WHOLE_EXPERTS_PERCENT };
        let whole_bytes = hardware.shared_bytes * if hardware.overlap { share } else { 100 } / 100;
        let layout = SharedLayout::new(hardware, gemm, work, whole_bytes)?;
        let adapter_warps = if work.ranks > 0 { ADAPTER_WARPS } else { 0 };
        kernel.threads += 32 * adapter_warps;
        let lead = layout.depth + RELEASE_LEAD_BYTES / layout.round_bytes;
        let kernel = (layout.describe_to(gemm.input.describe_to(gemm.describe_to(kernel))))
            .define("TOKENS", tokens)
            .define("COLUMNS", columns)
            .define("PAIRED", splits - 1)
            .define("ADAPTED", gemm.is_adapted())
            .define("ADAPTER_WARPS", adapter_warps)
            .define("WHOLE", layout.depth >= work.warp_chunks)
            .define("RELEASE_LEAD", lead);
        Some(Self { kernel, blocks, division, work, layout, preloads: true })
    }

    /// The same for a kernel that selects the experts itself.
    pub fn selecting(self, selector: Option<Selector>) -> Self {
        let kernel = selector.into_iter().fold(self.kernel, |kernel, it| it.describe_to(kernel));
        Self { kernel, ..self }
    }

    /// For gate and up of experts that are already selected, with an input row for each assignment.
    pub fn with_own_inputs(self) -> Self {
        Self { kernel: self.kernel.define("OWN_INPUTS", true), ..self }
    }

    /// The K blocks of the input that a warp converts.
    fn warp_k_blocks(&self) -> usize {
        (self.work.k_blocks * self.work.tokens).div_ceil(self.work.warps)
    }

    /// Whether it has the registers to compute its input by a post-norm.
    pub fn has_room_for_post_norm(&self) -> bool {
        self.division.splits * self.warp_k_blocks() <= MAX_POST_NORM_BATCH
    }

    /// The kernel and its shared memory, after a launch whose blocks have `previous_bytes` of that.
    pub fn after(
        &self,
        previous_bytes: usize,
        hardware: Hardware,
        input: Input,
    ) -> (Kernel, usize) {
        let Self { work, layout, .. } = self;
        let (threads, k_blocks) = (self.kernel.threads, self.warp_k_blocks());
        // A lane has eight elements of a K block from each of these.
        let vectors = usize::from(input.norm_weight != 0)
            + match input.prologue.kind() {
                NormKind::None => 1,
                NormKind::GateOnly => 2,
                _ => 3,
            };
        // A post-norm needs a whole row at once.
        let is_post_norm = input.prologue.kind() == NormKind::Post;
        let frugal_batch = (registers_beside(threads) - BASE_REGISTERS) / (8 * vectors);
        let takes_turns = hardware.wgmma
            && hardware.overlap
            && work.warps == 8
            && hardware.fits_both([layout.bytes(), STREAMING_BYTES])
            && (frugal_batch >= k_blocks || !is_post_norm);
        let is_long = self.division.is_dense && work.tasks * work.k_blocks >= LONG_BLOCK;
        let needs = Needs { threads, shared_bytes: layout.bytes(), takes_turns, is_long };
        let residency = Residency::after(previous_bytes, hardware, needs);

        let most = if takes_turns {
            frugal_batch
        } else {
            MAX_BATCH_VECTORS * 8 / work.warps.max(8) / vectors
        };
        let rounds = if is_post_norm { 1 } else { k_blocks.div_ceil(most) };
        let preloaded = (PRELOADED_BYTES / layout.round_bytes).clamp(1, layout.depth);
        let preloads = self.preloads && hardware.overlap;
        // Paced loads spare the launch before, unless it is brief anyway.
        let is_paced = residency.starts_early && previous_bytes >= STREAMING_BYTES;
        let kernel = (residency.describe_to(self.kernel.clone()))
            .define("BATCH", k_blocks.div_ceil(rounds))
            .define("PRELOADED", if preloads { preloaded } else { 0 })
            .define("PACED", is_paced);
        (kernel, residency.shared_bytes)
    }
}

/// Whether it is the experts' GEMM that has a row for each assignment.
fn is_first_stage(gemm: &Gemm) -> bool {
    matches!(gemm.epilogue, Epilogue::Gate | Epilogue::Activate)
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
        let pieces = extent.rows * gemm.ranks() * gemm.columns().div_ceil(SHRINK_SLICE);
        let args = Args {
            header: extent.header,
            input: gemm.input,
            projections: gemm.projections(&matvec.blocks),
            mailboxes: self.mailboxes(pieces),
        };
        let launch = self.launch_matvec(matvec, gemm, extent.rows.div_ceil(MAX_TOKENS), args);
        launch.work(&gemm.label(), gemm.weight_bytes(), gemm.flops(extent.rows));
    }

    pub(super) fn matvec_experts(
        &mut self,
        matvec: &Matvec,
        gemm: &Gemm,
        routing: RoutingArgs,
        top_k: usize,
        extent: Extent,
    ) {
        let (assignments, projections) = (extent.rows * top_k, gemm.projections(&matvec.blocks));
        let args = ExpertArgs { header: extent.header, input: gemm.input, projections, routing };
        let launch = self.launch_matvec(matvec, gemm, assignments / matvec.division.segments, args);
        launch.work(&gemm.label(), assignments * gemm.weight_bytes(), gemm.flops(assignments));
    }

    fn launch_matvec(
        &mut self,
        matvec: &Matvec,
        gemm: &Gemm,
        grid_rows: usize,
        args: impl Pod,
    ) -> &mut Launch {
        let previous_bytes = self.lowered.launches.last().map_or(0, |it| it.shared_bytes);
        let (kernel, shared_bytes) = matvec.after(previous_bytes, self.hardware, gemm.input);
        let blocks = matvec.division.splits * matvec.blocks.iter().sum::<usize>();
        self.launch(kernel, [blocks, grid_rows, 1], args).shared(shared_bytes)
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
