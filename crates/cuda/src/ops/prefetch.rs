//! What each product asks L2 to fetch for the next, so that memory stays busy between kernels.

use bytemuck::{Pod, Zeroable};
use quantmill_graph::{Op, Result};

use super::{Extent, Lowering};
use crate::driver::Address;

/// For each multiprocessor: what memory delivers to it between two kernels.
const PREFETCH_BYTES: usize = 64 << 10;
/// With more rows than this, arithmetic is the limit.
const MOST_ROWS: usize = 64;

/// Mirrors `Upcoming` in kernels/linear.cuh.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Upcoming {
    strips: Address,
    strip_bytes: u32,
    count: u32,
    bytes: u64,
}

impl Lowering<'_> {
    /// The same share of every strip of the first weights in `later`. Experts are not known yet.
    pub(super) fn find_upcoming(&self, later: &[Op], extent: Extent) -> Result<[Upcoming; 3]> {
        let mut upcoming = [Upcoming::default(); 3];
        let weights = later.iter().find_map(|op| match op {
            Op::Linear(op) => Some(op.projections.iter().map(|each| &each.weight).collect()),
            Op::Route(op) => Some(vec![&op.router.weight]),
            Op::Experts(_) => Some(vec![]),
            _ => None,
        });
        let Some(weights) = weights.filter(|_| extent.rows <= MOST_ROWS) else {
            return Ok(upcoming);
        };
        let total: usize = weights.iter().map(|weight| weight.resident_bytes()).sum();
        let budget = PREFETCH_BYTES * self.hardware.multiprocessors;
        for (slot, weight) in upcoming.iter_mut().zip(weights) {
            let matrix = self.matrix(weight)?;
            let bytes = matrix.strip_bytes as usize * budget.min(total) / total / 32 * 32;
            let count = if bytes > 0 { matrix.strips() as u32 } else { 0 };
            *slot = Upcoming {
                strips: matrix.start,
                strip_bytes: matrix.strip_bytes,
                count,
                bytes: bytes as u64,
            };
        }
        Ok(upcoming)
    }
}
