//! The public handle of a back end.

use std::fmt;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;

use quantmill_engine::{EngineBuilder, EngineConfig, Placement};

use crate::Result;
use crate::backends::{self, DeviceId};
use crate::choice::{self, DeviceList};

type Backend = Arc<dyn quantmill_graph::Device>;

/// A processor or a GPU, perhaps with others that share a [`crate::Model`] with it. Clones share it.
#[derive(Clone)]
pub struct Device(pub(crate) Backend, Others);

/// The devices that a model may be spread over, after the first.
#[derive(Clone)]
enum Others {
    Named(Vec<Backend>),
    /// They are opened with these options, if a model turns out to need them.
    Auto(DeviceOptions),
}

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
    /// A list such as `cuda:0,cuda:1` or `cuda,cpu` spreads a model over those devices, as `auto`
    /// does with one that is too large for its GPU. All else runs on the first.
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
        let DeviceList(ids) = id.parse()?;
        let mut devices = backends::open_all(&ids, options)?;
        let first = devices.remove(0);
        let is_auto = ids == [DeviceId::Auto];
        Ok(Self(
            first,
            if is_auto { Others::Auto(options.clone()) } else { Others::Named(devices) },
        ))
    }

    /// Decides where a model goes.
    pub(crate) fn place(&self, builder: &EngineBuilder, config: EngineConfig) -> Result<Placement> {
        let mut devices = vec![Arc::clone(&self.0)];
        match &self.1 {
            Others::Named(others) => devices.extend_from_slice(others),
            Others::Auto(options) if builder.check_fits(&config, self.0.as_ref()).is_err() => {
                let first = self.id().parse()?;
                let options = DeviceOptions { kernels: None, ..options.clone() };
                let others = choice::spread_with(first).into_iter().filter(|&id| id != first);
                devices.extend(others.filter_map(|id| backends::open(id, &options).ok()));
            }
            Others::Auto(_) => {}
        }
        Ok(builder.place(&[config], &devices)?)
    }

    /// The back end, for work that cannot be spread.
    pub(crate) fn backend(&self) -> &Backend {
        &self.0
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
