//! Weights that stay on the host, and are copied to the device for each large step.
//!
//! They are copied as they are, and `panels.wgsl` reads the host's layout. All cores fill a mapped
//! buffer with one piece, while the device copies the piece before it or runs a step.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, PoisonError};

use quantmill_graph::{HostWeight, Result, StreamedWeight, Tensor, Weight};
use quantmill_quant::{Packed, Planes};
use rayon::prelude::*;
use wgpu::{Buffer, MapMode, SubmissionIndex};

use crate::gpu::{COPY_BYTES, Gpu, Use};
use crate::layout::Layout;
use crate::weight::{DeviceWeight, Shard};
use crate::{Wgpu, prescale};

/// How many pieces may be on their way at once.
const PIECES: usize = 3;

/// What one thread copies at a time.
const RUN_BYTES: usize = 512 << 10;

/// The buffers that pieces pass through, each with the submission that last read it, oldest first.
#[derive(Default)]
pub struct Uploads(Mutex<VecDeque<(Buffer, SubmissionIndex)>>);

pub struct WgpuStreamedWeight {
    device: Wgpu,
    /// Has its name, format and shape.
    template: Weight,
    layout: Layout,
    prescale: f32,
    host: Arc<dyn HostWeight>,
}

impl WgpuStreamedWeight {
    /// `None` if it has column factors, or is larger than a storage binding.
    pub fn new(device: &Wgpu, source: &Packed, host: Arc<dyn HostWeight>) -> Option<Self> {
        let (shape, layout) =
            (source.shape(), Layout::of_panels(source.format(), source.shape().columns));
        let bytes = host.panels().len() + 4 * layout.grid_words().len();
        if layout.has_column_factors() || bytes > device.gpu.max_binding_bytes {
            return None;
        }
        let rows = (0..shape.stack * shape.rows).into_par_iter();
        let bounds = rows.map_init(Planes::default, |planes, row| {
            source.split_row(row, planes);
            prescale::row_bound(source, row, planes)
        });
        let prescale = prescale::for_weight(source, bounds.reduce(|| 0.0, f32::max));
        let template = Weight::new(source, bytes, ());
        Some(Self { device: device.clone(), template, layout, prescale, host })
    }

    fn memory_of(&self, buffer: &Tensor) -> Result<Buffer> {
        buffer.check_range(0, self.buffer_bytes())?;
        self.device.buffer_of(buffer)
    }
}

impl StreamedWeight for WgpuStreamedWeight {
    fn buffer_bytes(&self) -> usize {
        self.template.resident_bytes()
    }

    fn in_buffer(&self, buffer: &Tensor) -> Result<Weight> {
        let (format, shape) = (self.template.format(), self.template.shape());
        let shards = vec![Shard { buffer: self.memory_of(buffer)?, rows: 0..shape.rows }];
        let weight =
            DeviceWeight { format, layout: self.layout, shape, prescale: self.prescale, shards };
        Ok(self.template.with_storage(self.device.on_device(weight)))
    }

    fn start_copy(&self, buffer: &Tensor) -> Result<()> {
        let (gpu, target) = (&*self.device.gpu, self.memory_of(buffer)?);
        let piece_bytes = COPY_BYTES.min(gpu.max_binding_bytes);
        let mut uploads = self.device.uploads.0.lock().unwrap_or_else(PoisonError::into_inner);
        gpu.guard("a piece of a streamed weight", piece_bytes, || {
            for (index, piece) in self.host.panels().chunks(piece_bytes).enumerate() {
                let reused = (uploads.len() == PIECES).then(|| uploads.pop_front()).flatten();
                let (upload, last_read) = match reused {
                    Some(reused) => reused,
                    None => (gpu.buffer("a piece", piece_bytes, Use::Upload)?, gpu.submit(None)?),
                };
                gpu.map_as(MapMode::Write, last_read, [&upload])?;
                fill(gpu, &upload, piece)?;
                let (mut encoder, at) = (gpu.encoder(), (index * piece_bytes) as u64);
                encoder.copy_buffer_to_buffer(&upload, 0, &target, at, piece.len() as u64);
                uploads.push_back((upload, gpu.submit(Some(encoder.finish()))?));
            }
            let (grid, end) = (self.layout.grid_words(), self.host.panels().len() as u64);
            gpu.queue.write_buffer(&target, end, bytemuck::cast_slice(&grid));
            Ok(())
        })
    }

    /// The queue runs the copies before any later step.
    fn wait(&self) -> Result<()> {
        Ok(())
    }
}

/// Copies `bytes` to the start of a mapped buffer, and unmaps it.
fn fill(gpu: &Gpu, mapped: &Buffer, bytes: &[u8]) -> Result<()> {
    let mut view = mapped.get_mapped_range_mut(..).map_err(|error| gpu.failed(error))?;
    let (mut rest, mut runs) = (view.slice(..), vec![]);
    for run in bytes.chunks(RUN_BYTES) {
        let place;
        (place, rest) = rest.split_at(run.len());
        runs.push((place, run));
    }
    runs.into_par_iter().for_each(|(mut place, run)| place.copy_from_slice(run));
    drop(view);
    mapped.unmap();
    Ok(())
}
