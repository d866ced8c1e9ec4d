//! Walks the ops of one step.

use std::f64::consts::PI;

use super::{Decoded, TensorData, attention, delta_net, experts, images, mamba, rows, sample};
use crate::{
    Activation, Batch, Epilogue, Linear, Location, Lora, Norm, Op, PREVIOUS_OUTPUT, Program,
    Projection, Residual, Result, Value,
};

/// The values computed so far.
pub struct Evaluator<'a> {
    pub program: &'a Program,
    pub batch: &'a Batch,
    values: Vec<Vec<f64>>,
}

impl<'a> Evaluator<'a> {
    /// Runs a validated step and returns every value.
    pub fn run(program: &'a Program, batch: &'a Batch, inputs: &[&[f32]]) -> Result<Vec<Vec<f64>>> {
        let mut values = vec![vec![]; program.values().len()];
        for (data, info) in values.iter_mut().zip(program.values()) {
            if let Location::Tensor(tensor) = &info.location {
                *data = TensorData::copy_of(tensor)?;
                data.truncate(info.rows.count(batch) * info.width);
            }
        }
        for (value, input) in program.inputs().iter().zip(inputs) {
            values[value.index()] = input.iter().copied().map(f64::from).collect();
        }
        let mut evaluator = Self { program, batch, values };
        for op in program.ops() {
            for (value, data) in op.writes().into_iter().zip(evaluator.evaluate(op)?) {
                if let Location::Tensor(tensor) = &program[value].location {
                    tensor.storage::<TensorData>()?.lock()[..data.len()].copy_from_slice(&data);
                }
                evaluator.values[value.index()] = data;
            }
        }
        Ok(evaluator.values)
    }

    /// All elements of a value.
    pub fn data(&self, value: Value) -> &[f64] {
        &self.values[value.index()]
    }

    /// The rows of a value.
    pub fn rows(&self, value: Value) -> std::slice::Chunks<'_, f64> {
        self.data(value).chunks(self.program[value].width)
    }

    /// `residual.base + residual.scale * branch`
    pub fn add(&self, residual: Residual, branch: &[f64]) -> Vec<f64> {
        let pairs = self.data(residual.base).iter().zip(branch);
        pairs.map(|(base, branch)| base + f64::from(residual.scale) * branch).collect()
    }

    /// `activation(gate) * up`
    pub fn gated(activation: Activation, gate: &[f64], up: &[f64]) -> Vec<f64> {
        let limit = f64::from(Activation::LIMIT);
        let product = |(&x, &up): (&f64, &f64)| match activation {
            Activation::Silu => x * sigmoid(x) * up,
            Activation::Gelu => {
                x / 2.0 * (1.0 + ((2.0 / PI).sqrt() * (x + 0.044715 * x.powi(3))).tanh()) * up
            }
            Activation::ReluSquared => x.clamp(0.0, f64::INFINITY).powi(2) * up,
            Activation::Sigmoid => sigmoid(x) * up,
            Activation::ErfGelu => x * normal_cdf(x) * up,
            Activation::ClampedSwiglu => {
                let x = x.clamp(f64::NEG_INFINITY, limit);
                x * sigmoid(f64::from(Activation::ALPHA) * x) * (up.clamp(-limit, limit) + 1.0)
            }
        };
        gate.iter().zip(up).map(product).collect()
    }

    /// The adapter of one row of a value.
    pub fn adapter(&self, value: Value, row: usize) -> Option<usize> {
        self.batch.adapter(self.program[value].rows, row)
    }

    /// Projects `data`, which has the rows of `value`, each row with its own adapter.
    pub fn project_rows(
        &self,
        value: Value,
        data: &[f64],
        projection: &Projection,
    ) -> Result<Vec<f64>> {
        let mut products = vec![];
        for (index, row) in data.chunks(projection.shape().columns).enumerate() {
            products.extend(project(row, projection, 0, self.adapter(value, index))?);
        }
        Ok(products)
    }

    /// The elements of each value that `op` writes.
    fn evaluate(&self, op: &Op) -> Result<Vec<Vec<f64>>> {
        let outputs = self.batch.outputs.iter();
        let data = match op {
            Op::Linear(op) => return self.linear(op),
            Op::Exchange { .. } => return Err(crate::Error::no_stages()),
            Op::Image(op) => return images::evaluate(self, op),
            Op::Route(op) => return experts::route(self, op),
            Op::TopLogProbs { logits, sampled, .. } => {
                return Ok(sample::top_log_probs(self, *logits, *sampled));
            }
            Op::Experts(op) => experts::run_experts(self, op)?,
            Op::Attention(op) => attention::attend(self, op)?,
            Op::DeltaNet(op) => delta_net::mix(self, op)?,
            Op::Mamba(op) => mamba::scan(self, op)?,
            Op::ShortConvolution(op) => mamba::short_convolution(self, op)?,
            Op::HeadLinear { input, projection, .. } => {
                let (shape, mut products) = (projection.shape(), vec![]);
                for (index, head) in self.data(*input).chunks(shape.columns).enumerate() {
                    products.extend(project(head, projection, index % shape.stack, None)?);
                }
                products
            }
            Op::Embed { table, scale, axis, previous, .. } => {
                let (decoded, width) = (table.storage::<Decoded>()?, table.shape().columns);
                let previous = previous.as_ref().map_or(Ok(vec![]), TensorData::copy_of)?;
                let id = |token: u32| match token.checked_sub(PREVIOUS_OUTPUT) {
                    Some(output) => {
                        (previous[output as usize] as usize).min(table.shape().rows - 1)
                    }
                    None => token as usize,
                };
                let row = |(row, &token): (usize, &u32)| {
                    let token = axis.map_or(token, |axis| self.batch.coordinates_of(row)[axis]);
                    &decoded.0[id(token) * width..][..width]
                };
                let weights = self.batch.tokens.iter().enumerate().flat_map(row);
                weights.map(|&weight| f64::from(weight) * f64::from(*scale)).collect()
            }
            Op::Norm { input, norm, .. } => rms_norm(self.data(*input), Some(norm))?,
            Op::PostNorm { branch, norm, base, scale, .. } => {
                let normed = rms_norm(self.data(*branch), Some(norm))?;
                let scale = scale.as_ref().map_or(Ok(vec![1.0]), TensorData::copy_of)?[0];
                self.data(*base)
                    .iter()
                    .zip(normed)
                    .map(|(base, branch)| scale * (base + branch))
                    .collect()
            }
            Op::Gate { gate, up, up_offset, activation, output } => {
                let width = self.program[*output].width;
                let row = |(gate, up): (&[f64], &[f64])| {
                    let gate = Vec::from_iter((0..width).map(|at| gate[at * gate.len() / width]));
                    Self::gated(*activation, &gate, &up[*up_offset..])
                };
                self.rows(*gate).zip(self.rows(*up)).flat_map(row).collect()
            }
            Op::Add { branch, residual, .. } => self.add(*residual, self.data(*branch)),
            Op::Softcap { input, softcap, .. } => {
                self.data(*input).iter().map(|&x| softcapped(x, *softcap)).collect()
            }
            Op::LayerNorm { input, norm, .. } => rows::layer_norm(self, *input, norm)?,
            Op::Activate { input, activation, .. } => {
                Self::gated(*activation, self.data(*input), &vec![1.0; self.data(*input).len()])
            }
            Op::Clamp { input, bounds, .. } => rows::clamp(self.data(*input), bounds)?,
            Op::Permute { input, order, .. } => rows::permute(self.data(*input), order)?,
            Op::Affine(op) => rows::affine(self, op)?,
            Op::Gather { input, output } => rows::gather(self, *input, *output),
            Op::Scatter { base, patches, adds, .. } => rows::scatter(self, *base, *patches, *adds),
            Op::Pool { input, .. } => rows::pool(self, *input),
            Op::ProcessLogits { logits, .. } => (outputs.zip(self.rows(*logits)))
                .flat_map(|(output, logits)| {
                    sample::process_logits(logits, self.batch, output.edits)
                })
                .collect(),
            Op::Sample { logits, .. } => (outputs.zip(self.rows(*logits)))
                .map(|(output, logits)| sample::sample_token(logits, &output.sampling).into())
                .collect(),
            Op::LogProb { logits, .. } => (outputs.zip(self.rows(*logits)))
                .map(|(output, logits)| softmax(logits)[output.target as usize].ln())
                .collect(),
        };
        Ok(vec![data])
    }

    fn linear(&self, op: &Linear) -> Result<Vec<Vec<f64>>> {
        let input = rms_norm(self.data(op.input), op.norm.as_ref())?;
        let project = |projection| self.project_rows(op.input, &input, projection);
        let results = op.projections.iter().map(project).collect::<Result<Vec<_>>>()?;
        Ok(match op.epilogue {
            Epilogue::Separate(_) => results,
            Epilogue::Gate { activation, .. } => {
                vec![Self::gated(activation, &results[0], &results[1])]
            }
            Epilogue::Add { residual, .. } => vec![self.add(residual, &results[0])],
        })
    }
}

/// Applies the norm, if there is one, to each chunk that is as long as its weight.
pub fn rms_norm(data: &[f64], norm: Option<&Norm>) -> Result<Vec<f64>> {
    let Some(norm) = norm else { return Ok(data.to_vec()) };
    let norm_weight = TensorData::copy_of(&norm.weight)?;
    let normed = data.chunks(norm_weight.len()).flat_map(|run| {
        let mean_square = run.iter().map(|x| x * x).sum::<f64>() / run.len() as f64;
        let divisor = (mean_square + f64::from(norm.epsilon)).sqrt();
        run.iter().zip(&norm_weight).map(move |(x, norm_weight)| norm_weight * x / divisor)
    });
    Ok(normed.collect())
}

/// A row times the transpose of one matrix of a stack, plus its bias and the LoRA term of an
/// adapter.
pub fn project(
    row: &[f64],
    projection: &Projection,
    matrix: usize,
    adapter: Option<usize>,
) -> Result<Vec<f64>> {
    let Projection { weight, bias, lora } = projection;
    let (decoded, shape) = (weight.storage::<Decoded>()?, weight.shape());
    let weights = decoded.0.chunks(shape.columns).skip(matrix * shape.rows).take(shape.rows);
    let dot = |weights: &[f32]| row.iter().zip(weights).map(|(x, &w)| x * f64::from(w)).sum();
    let mut products: Vec<f64> = weights.map(dot).collect();
    if let Some(bias) = bias {
        let bias = bias.storage::<TensorData>()?;
        products
            .iter_mut()
            .zip(&bias.lock()[matrix * shape.rows..])
            .for_each(|(sum, bias)| *sum += bias);
    }
    if let Some((Lora { down, up, rank }, adapter)) = lora.as_ref().zip(adapter) {
        let (down, up) = (down.storage::<TensorData>()?, up.storage::<TensorData>()?);
        for vector in ((adapter * shape.stack + matrix) * rank..).take(*rank) {
            let shrunk: f64 =
                row.iter().zip(&down.lock()[vector * shape.columns..]).map(|(x, w)| x * w).sum();
            for (sum, w) in products.iter_mut().zip(&up.lock()[vector * shape.rows..]) {
                *sum += shrunk * w;
            }
        }
    }
    Ok(products)
}

pub fn softcapped(x: f64, softcap: f32) -> f64 {
    if x.is_finite() { f64::from(softcap) * (x / f64::from(softcap)).tanh() } else { x }
}

pub fn softplus(x: f64) -> f64 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}

pub fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

/// `Φ(x) = 1/2 + φ(x) (x + x³/3 + x⁵/15 + …)`. From 8 on, it is 0 or 1 to within 1e-15.
fn normal_cdf(x: f64) -> f64 {
    if x.abs() > 8.0 {
        return f64::from(u8::from(x > 0.0));
    }
    let terms = (0..150)
        .scan(x, |term, n| Some(std::mem::replace(term, *term * x * x / f64::from(2 * n + 3))));
    0.5 + terms.sum::<f64>() * (-x * x / 2.0).exp() / (2.0 * PI).sqrt()
}

pub fn softmax(scores: &[f64]) -> Vec<f64> {
    let max_score = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let total: f64 = scores.iter().map(|score| (score - max_score).exp()).sum();
    scores.iter().map(|score| (score - max_score).exp() / total).collect()
}
