//! The products of latent attention in which each head has a small matrix of its own.

use bytemuck::{Pod, Zeroable};
use quantmill_graph::{Error, Precision, Projection, Result, Value};
use quantmill_quant::{Format, Shape};

use super::epilogue::Epilogue;
use super::gemm::{Gemm, Input, RowMap};
use super::{Extent, LaunchHeader, Lowering};
use crate::driver::Address;
use crate::kernel::Kernel;
use crate::layout::{Codec, Matrix, TILE_COLUMNS};

/// A warp has registers for a strip of this many columns.
const MAX_COLUMNS: usize = 512;
const WARPS: usize = 8;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Args {
    header: LaunchHeader,
    matrix: Matrix,
    input: Address,
    output: Address,
    heads: u32,
    columns: u32,
}

/// A block takes `tokens` rows at a time.
pub fn kernel(format: Format, shape: Shape, tokens: usize) -> Kernel {
    (Kernel::new::<Args>("head_linear", WARPS).define("FORMAT", Codec::of(format).cpp_type()))
        .define("K_TILES", shape.columns.div_ceil(TILE_COLUMNS))
        .define("TOKENS", tokens)
        .define("ALIGNED", shape.columns.is_multiple_of(4))
        .define("EVEN_ROWS", shape.rows.is_multiple_of(2))
}

impl Lowering<'_> {
    pub(super) fn head_linear(
        &mut self,
        projection: &Projection,
        [input, output]: [Value; 2],
        extent: Extent,
    ) -> Result<()> {
        let (shape, input, output) = (projection.shape(), self.value(input)?, self.value(output)?);
        let (weight, heads) = (self.gemm_weight(projection, output)?, shape.stack as u32);
        if self.program.precision() == Precision::Exact {
            let (input, epilogue) = (Input::plain(input, shape.columns), Epilogue::Separate);
            let row_map = RowMap { top_k: heads, own_inputs: 1, ..RowMap::DENSE };
            self.exact_gemm(&Gemm { input, weights: vec![weight], epilogue }, row_map, extent);
            return Ok(());
        }
        if shape.columns > MAX_COLUMNS {
            let what = "the width of a head with a matrix of its own".into();
            return Err(Error::TooLarge { what, size: shape.columns, limit: MAX_COLUMNS });
        }
        let tokens = if extent.rows <= 64 { 8 } else { 32 };
        let bands = weight.matrix.strips().div_ceil(WARPS);
        // Each block dequantises its weights once, so there are only enough to fill the card.
        let to_fill = (2 * self.hardware.multiprocessors / (bands * shape.stack)).max(1);
        let grid = [bands, shape.stack, extent.rows.div_ceil(tokens).min(to_fill)];
        let (header, columns) = (extent.header, shape.columns as u32);
        let args = Args { header, matrix: weight.matrix, input, output, heads, columns };
        let (bytes, flops) =
            (projection.weight.resident_bytes(), 2 * extent.rows * shape.weights());
        self.launch(kernel(weight.format, shape, tokens), grid, args).work(
            &format!("{} {shape}", weight.format),
            bytes,
            flops,
        );
        Ok(())
    }
}
