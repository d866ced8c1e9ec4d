//! The factors of all adapters for one weight, in the layout of [`Lora`].

use std::collections::BTreeMap;
use std::iter::repeat_n;

use quantmill_graph::{Device, Lora, TensorSpec};
use quantmill_quant::Shape;

use super::Adapter;
use crate::Result;

/// The layout of one weight's pool. Every adapter has a slot in it, padded to the highest rank
/// among them.
pub struct LoraPool<'a> {
    pub weight: &'a str,
    adapters: &'a [Adapter],
    shape: Shape,
    rank: usize,
}

impl<'a> LoraPool<'a> {
    /// One for each weight that any of `adapters` changes.
    pub fn all(adapters: &'a [Adapter]) -> impl Iterator<Item = Self> {
        let mut pools = BTreeMap::new();
        for (weight, deltas) in adapters.iter().flat_map(|adapter| &adapter.deltas) {
            for delta in deltas {
                let empty = Self { weight, adapters, shape: delta.target.shape, rank: 0 };
                let pool = pools.entry(weight).or_insert(empty);
                pool.rank = pool.rank.max(delta.rank.next_multiple_of(Lora::RANK_STEP));
            }
        }
        pools.into_values()
    }

    /// Its size on a device.
    pub fn bytes(&self) -> usize {
        let [down, up] = self.slot_lengths();
        size_of::<f32>() * self.adapters.len() * (down + up)
    }

    /// Uploads it, one adapter at a time. `column_order` is that of its weight.
    pub fn load(&self, device: &dyn Device, column_order: Option<&[u32]>) -> Result<Lora> {
        let lengths = self.slot_lengths();
        let [down, up] =
            lengths.map(|len| device.alloc(TensorSpec::floats(self.adapters.len() * len)));
        let pool = Lora { down: down?, up: up?, rank: self.rank };
        for (index, adapter) in self.adapters.iter().enumerate() {
            let [mut down, mut up] = lengths.map(|len| vec![0.0; len]);
            for delta in adapter.deltas.get(self.weight).into_iter().flatten() {
                delta.write(self.rank, &mut down, &mut up)?;
            }
            if let Some(orders) = column_order {
                let columns = self.shape.columns;
                let orders = orders.chunks(columns).flat_map(|order| repeat_n(order, self.rank));
                down = (down.chunks(columns).zip(orders))
                    .flat_map(|(vector, order)| order.iter().map(|&from| vector[from as usize]))
                    .collect();
            }
            for (tensor, slot) in [(&pool.down, down), (&pool.up, up)] {
                let bytes: &[u8] = bytemuck::cast_slice(&slot);
                device.write(tensor, index * bytes.len(), bytes)?;
            }
        }
        Ok(pool)
    }

    /// The lengths of one adapter's down and up factors, in floats.
    fn slot_lengths(&self) -> [usize; 2] {
        let Shape { stack, rows, columns } = self.shape;
        [columns, rows].map(|width| stack * self.rank * width)
    }
}
