//! A wgpu adapter as a [`Device`].

use std::path::PathBuf;
use std::sync::Arc;

use quantmill_graph::{
    Caps, ConvWindow, Device, Error, Executable, HostWeight, Limits, Precision, Program, Result,
    StreamedWeight, Tensor, TensorSpec, Weight,
};
use quantmill_quant::{Format, Packed, Shape};

use crate::adapter::{self, Adapter, Path};
use crate::executable::{SLOTS, WgpuExecutable};
use crate::fallback;
use crate::gpu::Gpu;
use crate::layout::{Layout, TILE_ROWS};
use crate::ops::DeviceFilter;
use crate::pipelines::Pipelines;
use crate::streaming::{Uploads, WgpuStreamedWeight};
use crate::tensor;
use crate::weight::DeviceWeight;

/// How to open an adapter.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Where to keep compiled kernels, on APIs that hand them out.
    pub cache_dir: Option<PathBuf>,
    /// Limits bindings to less than the adapter allows, to mimic a lesser adapter.
    pub max_binding_bytes: Option<usize>,
    /// Whether to take a lesser path, with a warning, if the driver cannot run a kernel.
    pub fall_back: bool,
    /// Whether to be [`Caps::batch_invariant`], which it otherwise is only for batches that name
    /// their phase.
    pub deterministic: bool,
    /// Kernel files that are to fail to compile, as on a faulty driver.
    #[cfg(test)]
    pub(crate) broken_kernels: &'static [&'static str],
}

/// An open adapter.
#[derive(Clone)]
pub struct Wgpu {
    pub(crate) gpu: Arc<Gpu>,
    pub(crate) pipelines: Arc<Pipelines>,
    pub(crate) path: Path,
    pub(crate) software: bool,
    /// Whether packed int8 dot products can be single instructions. Metal has none.
    pub(crate) has_packed_dots: bool,
    /// The fewest threads that a subgroup may have.
    pub(crate) narrowest_subgroup: usize,
    /// How many it has, if the driver says.
    pub(crate) multiprocessors: Option<usize>,
    pub(crate) falls_back: bool,
    /// The most FLOPs in one submission, since a driver resets a GPU that is busy for two seconds.
    pub(crate) submission_flops: usize,
    pub(crate) uploads: Arc<Uploads>,
    pub(crate) caps: Caps,
}

/// A tensor or weight, with the device that it belongs to.
pub(crate) struct OnDevice<T> {
    gpu: Arc<Gpu>,
    content: T,
}

impl Wgpu {
    /// Every adapter, software ones included.
    pub fn adapters() -> Vec<Adapter> {
        adapter::enumerate()
            .iter()
            .enumerate()
            .map(|(index, it)| Adapter::describe(index, it))
            .collect()
    }

    /// Opens one of [`Wgpu::adapters`].
    pub fn open(index: usize, options: &Options) -> Result<Self> {
        let (id, adapters) = (format!("wgpu:{index}"), adapter::enumerate());
        let Some(adapter) = adapters.get(index) else {
            let reason = match adapters.len() {
                0 => format!("no GPU was found; {}", adapter::NO_ADAPTER_CURE),
                count => format!("the last adapter is wgpu:{}", count - 1),
            };
            return Err(Error::Unavailable { device: id, reason });
        };
        let open_on = |path| Self::open_on(index, adapter, path, options);
        match options.fall_back {
            true => fallback::first_working(Path::best(adapter), open_on),
            false => open_on(Path::best(adapter)),
        }
    }

    fn open_on(
        index: usize,
        adapter: &wgpu::Adapter,
        path: Path,
        options: &Options,
    ) -> Result<Self> {
        let (id, about) = (format!("wgpu:{index}"), Adapter::describe(index, adapter));
        let gpu = Gpu::open(id.clone(), adapter, path.features(), options.max_binding_bytes)?;
        let caps = Caps {
            id,
            name: format!("{} ({})", about.name, about.backend),
            path: path.to_string(),
            memory_bytes: None,
            is_discrete: about.discrete,
            max_tensor_bytes: gpu.max_binding_bytes,
            max_cache_bytes: tensor::max_sharded_bytes(&gpu, 2),
            rounds_to_int8: false,
            rounds_to_fp8: false,
            batch_invariant: options.deterministic,
            kernels_by_phase: true,
            steps_in_flight: SLOTS,
            row_cost: 0.25,
            step_images: 32,
            half_images: false,
            step_tokens: if about.discrete && gpu.max_binding_bytes >= 1 << 30 {
                2048
            } else {
                256
            },
        };
        let pipelines = Pipelines::new(&gpu, &adapter.get_info(), options);
        let submission_flops = match (about.discrete, path.matrices) {
            (true, Some(_)) => 1600 << 30,
            (true, None) => 400 << 30,
            (false, _) => 40 << 30,
        };
        Ok(Self {
            gpu: Arc::new(gpu),
            pipelines: Arc::new(pipelines),
            path,
            software: about.software,
            has_packed_dots: adapter.get_info().backend != wgpu::Backend::Metal,
            narrowest_subgroup: adapter.get_info().subgroup_min_size.max(4) as usize,
            multiprocessors: crate::matrix_units::multiprocessors(adapter),
            falls_back: false,
            submission_flops,
            uploads: Arc::default(),
            caps,
        })
    }

    /// The same device, with a lesser family of kernels.
    pub(crate) fn held_to(&self, path: Path) -> Self {
        Self { path, caps: Caps { path: path.to_string(), ..self.caps.clone() }, ..self.clone() }
    }

    /// The buffer of a tensor that must fit in one binding.
    pub(crate) fn buffer_of(&self, tensor: &Tensor) -> Result<wgpu::Buffer> {
        let (size, limit) = (tensor.spec().bytes(), self.gpu.max_binding_bytes);
        if size > limit {
            let what = format!("the size in bytes of a tensor on {}", self.gpu.id);
            return Err(Error::TooLarge { what, size, limit });
        }
        self.any_buffer_of(tensor)
    }

    pub(crate) fn any_buffer_of(&self, tensor: &Tensor) -> Result<wgpu::Buffer> {
        self.own(&*tensor.storage()?, || "a tensor".into())
    }

    pub(crate) fn weight_of(&self, weight: &Weight) -> Result<DeviceWeight> {
        self.own(&*weight.storage()?, || format!("weight `{}`", weight.name()))
    }

    pub(crate) fn filter_of(&self, weight: &Weight) -> Result<DeviceFilter> {
        self.own(&*weight.storage()?, || format!("filter `{}`", weight.name()))
    }

    fn own<T: Clone>(&self, on_device: &OnDevice<T>, name: impl Fn() -> String) -> Result<T> {
        let is_ours = Arc::ptr_eq(&on_device.gpu, &self.gpu);
        is_ours.then(|| on_device.content.clone()).ok_or_else(|| Error::WrongDevice(name()))
    }

    pub(crate) fn on_device<T>(&self, content: T) -> OnDevice<T> {
        OnDevice { gpu: Arc::clone(&self.gpu), content }
    }
}

impl Device for Wgpu {
    fn caps(&self) -> &Caps {
        &self.caps
    }

    fn free_memory(&self) -> Option<usize> {
        self.gpu.free_memory()
    }

    fn fallback_paths(&self) -> Result<Vec<Arc<dyn Device>>> {
        let held_to = |path| -> Arc<dyn Device> {
            Arc::new(Self { falls_back: false, ..self.held_to(path) })
        };
        Ok(std::iter::successors(self.path.lesser(), Path::lesser).map(held_to).collect())
    }

    fn load(&self, weight: &Packed) -> Result<Weight> {
        let uploaded = DeviceWeight::load(&self.gpu, weight)?;
        Ok(Weight::new(weight, uploaded.bytes(), self.on_device(uploaded)))
    }

    fn weight_bytes(&self, format: Format, shape: Shape) -> Option<usize> {
        let layout = Layout::new(format, shape.columns);
        let factors = if layout.has_column_factors() { 2 * shape.columns } else { 0 };
        Some(
            shape.stack * (4 * layout.tile_words() * shape.rows.div_ceil(TILE_ROWS) + factors)
                + 4 * layout.grid_words().len(),
        )
    }

    fn stream(
        &self,
        source: &Packed,
        host: Arc<dyn HostWeight>,
    ) -> Result<Option<Arc<dyn StreamedWeight>>> {
        Ok(WgpuStreamedWeight::new(self, source, host).map(|it| Arc::new(it) as _))
    }

    fn load_filter(
        &self,
        weights: &Packed,
        window: ConvWindow,
        precision: Precision,
    ) -> Result<Weight> {
        let taps = DeviceFilter::load(&self.gpu, weights, window, precision)?;
        Ok(Weight::new(weights, taps.weight.bytes(), self.on_device(taps)))
    }

    fn alloc(&self, spec: TensorSpec) -> Result<Tensor> {
        Ok(Tensor::new(spec, self.on_device(tensor::alloc(&self.gpu, spec)?)))
    }

    fn write(&self, tensor: &Tensor, offset: usize, bytes: &[u8]) -> Result<()> {
        tensor.check_range(offset, bytes.len())?;
        self.gpu.write(&self.any_buffer_of(tensor)?, offset, bytes)
    }

    fn read(&self, tensor: &Tensor, offset: usize, bytes: &mut [u8]) -> Result<()> {
        tensor.check_range(offset, bytes.len())?;
        self.gpu.read(&self.any_buffer_of(tensor)?, offset, bytes)
    }

    fn compile(&self, program: &Program, limits: Limits) -> Result<Box<dyn Executable>> {
        Ok(Box::new(WgpuExecutable::new(self.clone(), program.fused(), limits)?))
    }
}
