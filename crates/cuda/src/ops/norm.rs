//! RMS norm as an op of its own. Most norms are fused into the GEMM that follows them.

use bytemuck::{Pod, Zeroable};
use quantmill_graph::{Norm, Result, Value};

use super::{Extent, LaunchHeader, Lowering};
use crate::driver::Address;
use crate::kernel::Kernel;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Args {
    header: LaunchHeader,
    input: Address,
    weight: Address,
    output: Address,
    epsilon: f32,
    columns: u32,
}

pub fn kernel() -> Kernel {
    Kernel::new::<Args>("rms_norm", 8)
}

impl Lowering<'_> {
    pub(super) fn norm(
        &mut self,
        input: Value,
        norm: &Norm,
        output: Value,
        extent: Extent,
    ) -> Result<()> {
        let args = Args {
            header: extent.header,
            input: self.value(input)?,
            weight: self.tensor(&norm.weight)?,
            output: self.value(output)?,
            epsilon: norm.epsilon,
            columns: self.width(input) as u32,
        };
        self.launch(kernel(), [extent.rows, 1, 1], args);
        Ok(())
    }
}
