//! A tensor in device memory.
//!
//! A tensor is one buffer, and so at most as large as a storage binding. The exception is the
//! recurrent state of a DeltaNet layer, whose kernels can bind several buffers of whole heads.

use std::ops::Range;

use quantmill_graph::{DeltaNet, Element, Error, Result, TensorSpec};
use wgpu::Buffer;

use crate::gpu::{Gpu, Use};

const HEAD_STATE_BYTES: usize = 4 * DeltaNet::HEAD_STATE_LEN;

/// The most buffers that a DeltaNet kernel binds besides the state.
const OTHER_BINDINGS: usize = 10;

/// Every access to the state tests each shard, so there should not be many.
const MAX_SHARDS: usize = 16;

#[derive(Clone)]
pub struct DeviceTensor {
    /// If there are several, all but the last hold [`DeviceTensor::shard_heads`] heads.
    pub shards: Vec<Buffer>,
}

impl DeviceTensor {
    /// The heads of recurrent state that fit in one binding.
    pub fn shard_heads(gpu: &Gpu) -> usize {
        (gpu.max_binding_bytes / HEAD_STATE_BYTES).max(1)
    }

    /// The size of the largest recurrent state.
    pub fn max_state_bytes(gpu: &Gpu) -> usize {
        let shards = gpu.max_bindings().saturating_sub(OTHER_BINDINGS).clamp(1, MAX_SHARDS);
        (Self::shard_heads(gpu) * HEAD_STATE_BYTES).saturating_mul(shards)
    }

    pub fn alloc(gpu: &Gpu, spec: TensorSpec) -> Result<Self> {
        let size = spec.bytes();
        let is_state = spec.element == Element::F32 && size.is_multiple_of(HEAD_STATE_BYTES);
        if !is_state || size <= gpu.max_binding_bytes {
            return Ok(Self { shards: vec![gpu.buffer("a tensor", size, Use::Storage)?] });
        }
        let (limit, shard_bytes) =
            (Self::max_state_bytes(gpu), Self::shard_heads(gpu) * HEAD_STATE_BYTES);
        if size > limit {
            let what = format!("the size in bytes of a recurrent state on {}", gpu.id);
            return Err(Error::TooLarge { what, size, limit });
        }
        let shard =
            |start| gpu.buffer("a recurrent state", shard_bytes.min(size - start), Use::Storage);
        Ok(Self { shards: (0..size).step_by(shard_bytes).map(shard).collect::<Result<_>>()? })
    }

    /// Its one buffer, for the kernels that cannot bind several.
    pub fn whole(&self, gpu: &Gpu) -> Result<Buffer> {
        let [buffer] = &self.shards[..] else {
            let what = format!("the size in bytes of a tensor on {}", gpu.id);
            let size = self.shards.iter().map(|shard| shard.size() as usize).sum();
            return Err(Error::TooLarge { what, size, limit: gpu.max_binding_bytes });
        };
        Ok(buffer.clone())
    }

    pub fn write(&self, gpu: &Gpu, offset: usize, bytes: &[u8]) -> Result<()> {
        self.pieces(offset, bytes.len())
            .try_for_each(|(shard, at, piece)| gpu.write(shard, at, &bytes[piece]))
    }

    pub fn read(&self, gpu: &Gpu, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.pieces(offset, bytes.len())
            .try_for_each(|(shard, at, piece)| gpu.read(shard, at, &mut bytes[piece]))
    }

    /// Cuts `len` bytes from `offset` on at the ends of shards. Each piece comes with its shard,
    /// its offset there, and its range among those bytes.
    fn pieces(
        &self,
        offset: usize,
        len: usize,
    ) -> impl Iterator<Item = (&Buffer, usize, Range<usize>)> {
        let shard_bytes = self.shards[0].size() as usize;
        self.shards.iter().zip((0..).step_by(shard_bytes)).filter_map(move |(shard, start)| {
            let (first, end) = (offset.max(start), (offset + len).min(start + shard_bytes));
            (first < end).then(|| (shard, first - start, first - offset..end - offset))
        })
    }
}
