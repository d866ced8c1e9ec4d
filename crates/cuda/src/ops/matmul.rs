//! GEMMs of many rows: one kernel packs the input into panels, and another multiplies them on
//! the tensor cores.

use std::mem::offset_of;

use bytemuck::{Pod, Zeroable};
use quantmill_graph::Value;

use super::epilogue::{Epilogue, SplitK};
use super::gemm::{Gemm, Input, Projections, RowMap};
use super::panels::{PanelFormat, Panels};
use super::prefetch::PrefetchRange;
use super::prepack::{Prepack, Prepacker};
use super::tiling::{MainLoop, Tiling, quickest_panels};
use super::{Extent, LaunchHeader, Lowering, MAX_PROJECTIONS};
use crate::driver::Address;
use crate::hardware::Hardware;
use crate::kernel::{Kernel, Wgmma};
use crate::layout::K_BLOCK_COLUMNS;

/// The most rows that a block checks for misfits: one for each lane of a warp.
const MAX_PACK_ROWS: usize = 32;
/// About how many such blocks share an SM.
const RESIDENT_PACKS: usize = 4;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct PackArgs {
    header: LaunchHeader,
    input: Input,
    panels: Address,
    row_scales: Address,
    sorted_rows: Address,
    prepacked: Prepack,
    stages: u32,
    top_k: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Args {
    header: LaunchHeader,
    projections: Projections,
    prefetch_ranges: [PrefetchRange; MAX_PROJECTIONS],
    panels: Address,
    row_scales: Address,
    expert_panels: Address,
    split_stride: u64,
    stages: u32,
    spans: [u32; MAX_PROJECTIONS],
    band_length: u32,
    splits: u32,
    padding: u32,
    prepacked: Prepack,
    input: Input,
    prepack: Prepack,
}

const PREPACKER: Prepacker = Prepacker { offset: offset_of!(Args, prepack), takes_norm: false };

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
    start: Address,
    row_scales: Address,
    /// How its writers packed it, if no `pack_input` has followed them.
    prepacked: Option<Prepack>,
}

pub fn kernel(hardware: Hardware, gemm: &Gemm, tiling: Tiling, is_prepacked: bool) -> Kernel {
    let (name, form) = match (tiling.main_loop, tiling.format) {
        (MainLoop::Mma, _) => ("matmul_mma", None),
        (MainLoop::Skinny, _) => ("matmul_skinny", None),
        (MainLoop::Wgmma, PanelFormat::F16) if tiling.is_wide() && gemm.has_f16_weights() => {
            ("matmul_f16", Some(Wgmma::SharedA))
        }
        (MainLoop::Wgmma, PanelFormat::F16) => ("matmul_wgmma", Some(Wgmma::Plain)),
        (MainLoop::Wgmma, _) => ("matmul_fp8", Some(Wgmma::Fp8)),
    };
    let producers = if form.is_some() { 4 } else { 0 };
    let kernel = (gemm.describe_to(Kernel::new::<Args>(name, tiling.warps + producers)))
        .define("ADAPTED", gemm.is_adapted())
        .define("PREPACKED", is_prepacked)
        .define("PRODUCERS", producers)
        .define("PAIRED", u8::from(tiling.is_paired))
        .define("EVEN_ROWS", gemm.weights.iter().all(|weight| weight.rows().is_multiple_of(2)))
        .define("TOKENS", tiling.tokens)
        .define("PANEL_FORMAT", tiling.format.name())
        .define("STRIPS", tiling.strips)
        .define("MANY_BANDS", tiling.has_many_bands())
        .define("SERIAL_SPAN", if tiling.serial_splits() > 0 { tiling.serial_span } else { 0 })
        .define("RESIDENT_BLOCKS", tiling.resident_blocks(hardware, gemm))
        .define("DEPTH", tiling.depth)
        .define("STAGES", tiling.stages);
    form.into_iter().fold(kernel, |kernel, form| kernel.wgmma(tiling.tokens, form))
}

/// Packs every row, to `copies` places in the panels.
pub fn pack_input(input: Input, panels: Panels, copies: usize) -> Kernel {
    packing(input, panels).define("COPIES", copies).define("PREPACKED", false)
}

/// Packs prepacked rows again. For FP8 that is all of them. For f16 it is only the misfits, which
/// their writers could not keep within f16's range.
pub fn pack_again(input: Input, panels: Panels) -> Kernel {
    packing(input, panels).define("COPIES", 1).define("PREPACKED", true)
}

fn packing(input: Input, panels: Panels) -> Kernel {
    let k_blocks = (input.columns as usize).div_ceil(K_BLOCK_COLUMNS);
    // A warp takes a K block at a time, and keeps all of its K blocks in registers.
    let warps = k_blocks.div_ceil(2).next_power_of_two().min(16);
    (input.describe_to(Kernel::new::<PackArgs>("pack_input", warps)))
        .define("ROUNDS", k_blocks.div_ceil(warps))
        .define("TOKENS", panels.tokens)
        .define("PANEL_FORMAT", panels.format.name())
}

impl Lowering<'_> {
    /// Runs GEMMs that all have the input of the first, which is `value` if the program has one.
    pub(super) fn matmul(&mut self, gemms: &[Gemm], value: Option<Value>, extent: Extent) {
        let (panels, input) = (quickest_panels(self.hardware, gemms, extent.rows), gemms[0].input);
        // With few rows, the `wgmma` kernel does what is left of `pack_input`'s work.
        let needs_no_pack = self.hardware.wgmma && !panels.are_wide();
        let packed = match value.and_then(|it| self.prepack(it, gemms, panels, needs_no_pack)) {
            prepacked @ Some(Prepack { panels: start, .. }) if needs_no_pack => {
                PackedInput { panels, start, row_scales: 0, prepacked }
            }
            Some(prepack) if panels.format == PanelFormat::F16 => {
                self.pack_misfits(input, panels, prepack, extent)
            }
            Some(prepack) => self.pack_as_fp8(input, panels, prepack, extent),
            None => self.pack_input(input, panels, Placement::InOrder, extent),
        };
        gemms.iter().for_each(|gemm| self.multiply_all(gemm, packed, RowMap::DENSE, 1, extent));
    }

    /// Multiplies a packed input, with a separate epilogue launch if there are K splits, or
    /// adapters that the kernel cannot add itself. `matrices` is how many matrices of each weight
    /// are read, for profiles.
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
        let (columns, rows) = (input.columns as usize, extent.rows * top_k.max(1));
        let start = self.temporary(panels.bytes(columns));
        let (args, packed) = self.pack_args(input, panels, start, extent);
        let args = PackArgs { sorted_rows, top_k: top_k as u32, ..args };
        let bytes = rows * (4 * columns + copies * 128 * panels.stages(columns));
        let launch = self.launch(pack_input(input, panels, copies), [rows, 1, 1], args);
        launch.work(&columns.to_string(), bytes, 0);
        packed
    }

    /// Misfits are rare, so a block checks several rows.
    fn pack_misfits(
        &mut self,
        input: Input,
        panels: Panels,
        prepack: Prepack,
        extent: Extent,
    ) -> PackedInput {
        let (args, packed) = self.pack_args(input, panels, prepack.panels, extent);
        let one_wave = RESIDENT_PACKS * self.hardware.multiprocessors;
        let blocks = one_wave.clamp(extent.rows.div_ceil(MAX_PACK_ROWS), extent.rows);
        let args = PackArgs { prepacked: prepack, ..args };
        self.launch(pack_again(input, panels), [blocks, 1, 1], args).work("misfits", 0, 0);
        packed
    }

    /// Prepacked rows are half as much to write and to read as their f32 form.
    fn pack_as_fp8(
        &mut self,
        input: Input,
        panels: Panels,
        prepack: Prepack,
        extent: Extent,
    ) -> PackedInput {
        let columns = input.columns as usize;
        let start = self.temporary(panels.bytes(columns));
        let (args, packed) = self.pack_args(input, panels, start, extent);
        let args = PackArgs { prepacked: prepack, ..args };
        let launch = self.launch(pack_again(input, panels), [extent.rows, 1, 1], args);
        launch.work(&columns.to_string(), 3 * extent.rows * columns, 0);
        packed
    }

    /// The arguments that pack every row in order at `start`, and their result.
    fn pack_args(
        &mut self,
        input: Input,
        panels: Panels,
        start: Address,
        extent: Extent,
    ) -> (PackArgs, PackedInput) {
        let (header, row_scales) = (extent.header, self.temporary(4 * panels.rows()));
        let stages = panels.stages(input.columns as usize) as u32;
        let args =
            PackArgs { header, input, panels: start, row_scales, stages, ..Zeroable::zeroed() };
        (args, PackedInput { panels, start, row_scales, prepacked: None })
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
            projections: gemm.projections(&blocks),
            prefetch_ranges,
            panels: packed.start,
            row_scales: packed.row_scales,
            expert_panels: panels.experts,
            split_stride: (panels.rows() * gemm.rows()) as u64,
            stages: panels.stages(gemm.columns()) as u32,
            spans: std::array::from_fn(|at| {
                gemm.weights.get(at).map_or(0, |it| tiling.span_of(gemm, it) as u32)
            }),
            band_length: tiling.band_length as u32,
            splits: tiling.splits as u32,
            padding: 0,
            prepacked: packed.prepacked.unwrap_or_default(),
            input: gemm.input,
            prepack: Prepack::default(),
        };
        let kernel = kernel(self.hardware, gemm, tiling, packed.prepacked.is_some());
        let launch = self.launch(kernel, [panels.count, blocks.iter().sum(), 1], args);
        launch.shared(tiling.shared_bytes(gemm));
        launch.work(&gemm.label(), matrices * gemm.weight_bytes(), gemm.flops(rows));
        if panels.experts == 0 && matches!(gemm.epilogue, Epilogue::Gate | Epilogue::Activate) {
            self.offer_to_prepack(gemm.weights[0].output, PREPACKER);
        }
    }
}
