//! Products with many rows: prepare the rows as f16 panels, then multiply on the tensor cores.

use bytemuck::{Pod, Zeroable};

use super::linear::{Ending, Input, Product, Projections};
use super::low_rank::Jobs;
use super::rows::Partials;
use super::{Extent, Header, Lowering};
use crate::driver::Address;
use crate::hardware::Hardware;
use crate::kernel::Kernel;
use crate::layout::{SPAN_COLUMNS, TILE_COLUMNS};

const SPAN_TILES: usize = SPAN_COLUMNS / TILE_COLUMNS;
const MOST_SPLITS: usize = 16;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct PrepareArgs {
    header: Header,
    input: Input,
    panels: Address,
    row_scales: Address,
    places: Address,
    tiles: u32,
    picks: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Args {
    header: Header,
    projections: Projections,
    panels: Address,
    row_scales: Address,
    expert_panels: Address,
    split_stride: u64,
    tiles: u32,
    split_tiles: u32,
}

/// How rows are grouped into panels.
#[derive(Clone, Copy)]
pub struct Panels {
    pub count: usize,
    /// Rows in each: a power of two from 8 to 128.
    pub tokens: usize,
    /// The table of `ExpertPanel`s, or null.
    pub experts: Address,
}

impl Panels {
    /// The panel size that suits runs of about this many rows.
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
    /// Each row goes to the places of its picks.
    Copied {
        places: Address,
        top_k: usize,
    },
    /// The input has a row for each pick, at its place.
    Placed {
        places: Address,
        top_k: usize,
    },
}

/// Rows as operand B.
#[derive(Clone, Copy)]
pub struct Prepared {
    panels: Panels,
    halves: Address,
    row_scales: Address,
}

/// The shape of a block, and how many blocks share each row's columns.
#[derive(Clone, Copy, Debug)]
pub struct Tiling {
    tokens: usize,
    warps: usize,
    /// For each warp.
    strips: usize,
    /// Chunks of weights, and tiles of operand B, in shared memory.
    depth: usize,
    stages: usize,
    split_spans: usize,
    splits: usize,
}

impl Tiling {
    /// The quickest by [`Tiling::cycles`].
    pub fn choose(hardware: Hardware, product: &Product, panels: Panels) -> Self {
        let spans = product.columns().div_ceil(SPAN_COLUMNS);
        let most_splits = if panels.experts == 0 { MOST_SPLITS.min(spans) } else { 1 };
        let option = |strips, splits: usize| {
            let split_spans = spans.div_ceil(splits);
            let block = Self::block(hardware, product, panels, strips);
            Self { split_spans, splits: spans.div_ceil(split_spans), ..block }
        };
        // A gate needs both of its strips in one warp, unless finish.cu applies it.
        let whole_gate =
            |tiling: &Self| matches!(product.ending, Ending::Gate) && tiling.splits == 1;
        let options =
            (1..=most_splits).flat_map(|splits| [2, 1].map(|strips| option(strips, splits)));
        let usable = options.filter(|tiling| tiling.strips == 2 || !whole_gate(tiling));
        usable.min_by_key(|tiling| tiling.cycles(hardware, product, panels)).unwrap_or(option(2, 1))
    }

    /// With `wgmma`, up to 64 KiB of operand B comes first, then weights.
    fn block(hardware: Hardware, product: &Product, panels: Panels, strips: usize) -> Self {
        let tokens = panels.tokens;
        let least =
            Self { tokens, warps: 8, strips, depth: 2, stages: 2, split_spans: 0, splits: 1 };
        let fits = |tiling: &Self| tiling.shared_bytes(product) <= hardware.shared_bytes;
        if !hardware.wgmma {
            return if fits(&least) { least } else { Self { warps: 4, ..least } };
        }
        let shallow = Self { stages: if tokens < 64 { 16 } else { 512 / tokens }, ..least };
        // Experts' blocks are short: it pays more to fit two on a multiprocessor.
        Some(Self { depth: 3, ..shallow })
            .filter(|deep| panels.experts == 0 && fits(deep))
            .unwrap_or(shallow)
    }

    /// Mirrors the layout in kernels/matmul.cuh.
    fn shared_bytes(self, product: &Product) -> usize {
        let rings = self.warps * self.depth * self.strips * product.slot_bytes();
        self.stages * (2 * TILE_COLUMNS * self.tokens + 16) + 4 * self.tokens + rings
    }

    /// For each part that has blocks of its own.
    fn blocks(self, product: &Product) -> Vec<usize> {
        let parts = product.leading_parts();
        let strips = self.warps * self.strips * parts.len() / product.parts.len();
        parts.iter().map(|part| part.matrix.strips().div_ceil(strips)).collect()
    }

    /// A rough cost, from the rates of an H100's multiprocessor. Only the order matters.
    fn cycles(self, hardware: Hardware, product: &Product, panels: Panels) -> usize {
        const DECODING: usize = 200;
        const TILE_LATENCY: usize = 200;
        const BLOCK_START: usize = 4000;
        const FINISH_START: usize = 4000;
        const MEMORY_BYTES_A_CYCLE: usize = 13;

        let blocks =
            product.strips().div_ceil(self.warps * self.strips) * panels.count * self.splits;
        let tile = self.strips * DECODING.max(4 * self.tokens) + TILE_LATENCY;
        let block =
            BLOCK_START + self.split_spans * SPAN_TILES * tile + 16 * self.strips * self.tokens;
        let traffic = |bytes: usize| bytes / (MEMORY_BYTES_A_CYCLE * hardware.multiprocessors);
        let multiply = blocks.div_ceil(hardware.multiprocessors) * block;
        let finish = FINISH_START + traffic(6 * self.splits * panels.rows() * product.rows());
        multiply.max(BLOCK_START + traffic(product.weight_bytes()))
            + if self.splits > 1 { finish } else { 0 }
    }

    pub fn kernel(self, hardware: Hardware, product: &Product) -> Kernel {
        let name = if hardware.wgmma { "matmul_wgmma" } else { "matmul_mma" };
        let kernel = (product.describe_to(Kernel::new::<Args>(name, self.warps)))
            .define("EVEN_ROWS", product.parts.iter().all(|part| part.rows().is_multiple_of(2)))
            .define("TOKENS", self.tokens)
            .define("STRIPS", self.strips)
            .define("DEPTH", self.depth)
            .define("STAGES", self.stages);
        if hardware.wgmma { kernel.wgmma(self.tokens, false) } else { kernel }
    }
}

pub fn prepare(input: Input, tokens: usize, copies: usize) -> Kernel {
    let spans = (input.columns as usize).div_ceil(SPAN_COLUMNS);
    // A warp takes a span at a time, and keeps its two or more spans in registers.
    let warps = spans.div_ceil(2).next_power_of_two().min(16);
    (input.describe_to(Kernel::new::<PrepareArgs>("prepare", warps)))
        .define("ROUNDS", spans.div_ceil(warps))
        .define("TOKENS", tokens)
        .define("COPIES", copies)
}

fn tiles_of(input: Input) -> usize {
    (input.columns as usize).div_ceil(SPAN_COLUMNS) * SPAN_TILES
}

impl Lowering<'_> {
    pub(super) fn matmul(&mut self, product: &Product, extent: Extent) {
        let panels = Panels::dense(extent.rows);
        let prepared = self.prepare(product.input, panels, Placement::InOrder, extent);
        self.multiply_all(product, prepared, Jobs::DENSE, 1, extent);
    }

    /// Multiplies prepared rows, and completes the product if one kernel cannot. For profiles, the
    /// jobs read this many `matrices`.
    pub(super) fn multiply_all(
        &mut self,
        product: &Product,
        prepared: Prepared,
        jobs: Jobs,
        matrices: usize,
        extent: Extent,
    ) {
        let (panels, work) = (prepared.panels, [extent.rows * jobs.picks as usize, matrices]);
        let tiling = Tiling::choose(self.hardware, product, panels);
        if tiling.splits == 1 && !product.is_adapted() {
            return self.multiply(product, prepared, tiling, work, extent);
        }
        let (splits, stride) = (tiling.splits, panels.rows() * product.rows());
        let bare = product.unfinished(self.temporary(4 * splits * stride), panels.rows());
        self.multiply(&bare, prepared, tiling, work, extent);
        self.complete(product, &bare, Partials { splits, stride, picks: 1 }, jobs, extent);
    }

    pub(super) fn prepare(
        &mut self,
        input: Input,
        panels: Panels,
        placement: Placement,
        extent: Extent,
    ) -> Prepared {
        let (places, copies, picks) = match placement {
            Placement::InOrder => (0, 1, 0),
            Placement::Copied { places, top_k } => (places, top_k, 0),
            Placement::Placed { places, top_k } => (places, 1, top_k),
        };
        let (tiles, rows) = (tiles_of(input), extent.rows * picks.max(1));
        let halves = self.temporary(2 * panels.rows() * tiles * TILE_COLUMNS);
        let row_scales = self.temporary(4 * panels.rows());
        let (header, tiles, picks) = (extent.header, tiles as u32, picks as u32);
        let args = PrepareArgs { header, input, panels: halves, row_scales, places, tiles, picks };
        let bytes = rows * input.columns as usize * (4 + 2 * copies);
        self.launch(prepare(input, panels.tokens, copies), [rows, 1, 1], args).work(
            &input.columns.to_string(),
            bytes,
            0,
        );
        Prepared { panels, halves, row_scales }
    }

    /// For profiles: `rows` of the panels' rows are real, and they read this many `matrices`.
    fn multiply(
        &mut self,
        product: &Product,
        prepared: Prepared,
        tiling: Tiling,
        [rows, matrices]: [usize; 2],
        extent: Extent,
    ) {
        let (blocks, panels) = (tiling.blocks(product), prepared.panels);
        let args = Args {
            header: extent.header,
            projections: product.projections(&blocks, self.upcoming),
            panels: prepared.halves,
            row_scales: prepared.row_scales,
            expert_panels: panels.experts,
            split_stride: (panels.rows() * product.rows()) as u64,
            tiles: tiles_of(product.input) as u32,
            split_tiles: (tiling.split_spans * SPAN_TILES) as u32,
        };
        self.launch(
            tiling.kernel(self.hardware, product),
            [panels.count, blocks.iter().sum(), tiling.splits],
            args,
        )
        .shared(tiling.shared_bytes(product))
        .work(&product.label(), matrices * product.weight_bytes(), product.flops(rows));
    }
}
