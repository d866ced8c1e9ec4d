//! The one place that names the back ends.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use quantmill_graph::{Device, Error, Result};

use crate::DeviceOptions;

/// What a user calls a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceId {
    /// The fastest that works.
    Auto,
    /// The processor.
    Cpu,
    /// An NVIDIA card, in the driver's order.
    Cuda(usize),
    /// An adapter of wgpu, or the best one.
    Wgpu(Option<usize>),
}

/// A device that may or may not be present.
#[derive(Clone, Copy, Debug)]
pub struct Candidate {
    /// The id that opens it.
    pub id: DeviceId,
    /// Whether it only emulates a GPU, and so is never taken unless it is named.
    pub software: bool,
}

/// Every device, the fastest first. The iterator is lazy, so wgpu is not probed until it is needed.
/// A back end that finds no hardware still has an entry, so that opening it gives the reason.
pub fn candidates() -> impl Iterator<Item = Candidate> {
    let hardware = |id| Candidate { id, software: false };
    let cards = (0..cuda::count().max(1)).map(move |index| hardware(DeviceId::Cuda(index)));
    let rest = std::iter::once_with(move || {
        let mut rest = wgpu::ranked();
        if rest.is_empty() {
            rest.push(hardware(DeviceId::Wgpu(None)));
        }
        let first_emulated = rest.partition_point(|adapter| !adapter.software);
        rest.insert(first_emulated, hardware(DeviceId::Cpu));
        rest
    });
    cards.chain(rest.flatten())
}

/// A GPU and the others of its kind, if they have memory of their own.
pub fn peers(gpu: DeviceId) -> Vec<DeviceId> {
    match gpu {
        DeviceId::Cuda(_) => (0..cuda::count()).map(DeviceId::Cuda).collect(),
        DeviceId::Wgpu(Some(index)) => wgpu::peers(index),
        _ => vec![],
    }
}

/// Opens each device of a list. A family of kernels that is named is the first one's.
pub fn open_all(ids: &[DeviceId], options: &DeviceOptions) -> Result<Vec<Arc<dyn Device>>> {
    let mut devices: Vec<Arc<dyn Device>> = vec![];
    for &id in ids {
        let is_like_first = std::mem::discriminant(&id) == std::mem::discriminant(&ids[0]);
        let kernels = options.kernels.clone().filter(|_| is_like_first);
        let device = open(id, &DeviceOptions { kernels, ..options.clone() })?;
        if devices.iter().any(|known| known.caps().id == device.caps().id) {
            return Err(Error::Input(format!("{} is named twice", device.caps().id)));
        }
        devices.push(device);
    }
    Ok(devices)
}

/// Opens the processor beside a GPU, whose family of kernels the options may name.
pub fn open_host(options: &DeviceOptions) -> Result<Arc<dyn Device>> {
    open(DeviceId::Cpu, &DeviceOptions { kernels: None, ..options.clone() })
}

/// Opens a device.
pub fn open(id: DeviceId, options: &DeviceOptions) -> Result<Arc<dyn Device>> {
    let device: Arc<dyn Device> = match id {
        DeviceId::Auto => (candidates().take_while(|candidate| candidate.id != DeviceId::Cpu))
            .find_map(|candidate| open(candidate.id, options).ok())
            .map_or_else(|| open(DeviceId::Cpu, options), Ok)?,
        DeviceId::Cpu => Arc::new(quantmill_cpu::Cpu::new(options.threads)?),
        DeviceId::Cuda(index) => cuda::open(index, options)?,
        DeviceId::Wgpu(Some(index)) => wgpu::open(index, options)?,
        DeviceId::Wgpu(None) => match wgpu::ranked().first() {
            Some(best) => open(best.id, options)?,
            None => wgpu::open(0, options)?,
        },
    };
    match &options.kernels {
        Some(kernels) if *kernels != device.caps().path => with_kernels(device.as_ref(), kernels),
        _ => Ok(device),
    }
}

/// The same device with a slower family of kernels.
fn with_kernels(device: &dyn Device, kernels: &str) -> Result<Arc<dyn Device>> {
    let (caps, fallbacks) = (device.caps(), device.fallback_paths()?);
    fallbacks.iter().find(|path| path.caps().path == kernels).cloned().ok_or_else(|| {
        let names = fallbacks.iter().map(|path| path.caps().path.as_str());
        let names = Vec::from_iter([caps.path.as_str()].into_iter().chain(names)).join(", ");
        let reason = format!("it has no `{kernels}` kernels, only {names}");
        Error::Unavailable { device: caps.id.clone(), reason }
    })
}

impl FromStr for DeviceId {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let (kind, index) = name.split_once(':').map_or((name, None), |(a, b)| (a, Some(b)));
        match (kind, index.map(str::parse).transpose()) {
            ("auto", Ok(None)) => Ok(Self::Auto),
            ("cpu", Ok(None)) => Ok(Self::Cpu),
            ("cuda", Ok(index)) => Ok(Self::Cuda(index.unwrap_or(0))),
            ("wgpu", Ok(index)) => Ok(Self::Wgpu(index)),
            _ => Err(Error::Input(format!("`{name}` is none of auto, cpu, cuda[:N] and wgpu[:N]"))),
        }
    }
}

impl fmt::Display for DeviceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => write!(f, "auto"),
            Self::Cpu => write!(f, "cpu"),
            Self::Cuda(index) => write!(f, "cuda:{index}"),
            Self::Wgpu(Some(index)) => write!(f, "wgpu:{index}"),
            Self::Wgpu(None) => write!(f, "wgpu"),
        }
    }
}

#[cfg(feature = "cuda")]
mod cuda {
    use quantmill_cuda::{Cuda, Options};

    use super::{Arc, Device, DeviceOptions, Result};

    pub fn count() -> usize {
        Cuda::count().unwrap_or(0)
    }

    pub fn open(index: usize, options: &DeviceOptions) -> Result<Arc<dyn Device>> {
        let DeviceOptions { cache_dir, nvrtc_roots, deterministic, .. } = options.clone();
        Ok(Arc::new(Cuda::open(index, &Options { cache_dir, nvrtc_roots, deterministic })?))
    }
}

#[cfg(not(feature = "cuda"))]
mod cuda {
    use super::{Arc, Device, DeviceOptions, Result};

    pub fn count() -> usize {
        0
    }

    pub fn open(_: usize, _: &DeviceOptions) -> Result<Arc<dyn Device>> {
        Err(super::not_built("cuda"))
    }
}

#[cfg(feature = "wgpu")]
mod wgpu {
    use quantmill_wgpu::{Options, Wgpu};

    use super::{Arc, Candidate, Device, DeviceId, DeviceOptions, Result};

    /// Discrete cards, then integrated ones, then software.
    pub fn ranked() -> Vec<Candidate> {
        let mut adapters = Wgpu::adapters();
        adapters.sort_by_key(|adapter| (adapter.software, !adapter.discrete));
        (adapters.iter())
            .map(|it| Candidate { id: DeviceId::Wgpu(Some(it.index)), software: it.software })
            .collect()
    }

    /// One card may be listed under several APIs, so peers are those of one.
    pub fn peers(index: usize) -> Vec<DeviceId> {
        let mut cards = Wgpu::adapters();
        cards.retain(|adapter| adapter.discrete);
        let api = cards.iter().find(|card| card.index == index).map(|card| &card.backend);
        let peers = cards.iter().filter(|card| Some(&card.backend) == api);
        peers.map(|card| DeviceId::Wgpu(Some(card.index))).collect()
    }

    pub fn open(index: usize, options: &DeviceOptions) -> Result<Arc<dyn Device>> {
        let (cache_dir, fall_back) = (options.cache_dir.clone(), options.kernels.is_none());
        let deterministic = options.deterministic;
        let options = Options { cache_dir, fall_back, deterministic, ..Options::default() };
        Ok(Arc::new(Wgpu::open(index, &options)?))
    }
}

#[cfg(not(feature = "wgpu"))]
mod wgpu {
    use super::{Arc, Candidate, Device, DeviceId, DeviceOptions, Result};

    pub fn ranked() -> Vec<Candidate> {
        vec![]
    }

    pub fn peers(_: usize) -> Vec<DeviceId> {
        vec![]
    }

    pub fn open(_: usize, _: &DeviceOptions) -> Result<Arc<dyn Device>> {
        Err(super::not_built("wgpu"))
    }
}

#[cfg(not(all(feature = "cuda", feature = "wgpu")))]
fn not_built(feature: &str) -> Error {
    let reason = format!("this build leaves it out; build with `--features {feature}`");
    Error::Unavailable { device: feature.into(), reason }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_is_held_to_the_kernels_that_are_named() {
        let open = |kernels: &str| {
            let options = DeviceOptions { kernels: Some(kernels.into()), ..Default::default() };
            open(DeviceId::Cpu, &options).map(|device| device.caps().path.clone())
        };
        assert_eq!(open("portable").unwrap(), "portable");
        let refusal = open("mma").unwrap_err().to_string();
        assert!(refusal.contains("no `mma` kernels") && refusal.ends_with("portable"), "{refusal}");
    }
}
