//! RMS normalisation.

use quantmill_graph::{Norm, Value};

use crate::Result;
use crate::trace::Trace;

/// `scale * (offset + weight) * x / sqrt(mean(x²) + epsilon)`
#[derive(Clone, Copy)]
pub struct RmsNorm {
    pub epsilon: f32,
    /// 1 where a file stores the weight minus 1, as Gemma's checkpoints do.
    pub offset: f32,
    /// A constant factor. It is folded into the weight on loading, so it costs no op.
    pub scale: f32,
}

impl RmsNorm {
    /// Normalises whole rows, with the weight of the module `name`.
    pub fn apply(self, layer: &mut Trace, x: Value, name: &str) -> Result<Value> {
        let norm = self.declare(layer, name, layer.width(x));
        Ok(layer.ops().norm(x, &norm)?)
    }

    /// Declares the weight, for an op that normalises runs of `width` elements itself.
    pub fn declare(self, layer: &mut Trace, name: &str, width: usize) -> Norm {
        let weight = layer.vector(&format!("{name}.weight"), width);
        let declared = layer.last_declared();
        (declared.offset, declared.scale) = (self.offset, self.scale);
        Norm { weight, epsilon: self.epsilon }
    }
}
