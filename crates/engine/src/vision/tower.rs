//! Runs a vision tower for the steps that need its rows, and keeps those on the host.

use std::collections::HashMap;
use std::sync::Arc;

use quantmill_graph::{Device, Executable, Limits, Precision};
use quantmill_models::vision::LoadedTower;

use super::Tile;
use crate::{CacheScope, Result, Scheduler};

/// The rows of the tiles that were used last are kept up to this size.
const CACHE_BYTES: usize = 512 << 20;

/// A hit shows in a request's latency, so clients share no rows, just as they share no pages.
type Key = (CacheScope, [u8; 32]);

pub struct CachedTower {
    loaded: LoadedTower,
    device: Arc<dyn Device>,
    precision: Precision,
    /// For the largest tile so far, since scratch for the largest possible can take a gigabyte.
    compiled: Option<(Limits, Box<dyn Executable>)>,
    cache: HashMap<Key, Encoded>,
    /// Counts the steps that have had pictures.
    clock: u64,
    /// The decoder's inputs for its last step.
    inputs: Vec<Vec<f32>>,
    /// How many tiles the tower has run on.
    pub encoded_tiles: u64,
}

struct Encoded {
    /// The tile's rows of each output of the tower.
    outputs: Vec<Vec<f32>>,
    last_use: u64,
}

impl CachedTower {
    pub fn new(loaded: LoadedTower, device: Arc<dyn Device>, precision: Precision) -> Self {
        let (inputs, cache) = (vec![vec![]; loaded.tower.outputs()], HashMap::new());
        Self {
            loaded,
            device,
            precision,
            compiled: None,
            cache,
            clock: 0,
            inputs,
            encoded_tiles: 0,
        }
    }

    /// Compiles the kernels for the largest tile.
    pub fn warm_up(&mut self) -> Result<()> {
        let cells = self.loaded.tower.largest_limits(self.device.caps()).outputs;
        Ok(self.executable_for(cells)?.1.warm_up()?)
    }

    /// The decoder's inputs for the step that was planned last.
    pub fn inputs(&mut self, plan: &Scheduler) -> Result<Vec<&[f32]>> {
        self.inputs.iter_mut().for_each(Vec::clear);
        if !plan.last_planned().patches.is_empty() {
            let rows = Vec::from_iter(plan.planned_picture_rows());
            self.encode_missing(rows.iter().map(|&(scope, tile, _)| ((scope, tile.digest), tile)))?;
            for (scope, tile, rows) in rows {
                let outputs = &self.cache[&(scope, tile.digest)].outputs;
                for (input, output) in self.inputs.iter_mut().zip(outputs) {
                    let width = output.len() / tile.rows();
                    input.extend_from_slice(&output[rows.start * width..rows.end * width]);
                }
            }
            self.evict();
        }
        Ok(self.inputs.iter().map(Vec::as_slice).collect())
    }

    fn encode_missing<'a>(&mut self, tiles: impl Iterator<Item = (Key, &'a Tile)>) -> Result<()> {
        self.clock += 1;
        let mut missing: Vec<(Key, &Tile)> = vec![];
        for (key, tile) in tiles {
            match self.cache.get_mut(&key) {
                Some(encoded) => encoded.last_use = self.clock,
                None if missing.iter().any(|&(other, _)| other == key) => {}
                None => missing.push((key, tile)),
            }
        }
        while let Some((_, first)) = missing.first() {
            let limits = self.executable_for(first.rows())?.0;
            let mut cells = 0;
            let fitting = missing.iter().take(limits.sequences).take_while(|(_, tile)| {
                cells += tile.rows();
                cells <= limits.outputs
            });
            let later = missing.split_off(fitting.count());
            self.encode(&std::mem::replace(&mut missing, later))?;
        }
        Ok(())
    }

    /// Runs one step of the executable that has been compiled.
    fn encode(&mut self, tiles: &[(Key, &Tile)]) -> Result<()> {
        let (_, executable) = self.compiled.as_mut().expect("the step was sized by its limits");
        self.loaded
            .run(executable.as_mut(), &Vec::from_iter(tiles.iter().map(|it| &it.1.pixels)))?;
        let cells: usize = tiles.iter().map(|(_, tile)| tile.rows()).sum();
        let (width, mut start) = (executable.floats(0).len() / cells, 0);
        for &(key, tile) in tiles {
            let floats = start..start + tile.rows() * width;
            start = floats.end;
            let output = |index| executable.floats(index)[floats.clone()].to_vec();
            let outputs = (0..self.inputs.len()).map(output).collect();
            self.cache.insert(key, Encoded { outputs, last_use: self.clock });
        }
        self.encoded_tiles += tiles.len() as u64;
        Ok(())
    }

    fn executable_for(&mut self, cells: usize) -> Result<&mut (Limits, Box<dyn Executable>)> {
        // The old scratch goes before the new is allocated.
        let compiled = match self.compiled.take().filter(|(limits, _)| cells <= limits.outputs) {
            Some(compiled) => compiled,
            None => {
                let (tower, caps) = (&self.loaded.tower, self.device.caps());
                let rounded = cells.next_power_of_two().min(tower.largest_limits(caps).outputs);
                let limits = tower.limits(rounded.max(cells), caps);
                (limits, self.loaded.compile(self.device.as_ref(), limits, self.precision)?)
            }
        };
        Ok(self.compiled.insert(compiled))
    }

    /// Drops the rows that were used longest ago. Those of the last two steps stay whatever their
    /// size, since a prefill may be partway through them.
    fn evict(&mut self) {
        let bytes =
            |it: &Encoded| it.outputs.iter().map(|rows| size_of_val(&rows[..])).sum::<usize>();
        let mut total: usize = self.cache.values().map(bytes).sum();
        while total > CACHE_BYTES
            && let Some((&key, oldest)) = self.cache.iter().min_by_key(|(_, it)| it.last_use)
            && oldest.last_use + 1 < self.clock
        {
            total -= bytes(oldest);
            self.cache.remove(&key);
        }
    }
}
