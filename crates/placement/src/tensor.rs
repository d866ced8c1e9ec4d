//! A tensor of a [`crate::Spread`]. It takes no device memory until a program is compiled, and then
//! gets a replica on each device whose ops use it.
//!
//! A KV cache or a recurrent state only ever has one, since its ops go to where that is. Others, such
//! as the tokens that a step samples, may be written on one device and read on another.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use quantmill_graph::{Device, Error, Result, Tensor, TensorSpec};

use crate::device::Shared;

pub struct SpreadTensor {
    devices: Arc<[Arc<dyn Device>]>,
    spec: TensorSpec,
    content: Mutex<Content>,
}

#[derive(Default)]
struct Content {
    /// Its first bytes, until it has a replica. The rest are zeros.
    pending: Vec<u8>,
    /// At least one is never stale.
    replicas: Vec<Replica>,
    /// How many of its first bytes may differ from zero.
    written_bytes: usize,
}

struct Replica {
    device: usize,
    tensor: Tensor,
    /// How many of its first bytes are out of date.
    stale_bytes: usize,
}

impl SpreadTensor {
    pub fn new(devices: &Arc<[Arc<dyn Device>]>, spec: TensorSpec) -> Self {
        Self { devices: Arc::clone(devices), spec, content: Mutex::default() }
    }

    /// The storage of one of this spread's tensors.
    pub fn of(tensor: &Tensor, shared: &Shared) -> Result<Arc<Self>> {
        let storage = tensor.storage::<Self>()?;
        let is_ours = Arc::ptr_eq(&storage.devices, &shared.devices);
        is_ours.then_some(storage).ok_or_else(|| Error::WrongDevice("a tensor".into()))
    }

    /// The device of its first replica.
    pub fn home(&self) -> Option<usize> {
        self.lock().replicas.first().map(|replica| replica.device)
    }

    /// Its replica on a device, made if need be and brought up to date.
    pub fn on(&self, device: usize) -> Result<Tensor> {
        let content = &mut *self.lock();
        let known = content.replicas.iter().position(|replica| replica.device == device);
        let index = known.unwrap_or(content.replicas.len());
        if known.is_none() {
            let tensor = self.devices[device].alloc(self.spec)?;
            let stale_bytes = if index == 0 { 0 } else { content.written_bytes };
            if !content.pending.is_empty() {
                self.devices[device].write(&tensor, 0, &content.pending)?;
                content.pending = vec![];
            }
            content.replicas.push(Replica { device, tensor, stale_bytes });
        }
        let mut bytes = vec![0; content.replicas[index].stale_bytes];
        if !bytes.is_empty() {
            self.read_from(content, 0, &mut bytes)?;
            self.devices[device].write(&content.replicas[index].tensor, 0, &bytes)?;
            content.replicas[index].stale_bytes = 0;
        }
        Ok(content.replicas[index].tensor.clone())
    }

    /// Notes that a step has written the first bytes of a replica that was up to date.
    pub fn mark_written(&self, device: usize, bytes: usize) {
        let mut content = self.lock();
        content.written_bytes = content.written_bytes.max(bytes);
        for other in content.replicas.iter_mut().filter(|replica| replica.device != device) {
            other.stale_bytes = other.stale_bytes.max(bytes);
        }
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let content = &mut *self.lock();
        content.written_bytes = content.written_bytes.max(offset + bytes.len());
        if content.replicas.is_empty() {
            content.pending.resize(content.written_bytes, 0);
            content.pending[offset..][..bytes.len()].copy_from_slice(bytes);
        }
        let mut replicas = content.replicas.iter();
        replicas.try_for_each(|it| self.devices[it.device].write(&it.tensor, offset, bytes))
    }

    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.read_from(&self.lock(), offset, bytes)
    }

    fn read_from(&self, content: &Content, offset: usize, bytes: &mut [u8]) -> Result<()> {
        if let Some(fresh) = content.replicas.iter().find(|replica| replica.stale_bytes == 0) {
            return self.devices[fresh.device].read(&fresh.tensor, offset, bytes);
        }
        let pending = content.pending.iter().skip(offset).chain(std::iter::repeat(&0));
        bytes.iter_mut().zip(pending).for_each(|(byte, pending)| *byte = *pending);
        Ok(())
    }

    fn lock(&self) -> MutexGuard<'_, Content> {
        self.content.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
