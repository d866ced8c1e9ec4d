//! An open device, on which every failure comes back as an error where wgpu would panic.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock, mpsc};

use pollster::block_on;
use quantmill_graph::{Error, Result};
use wgpu::{Buffer, BufferUsages, CommandEncoder, ErrorFilter, Features, MapMode, SubmissionIndex};

use crate::budget::Budget;

/// The size of the blocks of device memory that small buffers share. A larger buffer gets a block of
/// its own size. In wgpu's default blocks of 256 MiB, a stack of experts often wastes nearly half.
const BLOCK_BYTES: u64 = 8 << 20;

/// Kernels read buffers in vectors of this size.
const VECTOR_BYTES: usize = 16;

/// Kernels index words with 32 bits, and some APIs take a binding's size as signed.
const MAX_BINDING_BYTES: usize = i32::MAX as usize;

/// The most bytes that go to the device in one copy.
pub const COPY_BYTES: usize = 16 << 20;

/// What a buffer is for.
#[derive(Clone, Copy)]
pub enum Use {
    Storage,
    Download,
    Upload,
    Timestamps,
}

pub struct Gpu {
    /// The device's name in error messages.
    pub id: String,
    adapter: wgpu::Adapter,
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
    pub limits: wgpu::Limits,
    pub max_binding_bytes: usize,
    /// The first failure that no call was waiting for, such as the loss of the device.
    failure: Arc<OnceLock<String>>,
}

impl Gpu {
    #[allow(unsafe_code)]
    pub fn open(
        id: String,
        adapter: &wgpu::Adapter,
        features: Features,
        max_binding_bytes: Option<usize>,
    ) -> Result<Self> {
        let limits = adapter.limits();
        let optional = adapter.features()
            & (Features::PIPELINE_CACHE | Features::TIMESTAMP_QUERY | Features::SUBGROUP_BARRIER);
        let request = adapter.request_device(&wgpu::DeviceDescriptor {
            required_features: features | optional | Features::IMMEDIATES,
            required_limits: limits.clone(),
            memory_hints: wgpu::MemoryHints::Manual {
                suballocated_device_memory_block_size: BLOCK_BYTES..BLOCK_BYTES,
            },
            // SAFETY: cooperative matrices are the only experimental feature in use. They are
            // loaded from and stored to workgroup arrays, at offsets that tile constants bound.
            experimental_features: unsafe { wgpu::ExperimentalFeatures::enabled() },
            ..Default::default()
        });
        let (device, queue) = block_on(request).map_err(|error| Error::Unavailable {
            device: id.clone(),
            reason: format!("{error}; try a newer graphics driver"),
        })?;

        let failure = Arc::new(OnceLock::new());
        let (stray, lost) = (Arc::clone(&failure), Arc::clone(&failure));
        device.on_uncaptured_error(Arc::new(move |error| _ = stray.set(error.to_string())));
        device.set_device_lost_callback(move |_, why| {
            _ = lost.set(format!("the device was lost. {why}"))
        });

        let offered = limits.max_storage_buffer_binding_size.min(limits.max_buffer_size);
        let bytes = offered.min(MAX_BINDING_BYTES as u64) as usize;
        let max_binding_bytes =
            max_binding_bytes.map_or(bytes, |most| most.min(bytes)) / VECTOR_BYTES * VECTOR_BYTES;
        Ok(Self { id, adapter: adapter.clone(), device, queue, limits, max_binding_bytes, failure })
    }

    /// The most buffers that one kernel may bind.
    pub fn max_bindings(&self) -> usize {
        self.limits.max_storage_buffers_per_shader_stage as usize
    }

    /// What this process may still allocate, where the API tells.
    pub fn free_memory(&self) -> Option<usize> {
        Budget::of(&self.adapter).map(Budget::free)
    }

    /// Whether nothing more can run on it.
    pub fn is_lost(&self) -> bool {
        self.failure.get().is_some()
    }

    pub fn failed(&self, reason: impl ToString) -> Error {
        let reason = self.failure.get().cloned().unwrap_or_else(|| reason.to_string());
        Error::Device { device: self.id.clone(), reason: reason.trim().into() }
    }

    /// Runs calls into wgpu, and turns their failures and panics into errors. `what` and `bytes`
    /// describe the calls if memory runs out.
    pub fn guard<T>(
        &self,
        what: &str,
        bytes: usize,
        calls: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let filters = [ErrorFilter::Internal, ErrorFilter::Validation, ErrorFilter::OutOfMemory];
        let [internal, invalid, memory] =
            filters.map(|filter| self.device.push_error_scope(filter));
        // wgpu has no way but a panic to report some failures of the driver.
        let result = catch_unwind(AssertUnwindSafe(calls));
        let [memory, invalid, internal] =
            [memory, invalid, internal].map(|scope| block_on(scope.pop()));
        match (memory, internal.or(invalid), result) {
            (.., Ok(Err(inner @ Error::OutOfMemory { .. }))) => Err(inner),
            (Some(_), ..) => Err(Error::out_of_memory(&self.id, what, bytes, self.free_memory())),
            (_, Some(error), Ok(Err(Error::Device { reason, .. }))) => {
                Err(self.failed(format!("{reason}\n{error}")))
            }
            (_, Some(error), _) => Err(self.failed(error)),
            (.., Ok(result)) if self.failure.get().is_none() => result,
            _ => Err(self.failed(format!("the driver gave up on {what}"))),
        }
    }

    /// A buffer of zeros that fits in one binding, rounded up to whole vectors.
    pub fn buffer(&self, what: &str, bytes: usize, purpose: Use) -> Result<Buffer> {
        self.buffer_within(what, bytes, purpose, self.max_binding_bytes)
    }

    /// The same for a buffer of at most `limit` bytes.
    pub fn buffer_within(
        &self,
        what: &str,
        bytes: usize,
        purpose: Use,
        limit: usize,
    ) -> Result<Buffer> {
        if bytes > limit {
            let what = format!("the size in bytes of {what} on {}", self.id);
            return Err(Error::TooLarge { what, size: bytes, limit });
        }
        let descriptor = wgpu::BufferDescriptor {
            label: Some(what),
            size: bytes.max(1).next_multiple_of(VECTOR_BYTES) as u64,
            usage: match purpose {
                Use::Storage => {
                    BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST
                }
                Use::Download => BufferUsages::MAP_READ | BufferUsages::COPY_DST,
                Use::Upload => BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC,
                Use::Timestamps => BufferUsages::QUERY_RESOLVE | BufferUsages::COPY_SRC,
            },
            mapped_at_creation: false,
        };
        self.guard(what, bytes, || Ok(self.device.create_buffer(&descriptor)))
    }

    pub fn encoder(&self) -> CommandEncoder {
        self.device.create_command_encoder(&Default::default())
    }

    /// Starts the writes that are pending, and then `commands`.
    pub fn submit(&self, commands: Option<wgpu::CommandBuffer>) -> Result<SubmissionIndex> {
        self.queue.submit(commands).ok_or_else(|| self.failed("a submission was refused"))
    }

    /// Submits each command buffer separately, and returns the last submission's index.
    pub fn submit_each(
        &self,
        commands: impl IntoIterator<Item = wgpu::CommandBuffer>,
    ) -> Result<SubmissionIndex> {
        let mut commands = commands.into_iter();
        let first = self.submit(commands.next())?;
        commands.try_fold(first, |_, commands| self.submit(Some(commands)))
    }

    /// Overwrites part of a buffer. Waiting for each piece bounds the memory that stages them.
    pub fn write(&self, buffer: &Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        self.guard("a copy to the device", bytes.len().min(COPY_BYTES), || {
            for (piece, at) in bytes.chunks(COPY_BYTES).zip((offset..).step_by(COPY_BYTES)) {
                let earlier = self.submit(None)?;
                self.queue.write_buffer(buffer, at as u64, piece);
                self.submit(None)?;
                self.wait(earlier)?;
            }
            Ok(())
        })
    }

    pub fn read(&self, buffer: &Buffer, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let mut pieces = bytes
            .chunks_mut(self.max_binding_bytes)
            .zip((offset..).step_by(self.max_binding_bytes));
        pieces.try_for_each(|(piece, at)| self.read_piece(buffer, at, piece))
    }

    fn read_piece(&self, buffer: &Buffer, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let copy = self.buffer("a copy from the device", bytes.len(), Use::Download)?;
        self.guard("a copy from the device", bytes.len(), || {
            let mut encoder = self.encoder();
            encoder.copy_buffer_to_buffer(buffer, offset as u64, &copy, 0, bytes.len() as u64);
            let submission = self.submit(Some(encoder.finish()))?;
            self.map_as(MapMode::Read, submission, [&copy])?;
            self.drain(&copy, bytes)
        })
    }

    /// Waits once, for a submission and for these buffers to be mapped.
    pub fn map_as<'a>(
        &self,
        mode: MapMode,
        submission: SubmissionIndex,
        buffers: impl IntoIterator<Item = &'a Buffer>,
    ) -> Result<()> {
        let (sender, results) = mpsc::channel();
        for buffer in buffers {
            let sender = sender.clone();
            buffer.map_async(mode, .., move |result| _ = sender.send(result));
        }
        drop(sender);
        self.wait(submission)?;
        // Another thread's wait may be the one that runs the callbacks.
        results.into_iter().try_for_each(|result| result.map_err(|error| self.failed(error)))
    }

    /// Copies out the start of a mapped buffer, and unmaps it.
    pub fn drain(&self, mapped: &Buffer, bytes: &mut [u8]) -> Result<()> {
        let view = mapped.get_mapped_range(..).map_err(|error| self.failed(error))?;
        bytes.copy_from_slice(&view[..bytes.len()]);
        drop(view);
        mapped.unmap();
        Ok(())
    }

    fn wait(&self, submission: SubmissionIndex) -> Result<()> {
        let wait = wgpu::PollType::Wait { submission_index: Some(submission), timeout: None };
        self.device.poll(wait).map(drop).map_err(|error| self.failed(error))
    }
}
