//! What a model costs in memory, traffic and arithmetic, worked out without a device.

use quantmill_graph::{Cache, Limits, Precision};

use crate::adapter::Pool;
use crate::{Blueprint, Config, FeedForward, Layer, Mixture, Part, Usage};

/// The pages in each layer's cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PageCounts {
    /// Of a full layer.
    pub full: usize,
    /// Of a sliding layer.
    pub sliding: usize,
}

impl PageCounts {
    pub(crate) fn of(self, layer: &Layer) -> usize {
        if layer.sliding { self.sliding } else { self.full }
    }
}

impl Config {
    /// The size of each layer's keys, which is also that of its values.
    pub fn cache_tensor_bytes(
        &self,
        pages: PageCounts,
        precision: Precision,
    ) -> impl Iterator<Item = usize> {
        let bytes = move |layer| Cache::spec(self.heads, pages.of(layer), precision).bytes();
        self.layers.iter().map(bytes)
    }

    /// The most floats that one token has in any value within a layer.
    pub fn widest_row(&self) -> usize {
        let inner = self.layers.iter().map(|layer| match layer.feed_forward {
            FeedForward::Dense { width } => width,
            FeedForward::Experts(Mixture { top_k, width, shared, .. }) => {
                (top_k * width.max(self.hidden)).max(shared.map_or(0, |shared| shared.width))
            }
        });
        inner.fold(self.hidden.max(self.query_width()), usize::max)
    }

    /// About how much scratch memory a step within `limits` takes, a back end's own included.
    pub fn scratch_bytes(&self, limits: Limits) -> usize {
        let token = 2 * (self.hidden + self.query_width() + self.key_width() + self.widest_row());
        size_of::<f32>() * (limits.tokens * token + limits.outputs * self.vocabulary)
    }

    /// The positions that a token at `position` attends to, summed over the layers.
    pub fn visible_positions(&self, position: usize) -> usize {
        let window = |layer: &Layer| self.window.filter(|_| layer.sliding).unwrap_or(usize::MAX);
        self.layers.iter().map(|layer| window(layer).min(position + 1)).sum()
    }
}

impl Blueprint {
    /// The size of all weights as they are loaded, those of skills and adapters included.
    pub fn weight_bytes(&self) -> usize {
        let parts = self.parts.iter().chain(self.skills.iter().flat_map(|(_, parts)| parts));
        parts.map(Part::bytes).chain(Pool::all(&self.adapters).map(|pool| pool.bytes())).sum()
    }

    /// The bytes of weights that one step reads, if its tokens use this many experts a layer.
    pub fn bytes_read(&self, distinct_experts: f64) -> f64 {
        let read = |part: &Part| match part.usage {
            Usage::Embedding if !self.config.tied => 0.0,
            Usage::Experts => {
                part.bytes() as f64 * distinct_experts / part.stored.shape.stack as f64
            }
            _ => part.bytes() as f64,
        };
        self.parts.iter().map(read).sum()
    }

    /// The arithmetic of one token's way through the layers, attention included.
    pub fn layer_flops(&self, position: usize) -> usize {
        let top_k = self.config.experts().map_or(0, |(_, top_k)| top_k);
        let weights = self.parts.iter().map(|Part { usage, stored, .. }| match usage {
            Usage::Projection | Usage::Router => stored.shape.weights(),
            Usage::Experts => top_k * stored.shape.rows * stored.shape.columns,
            Usage::Embedding | Usage::Head | Usage::Vector => 0,
        });
        let attention = 2 * self.config.query_width() * self.config.visible_positions(position);
        2 * (weights.sum::<usize>() + attention)
    }
}
