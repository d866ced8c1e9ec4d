//! A tensor in device memory.
//!
//! A tensor is one buffer, which may be larger than a storage binding. Only the kernels of KV caches
//! and recurrent states can use such a tensor: they bind it in several shards.

use quantmill_graph::{Error, Result, TensorSpec};
use wgpu::Buffer;

use crate::gpu::{Gpu, Use};
use crate::launch::Launch;
use crate::shader::Constants;

/// The most buffers that a kernel binds besides shards.
const OTHER_BINDINGS: usize = 11;

/// Every access tests each shard, so there should not be many.
const MAX_SHARDS: usize = 16;

/// No adapter needs a binding to start on a multiple of more than this.
const SHARD_ALIGNMENT: usize = 256;

/// A shard holds whole records, which leaves less than this much of its binding unused.
const MAX_UNUSED_BYTES: usize = 80 << 10;

pub fn alloc(gpu: &Gpu, spec: TensorSpec) -> Result<Buffer> {
    gpu.buffer_within("a tensor", spec.bytes(), Use::Storage, max_sharded_bytes(gpu, 1))
}

/// The largest tensor that a kernel can bind, if it binds this many of that size.
pub fn max_sharded_bytes(gpu: &Gpu, tensors: usize) -> usize {
    let shard_bytes = gpu.max_binding_bytes.saturating_sub(MAX_UNUSED_BYTES);
    let buffer_bytes = usize::try_from(gpu.limits.max_buffer_size).unwrap_or(usize::MAX);
    let bytes = shard_bytes.saturating_mul(max_shards(gpu, tensors));
    bytes.min(buffer_bytes / SHARD_ALIGNMENT * SHARD_ALIGNMENT).max(gpu.max_binding_bytes)
}

fn max_shards(gpu: &Gpu, tensors: usize) -> usize {
    (gpu.max_bindings().saturating_sub(OTHER_BINDINGS) / tensors).clamp(1, MAX_SHARDS)
}

/// Binds tensors with equally many records as `name0`, `name1` and so on. It sets the list SHARD, and
/// `count_name` to the number of records in a shard. The first tensor is the largest. Its records
/// have `record_bytes`, and those of the others are aligned as well as that.
pub fn bind_shards(
    gpu: &Gpu,
    mut launch: Launch,
    tensors: &[(&str, Buffer)],
    (count_name, record_bytes): (&'static str, usize),
) -> Result<Launch> {
    let (size, binding_bytes) = (tensors[0].1.size() as usize, gpu.max_binding_bytes);
    let step = SHARD_ALIGNMENT >> record_bytes.trailing_zeros().min(SHARD_ALIGNMENT.ilog2());
    let records = (binding_bytes / record_bytes / step).max(1) * step;
    let shard_bytes = if size <= binding_bytes { size } else { records * record_bytes };
    let shards = size.div_ceil(shard_bytes);
    if shards > max_shards(gpu, tensors.len()) || shard_bytes > binding_bytes {
        let what = format!("the size in bytes of one layer's {} on {}", tensors[0].0, gpu.id);
        let limit = max_sharded_bytes(gpu, tensors.len());
        return Err(Error::TooLarge { what: what.replace('_', " "), size, limit });
    }
    for (name, buffer) in tensors {
        let own_size = buffer.size() as usize;
        let own_shard =
            if shards == 1 { own_size } else { own_size / (size / record_bytes) * records };
        for (index, start) in (0..own_size).step_by(own_shard).enumerate() {
            let bytes = start..own_size.min(start + own_shard);
            launch = launch.bind_range(format!("{name}{index}"), buffer, bytes);
        }
    }
    Ok(launch.with("SHARD", vec![Constants::default(); shards]).with(count_name, records))
}
