//! On Hopper, a matmul of few rows prefetches the start of the next one's weights into L2, so that DRAM stays busy
//! between kernels.

use bytemuck::{Pod, Zeroable};
use quantmill_graph::{Op, Result};

use super::{Extent, Lowering, MAX_PROJECTIONS};
use crate::driver::Address;

/// About what DRAM can deliver to one SM in the gap between two kernels.
const PREFETCH_BYTES: usize = 64 << 10;
/// With more rows than this, GEMMs are compute-bound and prefetching does not help.
const MAX_ROWS: usize = 64;

/// Mirrors `PrefetchRange` in kernels/matmul.cuh.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct PrefetchRange {
    strips: Address,
    strip_bytes: u32,
    count: u32,
    bytes: u64,
}

impl Lowering<'_> {
    /// The same fraction of every strip of the first weights that `later` reads. If those are
    /// experts, nothing is prefetched, since routing has not happened yet.
    pub(super) fn prefetch_ranges_for(
        &self,
        later: &[Op],
        extent: Extent,
    ) -> Result<[PrefetchRange; MAX_PROJECTIONS]> {
        let mut prefetch_ranges = [PrefetchRange::default(); MAX_PROJECTIONS];
        let weights = later.iter().find_map(|op| match op {
            Op::Linear(op) => Some(op.projections.iter().map(|each| &each.weight).collect()),
            Op::Route(op) => Some(vec![&op.router.weight]),
            Op::Experts(_) => Some(vec![]),
            _ => None,
        });
        let Some(weights) = weights.filter(|_| extent.rows <= MAX_ROWS) else {
            return Ok(prefetch_ranges);
        };
        let total: usize = weights.iter().map(|weight| weight.resident_bytes()).sum();
        let budget = PREFETCH_BYTES * self.hardware.multiprocessors;
        for (slot, weight) in prefetch_ranges.iter_mut().zip(weights) {
            let matrix = self.matrix(weight)?;
            let bytes = matrix.strip_bytes as usize * budget.min(total) / total / 32 * 32;
            let count = if bytes > 0 { matrix.strips() as u32 } else { 0 };
            *slot = PrefetchRange {
                strips: matrix.start,
                strip_bytes: matrix.strip_bytes,
                count,
                bytes: bytes as u64,
            };
        }
        Ok(prefetch_ranges)
    }
}
