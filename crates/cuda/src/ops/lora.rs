//! LoRA adapters. The shrink kernel projects the input down to the rank. A matvec or a dense
//! prefill then adds the delta itself; after any other GEMM, the expand kernel adds it along with the
//! epilogue.

use std::cmp::Reverse;
use std::mem::offset_of;

use bytemuck::{Pod, Zeroable};
use quantmill_graph::{Lora, Projection, Result};

use super::epilogue::{Epilogue, Reduction, SplitK, vector_width_of};
use super::gemm::{Gemm, GemmWeight, Input, LoraFactors, RowMap};
use super::prepack::{Prepack, Prepacker};
use super::{Extent, LaunchHeader, Lowering, MAX_PROJECTIONS};
use crate::driver::Address;
use crate::hardware::Hardware;
use crate::kernel::Kernel;

const EXPAND_WARPS: usize = 4;
/// For the shrink on the tensor cores: the warps of a block, and those that fill an SM.
const MMA_WARPS: usize = 4;
const MMA_RESIDENT_WARPS: usize = 16;
/// That shrink's most K splits, and the fewest columns in one.
const MAX_MMA_SPLITS: usize = 16;
const MIN_SPLIT_COLUMNS: usize = 64;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct ShrinkArgs {
    header: LaunchHeader,
    input: Input,
    row_map: RowMap,
    each: [LoraFactors; MAX_PROJECTIONS],
    rows: [u64; MAX_PROJECTIONS],
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct MmaArgs {
    header: LaunchHeader,
    input: Input,
    each: [LoraFactors; MAX_PROJECTIONS],
    partials: Address,
    arrivals: Address,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct ExpandArgs {
    header: LaunchHeader,
    reduction: Reduction,
    row_map: RowMap,
    each: [LoraFactors; MAX_PROJECTIONS],
    prepack: Prepack,
}

const PREPACKER: Prepacker =
    Prepacker { offset: offset_of!(ExpandArgs, prepack), takes_norm: true };

/// The GEMM rows and the rows of `down` that one block takes. With few GEMM rows the kernel is
/// latency-bound, so it uses many small blocks. With many, larger blocks reuse the factors.
fn tile(gemm_rows: usize) -> (usize, usize) {
    match gemm_rows {
        0..=8 => (1, 1),
        9..=128 => (2, 2),
        _ => (8, Lora::RANK_STEP),
    }
}

/// `after_gemm` says that it is launched after the GEMM's own kernel.
pub fn shrink(hardware: Hardware, input: Input, gemm_rows: usize, after_gemm: bool) -> Kernel {
    let (gemm_rows, vectors) = tile(gemm_rows);
    let warps = match gemm_rows {
        // The warps divide K, so their number decides the order of a sum.
        _ if hardware.deterministic => 8,
        1 => 16,
        2 => 4,
        _ => 8,
    };
    let kernel = input.describe_to(Kernel::new::<ShrinkArgs>("lora_shrink", warps));
    kernel
        .define("BLOCK_ROWS", gemm_rows)
        .define("VECTORS", vectors)
        .define("AFTER_GEMM", after_gemm)
}

/// `projections` counts those that have adapters.
pub fn shrink_mma(input: Input, projections: usize) -> Kernel {
    let kernel = Kernel::new::<MmaArgs>("lora_shrink_mma", MMA_WARPS);
    input.describe_to(kernel).define("PROJECTIONS", projections)
}

/// A thread takes `vector_width` columns of `gemm_rows` rows.
pub fn expand(epilogue: Epilogue, splits: usize, gemm_rows: usize, vector_width: usize) -> Kernel {
    let kernel =
        Kernel::new::<ExpandArgs>("lora_expand", EXPAND_WARPS).define("EPILOGUE", epilogue.name());
    kernel
        .define("SPLITS", splits)
        .define("BLOCK_ROWS", gemm_rows)
        .define("VECTOR_WIDTH", vector_width)
}

impl Lowering<'_> {
    /// A projection with its LoRA factors, and room to shrink `top_k` GEMM rows per token. The
    /// factors are empty in a step without adapters.
    pub(super) fn adapted_weight(
        &mut self,
        projection: &Projection,
        output: Address,
        top_k: usize,
        extent: Extent,
    ) -> Result<GemmWeight> {
        let weight = self.gemm_weight(projection, output)?;
        let Some((lora, adapters)) = projection.lora.as_ref().zip(extent.adapters) else {
            return Ok(weight);
        };
        let lora = LoraFactors {
            down: self.tensor(&lora.down)?,
            up: self.tensor(&lora.up)?,
            shrunk: self.temporary(4 * extent.rows * top_k * lora.rank),
            adapters,
            rank: lora.rank as u32,
            stack: projection.shape().stack as u32,
        };
        Ok(GemmWeight { lora, ..weight })
    }

    /// Launches the shrink that a matvec needs before it, if the GEMM has adapters.
    pub(super) fn shrink_ahead(&mut self, gemm: &Gemm, row_map: RowMap, extent: Extent) {
        if gemm.is_adapted() {
            self.shrink(gemm, row_map, false, extent);
        }
    }

    /// Launches the shrink that a dense prefill needs before it, if the GEMM has adapters.
    pub(super) fn shrink_on_tensor_cores(&mut self, gemm: &Gemm, extent: Extent) {
        let mut each = gemm.factors();
        each.sort_by_key(|it| Reverse(it.rank));
        let projections = each.iter().filter(|it| it.rank > 0).count();
        if projections == 0 {
            return;
        }
        let [row_tiles, rank_tiles] =
            [extent.rows, each[0].rank as usize].map(|it| it.div_ceil(16));
        let tiles = row_tiles * rank_tiles;
        let splits = (MMA_RESIDENT_WARPS * self.hardware.multiprocessors / tiles)
            .clamp(1, MAX_MMA_SPLITS.min(gemm.columns().div_ceil(MIN_SPLIT_COLUMNS)));
        // Mirrors `Sums` in the kernel, for each lane.
        let partials = self.temporary(tiles * splits * 32 * 16 * (2 * projections + 1));
        let arrivals = self.mailboxes(tiles);
        let args = MmaArgs { header: extent.header, input: gemm.input, each, partials, arrivals };
        let grid = [row_tiles.div_ceil(MMA_WARPS), splits, rank_tiles];
        let launch = self.launch(shrink_mma(gemm.input, projections), grid, args);
        launch.work(&gemm.columns().to_string(), 4 * extent.rows * gemm.columns(), 0);
    }

    fn shrink(&mut self, gemm: &Gemm, row_map: RowMap, after_gemm: bool, extent: Extent) {
        let (each, count) = (gemm.factors(), extent.rows * row_map.top_k as usize);
        let rows =
            std::array::from_fn(|at| gemm.weights.get(at).map_or(0, |weight| weight.rows() as u64));
        let args = ShrinkArgs { header: extent.header, input: gemm.input, row_map, each, rows };
        let (ranks, (block_rows, vectors)) = (each.map(|it| it.rank as usize), tile(count));
        let blocks = ranks.into_iter().max().unwrap_or(0) / vectors;
        let grid = [count.div_ceil(block_rows), blocks, gemm.weights.len()];
        let floats = ranks.into_iter().sum::<usize>() * gemm.columns();
        self.launch(shrink(self.hardware, gemm.input, count, after_gemm), grid, args).work(
            &gemm.columns().to_string(),
            4 * floats,
            2 * count * floats,
        );
    }

    /// Completes `gemm` from the partial results of its [`Gemm::raw`] form: reduces the K splits,
    /// and applies the bias, LoRA deltas and epilogue.
    pub(super) fn reduce(
        &mut self,
        gemm: &Gemm,
        raw: &Gemm,
        partials: SplitK,
        row_map: RowMap,
        extent: Extent,
    ) {
        let operands = gemm.operands(raw);
        let partials = SplitK { top_k: row_map.top_k as usize, ..partials };
        if !gemm.is_adapted() {
            return self.launch_epilogue(&operands, gemm.epilogue, partials, extent);
        }
        self.shrink(gemm, row_map, true, extent);
        let reduction = Reduction::new(&operands, gemm.epilogue, partials);
        let (header, each, prepack) = (extent.header, gemm.factors(), Prepack::default());
        let args = ExpandArgs { header, reduction, row_map, each, prepack };
        let (count, outputs) = (extent.rows * partials.top_k, gemm.leading_weights());
        let (vector_width, widest) =
            (vector_width_of(&operands), outputs.iter().map(GemmWeight::rows).max().unwrap_or(0));
        let column_blocks = widest.div_ceil(32 * EXPAND_WARPS * vector_width);
        // Larger blocks reuse the factors, so take the largest that leaves a block for each SM.
        let fills = |rows: &usize| count / rows * column_blocks >= self.hardware.multiprocessors;
        let block_rows = [8, 4].into_iter().find(fills).unwrap_or(1);
        let kernel = expand(gemm.epilogue, partials.splits, block_rows, vector_width);
        let grid = [count.div_ceil(block_rows), outputs.len(), column_blocks];
        let bytes = 4 * count * gemm.rows() * (partials.splits + 1);
        self.launch(kernel, grid, args).work(&gemm.rows().to_string(), bytes, 0);
        if (outputs.len(), vector_width, row_map.experts) == (1, 4, 0) {
            self.offer_to_prepack(outputs[0].output, PREPACKER);
        }
    }
}
