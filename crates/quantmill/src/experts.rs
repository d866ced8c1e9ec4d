//! The settings of a mixture of experts.

use crate::{Matrix, Tensor};

/// A mixture of SwiGLU experts, for [`crate::Builder::experts`]. Routing stays on the device.
///
/// Each row picks the `top_k` experts with the highest scores, the lowest id on a tie, and gets the
/// sum of `weight * (silu(x gateᵀ) * (x upᵀ)) downᵀ` over them. For a shared expert, add a dense
/// block to the result.
///
/// ```
/// use quantmill::{Builder, Device, Experts, Format, Matrix, Shape};
///
/// let device = Device::open("cpu")?;
/// let (count, width, hidden) = (4, 32, 64);
/// let filled = |shape: Shape| {
///     Matrix::quantise(&device, Format::F32, shape, &vec![1.0 / shape.columns as f32; shape.weights()])
/// };
/// let router = filled(Shape::matrix(count, width))?;
/// let gate = filled(Shape { stack: count, rows: hidden, columns: width })?;
/// let up = filled(gate.shape())?;
/// let down = filled(Shape { stack: count, rows: width, columns: hidden })?;
///
/// let mut builder = Builder::new(&device);
/// let x = builder.input(width)?;
/// let y = builder.experts(x, &Experts::new(&router, [&gate, &up, &down], 2))?;
/// builder.output(y)?;
/// let silu_of_1 = 0.7311;
/// assert!((builder.compile(1)?.run(1, &[&[1.0; 32]])?[0][0] - silu_of_1).abs() < 0.01);
/// # Ok::<(), quantmill::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Experts<'a> {
    /// One row for each expert, which gives its logit.
    pub router: &'a Matrix,
    /// The stacks of gate, up and down matrices. Gate and up have one format.
    pub stacks: [&'a Matrix; 3],
    /// How many experts a row uses.
    pub top_k: usize,
    /// Whether a score is the sigmoid of its logit, rather than the softmax of all. The default is
    /// false.
    pub sigmoid: bool,
    /// Whether a row's routing weights are its scores divided by their sum. The default is true.
    pub renormalise: bool,
    /// Multiplies the routing weights. The default is 1.
    pub scale: f32,
    /// Added to the scores when selecting experts, but not to the routing weights. The default is
    /// none.
    pub selection_bias: Option<&'a Tensor>,
}

impl<'a> Experts<'a> {
    /// The routing of Mixtral and Qwen3-MoE. Set the fields for any other.
    pub fn new(router: &'a Matrix, stacks: [&'a Matrix; 3], top_k: usize) -> Self {
        Self {
            router,
            stacks,
            top_k,
            sigmoid: false,
            renormalise: true,
            scale: 1.0,
            selection_bias: None,
        }
    }
}
