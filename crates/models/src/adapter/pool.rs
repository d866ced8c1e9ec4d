//! The factors of all adapters for one weight, in the layout of [`LowRank`].

use std::collections::BTreeMap;

use quantmill_graph::{Device, Lora, TensorSpec};
use quantmill_quant::Shape;

use super::Adapter;
use crate::Result;

/// The plan of one weight's pool. Every adapter has a slot in it, at the highest rank of any.
pub struct Pool<'a> {
    pub weight: &'a str,
    adapters: &'a [Adapter],
    shape: Shape,
    rank: usize,
}

impl<'a> Pool<'a> {
    /// One for each weight that any of `adapters` changes.
    pub fn all(adapters: &'a [Adapter]) -> impl Iterator<Item = Self> {
        let mut pools = BTreeMap::new();
        for (weight, terms) in adapters.iter().flat_map(|adapter| &adapter.terms) {
            for term in terms {
                let empty = Self { weight, adapters, shape: term.place.shape, rank: 0 };
                let pool = pools.entry(weight).or_insert(empty);
                pool.rank = pool.rank.max(term.rank.next_multiple_of(Lora::RANK_STEP));
            }
        }
        pools.into_values()
    }

    /// Its size on a device.
    pub fn bytes(&self) -> usize {
        let [down, up] = self.slot_lengths();
        size_of::<f32>() * self.adapters.len() * (down + up)
    }

    /// Makes it resident, one adapter at a time.
    pub fn load(&self, device: &dyn Device) -> Result<Lora> {
        let lengths = self.slot_lengths();
        let [down, up] =
            lengths.map(|len| device.alloc(TensorSpec::floats(self.adapters.len() * len)));
        let pool = Lora { down: down?, up: up?, rank: self.rank };
        for (index, adapter) in self.adapters.iter().enumerate() {
            let [mut down, mut up] = lengths.map(|len| vec![0.0; len]);
            for term in adapter.terms.get(self.weight).into_iter().flatten() {
                term.write(self.rank, &mut down, &mut up)?;
            }
            for (tensor, slot) in [(&pool.down, down), (&pool.up, up)] {
                let bytes: &[u8] = bytemuck::cast_slice(&slot);
                device.write(tensor, index * bytes.len(), bytes)?;
            }
        }
        Ok(pool)
    }

    /// The floats of one adapter's two factors.
    fn slot_lengths(&self) -> [usize; 2] {
        let Shape { stack, rows, columns } = self.shape;
        [columns, rows].map(|width| stack * self.rank * width)
    }
}
