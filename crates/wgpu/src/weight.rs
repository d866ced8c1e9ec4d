//! A resident weight, in as many pieces as the adapter's bindings need.

use std::ops::Range;

use quantmill_graph::Result;
use quantmill_quant::{Format, Packed, Planes, Shape};
use rayon::prelude::*;
use wgpu::Buffer;

use crate::boost;
use crate::gpu::{COPY_BYTES, Gpu, Use};
use crate::layout::{CHUNK_COLUMNS, Layout, TILE_ROWS, halves};
use crate::shader::Constants;

/// A matrix, or a stack of them.
#[derive(Clone)]
pub struct Matrices {
    pub format: Format,
    pub layout: Layout,
    pub shape: Shape,
    /// The power of two that brings its weights within f16's range, for the matrix units.
    pub boost: f32,
    pub pieces: Vec<Piece>,
}

/// The same rows of every matrix: their tiles, matrix by matrix, then any column factors.
#[derive(Clone)]
pub struct Piece {
    pub buffer: Buffer,
    pub rows: Range<usize>,
}

impl Piece {
    pub fn tiles(&self) -> usize {
        self.rows.len().div_ceil(TILE_ROWS)
    }
}

impl Matrices {
    pub fn load(gpu: &Gpu, weight: &Packed) -> Result<Self> {
        let (shape, name) = (weight.shape(), format!("weight `{}`", weight.name()));
        let layout = Layout::new(weight.format(), shape.columns);
        let factors = column_factors(weight, &layout);
        let (factors, band_bytes) =
            (bytemuck::cast_slice::<_, u8>(&factors), 4 * layout.tile_words() * shape.stack);
        let room = gpu.max_binding_bytes.saturating_sub(factors.len());
        let piece_rows = (room / band_bytes).max(1) * TILE_ROWS;

        let mut bound = 0.0_f32;
        let load_piece = |first: usize| {
            let rows = first..shape.rows.min(first + piece_rows);
            let tile_bytes = rows.len().div_ceil(TILE_ROWS) * band_bytes;
            let buffer = gpu.buffer(&name, tile_bytes + factors.len(), Use::Storage)?;
            let piece = Piece { buffer, rows };
            bound = bound.max(upload_tiles(gpu, weight, &layout, &piece)?);
            gpu.write(&piece.buffer, tile_bytes, factors).map(|()| piece)
        };
        let pieces = (0..shape.rows).step_by(piece_rows).map(load_piece).collect::<Result<_>>()?;
        Ok(Self {
            format: weight.format(),
            layout,
            shape,
            boost: boost::for_weight(weight, bound),
            pieces,
        })
    }

    pub fn bytes(&self) -> usize {
        self.pieces.iter().map(|piece| piece.buffer.size() as usize).sum()
    }

    /// What a kernel needs to know to read one piece.
    pub fn constants(&self, piece: &Piece) -> Constants {
        (self.layout.constants())
            .with("TILES", piece.tiles())
            .with("COLUMNS_AT", self.shape.stack * piece.tiles() * self.layout.tile_words())
            .with("FIRST_ROW", piece.rows.start)
            .with("PIECE_ROWS", piece.rows.len())
    }
}

/// Returns the highest [`boost::row_bound`] of the piece.
fn upload_tiles(gpu: &Gpu, weight: &Packed, layout: &Layout, piece: &Piece) -> Result<f32> {
    let (shape, tile_words) = (weight.shape(), layout.tile_words());
    let (count, batch) = (shape.stack * piece.tiles(), (COPY_BYTES / 4 / tile_words).max(1));
    let mut words = vec![0; count.min(batch) * tile_words];
    let mut bound = 0.0_f32;
    for first in (0..count).step_by(batch) {
        let words = &mut words[..batch.min(count - first) * tile_words];
        let tiles = words.par_chunks_mut(tile_words).zip(first..count);
        let bounds = tiles.map_init(Planes::default, |planes, (tile, index)| {
            let mut bound = 0.0_f32;
            tile.fill(0);
            let (matrix, band) = (index / piece.tiles(), index % piece.tiles());
            for (lane, row) in piece.rows.clone().skip(band * TILE_ROWS).take(TILE_ROWS).enumerate()
            {
                let row = matrix * shape.rows + row;
                layout.pack_row(weight, row, lane, planes, tile);
                bound = bound.max(boost::row_bound(weight, row, planes));
            }
            bound
        });
        bound = bound.max(bounds.reduce(|| 0.0, f32::max));
        gpu.write(&piece.buffer, 4 * first * tile_words, bytemuck::cast_slice(words))?;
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
