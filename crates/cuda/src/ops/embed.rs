//! The embedding lookup.

use bytemuck::{Pod, Zeroable};
use quantmill_graph::encoding::Sections;
use quantmill_graph::{PREVIOUS_OUTPUT, Result, Tensor, Value, Weight};
use quantmill_quant::Format;

use super::{Extent, LaunchHeader, Lowering};
use crate::driver::Address;
use crate::kernel::Kernel;
use crate::layout::{Codec, Matrix};

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Args {
    header: LaunchHeader,
    table: Matrix,
    tokens: Address,
    previous: Address,
    output: Address,
    scale: f32,
    columns: u32,
    last_token: u32,
    padding: u32,
}

pub fn kernel(format: Format) -> Kernel {
    let kernel = Kernel::new::<Args>("embed", 8).define("FORMAT", Codec::of(format).cpp_type());
    kernel.define("PREVIOUS_OUTPUT", format!("{PREVIOUS_OUTPUT}u"))
}

impl Lowering<'_> {
    pub(super) fn embed(
        &mut self,
        table: &Weight,
        scale: f32,
        axis: Option<usize>,
        previous: Option<&Tensor>,
        output: Value,
        extent: Extent,
    ) -> Result<()> {
        let args = Args {
            header: extent.header,
            table: self.matrix(table)?,
            // The kernel reads only the first word of each record.
            tokens: self.in_batch(Sections::lookup_at(axis)),
            previous: self.optional(previous)?,
            output: self.value(output)?,
            scale,
            columns: self.width(output) as u32,
            last_token: (table.shape().rows - 1) as u32,
            padding: 0,
        };
        self.launch(kernel(table.format()), [extent.rows, 1, 1], args);
        Ok(())
    }
}
