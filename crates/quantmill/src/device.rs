//! The public handle of a back end.

use std::fmt;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;

use crate::{Result, backends};

/// A processor or a GPU. Clones share it.
#[derive(Clone)]
pub struct Device(pub(crate) Arc<dyn quantmill_graph::Device>);

/// Settings for [`Device::open_with`]. This crate reads no environment variables.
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
        Ok(Self(backends::open(id.parse()?, options)?))
    }

    /// The id that opens this device, such as `cuda:0`.
    pub fn id(&self) -> &str {
        &self.0.caps().id
    }

    /// The hardware's own name.
    pub fn name(&self) -> &str {
        &self.0.caps().name
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.id(), self.name())
    }
}
