//! The public handle of a back end.

use std::fmt;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;

use quantmill_graph as graph;

use crate::backends::{self, DeviceId};
use crate::choice::{self, Others};
use crate::{Error, Result};

pub(crate) type Backend = Arc<dyn graph::Device>;

/// A processor or a GPU, perhaps with others that share a [`crate::Model`] with it. Clones share it.
#[derive(Clone)]
pub struct Device(pub(crate) Backend, pub(crate) Others);

/// Settings for [`Device::open_with`]. Devices read no environment variables.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct DeviceOptions {
    /// Threads of the CPU. The default is one for each core.
    pub threads: Option<NonZeroUsize>,
    /// Where a GPU's compiled kernels are kept between runs. By default they are not.
    pub cache_dir: Option<PathBuf>,
    /// Where else to look for NVRTC, which CUDA needs: toolkits, conda or virtual environments, or
    /// folders of libraries.
    pub nvrtc_roots: Vec<PathBuf>,
    /// Restricts the device to one family of kernels, such as `mma`, `subgroups`, `avx2` or
    /// `portable`. By default it uses the fastest that works.
    pub kernels: Option<String>,
    /// Gives each token of a language model the same bits alone, in any batch, in any chunk of a
    /// prompt and from the prefix cache. That slows a GPU; the CPU always does it.
    pub deterministic: bool,
}

impl Device {
    /// Opens `cpu`, `cuda[:N]` or `wgpu[:N]`. `auto` is the fastest that works, and never a
    /// software adapter; [`Device::id`] tells which it is.
    ///
    /// A list such as `cuda:0,cuda:1` or `cuda,cpu` spreads a language model over those devices, as
    /// `auto` does with one that is too large for its GPU. All else runs on the first of a list. With
    /// `auto`, a model that still does not fit goes to the next device that has room.
    ///
    /// ```
    /// let device = quantmill::Device::open("cpu")?;
    /// assert_eq!(device.id(), "cpu");
    /// # Ok::<(), quantmill::Error>(())
    /// ```
    pub fn open(id: &str) -> Result<Self> {
        Self::open_with(id, &DeviceOptions::default())
    }

    /// Like [`Self::open`], with settings.
    pub fn open_with(id: &str, options: &DeviceOptions) -> Result<Self> {
        let ids = choice::parse_list(id)?;
        if ids == [DeviceId::Auto] {
            return choice::fastest(options);
        }
        let mut devices = backends::open_all(&ids, options)?;
        Ok(Self(devices.remove(0), Others::Named(devices)))
    }

    /// Opens every device in turn, the fastest first, and gives each with its id. For one that cannot
    /// be used, the error says why.
    pub fn each(options: &DeviceOptions) -> impl Iterator<Item = (String, Result<Self>)> {
        backends::candidates().map(|candidate| {
            let opened = backends::open(candidate.id, options);
            let device = opened.map(|it| Self(it, Others::Named(vec![])));
            (candidate.id.to_string(), device.map_err(Error::of_opening))
        })
    }

    /// The id that opens this device, such as `cuda:0`.
    pub fn id(&self) -> &str {
        &self.0.caps().id
    }

    /// The hardware's own name.
    pub fn name(&self) -> &str {
        &self.0.caps().name
    }

    /// Its family of kernels, as [`DeviceOptions::kernels`] names them.
    pub fn kernels(&self) -> &str {
        &self.0.caps().path
    }

    /// Its memory in bytes, if that is known.
    pub fn memory(&self) -> Option<usize> {
        self.0.caps().memory_bytes
    }

    /// How much of that is free now.
    pub fn free_memory(&self) -> Option<usize> {
        self.0.free_memory()
    }

    /// Whether it only emulates a GPU on the processor.
    pub fn is_software(&self) -> bool {
        let is_this = |it: backends::Candidate| it.software && it.id.to_string() == self.id();
        self.id().starts_with("wgpu") && backends::candidates().any(is_this)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.id(), self.name())
    }
}
