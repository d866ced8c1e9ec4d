//! Several devices as one [`Device`].

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use quantmill_graph::{
    Caps, Device, Element, Executable, Limits, Program, Result, StreamedWeight, Tensor, TensorSpec,
    Weight,
};
use quantmill_quant::{Packed, Shape};

use crate::executable::SpreadExecutable;
use crate::tensor::SpreadTensor;

/// Where a weight goes. Both are indices into the list of devices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Site {
    /// The device whose memory it is in.
    pub holder: usize,
    /// The device that keeps its layer's KV cache or recurrent state. If the host holds the weight,
    /// large steps stream it through this one.
    pub owner: usize,
}

/// How the host's weights are streamed through the GPUs.
#[derive(Clone, Copy, Debug, Default)]
pub struct Streaming {
    /// Sets of buffers on each GPU. With 2, one is filled while the other is read, and with 0,
    /// nothing is streamed.
    pub buffers: usize,
    /// The fewest tokens of a step that streams. The default is [`crate::least_streamed_tokens`].
    pub least_tokens: Option<usize>,
}

type SiteOf = dyn Fn(&str, Shape) -> Site + Send + Sync;

/// Devices that run one program together. Its steps run one at a time, and are over when
/// [`Executable::submit`] returns.
pub struct Spread {
    caps: Caps,
    site_of: Box<SiteOf>,
    shared: Arc<Shared>,
}

/// What a spread shares with its executables.
pub struct Shared {
    pub devices: Arc<[Arc<dyn Device>]>,
    pub streaming: Streaming,
    /// The buffers of streamed weights. All executables use the same, so a step holds this lock.
    buffers: Mutex<HashMap<BufferId, Tensor>>,
}

/// One buffer of streamed weights.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct BufferId {
    pub device: usize,
    pub set: usize,
    /// Within a set, the largest weight of a segment takes place 0, and so on.
    pub place: usize,
}

/// The storage behind a [`Weight`].
pub struct SpreadWeight {
    pub site: Site,
    /// The holder's own handle.
    pub held: Weight,
    pub streamed: Option<Arc<dyn StreamedWeight>>,
}

impl Spread {
    /// `site_of` is given each weight's name and shape. There must be at least one device.
    pub fn new(
        devices: &[Arc<dyn Device>],
        streaming: Streaming,
        site_of: impl Fn(&str, Shape) -> Site + Send + Sync + 'static,
    ) -> Self {
        let mut caps = Self::caps_of(devices);
        // A streamed weight gives other bits than it does on the host.
        caps.batch_invariant &= streaming.buffers == 0;
        let shared = Shared { devices: devices.into(), streaming, buffers: Mutex::default() };
        Self { caps, site_of: Box::new(site_of), shared: Arc::new(shared) }
    }

    /// What these devices can do together.
    pub fn caps_of(devices: &[Arc<dyn Device>]) -> Caps {
        let each = || devices.iter().map(|device| device.caps());
        let joined = |field: fn(&Caps) -> &str, by| Vec::from_iter(each().map(field)).join(by);
        let least = |field: fn(&Caps) -> usize| each().map(field).fold(usize::MAX, usize::min);
        Caps {
            id: joined(|it| &it.id, ","),
            name: joined(|it| &it.name, " + "),
            path: joined(|it| &it.path, " + "),
            memory_bytes: gpus(devices).iter().map(|gpu| gpu.caps().memory_bytes).sum(),
            max_tensor_bytes: least(|it| it.max_tensor_bytes),
            max_cache_bytes: least(|it| it.max_cache_bytes),
            rounds_to_int8: each().any(|it| it.rounds_to_int8),
            rounds_to_fp8: each().all(|it| it.rounds_to_fp8),
            batch_invariant: each().all(|it| it.batch_invariant),
            kernels_by_phase: each().any(|it| it.kernels_by_phase),
            steps_in_flight: 1,
            row_cost: each().map(|it| it.row_cost).fold(0.0, f32::max),
            half_images: false,
            ..devices[0].caps().clone()
        }
    }

    /// The same under another name for its family of kernels.
    pub(crate) fn with_path(mut self, path: &str) -> Self {
        self.caps.path = path.into();
        self
    }
}

/// The index of the host. That is the last device, if it is the processor and not the only one.
pub fn host_of(devices: &[Arc<dyn Device>]) -> Option<usize> {
    devices.len().checked_sub(1).filter(|&last| last > 0 && devices[last].caps().id == "cpu")
}

/// All devices but the host.
pub fn gpus(devices: &[Arc<dyn Device>]) -> &[Arc<dyn Device>] {
    &devices[..host_of(devices).unwrap_or(devices.len())]
}

impl Shared {
    pub fn lock_buffers(&self) -> MutexGuard<'_, HashMap<BufferId, Tensor>> {
        self.buffers.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A buffer of at least this size.
    pub fn buffer(&self, id: BufferId, bytes: usize) -> Result<Tensor> {
        let mut buffers = self.lock_buffers();
        if let Some(buffer) = buffers.get(&id).filter(|it| it.spec().bytes() >= bytes) {
            return Ok(buffer.clone());
        }
        let spec = TensorSpec { element: Element::U32, len: bytes.div_ceil(4) };
        let buffer = self.devices[id.device].alloc(spec)?;
        buffers.insert(id, buffer.clone());
        Ok(buffer)
    }
}

impl Device for Spread {
    fn caps(&self) -> &Caps {
        &self.caps
    }

    fn free_memory(&self) -> Option<usize> {
        gpus(&self.shared.devices).iter().map(|gpu| gpu.free_memory()).sum()
    }

    fn fallback_paths(&self) -> Result<Vec<Arc<dyn Device>>> {
        Ok(vec![])
    }

    fn load(&self, weight: &Packed) -> Result<Weight> {
        let Shared { devices, streaming, .. } = &*self.shared;
        let site = (self.site_of)(weight.name(), weight.shape());
        let held = devices[site.holder].load(weight)?;
        let streamed = match devices[site.holder].host_weight(&held) {
            Some(host) if streaming.buffers > 0 => devices[site.owner].stream(weight, host)?,
            _ => None,
        };
        Ok(held.clone().with_storage(SpreadWeight { site, held, streamed }))
    }

    fn alloc(&self, spec: TensorSpec) -> Result<Tensor> {
        Ok(Tensor::new(spec, SpreadTensor::new(&self.shared.devices, spec)))
    }

    fn write(&self, tensor: &Tensor, offset: usize, bytes: &[u8]) -> Result<()> {
        tensor.check_range(offset, bytes.len())?;
        SpreadTensor::of(tensor, &self.shared)?.write(offset, bytes)
    }

    fn read(&self, tensor: &Tensor, offset: usize, bytes: &mut [u8]) -> Result<()> {
        tensor.check_range(offset, bytes.len())?;
        SpreadTensor::of(tensor, &self.shared)?.read(offset, bytes)
    }

    fn compile(&self, program: &Program, limits: Limits) -> Result<Box<dyn Executable>> {
        Ok(Box::new(SpreadExecutable::new(&self.shared, program, limits)?))
    }
}
