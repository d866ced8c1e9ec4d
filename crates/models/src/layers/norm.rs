//! RMS normalisation.

use quantmill_graph::{Norm, Tensor, Value};

use crate::Result;
use crate::convention::ValueMap;
use crate::trace::Trace;

/// `scale * weight * x / sqrt(mean(x²) + epsilon)`
#[derive(Clone, Copy)]
pub struct RmsNorm {
    pub epsilon: f32,
    /// Whether checkpoints store the weight minus 1, as Gemma 3's do. GGUF never does.
    pub zero_centred: bool,
    /// A constant factor. It is folded into the weight on loading, so it costs no op.
    pub scale: f32,
}

impl RmsNorm {
    /// Normalises whole rows, with the weight of the module `name`.
    pub fn apply(self, layer: &mut Trace, x: Value, name: &str) -> Result<Value> {
        let norm = self.declare(layer, name, layer.width(x));
        Ok(layer.ops().norm(x, &norm)?)
    }

    /// `scale * (base + norm(branch))`, with the weight of the module `name`.
    pub fn add(
        self,
        layer: &mut Trace,
        [base, branch]: [Value; 2],
        name: &str,
        scale: Option<&Tensor>,
    ) -> Result<Value> {
        let norm = self.declare(layer, name, layer.width(branch));
        Ok(layer.ops().post_norm(base, branch, &norm, scale)?)
    }

    /// Declares the weight, for an op that normalises runs of `width` elements itself.
    pub fn declare(self, layer: &mut Trace, name: &str, width: usize) -> Norm {
        self.declare_tensor(layer, &format!("{name}.weight"), width)
    }

    /// The same for a weight whose whole name is `name`.
    pub fn declare_tensor(self, layer: &mut Trace, name: &str, width: usize) -> Norm {
        let weight = layer.vector(name, width);
        let declared = layer.last_declared();
        declared.scale = self.scale;
        if self.zero_centred {
            declared.conversion.values = ValueMap::AddOne;
        }
        Norm { weight, epsilon: self.epsilon }
    }
}
