//! The MLP.

use quantmill_graph::{Activation, Value};

use super::Layer;
use crate::Result;
use crate::keys::{Keys, MAX_SIZE, MLP_WIDTH};
use crate::trace::Trace;

/// `down(activation(gate(x)) * up(x))`, or `down(relu(up(x))²)`, which has no gate.
#[derive(Clone, Copy)]
pub struct Mlp {
    /// Its hidden units.
    pub width: usize,
    pub activation: Activation,
    pub bias: bool,
}

impl Mlp {
    /// SwiGLU without biases.
    pub fn read(keys: &mut Keys) -> Result<Self> {
        let width = keys.count(MLP_WIDTH, "MLP width", MAX_SIZE)?;
        Ok(Self { width, activation: Activation::Silu, bias: false })
    }

    /// Applies it with `suffix` after the names of its weights.
    pub fn apply_as(&self, layer: &mut Trace, x: Value, suffix: &str) -> Result<Value> {
        let mut project =
            |name| layer.linear(x, &format!("ffn_{name}{suffix}"), self.width, self.bias);
        let gate =
            (self.activation != Activation::ReluSquared).then(|| project("gate")).transpose()?;
        let up = project("up")?;
        let hidden = match gate {
            Some(gate) => layer.ops().gate(gate, up, self.activation)?,
            None => layer.ops().activation(up, self.activation)?,
        };
        layer.linear(hidden, &format!("ffn_down{suffix}"), layer.width(x), self.bias)
    }
}

impl Layer for Mlp {
    fn apply(&self, layer: &mut Trace, x: Value) -> Result<Value> {
        self.apply_as(layer, x, "")
    }
}
