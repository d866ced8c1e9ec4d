//! Ops on images. An image is one row of a value: `[height][width][channels]`. So a step's row
//! count is its number of images, and a program is built for one image size.

#![allow(missing_docs, reason = "each op documents its operands in one formula")]

use quantmill_quant::{Packed, Shape};

use crate::{Device, Element, Error, Location, Precision, Program, Result, Tensor, Value, Weight};

/// The dimensions of an image.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ImageShape {
    pub height: usize,
    pub width: usize,
    pub channels: usize,
}

impl ImageShape {
    /// The longest side, and the most channels.
    pub const MAX_SIDE: usize = 1 << 15;

    pub fn pixels(self) -> usize {
        self.height * self.width
    }

    pub fn elements(self) -> usize {
        self.pixels() * self.channels
    }

    /// Twice as high and twice as wide.
    pub fn doubled(self) -> Self {
        Self { height: 2 * self.height, width: 2 * self.width, ..self }
    }
}

/// What a convolution reads outside an image.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum PaddingMode {
    /// Zeros, after any activation.
    Zero,
    /// Its mirror image, without repeating the edge: -1 reads 1.
    Reflect,
}

/// How a square filter moves over an image, the same way along both axes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ConvWindow {
    /// From 1 to [`ConvWindow::MAX_SIZE`].
    pub size: usize,
    /// 1 or 2.
    pub stride: usize,
    /// Pixels added at the top and left, then at the bottom and right: fewer than `size`.
    pub padding: [usize; 2],
    pub padding_mode: PaddingMode,
    /// Whether the input is first doubled by repeating pixels. Only [`ConvWindow::UPSAMPLING`] is.
    pub upsample: bool,
}

impl ConvWindow {
    pub const MAX_SIZE: usize = 7;

    /// Nearest-neighbour 2x upsampling, then a 3x3 filter. This equals four 2x2 filters on the
    /// small image: see [`ConvWindow::folded`].
    pub const UPSAMPLING: Self = Self { upsample: true, ..Self::same(3) };

    /// An odd size with the zero padding that keeps an image's size.
    pub const fn same(size: usize) -> Self {
        Self {
            size,
            stride: 1,
            padding: [size / 2; 2],
            padding_mode: PaddingMode::Zero,
            upsample: false,
        }
    }

    /// The length of an output side, or `None` if the input's is too short.
    pub fn output_side(self, side: usize) -> Option<usize> {
        let [before, after] = self.padding;
        let mirrored = self.padding_mode == PaddingMode::Zero || before.max(after) < side;
        let padded = (side << u8::from(self.upsample)) + before + after;
        padded.checked_sub(self.size).filter(|_| mirrored).map(|room| room / self.stride + 1)
    }

    /// The input coordinate that `tap` reads for an output coordinate, or `None` for a zero.
    pub fn source(self, output: usize, tap: usize, side: usize) -> Option<usize> {
        let last = (side << u8::from(self.upsample)) as isize - 1;
        let at = (output * self.stride + tap) as isize - self.padding[0] as isize;
        let at = match self.padding_mode {
            PaddingMode::Zero => (0..=last).contains(&at).then_some(at)?,
            PaddingMode::Reflect => last - (last - at.abs()).abs(),
        };
        Some(at as usize >> u8::from(self.upsample))
    }

    /// Folds one output channel of [`ConvWindow::UPSAMPLING`], `[3][3][channels]`, to the
    /// `[2][2][channels]` that makes the pixels `(2y + parity[0], 2x + parity[1])`. Its tap
    /// `(i, j)` reads the small image at `(y + parity[0] + i - 1, x + parity[1] + j - 1)`.
    pub fn folded(weights: &[f32], parity: [usize; 2]) -> Vec<f32> {
        let channels = weights.len() / 9;
        let mut folded = vec![0.0; 4 * channels];
        for (tap, weights) in weights.chunks(channels).enumerate() {
            let [i, j] = [(tap / 3, parity[0]), (tap % 3, parity[1])]
                .map(|(tap, parity)| (tap + 1 - parity) / 2);
            let sums = &mut folded[(2 * i + j) * channels..];
            sums.iter_mut().zip(weights).for_each(|(sum, weight)| *sum += weight);
        }
        folded
    }
}

/// A convolution's weights on a device, in the layout that its window and precision call for.
#[derive(Clone, Debug, PartialEq)]
pub struct Filter {
    pub weight: Weight,
    pub bias: Option<Tensor>,
    pub window: ConvWindow,
    pub precision: Precision,
}

impl Filter {
    /// `weights` has a row for each output channel: `[size][size][input channels]`.
    pub fn load(
        device: &dyn Device,
        weights: &Packed,
        bias: Option<&[f32]>,
        window: ConvWindow,
        precision: Precision,
    ) -> Result<Self> {
        let (ConvWindow { size, stride, padding, .. }, Shape { stack, rows, columns }) =
            (window, weights.shape());
        let problem = if !(1..=ConvWindow::MAX_SIZE).contains(&size) || !(1..=2).contains(&stride) {
            format!(
                "size {size} and stride {stride} are not 1 to {} and 1 or 2",
                ConvWindow::MAX_SIZE
            )
        } else if padding[0].max(padding[1]) >= size {
            format!("padding of {padding:?} is not less than the size, {size}")
        } else if window.upsample && window != ConvWindow::UPSAMPLING {
            "only a 3x3 filter with stride 1 and zero padding of 1 can upsample".into()
        } else if stack != 1 || !columns.is_multiple_of(size * size) {
            format!("{weights:?} does not have rows of {size}x{size} taps")
        } else if rows.max(columns / (size * size)) > ImageShape::MAX_SIDE {
            format!("{weights:?} has more than {} channels", ImageShape::MAX_SIDE)
        } else if let Some(bias) = bias.filter(|bias| bias.len() != rows) {
            format!("{weights:?} has {} biases", bias.len())
        } else {
            let (weight, bias) = (
                device.load_filter(weights, window, precision)?,
                bias.map(|bias| device.upload(bias)),
            );
            return Ok(Self { weight, bias: bias.transpose()?, window, precision });
        };
        Err(Error::Shape { op: "convolution", problem })
    }

    pub fn input_channels(&self) -> usize {
        self.weight.shape().columns / (self.window.size * self.window.size)
    }

    /// The shape of its output, or `None` if the input is too small or has the wrong channel count.
    pub fn output_shape(&self, input: ImageShape) -> Option<ImageShape> {
        let (height, width) =
            (self.window.output_side(input.height)?, self.window.output_side(input.width)?);
        let channels = self.weight.shape().rows;
        (input.channels == self.input_channels()).then_some(ImageShape { height, width, channels })
    }
}

/// `weight * (x - mean) / sqrt(variance + epsilon) + bias`, with a weight and a bias for each
/// channel.
#[derive(Clone, Debug, PartialEq)]
pub struct GroupNorm {
    /// The mean and the variance of each group of consecutive channels: from
    /// [`ImageOp::Statistics`], or from the host when the image is a strip of a larger one.
    pub statistics: Value,
    pub weight: Tensor,
    pub bias: Tensor,
    pub epsilon: f32,
}

/// A group norm, then SiLU. The default does neither.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NormActivation {
    pub norm: Option<GroupNorm>,
    pub silu: bool,
}

impl NormActivation {
    pub fn is_identity(&self) -> bool {
        self.norm.is_none() && !self.silu
    }
}

/// `output = filter * activation(input) + bias + residual`, and that output's `statistics`.
#[derive(Clone, Debug, PartialEq)]
pub struct Convolution {
    pub input: Value,
    pub activation: NormActivation,
    pub filter: Filter,
    pub residual: Option<Value>,
    pub output: Value,
    pub statistics: Option<Value>,
}

/// One operation on images.
#[derive(Clone, Debug, PartialEq)]
pub enum ImageOp {
    Convolution(Convolution),
    /// For each group, its mean and then its biased variance, over its channels and all pixels.
    /// Both must stay accurate when the mean is far larger than the standard deviation.
    Statistics {
        input: Value,
        output: Value,
    },
    /// `output = activation(input)`
    Activate {
        input: Value,
        activation: NormActivation,
        output: Value,
    },
    /// Repeats each pixel along both axes.
    Upsample {
        input: Value,
        output: Value,
    },
    /// `output = first + second`
    Add {
        first: Value,
        second: Value,
        output: Value,
    },
    /// `softmax(scale * q kᵀ) v`: one head as wide as the channels, over all pixels of an image.
    /// No back end may hold all scores at once.
    Attention {
        queries: Value,
        keys: Value,
        values: Value,
        scale: f32,
        output: Value,
    },
}

impl ImageOp {
    pub(crate) fn reads(&self) -> Vec<Value> {
        let activated = |input: Value, activation: &NormActivation, residual: Option<Value>| {
            let statistics = activation.norm.as_ref().map(|norm| norm.statistics);
            [Some(input), statistics, residual].into_iter().flatten().collect()
        };
        match *self {
            Self::Convolution(ref op) => activated(op.input, &op.activation, op.residual),
            Self::Activate { input, ref activation, .. } => activated(input, activation, None),
            Self::Statistics { input, .. } | Self::Upsample { input, .. } => vec![input],
            Self::Add { first, second, .. } => vec![first, second],
            Self::Attention { queries, keys, values, .. } => vec![queries, keys, values],
        }
    }

    pub(crate) fn writes(&self) -> Vec<Value> {
        match *self {
            Self::Convolution(Convolution { output, statistics, .. }) => {
                [output].into_iter().chain(statistics).collect()
            }
            Self::Statistics { output, .. }
            | Self::Activate { output, .. }
            | Self::Upsample { output, .. }
            | Self::Add { output, .. }
            | Self::Attention { output, .. } => vec![output],
        }
    }
}

impl Program {
    /// An f16 image stores its values multiplied by this, because they can exceed f16's range.
    pub const HALF_IMAGE_SCALE: f32 = 1.0 / 256.0;

    /// The shape of the images in a value. A plain row counts as one pixel.
    pub fn image_shape(&self, value: Value) -> ImageShape {
        self[value].image_shape.unwrap_or(ImageShape {
            height: 1,
            width: 1,
            channels: self[value].width,
        })
    }

    /// In fast precision, stores every intermediate image as [`Element::F16`], which halves its
    /// memory and traffic. Inputs, outputs and images in tensors stay f32.
    pub fn with_half_images(mut self) -> Self {
        for (index, info) in self.values.iter_mut().enumerate() {
            let inside = matches!(info.location, Location::Scratch)
                && !self.inputs.iter().chain(&self.outputs).any(|value| value.0 == index);
            if self.precision == Precision::Fast && info.image_shape.is_some() && inside {
                info.element = Element::F16;
            }
        }
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folded_filter_reads_what_the_upsampled_one_does() {
        let weights: Vec<f32> = (0..9).map(|tap| (1 << tap) as f32).collect();
        for parity in [[0, 0], [0, 1], [1, 0], [1, 1]] {
            let mut expected = [0.0; 4];
            for (tap, weight) in weights.iter().enumerate() {
                let source = |axis: usize, tap| {
                    ConvWindow::UPSAMPLING.source(2 + parity[axis], tap, 4).unwrap() - parity[axis]
                };
                expected[2 * source(0, tap / 3) + source(1, tap % 3)] += weight;
            }
            assert_eq!(ConvWindow::folded(&weights, parity), expected);
        }
    }

    #[test]
    fn reflection_does_not_repeat_the_edge() {
        let window = ConvWindow { padding_mode: PaddingMode::Reflect, ..ConvWindow::same(3) };
        assert_eq!([window.source(0, 0, 5), window.source(4, 2, 5)], [Some(1), Some(3)]);
        assert_eq!(window.output_side(1), None);
    }
}
