//! A weight in device memory, sharded by rows if it is larger than the largest storage binding.

use std::ops::Range;

use quantmill_graph::Result;
use quantmill_quant::{Format, Packed, Planes, Shape};
use rayon::prelude::*;
use wgpu::Buffer;

use crate::gpu::{COPY_BYTES, Gpu, Use};
use crate::layout::{CHUNK_COLUMNS, Layout, TILE_ROWS};
use crate::prescale;
use crate::repack::halves;
use crate::shader::Constants;

/// A matrix, or a stack of them with one per expert.
#[derive(Clone)]
pub struct DeviceWeight {
    pub format: Format,
    pub layout: Layout,
    pub shape: Shape,
    /// The power of two that brings its weights within f16's range, for the matrix units.
    pub prescale: f32,
    pub shards: Vec<Shard>,
}

/// A range of rows of every matrix, in one buffer: their tiles, matrix by matrix, then any column
/// factors or grid.
#[derive(Clone)]
pub struct Shard {
    pub buffer: Buffer,
    pub rows: Range<usize>,
}

impl Shard {
    pub fn tiles(&self) -> usize {
        self.rows.len().div_ceil(TILE_ROWS)
    }
}

impl DeviceWeight {
    pub fn load(gpu: &Gpu, weight: &Packed) -> Result<Self> {
        let (shape, name) = (weight.shape(), format!("weight `{}`", weight.name()));
        let layout = Layout::new(weight.format(), shape.columns);
        let factors = [column_factors(weight, &layout), layout.grid_words()].concat();
        let (factors, band_bytes) =
            (bytemuck::cast_slice::<_, u8>(&factors), 4 * layout.tile_words() * shape.stack);
        let room = gpu.max_binding_bytes.saturating_sub(factors.len());
        let shard_rows = (room / band_bytes).max(1) * TILE_ROWS;

        let mut bound = 0.0_f32;
        let load_shard = |first: usize| {
            let rows = first..shape.rows.min(first + shard_rows);
            let tile_bytes = rows.len().div_ceil(TILE_ROWS) * band_bytes;
            let buffer = gpu.buffer(&name, tile_bytes + factors.len(), Use::Storage)?;
            let shard = Shard { buffer, rows };
            bound = bound.max(upload_tiles(gpu, weight, &layout, &shard)?);
            gpu.write(&shard.buffer, tile_bytes, factors).map(|()| shard)
        };
        let shards = (0..shape.rows).step_by(shard_rows).map(load_shard).collect::<Result<_>>()?;
        Ok(Self {
            format: weight.format(),
            layout,
            shape,
            prescale: prescale::for_weight(weight, bound),
            shards,
        })
    }

    pub fn bytes(&self) -> usize {
        self.shards.iter().map(|shard| shard.buffer.size() as usize).sum()
    }

    /// The constants with which a kernel reads one shard.
    pub fn constants(&self, shard: &Shard) -> Constants {
        (self.layout.constants())
            .with("TILES", shard.tiles())
            .with("COLUMNS_AT", self.shape.stack * shard.tiles() * self.layout.tile_words())
            .with("FIRST_ROW", shard.rows.start)
            .with("SHARD_ROWS", shard.rows.len())
    }
}

/// Packs and uploads a shard's tiles, and returns the highest [`prescale::row_bound`] among its
/// rows.
fn upload_tiles(gpu: &Gpu, weight: &Packed, layout: &Layout, shard: &Shard) -> Result<f32> {
    let (shape, tile_words) = (weight.shape(), layout.tile_words());
    let (count, batch) = (shape.stack * shard.tiles(), (COPY_BYTES / 4 / tile_words).max(1));
    let mut words = vec![0; count.min(batch) * tile_words];
    let mut bound = 0.0_f32;
    for first in (0..count).step_by(batch) {
        let words = &mut words[..batch.min(count - first) * tile_words];
        let tiles = words.par_chunks_mut(tile_words).zip(first..count);
        let bounds = tiles.map_init(Planes::default, |planes, (tile, index)| {
            let mut bound = 0.0_f32;
            tile.fill(0);
            let (matrix, band) = (index / shard.tiles(), index % shard.tiles());
            for (lane, row) in shard.rows.clone().skip(band * TILE_ROWS).take(TILE_ROWS).enumerate()
            {
                let row = matrix * shape.rows + row;
                layout.pack_row(weight, row, lane, planes, tile);
                bound = bound.max(prescale::row_bound(weight, row, planes));
            }
            bound
        });
        bound = bound.max(bounds.reduce(|| 0.0, f32::max));
        gpu.write(&shard.buffer, 4 * first * tile_words, bytemuck::cast_slice(words))?;
    }
    Ok(bound)
}

/// Pairs of f16, padded to whole chunks for each matrix.
fn column_factors(weight: &Packed, layout: &Layout) -> Vec<u32> {
    let matrices = (0..weight.shape().stack).filter_map(|matrix| weight.column_factors(matrix));
    let padded = matrices.flat_map(|factors| {
        factors.chain(std::iter::repeat(0.0)).take(layout.chunks * CHUNK_COLUMNS)
    });
    padded.collect::<Vec<_>>().as_chunks().0.iter().copied().map(halves).collect()
}
