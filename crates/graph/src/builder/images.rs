//! The builder's ops on images.

use super::{Builder, check_vector};
use crate::{
    Convolution, Error, Filter, ImageOp, ImageShape, NormActivation, Op, Result, Rows, Tensor,
    Value,
};

impl Builder {
    /// Images that the host passes to each step, channels last.
    pub fn image_input(&mut self, shape: ImageShape) -> Result<Value> {
        let value = self.image("input", shape)?;
        self.program.inputs.push(value);
        Ok(value)
    }

    /// Images that are already on the device.
    pub fn image_tensor_input(&mut self, tensor: &Tensor, shape: ImageShape) -> Result<Value> {
        let value = self.image("tensor input", shape)?;
        self.place_in_tensor("tensor input", value, tensor).map(|()| value)
    }

    /// The shape of the images in a value.
    pub fn image_shape(&self, value: Value) -> Result<ImageShape> {
        self.image_shape_for("grid", value)
    }

    /// `filter * input + bias`
    pub fn convolution(&mut self, input: Value, filter: &Filter) -> Result<Value> {
        const OP: &str = "convolution";
        let (shape, Filter { weight, window, precision, .. }) =
            (self.image_shape_for(OP, input)?, filter);
        ensure!(
            *precision == self.program.precision,
            OP,
            "{weight:?} is loaded for {precision:?} precision"
        );
        let Some(shape) = filter.output_shape(shape) else {
            let channels = filter.input_channels();
            let problem = format!(
                "{weight:?} takes {channels} channels by {window:?}, which {shape:?} does not fit"
            );
            return Err(Error::Shape { op: OP, problem });
        };
        let (output, filter, activation) =
            (self.image(OP, shape)?, filter.clone(), NormActivation::default());
        let op =
            Convolution { input, activation, filter, residual: None, output, statistics: None };
        self.push(Op::Image(ImageOp::Convolution(op)), output)
    }

    /// The mean and variance of each group of channels. If this directly follows the convolution or
    /// sum that makes `input`, it is fused into that op.
    pub fn statistics(&mut self, input: Value, groups: usize) -> Result<Value> {
        let channels = self.image_shape_for("statistics", input)?.channels;
        ensure!(
            channels.is_multiple_of(groups),
            "statistics",
            "{channels} channels are not {groups} groups"
        );
        let output = self.floats(Rows::Images, 2 * groups);
        self.push(Op::Image(ImageOp::Statistics { input, output }), output)
    }

    /// Group norm, SiLU or both. If a convolution directly follows, this is fused into it.
    pub fn activate(&mut self, input: Value, activation: &NormActivation) -> Result<Value> {
        const OP: &str = "group norm";
        let shape = self.image_shape_for(OP, input)?;
        if let Some(norm) = &activation.norm {
            let (rows, width) = self.shape(OP, norm.statistics)?;
            let grouped = rows == Rows::Images
                && width.is_multiple_of(2)
                && shape.channels.is_multiple_of(width / 2);
            ensure!(grouped, OP, "{width} statistics do not fit {} channels", shape.channels);
            check_vector(OP, "the norm weight", Some(&norm.weight), shape.channels)?;
            check_vector(OP, "the bias", Some(&norm.bias), shape.channels)?;
        }
        let (output, activation) = (self.image(OP, shape)?, activation.clone());
        self.push(Op::Image(ImageOp::Activate { input, activation, output }), output)
    }

    /// Repeats each pixel along both axes. Before a 3x3, [`crate::ConvWindow::UPSAMPLING`] is
    /// faster.
    pub fn upsample(&mut self, input: Value) -> Result<Value> {
        let output = self.image("upsample", self.image_shape_for("upsample", input)?.doubled())?;
        self.push(Op::Image(ImageOp::Upsample { input, output }), output)
    }

    /// `first + second`. If this directly follows the convolution that makes either operand, it is
    /// fused into that op.
    pub fn add_images(&mut self, first: Value, second: Value) -> Result<Value> {
        let output = self.output_like_all("add", first, &[second])?;
        self.push(Op::Image(ImageOp::Add { first, second, output }), output)
    }

    /// One head of attention over all pixels of each image.
    pub fn image_attention(&mut self, operands: [Value; 3], scale: f32) -> Result<Value> {
        let [queries, keys, values] = operands;
        let output = self.output_like_all("attention", queries, &[keys, values])?;
        self.push(Op::Image(ImageOp::Attention { queries, keys, values, scale, output }), output)
    }

    fn output_like_all(
        &mut self,
        op: &'static str,
        first: Value,
        others: &[Value],
    ) -> Result<Value> {
        let shape = self.image_shape_for(op, first)?;
        for &other in others {
            let other = self.image_shape_for(op, other)?;
            ensure!(other == shape, op, "the operands are {shape:?} and {other:?}");
        }
        self.image(op, shape)
    }

    fn image(&mut self, op: &'static str, shape: ImageShape) -> Result<Value> {
        let sized = [shape.height, shape.width, shape.channels]
            .iter()
            .all(|side| (1..=ImageShape::MAX_SIDE).contains(side));
        ensure!(sized, op, "{shape:?} has a side that is not from 1 to {}", ImageShape::MAX_SIDE);
        let value = self.floats(Rows::Images, shape.elements());
        self.program.values[value.0].image_shape = Some(shape);
        Ok(value)
    }

    fn image_shape_for(&self, op: &'static str, value: Value) -> Result<ImageShape> {
        let problem = || Error::Shape { op, problem: "the operand is not an image".into() };
        self.info(op, value)?.image_shape.ok_or_else(problem)
    }
}
