//! RMS norm as a launch of its own. Most norms are fused into the GEMM that follows them.

use bytemuck::{Pod, Zeroable};
use quantmill_graph::{Norm, Result, Tensor, Value};

use super::{Extent, LaunchHeader, Lowering};
use crate::driver::Address;
use crate::kernel::Kernel;

/// `scale * (base + norm(branch))`, or `norm(branch)` if `base` is null. It mirrors `PostNorm` in
/// kernels/norm.cuh.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct PostNorm {
    branch: Address,
    base: Address,
    weight: Address,
    scale: Address,
    epsilon: f32,
    /// The length of the runs that are normalised.
    pub columns: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Args {
    header: LaunchHeader,
    norm: PostNorm,
    output: Address,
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
    pub(super) fn norm_of(
        &self,
        input: Value,
        norm: &Norm,
        residual: Option<(Value, Option<&Tensor>)>,
    ) -> Result<PostNorm> {
        Ok(PostNorm {
            branch: self.value(input)?,
            base: residual.map_or(Ok(0), |(base, _)| self.value(base))?,
            weight: self.tensor(&norm.weight)?,
            scale: self.optional(residual.and_then(|(_, scale)| scale))?,
            epsilon: norm.epsilon,
            columns: norm.weight.spec().len as u32,
        })
    }

    pub(super) fn norm(&mut self, norm: PostNorm, output: Value, extent: Extent) -> Result<()> {
        let (width, columns) = (self.width(output), norm.columns as usize);
        let (runs, has_residual) = (width / columns, norm.base != 0);
        let args =
            Args { header: extent.header, norm, output: self.value(output)?, runs: runs as u64 };
        let bytes = 4 * extent.rows * width * (2 + usize::from(has_residual));
        self.launch(kernel(columns, has_residual), [extent.rows * runs, 1, 1], args).work(
            &columns.to_string(),
            bytes,
            0,
        );
        Ok(())
    }
}
