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
    /// Whether a kernel may start before the one ahead of it has ended.
    pub overlap: bool,
}

impl Hardware {
    /// Ampere: the first with asynchronous copies and 16x8x16 products.
    pub const OLDEST: u32 = 80;
    /// The least shared memory for one block on any card from Ampere on.
    const LEAST_SHARED_BYTES: usize = 99 << 10;
    /// What the driver adds to each block's shared memory.
    const RESERVED_BYTES: usize = 1 << 10;

    pub fn new(architecture: u32, multiprocessors: usize, shared_bytes: usize) -> Self {
        let (wgmma, overlap) = (architecture == 90, architecture >= 90);
        Self { architecture, multiprocessors, shared_bytes, wgmma, overlap }
    }

    /// The same card, held to what the least capable one can do.
    pub fn plainest(self) -> Self {
        Self { wgmma: false, overlap: false, shared_bytes: Self::LEAST_SHARED_BYTES, ..self }
    }

    /// The name of its family of kernels.
    pub fn path(self) -> &'static str {
        if self.wgmma { "wgmma" } else { "mma" }
    }

    /// What NVRTC calls it.
    pub fn target(self) -> String {
        format!("sm_{}{}", self.architecture, if self.wgmma { "a" } else { "" })
    }

    /// The most shared memory with which two blocks fit on a multiprocessor.
    pub fn half_shared_bytes(self) -> usize {
        self.shared_bytes / 2 - Self::RESERVED_BYTES
    }

    /// The least with which they do not. Blocks that start early go wherever there is room, so
    /// without this some multiprocessors get two and others none.
    pub fn unshared_bytes(self) -> usize {
        self.shared_bytes / 2 + Self::RESERVED_BYTES
    }
}
