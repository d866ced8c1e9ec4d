//! The builder's ops on images.

use super::{Builder, vector};
use crate::{
    Convolution, Error, Filter, ImageOp, ImageShape, NormActivation, Op, Result, Rows, Tensor,
    Value,
};

impl Builder {
    /// Images that the host passes to each step, channels last.
    pub fn image_input(&mut self, grid: ImageShape) -> Result<Value> {
        let value = self.image("input", grid)?;
        self.program.inputs.push(value);
        Ok(value)
    }

    /// Images that are already on the device.
    pub fn image_tensor_input(&mut self, tensor: &Tensor, grid: ImageShape) -> Result<Value> {
        let value = self.image("resident", grid)?;
        self.settle("resident", value, tensor).map(|()| value)
    }

    /// The size of the images in a value.
    pub fn image_shape(&self, value: Value) -> Result<ImageShape> {
        self.grid_for("grid", value)
    }

    /// `filter * input + bias`
    pub fn convolution(&mut self, input: Value, filter: &Filter) -> Result<Value> {
        const OP: &str = "convolution";
        let (grid, Filter { weight, window, precision, .. }) = (self.grid_for(OP, input)?, filter);
        ensure!(
            *precision == self.program.precision,
            OP,
            "{weight:?} is loaded for {precision:?} precision"
        );
        let Some(grid) = filter.output_shape(grid) else {
            let channels = filter.input_channels();
            let problem = format!(
                "{weight:?} takes {channels} channels by {window:?}, which {grid:?} does not fit"
            );
            return Err(Error::Shape { op: OP, problem });
        };
        let (output, filter, activation) =
            (self.image(OP, grid)?, filter.clone(), NormActivation::default());
        let op =
            Convolution { input, activation, filter, residual: None, output, statistics: None };
        self.push(Op::Image(ImageOp::Convolution(op)), output)
    }

    /// The mean and variance of each group of channels. Right after the convolution or sum that
    /// makes `input`, they are gathered by its kernel.
    pub fn statistics(&mut self, input: Value, groups: usize) -> Result<Value> {
        let channels = self.grid_for("statistics", input)?.channels;
        ensure!(
            channels.is_multiple_of(groups),
            "statistics",
            "{channels} channels are not {groups} groups"
        );
        let output = self.floats(Rows::Images, 2 * groups);
        self.push(Op::Image(ImageOp::Statistics { input, output }), output)
    }

    /// Group norm, SiLU or both. Right before a convolution, they are applied as it reads.
    pub fn activate(&mut self, input: Value, activation: &NormActivation) -> Result<Value> {
        const OP: &str = "group norm";
        let grid = self.grid_for(OP, input)?;
        if let Some(norm) = &activation.norm {
            let (rows, width) = self.shape(OP, norm.statistics)?;
            let grouped = rows == Rows::Images
                && width.is_multiple_of(2)
                && grid.channels.is_multiple_of(width / 2);
            ensure!(grouped, OP, "{width} statistics do not fit {} channels", grid.channels);
            vector(OP, "the gain", Some(&norm.weight), grid.channels)?;
            vector(OP, "the bias", Some(&norm.bias), grid.channels)?;
        }
        let (output, activation) = (self.image(OP, grid)?, activation.clone());
        self.push(Op::Image(ImageOp::Activate { input, activation, output }), output)
    }

    /// Repeats each pixel along both axes. Before a 3x3, [`crate::ConvWindow::UPSAMPLING`] is faster.
    pub fn upsample(&mut self, input: Value) -> Result<Value> {
        let output = self.image("upsample", self.grid_for("upsample", input)?.doubled())?;
        self.push(Op::Image(ImageOp::Upsample { input, output }), output)
    }

    /// `first + second`. Right after the convolution that makes either, it is done by its kernel.
    pub fn add_images(&mut self, first: Value, second: Value) -> Result<Value> {
        let output = self.like_all("add", first, &[second])?;
        self.push(Op::Image(ImageOp::Add { first, second, output }), output)
    }

    /// One head of attention over all pixels of each image.
    pub fn image_attention(&mut self, operands: [Value; 3], scale: f32) -> Result<Value> {
        let [queries, keys, values] = operands;
        let output = self.like_all("attention", queries, &[keys, values])?;
        self.push(Op::Image(ImageOp::Attention { queries, keys, values, scale, output }), output)
    }

    fn like_all(&mut self, op: &'static str, first: Value, others: &[Value]) -> Result<Value> {
        let grid = self.grid_for(op, first)?;
        for &other in others {
            let other = self.grid_for(op, other)?;
            ensure!(other == grid, op, "the operands are {grid:?} and {other:?}");
        }
        self.image(op, grid)
    }

    fn image(&mut self, op: &'static str, grid: ImageShape) -> Result<Value> {
        let sized = [grid.height, grid.width, grid.channels]
            .iter()
            .all(|side| (1..=ImageShape::MAX_SIDE).contains(side));
        ensure!(sized, op, "{grid:?} has a side that is not from 1 to {}", ImageShape::MAX_SIDE);
        let value = self.floats(Rows::Images, grid.elements());
        self.program.values[value.0].image_shape = Some(grid);
        Ok(value)
    }

    fn grid_for(&self, op: &'static str, value: Value) -> Result<ImageShape> {
        let problem = || Error::Shape { op, problem: "the operand is not an image".into() };
        self.info(op, value)?.image_shape.ok_or_else(problem)
    }
}
