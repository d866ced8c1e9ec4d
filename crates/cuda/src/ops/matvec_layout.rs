//! The shared memory of a matvec's block.

use super::gemm::Gemm;
use crate::hardware::Hardware;
use crate::kernel::Kernel;
use crate::layout::{K_BLOCK_COLUMNS, STRIP_ROWS};

/// The weight bytes that a block keeps in flight. Fewer leave DRAM idle, and more only add latency
/// to every other load.
const RING_BYTES: usize = 72 << 10;
/// What a kernel's own variables take, with their alignment.
const STATIC_BYTES: usize = 1 << 10;

/// What one block multiplies.
#[derive(Clone, Copy)]
pub struct Workload {
    pub warps: usize,
    pub tokens: usize,
    /// Those of a token's input, in all of its segments.
    pub k_blocks: usize,
    /// Each is one strip times one segment.
    pub tasks: usize,
    /// The chunks of weights that a warp takes.
    pub warp_chunks: usize,
    /// The LoRA ranks whose deltas extra warps compute.
    pub ranks: usize,
}

/// Mirrors the offsets that kernels/matvec_block.cuh mentions.
pub struct SharedLayout {
    /// The chunks in a warp's ring.
    pub depth: usize,
    /// The bytes of one chunk for each warp.
    pub round_bytes: usize,
    operand_stride: usize,
    /// What follows the rings, with its size.
    areas: [(&'static str, usize); 7],
}

impl SharedLayout {
    /// `None` if there is no room for a pipeline. A ring holds all of its warp's weights if that takes no more
    /// than `whole_bytes` with the rest.
    pub fn new(
        hardware: Hardware,
        gemm: &Gemm,
        work: Workload,
        whole_bytes: usize,
    ) -> Option<Self> {
        let Workload { warps, tokens, k_blocks, tasks, warp_chunks, ranks } = work;
        // The padding keeps two tokens' operands in different banks.
        let operand_stride = 2 * k_blocks * K_BLOCK_COLUMNS + 64;
        let areas = [
            ("OPERANDS_AT", tokens * operand_stride),
            ("BLOCK_SCALES_AT", 4 * tokens * k_blocks),
            ("PARTIALS_AT", 4 * (warps + tokens * (tasks + warps) * STRIP_ROWS)),
            ("PARTS_AT", 4 * tasks),
            ("DELTAS_AT", 4 * tokens * tasks * STRIP_ROWS * usize::from(ranks > 0)),
            ("SHRUNK_AT", 4 * tokens * ranks),
            ("DELIVERIES_AT", 8),
        ]
        .map(|(name, bytes)| (name, bytes.next_multiple_of(16)));
        let round_bytes = warps * gemm.buffer_bytes();
        let fixed = Self { depth: 0, round_bytes, operand_stride, areas };
        let rounds_in = |bytes: usize| bytes.saturating_sub(fixed.bytes()) / round_bytes;

        let usual = RING_BYTES / round_bytes;
        // A block that fits in half of an SM can start beside the previous launch.
        let beside = if hardware.overlap {
            rounds_in(hardware.shared_bytes_for(2) - STATIC_BYTES)
        } else {
            0
        };
        let wanted = match beside {
            _ if warp_chunks <= rounds_in(whole_bytes) => warp_chunks,
            2.. => usual.clamp(2, beside),
            _ => usual.max(if warps > 8 { 2 } else { 3 }),
        };
        let depth = wanted.min(rounds_in(gemm.beside_grids(hardware).shared_bytes - STATIC_BYTES));
        (depth >= warp_chunks.min(2)).then_some(Self { depth, ..fixed })
    }

    pub fn bytes(&self) -> usize {
        self.depth * self.round_bytes + self.areas.iter().map(|area| area.1).sum::<usize>()
    }

    pub fn describe_to(&self, kernel: Kernel) -> Kernel {
        let mut kernel =
            kernel.define("DEPTH", self.depth).define("OPERAND_STRIDE", self.operand_stride);
        let mut at = self.depth * self.round_bytes;
        for (name, bytes) in self.areas {
            kernel = kernel.define(name, at);
            at += bytes;
        }
        kernel
    }
}
