//! The building blocks that diffusion transformers share.

use quantmill_graph::{
    self as graph, Activation, AttentionLayer, Builder, Heads, Mask, Norm, Precision, Program,
    Rows, Tensor, TensorSpec, Value,
};
use quantmill_quant::Shape;

use super::family::Sizes;
use crate::keys::{MAX_SIZE, within};
use crate::layers::{Mlp, RmsNorm, Rope};
use crate::trace::{Shapes, Trace};
use crate::{Error, Result};

/// The width of [`time_features`].
pub const TIME_FEATURES: usize = 256;

/// The tensor that holds the text stream of the current prompt.
pub const TEXT_STREAM: &str = "text_stream";

/// The tensors that a pass reads its latents from, and leaves its prediction in.
pub const LATENTS: &str = "latents";
pub const PREDICTION: &str = "prediction";

/// The sinusoidal embedding of a timestep: cosines, then sines. The angles are large, so the
/// frequencies are rounded as diffusers rounds them.
pub fn time_features(timestep: f32) -> Vec<f32> {
    let pairs = TIME_FEATURES / 2;
    let frequency = |pair: usize| (-(1e4_f32.ln()) * pair as f32 / pairs as f32).exp();
    let angles = (0..pairs).map(|pair| timestep * frequency(pair));
    angles.clone().map(f32::cos).chain(angles.map(f32::sin)).collect()
}

/// An MLP of the program's input, which is a row of [`time_features`].
pub fn time_embedding(model: &mut Trace, sizes: &Sizes, bias: bool) -> Result<Value> {
    let features = model.ops().input(TIME_FEATURES)?;
    let hidden = model.linear(features, "time_in", sizes.time_widths[0], bias)?;
    let hidden = model.ops().activation(hidden, Activation::Silu)?;
    model.linear(hidden, "time_out", sizes.time_widths[1], bias)
}

/// Keeps a value in a tensor of its own, for later programs to read.
pub fn keep(model: &mut Trace, value: Value) -> Result<Tensor> {
    let kept = model.ops().program().values().iter();
    let index = kept.filter(|it| matches!(it.location, graph::Location::Tensor(_))).count();
    let tensor =
        Tensor::named(&format!("modulation.{index}"), TensorSpec::floats(model.width(value)));
    model.ops().store(value, &tensor)?;
    Ok(tensor)
}

/// Keeps `weight * (1 + scale)`, which modulates a norm. Without a weight, that is `1 + scale`.
pub fn keep_scale(model: &mut Trace, scale: Value, weight: Option<Tensor>) -> Result<Tensor> {
    let width = model.width(scale);
    let weight = weight.unwrap_or_else(|| model.constant("ones", vec![1.0; width]));
    let modulated = model.ops().affine(scale, &weight, Some(&weight))?;
    keep(model, modulated)
}

/// The rows that an earlier program has left in the tensor `name`.
pub fn stream(model: &mut Trace, name: &str, rows: Rows, width: usize) -> Result<Value> {
    let tensor = Tensor::named(name, TensorSpec::floats(width));
    Ok(model.ops().tensor_input_in(rows, &tensor, width)?)
}

/// Ends the program that is being traced, and starts the next.
pub fn finish(model: &mut Trace, output: Option<Value>) -> Result<Program> {
    output.map(|output| model.ops().output(output)).transpose()?;
    Ok(std::mem::replace(model.ops(), Builder::new(Precision::default())).finish())
}

/// Ends the last program of a pass.
pub fn finish_with_prediction(model: &mut Trace, prediction: Value) -> Result<Program> {
    let tensor = Tensor::named(PREDICTION, TensorSpec::floats(model.width(prediction)));
    model.ops().store(prediction, &tensor)?;
    finish(model, None)
}

/// SwiGLU without biases.
pub fn mlp(sizes: &Sizes) -> Mlp {
    Mlp { width: sizes.mlp, activation: Activation::Silu, bias: false }
}

/// Attention in which every row sees every other, with a norm on each query head and key head, and
/// RoPE along several axes. Files pair adjacent elements for RoPE, which loading undoes.
pub struct FullAttention {
    /// All blocks overwrite its one KV cache.
    layer: AttentionLayer,
    norm: RmsNorm,
}

impl FullAttention {
    /// `axes` has the elements of a head that each axis rotates.
    pub fn new(model: &mut Trace, sizes: &Sizes, axes: &[usize], base: f64, norm: RmsNorm) -> Self {
        let frequencies = axes.iter().flat_map(|&width| Rope::plain(base).frequencies(width));
        let owners = axes.iter().zip(0_u8..).flat_map(|(width, axis)| vec![axis.into(); width / 2]);
        let rope = graph::Rope {
            frequencies: model.constant("rope", frequencies.collect()),
            magnitude: 1.0,
            axes: Some(model.constant("rope_axes", owners.collect())),
        };
        let count = sizes.width / sizes.head_dim;
        let heads = Heads { query: count, key_value: count, dim: sizes.head_dim };
        let layer = AttentionLayer::new(heads, rope, model.kv_cache(heads));
        Self { layer: AttentionLayer { mask: Mask::ByRow, ..layer }, norm }
    }

    /// The attended rows of `x`, before the output projection.
    pub fn apply(&self, block: &mut Trace, x: Value) -> Result<Value> {
        let operands = self.project(block, x)?;
        let [query_norm, key_norm] = self.head_norms(block).map(Some);
        let layer = AttentionLayer { query_norm, key_norm, ..self.layer.clone() };
        Ok(block.ops().attention(operands, &layer)?)
    }

    /// The queries, keys and values of one of two streams, with that stream's own head norms.
    pub fn operands_of_stream(&self, stream: &mut Trace, x: Value) -> Result<[Value; 3]> {
        let [queries, keys, values] = self.project(stream, x)?;
        let [query_norm, key_norm] = self.head_norms(stream);
        let queries = stream.ops().head_norm(queries, &query_norm)?;
        Ok([queries, stream.ops().head_norm(keys, &key_norm)?, values])
    }

    /// The attended rows of both streams together, as tokens.
    pub fn join(&self, block: &mut Trace, text: [Value; 3], image: [Value; 3]) -> Result<Value> {
        let [queries, keys, values] = [0, 1, 2].map(|at| block.ops().join(text[at], image[at]));
        Ok(block.ops().attention([queries?, keys?, values?], &self.layer)?)
    }

    fn project(&self, block: &mut Trace, x: Value) -> Result<[Value; 3]> {
        let Heads { query, dim, .. } = self.layer.heads;
        let queries = block.rotated_linear(x, "attn_q", [query, dim], false)?;
        let keys = block.rotated_linear(x, "attn_k", [query, dim], false)?;
        Ok([queries, keys, block.linear(x, "attn_v", query * dim, false)?])
    }

    fn head_norms(&self, block: &mut Trace) -> [Norm; 2] {
        ["attn_q_norm", "attn_k_norm"].map(|name| {
            let norm = self.norm.declare(block, name, self.layer.heads.dim);
            block.last_declared().rope_heads = Some(1);
            norm
        })
    }
}

impl Sizes {
    /// Reads them from the modules that all families have, and from the first block of the list
    /// `shared`. `separate` is the list whose blocks come before those.
    pub(super) fn read(shapes: &Shapes, [separate, shared]: [&str; 2], mlp: &str) -> Result<Self> {
        let shape = |module: &str| -> Result<Shape> {
            let name = format!("{module}.weight");
            let shape = *shapes.get(&name).ok_or(Error::MissingTensor(name))?;
            within("width", shape.rows.max(shape.columns), MAX_SIZE).map(|_| shape)
        };
        let depth = |list: &str| {
            let has = |index: &usize| {
                let start = format!("{list}.{index}.");
                shapes.range(start.clone()..).next().is_some_and(|it| it.0.starts_with(&start))
            };
            (0..).take_while(has).count()
        };
        let Shape { rows: width, columns: channels, .. } = shape("image_in")?;
        let head_dim = shape(&format!("{shared}.0.attn_q_norm"))?.columns;
        if !Heads::supports_dim(head_dim) || !width.is_multiple_of(head_dim) {
            return Err(Error::unsupported("head_dim", head_dim));
        }
        Ok(Self {
            width,
            mlp: shape(mlp)?.columns,
            head_dim,
            depths: [separate, shared].map(depth),
            text_width: shape("text_in")?.columns,
            channels,
            time_widths: [shape("time_in")?.rows, shape("time_out")?.rows],
        })
    }
}
