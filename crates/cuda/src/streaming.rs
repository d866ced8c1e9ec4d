//! Weights that stay on the host, and are copied to the card for each large step.
//!
//! The host holds a weight once, in the CPU's layout. The copy engine brings it over a piece at a
//! time, and kernels/repack.cu rewrites each piece in this back end's layout. Two lanes take the
//! pieces in turn, so that one copies while the other repacks. Both run beside the step's kernels.

use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use bytemuck::{Pod, Zeroable};
use quantmill_graph::{Error, HostWeight, Result, StreamedWeight, Tensor, Weight};
use quantmill_quant::panels::PanelLayout;
use quantmill_quant::{Codes, Encoding, Float, Format, Packed, Scales, Shape};

use crate::device::DeviceWeight;
use crate::driver::{Address, Buffer, Call, PinnedWeight, Stream};
use crate::kernel::Kernel;
use crate::layout::{Codec, Matrix};
use crate::library::Library;
use crate::repack::MAX_GRID_FACTOR;

/// The most that is copied at once. It takes the bus about half a millisecond.
const PIECE_BYTES: usize = 16 << 20;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Args {
    panels: Address,
    matrices: Address,
    matrix_bytes: u64,
    row_factors_at: u64,
    panel_bytes: u32,
    strip_bytes: u32,
    first_strip: u32,
    strips: u32,
    columns: u32,
    superblock_tiles: u32,
}

/// The lanes of one card, which are made when it first streams a weight.
#[derive(Default)]
pub struct Lanes(Mutex<Vec<Lane>>);

struct Lane {
    stream: Stream,
    piece: Buffer,
}

pub struct CudaStreamedWeight {
    library: Arc<Library>,
    lanes: Arc<Lanes>,
    /// Has its name, format and shape.
    template: Weight,
    kernel: Kernel,
    layout: Matrix,
    /// Pinning is slow, so it waits for the first copy: short prompts never need one.
    pinned: OnceLock<Option<PinnedWeight>>,
    host: Arc<dyn HostWeight>,
}

/// The kernel that repacks a format, unless that has column factors.
pub fn kernel(format: Format) -> Option<Kernel> {
    let codec = Codec::of(format);
    let kind = match codec.encoding {
        Encoding::Float(Float::F32) => "F32",
        Encoding::Float(Float::F16) => "F16",
        Encoding::Float(Float::BF16) => "BF16",
        Encoding::Quantised(Codes::Grid(_), _) => "GRID",
        Encoding::Quantised(_, Scales::Half { .. } | Scales::Block | Scales::PowerOfTwo) => "HALF",
        Encoding::Quantised(_, Scales::Single { .. }) => "SINGLE",
        Encoding::Quantised(_, Scales::Minifloat) => "MINIFLOAT",
        Encoding::Quantised(_, Scales::Nested { .. }) => "NESTED",
        Encoding::Quantised(_, Scales::Grouped { .. }) => "GROUPED",
        Encoding::Fp8 { .. } => "FP8",
        Encoding::Quantised(_, Scales::RowAndColumn) => return None,
    };
    let (groups, scale_bytes) = match PanelLayout::of(format, format.layout().block_weights) {
        PanelLayout::Floats(_) => (1, 0),
        PanelLayout::Fp8 { .. } => (1, 4),
        PanelLayout::Quantised(quant) => (quant.groups(), quant.scale_type() as usize),
    };
    let kernel = (Kernel::new::<Args>("repack", 4).define("KIND", kind))
        .define("GROUPS", groups)
        .define("SCALE_BYTES", scale_bytes)
        .define("LOW_WIDTH", codec.bits[0])
        .define("HIGH_WIDTH", codec.bits[1])
        .define("HAS_OFFSET", codec.has_offset)
        .define("HAS_ZERO_POINTS", codec.has_zero_points)
        .define("IS_E2M1", codec.is_e2m1())
        .define("SCALE_WORDS", codec.scale_words)
        .define("MAX_GRID_FACTOR", MAX_GRID_FACTOR)
        .define("HEADER_WORDS", codec.header_bytes / 4)
        .define("TILE_WORDS", codec.tile_bytes / 4)
        .define("TILES_IN_CHUNK", codec.chunk_tiles);
    Some(kernel)
}

/// The arguments that repack a whole weight, without their two addresses.
fn args(format: Format, shape: Shape, layout: Matrix) -> Args {
    let panels = PanelLayout::of(format, shape.columns);
    Args {
        matrix_bytes: layout.matrix_bytes,
        row_factors_at: layout.row_factors_at,
        panel_bytes: panels.panel_bytes(shape.columns) as u32,
        strip_bytes: layout.strip_bytes,
        strips: layout.strips() as u32,
        columns: shape.columns as u32,
        superblock_tiles: match panels {
            PanelLayout::Floats(_) => 1,
            PanelLayout::Fp8 { block } => block.div_ceil(32) as u32,
            PanelLayout::Quantised(quant) => quant.tiles as u32,
        },
        ..Args::zeroed()
    }
}

impl CudaStreamedWeight {
    /// `None` if such a weight cannot be streamed.
    pub fn new(
        library: &Arc<Library>,
        lanes: &Arc<Lanes>,
        source: &Packed,
        host: Arc<dyn HostWeight>,
    ) -> Option<Self> {
        let (format, shape) = (source.format(), source.shape());
        let panel_bytes = PanelLayout::of(format, shape.columns).panel_bytes(shape.columns);
        if shape.rows.max(shape.columns) > Matrix::MAX_SIDE || panel_bytes > PIECE_BYTES {
            return None;
        }
        let layout = Matrix::new(Codec::of(format), shape);
        let is_whole = host.panels().len() == shape.stack * layout.strips() * panel_bytes;
        Some(Self {
            library: Arc::clone(library),
            lanes: Arc::clone(lanes),
            template: Weight::new(source, shape.stack * layout.matrix_bytes as usize, ()),
            kernel: kernel(format).filter(|_| is_whole)?,
            layout,
            pinned: OnceLock::new(),
            host,
        })
    }

    /// The memory of a buffer, after checking that kernels can put the whole weight there.
    fn memory_of(&self, buffer: &Tensor) -> Result<Arc<Buffer>> {
        buffer.check_range(0, self.buffer_bytes())?;
        let memory = buffer.storage::<Buffer>()?;
        let here = memory.is_in(&self.library.context);
        here.then_some(memory).ok_or_else(|| Error::WrongDevice("a tensor".into()))
    }

    /// A small weight is copied without being pinned, as is any that the driver will not pin.
    fn pin(&self) {
        static WARNING: std::sync::Once = std::sync::Once::new();
        self.pinned.get_or_init(|| {
            let host = Some(Arc::clone(&self.host)).filter(|host| host.has_own_pages())?;
            let warn = |error: &Error| log::warn!("{error}; long prompts will be slower");
            let pinned = PinnedWeight::new(&self.library.context, host);
            pinned.inspect_err(|error| WARNING.call_once(|| warn(error))).ok()
        });
    }
}

impl StreamedWeight for CudaStreamedWeight {
    fn buffer_bytes(&self) -> usize {
        self.template.resident_bytes()
    }

    fn in_buffer(&self, buffer: &Tensor) -> Result<Weight> {
        let buffer = self.memory_of(buffer)?;
        let matrix = Matrix { start: buffer.address(), ..self.layout };
        Ok(self.template.with_storage(DeviceWeight { buffer, matrix }))
    }

    fn warm_up(&self) -> Result<()> {
        self.pin();
        self.library.load([&self.kernel].into_iter()).map(drop)
    }

    fn start_copy(&self, buffer: &Tensor) -> Result<()> {
        self.pin();
        let (context, memory) = (&self.library.context, self.memory_of(buffer)?);
        let functions = self.library.load([&self.kernel].into_iter())?;
        let mut lanes = self.lanes.0.lock().unwrap_or_else(PoisonError::into_inner);
        while lanes.len() < 2 {
            let piece = Buffer::new(context, "a piece of a streamed weight", PIECE_BYTES)?;
            lanes.push(Lane { stream: Stream::new(context)?, piece });
        }
        let whole = args(self.template.format(), self.template.shape(), self.layout);
        let panel_bytes = whole.panel_bytes as usize;
        let piece_panels = PIECE_BYTES / panel_bytes;
        for (index, piece) in self.host.panels().chunks(piece_panels * panel_bytes).enumerate() {
            lanes.rotate_left(1);
            let Lane { stream, piece: panels } = &lanes[0];
            let first_strip = (index * piece_panels) as u32;
            let args =
                Args { panels: panels.address(), matrices: memory.address(), first_strip, ..whole };
            let call = Call {
                function: &functions[&self.kernel],
                grid: [piece.len() / panel_bytes, 1, 1],
                threads: self.kernel.threads,
                shared_bytes: 0,
                args: bytemuck::bytes_of(&args),
                overlap: false,
            };
            // SAFETY: the panels never change, and `drop` waits before it lets go of them. The
            // kernel stays within the piece and the buffer, whose sizes have been checked. The
            // driver waits for it before it frees either.
            unsafe { stream.copy_to(panels, piece).and_then(|()| stream.run(&call))? };
        }
        Ok(())
    }

    fn wait(&self) -> Result<()> {
        let lanes = self.lanes.0.lock().unwrap_or_else(PoisonError::into_inner);
        lanes.iter().try_for_each(|lane| lane.stream.synchronise())
    }
}

impl Drop for CudaStreamedWeight {
    fn drop(&mut self) {
        // An error means that no copy is running any more.
        _ = self.wait();
    }
}
