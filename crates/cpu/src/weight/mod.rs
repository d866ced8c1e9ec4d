//! A weight in memory, in the layout of [`quantmill_quant::panels`].

pub mod unpack;

use std::sync::OnceLock;

use quantmill_graph::{Error, HostWeight, Result};
pub use quantmill_quant::panels::{PanelLayout, QuantLayout};
use quantmill_quant::{Packed, Planes, Shape};

use crate::isa::{LANES, Lanes};
use crate::memory::{Arena, Disjoint, HostBuffer};
use crate::thread_pool::ThreadPool;

/// A matrix, or a stack of them, repacked into panels.
pub struct PackedWeight {
    pub shape: Shape,
    pub layout: PanelLayout,
    panel_bytes: usize,
    memory: HostBuffer,
    /// The column factors of each matrix in turn, if the format has them.
    column_factors: Vec<f32>,
    /// For the int16 kernel, the scales of each panel's rows. The first program to need them sets
    /// them.
    pub int16_scales: OnceLock<Vec<Lanes>>,
}

impl PackedWeight {
    pub fn pack(weight: &Packed, arena: &Arena, pool: &ThreadPool) -> Result<Self> {
        let shape = weight.shape();
        let layout = PanelLayout::of(weight.format(), shape.columns);
        if matches!(layout, PanelLayout::Quantised(quant) if unpack::TileKind::of(quant).is_none())
        {
            return Err(Error::Unsupported { device: "cpu".into(), what: format!("{weight:?}") });
        }
        let (count, panel_bytes) = (shape.rows.div_ceil(LANES), layout.panel_bytes(shape.columns));
        let what = format!("weight `{}`", weight.name());
        let mut memory = arena.take(&what, (shape.stack * count).saturating_mul(panel_bytes))?;

        let bytes = Disjoint::new(memory.as_mut_slice());
        pool.run(shape.stack * count, true, &|panels, _| {
            let mut planes = Planes::default();
            for index in panels {
                // SAFETY: each item has a panel of its own.
                let panel = unsafe { bytes.part(index * panel_bytes..(index + 1) * panel_bytes) };
                let (matrix, first) = (index / count, index % count * LANES);
                for lane in 0..LANES.min(shape.rows - first) {
                    let row = matrix * shape.rows + first + lane;
                    layout.pack_row(weight, row, lane, &mut planes, panel);
                }
            }
        });
        let factors = (0..shape.stack).filter_map(|matrix| weight.column_factors(matrix));
        let (column_factors, int16_scales) = (factors.flatten().collect(), OnceLock::new());
        Ok(Self { shape, layout, panel_bytes, memory, column_factors, int16_scales })
    }

    /// Panels in each matrix.
    pub fn count(&self) -> usize {
        self.shape.rows.div_ceil(LANES)
    }

    pub fn panel(&self, matrix: usize, panel: usize) -> &[u8] {
        let start = (matrix * self.count() + panel) * self.panel_bytes;
        &self.memory.as_slice()[start..][..self.panel_bytes]
    }

    pub fn column_factors(&self, matrix: usize) -> Option<&[f32]> {
        self.column_factors.chunks(self.shape.columns).nth(matrix)
    }

    pub fn resident_bytes(&self) -> usize {
        self.memory.len() + size_of_val(self.column_factors.as_slice())
    }
}

impl HostWeight for PackedWeight {
    fn panels(&self) -> &[u8] {
        self.memory.as_slice()
    }

    fn has_own_pages(&self) -> bool {
        self.memory.len() >= Arena::OWN_PAGES_FROM
    }
}
