//! The processor as a [`Device`].

use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex};

use quantmill_graph::{
    Caps, ConvWindow, Device, Error, Executable, HostWeight, Limits, Precision, Program, Result,
    Tensor, TensorSpec, Weight,
};
use quantmill_quant::{Format, Packed};

use crate::executable::CpuExecutable;
use crate::host;
use crate::isa::{self, Isa};
use crate::memory::{Arena, HostBuffer};
use crate::thread_pool::{ThreadPool, lock};
use crate::weight::PackedWeight;

/// More threads than any machine has cores.
const MAX_THREADS: usize = 4096;

/// This machine's processor, with a thread pool. Steps run on that pool one at a time.
pub struct Cpu {
    caps: Caps,
    shared: Arc<SharedState>,
    /// The kernel path in use, then the slower fallbacks.
    paths: Vec<KernelPath>,
}

/// What all kernel paths of one device share.
pub(crate) struct SharedState {
    pub pool: ThreadPool,
    arena: Arena,
    /// Must be held to read or write the memory of this device's tensors.
    pub step_lock: Arc<Mutex<()>>,
}

/// The storage behind a [`Tensor`].
struct CpuTensor {
    memory: Arc<HostBuffer>,
    step_lock: Arc<Mutex<()>>,
}

type CompileFn =
    dyn Fn(Arc<SharedState>, &Program, Limits) -> Result<Box<dyn Executable>> + Send + Sync;

/// The kernels of one instruction set.
#[derive(Clone)]
struct KernelPath {
    name: &'static str,
    compile: Arc<CompileFn>,
}

impl KernelPath {
    fn of<I: Isa>(isa: I) -> Self {
        let compile: Arc<CompileFn> = Arc::new(move |shared, program, limits| {
            Ok(Box::new(CpuExecutable::new(isa, shared, program, limits)?))
        });
        Self { name: I::NAME, compile }
    }

    /// The paths that this processor can run, fastest first.
    fn available() -> Vec<Self> {
        let paths = [
            #[cfg(target_arch = "x86_64")]
            isa::Avx512::detect().map(Self::of),
            #[cfg(target_arch = "x86_64")]
            isa::AvxVnni::detect().map(Self::of),
            #[cfg(target_arch = "x86_64")]
            isa::Avx2::detect().map(Self::of),
            #[cfg(target_arch = "aarch64")]
            isa::Neon::detect().map(Self::of),
            Some(Self::of(isa::Portable)),
        ];
        paths.into_iter().flatten().collect()
    }
}

impl Cpu {
    /// Starts `threads` threads, or as many as this process may run at once: affinity masks and
    /// container quotas count.
    pub fn new(threads: Option<NonZeroUsize>) -> Result<Self> {
        let threads = threads.or_else(|| std::thread::available_parallelism().ok());
        let (size, limit) = (threads.map_or(1, NonZeroUsize::get), MAX_THREADS);
        if size > limit {
            return Err(Error::TooLarge { what: "the thread count".into(), size, limit });
        }
        let shared = SharedState {
            pool: ThreadPool::new(size)?,
            arena: Arena::default(),
            step_lock: Arc::default(),
        };
        Ok(Self::on(Arc::new(shared), &KernelPath::available()))
    }

    /// How many threads a step runs on.
    pub fn threads(&self) -> usize {
        self.shared.pool.threads()
    }

    fn on(shared: Arc<SharedState>, paths: &[KernelPath]) -> Self {
        let caps = Caps {
            id: "cpu".into(),
            name: host::processor_name(),
            path: paths[0].name.into(),
            memory_bytes: host::total_memory(),
            is_discrete: false,
            max_tensor_bytes: isize::MAX as usize,
            max_cache_bytes: isize::MAX as usize,
            rounds_to_int8: true,
            rounds_to_fp8: false,
            batch_invariant: true,
            kernels_by_phase: false,
            step_tokens: 256,
            steps_in_flight: 1,
            // Reading the weights takes about as long as computing two rows.
            row_cost: 1.0 / 3.0,
            step_images: 1,
            half_images: false,
        };
        Self { caps, shared, paths: paths.into() }
    }
}

impl SharedState {
    /// The memory of one of its tensors, to be touched only with [`SharedState::step_lock`] held.
    pub fn memory(&self, tensor: &Tensor) -> Result<Arc<HostBuffer>> {
        let cells = tensor.storage::<CpuTensor>()?;
        if !Arc::ptr_eq(&cells.step_lock, &self.step_lock) {
            return Err(Error::WrongDevice("a tensor".into()));
        }
        Ok(Arc::clone(&cells.memory))
    }
}

impl Device for Cpu {
    fn caps(&self) -> &Caps {
        &self.caps
    }

    fn free_memory(&self) -> Option<usize> {
        host::free_memory()
    }

    fn fallback_paths(&self) -> Result<Vec<Arc<dyn Device>>> {
        let from = |best| Arc::new(Self::on(Arc::clone(&self.shared), &self.paths[best..])) as _;
        Ok((1..self.paths.len()).map(from).collect())
    }

    fn load(&self, weight: &Packed) -> Result<Weight> {
        let panels = PackedWeight::pack(weight, &self.shared.arena, &self.shared.pool)?;
        Ok(Weight::new(weight, panels.resident_bytes(), panels))
    }

    fn host_weight(&self, weight: &Weight) -> Option<Arc<dyn HostWeight>> {
        Some(weight.storage::<PackedWeight>().ok()?)
    }

    fn load_filter(&self, weights: &Packed, _: ConvWindow, _: Precision) -> Result<Weight> {
        let panels = PackedWeight::pack(
            &weights.quantise(Format::F32)?,
            &self.shared.arena,
            &self.shared.pool,
        )?;
        Ok(Weight::new(weights, panels.resident_bytes(), panels))
    }

    fn alloc(&self, spec: TensorSpec) -> Result<Tensor> {
        self.caps.check_tensor_size(spec)?;
        let memory = Arc::new(HostBuffer::zeroed("a tensor", spec.bytes())?);
        Ok(Tensor::new(spec, CpuTensor { memory, step_lock: Arc::clone(&self.shared.step_lock) }))
    }

    fn write(&self, tensor: &Tensor, offset: usize, bytes: &[u8]) -> Result<()> {
        tensor.check_range(offset, bytes.len())?;
        let (memory, _guard) = (self.shared.memory(tensor)?, lock(&self.shared.step_lock));
        // SAFETY: this thread holds the step lock.
        let cells = unsafe { memory.as_mut_slice_unchecked() };
        cells[offset..][..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }

    fn read(&self, tensor: &Tensor, offset: usize, bytes: &mut [u8]) -> Result<()> {
        tensor.check_range(offset, bytes.len())?;
        let (memory, _guard) = (self.shared.memory(tensor)?, lock(&self.shared.step_lock));
        bytes.copy_from_slice(&memory.as_slice()[offset..][..bytes.len()]);
        Ok(())
    }

    fn compile(&self, program: &Program, limits: Limits) -> Result<Box<dyn Executable>> {
        (self.paths[0].compile)(Arc::clone(&self.shared), program, limits)
    }
}
