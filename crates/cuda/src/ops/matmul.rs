//! GEMMs of many rows: one kernel packs the input into f16 panels, and another multiplies them on
//! the tensor cores, with split-K if there are too few tiles to fill the card.

use bytemuck::{Pod, Zeroable};

use super::epilogue::{Epilogue, SplitK};
use super::gemm::{Gemm, Input, Projections, RowMap};
use super::{Extent, LaunchHeader, Lowering};
use crate::driver::Address;
use crate::hardware::Hardware;
use crate::kernel::Kernel;
use crate::layout::{K_BLOCK_COLUMNS, TILE_COLUMNS};

const K_BLOCK_TILES: usize = K_BLOCK_COLUMNS / TILE_COLUMNS;
const MAX_SPLITS: usize = 16;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct PackArgs {
    header: LaunchHeader,
    input: Input,
    panels: Address,
    row_scales: Address,
    sorted_rows: Address,
    tiles: u32,
    top_k: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Args {
    header: LaunchHeader,
    projections: Projections,
    panels: Address,
    row_scales: Address,
    expert_panels: Address,
    split_stride: u64,
    tiles: u32,
    split_tiles: u32,
}

/// How input rows are grouped into panels. A panel is one block's operand B.
#[derive(Clone, Copy)]
pub struct Panels {
    pub count: usize,
    /// Rows in each: a power of two from 8 to 128.
    pub tokens: usize,
    /// The table of `ExpertPanel`s, or null.
    pub experts: Address,
}

impl Panels {
    /// The panel size that suits about this many rows per weight matrix.
    pub fn tokens_for(rows: usize) -> usize {
        rows.next_power_of_two().clamp(8, 128)
    }

    pub fn dense(rows: usize) -> Self {
        let tokens = Self::tokens_for(rows);
        Self { count: rows.div_ceil(tokens), tokens, experts: 0 }
    }

    pub fn rows(self) -> usize {
        self.count * self.tokens
    }
}

/// Which rows of the input go where in the panels.
#[derive(Clone, Copy)]
pub enum Placement {
    InOrder,
    /// Each token's row is copied to the sorted row of each of its assignments.
    Copied {
        sorted_rows: Address,
        top_k: usize,
    },
    /// The input has a row for each assignment, already in sorted order.
    Sorted {
        sorted_rows: Address,
        top_k: usize,
    },
}

/// The input, packed as operand B.
#[derive(Clone, Copy)]
pub struct PackedInput {
    panels: Panels,
    halves: Address,
    row_scales: Address,
}

/// The shape of a block, and the split of K among blocks.
#[derive(Clone, Copy, Debug)]
pub struct Tiling {
    tokens: usize,
    warps: usize,
    /// Strips of weights for each warp.
    strips: usize,
    /// The pipeline's depth in chunks of weights; `stages` is that in tiles of operand B.
    depth: usize,
    stages: usize,
    split_k_blocks: usize,
    splits: usize,
}

impl Tiling {
    /// The quickest by [`Tiling::cycles`].
    pub fn choose(hardware: Hardware, gemm: &Gemm, panels: Panels) -> Self {
        let k_blocks = gemm.columns().div_ceil(K_BLOCK_COLUMNS);
        let most_splits = if panels.experts == 0 { MAX_SPLITS.min(k_blocks) } else { 1 };
        let option = |strips, splits: usize| {
            let split_k_blocks = k_blocks.div_ceil(splits);
            let block = Self::block(hardware, gemm, panels, strips);
            Self { split_k_blocks, splits: k_blocks.div_ceil(split_k_blocks), ..block }
        };
        // A gate needs both of its strips in one warp, unless epilogue.cu applies it.
        let whole_gate =
            |tiling: &Self| matches!(gemm.epilogue, Epilogue::Gate) && tiling.splits == 1;
        let options =
            (1..=most_splits).flat_map(|splits| [2, 1].map(|strips| option(strips, splits)));
        let usable = options.filter(|tiling| tiling.strips == 2 || !whole_gate(tiling));
        usable.min_by_key(|tiling| tiling.cycles(hardware, gemm, panels)).unwrap_or(option(2, 1))
    }

    /// The block shape for `strips` per warp. With `wgmma`, operand B gets up to 64 KiB of shared
    /// memory, and weights get a deeper pipeline if that still fits.
    fn block(hardware: Hardware, gemm: &Gemm, panels: Panels, strips: usize) -> Self {
        let tokens = panels.tokens;
        let least =
            Self { tokens, warps: 8, strips, depth: 2, stages: 2, split_k_blocks: 0, splits: 1 };
        let fits = |tiling: &Self| tiling.shared_bytes(gemm) <= hardware.shared_bytes;
        if !hardware.wgmma {
            return if fits(&least) { least } else { Self { warps: 4, ..least } };
        }
        let shallow = Self { stages: if tokens < 64 { 16 } else { 512 / tokens }, ..least };
        // Experts' blocks are short, so fitting two on an SM gains more than a deeper pipeline.
        Some(Self { depth: 3, ..shallow })
            .filter(|deep| panels.experts == 0 && fits(deep))
            .unwrap_or(shallow)
    }

    /// Mirrors the layout in kernels/matmul.cuh.
    fn shared_bytes(self, gemm: &Gemm) -> usize {
        let rings = self.warps * self.depth * self.strips * gemm.buffer_bytes();
        self.stages * (2 * TILE_COLUMNS * self.tokens + 16) + 4 * self.tokens + rings
    }

    /// The number of blocks for each leading weight.
    fn blocks(self, gemm: &Gemm) -> Vec<usize> {
        let weights = gemm.leading_weights();
        let strips = self.warps * self.strips * weights.len() / gemm.weights.len();
        weights.iter().map(|weight| weight.matrix.strips().div_ceil(strips)).collect()
    }

    /// A rough cost model, from the rates of an H100's SM. It is only used to rank tilings.
    fn cycles(self, hardware: Hardware, gemm: &Gemm, panels: Panels) -> usize {
        const DEQUANTISING: usize = 200;
        const TILE_LATENCY: usize = 200;
        const BLOCK_START: usize = 4000;
        const REDUCTION_START: usize = 4000;
        const MEMORY_BYTES_A_CYCLE: usize = 13;

        let block_strips = self.warps * self.strips;
        let blocks =
            gemm.weights.iter().map(|weight| weight.matrix.strips().div_ceil(block_strips));
        let blocks = blocks.sum::<usize>() * panels.count * self.splits;
        let tile = self.strips * DEQUANTISING.max(4 * self.tokens) + TILE_LATENCY;
        let block = BLOCK_START
            + self.split_k_blocks * K_BLOCK_TILES * tile
            + 16 * self.strips * self.tokens;
        let traffic = |bytes: usize| bytes / (MEMORY_BYTES_A_CYCLE * hardware.multiprocessors);
        let multiply = blocks.div_ceil(hardware.multiprocessors) * block;
        let reduction = REDUCTION_START + traffic(6 * self.splits * panels.rows() * gemm.rows());
        multiply.max(BLOCK_START + traffic(gemm.weight_bytes()))
            + if self.splits > 1 { reduction } else { 0 }
    }

    pub fn kernel(self, hardware: Hardware, gemm: &Gemm) -> Kernel {
        let name = if hardware.wgmma { "matmul_wgmma" } else { "matmul_mma" };
        let kernel = (gemm.describe_to(Kernel::new::<Args>(name, self.warps)))
            .define("EVEN_ROWS", gemm.weights.iter().all(|weight| weight.rows().is_multiple_of(2)))
            .define("TOKENS", self.tokens)
            .define("STRIPS", self.strips)
            .define("DEPTH", self.depth)
            .define("STAGES", self.stages);
        if hardware.wgmma { kernel.wgmma(self.tokens, false) } else { kernel }
    }
}

pub fn pack_input(input: Input, tokens: usize, copies: usize) -> Kernel {
    let k_blocks = (input.columns as usize).div_ceil(K_BLOCK_COLUMNS);
    // A warp takes a K block at a time, and keeps all of its K blocks in registers.
    let warps = k_blocks.div_ceil(2).next_power_of_two().min(16);
    (input.describe_to(Kernel::new::<PackArgs>("pack_input", warps)))
        .define("ROUNDS", k_blocks.div_ceil(warps))
        .define("TOKENS", tokens)
        .define("COPIES", copies)
}

fn tiles_of(input: Input) -> usize {
    (input.columns as usize).div_ceil(K_BLOCK_COLUMNS) * K_BLOCK_TILES
}

impl Lowering<'_> {
    pub(super) fn matmul(&mut self, gemm: &Gemm, extent: Extent) {
        let panels = Panels::dense(extent.rows);
        let packed = self.pack_input(gemm.input, panels, Placement::InOrder, extent);
        self.multiply_all(gemm, packed, RowMap::DENSE, 1, extent);
    }

    /// Multiplies a packed input, with a separate epilogue launch if there are K splits or
    /// adapters. `matrices` is how many matrices of each weight are read, for profiles.
    pub(super) fn multiply_all(
        &mut self,
        gemm: &Gemm,
        packed: PackedInput,
        row_map: RowMap,
        matrices: usize,
        extent: Extent,
    ) {
        let (panels, work) = (packed.panels, [extent.rows * row_map.top_k as usize, matrices]);
        let tiling = Tiling::choose(self.hardware, gemm, panels);
        if tiling.splits == 1 && !gemm.is_adapted() {
            return self.multiply(gemm, packed, tiling, work, extent);
        }
        let (splits, stride) = (tiling.splits, panels.rows() * gemm.rows());
        let raw = gemm.raw(self.temporary(4 * splits * stride), panels.rows());
        self.multiply(&raw, packed, tiling, work, extent);
        self.reduce(gemm, &raw, SplitK { splits, stride, top_k: 1 }, row_map, extent);
    }

    pub(super) fn pack_input(
        &mut self,
        input: Input,
        panels: Panels,
        placement: Placement,
        extent: Extent,
    ) -> PackedInput {
        let (sorted_rows, copies, top_k) = match placement {
            Placement::InOrder => (0, 1, 0),
            Placement::Copied { sorted_rows, top_k } => (sorted_rows, top_k, 0),
            Placement::Sorted { sorted_rows, top_k } => (sorted_rows, 1, top_k),
        };
        let (tiles, rows) = (tiles_of(input), extent.rows * top_k.max(1));
        let halves = self.temporary(2 * panels.rows() * tiles * TILE_COLUMNS);
        let row_scales = self.temporary(4 * panels.rows());
        let (header, tiles, top_k) = (extent.header, tiles as u32, top_k as u32);
        let args =
            PackArgs { header, input, panels: halves, row_scales, sorted_rows, tiles, top_k };
        let bytes = rows * input.columns as usize * (4 + 2 * copies);
        self.launch(pack_input(input, panels.tokens, copies), [rows, 1, 1], args).work(
            &input.columns.to_string(),
            bytes,
            0,
        );
        PackedInput { panels, halves, row_scales }
    }

    /// `rows` and `matrices` are for profiles: the panel rows that are not padding, and the
    /// matrices of each weight that are read.
    fn multiply(
        &mut self,
        gemm: &Gemm,
        packed: PackedInput,
        tiling: Tiling,
        [rows, matrices]: [usize; 2],
        extent: Extent,
    ) {
        let (blocks, panels) = (tiling.blocks(gemm), packed.panels);
        let args = Args {
            header: extent.header,
            projections: gemm.projections(&blocks, self.prefetch_ranges),
            panels: packed.halves,
            row_scales: packed.row_scales,
            expert_panels: panels.experts,
            split_stride: (panels.rows() * gemm.rows()) as u64,
            tiles: tiles_of(gemm.input) as u32,
            split_tiles: (tiling.split_k_blocks * K_BLOCK_TILES) as u32,
        };
        self.launch(
            tiling.kernel(self.hardware, gemm),
            [panels.count, blocks.iter().sum(), tiling.splits],
            args,
        )
        .shared(tiling.shared_bytes(gemm))
        .work(&gemm.label(), matrices * gemm.weight_bytes(), gemm.flops(rows));
    }
}
