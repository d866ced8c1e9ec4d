//! The copies between pinned host memory and the device at both ends of a stage.

use bytemuck::{Pod, Zeroable};
use quantmill_graph::{Result, Stage};

use super::{Extent, LaunchHeader, Lowering};
use crate::driver::Address;
use crate::kernel::Kernel;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Args {
    header: LaunchHeader,
    from: Address,
    to: Address,
    width: u64,
}

pub fn kernel() -> Kernel {
    Kernel::new::<Args>("transfer", 8)
}

impl Lowering<'_> {
    /// Copies a stage's inputs from the host, and before the first stage, the encoded batch.
    pub(super) fn upload(&mut self, stage: &Stage) -> Result<()> {
        if stage.ops.start == 0 {
            self.upload_batch();
        }
        for (&value, pinned) in stage.inputs.iter().zip(&self.staging.inputs) {
            let extent = self.extent(self.program[value].rows);
            self.transfer(pinned.address(), self.value(value)?, self.width(value), extent);
        }
        Ok(())
    }

    fn upload_batch(&mut self) {
        let from = self.staging.batch.address();
        // The batch's first word is its length. Every warp reads that word over the bus, so the
        // grid is kept small: one block for each decode or query tile.
        let rows = kernel().threads * (self.bucket.decodes + self.bucket.query_tiles).max(1);
        let words = Extent::new(LaunchHeader { row_count: from, ..LaunchHeader::zeroed() }, rows);
        self.transfer(from, self.memory.batch.address(), 1, words);
    }

    /// Makes the launch at `index` one that zeroes the mailboxes, if the later ones have any.
    pub(super) fn clear_mailboxes(&mut self, index: usize) {
        let (words, later) =
            (self.lowered.mailbox_bytes / 4, self.lowered.launches.split_off(index));
        self.transfer(0, self.memory.mailboxes.address(), 1, Extent::fixed(words));
        self.lowered.launches.extend(later);
    }

    /// Copies the outputs to the host.
    pub(super) fn download(&mut self, stage: &Stage) -> Result<()> {
        for (&value, pinned) in stage.outputs.iter().zip(&self.staging.outputs) {
            let extent = self.extent(self.program[value].rows);
            self.transfer(self.value(value)?, pinned.address(), self.width(value), extent);
        }
        Ok(())
    }

    fn transfer(&mut self, from: Address, to: Address, width: usize, extent: Extent) {
        let (kernel, words) = (kernel(), extent.rows * width);
        let blocks = words.div_ceil(kernel.threads).min(4 * self.hardware.multiprocessors);
        if blocks > 0 {
            let args = Args { header: extent.header, from, to, width: width as u64 };
            self.launch(kernel, [blocks, 1, 1], args);
        }
    }
}
