//! A CUDA card as a [`Device`].

use std::path::PathBuf;
use std::sync::Arc;

use quantmill_graph::{
    Caps, ConvWindow, Device, Error, Executable, HostWeight, Limits, Precision, Program, Result,
    StreamedWeight, Tensor, TensorSpec, Weight,
};
use quantmill_quant::{Format, Packed, Shape};
use rayon::prelude::*;

use crate::driver::{self, Buffer, Context, Stream};
use crate::executable::{CudaExecutable, SLOTS};
use crate::hardware::Hardware;
use crate::layout::{Codec, Matrix, STRIP_ROWS};
use crate::library::Library;
use crate::nvrtc::Nvrtc;
use crate::ops;
use crate::repack::{self, Slab};
use crate::streaming::{CudaStreamedWeight, Lanes};

/// How much of a weight one thread repacks and uploads at a time. It stays in that core's cache.
const SLAB_BYTES: usize = 512 << 10;

/// The driver rounds an allocation of more than half of this up to a multiple of it.
const PAGE_BYTES: usize = 2 << 20;

/// Where to find the compiler and to keep what it makes.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Compiled kernels are kept under this folder. Without one, every start compiles them.
    pub cache_dir: Option<PathBuf>,
    /// Toolkit, conda or Python prefixes, or plain folders, to search for NVRTC before the system.
    pub nvrtc_roots: Vec<PathBuf>,
    /// Whether to be [`Caps::batch_invariant`], at some cost in speed.
    pub deterministic: bool,
}

/// An NVIDIA card, from Ampere on.
#[derive(Clone)]
pub struct Cuda {
    caps: Caps,
    lanes: Arc<Lanes>,
    library: Arc<Library>,
    /// The steps of all its executables run here, in the order of submission.
    stream: Arc<Stream>,
}

/// What a [`Weight`] of this back end holds.
pub struct DeviceWeight {
    pub buffer: Arc<Buffer>,
    pub matrix: Matrix,
}

impl Cuda {
    /// How many cards the driver lists.
    pub fn count() -> Result<usize> {
        driver::device_count()
    }

    /// Opens a card.
    pub fn open(index: usize, options: &Options) -> Result<Self> {
        let context = Context::open(index)?;
        let name = context.name()?;
        let hardware = Hardware { deterministic: options.deterministic, ..context.hardware()? };
        let unavailable = |reason| Error::Unavailable { device: context.id.clone(), reason };
        if hardware.architecture < Hardware::OLDEST {
            let target = hardware.target();
            return Err(unavailable(format!("{name} ({target}) is older than Ampere; use wgpu")));
        }
        let newest = driver::cuda_version() / 1000;
        let nvrtc = Nvrtc::find(&options.nvrtc_roots, newest, hardware.architecture)
            .map_err(unavailable)?;
        let hardware = hardware.with_compiler(nvrtc.version);
        let memory_bytes = context.memory()?.1;
        let caps = Caps {
            id: context.id.clone(),
            name,
            path: hardware.path().into(),
            memory_bytes: Some(memory_bytes),
            is_discrete: true,
            max_tensor_bytes: memory_bytes,
            max_cache_bytes: memory_bytes,
            rounds_to_int8: false,
            rounds_to_fp8: hardware.has_fp8(),
            batch_invariant: options.deterministic,
            kernels_by_phase: false,
            step_tokens: 2048,
            steps_in_flight: SLOTS,
            row_cost: 0.06,
            step_images: 32,
            half_images: true,
        };
        let stream = Arc::new(Stream::new(&context)?);
        let library = Library::new(context, hardware, nvrtc, options.cache_dir.as_deref());
        Ok(Self { caps, lanes: Arc::default(), library: Arc::new(library), stream })
    }

    /// Repacks and uploads a weight. `codec` is that of its format or, for floats, of any float
    /// format.
    fn upload(&self, weight: &Packed, codec: Codec) -> Result<DeviceWeight> {
        let (shape, name) = (weight.shape(), format!("weight `{}`", weight.name()));
        let (size, limit) = (shape.rows.max(shape.columns), Matrix::MAX_SIDE);
        if size > limit {
            return Err(Error::TooLarge {
                what: format!("the longer side of {name}"),
                size,
                limit,
            });
        }
        let layout = Matrix::new(codec, shape);
        let (matrix_bytes, strip_bytes) =
            (layout.matrix_bytes as usize, layout.strip_bytes as usize);
        let buffer = Buffer::new(&self.library.context, &name, shape.stack * matrix_bytes)?;
        buffer.fill(0)?;

        let (strips, slab_strips) = (layout.strips(), SLAB_BYTES.div_ceil(strip_bytes));
        let slabs = strips.div_ceil(slab_strips);
        (0..shape.stack * slabs).into_par_iter().try_for_each_init(
            Slab::default,
            |slab, index| {
                let (matrix, first) = (index / slabs, index % slabs * slab_strips);
                let write =
                    |at: usize, bytes: &[u8]| buffer.write(matrix * matrix_bytes + at, bytes);
                slab.fill(weight, codec, layout, matrix, first..strips.min(first + slab_strips));
                write(first * strip_bytes, bytemuck::cast_slice(&slab.words))?;
                let row_factors_at = layout.row_factors_at as usize + 4 * STRIP_ROWS * first;
                write(row_factors_at, bytemuck::cast_slice(&slab.row_factors))?;
                match (first == 0).then(|| repack::column_factors(weight, matrix)).flatten() {
                    Some(factors) => {
                        write(layout.column_factors_at as usize, bytemuck::cast_slice(&factors))
                    }
                    None => Ok(()),
                }
            },
        )?;
        let matrix = Matrix { start: buffer.address(), ..layout };
        Ok(DeviceWeight { buffer: Arc::new(buffer), matrix })
    }
}

impl Device for Cuda {
    fn caps(&self) -> &Caps {
        &self.caps
    }

    fn free_memory(&self) -> Option<usize> {
        self.library.context.memory().ok().map(|(free, _)| free)
    }

    fn fallback_paths(&self) -> Result<Vec<Arc<dyn Device>>> {
        if !self.library.hardware.wgmma {
            return Ok(vec![]);
        }
        let hardware = self.library.hardware.plainest();
        let (path, rounds_to_fp8) = (hardware.path().into(), hardware.has_fp8());
        let caps = Caps { path, rounds_to_fp8, ..self.caps.clone() };
        let library = Arc::new(self.library.retargeted(hardware));
        Ok(vec![Arc::new(Self { caps, library, ..self.clone() })])
    }

    fn load(&self, weight: &Packed) -> Result<Weight> {
        let uploaded = self.upload(weight, Codec::of(weight.format()))?;
        Ok(Weight::new(weight, uploaded.buffer.bytes(), uploaded))
    }

    fn weight_bytes(&self, format: Format, shape: Shape) -> Option<usize> {
        let bytes = shape.stack * Matrix::new(Codec::of(format), shape).matrix_bytes as usize;
        Some(if bytes > PAGE_BYTES / 2 { bytes.next_multiple_of(PAGE_BYTES) } else { bytes })
    }

    fn stream(
        &self,
        source: &Packed,
        host: Arc<dyn HostWeight>,
    ) -> Result<Option<Arc<dyn StreamedWeight>>> {
        let streamed = CudaStreamedWeight::new(&self.library, &self.lanes, source, host);
        Ok(streamed.map(|it| Arc::new(it) as _))
    }

    fn load_filter(
        &self,
        weights: &Packed,
        window: ConvWindow,
        precision: Precision,
    ) -> Result<Weight> {
        let format = if precision == Precision::Exact { Format::F32 } else { Format::F16 };
        let arranged = ops::arrange_filter(weights, window)?;
        let uploaded = self.upload(&arranged, Codec::of_filter(format))?;
        Ok(Weight::new(weights, uploaded.buffer.bytes(), uploaded))
    }

    fn alloc(&self, spec: TensorSpec) -> Result<Tensor> {
        self.caps.check_tensor_size(spec)?;
        let buffer = Buffer::new(&self.library.context, "a tensor", spec.bytes())?;
        buffer.fill(0)?;
        Ok(Tensor::new(spec, buffer))
    }

    fn write(&self, tensor: &Tensor, offset: usize, bytes: &[u8]) -> Result<()> {
        tensor.check_range(offset, bytes.len())?;
        tensor.storage::<Buffer>()?.write(offset, bytes)
    }

    fn read(&self, tensor: &Tensor, offset: usize, bytes: &mut [u8]) -> Result<()> {
        tensor.check_range(offset, bytes.len())?;
        tensor.storage::<Buffer>()?.read(offset, bytes)
    }

    fn compile(&self, program: &Program, limits: Limits) -> Result<Box<dyn Executable>> {
        Ok(Box::new(CudaExecutable::new(
            Arc::clone(&self.library),
            Arc::clone(&self.stream),
            program.fused().with_half_images(),
            limits,
            self.caps.max_tensor_bytes,
        )?))
    }
}
