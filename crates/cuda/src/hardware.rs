//! The properties of a card that decide which kernels it gets.

/// What kernels may assume. It is plain data, so that they can be chosen without a card.
#[derive(Clone, Copy, Debug)]
pub struct Hardware {
    /// The compute capability, as in `sm_90`.
    pub architecture: u32,
    pub multiprocessors: usize,
    /// The most shared memory that one block can have.
    pub shared_bytes: usize,
    /// Whether matmuls use `wgmma`, which only Hopper has.
    pub wgmma: bool,
    /// Whether to use programmatic dependent launch, where a kernel starts before the previous one
    /// has ended.
    pub overlap: bool,
    /// Whether to use only kernels that give a row the same bits in any batch.
    pub deterministic: bool,
}

impl Hardware {
    /// Ampere, the first with `cp.async` and the m16n8k16 `mma`.
    pub const OLDEST: u32 = 80;
    /// The least shared memory for one block on any card from Ampere on.
    const MIN_SHARED_BYTES: usize = 99 << 10;
    /// What the driver adds to each block's shared memory.
    const RESERVED_BYTES: usize = 1 << 10;
    /// CUDA 12.3, the first whose graphs can record launches that overlap.
    const OVERLAPPING_DRIVER: u32 = 12_030;
    /// The first that can limit a kernel's registers, so that the next one fits beside it.
    const OVERLAPPING_COMPILER: (i32, i32) = (12, 4);

    pub fn new(architecture: u32, multiprocessors: usize, shared_bytes: usize) -> Self {
        let (wgmma, overlap) = (architecture == 90, architecture >= 90);
        Self { architecture, multiprocessors, shared_bytes, wgmma, overlap, deterministic: false }
    }

    /// The same card under a driver for this CUDA version, as `1000 * major + 10 * minor`.
    pub fn under_driver(self, version: u32) -> Self {
        Self { overlap: self.overlap && version >= Self::OVERLAPPING_DRIVER, ..self }
    }

    /// The same card with this version of NVRTC.
    pub fn with_compiler(self, version: (i32, i32)) -> Self {
        Self { overlap: self.overlap && version >= Self::OVERLAPPING_COMPILER, ..self }
    }

    /// The same card, restricted to the features and shared memory of the least capable one.
    pub fn plainest(self) -> Self {
        Self { wgmma: false, overlap: false, shared_bytes: Self::MIN_SHARED_BYTES, ..self }
    }

    /// Whether a matmul may round activations to FP8. It does so only for many rows, so a row's bits
    /// would depend on its batch.
    pub fn has_fp8(self) -> bool {
        self.wgmma && !self.deterministic
    }

    /// The name of its family of kernels.
    pub fn path(self) -> &'static str {
        if self.wgmma { "wgmma" } else { "mma" }
    }

    /// What NVRTC calls it.
    pub fn target(self) -> String {
        format!("sm_{}{}", self.architecture, if self.wgmma { "a" } else { "" })
    }

    /// The most shared memory with which this many blocks fit on a multiprocessor.
    pub fn shared_bytes_for(self, blocks: usize) -> usize {
        self.shared_bytes / blocks - Self::RESERVED_BYTES
    }

    /// Whether blocks with these amounts of shared memory fit on one multiprocessor.
    pub fn fits_both(self, bytes: [usize; 2]) -> bool {
        bytes[0] + bytes[1] + Self::RESERVED_BYTES <= self.shared_bytes
    }

    /// The least shared memory with which a block has a multiprocessor to itself. Blocks that start
    /// early go wherever there is room, so otherwise some multiprocessors get two and others none.
    pub fn unshared_bytes(self) -> usize {
        self.shared_bytes / 2 + Self::RESERVED_BYTES
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn launches_overlap_from_hopper_and_cuda_12_3_on() {
        for (architecture, driver, overlap) in
            [(89, 13_000, false), (90, 12_020, false), (90, 12_030, true), (120, 12_080, true)]
        {
            let hardware = Hardware::new(architecture, 100, 99 << 10).under_driver(driver);
            assert_eq!(hardware.overlap, overlap, "sm_{architecture}, {driver}");
        }
    }
}
