//! RMS norm as an op of its own. Most norms are fused into the GEMM that follows them, but not
//! one that ends a residual branch.

use bytemuck::{Pod, Zeroable};
use quantmill_graph::{Norm, Result, Tensor, Value};

use super::{Extent, LaunchHeader, Lowering};
use crate::driver::Address;
use crate::kernel::Kernel;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Args {
    header: LaunchHeader,
    input: Address,
    weight: Address,
    base: Address,
    scale: Address,
    output: Address,
    epsilon: f32,
    columns: u32,
    runs: u64,
}

pub fn kernel(columns: usize, has_residual: bool) -> Kernel {
    let vector_width = if columns.is_multiple_of(4) { 4 } else { 1 };
    let warp_loads = columns.div_ceil(32 * vector_width);
    let warps = warp_loads.div_ceil(2).next_power_of_two().min(16);
    (Kernel::new::<Args>("rms_norm", warps).define("VECTOR_WIDTH", vector_width))
        .define("ROUNDS", warp_loads.div_ceil(warps))
        .define("RESIDUAL", has_residual)
}

impl Lowering<'_> {
    /// `residual` has the base and the scale of a post-norm.
    pub(super) fn norm(
        &mut self,
        input: Value,
        norm: &Norm,
        residual: Option<(Value, Option<&Tensor>)>,
        output: Value,
        extent: Extent,
    ) -> Result<()> {
        let (width, columns) = (self.width(input), norm.weight.spec().len);
        let args = Args {
            header: extent.header,
            input: self.value(input)?,
            weight: self.tensor(&norm.weight)?,
            base: residual.map_or(Ok(0), |(base, _)| self.value(base))?,
            scale: self.optional(residual.and_then(|(_, scale)| scale))?,
            output: self.value(output)?,
            epsilon: norm.epsilon,
            columns: columns as u32,
            runs: (width / columns) as u64,
        };
        let bytes = 4 * extent.rows * width * (2 + usize::from(residual.is_some()));
        self.launch(
            kernel(columns, residual.is_some()),
            [extent.rows * width / columns, 1, 1],
            args,
        )
        .work(&columns.to_string(), bytes, 0);
        Ok(())
    }
}
