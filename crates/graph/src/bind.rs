//! Gives a program's placeholders their memory.
//!
//! A model is traced with no device: its ops name their weights, vectors and KV caches. Binding
//! those names gives a program that a device can compile. Binding them again with a few weights
//! replaced gives a fine-tune that shares all the others.

use std::collections::HashMap;

use crate::builder::check_lora;
use crate::{
    AttentionLayer, Error, KvCache, Location, Lora, Norm, Op, Precision, Program, Projection,
    Result, Tensor, Value, ValueInfo, Weight,
};

/// Device memory by name. Clones share it.
#[derive(Clone, Debug, Default)]
pub struct Bindings {
    /// Matrices, and stacks of them.
    pub weights: HashMap<String, Weight>,
    /// Vectors, KV caches and recurrent states.
    pub tensors: HashMap<String, Tensor>,
    /// The LoRA factors of the weights that have any, by the weight's name.
    pub loras: HashMap<String, Lora>,
}

impl Program {
    /// This unfused program in `precision`, with every placeholder replaced. Sizes must match,
    /// except that a KV cache may have any number of pages, a recurrent state any number of slots,
    /// and the tensor of a value any number of rows. Two values may get one tensor, if the first is
    /// no longer read when the second is written.
    pub fn bind(&self, bindings: &Bindings, precision: Precision) -> Result<Self> {
        let mut bound = Self { precision, ..self.clone() };
        for info in &mut bound.values {
            if let Location::Tensor(slot) = &mut info.location {
                let (tensor, name) = (bindings.tensor(slot)?, slot.name().unwrap_or_default());
                require(tensor.spec().element == info.element, name, "the type that was traced")?;
                *slot = tensor.clone();
            }
        }
        bound.ops.iter_mut().try_for_each(|op| bindings.op(op, precision))?;
        bound.follow_column_orders();
        Ok(bound)
    }

    /// Permutes the input of each linear op whose weight has a column order. Consecutive ops that
    /// need the same share it, so that they still fuse.
    fn follow_column_orders(&mut self) {
        let mut last: Option<(Value, Tensor, Value)> = None;
        for mut op in std::mem::take(&mut self.ops) {
            if let Op::Linear(linear) = &mut op
                && let Some(order) = linear.projections[0].weight.column_order()
            {
                let input = linear.input;
                linear.input = match &last {
                    Some((source, same, output)) if (*source, same) == (input, order) => *output,
                    _ => {
                        let output = Value(self.values.len());
                        self.values
                            .push(ValueInfo { location: Location::Scratch, ..self[input].clone() });
                        self.ops.push(Op::Permute { input, order: order.clone(), output });
                        last = Some((input, order.clone(), output));
                        output
                    }
                };
            }
            self.ops.push(op);
        }
    }
}

impl Bindings {
    fn op(&self, op: &mut Op, precision: Precision) -> Result<()> {
        match op {
            Op::Embed { table, .. } => self.weight(table),
            Op::Norm { norm, .. } => self.vector(&mut norm.weight),
            Op::LayerNorm { .. } | Op::Clamp { .. } | Op::Permute { .. } | Op::Affine(_) => {
                self.vectors(op.handles_mut().1)
            }
            Op::PostNorm { norm, scale, .. } => {
                self.vectors(scale.iter_mut().chain([&mut norm.weight]))
            }
            Op::DeltaNet(_) | Op::Mamba(_) | Op::ShortConvolution(_) => self.recurrent(op),
            Op::HeadLinear { projection, .. } => {
                self.projection(projection)?;
                require(projection.lora.is_none(), projection.weight.name(), "no LoRA factors")
            }
            Op::Linear(op) => op.projections.iter_mut().try_for_each(|each| self.projection(each)),
            Op::Attention(op) => self.attention(&mut op.layer, precision),
            Op::Route(op) => {
                self.projection(&mut op.router)?;
                self.vectors(
                    op.routing.selection_bias.iter_mut().chain(&mut op.routing.expert_scales),
                )
            }
            Op::Experts(op) => {
                for stack in op.gate.iter_mut().chain([&mut op.up, &mut op.down]) {
                    self.projection(stack)?;
                }
                op.follow_column_orders()?;
                let same_format = op.first_stage().0.weight.format() == op.up.weight.format();
                require(same_format, op.up.weight.name(), "the format of its gate")
            }
            _ => Ok(()),
        }
    }

    fn attention(&self, layer: &mut AttentionLayer, precision: Precision) -> Result<()> {
        for Norm { weight, .. } in layer.query_norm.iter_mut().chain(&mut layer.key_norm) {
            self.vector(weight)?;
        }
        self.vectors(layer.sinks.iter_mut().chain(&mut layer.rope.axes))?;
        self.vector(&mut layer.rope.frequencies)?;
        self.vectors(layer.latent.iter_mut().map(|latent| &mut latent.norm.weight))?;
        let name = layer.cache.keys.name().unwrap_or_default().to_owned();
        let (keys, values) = (self.tensor(&layer.cache.keys)?, self.tensor(&layer.cache.values)?);
        layer.cache = KvCache { keys: keys.clone(), values: values.clone() };
        require(layer.cache_suits(precision), &name, "whole pages of its precision")
    }

    fn recurrent(&self, op: &mut Op) -> Result<()> {
        let state = op.recurrent_state().and_then(|state| state.tensor.name());
        let name = state.unwrap_or_default().to_owned();
        for slot in op.handles_mut().1 {
            match slot.name() == Some(&name) {
                true => *slot = self.tensor(slot)?.clone(),
                false => self.vector(slot)?,
            }
        }
        require(op.recurrent_state().is_some_and(|state| state.is_whole()), &name, "whole slots")
    }

    fn projection(&self, projection: &mut Projection) -> Result<()> {
        projection.lora = self.loras.get(projection.weight.name()).cloned();
        self.weight(&mut projection.weight)?;
        check_lora("bind", projection.lora.as_ref(), &projection.weight)?;
        self.vectors(&mut projection.bias)
    }

    fn weight(&self, slot: &mut Weight) -> Result<()> {
        let weight = self.weights.get(slot.name()).ok_or_else(|| unbound(slot.name()))?;
        require(weight.shape() == slot.shape(), slot.name(), "the shape that was traced")?;
        *slot = weight.clone();
        Ok(())
    }

    fn vectors<'a>(&self, slots: impl IntoIterator<Item = &'a mut Tensor>) -> Result<()> {
        slots.into_iter().try_for_each(|slot| self.vector(slot))
    }

    fn vector(&self, slot: &mut Tensor) -> Result<()> {
        let (tensor, name) = (self.tensor(slot)?, slot.name().unwrap_or_default());
        require(tensor.spec() == slot.spec(), name, "the length that was traced")?;
        *slot = tensor.clone();
        Ok(())
    }

    fn tensor(&self, placeholder: &Tensor) -> Result<&Tensor> {
        let name = placeholder.name().unwrap_or_default();
        self.tensors.get(name).ok_or_else(|| unbound(name))
    }
}

fn unbound(name: &str) -> Error {
    Error::Shape { op: "bind", problem: format!("nothing is bound to `{name}`") }
}

fn require(holds: bool, name: &str, what: &str) -> Result<()> {
    let problem = || Error::Shape { op: "bind", problem: format!("`{name}` must have {what}") };
    holds.then_some(()).ok_or_else(problem)
}
