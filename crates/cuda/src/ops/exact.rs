//! GEMMs in exact precision: one plain f32 kernel for each projection, then the epilogue.

use bytemuck::{Pod, Zeroable};
use quantmill_quant::Format;

use super::epilogue::{Epilogue, SplitK};
use super::gemm::{Gemm, Input, Projection, RowMap};
use super::{Extent, LaunchHeader, Lowering};
use crate::kernel::Kernel;
use crate::layout::Codec;

const WARPS: usize = 4;
/// Rows that share one dequantisation of the weights. Experts' rows cannot, as their weights
/// differ.
const DENSE_TOKENS: usize = 4;
const MAX_GRID_ROWS: usize = 65_535;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Args {
    header: LaunchHeader,
    input: Input,
    projection: Projection,
    row_map: RowMap,
}

pub fn kernel(format: Format, tokens: usize, by_head: bool) -> Kernel {
    Kernel::new::<Args>("matmul_exact", WARPS)
        .define("FORMAT", Codec::of(format).cpp_type())
        .define("TOKENS", tokens)
        .define("BY_HEAD", by_head)
}

impl Lowering<'_> {
    /// The rows must be unsorted: `row_map.sorted_rows` is null. Where a token has several GEMM rows
    /// and no experts, those are its heads.
    pub(super) fn exact_gemm(&mut self, gemm: &Gemm, row_map: RowMap, extent: Extent) {
        let by_head = row_map.experts == 0 && row_map.top_k > 1;
        let tokens = if row_map.experts == 0 && !by_head { DENSE_TOKENS } else { 1 };
        let rows = extent.rows * row_map.top_k as usize;
        if !matches!(gemm.epilogue, Epilogue::Separate) || gemm.is_adapted() {
            let raw = gemm.raw(self.temporary(4 * rows * gemm.rows()), rows);
            self.exact_gemm(&raw, row_map, extent);
            return self.reduce(gemm, &raw, SplitK::UNSPLIT, row_map, extent);
        }
        for weight in &gemm.weights {
            let (header, projection) = (extent.header, weight.projection());
            let args = Args { header, input: gemm.input, projection, row_map };
            let grid = [
                weight.matrix.strips().div_ceil(WARPS),
                rows.div_ceil(tokens).min(MAX_GRID_ROWS),
                1,
            ];
            self.launch(kernel(weight.format, tokens, by_head), grid, args);
        }
    }
}
