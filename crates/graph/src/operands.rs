//! What each op reads and writes.

use crate::{
    Activation, Affine, Attention, DeltaNet, Epilogue, Experts, ImageOp, Linear, Location, Lora,
    Mamba, NormActivation, Op, Program, Projection, Route, ShortConvolution, Tensor, Value, Weight,
};

impl Op {
    /// Its projections, one for each matmul.
    pub fn projections(&self) -> impl Iterator<Item = &Projection> {
        let slots = match self {
            Self::Linear(op) => std::array::from_fn(|index| op.projections.get(index)),
            Self::Route(op) => [Some(&op.router), None, None, None],
            Self::Experts(op) => [op.gate.as_ref(), Some(&op.up), Some(&op.down), None],
            Self::HeadLinear { projection, .. } => [Some(projection), None, None, None],
            _ => [None; Linear::MAX_PROJECTIONS],
        };
        slots.into_iter().flatten()
    }

    /// Its LoRA factors, each with the weight that they adapt.
    pub fn loras(&self) -> impl Iterator<Item = (&Lora, &Weight)> {
        self.projections().filter_map(|each| Some((each.lora.as_ref()?, &each.weight)))
    }

    /// Its activation, if it has one.
    pub fn activation(&self) -> Option<Activation> {
        match *self {
            Self::Gate { activation, .. }
            | Self::Activate { activation, .. }
            | Self::Linear(Linear { epilogue: Epilogue::Gate { activation, .. }, .. })
            | Self::Experts(Experts { activation, .. }) => Some(activation),
            _ => None,
        }
    }

    /// The values it reads.
    pub fn reads(&self) -> Vec<Value> {
        match self {
            Self::Embed { .. } => vec![],
            Self::Exchange { sent, .. } => sent.clone(),
            Self::Image(op) => op.reads(),
            Self::Norm { input, .. }
            | Self::HeadLinear { input, .. }
            | Self::ShortConvolution(ShortConvolution { input, .. })
            | Self::Softcap { input, .. }
            | Self::LayerNorm { input, .. }
            | Self::Activate { input, .. }
            | Self::Clamp { input, .. }
            | Self::Permute { input, .. }
            | Self::Gather { input, .. }
            | Self::Pool { input, .. } => vec![*input],
            Self::Affine(op) => [op.input].into_iter().chain(op.base).collect(),
            Self::Scatter { base, patches, .. } => vec![*base, *patches],
            Self::Linear(Linear { input, epilogue: Epilogue::Add { residual, .. }, .. }) => {
                vec![*input, residual.base]
            }
            Self::Linear(Linear { input, .. }) | Self::Route(Route { input, .. }) => vec![*input],
            Self::Gate { gate, up, .. } => vec![*gate, *up],
            Self::Add { branch, residual, .. } => vec![*branch, residual.base],
            Self::PostNorm { branch, base, .. } => vec![*branch, *base],
            Self::Attention(op) => {
                let queries = [op.queries].into_iter().chain(op.latent_queries);
                queries.chain(op.keys_values.into_iter().flatten()).collect()
            }
            Self::DeltaNet(op) => vec![op.qkv, op.gate, op.beta, op.alpha],
            Self::Mamba(op) => vec![op.gate, op.ubc, op.time_step],
            Self::Experts(op) => [op.input, op.selection.experts, op.selection.weights]
                .into_iter()
                .chain(op.residual.map(|residual| residual.base))
                .collect(),
            Self::ProcessLogits { logits, .. }
            | Self::Sample { logits, .. }
            | Self::LogProb { logits, .. } => vec![*logits],
            Self::TopLogProbs { logits, sampled, .. } => vec![*logits, *sampled],
        }
    }

    /// The values it writes. But for an exchange's, all have the same rows, and with no rows the op
    /// is skipped.
    pub fn writes(&self) -> Vec<Value> {
        match self {
            Self::Linear(Linear { epilogue: Epilogue::Separate(outputs), .. }) => outputs.clone(),
            Self::Exchange { received, .. } => received.clone(),
            Self::Image(op) => op.writes(),
            Self::Route(op) => vec![op.selection.experts, op.selection.weights],
            Self::TopLogProbs { ids, log_probs, .. } => vec![*ids, *log_probs],
            Self::Linear(Linear {
                epilogue: Epilogue::Gate { output, .. } | Epilogue::Add { output, .. },
                ..
            })
            | Self::Attention(Attention { output, .. })
            | Self::Experts(Experts { output, .. })
            | Self::Embed { output, .. }
            | Self::DeltaNet(DeltaNet { output, .. })
            | Self::Mamba(Mamba { output, .. })
            | Self::ShortConvolution(ShortConvolution { output, .. })
            | Self::HeadLinear { output, .. }
            | Self::Norm { output, .. }
            | Self::PostNorm { output, .. }
            | Self::Gate { output, .. }
            | Self::Add { output, .. }
            | Self::Softcap { output, .. }
            | Self::LayerNorm { output, .. }
            | Self::Activate { output, .. }
            | Self::Clamp { output, .. }
            | Self::Permute { output, .. }
            | Self::Affine(Affine { output, .. })
            | Self::Gather { output, .. }
            | Self::Scatter { output, .. }
            | Self::Pool { output, .. }
            | Self::ProcessLogits { output, .. }
            | Self::Sample { output, .. }
            | Self::LogProb { output, .. } => vec![*output],
        }
    }

    /// Its weights, and its read-only tensors, such as norm weights, biases and LoRA factors.
    pub fn constants(&self) -> (Vec<&Weight>, Vec<&Tensor>) {
        let (weights, norms, vectors) = match self {
            Self::Embed { table, previous, .. } => (vec![table], vec![], previous.iter().collect()),
            Self::Norm { norm, .. } => (vec![], vec![norm], vec![]),
            Self::PostNorm { norm, scale, .. } => (vec![], vec![norm], scale.iter().collect()),
            Self::LayerNorm { norm, .. } => {
                (vec![], vec![], norm.weight.iter().chain(&norm.bias).collect())
            }
            Self::Permute { order, .. } => (vec![], vec![], vec![order]),
            Self::Clamp { bounds, .. } => (vec![], vec![], bounds.iter().collect()),
            Self::Affine(op) => (vec![], vec![], op.bias.iter().chain([&op.scale]).collect()),
            Self::Linear(Linear { norm, .. }) => (vec![], norm.iter().collect(), vec![]),
            Self::Experts(Experts { norm, column_orders, .. }) => {
                (vec![], norm.iter().collect(), column_orders.iter().flatten().collect())
            }
            Self::Attention(Attention { layer, .. }) => {
                let latent_norm = layer.latent.iter().map(|latent| &latent.norm);
                let norms = layer.query_norm.iter().chain(&layer.key_norm).chain(latent_norm);
                let rope = layer.rope.axes.iter().chain([&layer.rope.frequencies]);
                (vec![], norms.collect(), layer.sinks.iter().chain(rope).collect())
            }
            Self::DeltaNet(DeltaNet { layer, .. }) => (
                vec![],
                vec![&layer.norm],
                vec![&layer.convolution, &layer.decay_rate, &layer.decay_bias],
            ),
            Self::Mamba(Mamba { layer, .. }) => {
                let own = [
                    &layer.convolution.filters,
                    &layer.decay_rate,
                    &layer.time_step_bias,
                    &layer.skip,
                ];
                (vec![], vec![&layer.norm], layer.convolution.bias.iter().chain(own).collect())
            }
            Self::ShortConvolution(ShortConvolution { convolution, .. }) => {
                (vec![], vec![], convolution.bias.iter().chain([&convolution.filters]).collect())
            }
            Self::Route(Route { norm, routing, .. }) => {
                let vectors = routing.selection_bias.iter().chain(&routing.expert_scales);
                (vec![], norm.iter().collect(), vectors.collect())
            }
            Self::Image(ImageOp::Convolution(op)) => {
                let vectors = norm_tensors(&op.activation).chain(&op.filter.bias);
                (vec![&op.filter.weight], vec![], vectors.collect())
            }
            Self::Image(ImageOp::Activate { activation, .. }) => {
                (vec![], vec![], norm_tensors(activation).collect())
            }
            _ => (vec![], vec![], vec![]),
        };
        let lora_factors = self.loras().flat_map(|(lora, _)| [&lora.down, &lora.up]);
        let biases = self.projections().flat_map(|projection| &projection.bias);
        let vectors = norms.into_iter().map(|norm| &norm.weight).chain(vectors).chain(biases);
        let weights = weights.into_iter().chain(self.projections().map(|each| &each.weight));
        (weights.collect(), vectors.chain(lora_factors).collect())
    }
}

impl Op {
    /// Every weight and tensor of an op that is not on images, its state included.
    pub fn handles_mut(&mut self) -> (Vec<&mut Weight>, Vec<&mut Tensor>) {
        let (mut norms, mut tensors, mut projections) = (vec![], vec![], vec![]);
        match self {
            Self::Embed { table, previous, .. } => {
                return (vec![table], previous.iter_mut().collect());
            }
            Self::Norm { norm, .. } => norms.push(norm),
            Self::LayerNorm { norm, .. } => {
                tensors.extend(norm.weight.iter_mut().chain(&mut norm.bias));
            }
            Self::Permute { order, .. } => tensors.push(order),
            Self::Clamp { bounds, .. } => tensors.extend(bounds),
            Self::Affine(op) => tensors.extend(op.bias.iter_mut().chain([&mut op.scale])),
            Self::PostNorm { norm, scale, .. } => {
                norms.push(norm);
                tensors.extend(scale);
            }
            Self::Linear(op) => {
                norms.extend(&mut op.norm);
                projections.extend(&mut op.projections);
            }
            Self::Route(Route { norm, router, routing, .. }) => {
                norms.extend(norm);
                projections.push(router);
                tensors.extend(routing.selection_bias.iter_mut().chain(&mut routing.expert_scales));
            }
            Self::Experts(Experts { norm, gate, up, down, column_orders, .. }) => {
                tensors.extend(column_orders.iter_mut().flatten());
                norms.extend(norm);
                projections.extend(gate.iter_mut().chain([up, down]));
            }
            Self::HeadLinear { projection, .. } => projections.push(projection),
            Self::Attention(Attention { layer, .. }) => {
                norms.extend(layer.query_norm.iter_mut().chain(&mut layer.key_norm));
                tensors.extend([&mut layer.cache.keys, &mut layer.cache.values]);
                tensors.extend(layer.sinks.iter_mut().chain([&mut layer.rope.frequencies]));
                tensors.extend(&mut layer.rope.axes);
                norms.extend(layer.latent.iter_mut().map(|latent| &mut latent.norm));
            }
            Self::DeltaNet(DeltaNet { layer, .. }) => {
                norms.push(&mut layer.norm);
                tensors.extend([&mut layer.convolution, &mut layer.state]);
                tensors.extend([&mut layer.decay_rate, &mut layer.decay_bias]);
            }
            Self::Mamba(Mamba { layer, .. }) => {
                norms.push(&mut layer.norm);
                tensors.extend([&mut layer.convolution.filters, &mut layer.state]);
                tensors.extend([&mut layer.decay_rate, &mut layer.time_step_bias, &mut layer.skip]);
                tensors.extend(&mut layer.convolution.bias);
            }
            Self::ShortConvolution(ShortConvolution { convolution, state, .. }) => {
                tensors
                    .extend(convolution.bias.iter_mut().chain([&mut convolution.filters, state]));
            }
            _ => {}
        }
        tensors.extend(norms.into_iter().map(|norm| &mut norm.weight));
        let mut weights = vec![];
        for Projection { weight, bias, lora } in projections {
            weights.push(weight);
            tensors.extend(bias);
            tensors.extend(lora.iter_mut().flat_map(|lora| [&mut lora.down, &mut lora.up]));
        }
        (weights, tensors)
    }
}

impl Program {
    /// Every value that the host or an op touches, some more than once. Fusion leaves others
    /// unused.
    pub fn values_in_use(&self) -> impl Iterator<Item = Value> {
        let in_ops = self.ops.iter().flat_map(|op| [op.reads(), op.writes()].concat());
        in_ops.chain(self.inputs.iter().chain(&self.outputs).copied())
    }

    /// A tensor that `op` writes and also uses as another operand or result, if there is one.
    pub(crate) fn aliased_output<'a>(&'a self, op: &'a Op) -> Option<&'a Tensor> {
        let tensor_of = |value: Value| match &self[value].location {
            Location::Tensor(tensor) => Some(tensor),
            Location::Scratch => None,
        };
        let mut written: Vec<_> = op.writes().into_iter().filter_map(tensor_of).collect();
        match op {
            Op::Attention(op) => written.extend([&op.layer.cache.keys, &op.layer.cache.values]),
            _ => written.extend(op.recurrent_state().map(|state| state.tensor)),
        }
        let read = op.reads().into_iter().filter_map(tensor_of).chain(op.constants().1);
        let all: Vec<_> = read.chain(written.clone()).collect();
        written.into_iter().find(|tensor| all.iter().filter(|other| other.is(tensor)).count() > 1)
    }
}

fn norm_tensors(activation: &NormActivation) -> impl Iterator<Item = &Tensor> {
    activation.norm.iter().flat_map(|norm| [&norm.weight, &norm.bias])
}
