//! A kernel launch, and how it learns which rows of a step are its own.

use bytemuck::{Pod, Zeroable};
use quantmill_graph::{AttentionLayer, Batch, MAX_DECODE_ROWS, Sequence};

use super::epilogue::PlainSums;
use crate::driver::Address;
use crate::kernel::Kernel;

/// One kernel with its grid and arguments.
pub struct Launch {
    pub kernel: Kernel,
    pub grid: [usize; 3],
    pub shared_bytes: usize,
    pub args: Vec<u8>,
    /// For profiles: its name, and then the least memory traffic and arithmetic that it needs.
    pub label: String,
    bytes: usize,
    flops: usize,
    /// For attention, whose work depends on the batch: the layer, and the rows that it takes.
    pub(super) attends: Option<(AttentionLayer, Tiles)>,
    /// What it adds up, if that is all that it does.
    pub(super) sums: Option<PlainSums>,
}

impl Launch {
    pub fn new(kernel: Kernel, grid: [usize; 3], args: impl Pod) -> Self {
        Self {
            label: kernel.name.into(),
            kernel,
            grid,
            shared_bytes: 0,
            args: bytemuck::bytes_of(&args).to_vec(),
            bytes: 0,
            flops: 0,
            attends: None,
            sums: None,
        }
    }

    /// Makes the kernel write its start and end times to `address`.
    pub fn stamp_at(&mut self, address: Address) {
        self.args[std::mem::offset_of!(LaunchHeader, stamps)..][..8]
            .copy_from_slice(&address.to_ne_bytes());
    }

    /// The bytes moved and the FLOPs done on this batch.
    pub fn work_on(&self, batch: &Batch) -> (usize, usize) {
        let Some((layer, tiles)) = &self.attends else { return (self.bytes, self.flops) };
        let mut sequences = batch.sequences.clone();
        let is_decode = |it: &Sequence| it.rows.len() <= MAX_DECODE_ROWS && batch.is_causal(it);
        match tiles {
            Tiles::Decodes => sequences.retain(is_decode),
            Tiles::Prefills => sequences.retain(|it| !is_decode(it)),
            Tiles::Outputs => sequences = batch.output_sequences().collect(),
        }
        let work = sequences.iter().map(|it| layer.work(batch, it));
        work.fold((0, 0), |sum, work| (sum.0 + work.0, sum.1 + work.1))
    }

    pub fn shared(&mut self, bytes: usize) -> &mut Self {
        self.shared_bytes = bytes;
        self
    }

    pub fn work(&mut self, detail: &str, bytes: usize, flops: usize) {
        (self.label, self.bytes, self.flops) =
            (format!("{} {detail}", self.kernel.name), bytes, flops);
    }
}

/// Mirrors `LaunchHeader` in kernels/common.cuh, the start of every kernel's arguments.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct LaunchHeader {
    pub row_count: Address,
    pub stamps: Address,
    pub fixed_rows: u64,
}

/// The lists of query tiles in an encoded batch.
#[derive(Clone, Copy)]
pub enum Tiles {
    Decodes,
    Prefills,
    Outputs,
}

/// One such list. The header's row count is its true length, and `count` is the bucket's.
#[derive(Clone, Copy)]
pub struct TileList {
    pub header: LaunchHeader,
    pub address: Address,
    pub count: usize,
    /// The most rows in a tile.
    pub rows: usize,
}

/// The rows that an op works on.
#[derive(Clone, Copy)]
pub struct Extent {
    /// Tells a kernel where to read the true row count.
    pub header: LaunchHeader,
    /// The bucket's row count, which sizes the grid.
    pub rows: usize,
    /// The address of each row's adapter index, in a step that has adapters.
    pub adapters: Option<Address>,
}

impl Extent {
    pub fn new(header: LaunchHeader, rows: usize) -> Self {
        Self { header, rows, adapters: None }
    }

    /// For a row count that is the same in every step.
    pub fn fixed(rows: usize) -> Self {
        Self::new(LaunchHeader { fixed_rows: rows as u64, ..LaunchHeader::zeroed() }, rows)
    }
}
