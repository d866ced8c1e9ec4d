//! One step of a tower: its limits, its program, and the batch and inputs for some tiles.

use std::sync::Arc;

use quantmill_graph::{
    AXES, Batch, Bindings, CacheType, Caps, Device, Executable, KvCache, Limits, OutputRow,
    Precision, Result, Rows, TensorSpec,
};
use quantmill_pictures::image::RgbImage;

use super::Tower;
use super::network::{CACHE, COLUMN_AXIS, INDEX_AXIS, ROW_AXIS};

/// The most tiles in one step.
const MAX_TILES: usize = 32;

/// A tower whose weights are on a device. Clones share them.
#[derive(Clone)]
pub struct LoadedTower {
    /// What it computes.
    pub tower: Arc<Tower>,
    bindings: Bindings,
    /// The values of its table of positions, if the host resizes one.
    positions: Arc<[f32]>,
}

impl Tower {
    /// The limits of a step that has room for a tile of this many cells. Small tiles share a step.
    pub fn limits(&self, cells: usize, caps: &Caps) -> Limits {
        let per_cell = self.processor.merge.pow(2);
        // A tower is narrower than the decoders that `step_tokens` suits.
        let outputs = cells.max(4 * caps.step_tokens / per_cell.max(8));
        let tokens = outputs * per_cell;
        Limits { tokens, sequences: MAX_TILES, outputs, images: 0, context: tokens }
    }

    /// Those for its largest tile, or for the largest that the device's tensors can hold.
    pub fn largest_limits(&self, caps: &Caps) -> Limits {
        let row_bytes = size_of::<f32>() * self.program.widest_row(Rows::Tokens);
        let fitting = caps.max_tensor_bytes / row_bytes / self.processor.merge.pow(2);
        self.limits(self.processor.most_cells().min(fitting), caps)
    }

    /// The memory of the KV cache and the scratch, for steps within `limits`.
    pub fn working_bytes(&self, limits: Limits, precision: Precision) -> Result<usize> {
        let cache = self.cache_spec(limits, precision).map_or(0, TensorSpec::bytes);
        Ok(self.program.scratch_bytes(limits)?.saturating_add(cache.saturating_mul(2)))
    }

    /// How many rows it makes of each cell: one for the decoder's input, then DeepStack's.
    pub fn outputs(&self) -> usize {
        self.program.outputs().len()
    }

    fn cache_spec(&self, limits: Limits, precision: Precision) -> Option<TensorSpec> {
        let element = KvCache::element_for(CacheType::F16, precision);
        let heads = self.program.attention_ops().next()?.layer.heads;
        Some(KvCache::spec(heads, limits.scratch_pages(), element))
    }
}

impl LoadedTower {
    pub(super) fn new(
        tower: Arc<Tower>,
        device: &dyn Device,
        mut bindings: Bindings,
        positions: Vec<f32>,
    ) -> Result<Self> {
        for (name, values) in &tower.constants {
            bindings.tensors.insert(name.clone(), device.upload(values)?);
        }
        Ok(Self { tower, bindings, positions: positions.into() })
    }

    /// Allocates a KV cache, and compiles the tower for steps within `limits`.
    pub fn compile(
        &self,
        device: &dyn Device,
        limits: Limits,
        precision: Precision,
    ) -> Result<Box<dyn Executable>> {
        let mut bindings = self.bindings.clone();
        if let Some(spec) = self.tower.cache_spec(limits, precision) {
            for name in CACHE {
                bindings.tensors.insert(name.into(), device.alloc(spec)?);
            }
        }
        device.compile(&self.tower.program.bind(&bindings, precision)?, limits)
    }

    /// Runs one step. Each of the executable's outputs then has a row for each cell of each tile.
    pub fn run(&self, executable: &mut dyn Executable, tiles: &[&RgbImage]) -> Result<()> {
        let (processor, per_cell) = (&self.tower.processor, self.tower.processor.merge.pow(2));
        let (mut batch, mut samples, mut positions) = (Batch::default(), vec![], vec![]);
        for tile in tiles {
            let grid = [tile.height(), tile.width()].map(|side| side as usize / processor.patch);
            let rows = batch.push_bidirectional(std::iter::repeat_n(0, grid[0] * grid[1]));
            batch.set_coordinates(processor.patches(tile).map(|[row, column]| {
                let mut coordinates = [0; AXES];
                (coordinates[ROW_AXIS], coordinates[COLUMN_AXIS]) = (row, column);
                coordinates[INDEX_AXIS] = row * grid[1] + column;
                coordinates.map(|it| it as u32)
            }));
            let cell = |row| OutputRow { row, pooled: per_cell, ..OutputRow::default() };
            batch.outputs.extend(rows.step_by(per_cell).map(cell));
            processor.write_patches(tile, &mut samples);
            if let Some(table) = &self.tower.position_table {
                let width = table.shape().columns;
                processor
                    .patches(tile)
                    .for_each(|at| self.position(at, grid, width, &mut positions));
            }
        }
        executable.run(&batch, &[&samples[..], &positions][..self.tower.program.inputs().len()])
    }

    /// Appends the row for one patch of a grid: the table, resized bilinearly with corners aligned.
    fn position(&self, patch: [usize; 2], grid: [usize; 2], width: usize, out: &mut Vec<f32>) {
        let side = (self.positions.len() / width).isqrt();
        let [rows, columns] = [0, 1].map(|axis| {
            let place = (patch[axis] * (side - 1)) as f32 / (grid[axis] - 1).max(1) as f32;
            [(place as usize, 1.0 - place.fract()), (place.ceil() as usize, place.fract())]
        });
        let start = out.len();
        out.resize(start + width, 0.0);
        for (row, row_weight) in rows {
            for (column, column_weight) in columns {
                let corner = &self.positions[(row * side + column) * width..];
                for (sum, value) in out[start..].iter_mut().zip(corner) {
                    *sum += row_weight * column_weight * value;
                }
            }
        }
    }
}
