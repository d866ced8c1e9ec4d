//! The elementwise ops and norms of encoders, and the ops that move rows between row spaces.

use super::{Builder, check_vector};
use crate::{Activation, Affine, Error, LayerNorm, Op, Result, Rows, Tensor, Value};

impl Builder {
    /// LayerNorm of each row.
    pub fn layer_norm(&mut self, input: Value, norm: &LayerNorm) -> Result<Value> {
        const OP: &str = "layer norm";
        let (rows, width) = self.shape(OP, input)?;
        check_vector(OP, "the weight", norm.weight.as_ref(), width)?;
        check_vector(OP, "the bias", norm.bias.as_ref(), width)?;
        let output = self.floats(rows, width);
        self.push(Op::LayerNorm { input, norm: norm.clone(), output }, output)
    }

    /// `activation(input)`. For tanh, use [`Builder::softcap`] with 1.
    pub fn activation(&mut self, input: Value, activation: Activation) -> Result<Value> {
        ensure!(
            activation != Activation::ClampedSwiglu,
            "activation",
            "{activation:?} needs a gate"
        );
        let output = self.output_like_both("activation", input, input)?;
        self.push(Op::Activate { input, activation, output }, output)
    }

    /// Limits each element to the two bounds, lower first, which are one float each.
    pub fn clamp(&mut self, input: Value, bounds: [&Tensor; 2]) -> Result<Value> {
        bounds.iter().try_for_each(|&bound| check_vector("clamp", "a bound", Some(bound), 1))?;
        let output = self.output_like_both("clamp", input, input)?;
        self.push(Op::Clamp { input, bounds: bounds.map(Tensor::clone), output }, output)
    }

    /// Reorders the columns. `order` has the source of each.
    pub fn permute(&mut self, input: Value, order: &Tensor) -> Result<Value> {
        check_vector("permute", "the order", Some(order), self.shape("permute", input)?.1)?;
        let output = self.output_like_both("permute", input, input)?;
        self.push(Op::Permute { input, order: order.clone(), output }, output)
    }

    /// `scale * input + bias`, with a scale and a bias for each column.
    pub fn affine(&mut self, input: Value, scale: &Tensor, bias: Option<&Tensor>) -> Result<Value> {
        self.push_affine(input, scale, bias, None)
    }

    /// `base + scale * branch`, with a scale for each column: a gated residual connection.
    pub fn add_scaled(&mut self, base: Value, branch: Value, scale: &Tensor) -> Result<Value> {
        self.push_affine(branch, scale, None, Some(base))
    }

    /// The rows of the tokens that are in [`Rows::Text`], [`Rows::Patches`] or [`Rows::Outputs`].
    pub fn gather(&mut self, input: Value, rows: Rows) -> Result<Value> {
        let is_subset = matches!(rows, Rows::Text | Rows::Patches | Rows::Outputs);
        ensure!(is_subset, "gather", "{rows:?} are not a selection of the tokens");
        let width = self.token_width("gather", input)?;
        let output = self.floats(rows, width);
        self.push(Op::Gather { input, output }, output)
    }

    /// For each output row, the `count` rows from its token on, end to end.
    pub fn merge_rows(&mut self, input: Value, count: usize) -> Result<Value> {
        let width = self.token_width("merge rows", input)?.saturating_mul(count);
        ensure!(count > 0, "merge rows", "there must be at least one row to merge");
        let output = self.floats(Rows::Outputs, width);
        self.push(Op::Gather { input, output }, output)
    }

    /// For each output row, the mean of [`crate::OutputRow::pooled`] rows from its token on.
    pub fn pool(&mut self, input: Value) -> Result<Value> {
        let width = self.token_width("pool", input)?;
        let output = self.floats(Rows::Outputs, width);
        self.push(Op::Pool { input, output }, output)
    }

    /// A row for each token: from `patches` for those in [`Rows::Patches`], and from `text` for the
    /// others. `text` has the rows of [`Rows::Text`], or of all tokens.
    pub fn join(&mut self, text: Value, patches: Value) -> Result<Value> {
        self.scatter(text, patches, false)
    }

    /// `tokens`, with `patches` added to the rows that are in [`Rows::Patches`].
    pub fn add_patches(&mut self, tokens: Value, patches: Value) -> Result<Value> {
        self.scatter(tokens, patches, true)
    }

    fn scatter(&mut self, base: Value, patches: Value, adds: bool) -> Result<Value> {
        const OP: &str = "scatter";
        let ((rows, width), given) = (self.shape(OP, base)?, self.shape(OP, patches)?);
        let is_base = rows == Rows::Tokens || rows == Rows::Text && !adds;
        let fits = is_base && given == (Rows::Patches, width);
        ensure!(fits, OP, "{given:?} cannot be put among {rows:?} rows of {width}");
        let output = self.floats(Rows::Tokens, width);
        self.push(Op::Scatter { base, patches, adds, output }, output)
    }

    fn push_affine(
        &mut self,
        input: Value,
        scale: &Tensor,
        bias: Option<&Tensor>,
        base: Option<Value>,
    ) -> Result<Value> {
        let output = self.output_like_both("affine", input, base.unwrap_or(input))?;
        check_vector("affine", "the scale", Some(scale), self.program[output].width)?;
        check_vector("affine", "the bias", bias, self.program[output].width)?;
        let (scale, bias) = (scale.clone(), bias.cloned());
        self.push(Op::Affine(Affine { input, scale, bias, base, output }), output)
    }

    /// The width of an operand that must have a row for each token.
    fn token_width(&self, op: &'static str, value: Value) -> Result<usize> {
        let (rows, width) = self.shape(op, value)?;
        ensure!(rows == Rows::Tokens, op, "these rows are selected already");
        Ok(width)
    }
}
