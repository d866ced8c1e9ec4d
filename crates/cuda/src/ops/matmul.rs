//! GEMMs of many rows: one kernel packs the input into f16 panels, and another multiplies them on
//! the tensor cores.

use bytemuck::{Pod, Zeroable};

use super::epilogue::SplitK;
use super::gemm::{Gemm, Input, Projections, RowMap};
use super::tiling::{Panels, Tiling};
use super::{Extent, LaunchHeader, Lowering};
use crate::driver::Address;
use crate::hardware::Hardware;
use crate::kernel::{Kernel, Wgmma};
use crate::layout::{K_BLOCK_COLUMNS, K_BLOCK_TILES, TILE_COLUMNS};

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
    span: u32,
    band_length: u32,
    splits: u32,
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

pub fn kernel(hardware: Hardware, gemm: &Gemm, tiling: Tiling) -> Kernel {
    let wgmma = hardware.wgmma && !tiling.is_skinny;
    let name = match (wgmma, tiling.is_skinny) {
        (true, _) if tiling.is_wide => "matmul_wide",
        (true, _) => "matmul_wgmma",
        (_, true) => "matmul_skinny",
        _ => "matmul_mma",
    };
    let producers = if tiling.is_wide { 4 } else { 0 };
    let kernel = (gemm.describe_to(Kernel::new::<Args>(name, tiling.warps + producers)))
        .define("ADAPTED", gemm.is_adapted())
        .define("PRODUCERS", producers)
        .define("PAIRED", u8::from(tiling.is_paired))
        .define("EVEN_ROWS", gemm.weights.iter().all(|weight| weight.rows().is_multiple_of(2)))
        .define("TOKENS", tiling.tokens)
        .define("STRIPS", tiling.strips)
        .define("MANY_BANDS", tiling.has_many_bands())
        .define("SERIAL_SPAN", if tiling.serial_splits() > 0 { tiling.serial_span } else { 0 })
        .define("RESIDENT_BLOCKS", tiling.resident_blocks(hardware, gemm))
        .define("DEPTH", tiling.depth)
        .define("STAGES", tiling.stages);
    if wgmma { kernel.wgmma(tiling.tokens, Wgmma::Plain) } else { kernel }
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
    /// Runs GEMMs that all have the input of the first.
    pub(super) fn matmul(&mut self, gemms: &[Gemm], extent: Extent) {
        let panels = Panels::quickest(self.hardware, gemms, extent.rows);
        let packed = self.pack_input(gemms[0].input, panels, Placement::InOrder, extent);
        gemms.iter().for_each(|gemm| self.multiply_all(gemm, packed, RowMap::DENSE, 1, extent));
    }

    /// Multiplies a packed input, with a separate epilogue launch if there are K splits, or
    /// adapters that the kernel cannot add itself. `matrices` is how many matrices of each weight are read, for profiles.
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
        let adds_lora = panels.experts == 0 && panels.count > 1 && !self.hardware.deterministic;
        if tiling.splits == 1 && (adds_lora || !gemm.is_adapted()) {
            self.shrink_on_tensor_cores(gemm, extent);
            return self.multiply(gemm, packed, tiling, work, extent);
        }
        let (splits, stride) = (tiling.splits, panels.rows() * gemm.rows());
        let raw = gemm.raw(self.temporary(4 * splits * stride), panels.rows());
        self.multiply(&raw, packed, tiling, work, extent);
        self.reduce(gemm, &raw, SplitK { splits, stride, ..SplitK::UNSPLIT }, row_map, extent);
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
        // Experts take many waves of blocks, which would evict what the first waves prefetch.
        let prefetch_ranges =
            if panels.experts == 0 { self.prefetch_ranges } else { Default::default() };
        let args = Args {
            header: extent.header,
            projections: gemm.projections(&blocks, prefetch_ranges),
            panels: packed.halves,
            row_scales: packed.row_scales,
            expert_panels: panels.experts,
            split_stride: (panels.rows() * gemm.rows()) as u64,
            tiles: tiles_of(gemm.input) as u32,
            span: tiling.span as u32,
            band_length: tiling.band_length as u32,
            splits: tiling.splits as u32,
        };
        self.launch(
            kernel(self.hardware, gemm, tiling),
            [panels.count, blocks.iter().sum(), 1],
            args,
        )
        .shared(tiling.shared_bytes(gemm))
        .work(&gemm.label(), matrices * gemm.weight_bytes(), gemm.flops(rows));
    }
}
