//! The building blocks of families. Each is plain data, and applying it to a [`Trace`] declares its
//! weights and adds its ops. Ops that fusion joins are added one right after another.

mod attention;
mod decoder;
mod delta_net;
mod latent_attention;
mod mamba;
mod mlp;
mod moe;
mod mtp;
mod norm;
mod rope;
mod routing;

use quantmill_graph::{Residual, Value};

use crate::Result;
use crate::trace::Trace;
pub use attention::{Attention, KeysValues, SeparateGate};
pub use decoder::{Decoder, MAX_LAYERS, checked_heads};
pub use delta_net::DeltaNet;
pub use latent_attention::LatentAttention;
pub use mamba::{Mamba, ShortConvolution};
pub use mlp::Mlp;
pub use moe::{Moe, SharedExpert};
pub use norm::RmsNorm;
pub use rope::{LongRope, Rope, RopeScaling, Yarn};

/// A function of the hidden state that keeps its width.
pub trait Layer {
    /// Its result for the rows `x`. Its weights get their names within `layer`.
    fn apply(&self, layer: &mut Trace, x: Value) -> Result<Value>;

    /// `residual.base + residual.scale * self(x)`
    fn add_to(&self, layer: &mut Trace, x: Value, residual: Residual) -> Result<Value> {
        let result = self.apply(layer, x)?;
        Ok(layer.ops().add(residual.base, result, residual.scale)?)
    }
}
